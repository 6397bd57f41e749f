"""The student's moment closure, against worked values, exact limits and simulation."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from scipy.integrate import solve_ivp

import dropsde
from dropsde.errors import InputError
from dropsde.theory import relu_kernel
from dropsde.theory.relu_field import ReluSum, population_loss, update_field
from dropsde.theory.student_closure import (
    descent,
    gauss_newton,
    gauss_newton_modes,
    integration,
    predict_student_descent,
    predict_student_flow,
)
from dropsde.theory.student_closure.flow import FlowClosure
from dropsde.theory.student_closure.integration import (
    NARROW_STUDENT,
    STRONG_NOISE,
    UNSTABLE,
    observe,
)

ANGLES = [20, 80, 150]
TEACHER = np.stack([np.cos(np.radians(ANGLES)), np.sin(np.radians(ANGLES))], axis=1)
THREE_ROWS = np.array([[1, 0.5], [-0.3, 0.8], [0.2, -0.6]])
OBSERVABLES = "norm_spread", "regularizer", "loss"


def starts(*shape):
    return 0.2 * np.random.default_rng(0).normal(size=shape)


def teacher_in(dim):
    return np.pad(TEACHER, ((0, 0), (0, dim - 2)))


def flow(weights, **settings):
    beta = np.sqrt(weights.shape[-2])
    return predict_student_flow(weights, teacher_in(weights.shape[-1]), beta=beta, **settings)


def descend(weights, **settings):
    beta = np.sqrt(weights.shape[-2])
    return predict_student_descent(weights, teacher_in(weights.shape[-1]), beta=beta, **settings)


def averaged_gradient(weights, variance):
    """The gradient of L + v R at beta = sqrt(n), from torch's formula, which autograd selects."""
    width, dim = weights.shape
    rows = torch.tensor(np.r_[weights, teacher_in(dim)], requires_grad=True)
    gains = torch.tensor(np.r_[np.full(width, width**-0.5), np.full(3, -1 / 3)])
    return relu_kernel.gradient(rows, gains).detach().numpy()[:width] + variance / width * weights


def averaged_flow(weights, variance, duration):
    def velocity(time, flat):
        return -averaged_gradient(flat.reshape(weights.shape), variance).ravel()

    solution = solve_ivp(velocity, (0, duration), weights.ravel(), rtol=1e-5, atol=1e-7)
    return solution.y[:, -1].reshape(weights.shape)


def simulate(noise, dynamics, dim=2, width=50):
    """Run 32 starts, and return the results with the starts and the times."""
    model = {"kind": "student_teacher", "width": width, "dim": dim, "beta": "sqrt_n"}
    scenario = {
        "seed": 0,
        "replicas": 32,
        "model": model | {"teacher": {"angles": ANGLES}, "init": {"std": 0.2}},
        "noise": noise,
        "dynamics": dynamics,
        "record": {"points": 21, "spacing": "linear"},
        "device": "cpu",
        "baselines": [],
        "analyses": [],
    }
    results = dropsde.run(scenario, quiet=True)
    return results, results["weights"].isel(snapshot=0).values, results["time"].values


def misses(predicted, simulated):
    """The relative errors of the spread, R and L over the last half, beyond two standard errors."""
    theory = np.array([getattr(predicted, name)[:, 10:].mean(1) for name in OBSERVABLES])
    runs = np.array([simulated[name].values[:, 10:].mean(1) for name in OBSERVABLES])
    errors = theory - runs
    chance = 2 * errors.std(1, ddof=1) / np.sqrt(errors.shape[1])
    return (abs(errors.mean(1)) - chance) / runs.mean(1)


def test_the_flows_equations_give_the_worked_values():
    gain, sigma, dt = 3**-0.5, 0.5, 1e-7
    closure = FlowClosure(THREE_ROWS[None], TEACHER, gain, np.array([0.5]), np.array([0.25]), 1.0)
    closure.moments.regressions[0] = [[0.1, 0], [0, -0.2], [0.1, 0.1]]
    closure.moments.residual_variances[0] = [0.01, 0.02, 0.03]
    m, y, residual = before = [part.copy() for part in closure.moments]
    twins = np.stack([m + sigma * y, m - sigma * y], axis=1)
    observed = observe(twins, residual, closure.refresh(2.0), gain, TEACHER)
    assert_allclose(np.ravel(observed[:3]), [0.308319, 0.421775, 0.151116], atol=1e-6)

    closure.advance(2.0, np.array([2 + dt]))
    dm, dy, dv = ((new - old)[0] / dt for new, old in zip(closure.moments, before, strict=True))
    expected = [[-0.261556, -0.020239], [-0.079462, -0.098758], [-0.178138, 0.220124]]
    assert_allclose(dm, expected, atol=1e-6)
    expected = [[-0.274230, 0.002589], [-0.098622, 0.045412], [-0.226338, 0.134271]]
    assert_allclose(dy, expected, atol=1e-6)
    assert_allclose(dv, [0.002986, 0.005054, -0.001475], atol=1e-6)


