"""Whole sets of figures, drawn by a run or by the command line."""

import os

import pytest
from PIL import Image

import dropsde
from dropsde.report import publish
from dropsde.report.figures import gallery
from dropsde.report.figures.process import drawing_process
from dropsde.report.overview import Overview
from dropsde.results.folder import ResultsFolder
from tests.helpers import (
    BERNOULLI,
    DESCENT,
    FLOW,
    command,
    run,
    scenario,
    student,
)
from tests.report.test_figures import BASELINES


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"replicas": 1, "analyses": ["noise"]}, {"trajectories", "time_course", "noise"}),
        (
            {"sweep": {"model.dim": [1, 4]}, "model": student(teacher={"units": 2})},
            {"final_values"},
        ),
        (
            {"sweep": {"noise.gamma": [1, 2], "model.width": [3, 4], "seed": [0, 1]}},
            {"final_map_2"},
        ),
        ({"sweep": {"dynamics.lr": [0.1, 1e4]}, "dynamics": DESCENT}, {"final_values"}),
        ({"cases": {"$a_{": {}, "b": {"noise": BERNOULLI, "dynamics": DESCENT}}}, {"final_values"}),
    ],
    ids=["no axis", "other dimensions", "three axes", "diverged", "cases"],
)
def test_any_sweep_gets_figures(settings, names):
    figures = dropsde.plot(run(baselines=BASELINES, **settings))
    assert names <= figures.keys()
    for name, figure in figures.items():
        if not name.endswith("_1"):
            figure.get_layout_engine().execute(figure)


def test_plot_redraws_from_the_folder_and_animates(tmp_path):
    run(tmp_path)
    assert command("plot", tmp_path, "--animate").exit_code == 0
    assert (tmp_path / "figures/trajectories.pdf").read_bytes().startswith(b"%PDF")
    with Image.open(tmp_path / "figures/trajectories.gif") as animation:
        assert animation.n_frames == 5


@pytest.mark.parametrize("fate", ["works", "dies"])
def test_what_the_second_process_does_not_draw_is_drawn_here(tmp_path, monkeypatch, fate):
    results, render, drawn_here = run(tmp_path), gallery.render, []
    monkeypatch.setattr(gallery, "render", lambda *given: drawn_here.append(1) or render(*given))
    with drawing_process(wanted=True) as process:
        opened = publish.Publisher(process)
        if fate == "dies":
            process.submit(os._exit, 1)
        for after_analyses in (False, True):
            opened.start(results, after_analyses)
        written = opened.publish(Overview(results), ResultsFolder(tmp_path))
    assert {path.stem for path in written} == {"trajectories", "time_course", "report"}
    assert bool(drawn_here) == (fate == "dies")
    if fate == "works":  # That process shares formulas between figures, which must not show.
        for ending, content in render(results, False)["time_course"].files.items():
            assert (tmp_path / f"figures/time_course{ending}").read_bytes() == content


def test_a_run_that_diverges_at_once_has_its_figures_and_advice(tmp_path):
    dropsde.run(scenario(dynamics=FLOW | {"rate": 1e6}, baselines=BASELINES), tmp_path, quiet=True)
    assert "dynamics.dt is stable below" in (tmp_path / "report.html").read_text("utf-8")
    assert not (tmp_path / "dropsde-errors.log").exists()
