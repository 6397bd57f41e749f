"""Simulated drifts along a manifold under lags, draws and the jitter alone, against the theory."""

import numpy as np
import pytest
import torch
from torch.func import grad, jacrev

from dropsde.engines.batch import Batch
from dropsde.engines.choice import engine_class
from dropsde.engines.passes import Passes
from dropsde.theory.manifold import DescentResponse, FlowResponse, Manifold, slow_flow
from tests.helpers import DESCENT, FLOW, OU, run, scenario
from tests.theory.test_lags_and_parts import MODEL, START, clean, with_dropout

LINEAR_RECORD = {"points": 5, "spacing": "linear"}


def simulated_move(cell, passes=None, replicas=1024):
    """Return the mean displacement of the weights' nearest points on the manifold."""
    batch = Batch([cell], range(replicas), passes=passes)
    state = batch.start()
    engine_class("torch", cell, "cpu")(batch).advance(state, batch.timeline.steps)
    return Manifold.through(clean, START).retract(state.weights[0]).mean(0) - START


def ratio(move, unit):
    return move @ unit / (unit @ unit)


@pytest.mark.parametrize(
    ("noise", "dynamics"),
    [
        ({"lags": -0.5, "sigma": 0.02}, {}),
        ({"lags": [0.4, 0.1], "sigma": 0.01}, {"momentum": 0.5}),
        ({"lags": -0.5, "sigma": 0.1, "at": "gradient"}, {"momentum": 0.9, "lr": 0.05}),
        ({"lags": -0.5, "sigma": 0.02}, {"momentum": 0.5, "nesterov": True, "draws": 3}),
    ],
)
def test_limit_predicts_the_drift(noise, dynamics):
    results = run(
        replicas=128,
        model=MODEL,
        noise={"kind": "gaussian"} | noise,
        dynamics=DESCENT | {"lr": 0.08, "steps": 2000} | dynamics,
        record=LINEAR_RECORD,
        baselines=["limit"],
        analyses=["rate"],
    )
    rate = results["analysis/rate"]
    assert not rate["flagged"]
    assert float(rate["measured"] / rate["predicted"]) == pytest.approx(1, abs=0.03)
    assert rate["miss_of_limit"] < 0.05


@pytest.mark.parametrize("edge", [0.46, 1.14])
def test_anticorrelated_descent_follows_the_determinant_and_outruns_the_trace(edge):
    manifold, start = Manifold.through(clean, START), torch.tensor(START)
    lr, kicks, steps = edge / manifold.curvatures[-1], 1e-5, 2000
    noise = {"kind": "gaussian", "at": "gradient", "lags": -0.5, "sigma": (2 * kicks) ** 0.5 / lr}
    move = simulated_move(
        scenario(model=MODEL, noise=noise, dynamics=DESCENT | {"lr": lr, "steps": steps})
    )

    def along(potential):
        return -lr * steps * manifold.tangent(grad(potential)(start).numpy())

    by_trace = along(lambda w: kicks / 2 * jacrev(grad(clean))(w).trace())
    by_determinant = along(
        lambda w: -kicks / lr * torch.logdet(torch.eye(8) - lr * jacrev(grad(clean))(w) / 2)
    )
    assert ratio(move, by_determinant) == pytest.approx(1, abs=0.04)
    assert ratio(move, by_trace) > 1 + edge / 3


@pytest.mark.parametrize(
    ("is_flow", "passes", "parts"),
    [
        (True, Passes(), {}),
        (True, Passes(4), {"implicit": 0.25}),
        (True, Passes(jitter_only=True), {"explicit": 0}),
        (False, Passes(jitter_only=True), {"explicit": 0}),
    ],
)
def test_each_variant_drifts_by_its_parts(is_flow, passes, parts):
    if is_flow:
        dynamics, response = (
            FLOW | {"dt": 0.025, "duration": 100, "method": "heun"},
            FlowResponse(2),
        )
        noise, time = OU | {"gamma": 2, "sigma": 0.005}, 100
    else:
        dynamics, response = DESCENT | {"lr": 0.1, "steps": 1000}, DescentResponse(0.1)
        noise, time = {"kind": "gaussian", "sigma": 0.005}, 100
    move = simulated_move(scenario(model=MODEL, noise=noise, dynamics=dynamics), passes, 128)

    def predicted(response, **parts):
        path = slow_flow(
            with_dropout, START, np.full(2, 0.005**2), [time], response=response, **parts
        )
        return path.weights[0] - START

    penalty = predicted(None)
    assert ratio(move, penalty) == pytest.approx(
        ratio(predicted(response, **parts), penalty), abs=0.03
    )
