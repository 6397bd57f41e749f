"""The slow flow under a list of correlations, noise on the gradient, and each part of the noise."""

import numpy as np
import pytest
import torch
from torch.func import grad, jacrev

from dropsde.errors import InputError
from dropsde.theory import felt_ratio
from dropsde.theory.manifold import Declined, DescentResponse, FlowResponse, Manifold, slow_drift
from tests.helpers import DESCENT, assert_close, run

CURVATURES, FORCES = np.array([0.5, 2.0]), np.ones((2, 1))
# U and V of a factorization that fits its target.
FACTORS = np.array([[[2, 0.3], [0, 1.5]], [[0.5, 0], [0.1, 0.4]]])
START, TARGET = FACTORS.ravel(), torch.tensor(FACTORS[0] @ FACTORS[1].T)
MODEL = {
    "kind": "matrix_sensing",
    "width": 2,
    "target": {"matrix": TARGET.tolist()},
    "init": {"u": FACTORS[0].tolist(), "v": FACTORS[1].tolist()},
}


def with_dropout(w, eta):
    u, v = w.view(2, 2, 2)
    return ((u * (1 + eta)) @ v.T - TARGET).square().sum()


def clean(w):
    return with_dropout(w, 0)


def with_push(w, eta):
    return clean(w) + eta @ w


@pytest.mark.parametrize(
    ("momentum", "covariances"),
    [(0, [0.005128, 0.005208, 0.005556]), (0.9, [0.026667, 0.005020, 0.027778])],
)
def test_the_moments_under_anticorrelated_noise(momentum, covariances):
    response = DescentResponse(0.1, momentum=momentum, lags=[-0.5])
    following, covariance = response.moments(CURVATURES, FORCES)
    assert_close(following[:, 0], [0.05, 0.05])
    assert_close(covariance[np.triu_indices(2)], covariances, 1e-6)
    assert_close(felt_ratio(CURVATURES, [0.3, 0.6], response), [1.135])


@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.7, False), (0.7, True)])
def test_a_list_of_powers_is_a_persistence_also_beside_other_components(momentum, nesterov):
    forces, lags = np.array([[1, 0.3], [-2, 1]]), [(-0.6) ** np.arange(1, 70), np.zeros(69)]
    listed = DescentResponse(0.1, [0, 0.8], momentum, nesterov, lags)
    geometric = DescentResponse(0.1, [-0.6, 0.8], momentum, nesterov)
    moments = (response.moments(CURVATURES, forces) for response in (listed, geometric))
    for of_list, of_persistence in zip(*moments, strict=True):
        assert_close(of_list, of_persistence)
    with pytest.raises(InputError, match="either a persistence or lags"):
        DescentResponse(0.1, 0.5, lags=[-0.5])


@pytest.mark.parametrize("edge", [0.05, 0.46, 1.14])
def test_anticorrelated_noise_on_the_gradient_descends_on_a_log_determinant(edge):
    manifold = Manifold.through(clean, START)
    lr, kicks = edge / manifold.curvatures[-1], 1e-4  # The weights get the kicks' differences.

    def potential(w):
        return -kicks / lr * torch.logdet(torch.eye(8) - lr * jacrev(grad(clean))(w) / 2)

    variances, response = np.full(8, 2 * kicks / lr**2), DescentResponse(lr, lags=[-0.5])
    drift = slow_drift(with_push, START, variances, response=response, on_gradient=True)
    assert_close(
        drift / kicks, -manifold.tangent(grad(potential)(torch.tensor(START)).numpy()) / kicks, 1e-7
    )
    with pytest.raises(Declined, match="pushes along the manifold"):
        slow_drift(with_push, START, variances, response=response)


def test_the_parts_of_the_drift_add_and_under_slow_noise_nearly_cancel():
    def drift(gamma, **parts):
        return slow_drift(with_dropout, START, [1, 1], response=FlowResponse(gamma), **parts)

    penalty, jitter = drift(2, implicit=0), drift(2, explicit=0)
    assert_close(penalty, slow_drift(with_dropout, START, [1, 1], response=None))
    assert_close(drift(2, implicit=0.25), penalty + jitter / 4)
    assert_close(drift(1e-9, explicit=0), -penalty, 1e-6)


def test_limit_is_flagged_only_where_noise_on_the_gradient_diffuses():
    cases = {"anticorrelated": {"noise.lags": -0.5}, "fresh": {"noise.sigma": 0.03}}
    results = run(
        model=MODEL,
        noise={"kind": "gaussian", "sigma": 0.4, "at": "gradient"},
        dynamics=DESCENT | {"steps": 600},
        baselines=["limit"],
        cases=cases,
    )
    assert results["limit/flagged"][:, 0].values.tolist() == [0, 1]
    assert "spreads the weights along the manifold" in results["limit"].attrs["flags"]
