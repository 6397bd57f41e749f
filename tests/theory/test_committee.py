"""The soft committee machine's equations, against sampling and the known best keep rate."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import erf

from dropsde.models.network.figures import best_rate
from dropsde.theory.committee import CommitteeMachine
from tests.helpers import assert_close, run

DIM = 300
KNOWN = CommitteeMachine(2, 1.0, (1.0,), 0.3**2, 1.0, 1.0, 0.5 / DIM, DIM)


def test_the_best_keep_rate_is_the_known_one():
    def final_loss(keep_rate):
        machine = replace(KNOWN, keep_rate=keep_rate)
        return machine.loss(machine.grams(np.diag([0.0, 0, 1]), [0, 5 * DIM]))[-1]

    assert abs(minimize_scalar(final_loss, bounds=(0.4, 1)).x - 0.688) < 0.001


def test_the_equations_give_the_mean_step():
    random, count = np.random.default_rng(0), 400_000
    machine = CommitteeMachine(2, 0.7, (1.0, -0.5), 0.2, 0.6, 1.5, 0.1, 10)
    rows = random.normal(size=(4, 4)) / 2
    z = random.normal(size=(count, 4)) @ rows.T
    masks = np.c_[1.5 * (random.random((count, 2)) < 0.6), np.ones((count, 2))]
    residuals = masks * erf(z / 2**0.5) @ [0.7, 0.7, -1, 0.5] + random.normal(0, 0.2**0.5, count)
    # Each row moves by this times the example, whose squared norm is about the dimension.
    moves = -0.2 * 0.7 * residuals[:, None] * masks * np.exp(-(z**2) / 2) * (2 / np.pi) ** 0.5
    moves[:, 2:] = 0
    sampled = (moves.T @ z + z.T @ moves + 10 * moves.T @ moves) / count
    before, after = machine.grams(rows @ rows.T, [0, 1e-3])
    np.testing.assert_allclose((after - before) / 1e-3, sampled, atol=0.01 * abs(sampled).max())


def test_the_prediction_starts_at_the_runs_own_loss_and_declines_other_settings():
    model = {"kind": "mlp", "width": 2, "activation": "erf", "readout": 0.5, "init": {"std": 0.2}}
    results = run(
        model=model | {"teacher": {"dim": 20, "units": 2, "label_noise": 0.3}},
        noise={"kind": "bernoulli", "p": 0.2, "rescale": False},
        dynamics={"kind": "descent", "lr": 0.01, "steps": 2, "batch_size": 1},
        baselines=["predicted"],
        cases={"plain": {}, "bias": {"model.bias": True}},
    )
    start = results.isel(case=0, snapshot=0)
    for name in ("loss", "regularizer", "penalty"):
        assert_close(start[f"predicted/{name}"], start[name])
    assert start["predicted/flagged"].all()
    assert "model.bias" in results["predicted"].attrs["declined"]


def test_the_best_rate_is_found_between_the_points_and_never_at_an_end():
    rates = np.linspace(0.9, 0.1, 9)
    centres = np.random.default_rng(0).normal(0.63, 0.1, 100)
    best = best_rate(rates, (rates[:, None] - centres) ** 2)
    assert abs(best.mean - centres.mean()) < 1e-3
    np.testing.assert_allclose(best.high - best.low, 2 * 1.96 * centres.std() / 10, 0.15)
    assert np.isnan(best_rate(rates, rates[:, None]).mean)
