"""Tables and figures of paired differences, against scipy's paired t test on planted values."""

import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from scipy import stats

import dropsde
from dropsde.report.table import in_one_notation
from dropsde.results.statistics import Estimate
from tests.helpers import assert_close, command, run
from tests.results.made_up import made_up

RANDOM = np.random.default_rng(0)
# The replicas differ far more than the noise moves them. The sweep is out of order.
PLAIN = np.tile(5 + RANDOM.normal(size=8), (3, 1))
NOISY = PLAIN + np.array([[0.3], [-0.1], [0.2]]) + 0.02 * RANDOM.normal(size=(3, 8))
SWEEP, RISING = {"noise.gamma": [10, 0.1, 1]}, [1, 2, 0]
PAIRED = stats.ttest_rel(NOISY, PLAIN, axis=1).confidence_interval()


def planted(scale=1.0, **options):
    baselines = {
        "noiseless": {"values": PLAIN, "regularizer": 2 * PLAIN},
        "predicted": {"values": PLAIN + 0.5, "flagged": np.array([[0], [1], [0]])},
    }
    results = made_up(scale * NOISY, baselines=baselines, sweep=SWEEP, **options)
    results["regularizer"] = 2 * results["regularizer"]
    return results


def legend_of(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_a_table_holds_paired_differences():
    table = dropsde.table(planted(), ["loss", "predicted/loss"], minus="noiseless")
    means = (NOISY - PLAIN).mean(1)
    expected = [f"{m:.3f} ({a:.3f} to {b:.3f})" for m, a, b in zip(means, *PAIRED, strict=True)]
    assert table["loss"].tolist() == expected
    assert table["predicted/loss"].tolist() == ["0.500", "0.500*", "0.500"]
    assert (table.index.name, table.index.tolist()) == ("gamma", [10, 0.1, 1])
    assert table.to_latex().splitlines()[5].startswith(f"$0.1$ & ${means[1]:.3f}$ ($-")
    unpaired = dropsde.table(planted(), "loss")["loss"]
    assert unpaired[10].startswith(f"{NOISY[0].mean():.1f} (")


def test_a_table_counts_the_replicas_that_are_left():
    diverged = np.arange(8) < np.array([[0], [2], [7]])
    table = dropsde.table(planted(diverged=diverged), "loss", "noiseless")
    assert table["replicas"].tolist() == ["8", "6", "0"]
    assert table["loss"][0.1].startswith(f"{(NOISY - PLAIN)[1, 2:].mean():.3f} (")
    assert table["loss"][1] == "-"


@pytest.mark.parametrize(
    ("estimates", "texts"),
    [
        ([(0.5, 0.4, 0.6), (-1e-4, -0.05, 0.05)], ["0.50 (0.40 to 0.60)", "0.00 (-0.05 to 0.05)"]),
        ([(120, 70, 170), (2e-3, 1e-3, 3e-3)], ["120 (70 to 170)", "0.0020 (0.0010 to 0.0030)"]),
        (
            [(0.5, 0.1, 0.9), (2e-7, 1e-7, 3e-7)],
            ["5.0e-01 (1.0e-01 to 9.0e-01)", "2.0e-07 (1.0e-07 to 3.0e-07)"],
        ),
        ([(0.05, 0.002, 0.098)], ["0.050 (0.002 to 0.098)"]),
        ([(0, 0, 0), (0.12345,), (np.nan,)], ["0.000", "0.123", "-"]),
    ],
)
def test_a_column_has_one_notation(estimates, texts):
    assert in_one_notation([Estimate(*parts) for parts in estimates]) == texts


def test_a_users_text_stays_text_in_latex():
    cases = {name: {"noise.sigma": k + 1} for k, name in enumerate([r"[a_b] 5% & \x", "$c<d$"])}
    table = dropsde.table(made_up(1e-6 * NOISY[:2], cases=cases), "norm_spread")
    assert table.index.tolist() == list(cases)
    _, _, head, _, first, second, *_ = table.to_latex().splitlines()
    assert head == r"case & norm\_spread \\"
    assert first.startswith(r"{[}a\_b{]} 5\% \& \textbackslash{}x & $5.")
    assert second.startswith(r"\$c\textless{}d\$ & ")
    assert second.endswith(r" \times 10^{-6}$) \\")
    assert r"norm\_spread & $" in table.T.to_latex()
    assert "case & $s$" in table.set_axis(["$s$"], axis=1).to_latex(escape=False)


def test_latex_gets_commands_for_greek_letters_and_mathematics_for_whole_numbers():
    name = "\N{GREEK SMALL LETTER GAMMA}x\N{GREEK CAPITAL LETTER OMEGA}"
    table = dropsde.table(planted(), "loss").set_axis([name, -1, True])
    labels = [line.split(" & ")[0] for line in table.to_latex().splitlines()[4:7]]
    assert labels == [r"\ensuremath{\gamma}x\ensuremath{\Omega}", "$-1$", "true"]


def test_a_cell_without_a_point_has_no_shape_in_the_legend():
    results = planted(scale=np.array([[np.nan], [1], [1]]))
    legend = dropsde.plot_variable(results, "loss", "regularizer", baselines=False).get_legend()
    assert [text.get_text().split(" = ")[-1] for text in legend.texts] == ["simulation", "0.1", "1"]


def test_paired_differences_are_drawn_with_their_intervals():
    axes = dropsde.plot(planted(), "loss", against="gamma", minus="noiseless")["loss"].axes[0]
    assert_close(axes.lines[0].get_xydata().T, [[0.1, 1, 10], (NOISY - PLAIN).mean(1)[RISING]])
    assert_close(np.array(axes.collections[0].get_segments())[..., 1], np.transpose(PAIRED)[RISING])
    assert_close(axes.lines[2].get_ydata(), [0.5] * 3)  # The prediction's own difference
    assert axes.get_yscale() == "linear"
    in_time = dropsde.plot_variable(planted().sel(gamma=0.1), "loss", minus="noiseless")
    assert_close(in_time.lines[0].get_ydata(), (NOISY - PLAIN)[1].mean())


def test_a_variable_is_drawn_against_another():
    means, changes = NOISY.mean(1)[RISING], (NOISY - PLAIN).mean(1)[RISING]
    axes = dropsde.plot_variable(planted(), "loss", "regularizer", baselines=False)
    assert_close(axes.lines[0].get_xydata().T, [2 * means, means])
    shapes = [entry.get_marker() for entry in axes.get_legend().legend_handles[1:]]
    assert shapes == [line.get_marker() for line in axes.lines[1:]]
    assert [text.split("= ")[1] for text in legend_of(axes)[1:]] == ["0.1", "1", "10"]
    axes = dropsde.plot_variable(planted(), "loss", "regularizer", minus="noiseless")
    assert_close(axes.lines[0].get_xydata().T, [2 * changes, changes])
    across = np.array(axes.collections[0].get_segments())[..., 0]
    assert_close(across, 2 * np.transpose(PAIRED)[RISING])


def test_a_variable_of_the_final_weights_is_not_called_a_mean_over_time():
    results = planted()
    results["loss"] = results["loss"].where(results["time"] == 2)
    axes = dropsde.plot_variable(results, "loss", "gamma")
    assert axes.get_title() == "at the end of the run"
    assert_close(axes.lines[0].get_ydata(), NOISY.mean(1)[RISING])
    assert dropsde.plot_variable(results, "loss", "regularizer").get_title().endswith("at its end")


def test_a_key_that_moves_with_another_can_be_the_x_axis():
    sigmas = {"with": "noise.gamma", "values": [0.2, 0.3, 0.1]}
    results = made_up(NOISY, sweep=SWEEP | {"noise.sigma": sigmas})
    line = dropsde.plot_variable(results, "loss", "sigma").lines[0]
    assert_close(line.get_xydata().T, [[0.1, 0.2, 0.3], NOISY.mean(1)[[2, 0, 1]]])


def test_the_command_draws_differences_and_a_lone_cell_is_a_path(tmp_path):
    results = run(tmp_path, baselines=["noiseless"])
    command("plot", tmp_path, "--only", "loss", "--minus", "noiseless", "--against", "regularizer")
    assert (tmp_path / "figures/loss_minus_noiseless_against_regularizer.pdf").exists()
    assert "--only" in command("plot", tmp_path, "--minus", "noiseless").stderr
    path = dropsde.plot_variable(results, "loss", "regularizer").lines[0].get_xydata().T
    assert_close(path, [results[name].mean("replica") for name in ("regularizer", "loss")])


@pytest.mark.parametrize("against", ["gamma", "time", "regularizer"])
def test_runs_on_one_axes_get_their_own_colours_and_all_stay_in_view(against):
    axes, seen = Figure().subplots(), set()
    for scale in (1, 1e3, 1e-3):
        before = len(axes.lines)
        options = {"ax": axes, "baselines": False, "label": f"times {scale:g}", "lw": 3}
        dropsde.plot_variable(planted(scale), "loss", against, **options)
        colours = {to_hex(line.get_color()) for line in axes.lines[before:]}
        assert seen.isdisjoint(colours)
        assert axes.lines[before].get_linewidth() == 3
        seen |= colours
    bottom, top = axes.get_ylim()
    assert all(bottom < y < top for line in axes.lines for y in np.ravel(line.get_ydata()))
    for labels in (legend_of(axes), axes.get_legend_handles_labels()[1]):
        assert {"times 1", "times 1000", "times 0.001"} <= {text.split(",")[0] for text in labels}


def test_what_cannot_be_drawn_or_tabled_is_named():
    results, axes = planted(), Figure().subplots()
    first, second = (made_up(NOISY[:2], cases={a: {}, "c": {"seed": 1}}) for a in "ab")
    dropsde.plot_variable(first, "loss", "case", ax=axes)
    for call, message in [
        (lambda: dropsde.table(results, "los"), "Did you mean 'loss'"),
        (lambda: dropsde.table(results, "loss", "noisless"), "Did you mean 'noiseless'"),
        (lambda: dropsde.plot(results, "time_course", minus="noiseless"), "only a variable"),
        (lambda: dropsde.plot(results, minus="noiseless"), "Name one"),
        (lambda: dropsde.plot_variable(results, "loss", "regulariser"), "mean 'regularizer'"),
        (lambda: dropsde.plot_variable(results, "loss", colour="red"), "colour"),
        (lambda: dropsde.plot_variable(second, "loss", "case", ax=axes), "has a, c on its x"),
    ]:
        with pytest.raises(dropsde.InputError, match=message):
            call()


def test_no_title_is_clipped_at_a_columns_width():
    names = ["a recipe with a name as long as this one", "W" * 40]
    cases = {name: {"model.width": 4 + k} for k, name in enumerate(names)}
    sweep = {"noise.gamma": [0.1, 1], "noise.sigma": [0.1, 0.2]}
    results = made_up(np.broadcast_to(PLAIN[0], (2, 2, 2, 8)), cases=cases, sweep=sweep)
    figures = [*dropsde.plot(results, "final_map", 2.2).values()]
    figures.append(dropsde.plot(results.sel(sigma=0.1), "time_course", 3.25)["time_course"])
    for figure in figures:
        figure.draw_without_rendering()
        titles = [*figure.texts, *(axes.title for axes in figure.axes if axes.get_title())]
        boxes = [title.get_window_extent() for title in titles]
        assert boxes
        assert all(box.x0 >= 0 and box.x1 <= figure.bbox.x1 for box in boxes), titles
        assert all(box.y1 <= figure.bbox.y1 and box.count_overlaps(boxes) == 1 for box in boxes)
