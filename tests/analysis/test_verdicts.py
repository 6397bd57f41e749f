"""Each verdict says yes where it should, and no where it must."""

import numpy as np
import pytest
import xarray as xr

from dropsde.analysis.settled import drift_of_weights
from dropsde.models.factorization.completion import CompletionSample
from dropsde.models.factorization.sensing import SensingPopulation
from dropsde.results.tails import tail_interval
from dropsde.results.tree import scenario_of
from dropsde.scenario import Cell
from dropsde.theory import Bound, FlowResponse
from tests.analysis.test_slow_flow import SENSING, THEORY
from tests.helpers import BERNOULLI, DESCENT, FLOW, OU, assert_close, run, student

LINEAR = {"points": 41, "spacing": "linear"}
COMPLETION = {
    "kind": "matrix_completion",
    "width": 6,
    "target": {"shape": [12, 10], "rank": 2},
    "samples": 200,
    "label_noise": 0.7,
}


def found(name, **settings):
    return run(analyses=[name], **settings)[f"analysis/{name}"]


def status(name, **settings):
    """A crash has the status "error", so it passes for no other."""
    said = found(name, **settings).attrs
    return said.get("mark", said["status"])


def test_a_wrong_regularizer_is_noticed(monkeypatch):
    assert status("regularizer", model=SENSING) == "pass"
    energies = SensingPopulation.energies
    monkeypatch.setattr(SensingPopulation, "energies", lambda *given: energies(*given) / 2)
    assert status("regularizer", model=SENSING) == "differs"


def test_weights_that_follow_slow_noise_feel_less_than_the_penalty():
    settings = {"model": SENSING, "replicas": 16, "record": LINEAR, "noise": OU | {"sigma": 0.2}}
    dynamics = FLOW | {"dt": 0.005, "duration": 4}
    slow, fast = found(
        "regularizer", **settings, dynamics=dynamics, sweep={"noise.gamma": [0.05, 100]}
    )["felt"]
    assert slow < -0.2
    assert fast == pytest.approx(1, abs=0.25)


def test_the_long_run_reaches_the_closed_form_optimum_only_under_fast_noise():
    settings = {
        "model": SENSING,
        "record": LINEAR,
        "replicas": 8,
        "dynamics": DESCENT | {"lr": 0.01, "steps": 2000},
    }
    fresh = found("long_run", **settings, noise=BERNOULLI, baselines=["noiseless", "averaged"])
    assert fresh.attrs["status"] == "pass"
    assert 0 < fresh["excess"] < 0.1
    assert fresh["distance_to_averaged"] < fresh["distance_to_noiseless"]
    assert status("long_run", **settings, noise=OU | {"gamma": 1e-3}) == "not judged"


def test_a_wrong_optimum_is_noticed(monkeypatch):
    exact = SensingPopulation.closed_form_optimum
    monkeypatch.setattr(
        SensingPopulation, "closed_form_optimum", lambda *given: [x / 2 for x in exact(*given)]
    )
    dynamics = DESCENT | {"lr": 0.01, "steps": 2000}
    settings = {"model": SENSING, "record": LINEAR, "replicas": 8, "noise": BERNOULLI}
    assert status("long_run", **settings, dynamics=dynamics) == "differs"


def test_lbfgs_finds_the_closed_form_optimum(monkeypatch):
    exact = found("long_run", model=SENSING)["optimum"]
    monkeypatch.setattr(SensingPopulation, "closed_form_optimum", lambda *given: None)
    assert_close(found("long_run", model=SENSING)["optimum"], exact, 1e-4)


def test_a_wrong_rate_is_noticed(monkeypatch):
    settings = THEORY | {
        "replicas": 16,
        "noise": OU | {"sigma": 0.1},
        "dynamics": FLOW | {"duration": 40},
    }
    monkeypatch.setattr(
        "dropsde.runner.baselines.slow_flow.response_of", lambda *given: FlowResponse(1e6)
    )
    assert status("rate", **settings) == "differs"


