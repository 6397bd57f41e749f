"""Masks of zeros and ones (`rescale: false`), against plain loops and closed forms."""

import numpy as np
import pytest
import torch
from torch import nn

import dropsde
from dropsde.engines.batch import Batch
from dropsde.errors import ScenarioError
from dropsde.runner.plan import Plan
from tests.helpers import (
    DESCENT,
    assert_close,
    last,
    mean_over_all_masks,
    objective_and_weights,
    run,
    scenario,
    student,
)

P = 0.25
MASK = {"kind": "bernoulli", "p": P, "rescale": False}
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(12, 3)), RANDOM.normal(size=(12, 1))
DATA = {"kind": "arrays", "x": X, "y": Y, "test_fraction": 0, "center": False}
MLP = {"kind": "mlp", "width": 4, "depth": 2, "bias": True, "activation": "tanh"}
SENSING = {"kind": "matrix_sensing", "width": 3, "target": {"matrix": [[1, 0], [0, 2]]}}


def module():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def test_training_is_a_plain_loop_with_masks_of_zeros_and_ones():
    settings = {
        "model": {"kind": "mlp", "width": 4, "activation": "tanh"},
        "data": DATA,
        "noise": MASK,
        "dynamics": DESCENT | {"steps": 10},
        "record": {"points": 2, "weights": True},
        "replicas": 1,
    }
    batch = Batch([scenario(**settings).cells[()]], [0])
    state, x, y = batch.start(), torch.tensor(X), torch.tensor(Y)
    rows, readout = (
        w[0, 0].clone().requires_grad_() for w in batch.model.unpack(state.weights).values()
    )
    for mask in batch.take(state, 10).eta[0][0, 0, :, 0, :4] > -1:
        loss = (((x @ rows.T).tanh() * mask) @ readout.T - y).square().mean()
        steps = torch.autograd.grad(loss, [rows, readout])
        rows, readout = rows - 0.05 * steps[0], readout - 0.05 * steps[1]
    results, units = run(**settings), (x @ rows.T).tanh().detach() * readout.detach()
    assert_close(results["parameters"][0], torch.cat([rows.ravel(), readout.ravel()]).detach())
    assert_close(last(results["loss"]), ((1 - P) * units.sum(1) - y[:, 0]).square().mean())
    assert_close(last(results["penalty"]), P * (1 - P) * units.square().mean(0).sum())


@pytest.mark.parametrize(
    "settings",
    [
        {"model": student(width=4)},
        {"model": SENSING},
        {"model": SENSING | {"samples": 5}},
        {"model": MLP, "data": DATA},
        {"model": {"kind": "linear"}, "data": DATA, "noise": MASK | {"at": "inputs"}},
        {"model": MLP, "data": DATA, "extra_noise": {"more": MASK | {"at": "readout"}}},
    ],
)
def test_the_mean_loss_is_the_measured_loss_plus_the_penalty(settings):
    objective, weights = objective_and_weights(**{"noise": MASK} | settings)
    expected = objective.loss(weights) + P / (1 - P) * objective.regularizer(weights)
    assert_close(mean_over_all_masks(objective, weights, P), expected)


@pytest.mark.parametrize("samples", [None, 20])
def test_a_student_without_rescaling_is_one_with_a_smaller_beta(samples):
    shared = {"dynamics": DESCENT, "baselines": ["noiseless", "averaged"]}
    swept = run(
        model=student(beta=2, samples=samples), noise=MASK, sweep={"noise.p": [0, P, 0.5]}, **shared
    )
    for p in (0, P, 0.5):
        model = student(beta=2 * (1 - p), samples=samples)
        same = run(model=model, noise={"kind": "bernoulli", "p": p}, **shared)
        for name in {
            "weights",
            "loss",
            "noisy_loss",
            "penalty",
            "test_loss",
            "amplitude_sum",
        } & set(same):
            assert_close(swept[name].sel(p=p), same[name], 1e-7)
            assert_close(swept[f"averaged/{name}"].sel(p=p), same[f"averaged/{name}"], 1e-7)
        assert_close(swept["noiseless/loss"].sel(p=p), swept["loss"].sel(p=0))


@pytest.mark.parametrize(
    ("model", "at"),
    [
        (MLP | {"readout": 0.5}, ["hidden", "inputs", "weights", "features.1", "readout"]),
        ({"kind": "module", "module": module}, ["inputs", "1", "weights"]),
    ],
)
def test_the_trained_module_has_the_factor(model, at):
    results = run(
        model=model,
        data=DATA,
        noise=MASK | {"at": at},
        dynamics=DESCENT | {"steps": 3},
        record={"points": 2, "weights": True},
        baselines=["noiseless", "averaged"],
    )
    for name in (None, "noiseless", "averaged"):
        outputs = dropsde.trained_module(results, baseline=name)(torch.tensor(X)).detach().numpy()
        assert_close(np.square(outputs - Y).mean(), last(results[f"{name or ''}/loss"])[0])


@pytest.mark.parametrize(
    ("noise", "problem"),
    [
        ({"kind": "gaussian", "sigma": 1, "rescale": False}, "no mask"),
        (MASK | {"p": {"schedule": [0.5, 0]}}, "one p"),
        (MASK | {"until": 1}, "one p"),
        (MASK | {"at": "labels"}, "scales"),
        (MASK | {"acts": "add"}, "scales"),
        ({"kind": "none", "rescale": False}, "does nothing"),
    ],
)
def test_a_noise_that_is_no_steady_mask_must_be_rescaled(noise, problem):
    with pytest.raises(ScenarioError, match=problem) as error:
        Plan(scenario(model=MLP, data=DATA, noise=noise))
    assert error.value.key == "noise.rescale"
