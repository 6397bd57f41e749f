import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dropsde
from dropsde.results.changes import settings_of
from dropsde.results.netcdf import write_netcdf
from dropsde.results.tree import scenario_of
from dropsde.scenario.paths import anchored_at, relative_to, without_folders
from dropsde.scenario.yaml_text import Document
from tests.helpers import BERNOULLI, DESCENT, FLOW, assert_close, command, last, run, scenario

GRID = {"noise.gamma": [0.1, 1], "noise.sigma": [0.25, 0.5, 1]}


@pytest.mark.parametrize("large_bytes", [2**25, 200])
def test_results_open_with_plain_xarray(tmp_path, monkeypatch, large_bytes):
    monkeypatch.setattr("dropsde.results.netcdf._LARGE_BYTES", large_bytes)
    results = run(tmp_path, sweep=GRID, baselines=["noiseless", "averaged"])
    xr.testing.assert_identical(dropsde.open_results(tmp_path), results)
    for group in (None, "averaged"):
        with xr.open_dataset(tmp_path / "results.nc", group=group) as stored:
            assert stored["weights"].dims == (
                "gamma",
                "sigma",
                "replica",
                "snapshot",
                "unit",
                "dim",
            )
            assert stored["loss"].sel(gamma=1, sigma=0.5)["time"].dims == ("snapshot",)
            assert stored["diverged"].dtype == bool
    assert (results.attrs["format_version"], results.attrs["engine"]) == (2, "fused")


def test_the_resolved_scenario_reproduces_the_run(tmp_path):
    results = run(tmp_path, sweep=GRID)
    xr.testing.assert_identical(dropsde.run(tmp_path / "scenario.yaml", quiet=True), results)


def test_ragged_cells_are_padded_and_summarised_at_their_own_ends():
    cases = {"flow": {}, "short": {"noise": BERNOULLI, "dynamics": DESCENT | {"steps": 2}}}
    results = run(cases=cases, sweep={"model.width": [4, 6]})
    assert results["time"].dims == ("case", "snapshot")
    assert np.isnan(results["weights"].sel(width=4)[..., 4:, :]).all()
    table = dropsde.summary(results).set_index(["width", "case"])
    assert table.loc[(6, "short"), "time"] == 2
    assert_close(table.loc[(6, "short"), "loss_mean"], results["loss"][1, 1, :, 2].mean())


def test_the_summary_leaves_diverged_replicas_out():
    results = run(replicas=4).copy(deep=True)
    results["diverged"].values[0] = True
    row = dropsde.summary(results).iloc[0]
    assert (row["replicas"], row["diverged"]) == (3, 1)
    assert_close(row["loss_mean"], last(results["loss"])[1:].mean())
    assert row["loss_low"] < row["loss_mean"] < row["loss_high"]


def test_a_case_name_stays_text_in_a_spreadsheet(tmp_path):
    run(tmp_path, cases={"=1+1": {}, "plain": {}})
    assert pd.read_csv(tmp_path / "summary.csv")["case"].tolist() == ["'=1+1", "plain"]


def test_other_results_are_replaced_only_when_asked(tmp_path):
    first = run(tmp_path)
    with pytest.raises(dropsde.InputError, match="--overwrite"):
        run(tmp_path, seed=1)
    xr.testing.assert_identical(dropsde.open_results(tmp_path), first)
    changed = dropsde.load(tmp_path / "scenario.yaml", {"seed": 1})
    second = dropsde.run(changed, tmp_path, overwrite=True, quiet=True, figures=False)
    assert not np.array_equal(second["loss"], first["loss"])


def test_a_rerun_succeeds_while_the_results_are_open_elsewhere(tmp_path):
    run(tmp_path)
    with xr.open_dataset(tmp_path / "results.nc") as held:
        run(tmp_path, replicas=3)
        assert held["loss"].values.shape[0] == 2
    assert dropsde.open_results(tmp_path).sizes["replica"] == 3


