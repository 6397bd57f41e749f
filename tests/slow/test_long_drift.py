"""The slow flow at scale, and against simulations long enough to resolve a few per cent."""

import numpy as np
import pytest
from numpy.linalg import norm
from torch.func import grad

import dropsde
from dropsde.report.figures.style import FAINT
from dropsde.theory.manifold import (
    FlowResponse,
    slow_drift,
)
from tests.analysis.test_slow_flow import LABEL_NOISE, SENSING, THEORY
from tests.helpers import BERNOULLI, DESCENT, FLOW, OU, assert_close, last, run, student
from tests.models.test_networks import MLP
from tests.theory.test_manifold import (
    drop_connect,
    fitted,
    normal,
    tensor,
)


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


def test_limit_predicts_the_displacement_where_katzenberger_misses():
    results = run(
        **THEORY,
        replicas=512,
        precision="float32",
        noise={"kind": "ou", "sigma": 0.05},
        dynamics={"kind": "flow", "method": "heun", "dt": 0.02, "slow_duration": 0.25},
        cases={
            "middle": {"noise.gamma": 10},
            "fast": {"noise.gamma": 100, "dynamics.dt": 0.005},
        },
        analyses=["rate"],
    )
    found = results["analysis/rate"]
    assert (found["miss_of_limit"] < 0.02).all()
    assert found["miss_of_katzenberger"].sel(case="middle") > 0.3
    assert found.attrs["status"] == "pass"


@pytest.mark.parametrize("noise", [OU | {"gamma": 0.5}, {"kind": "gaussian"}])
def test_limit_predicts_descent_with_a_large_step(noise):
    dynamics = {"kind": "descent", "lr": 0.1, "slow_duration": 0.25}
    results = run(
        **THEORY, replicas=256, noise=noise | {"sigma": 0.04}, dynamics=dynamics, analyses=["rate"]
    )
    assert (
        results["analysis/rate/miss_of_limit"]
        < 0.02
        < results["analysis/rate/miss_of_katzenberger"]
    )


def test_the_flows_start_where_noiseless_descent_ends_and_reach_the_induced_regularizer():
    model = SENSING | {"init": {"std": 0.6}}
    dynamics = DESCENT | {"steps": 3000}
    results = run(
        model=model, noise=BERNOULLI, dynamics=dynamics, baselines=["noiseless", "katzenberger"]
    )
    flow = results["katzenberger"]
    assert_close(flow["position"].isel(snapshot=0), last(results["noiseless/position"]), 1e-7)
    assert flow["loss"].max() < 1e-16
    assert_close(last(flow["regularizer"] / flow["induced_regularizer"]), 1, 1e-3)


def test_the_students_rate_matches_its_prediction_from_slow_to_fast_noise():
    settings = {
        "model": student(width=50),
        "replicas": 16,
        "noise": OU | {"sigma": 0.125},
        "analyses": ["rate"],
    }
    cases = {"slow": {"noise.gamma": 0.01, "dynamics.dt": 0.25, "dynamics.duration": 30_000}}
    cases |= {str(gamma): {"noise.gamma": gamma} for gamma in (0.1, 1, 10)}
    found = run(**settings, precision="float32", dynamics=FLOW | {"duration": 4000}, cases=cases)[
        "analysis/rate"
    ]
    np.testing.assert_allclose(found["measured"], found["predicted"], rtol=0.1)
    assert found.attrs["status"] == "pass"


def test_label_noise_drifts_although_katzenbergers_flow_stands_still(tmp_path):
    given = LABEL_NOISE | {"replicas": 64, "dynamics": DESCENT | {"lr": 0.12, "steps": 300}}
    for results in (run(tmp_path, **given), run(start=tmp_path, **given)):
        assert results["analysis/rate/measured"] == pytest.approx(1, abs=0.1)
        assert results["analysis/rate"].attrs["status"] == "pass"


def test_many_weights_and_many_components_cost_only_the_rank():
    """With one output, each component slows by its own factor. A dense H would take 20 GB."""
    w, x = normal(50_000) / 100, normal(1, 99, seed=1)
    outputs, gamma = drop_connect(x, 500), np.geomspace(0.1, 10, 50_000)
    loss, jacobian = fitted(outputs, w, len(w)), grad(lambda w: outputs(w, 0)[0])
    across = jacobian(w)
    slowed = tensor(gamma / (gamma + 2 * float(across @ across)))
    gradient = grad(lambda w: slowed @ (w * jacobian(w)).square())(w)
    expected = across * (across @ gradient) / (across @ across) - gradient
    drift = slow_drift(loss, w, np.ones(len(w)), response=FlowResponse(gamma))
    assert norm(drift - expected.numpy()) < 1e-8 * expected.norm()
