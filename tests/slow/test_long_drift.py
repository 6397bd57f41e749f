"""The slow flow against simulations that are long enough to resolve a few per cent."""

import numpy as np
import pytest

import dropsde
from dropsde.report.figures.style import FAINT
from tests.analysis.test_slow_flow import THEORY
from tests.helpers import (
    DESCENT,
    OU,
    run,
)
from tests.models.test_networks import MLP


def test_under_slow_noise_limit_misses_by_under_two_per_cent_and_in_proportion_to_v():
    found = run(
        **THEORY,
        replicas=2048,
        precision="float32",
        noise={"kind": "ou", "gamma": 0.5},
        dynamics={"kind": "flow", "method": "heun", "dt": 0.05, "slow_duration": 0.25},
        record={"points": 2},
        sweep={"noise.sigma": [0.025, 0.05, 0.1]},
        analyses=["rate"],
    )["analysis/rate"]
    assert found["miss_of_limit_high"][0] < 0.02
    assert found["miss_of_katzenberger_low"][0] > 0.8
    # The bias is real. Twice the sigma gives four times as much of it, and not two or eight.
    low, high = (found[f"miss_of_limit_{end}"].values for end in ("low", "high"))
    assert low[1] > 0
    assert 2 < low[2] / high[1] < 4 < high[2] / low[1] < 8


def test_limit_covers_several_places_label_noise_cross_entropy_momentum_and_decay():
    data = {"kind": "arrays", "x": np.array([[1, 0.5], [-0.5, 1]]), "y": np.array([0, 1])}
    results = run(
        model={"kind": "mlp", "activation": "tanh", "hidden": [3], "width": 3},
        data=data | {"test_fraction": 0},
        criterion={"kind": "cross_entropy", "smoothing": 0.4},
        noise={"kind": "ou", "gamma": 0.3, "sigma": 0.06, "at": "hidden"},
        extra_noise={"labels": {"kind": "gaussian", "sigma": 0.03, "at": "labels"}},
        dynamics={
            "kind": "descent",
            "lr": 0.1,
            "steps": 1500,
            "momentum": 0.5,
            "weight_decay": 2e-4,
        },
        replicas=8,
        baselines=["limit"],
        analyses=["rate"],
    )
    assert "declined" not in results["limit"].attrs
    assert results["analysis/rate/measured"] == pytest.approx(1, abs=0.1)


def test_each_slow_flow_is_flagged_where_it_misses_and_only_the_rest_is_judged():
    cases = {
        "fresh": {"noise": {"kind": "gaussian", "sigma": 0.1}},
        "slow": {"noise.gamma": 0.1},
        "short": {"noise.gamma": 0.002},
        "mask": {"noise": {"kind": "telegraph", "p": 0.01, "gamma": 0.05}},
    }
    results = run(
        **THEORY,
        replicas=256,
        noise=OU | {"sigma": 0.1},
        dynamics=DESCENT | {"lr": 0.01, "steps": 1500},
        cases=cases,
        analyses=["rate"],
    )
    rate = results["analysis/rate"]
    for name, expected in ("limit", [0, 0, 1, 1]), ("katzenberger", [0, 1, 1, 1]):
        assert results[f"{name}/flagged"].mean("replica").values.tolist() == expected
        assert (rate[f"miss_of_{name}"] > 0.1).values.tolist() == expected
    assert "(case=mask), because a mask lasts long" in results["limit"].attrs["flags"]
    assert rate["flagged"].values.tolist() == [0, 0, 1, 1]
    assert rate.attrs["verdict"].endswith("That covers 2 of 4 cells.")

    figures = dropsde.plot(results, only=["slow_flow", "regularization_rate"])
    opacities = [line.get_alpha() for line in figures["slow_flow"].axes[0].lines]
    # Two are of `limit`, and `katzenberger` has one for each of the two variances.
    assert opacities.count(FAINT) == 4
    lines = figures["regularization_rate"].axes[0].lines
    assert [len(line.get_xdata()) for line in lines if line.get_mfc() == "white"] == [2]


def test_the_slow_flow_holds_for_a_small_tanh_network():
    model = MLP | {"activation": "tanh", "samples": 2, "teacher": {"dim": 2, "scale": 3}}
    dynamics = {"kind": "descent", "lr": 0.1, "slow_duration": 1}
    noise = {"kind": "ou", "gamma": 0.2, "sigma": 0.05}
    results = run(
        model=model,
        replicas=16,
        noise=noise,
        dynamics=dynamics,
        baselines=["limit"],
        analyses=["rate"],
    )
    assert results["analysis/rate/measured"] == pytest.approx(1, abs=0.1)