@pytest.mark.parametrize(("replicas", "expected"), [(1, "cannot tell"), (32, "pass")])
def test_a_students_rate_is_confirmed_only_with_the_power_to(replicas, expected):
    settings = {"noise": OU | {"sigma": 0.2}, "dynamics": FLOW | {"duration": 200}}
    assert status("rate", **settings, model=student(width=12), replicas=replicas) == expected


def test_only_small_noise_is_held_to_one_curve_in_slow_time(monkeypatch):
    dynamics = {"kind": "flow", "dt": 0.05, "slow_duration": 1}
    settings = {
        "model": SENSING,
        "replicas": 64,
        "record": LINEAR,
        "dynamics": dynamics,
        "noise": OU | {"gamma": 10},
    }
    assert status("small_noise", **settings, sweep={"noise.sigma": [0.1, 0.14]}) == "pass"
    assert status("small_noise", **settings, sweep={"noise.sigma": [0.1, 0.8]}) == "not judged"
    fault = {"sweep": {"noise.sigma": [0.1, 0.2]}, "dynamics": FLOW | {"duration": 100}}
    monkeypatch.setattr(Cell, "slow_rate", property(lambda cell: cell.noise.variance**2))
    assert status("small_noise", **settings | fault) == "differs"


def test_a_run_that_is_too_short_has_not_settled():
    settings = {"model": SENSING, "replicas": 8, "record": LINEAR, "noise": BERNOULLI}
    short = found("settled", **settings, dynamics=DESCENT | {"lr": 0.002, "steps": 400})
    assert short.attrs["status"] == "warn"
    assert "dynamics.steps" in short.attrs["verdict"]
    assert_close(short["slow_times"], 0.2)
    # The factors wander among equivalent rotations, and it takes replicas to tell that from drift.
    settings |= {"replicas": 32}
    assert status("settled", **settings, dynamics=DESCENT | {"lr": 0.02, "steps": 3000}) == "pass"


@pytest.mark.parametrize(
    "noise", [OU | {"gamma": 0.1, "sigma": 0.05}, BERNOULLI | {"p": 0.002}, "none"]
)
def test_a_step_that_is_too_coarse_is_noticed(noise):
    settings = {"model": student(), "replicas": 8, "noise": noise}
    assert status("step", **settings) == "pass"
    coarse = found("step", **settings, dynamics=FLOW | {"dt": 3.5, "duration": 70})
    assert coarse.attrs["status"] == "warn"
    assert "dynamics.dt" in coarse.attrs["verdict"]


def test_a_slow_steady_drift_is_not_called_settled():
    noise, dynamics = OU | {"gamma": 0.3, "sigma": 0.07}, {"kind": "flow", "slow_duration": 0.3}
    settings = {"model": SENSING, "record": LINEAR, "replicas": 64, "noise": noise}
    assert status("settled", **settings, dynamics=dynamics | {"dt": 0.05}) == "warn"


@pytest.mark.parametrize(
    ("loss", "start", "expected"),
    [
        # Along u^2 v = 1, L and R stand still while label noise moves u steadily.
        (lambda w, eta: 0.5 * (w[0] ** 2 * w[1] - 1 - eta[0]) ** 2, [1.5, 1 / 1.5**2], "finding"),
        (lambda w, eta: 4 * (w[0] + w[1] - 2 - 0.2 * eta[0]) ** 2, [1, 1], "pass"),
    ],
    ids=["drift", "jitter"],
)
def test_a_drift_of_the_weights_is_told_from_their_jitter(loss, start, expected):
    settled = found(
        "settled",
        model={"kind": "custom", "width": 1, "init": start, "loss": loss},
        noise={"kind": "gaussian", "sigma": 0.5},
        dynamics=DESCENT | {"lr": 0.04, "steps": 400},
        record={"points": 101, "spacing": "linear"},
        replicas=512,
    )
    assert settled.attrs.get("mark", settled.attrs["status"]) == expected
    assert (settled["weights_drift_low"] > 0.005) == (expected == "finding")


