import numpy as np
import pytest
import torch
from numpy.linalg import norm
from scipy.integrate import solve_ivp
from torch.func import grad, jacrev

from dropsde.errors import InputError
from dropsde.results.tails import time_average
from dropsde.theory import factorization_flow, shrinkage_optimum
from dropsde.theory.factorization_flow import (
    MAX_ENTRIES,
    STOPPED,
    STRONG_NOISE,
    UNSTABLE,
    predict_factorization,
)
from dropsde.theory.factorization_jitter import Jitter, Problems
from dropsde.theory.manifold import Declined, DescentResponse, FlowResponse, slow_drift
from tests.helpers import assert_close, run

RANDOM = np.random.default_rng(0)
U, V = 0.6 * RANDOM.normal(size=(3, 4)), 0.6 * RANDOM.normal(size=(2, 4))
TARGET, MEASUREMENTS = np.array([[1, 0.2], [0.1, 0.6], [-0.3, 0.2]]), RANDOM.normal(size=(4, 6))
GRAMS = {
    "population": 0.7 * np.eye(6),
    "sampled": MEASUREMENTS.T @ MEASUREMENTS / 4,
    "completion": np.diag([0.3, 0, 0.1, 0.2, 0.4, 0]),
}
each_gram = pytest.mark.parametrize("gram", GRAMS.values(), ids=GRAMS)


def quadratic(gram, target):
    """The loss (m - target)' gram (m - target)."""
    target = np.ravel(target)
    return {"gram": gram, "moment": gram @ target, "constant": target @ gram @ target}


def predict(**changes):
    given = {"u": U, "v": V, "variance": 0.1, "times": [0, 1, 10], "response": FlowResponse(1)}
    return predict_factorization(**quadratic(np.eye(6), TARGET) | given | changes)


def jitter_at_the_start(gram, target, variance, response, masks=False):
    gram, moment, constant = (each[None] for each in quadratic(gram, target).values())
    problems = Problems.of(3, gram, moment, constant, np.full((1, 1, 1), variance), response, masks)
    return Jitter(problems, np.vstack([U, V])[None])


def units(w):
    """Each unit's part of the product, as (entry, unit)."""
    u, v = w.view(5, 4).split([3, 2])
    return (u[:, None] * v).flatten(0, 1)


@each_gram
@pytest.mark.parametrize("response", [FlowResponse(0.7, 2), DescentResponse(0.05, 0.6)])
def test_along_a_manifold_the_drift_is_the_slow_flows(gram, response):
    w = torch.tensor(np.vstack([U, V])).flatten()

    def loss(point, eta):
        residual = units(point) @ (1 + eta) - units(w).sum(1)
        return residual @ torch.tensor(gram) @ residual

    across = gram @ jacrev(units)(w).sum(1).numpy()
    drift = jitter_at_the_start(gram, U @ V.T, 0.3, response).drift().ravel()
    along = drift - np.linalg.pinv(across, rtol=1e-10) @ across @ drift
    assert_close(along, slow_drift(loss, w, [0.3] * 4, response=response))


@each_gram
def test_the_mean_loss_and_regularizer_are_those_that_autograd_gives(gram):
    w, variance, gamma = torch.tensor(np.vstack([U, V])).flatten(), 0.3, 0.7
    jitter = jitter_at_the_start(gram, TARGET, variance, FlowResponse(gamma))
    gram, target = torch.tensor(gram), torch.tensor(TARGET).flatten()

    def product(w):
        return units(w).sum(1)

    def regularizer(w):
        return (units(w) * (gram @ units(w))).sum()

    jacobian = jacrev(product)(w)
    newton, forces = 2 * jacobian.T @ gram @ jacobian, 2 * jacobian.T @ gram @ units(w)
    values, modes = torch.linalg.eigh(newton)
    values, modes = values[values > 1e-9], modes[:, values > 1e-9]
    source = (modes.T @ forces / (gamma + values[:, None])) @ forces.T @ modes
    covariance = variance * modes @ ((source + source.T) / (values + values[:, None])) @ modes.T

    residual = product(w) + (jacrev(jacrev(product))(w) * covariance).sum((1, 2)) / 2 - target
    loss = residual @ gram @ residual + (covariance * newton).sum() / 2
    added = (covariance * jacrev(grad(regularizer))(w)).sum() / 2
    assert_close(jitter.observables()[0], [loss, regularizer(w) + added, added])


