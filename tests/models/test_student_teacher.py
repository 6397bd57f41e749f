import numpy as np
import pytest
import torch

from tests.helpers import (
    FLOW,
    assert_close,
    finite_differences,
    last,
    mean_over_all_masks,
    objective_and_weights,
    run,
    student,
)

WEIGHTS = [[1, 0.5], [-0.3, 0.8], [0.2, -0.6]]
# Parallel, opposite, zero, vertical, and parallel to a teacher.
AWKWARD = [[1, 0.5], [2, 1], [-1, -0.5], [0, 0], [0, 1], [0, -2], [0.3, 0]]


def awkward(dim, **settings):
    rows = np.pad(AWKWARD, ((0, 0), (0, dim - 2))).tolist()
    return student(
        width=7, dim=dim, init={"weights": rows}, teacher={"angles": [0, 80]}, **settings
    )


def some_eta(objective):
    model = objective.model
    return torch.linspace(-1, 0.7, model.width, dtype=torch.float64).roll(2).view(1, 1, 1, -1)


def test_reference_values():
    objective, weights = objective_and_weights(model=student(width=3, init={"weights": WEIGHTS}))
    eta = objective.replicas.tensor([0.5, -1, 0.25]).view(1, 1, 1, 3)
    assert_close(objective.loss(weights), 0.1221443835)
    assert_close(objective.regularizer(weights).sum(), 0.3966666667)
    assert_close(objective.loss(weights, [eta]), 0.3594147680)
    assert_close(
        objective.gradient(weights, [eta])[0, 0],
        [0.556212, -0.15224, 0, 0, 0.336713, -0.329475],
        1e-6,
    )


@pytest.mark.parametrize(
    "settings", [awkward(2), awkward(3), student(dim=5, teacher={"units": 2}, mirrored=True)]
)
def test_the_population_loss_and_gradient_match_monte_carlo(settings):
    exact, weights = objective_and_weights(model=settings)
    sampled, _ = objective_and_weights(model=settings | {"samples": 400_000})
    eta = some_eta(exact)
    np.testing.assert_allclose(sampled.loss(weights, [eta]), exact.loss(weights, [eta]), rtol=0.015)
    np.testing.assert_allclose(
        sampled.evaluate(weights)["energies"], exact.energies(weights), rtol=0.015
    )
    # At a zero row the two take different subgradients.
    moving = exact.model.units(weights).any(-1)
    gradients = (
        exact.model.units(each.gradient(weights, [eta]))[moving] for each in (sampled, exact)
    )
    assert_close(*gradients, 0.004)


@pytest.mark.parametrize(
    "settings", [awkward(2), awkward(3), student(dim=4, teacher={"units": 2}), student(samples=9)]
)
def test_the_gradient_matches_finite_differences(settings):
    objective, weights = objective_and_weights(model=settings)
    eta = some_eta(objective)
    expected = finite_differences(
        lambda w: objective.loss(w, [eta]) + 0.3 * objective.regularizer(w).sum(), weights
    )
    assert_close(
        objective.gradient(weights, [eta], variance=objective.replicas.tensor([[0.3]]))[0, 0],
        expected,
        1e-6,
    )


@pytest.mark.parametrize(
    "settings", [awkward(2), student(width=6, samples=9), student(width=6, mirrored=True)]
)
def test_dropout_adds_the_explicit_regularizer(settings):
    objective, weights = objective_and_weights(model=settings)
    expected = objective.loss(weights) + 0.3 / 0.7 * objective.regularizer(weights).sum()
    assert_close(mean_over_all_masks(objective, weights, 0.3), expected)


def test_measurements_of_a_known_student():
    rows = [[3, 0], [0, 1], [1, 1], [0, 0]]
    settings = student(width=4, init={"weights": rows}, teacher={"weights": [[1, 0], [-0.1, 2]]})
    start = run(model=settings).to_dataset().isel(snapshot=0, replica=0)
    norms = np.linalg.norm(rows, axis=1)
    assert_close(start["norm_spread"], norms.std() / norms.mean())
    assert_close(start["teacher_angle"], (np.degrees(np.arctan(0.05)) + 45 * 2**0.5) / norms.sum())
    assert start["units_per_teacher"].values.tolist() == [2, 1]
    assert start["dead_fraction"] == 0.25


def test_with_samples_the_test_loss_is_the_population_loss():
    sampled, exact = run(model=student(samples=5)), run()
    assert_close(sampled["test_loss"].isel(snapshot=0), exact["loss"].isel(snapshot=0))
    assert "test_loss" not in exact


def test_only_a_mirrored_student_is_lazy_at_large_beta():
    results = run(
        model=student(width=50, beta=200),
        noise="none",
        dynamics=FLOW | {"rate": 50 / 200**2, "duration": 200},
        sweep={"model.mirrored": [True, False]},
    )
    lazy, plain = last(results["displacement"]).mean("replica")
    assert lazy < 0.05 < 0.5 < plain
    assert last(results["loss"])[0].max() < 1e-3