def test_damaged_and_newer_files_get_a_message(tmp_path):
    run().to_dataset().assign_attrs(format_version=99).to_netcdf(tmp_path / "results.nc")
    with pytest.raises(dropsde.InputError, match=r"format version 99.*Upgrade"):
        dropsde.open_results(tmp_path)
    (tmp_path / "results.nc").write_bytes(b"junk")
    with pytest.raises(dropsde.InputError, match="damaged"):
        dropsde.open_results(tmp_path)


def test_a_run_without_figures_deletes_none_and_says_when_they_are_outdated(tmp_path):
    run(tmp_path, sweep={"noise.gamma": [0.1, 1]})
    command("plot", tmp_path)
    (tmp_path / "figures/mine.png").touch()
    drawn = set((tmp_path / "figures").glob("*.p*"))
    run(tmp_path, sweep={"noise.gamma": [0.1, 1]}, replicas=3)
    assert set((tmp_path / "figures").glob("*.p*")) == drawn
    assert "show earlier results" in (tmp_path / "report.html").read_text(encoding="utf-8")
    dropsde.run(scenario(), tmp_path, overwrite=True, quiet=True)
    left = {path.stem for path in (tmp_path / "figures").glob("*.png")}
    assert left == {"mine", "trajectories", "time_course"}


def test_a_finished_folder_is_only_read(tmp_path, monkeypatch):
    first = run(tmp_path, analyses=["settled"])
    with monkeypatch.context() as patch:
        patch.setattr("dropsde.pipeline.collect", None)
        xr.testing.assert_identical(run(tmp_path, analyses=["settled"]), first)
    # Other code may judge otherwise, and so does not trust the stored verdicts.
    written = (tmp_path / "results.nc").stat().st_ino
    monkeypatch.setattr("dropsde.results.folder.source_digest", lambda: "other")
    run(tmp_path, analyses=["settled"])
    assert (tmp_path / "results.nc").stat().st_ino != written


def test_a_refusal_names_only_the_keys_that_would_lose_cells(tmp_path):
    run(tmp_path, sweep={"noise.gamma": [0.1, 1]})
    harmless = {"sweep": {"noise.gamma": [0.1, 1, 10]}, "replicas": 3, "baselines": ["noiseless"]}
    with pytest.raises(dropsde.InputError, match=r"other settings \(dynamics.dt\)"):
        run(tmp_path, **harmless, dynamics=FLOW | {"dt": 0.025})


def test_a_folder_of_format_1_opens_whole_and_is_drawn():
    folder = Path(__file__).with_name("format_1")
    results = dropsde.open_results(folder)
    assert results["weights"].dims == ("gamma", "case", "replica", "snapshot", "unit", "dim")
    assert set(results.children) == {"noiseless", "averaged", "analysis"}
    # Intervals end at the limits of their quantity, which that release's did not.
    stored = pd.read_csv(folder / "summary.csv").filter(regex="(?<!_low)(?<!_high)$")
    pd.testing.assert_frame_equal(
        dropsde.summary(results)[stored.columns], stored, check_dtype=False, rtol=1e-6
    )
    assert dropsde.load(folder / "scenario.yaml").cells == scenario_of(results).cells
    assert {"trajectories", "noise"} <= dropsde.plot(results).keys()


def write_project(folder):
    (folder / "data").mkdir(parents=True)
    for seed, name in enumerate(["a.csv", "b.csv"]):
        rows = np.random.default_rng(seed).normal(size=(12, 3))
        np.savetxt(folder / "data" / name, rows, delimiter=",")
    return {
        "model": {"kind": "linear"},
        "data": {"kind": "table", "path": "data/a.csv"},
        "dynamics": DESCENT | {"steps": 2},
        "sweep": {"data.path": ["data/a.csv", "data/b.csv"]},
        "engine": "torch",
    }


