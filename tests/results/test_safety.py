"""A run loses nothing, fakes nothing, and replaces only what it wrote."""

import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import dropsde
from dropsde import pipeline
from dropsde.files import read_arrays, write_arrays
from dropsde.results import netcdf
from dropsde.results.cells import KEY_LENGTH, FolderStore
from dropsde.results.lock import locked
from dropsde.runner.execute import Executor
from dropsde.scenario.settings import leaves
from tests.helpers import DESCENT, command, run, scenario, student

SWEEP = {"noise.gamma": [0.1, 1]}


def overwrite(given, folder):
    return dropsde.run(given, folder, overwrite=True, figures=False, quiet=True)


@pytest.mark.parametrize("name", ["scenario.yaml", "summary.csv", "report.html", "results.nc"])
def test_a_users_own_file_is_not_replaced_even_with_overwrite(tmp_path, name):
    (tmp_path / name).write_text("# mine")
    with pytest.raises(dropsde.InputError, match=f"did not write this {name}"):
        overwrite(scenario(), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["# mine"]


def test_a_users_own_figure_is_not_replaced(tmp_path):
    run(tmp_path)
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/trajectories.png").write_text("mine")
    assert "was not written by dropsde" in command("plot", tmp_path).stderr
    assert (tmp_path / "figures/trajectories.png").read_text() == "mine"


def test_a_scenario_that_runs_into_its_own_folder_keeps_its_comments(tmp_path):
    file, text = tmp_path / "scenario.yaml", f"# mine\n{scenario().to_yaml()}"
    file.write_text(text)
    overwrite(file, tmp_path)
    overwrite(dropsde.load(file).override({"seed": 1}), tmp_path)
    assert file.read_text() == text


def test_a_run_never_replaces_its_own_data(tmp_path):
    run(tmp_path, sweep={"noise.gamma": [0.1, 1, 2, 3, 4, 5]})
    before = (tmp_path / "summary.csv").read_bytes()
    data = {"kind": "table", "path": tmp_path / "summary.csv"}
    with pytest.raises(dropsde.InputError, match="is an input of this run"):
        overwrite(scenario(model={"kind": "linear"}, data=data, dynamics=DESCENT), tmp_path)
    assert (tmp_path / "summary.csv").read_bytes() == before


@pytest.mark.parametrize("text", ["", "{", "[]", '{"scenario": 3}', '{"scenario": "a: 1"}', "\xff"])
def test_a_damaged_claim_claims_nothing(tmp_path, text):
    (tmp_path / "cells/unfinished").mkdir(parents=True)
    (tmp_path / "cells/unfinished/claim.json").write_bytes(text.encode("latin-1"))
    assert run(tmp_path)["loss"].notnull().all()


def remove_cells(folder):
    for path in (folder / "cells").glob("[0-9a-f]" * KEY_LENGTH):
        shutil.rmtree(path)


def test_cells_removed_during_a_run_are_computed_again(tmp_path, monkeypatch):
    expected, execute, calls = run(sweep=SWEEP), Executor.run, []

    def run_and_remove_once(*given):
        calls.append(execute(*given))
        if len(calls) == 1:
            remove_cells(tmp_path)
        return calls[-1]

    monkeypatch.setattr(Executor, "run", run_and_remove_once)
    xr.testing.assert_identical(run(tmp_path, sweep=SWEEP), expected)


def test_cells_removed_at_the_last_moment_are_named(tmp_path, monkeypatch):
    collect = pipeline.collect
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "collect", lambda *given: remove_cells(tmp_path) or collect(*given))
        problems = run(tmp_path, sweep=SWEEP).attrs["problems"]
    assert "gamma=0.1 is NaN where its files were removed" in problems
    assert run(tmp_path, sweep=SWEEP)["loss"].notnull().all()


def test_ctrl_c_inside_the_writers_callback_still_stops_the_run(tmp_path, monkeypatch):
    first, write = run(tmp_path), netcdf._LateFailingFile.write

    def interrupted(*given):
        signal.raise_signal(signal.SIGINT)
        return write(*given)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(netcdf._LateFailingFile, "write", interrupted)
        run(tmp_path, replicas=3)
    xr.testing.assert_identical(dropsde.open_results(tmp_path), first)