@each_gram
def test_a_mask_shakes_the_weights_by_the_gradients_at_its_two_values(gram):
    """For p near 0, a step drops one unit with the chance v, and the others are as they were."""
    w, variance, lr = torch.tensor(np.vstack([U, V])).flatten(), 1e-9, 0.05

    def loss(point, eta):
        residual = units(point) @ (1 + eta) - units(w).sum(1)
        return residual @ torch.tensor(gram) @ residual

    kicks = torch.stack([grad(loss)(w, -dropped) for dropped in torch.eye(4).double()]).numpy()
    curvatures, modes = np.linalg.eigh(jacrev(grad(loss))(w, torch.zeros(4).double()).numpy())
    stiff = curvatures > 1e-9
    # Each mode is an autoregression, whose loss is half its curvature times its variance.
    expected = lr * np.square(kicks @ modes).sum(0) / (2 * (2 - lr * curvatures))
    jitter = jitter_at_the_start(gram, U @ V.T, variance, DescentResponse(lr, 0), masks=True)
    assert jitter.observables()[0, 0] / variance == pytest.approx(expected[stiff].sum(), rel=1e-4)


@pytest.mark.parametrize(("p", "uncorrected"), [(0.02, 1.98), (0.1, 1.89), (0.2, 1.65)])
def test_the_jitters_loss_under_masks_is_the_measured_one_and_not_that_of_gaussian_noise(
    p, uncorrected
):
    target = {"shape": [8, 6], "singular_values": [1.5, 1, 0.3]}
    results = run(
        model={"kind": "matrix_sensing", "width": 8, "target": target, "init": {"std": 0.3}},
        noise={"kind": "bernoulli", "p": p},
        dynamics={"kind": "descent", "lr": 0.02, "slow_duration": 8},
        record={"points": 201, "spacing": "linear"},
        replicas=16,
    )
    u, v = (results[name].values[:, 100:] for name in "uv")
    products = u @ v.mT
    measured = products.var(1, ddof=1).sum((1, 2)).mean()

    def jitters_loss(masks):
        """Take the last product as the target, so that all of the loss is the jitter's."""
        targets = products[:, -1].reshape(16, 48)
        loss = {"gram": np.ones((16, 48)), "moment": targets, "constant": (targets**2).sum(1)}
        noise = {"variance": p / (1 - p), "response": DescentResponse(0.02, 0), "masks": masks}
        return predict_factorization(u[:, -1], v[:, -1], **loss, **noise, times=[0]).loss.mean()

    assert jitters_loss(masks=True) / measured == pytest.approx(1, abs=0.15)
    assert jitters_loss(masks=False) / measured == pytest.approx(uncorrected, abs=0.25)


def test_one_unit_that_follows_its_noise_has_the_exact_means_to_first_order():
    """Such a unit keeps u v (1 + eta) = 1, so E (u v)^2 = 1 + 3 v and E (u v - 1)^2 = v."""
    variance, loss = 1e-3, quadratic(np.eye(1), 1)
    found = predict(u=[[1]], v=[[1]], **loss, variance=variance, response=FlowResponse(0))
    assert_close((found.regularizer[-1] - 1) / variance, 3, 0.01)
    assert_close(found.loss[-1] / variance, 1, 0.01)


@each_gram
def test_without_noise_it_is_the_gradient_flow(gram):
    def velocity(time, w):
        u, v = np.split(w.reshape(5, 4), [3])
        residual = (gram @ (u @ v.T - TARGET).ravel()).reshape(3, 2)
        return -2 * np.vstack([residual @ v, residual.T @ u]).ravel()

    times = [0, 0.1, 0.1, 1, 10, 100]
    exact = solve_ivp(velocity, (0, 100), np.vstack([U, V]).ravel(), rtol=1e-8, dense_output=True)
    found = predict(**quadratic(gram, TARGET), variance=0, times=times)
    weights = np.concatenate([found.u, found.v], 1).reshape(len(times), -1)
    assert_close(weights, exact.sol(times).T, 2e-3)