def test_the_start_is_observed_as_it_is():
    norms = np.linalg.norm(THREE_ROWS, axis=1)
    for predicted in (
        flow(THREE_ROWS, gamma=1, variance=1, times=[0]),
        descend(THREE_ROWS, lr=0.5, variance=1, steps=[0, 5]),
    ):
        observed = [getattr(predicted, name)[0] for name in OBSERVABLES]
        assert_allclose(observed, [norms.std() / norms.mean(), 0.3966666667, 0.1221443835])
        assert_array_equal(predicted.mean_weights[0], THREE_ROWS)


@pytest.mark.parametrize("dim", [2, 5])
def test_the_field_is_the_simulators_even_for_parallel_opposite_and_zero_rows(dim):
    weights = starts(13, dim)
    weights[1], weights[2], weights[3] = 2 * weights[0], -weights[0], 0
    weights[4:6] = np.outer([1, -1], np.eye(dim)[1])
    relu_sum = ReluSum.allocate(13, teacher_in(dim))
    relu_sum.rows[:, :13], relu_sum.gains[:13] = weights.T, 13**-0.5
    update_field(relu_sum)
    assert_allclose(13**-0.5 * relu_sum.field[:, :13].T, averaged_gradient(weights, 0), atol=1e-8)
    rows = torch.tensor(relu_sum.rows.T, requires_grad=True)
    loss = relu_kernel.loss(rows, torch.tensor(relu_sum.gains)).item()
    assert_allclose(population_loss(weights, 13**-0.5, teacher_in(dim)), loss, atol=1e-8)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_the_modes_diagonalize_a_monte_carlo_gauss_newton_matrix(dim):
    weights = starts(2, 6, dim)
    weights[:, 1], weights[:, 2], weights[:, 3] = 2 * weights[:, 0], -weights[:, 0], 0
    curvatures, vectors = gauss_newton_modes(weights, beta=3)
    assert vectors.shape == (2, 6, dim, 6 * dim)
    assert (np.diff(curvatures) >= 0).all()

    inputs = np.random.default_rng(1).normal(size=(200_000, dim))
    slopes = np.heaviside(inputs @ weights[1].T, 0.5)
    jacobian = (3 / 6 * slopes[:, :, None] * inputs[:, None]).reshape(len(inputs), -1)
    basis = vectors[1].reshape(6 * dim, -1)
    sampled = 2 * jacobian.T @ jacobian / len(inputs)
    assert_allclose(basis * curvatures[1] @ basis.T, sampled, atol=0.005)
    assert_allclose(basis.T @ basis, np.eye(6 * dim), atol=1e-12)


@pytest.mark.parametrize("dim", [2, 3])
def test_the_gauss_newton_matrix_is_the_hessian_where_the_student_fits(dim):
    weights, step = teacher_in(dim) / 3**0.5, 1e-5
    curvatures, vectors = gauss_newton_modes(weights, beta=3**0.5)
    for curvature, vector in zip(curvatures, np.moveaxis(vectors, -1, 0), strict=True):
        ahead, behind = (averaged_gradient(weights + s * vector, 0) for s in (step, -step))
        assert_allclose((ahead - behind) / (2 * step), curvature * vector, atol=1e-3)


@pytest.mark.parametrize("dim", [2, 3])
def test_fast_noise_gives_the_averaged_flow_and_no_noise_the_plain_one(dim):
    weights, gammas = starts(12, dim), [0, 1, 10, 1000]
    predicted = flow(weights, gamma=gammas, variance=[[0], [0.5]], times=[10])
    quiet, noisy = predicted.mean_weights[:, :, 0]
    assert abs(quiet - averaged_flow(weights, 0, 10)).max() < 2e-3
    distances = abs(noisy - averaged_flow(weights, 0.5, 10)).max((1, 2))
    assert (np.diff(distances) < 0).all()
    assert distances[-1] < 2e-3 < 0.02 < distances[0]
    assert not any(raised[0].any() for raised in predicted.flags.values())


