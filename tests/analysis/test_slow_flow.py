import numpy as np
import pytest

from dropsde.runner.baselines import slow_flow
from dropsde.theory import equalized_factors
from dropsde.theory.equalization import cluster_spectrum, flow_slowdown
from tests.helpers import BERNOULLI, DESCENT, FLOW, OU, assert_close, last, run, student

U, V = np.array([[1.2, 0.1, 0.2], [0, 0.8, 0.1]]), np.array([[1, 0.1, 0.2], [0.2, 0.8, 0.15]])
SENSING = {
    "kind": "matrix_sensing",
    "width": 3,
    "target": {"matrix": U @ V.T},
    "init": {"u": U, "v": V},
}
THEORY = {"model": SENSING, "baselines": ["limit", "katzenberger"]}


def test_a_path_that_stops_early_says_so_and_is_not_taken_for_diverged(monkeypatch):
    monkeypatch.setattr("dropsde.theory.manifold.path._MAX_EVALUATIONS", 8)
    limit = run(**THEORY, noise=BERNOULLI, dynamics=DESCENT | {"steps": 3000})["limit"]
    assert "it stops early" in limit.attrs["declined"]
    assert limit["loss"].notnull().all("replica").values[[0, -1]].tolist() == [True, False]
    assert not limit["diverged"].any()


def test_a_drift_that_is_short_beside_the_jitter_is_flagged():
    """Equalized factors have almost no way to go, however long the run."""
    u, v = equalized_factors(U @ V.T, 3)
    model = SENSING | {"init": {"u": u, "v": v}}
    settings = {"noise": OU | {"sigma": 0.1, "gamma": 10}, "dynamics": FLOW | {"duration": 4}}
    limit = run(model=model, **settings, replicas=1, baselines=["limit"])["limit"]
    assert "too short beside the weights' jitter" in limit.attrs["flags"]


def test_a_miss_of_katzenbergers_flow_within_its_range_is_reported(monkeypatch):
    monkeypatch.setattr(slow_flow, "_MAX_LAG", np.inf)
    monkeypatch.setattr(slow_flow, "_MAX_DIFFERENCE", np.inf)
    settings = {"noise": OU | {"sigma": 0.05, "gamma": 5}, "dynamics": FLOW | {"duration": 20}}
    rate = run(**THEORY, **settings, replicas=32, analyses=["rate"])["analysis/rate"]
    assert rate.attrs["status"] == "differs"
    assert rate.attrs["verdict"].startswith("`katzenberger` misses the run's displacement by")


def test_the_two_meet_at_large_gamma():
    tiny = {"kind": "flow", "dt": 0.05, "duration": 0.05}
    results = run(**THEORY, replicas=1, noise=OU | {"gamma": 2000, "sigma": 0.5}, dynamics=tiny)
    limit, katzenberger = (
        last(results[name]["position"]) - results[name]["position"][0, 0]
        for name in THEORY["baselines"]
    )
    assert np.linalg.norm(limit - katzenberger) < 0.005 * np.linalg.norm(limit)


def test_with_one_output_limit_is_katzenberger_slowed_by_a_known_factor():
    scalar = SENSING | {
        "width": 2,
        "target": {"matrix": [[1]]},
        "init": {"u": [[1, 0.5]], "v": [[0.8, 0.4]]},
    }
    results = run(**THEORY | {"model": scalar}, replicas=1, noise=OU | {"sigma": 0.01, "gamma": 3})
    limit, katzenberger = (
        np.linalg.norm(results[name]["position"].diff("snapshot").sum("snapshot"))
        for name in THEORY["baselines"]
    )
    assert limit / katzenberger == pytest.approx(3 / (3 + 2 * (1 + 0.25 + 0.64 + 0.16)), rel=1e-3)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (SENSING | {"width": 1, "init": {"std": 0.5}}, "no zero-loss point"),
        ({"kind": "mlp", "width": 2000, "samples": 2, "test_samples": 2}, "too many"),
        (
            SENSING
            | {
                "target": {"matrix": [[1, 0], [0, 1e-6]]},
                "init": {"u": [[1, 0, 0], [0, 1e-3, 0]], "v": [[1, 0, 0], [0, 1e-3, 0]]},
            },
            "no spectral gap",
        ),
        (student(), "no third derivative"),
    ],
)
def test_where_theory_does_not_apply_the_run_goes_on_and_says_why(model, reason):
    results = run(model=model, baselines=["limit"], analyses=["rate", "long_run"])
    assert reason in results["limit"].attrs["declined"]
    assert results["loss"].notnull().all()
    assert not results.attrs["problems"]


def test_the_predicted_equalization_has_its_reference_values():
    angles = np.radians([20, 80, 150])
    spectrum = cluster_spectrum(
        np.stack([np.cos(angles), np.sin(angles)], 1), np.array([17, 16, 17]), 50**-0.5
    )
    assert_close(
        [flow_slowdown(*spectrum, 1, gamma) for gamma in (0.01, 0.1, 1, 10)],
        [0.025, 0.164, 0.626, 0.941],
        1e-3,
    )


LABEL_NOISE = {
    "model": {"kind": "custom", "width": 1, "init": [2, 0.5]}
    | {"loss": lambda w, eta: (w[0] * w[1] - 1 - eta[0]) ** 2},
    "noise": {"kind": "gaussian", "sigma": 0.1},
    "baselines": ["limit", "katzenberger"],
    "analyses": ["rate"],
}


def test_limit_declines_fresh_noise_under_heuns_method():
    results = run(**LABEL_NOISE, dynamics=FLOW | {"method": "heun"})
    assert "and not Heun's" in results["limit"].attrs["declined"]
