"""A finished folder answers without a plan, but only while nothing has changed."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dropsde
from dropsde import api, version
from dropsde.errors import Failure
from dropsde.report import publish
from dropsde.results.lock import locked
from dropsde.results.stored_answer import checksum_of_inputs, stored_answer
from tests.helpers import DESCENT, command, scenario

RUN = "run", "small.yaml", "--out", "out", "--no-figures"
COMPLETION = {"kind": "matrix_completion", "width": 2}
TABLE = {"model": {"kind": "linear"}, "dynamics": DESCENT | {"steps": 2}, "engine": "torch"}


def answer(needs_figures=False, **overrides):
    return stored_answer(dropsde.load("small.yaml", overrides), Path("out"), needs_figures)


def without_memory(text):
    return [line for line in text.splitlines() if not line.startswith("memory")]


def test_it_prints_what_the_whole_run_would_and_loads_no_library_for_that(here):
    diverging = *RUN, "--set", "sweep.dynamics.rate=[1, 1e4]"
    assert command(*diverging).exit_code == 1
    program = [sys.executable, "-X", "importtime", "-m", "dropsde", *diverging]
    quick = subprocess.run(program, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in quick.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "numba", "matplotlib", "xarray"}
    Path("out/cells/answer.json").unlink()
    whole = command(*diverging)
    assert quick.returncode == whole.exit_code == 1
    assert without_memory(quick.stdout) == without_memory(whole.stdout)


def test_any_change_to_the_folder_or_the_question_sets_it_aside(here, monkeypatch):
    command(*RUN)
    assert answer()
    files = [path for path in Path("out").rglob("*") if path.is_file() and path.name != "lock"]
    assert len(files) >= 8
    for path in files:
        whole = path.read_bytes()
        middle = len(whole) // 2
        path.write_bytes(whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
        assert not answer(), path
        path.unlink()
        assert not answer(), path
        path.write_bytes(whole)
    for added in (Path("out/dropsde-errors.log"), Path("out/cells/claim.json")):
        added.touch()
        assert not answer(), added
        added.unlink()
    assert not answer(needs_figures=True)
    assert not answer(seed=1)
    assert not answer(engine="torch")
    assert "other settings (seed)" in command(*RUN, "--set", "seed=1").stderr
    with locked(Path("out"), Path("out/cells")):
        assert "another run is writing" in command(*RUN).stderr
    assert answer()
    written = Path("out/results.nc").stat().st_ino
    command(*RUN, "--overwrite")
    assert Path("out/results.nc").stat().st_ino != written
    monkeypatch.setattr("dropsde.results.stored_answer.source_digest", lambda: "another version")
    assert not answer()


@pytest.mark.parametrize("name", ["page.py", "page.html.jinja", "player.js", "page.css"])
def test_every_kind_of_file_that_shapes_the_report_counts_as_code(name, here, monkeypatch):
    monkeypatch.setattr(version, "__file__", str(here / "version.py"))
    before = version.source_digest.__wrapped__()
    (here / name).write_text("edited")
    assert version.source_digest.__wrapped__() != before


def test_data_that_is_edited_after_the_run_or_during_it_is_refused(here, monkeypatch):
    def write(seed):
        np.savetxt("t.csv", np.random.default_rng(seed).normal(size=(12, 3)), delimiter=",")

    write(0)
    Path("small.yaml").write_text(
        scenario(**TABLE, data={"kind": "table", "path": "t.csv"}).to_yaml()
    )
    command(*RUN)
    assert answer()
    write(1)
    assert "the contents of the data" in command(*RUN).stderr
    shutil.rmtree("out")
    make_plan = api.Plan
    with monkeypatch.context() as patch:
        patch.setattr(api, "Plan", lambda settings: write(2) or make_plan(settings))
        command(*RUN)
    assert not answer()
    write(1)
    assert not answer()


@pytest.mark.parametrize(
    "settings",
    [
        {"start": "earlier"},
        {"device": "cuda"},
        {"record": {"measure": {"size": "mine.py:size"}}},
        {"model": {"kind": "linear"}, "data": {"kind": "mnist", "path": "small.yaml"}},
        {"model": COMPLETION, "data": {"kind": "ratings", "path": "."}},
        {"model": COMPLETION, "data": {"kind": "ratings", "name": "ml-1m"}},
    ],
)
def test_there_is_none_where_a_checksum_could_miss_a_change(here, settings):
    assert checksum_of_inputs(scenario(**settings, dynamics=DESCENT), here) is None


def test_the_answer_is_printed_before_drawing_and_a_failed_figure_is_tried_again(
    here, monkeypatch, capsys
):
    printed = []

    def render(results, after_analyses):
        printed.append(capsys.readouterr().out)
        return {"headline": Failure("it broke", "traceback")}

    monkeypatch.setattr("dropsde.pipeline.has_spare_core", lambda: False)
    monkeypatch.setattr(publish, "_render", render)
    dropsde.run("small.yaml", "out")
    assert "Each cell has 2 replicas" in " ".join(printed[0].split())
    assert "[problem]: The figure headline could not be drawn" in capsys.readouterr().out
    assert not answer()