def test_frozen_noise_is_the_limit_of_slow_noise_and_leaves_the_norms_unequal():
    predicted = flow(starts(50, 2), gamma=[0, 1e-7, 1000], variance=0.25, times=[1, 100, 1000])
    for name in OBSERVABLES:
        assert_allclose(getattr(predicted, name)[0], getattr(predicted, name)[1], rtol=1e-3)
    assert predicted.norm_spread[0, -1] > 5 * predicted.norm_spread[2, -1]


def test_the_response_is_smooth_where_gamma_equals_a_curvature():
    # One unit has the curvature beta^2 at all times.
    gammas = 1 + np.array([-1e-6, 0, 1e-6])
    loss = flow(THREE_ROWS[:1], gamma=gammas, variance=[[0], [0.1]], times=[3]).loss
    assert np.isfinite(loss).all()
    assert_allclose(loss[:, 1], (loss[:, 0] + loss[:, 2]) / 2, rtol=1e-8)


def test_the_rate_rescales_time_and_gamma():
    fast = flow(starts(20, 2), gamma=2, variance=0.25, rate=4, times=[1, 5])
    slow = flow(starts(20, 2), gamma=0.5, variance=0.25, times=[4, 20])
    for name in (*OBSERVABLES, "mean_weights"):
        assert_allclose(getattr(fast, name), getattr(slow, name), rtol=1e-9)


def test_finer_steps_and_all_the_modes_change_little(monkeypatch):
    settings = {"gamma": [[0.01], [1]], "variance": 0.25, "times": [1, 10, 100]}
    usual = flow(starts(2, 50, 2), **settings)
    monkeypatch.setattr(gauss_newton, "_PLANAR_MODES", 100)
    monkeypatch.setattr(integration, "STEP_SHARE", 0.001)
    monkeypatch.setattr(integration, "REFRESH_SHARE", 0.05)
    fine = flow(starts(2, 50, 2), **settings)
    for name in OBSERVABLES:
        assert_allclose(getattr(usual, name), getattr(fine, name), rtol=0.01)


@pytest.mark.parametrize("dim", [2, 3])
def test_a_path_does_not_depend_on_the_others(dim):
    weights, speeds = starts(3, 20, dim), np.array([[0.3], [0.3], [50]])
    variances = np.array([[0.5], [0.1], [0.2]])
    for predict in (
        lambda w, v, speed: flow(w, gamma=v, variance=v, rate=speed, times=[0, 0.4, 9]),
        lambda w, v, speed: descend(w, variance=v, lr=speed, steps=[0, 7, 900]),
    ):
        together = predict(weights, variances, speeds)
        assert together.mean_weights.shape == (3, 3, 3, 20, dim)
        for cell, start in ((0, 0), (1, 2), (2, 1)):
            alone = predict(weights[start], variances[cell, 0], speeds[cell, 0])
            for name in (*OBSERVABLES, "mean_weights"):
                assert_array_equal(getattr(alone, name), getattr(together, name)[cell, start])
            for reason, raised in alone.flags.items():
                assert raised == together.flags[reason][cell, start]


@pytest.mark.parametrize(
    ("noise", "variance", "dim", "width"),
    [
        ({"kind": "ou", "gamma": 0.01, "sigma": 0.5}, 0.25, 2, 50),
        ({"kind": "ou", "gamma": 1, "sigma": 0.5}, 0.25, 2, 50),
        ({"kind": "telegraph", "gamma": 0.3, "p": 0.2}, 0.25, 2, 50),
        ({"kind": "ou", "gamma": 0.3, "sigma": 0.5}, 0.25, 3, 20),
    ],
)
def test_the_flow_is_predicted(noise, variance, dim, width):
    dynamics = {"kind": "flow", "dt": 0.05, "duration": 200}
    simulated, weights, times = simulate(noise, dynamics, dim, width)
    predicted = flow(weights, gamma=noise["gamma"], variance=variance, times=times)
    assert_array_less(misses(predicted, simulated), [0.1, 0.03, 0.1])
    ignoring_gamma = flow(weights, gamma=1000, variance=variance, times=times)
    assert misses(ignoring_gamma, simulated).max() > 0.3