def test_very_fast_noise_ends_at_the_shrinkage_optimum():
    found = predict(variance=0.5, times=[300], response=FlowResponse(1e9))
    assert_close(found.u[0] @ found.v[0].T, shrinkage_optimum(TARGET, 4, 0.5), 1e-3)


@pytest.mark.parametrize(
    ("noise", "dynamics", "response", "clock"),
    [
        (
            {"kind": "ou", "gamma": 1, "sigma": 0.2},
            {"kind": "flow", "method": "heun", "dt": 0.04, "duration": 20},
            FlowResponse(1),
            1,
        ),
        (
            {"kind": "gaussian", "sigma": 0.2},
            {"kind": "descent", "lr": 0.04, "steps": 500},
            DescentResponse(0.04, 0),
            0.04,
        ),
    ],
)
def test_it_predicts_a_simulated_run_where_averaged_misses(noise, dynamics, response, clock):
    model = {"kind": "matrix_sensing", "width": 4, "target": {"matrix": TARGET}}
    results = run(
        model=model | {"init": {"u": U, "v": V}},
        noise=noise,
        dynamics=dynamics,
        replicas=256,
        record={"points": 60},
        baselines=["averaged"],
    )
    found = predict(variance=0.04, times=clock * results["time"].values, response=response)
    assert not any(found.flags.values())
    for name, tolerance in ("regularizer", 0.03), ("loss", 0.1):
        simulated = results[name].mean("replica")
        tail = time_average(simulated.copy(data=getattr(found, name)))
        assert float(tail) == pytest.approx(float(time_average(simulated)), rel=tolerance)
    assert time_average(results["averaged/loss"]).mean() < 0.5 * time_average(simulated)
    final = results["u"].isel(snapshot=-1).mean("replica").values
    assert norm(found.u[-1] - final) < 0.05 * norm(final - U)


def test_arguments_broadcast_and_each_path_is_as_it_is_alone():
    diagonals = np.array([np.ones(6), np.diag(GRAMS["completion"])])
    gammas, variances = np.array([0.1, 1, 30]), np.array([0.01, 0.05, 0.5])
    together = predict(
        gram=diagonals,
        moment=diagonals * TARGET.ravel(),
        constant=diagonals @ TARGET.ravel() ** 2,
        variance=variances[:, None],
        response=FlowResponse(gammas[:, None]),
    )
    assert together.u.shape == (3, 2, 3, 3, 4)
    for cell, replica in np.ndindex(3, 2):
        loss = quadratic(np.diag(diagonals[replica]), TARGET)
        alone = predict(**loss, variance=variances[cell], response=FlowResponse(gammas[cell]))
        for name in "u", "v", "loss", "regularizer":
            assert_close(getattr(together, name)[cell, replica], getattr(alone, name), 1e-8)


def test_only_strong_and_slow_noise_is_flagged():
    found = predict(variance=[0.01, 0.4, 0.4], response=FlowResponse([0.02, 0.02, 50]))
    assert found.flags[STRONG_NOISE].tolist() == [False, True, False]
    assert np.isfinite(found.loss).all()


def test_an_unstable_path_is_flagged_and_has_no_numbers():
    found = predict(response=DescentResponse([0.02, 2], 0))
    assert found.flags[UNSTABLE].tolist() == [False, True]
    assert not found.flags[STOPPED].any()
    assert np.isfinite(found.loss[0]).all()
    assert np.isnan(found.loss[1]).all()


def test_a_path_that_runs_out_of_steps_is_flagged(monkeypatch):
    monkeypatch.setattr(factorization_flow, "_MAX_STEPS", 2)
    found = predict()
    assert found.flags[STOPPED]
    assert np.isnan(found.u[-1]).all()


def test_zero_factors_stay_where_they_are():
    assert_close(predict(u=0 * U, v=0 * V).loss, np.square(TARGET).sum())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"u": np.ones((MAX_ENTRIES, 4))}, Declined, "too many"),
        ({"response": DescentResponse(0.1, 0, momentum=0.9)}, Declined, "no momentum"),
        ({"gram": -np.ones(6)}, InputError, "no negative eigenvalue"),
        ({"moment": np.ones((2, 6))}, InputError, "moment's shape"),
        ({"u": np.nan * U}, InputError, "finite"),
        ({"times": [1, 0]}, InputError, "rising order"),
    ],
)
def test_what_it_cannot_predict_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        predict(**changes)
