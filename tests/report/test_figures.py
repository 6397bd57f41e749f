import io
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

import dropsde
from dropsde.report.figures import gallery
from dropsde.report.figures.gallery import files_of
from dropsde.report.figures.style import FAINT
from tests.helpers import (
    FLOW,
    assert_close,
    command,
    last,
    run,
    scenario,
)
from tests.results.made_up import made_up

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
    assert_close(line.get_ydata(), dropsde.summary(results)["tail_norm_spread_mean"])


def test_a_selection_from_the_results_is_drawn_by_its_labels():
    results = run(sweep={"noise.gamma": [10, 1, 0.1], "noise.sigma": [1, 0.5]})
    line = dropsde.plot(results.sel(gamma=[0.1, 10], sigma=0.5))["final_values"].axes[0].lines[0]
    table = dropsde.summary(results).set_index(["sigma", "gamma"])
    expected = table["tail_norm_spread_mean"][0.5][[0.1, 10]]
    assert_close(line.get_xydata().T, [[0.1, 10], expected])


def test_a_figure_that_crashes_costs_neither_the_others_nor_the_report(tmp_path, monkeypatch):
    run(tmp_path)
    monkeypatch.setattr("dropsde.report.figures.quantities.curves", None)
    done = command("plot", tmp_path)
    assert (done.exit_code, "time_course could not be drawn" in done.stderr) == (1, True)
    assert "time_course could not be drawn" in (tmp_path / "report.html").read_text("utf-8")
    assert "TypeError" in (tmp_path / "dropsde-errors.log").read_text()
    assert (tmp_path / "figures/trajectories.png").exists()


def test_a_figure_that_crashes_is_a_problem_of_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dropsde.pipeline.has_spare_core", lambda: False)
    monkeypatch.setattr("dropsde.report.figures.quantities.curves", None)
    assert "time_course could not" in dropsde.run(scenario(), tmp_path).attrs["problems"]
    assert "[problem]: The figure time_course could not be drawn" in capsys.readouterr().out


def test_a_users_matplotlib_settings_change_nothing():
    results = run()

    def draw():
        return files_of(dropsde.plot(results, "loss")["loss"])

    with matplotlib.rc_context({"text.usetex": True, "axes.grid": True, "savefig.bbox": "tight"}):
        drawn = draw()
    assert drawn == draw()


def test_names_are_drawn_as_typed_and_letters_without_a_font_are_reported():
    # Of matplotlib's own fonts, only the monospaced one has U+2337. None has U+13000.
    names = ["_a $x$", "\u2337", "\U00013000"]
    results = run(cases={name: {"noise.sigma": k} for k, name in enumerate(names)})
    figure = dropsde.plot(results, "loss")["loss"]
    labels = figure.legends[0].get_texts()
    assert [label.get_text() for label in labels] == [r"_a \$x\$", *names[1:]]
    assert len(labels[1].get_fontfamily()) == len(labels[0].get_fontfamily()) + 1
    has_font = len(labels[2].get_fontfamily()) > len(labels[0].get_fontfamily())
    assert gallery.rendered(figure, "").missing == ("" if has_font else names[2])


def test_a_theory_is_faint_outside_its_range():
    values = np.ones((2, 4)) + np.arange(4)
    theory = {"values": values * [[3], [2]], "flagged": np.array([[True], [False]])}
    results = made_up(values, baselines={"limit": theory}, sweep={"noise.gamma": [1, 2]})
    for name, against in (("time_course", "time"), ("final_values", "time"), ("loss", "gamma")):
        lines = dropsde.plot(results, name, against=against)[name].axes[0].lines
        of_theory = [line for line in lines if np.nanmax(line.get_ydata()) >= 5]
        firm = [line.get_ydata() for line in of_theory if line.get_alpha() in (None, 1)]
        faint = [line.get_ydata() for line in of_theory if line.get_alpha() == FAINT]
        assert len(firm) == len(faint) == 1
        assert name == "time_course" or np.isnan(firm[0]).tolist() == [True, False]


def test_a_caption_explains_faint_curves_only_where_there_are_any():
    values = np.ones((2, 4)) + np.arange(4)

    def caption(role, name, outside):
        theory = {"values": 2 * values, "flagged": np.array([[outside], [False]])}
        results = made_up(values, baselines={role: theory}, sweep={"noise.gamma": [1, 2]})
        return gallery._note_on_range(dropsde.plot(results, name)[name])

    assert not caption("predicted", "final_values", outside=False)
    assert "Open points" in caption("predicted", "prediction", outside=True)
    assert caption("limit", "time_course", outside=True).endswith("not what it predicts.")