@pytest.mark.parametrize(("p", "lr"), [(0.1, 0.8), (0.4, 0.2)])
def test_bernoulli_descent_is_predicted(p, lr):
    dynamics = {"kind": "descent", "lr": lr, "steps": 2000}
    simulated, weights, steps = simulate({"kind": "bernoulli", "p": p}, dynamics)
    predicted = descend(weights, variance=p / (1 - p), lr=lr, steps=steps)
    assert_array_less(misses(predicted, simulated), [0.05, 0.02, 0.1])


def test_the_mean_under_fresh_noise_descends_on_the_averaged_loss():
    weights = expected = starts(20, 2)
    for _ in range(100):
        expected = expected - 0.5 * averaged_gradient(expected, 0.3)
    predicted = descend(weights, variance=0.3, lr=0.5, steps=[100])
    assert_allclose(predicted.mean_weights[0], expected, atol=1e-10)


def test_strides_agree_with_single_steps(monkeypatch):
    settings = {"variance": [[0.02], [0.5]], "lr": [[[0.05]], [[1.5]]], "steps": [1000, 20_000]}
    strided = descend(starts(5, 50, 2), **settings)
    monkeypatch.setattr(descent, "_LONGEST_STRIDE", 0)
    stepped = descend(starts(5, 50, 2), **settings)
    assert not np.array_equal(strided.loss, stepped.loss)
    for name in OBSERVABLES:
        # The median over the starts, since a unit near the origin may join either of two clusters.
        errors = abs(getattr(strided, name) / getattr(stepped, name) - 1)
        assert_array_less(np.median(errors, axis=2), 0.01)


def test_an_unstable_path_is_nan_from_there_on_and_flagged():
    weights = starts(50, 2)
    # The units gather on the teacher's rays, which raises the largest curvature.
    limit = 2 / gauss_newton_modes(weights, 50**0.5)[0][-1]
    lrs = limit * np.array([0.3, 0.65, 1.01, 1e6])
    predicted = descend(weights, variance=0.01, lr=lrs, steps=[0, 1, 5000])
    assert predicted.flags[UNSTABLE].tolist() == [False, True, True, True]
    lost = np.array([[0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 1]], bool)
    for name in OBSERVABLES:
        assert_array_equal(np.isnan(getattr(predicted, name)), lost)
    assert_array_equal(np.isnan(predicted.mean_weights).all((2, 3)), lost)


def test_strong_slow_noise_and_a_narrow_student_are_flagged():
    settings = {"gamma": [[0.01], [10]], "variance": [0.25, 1], "times": [0, 10, 1000]}
    wide, narrow = flow(starts(50, 2), **settings).flags, flow(starts(10, 2), **settings).flags
    assert wide[STRONG_NOISE].tolist() == [[False, True], [False, False]]
    assert not wide[NARROW_STUDENT].any()
    assert not wide[UNSTABLE].any()
    assert narrow[NARROW_STUDENT].all()


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"initial_weights": [1.0, 2.0]}, "one row for each unit"),
        ({"initial_weights": [[np.nan, 0]]}, "finite numbers"),
        ({"teacher": np.ones((2, 3))}, r"\(teachers, 2\)"),
        ({"beta": 0}, "one positive number"),
        ({"beta": "sqrt_n"}, "Give a number"),
        ({"gamma": -1}, "of 0 or more"),
        ({"variance": [0.1, -0.1]}, "of 0 or more"),
        ({"rate": 0}, "above 0"),
        ({"gamma": [1, 2], "variance": [1, 2, 3]}, "add axes"),
        ({"times": [2, 1]}, "increasing"),
        ({"times": [-1, 1]}, "0 or later"),
        ({"times": []}, "increasing"),
    ],
)
def test_a_bad_argument_is_refused_with_the_remedy(change, remedy):
    good = {"initial_weights": THREE_ROWS, "teacher": TEACHER, "beta": 1, "times": [1]}
    with pytest.raises(InputError, match=remedy):
        predict_student_flow(**good | {"gamma": 1, "variance": 1} | change)


def test_descent_refuses_a_fraction_of_a_step_and_a_step_size_of_zero():
    with pytest.raises(InputError, match="whole numbers"):
        descend(THREE_ROWS, variance=1, lr=0.1, steps=[0.5])
    with pytest.raises(InputError, match="above 0"):
        descend(THREE_ROWS, variance=1, lr=0, steps=[1])
