"""A counterexample to each error in the sources that docs/theory.md lists."""

import numpy as np
import pytest
import torch

from dropsde import theory
from dropsde.noise.stream import Purpose, Stream
from tests.helpers import BERNOULLI, OU, assert_close, last, objective_and_weights, run
from tests.noise.test_process import path_of, process
from tests.theory.test_factorization import regularizer


def test_bernoulli_variance_is_p_over_one_minus_p():
    assert float(path_of(BERNOULLI, 1).var()) == pytest.approx(0.2 / 0.8, rel=0.02)


def test_ou_noise_from_a_fixed_start_lacks_the_stationary_covariance():
    generator = process(OU, dt=0.1)
    generator.block(eta := torch.ones_like(generator.draw()), 0, 1)
    assert float(eta.mean()) == pytest.approx(np.exp(-0.1), abs=0.003)
    assert float(eta.var()) == pytest.approx(0.25 * (1 - np.exp(-0.2)), rel=0.02)


def test_the_regularizer_is_half_the_squared_path_norm_and_free_of_the_variance():
    model = {"kind": "mlp", "width": 5, "samples": 200_000, "teacher": {"dim": 3, "outputs": 2}}
    start = run(
        model=model,
        noise=BERNOULLI,
        replicas=1,
        dynamics={"kind": "descent", "lr": 1e-9, "steps": 1},
    )
    np.testing.assert_allclose(start["regularizer"], start["path_norm"] ** 2 / 2, rtol=0.01)
    assert_close(start["penalty"], 0.25 * start["regularizer"])


def test_theorem_1_needs_the_square_of_one_plus_g():
    """One entry, with rows of squared norm g and a label of -1, has the loss (1 + g)^2."""
    settings = {
        "kind": "matrix_completion",
        "width": 1,
        "target": {"matrix": [[-1]]},
        "init": {"u": [[2]], "v": [[2]]},
    }
    objective, weights = objective_and_weights(model=settings)
    assert float(objective.loss(weights)) == (1 + 4) ** 2 > 1 + 4**2


def test_no_rotation_equalizes_unbalanced_factors():
    u, v = np.eye(2), np.diag([2.0, 1])
    for angle in np.linspace(0, np.pi, 13):
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        assert_close(regularizer(u @ rotation, v @ rotation), 5)
    assert_close(regularizer(*theory.equalized_factors(u @ v.T, 2)), 4.5)


def test_dropout_on_the_inputs_is_no_mere_rescaling():
    model = {"kind": "linear", "width": 4, "samples": 50, "teacher": {"correlation": 0.8}}
    results = run(
        model=model,
        noise=BERNOULLI | {"p": 0.5},
        replicas=1,
        dynamics={"kind": "descent", "lr": 0.1, "steps": 500},
        baselines=["noiseless", "averaged"],
    )
    plain, ridge = (last(results[name]["position"]).values[0] for name in ("noiseless", "averaged"))
    assert plain @ ridge < 0.95 * np.linalg.norm(plain) * np.linalg.norm(ridge)


def test_one_relu_unit_exceeds_lemma_1():
    """The unit sqrt(2) relu(w . x) with |w| = 1 has R = 1. Aim it at the positive signs."""
    stream = Stream(0, Purpose.PROBE)
    inputs, correlations = stream.normal(100, 100), []
    for draw in range(20):
        signs = np.sign(stream.normal(100, step=1 + draw))
        direction = signs @ inputs / np.linalg.norm(signs @ inputs)
        correlations.append(np.mean(signs * np.sqrt(2) * np.maximum(inputs @ direction, 0)))
    assert np.mean(correlations) > 6 * np.sqrt(1 * 1 / 100)
