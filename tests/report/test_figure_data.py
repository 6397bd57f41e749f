"""Each figure shows the stored numbers of the cell that it names.

The sweeps are given out of order, so that a figure which goes by position fails.
"""

import numpy as np
import pytest

import dropsde
from tests.analysis.test_slow_flow import SENSING
from tests.analysis.test_verdicts import COMPLETION
from tests.helpers import BERNOULLI, DESCENT, OU, assert_close, last, run

EVEN = {"points": 9, "spacing": "linear"}
GAMMAS, SIGMAS, DROPS = [0.1, 1, 10], [0.1, 0.2], [0.1, 0.4]


def axes_of(results, name):
    return dropsde.plot(results, only=name)[name].axes


def shows(axes, values):
    """Tell whether one of the lines has just these heights."""
    values = np.asarray(values, float)
    heights = (np.asarray(line.get_ydata(), float) for line in axes.lines)
    return any(y.shape == values.shape and np.allclose(y, values, 1e-6, 0) for y in heights)


def mean(values):
    return values.mean("replica")


def tail(values):
    return mean(values.isel(snapshot=slice(5, None)).mean("snapshot"))


@pytest.fixture(scope="module")
def students():
    return run(
        sweep={"noise.gamma": [10, 0.1, 1], "noise.sigma": [0.2, 0.1]},
        record=EVEN,
        baselines=["noiseless", "predicted"],
        analyses=["crossover", "regularizer", "long_run", "rate", "small_noise", "noise"],
    )


def test_prediction(students):
    above, *_, below = axes_of(students, "prediction")[:4]
    for sigma in SIGMAS:
        assert shows(above, tail(students["norm_spread"]).sel(gamma=GAMMAS, sigma=sigma))
    sigma = float(below.get_title().split("= ")[1])
    for gamma in GAMMAS:
        assert shows(below, mean(students["predicted/norm_spread"]).sel(gamma=gamma, sigma=sigma))


def test_time_course(students):
    first = axes_of(students, "time_course")[0]
    assert first.get_title().endswith("0.1")
    for name in ("loss", "noiseless/loss"):
        assert shows(first, mean(students[name]).sel(gamma=10, sigma=0.1))
    assert not shows(first, mean(students["loss"]).sel(gamma=10, sigma=0.2))


def test_final_map(students):
    (mesh,) = axes_of(students, "final_map")[0].collections
    expected = tail(students["norm_spread"]).sel(gamma=GAMMAS, sigma=SIGMAS)
    assert_close(mesh.get_array(), expected.transpose("sigma", "gamma"))


@pytest.mark.parametrize(
    ("figure", "name"),
    [
        ("crossover", "crossover/felt"),
        ("regularization_rate", "rate/measured"),
        ("regularization_rate", "rate/predicted"),
    ],
)
def test_findings_along_gamma(students, figure, name):
    expected = students[f"analysis/{name}"].sel(gamma=GAMMAS, sigma=0.1)
    assert shows(axes_of(students, figure)[0], expected)


def test_collapse(students):
    axes = axes_of(students, "collapse")[0]
    for sigma, line in zip(SIGMAS, axes.lines, strict=True):
        assert_close(line.get_xdata(), sigma**2 * students["time"])
        assert_close(line.get_ydata(), mean(students["regularizer"]).sel(gamma=0.1, sigma=sigma))


def test_noise(students):
    found, (correlation, slowest, *_) = students["analysis/noise"], axes_of(students, "noise")
    assert shows(slowest, found["process_path"][0, :, 0])
    assert shows(correlation, found["autocorrelation"][0, 1:])
    theory = correlation.lines[0]
    assert_close(theory.get_ydata(), np.exp(-0.1 * theory.get_xdata()))


def test_figures_of_sensing():
    results = run(
        model=SENSING,
        noise=OU | {"gamma": 10},
        sweep={"noise.sigma": [0.2, 0.1]},
        record=EVEN
        | {"measure": {"left": lambda w: w["u"].norm(), "right": lambda w: w["v"].norm()}},
        baselines=["limit"],
        analyses=["rate", "long_run"],
    )
    weak = results.sel(sigma=0.1)
    assert shows(axes_of(results, "spectrum")[0], mean(weak["singular_values"]).isel(mode=1))
    for name in ("regularizer", "induced_regularizer"):
        assert shows(axes_of(results, "induced_regularizer")[0], mean(weak[name]))
    assert shows(axes_of(results, "own_measurements")[0], mean(weak["right"]))
    assert shows(axes_of(results, "slow_flow")[0], weak["analysis/rate/progress"])
    for name in ("optimum", "tail_objective"):
        expected = results[f"analysis/long_run/{name}"].sel(sigma=SIGMAS)
        assert shows(axes_of(results, "optimum")[0], expected)


def test_figures_of_completion():
    results = run(
        model=COMPLETION,
        noise=BERNOULLI,
        dynamics=DESCENT | {"lr": 1},
        sweep={"noise.p": DROPS[::-1]},
        record=EVEN,
        baselines=["noiseless"],
        analyses=["early_stopping", "bounds"],
    )
    ordered = results.sel(p=DROPS)
    assert shows(axes_of(results, "learning_curves")[1], mean(ordered["test_rmse"])[0])
    gap, bound = axes_of(results, "bounds")
    assert shows(gap, mean(last(ordered["test_loss"] - ordered["loss"])))
    assert shows(bound, ordered["analysis/bounds/value"].sel(bound="Theorem 1"))
    plain = ordered["noiseless/test_rmse"][0]
    expected = [mean(last(plain)), mean(plain.min("snapshot")), *mean(last(ordered["test_rmse"]))]
    written = [each.get_text().split()[0] for each in axes_of(results, "rmse_table")[0].texts[-4:]]
    assert written == [f"{float(each):.4f}" for each in expected]


def test_figures_of_networks():
    model = {"kind": "mlp", "width": 4, "teacher": {"dim": 3, "units": 2}, "samples": 20}
    results = run(
        model=model, noise=BERNOULLI, dynamics=DESCENT, record=EVEN, sweep={"model.width": [6, 4]}
    )
    names = ["loss", "test_loss", "gap", "rademacher_as_stated"]
    for axes, name in zip(axes_of(results, "capacity"), names, strict=True):
        assert shows(axes, tail(results[name]).sel(width=[4, 6]))
    assert shows(axes_of(results, "path_norm")[0], mean(results["path_norm"].sel(width=4) ** 2 / 2))


def test_no_panel_loses_its_curve_to_the_limits_of_the_first():
    results = run(
        model={"kind": "mlp", "width": 4, "teacher": {"dim": 3, "scale": 0.01}, "samples": 20},
        noise=BERNOULLI,
        dynamics=DESCENT | {"steps": 400},
        sweep={"noise.p": [0.01, 0.6]},
    )
    for axes in axes_of(results, "path_norm"):
        assert axes.get_yscale() == "log"
        assert all(axes.get_ylim()[0] < min(line.get_ydata()) for line in axes.lines)


def test_recovered_weights():
    results = run(
        model={"kind": "sparse_regression", "width": 8, "support": 2, "samples": 5},
        dynamics=DESCENT | {"lr": 0.001},
    )
    axes, found = axes_of(results, "recovered_weights")[0], results["coefficients"]
    assert all(shows(axes, each) for each in found)