@pytest.mark.parametrize("account", ["secret", os.fsdecode(b"secret\xe9")])
def test_a_project_moves_with_its_results_which_do_not_name_its_folder(
    tmp_path, monkeypatch, account
):
    settings = write_project(tmp_path / account)
    monkeypatch.chdir(tmp_path / account)
    results = run("runs/first", **settings)
    assert results["path"].values.tolist() == ["a.csv", "b.csv"]
    assert "secret" not in without_folders(results.attrs["scenario"])
    assert "secret" not in str(dropsde.compare(results, results.sel(path=["a.csv"])))
    for path in Path("runs/first").rglob("*.*"):
        assert b"secret" not in path.read_bytes()
    monkeypatch.chdir(tmp_path)
    moved = Path(account).rename("moved") / "runs/first"
    monkeypatch.setattr("dropsde.pipeline.collect", None)
    again = dropsde.run(moved / "scenario.yaml", moved, figures=False, quiet=True)
    assert again["loss"].equals(results["loss"])
    assert scenario_of(again).cells[0,].data.path == str(tmp_path / "moved/data/a.csv")


@pytest.mark.parametrize(
    ("folder", "path", "stored"),
    [
        ("/home/ada/project/runs/a", "/home/ada/project/t.csv", "../../t.csv"),
        ("/scratch/runs/a", "/home/ada/project/t.csv", "~/project/t.csv"),
        ("/home/shared/a", "/home/ada/t.csv", "~/t.csv"),
        ("/home/ada/runs/a", "/datasets/images", "/datasets/images"),
        ("/scratch/a", "/scratch/a/~t.csv", "./~t.csv"),
    ],
)
def test_a_stored_path_leads_back_to_its_file(monkeypatch, folder, path, stored):
    monkeypatch.setenv("HOME", "/home/ada")
    text = f"data: {{path: {path}}}\n"
    assert Document(relative_to(Path(folder), text), "").value == {"data": {"path": stored}}
    assert anchored_at(Path(folder), relative_to(Path(folder), text)) == text


def test_a_sweep_over_files_of_format_1_is_labelled_as_its_scenario_is(here):
    settings = write_project(here)
    settings["data"] |= {"repeats": "keep", "row_numbers": "keep"}
    results = run(**settings, baselines=["noiseless"])
    labels = [str(here / "data" / name) for name in ("a.csv", "b.csv")]
    older = {path: group.assign_coords(path=labels) for path, group in results.to_dict().items()}
    older["/"].attrs["format_version"] = 1
    xr.DataTree.from_dict(older).to_netcdf("results.nc", engine="h5netcdf")
    xr.testing.assert_identical(dropsde.open_results("."), results)


def test_the_first_releases_table_run_says_that_it_was_not_centred():
    first = dropsde.open_results(Path(__file__).parents[1] / "released/table_2cfe619")
    assert settings_of(scenario_of(first))["data.center"] is False
    assert scenario_of(first).cells[()].data.center is False


def test_a_variable_that_is_named_like_a_group_is_read_before_the_file_closes(tmp_path):
    results = run(baselines=["noiseless"])
    results["analysis/made_up"] = xr.Dataset({"noiseless": ("row", [1.0, 2.0])})
    write_netcdf(results, tmp_path / "results.nc")
    assert dropsde.open_results(tmp_path)["analysis/made_up/noiseless"].values.tolist() == [1, 2]


def test_another_versions_numbers_are_not_replaced_without_overwrite(tmp_path, monkeypatch):
    settings = {"baselines": ["noiseless"], "sweep": {"noise.gamma": [0.1, 1]}}
    first = run(tmp_path, **settings)
    monkeypatch.setattr("dropsde.results.folder.source_digest", lambda: "a later version")
    assert run(tmp_path, **settings, replicas=3)["loss"][:, :2].equals(first["loss"])
    shutil.rmtree(tmp_path / "cells")
    monkeypatch.setattr("dropsde.schedules.Product.__call__", lambda _, k: 0 * k + 0.5)
    with pytest.raises(dropsde.InputError, match=r"stored other numbers for the run.*--overwrite"):
        run(tmp_path, **settings, replicas=3)
    assert dropsde.open_results(tmp_path)["loss"][:, :2].equals(first["loss"])
