"""Schedules, lags, draws, noise on the gradient and online SGD, all in one run."""

import numpy as np
import pytest
from scipy.linalg import toeplitz

from tests.helpers import assert_close, last, run


def ramp(first, final):
    return {"schedule": [first, final], "times": [0, 20]}


COMMITTEE = {"kind": "mlp", "width": 3, "activation": "erf", "readout": 1, "teacher": {"dim": 4}}
ONLINE = {"kind": "descent", "lr": ramp(0.05, 0.01), "batch_size": 2, "draws": 2, "momentum": 0.5}
PUSH = {"kind": "gaussian", "at": "gradient", "sigma": ramp(0.1, 0.3), "lags": [-0.4, 0.1]}
MASK = {"kind": "telegraph", "p": 0.3, "gamma": ramp(0.1, 1)}


@pytest.mark.parametrize(
    ("noise", "baselines"),
    [
        (MASK | {"p": ramp(0.4, 0.1)}, ["averaged", "implicit"]),
        (MASK | {"rescale": False}, ["noiseless", "averaged"]),
    ],
)
def test_two_halves_equal_the_whole_run(noise, baselines, tmp_path):
    def run_for(steps, out=None, **settings):
        noises = {"noise": noise, "extra_noise": {"push": PUSH}, "baselines": baselines}
        return run(out, model=COMMITTEE, dynamics=ONLINE | {"steps": steps}, **noises, **settings)

    run_for(11, tmp_path)
    whole, second_half = run_for(20), run_for(9, start=str(tmp_path))
    for name in ("loss", "noisy_loss", *(f"{baseline}/loss" for baseline in baselines)):
        assert_close(last(second_half[name]), last(whole[name]), 1e-12)


def test_free_weights_spread_by_the_sum_of_their_correlated_kicks():
    def flat(weights, eta):
        return 0 * ((1 + eta) * weights).sum()

    results = run(
        model={"kind": "custom", "width": 2000, "loss": flat, "init": [0.0] * 2000},
        noise=PUSH,
        dynamics={"kind": "descent", "lr": ONLINE["lr"], "steps": 20, "draws": 2},
        baselines=["implicit"],
        record={"points": 2, "weights": True},
        replicas=8,
    )
    kicks = np.linspace(0.05, 0.01, 20, endpoint=False) * np.linspace(0.1, 0.3, 20, endpoint=False)
    variance = kicks @ toeplitz(np.pad([1, -0.4, 0.1], (0, 17))) @ kicks / 2
    for group in (results, results["implicit"]):
        assert float(group["parameters"].var()) == pytest.approx(variance, rel=0.04)
