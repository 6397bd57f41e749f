"""Small scenarios and shortcuts that the tests share."""

import numpy as np
import torch
from click.testing import CliRunner

import dropsde
from benchmarks.cnn import write_images
from dropsde.cli import main
from dropsde.engines.batch import Batch
from dropsde.engines.choice import engine_class
from dropsde.objectives.base import build_objective

OU = {"kind": "ou", "gamma": 1.0, "sigma": 0.5}
BERNOULLI = {"kind": "bernoulli", "p": 0.2}
NOISES = [
    {"kind": "none"},
    BERNOULLI,
    {"kind": "gaussian", "sigma": 0.5},
    OU,
    {"kind": "telegraph", "p": 0.2, "gamma": 1.0},
]
FLOW = {"kind": "flow", "dt": 0.05, "duration": 2}
DESCENT = {"kind": "descent", "lr": 0.05, "steps": 40}


def student(**settings):
    return {"kind": "student_teacher", "width": 10, "teacher": {"angles": [20, 80, 150]}} | settings


def scenario(**settings):
    defaults = {
        "replicas": 2,
        "model": student(),
        "noise": OU,
        "dynamics": FLOW,
        "record": {"points": 5},
        "precision": "float64",
        "device": "cpu",
        "baselines": [],
        "analyses": [],
    }
    return dropsde.Scenario(**defaults | settings)


def run(out=None, **settings):
    return dropsde.run(scenario(**settings), out, quiet=True, figures=False)


def last(variable):
    return variable.isel(snapshot=-1)


def objective_and_weights(replicas=1, **settings):
    objective = build_objective(scenario(**settings), range(replicas))
    return objective, objective.model.initial_weights()[None]


def advanced(engine, cell, counts=(30,), variances=(), device="cpu"):
    """The state of two replicas after an engine has advanced them by each count in turn.

    It also has `noise`, the first site's eta of the next step.
    """
    batch = Batch([cell], range(2), device, variances)
    state, stepper = batch.start(), engine_class(engine, cell, device)(batch)
    for count in counts:
        stepper.advance(state, count)
    state.noise = next_noise(batch, state)
    return state


def next_noise(batch, state):
    eta = batch.noise_at(state)[0]
    return state.weights.new_zeros(batch.shape) if eta is None else eta


def assert_close(actual, expected, tolerance=1e-10):
    actual, expected = (
        each.cpu() if torch.is_tensor(each) else each for each in (actual, expected)
    )
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def mean_over_all_masks(objective, weights, p):
    """E L(w, eta) under Bernoulli noise, by enumeration."""
    kept = torch.cartesian_prod(
        *[torch.tensor([0.0, 1.0], dtype=torch.float64)] * objective.sites[0].place.width
    )
    chances = (kept * (1 - p) + (1 - kept) * p).prod(-1)
    eta = (kept / (1 - p) - 1)[:, None, None, :]
    return float(chances @ objective.loss(weights.expand(len(kept), -1, -1), [eta])[:, 0])


def finite_differences(function, point, step=1e-6):
    nudges = step * torch.eye(point.shape[-1], dtype=point.dtype)
    return torch.tensor(
        [float(function(point + d) - function(point - d)) / (2 * step) for d in nudges],
        dtype=point.dtype,
    )


def command(*arguments):
    return CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False
    )


def write_idx(folder, side=16, count=12, seed=0):
    """A tiny set of random images, the same for training and testing."""
    random = np.random.default_rng(seed)
    pixels, labels = (
        random.integers(0, 256, (count, side, side), np.uint8),
        random.integers(0, 10, count, np.uint8),
    )
    folder.mkdir(parents=True, exist_ok=True)
    write_images(folder, pixels, labels)
    return pixels, labels
