"""The three bounds for networks, worked out from a trained module and its inputs."""

import math

import pytest
import torch

import dropsde
from dropsde.objectives.snapshot import position_of
from tests.helpers import BERNOULLI, DESCENT, objective_and_weights, run

WIDTH, EXAMPLES = 6, 40


def test_each_bound_has_the_value_that_its_formula_gives():
    x = torch.randn(EXAMPLES + 10, 3, generator=torch.Generator().manual_seed(0)).double()
    data = {"kind": "arrays", "x": x, "y": x[:, :1].tanh(), "test_fraction": 0.2}
    settings = {"model": {"kind": "mlp", "width": WIDTH}, "data": data, "dynamics": DESCENT}
    train = objective_and_weights(**settings)[0].sample.train.inputs[0]
    results = run(
        **settings,
        noise=BERNOULLI,
        record={"points": 2, "weights": True},
        replicas=1,
        analyses=["bounds"],
    )
    below, above = (each.detach() for each in dropsde.trained_module(results).parameters())
    amplitudes = above[0].abs() * (train @ below.T).relu().square().mean(0).sqrt()
    regularizer, confidence = float(amplitudes.square().sum()), math.sqrt(math.log(40) / 80)
    # Whitened inputs have the identity as their second moment.
    whitened_norm, scale = math.sqrt(3 * EXAMPLES), 1 + math.sqrt(2 * regularizer * WIDTH)
    expected = {
        "Lemma 1": math.sqrt(WIDTH * regularizer / EXAMPLES),
        "Theorem 2": scale * math.sqrt(2 * regularizer * WIDTH / EXAMPLES) + scale**2 * confidence,
        "Two-layer ReLU": 16 * float(amplitudes.sum()) * whitened_norm / (EXAMPLES * 0.5**0.5)
        + 12 * confidence,
    }
    assert results["analysis/bounds/value"].to_series().to_dict() == pytest.approx(expected)


def test_the_sketch_keeps_distances_within_about_five_per_cent():
    objective, _ = objective_and_weights(model={"kind": "mlp", "width": 300, "samples": 4})
    random = torch.Generator().manual_seed(0)
    # With a common part too, which sums without random signs would blow up.
    moves = torch.randn(400, objective.model.size, generator=random).double() + 0.2
    errors = position_of(objective.model, moves).norm(dim=-1) / moves.norm(dim=-1) - 1
    assert 0.03 < errors.square().mean().sqrt() < 0.05
    assert errors.abs().quantile(0.95) < 0.1