def test_a_random_walk_of_the_weights_is_no_drift_and_a_drift_within_it_is_measured():
    results = run(model=SENSING, record=LINEAR, replicas=400, dynamics=FLOW | {"rate": 1e-9})
    start, random = results["position"].values.copy(), np.random.default_rng(0)
    walk = 0.002 * random.normal(size=start.shape).cumsum(1)
    for drift in (0, 0.05):
        # It grows by `drift` in each quarter of the run, as a share of where it ends.
        growth = 1 + 4 * drift * np.linspace(-1, 0, 41)[:, None]
        results["position"].values[:] = start * growth + walk
        measured = drift_of_weights(results, scenario_of(results)).mean()
        assert float(measured) == pytest.approx(drift, abs=0.002)


def test_updates_that_float32_rounds_away_are_noticed():
    settings = {
        "model": student(width=8),
        "noise": OU | {"sigma": 0.03},
        "dynamics": FLOW | {"dt": 0.001, "duration": 2000},
        "baselines": ["averaged"],
        "replicas": 1,
    }
    stalled = found("step", **settings, precision="float32").attrs
    assert stalled["status"] == "warn"
    assert "precision: float64" in stalled["verdict"]
    strong = settings | {"noise": OU, "dynamics": FLOW | {"duration": 10_000}}
    assert "lost_to_rounding" not in found("step", **strong, precision="float32")


def test_bounds_stand_beside_the_gap_and_a_broken_one_is_noticed(monkeypatch):
    settings = {
        "model": COMPLETION,
        "noise": BERNOULLI,
        "dynamics": DESCENT | {"lr": 1, "steps": 300},
        "replicas": 4,
    }
    result = found("bounds", **settings)
    assert result["value"].sel(bound="Theorem 1") > result["gap"] > 0
    assert result["standing"] == "up to constants"
    assert result["holds"].values.tolist() == [0, 1]
    monkeypatch.setattr(
        CompletionSample, "bounds", lambda *given: [Bound("Wishful", "valid", {"all": 1e-3}, {})]
    )
    assert status("bounds", **settings) == "differs"


def test_noise_beats_early_stopping_only_at_a_good_strength():
    model = COMPLETION | {"target": {"shape": [30, 20], "rank": 1}, "samples": 500}
    settings = {
        "model": model,
        "dynamics": DESCENT | {"lr": 1, "steps": 1500, "batch_size": 100},
        "replicas": 8,
    }
    verdicts = (
        found(
            "early_stopping", **settings, noise=BERNOULLI | {"p": p}, baselines=["noiseless"]
        ).attrs["verdict"]
        for p in (0.6, 0.01)
    )
    assert "noise beats" in next(verdicts)
    assert "does not clearly beat" in next(verdicts)


@pytest.mark.parametrize("replicas", [1, 8])
def test_tail_intervals_cover_a_known_mean_despite_autocorrelation(replicas):
    """Frozen weights under OU noise have a noisy loss whose mean is exactly L + vR."""
    repeats = 300
    frozen = run(
        model=student(width=3, init={"weights": [[1, 0.5], [-0.3, 0.8], [0.2, -0.6]]}),
        noise=OU | {"sigma": 0.2},
        dynamics={"kind": "flow", "rate": 1e-15, "dt": 0.5, "duration": 200},
        record={"points": 401, "spacing": "linear"},
        replicas=repeats * replicas,
    )
    grouped = frozen["noisy_loss"].values.reshape(repeats, replicas, -1)
    tails = tail_interval(
        xr.DataArray(grouped, {"time": frozen["time"]}, ("repeat", "replica", "snapshot"))
    )
    truth = 0.1221443835 + 0.04 * 0.3966666667
    assert 0.9 <= np.mean((tails["low"] < truth) & (truth < tails["high"])) <= 0.99


def test_too_few_replicas_never_pass_for_settled():
    model = {"kind": "matrix_sensing", "width": 4, "target": {"shape": [4, 3], "rank": 2}}
    noise = OU | {"gamma": 5, "sigma": 0.3}
    assert status("settled", model=model, record=LINEAR, noise=noise) == "warn"


def test_drops_too_rare_to_sample_do_not_deny_the_identity():
    assert status("regularizer", model=SENSING, noise=BERNOULLI | {"p": 1e-5}) == "cannot tell"