def test_a_flagged_rate_is_faint_even_where_none_was_measured():
    results = made_up(np.ones((3, 4)), sweep={"noise.gamma": [1, 2, 3]})
    measured = "gamma", [np.nan, 0.5, 0.6]
    rate = results.to_dataset()[["gamma"]].assign(
        **dict.fromkeys(["measured", "measured_low", "measured_high"], measured),
        predicted=("gamma", [0.9, 0.5, 0.6]),
        flagged=("gamma", [1.0, 0.0, 0.0]),
    )
    results["analysis/rate"] = rate.assign_attrs(quantity="rate")
    figure = dropsde.plot(results, "regularization_rate")["regularization_rate"]
    opacities = [line.get_alpha() for line in figure.axes[0].lines if 0.9 in line.get_ydata()]
    assert opacities == [FAINT]
    assert "outside the theory's range" in gallery.rendered(figure, "").caption


@pytest.mark.parametrize("name", ["trajectories", "final_values", "final_map"])
def test_at_a_columns_width_the_type_is_readable_and_on_the_page(name):
    results = run(sweep={"noise.gamma": [0.1, 1, 10], "noise.sigma": [0.5, 1]}, baselines=BASELINES)
    ((drawn_name, figure),) = dropsde.plot(results, only=name, width=3.25).items()
    figure.draw_without_rendering()
    assert (drawn_name, figure.get_figwidth()) == (name, 3.25)
    assert min(each.get_size() for each in figure.findobj(Text) if each.get_text()) >= 6.5
    box = figure.get_tightbbox()
    assert -0.01 < box.x0 < box.x1 < 3.26


@pytest.mark.parametrize("width", [2.5, 3.25])
def test_a_saved_figure_has_no_label_over_its_edge(width):
    results = run(sweep={"noise.gamma": [0.001, 1, 10]}, replicas=4, analyses=["crossover"])
    for figure in dropsde.plot(results, only=["crossover", "loss"], width=width).values():
        with Image.open(io.BytesIO(files_of(figure)[".png"])) as image:
            assert (np.asarray(image.convert("L"))[:, [0, -1]] == 255).all()


def test_thirty_cases_keep_their_names_apart():
    cases = {f"recipe number {k}": {"noise.sigma": k / 30} for k in range(30)}
    figure = dropsde.plot(run(cases=cases), only="final_values", width=5.5)["final_values"]
    figure.draw_without_rendering()
    labels = figure.axes[-1].get_xticklabels()
    boxes = [each.get_window_extent() for each in labels]
    assert [each.get_text() for each in labels] == list(cases)
    assert not any(left.overlaps(right) for left, right in pairwise(boxes))


def test_the_command_draws_one_figure_beside_the_reports_own(tmp_path):
    run(tmp_path, sweep={"noise.gamma": [0.1, 1]})
    command("plot", tmp_path, "--only", "loss", "--against", "gamma", "--width", 3.25)
    with Image.open(tmp_path / "figures/loss_against_gamma_3.25in.png") as image:
        assert image.width == 650
    assert (
        "Did you mean 'final_values'" in command("plot", tmp_path, "--only", "final_value").stderr
    )


def test_a_users_own_variable_is_drawn_on_their_axes():
    record = {"points": 5, "spacing": "linear", "measure": {"size": lambda w: w["w"].norm()}}
    results = run(record=record, sweep={"noise.gamma": [0.1, 1]})
    size = np.sqrt((results["weights"] ** 2).sum(["unit", "dim"])).mean("replica")
    left, right = Figure().subplots(1, 2)
    assert dropsde.plot_variable(results, "size", ax=left) is left
    dropsde.plot_variable(results, "size", "noise.gamma", ax=right)
    assert_close([line.get_ydata() for line in left.lines], size)
    assert_close(right.lines[0].get_xydata().T, [[0.1, 1], size[:, 3:].mean("snapshot")])


@pytest.mark.parametrize("replicas", [2, 5])
def test_a_band_of_few_replicas_holds_its_mean_on_a_log_axis(replicas):
    results = run(replicas=replicas, dynamics=FLOW | {"duration": 100}, record={"points": 30})
    axes = dropsde.plot(results, only="time_course")["time_course"].axes[0]
    (outline,) = axes.collections[0].get_paths()
    assert axes.get_yscale() == "log"
    for time, mean in axes.lines[0].get_xydata():
        edges = outline.vertices[outline.vertices[:, 0] == time, 1]
        assert 0 < edges.min() < mean < edges.max()


def test_two_threads_draw_at_once_and_leave_matplotlibs_settings_alone():
    results, before = run(), dict(matplotlib.rcParams)

    def draw(width):
        return gallery.files_of(dropsde.plot(results, "time_course", width)["time_course"])[".png"]

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(draw, [3.25, None]))
    assert together == [draw(3.25), draw(None)]
    assert dict(matplotlib.rcParams) == before