def test_every_key_can_be_swept_at_once_and_saved(tmp_path):
    """An axis takes its key's last name, which may be a variable's, a dimension's or a group's."""
    base = scenario(model=student(samples=8), analyses=["rate", "step", "noise", "settled"])
    cell = next(iter(base.cells.values())).model_dump(mode="json", exclude_none=True)
    keys = {k: [v] for k, v in leaves(cell).items() if isinstance(v, int | float | str)}
    for some in (list(keys.items())[k::2] for k in range(2)):
        results = overwrite(
            base.override({"sweep": dict(some) | {"dynamics.rate": [1, 2]}}), tmp_path
        )
        assert results["loss"].notnull().all()
        assert "error" not in [
            each.attrs["status"] for each in results["analysis"].children.values()
        ]
        xr.testing.assert_identical(dropsde.open_results(tmp_path), results)


def test_no_flipped_bit_in_a_cell_is_believed(tmp_path):
    arrays = {"a_longer_name_": np.arange(6.0).reshape(2, 3), "replica": np.arange(2)}
    write_arrays(tmp_path / "whole.npz", arrays)
    content, random = (tmp_path / "whole.npz").read_bytes(), np.random.default_rng(0)
    for at in range(len(content)):
        flipped = bytearray(content)
        flipped[at] ^= 1 << random.integers(8)
        (tmp_path / f"{at}.npz").write_bytes(flipped)
        if (read := read_arrays(tmp_path / f"{at}.npz")) is not None:
            np.testing.assert_equal(read, arrays)


def test_damaged_results_are_built_again_but_only_as_they_were(tmp_path):
    expected, file = run(tmp_path), tmp_path / "results.nc"
    losses = expected["loss"].values.tobytes()
    file.write_bytes(file.read_bytes().replace(losses, bytes(len(losses))))
    with pytest.raises(dropsde.InputError, match=r"results\.nc is damaged"):
        dropsde.open_results(tmp_path)
    with pytest.raises(dropsde.InputError, match=r"other settings \(seed\)"):
        run(tmp_path, seed=1)
    run(tmp_path)
    xr.testing.assert_identical(dropsde.open_results(tmp_path), expected)


def test_a_discarded_job_loses_its_cells_and_its_checkpoints(tmp_path):
    store, (job, other) = FolderStore(tmp_path), (letter * KEY_LENGTH for letter in "ab")
    for replica, key in enumerate((job, other)):
        store.save(key, [replica], {})
        members = {"_keys": np.array([key]), "_replicas": np.ones(1)}
        write_arrays(store.checkpoint_path([key], [1]), members)
    store.discard(job)
    assert [store.finished(key) for key in (job, other)] == [set(), {1}]
    assert [batch.keys for batch in store.unfinished_batches()] == [[other]]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_flock_still_keeps_a_second_run_out(tmp_path, monkeypatch, code):
    def flock(*given):
        raise OSError(code, "no locks here")

    monkeypatch.setattr("fcntl.flock", flock)
    with locked(tmp_path, tmp_path), pytest.raises(dropsde.InputError, match="another run"):
        locked(tmp_path, tmp_path).__enter__()
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as killed:
        pass
    (tmp_path / "lock.pid").write_text(f"{killed.pid}\n{socket.gethostname()}\n")
    with locked(tmp_path, tmp_path):
        assert (tmp_path / "lock.pid").read_text().startswith(f"{os.getpid()}\n")


def test_zeros_among_the_texts_of_a_file_of_format_1_are_noticed(tmp_path):
    """HDF5 itself would hang on them."""
    content = (Path(__file__).with_name("format_1") / "results.nc").read_bytes()
    at = content.index(b"GCOL") + 16
    (tmp_path / "results.nc").write_bytes(content[:at] + bytes(512) + content[at + 512 :])
    with pytest.raises(dropsde.InputError, match="damaged"):
        dropsde.open_results(tmp_path)
