import os
import time

import numpy as np
import pytest
from dropsde.report.helper import helper_for
from PIL import Image

import dropsde
from dropsde.report import gallery
from dropsde.results.folder import ResultsFolder
from tests.helpers import BERNOULLI, DESCENT, assert_close, command, last, run, student

BASELINES = ["noiseless", "averaged"]


def test_the_grid_shows_each_cells_scaled_weights_with_the_baselines_beside_them():
    results = run(sweep={"noise.sigma": [0.5, 1], "noise.gamma": [1, 0.1, 10]}, baselines=BASELINES)
    grid = dropsde.plot(results)["trajectories"].axes
    titles = [rf"$\gamma$ = {gamma}" for gamma in (0.1, 1, 10)] + BASELINES
    assert [axes.get_title() for axes in grid[:5]] == titles
    expected = np.sqrt(10) * last(results["weights"]).sel(sigma=1, gamma=0.1, replica=0)
    assert_close(grid[5].collections[-1].get_offsets().data, expected)


def test_final_values_are_the_summarys():
    results = run(sweep={"noise.gamma": [0.1, 1]})
    line = dropsde.plot(results)["final_values"].axes[0].lines[0]
    assert_close(line.get_ydata(), dropsde.summary(results)["norm_spread_mean"])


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


def test_a_selection_from_the_results_is_drawn_by_its_labels():
    results = run(sweep={"noise.gamma": [10, 1, 0.1], "noise.sigma": [1, 0.5]})
    line = dropsde.plot(results.sel(gamma=[0.1, 10], sigma=0.5))["final_values"].axes[0].lines[0]
    expected = last(results["norm_spread"]).sel(gamma=[0.1, 10], sigma=0.5).mean("replica")
    assert_close(line.get_xydata().T, [[0.1, 10], expected])


@pytest.mark.parametrize("fate", ["works", "dies"])
def test_drawing_shared_with_a_helper_gives_every_figure(tmp_path, monkeypatch, fate):
    results, save, drawn_here = run(tmp_path, analyses=["noise"]), gallery._save, []

    def save_once_the_helper_has_begun(figure, stem):
        while fate == "works" and not (tmp_path / "figures/noise.pdf").exists():
            time.sleep(0.05)
        drawn_here.append(stem.name)
        return save(figure, stem)

    monkeypatch.setattr(gallery, "_save", save_once_the_helper_has_begun)
    with helper_for(results, cores=2) as helper:
        if fate == "dies":
            helper.submit(os._exit, 1)
        written = gallery.publish(results, ResultsFolder(tmp_path), helper=helper)
    assert {path.stem for path in written} == {*dropsde.plot(results), "report"}
    assert all(path.exists() for path in written)
    assert ("noise" in drawn_here) == (fate == "dies")
