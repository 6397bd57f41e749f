"""Online SGD: its examples, the population's loss, and its engines."""

import math

import numpy as np
import pytest
import torch

from dropsde.engines.batch import Batch
from dropsde.errors import ScenarioError
from dropsde.runner.plan import Plan
from tests.helpers import (
    BERNOULLI,
    OU,
    advanced,
    assert_close,
    last,
    objective_and_weights,
    run,
    scenario,
    student,
)

ONLINE = {"kind": "descent", "lr": 0.01, "steps": 20, "batch_size": 3}
TEACHER = {"dim": 4, "outputs": 2, "correlation": 0.5, "label_noise": 0.3, "scale": 2}
MLP = {"kind": "mlp", "width": 3, "teacher": TEACHER}
FACTORS = {"width": 3, "target": {"shape": [4, 3], "rank": 2}, "label_noise": 0.3}
ON_KERNELS = {
    "student": student(width=4),
    "sensing": FACTORS | {"kind": "matrix_sensing"},
    "completion": FACTORS | {"kind": "matrix_completion", "sampling": {"skew": 1}},
    "relu": MLP,
}
EXACT = ON_KERNELS | {
    "sparse": {"kind": "sparse_regression", "width": 6, "init": 0.5},
    "erf": MLP | {"activation": "erf", "readout": 1},
    "linear": {"kind": "linear", "bias": True, "teacher": TEACHER | {"inputs": "sphere"}},
    "deep linear": MLP | {"activation": "linear", "depth": 2, "bias": True},
}


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr("dropsde.objectives.online._STEPS_AT_ONCE", 7)


def examples_at(step, replicas, model=MLP, **settings):
    batch = Batch([scenario(model=model, dynamics=ONLINE, **settings).cells[()]], replicas)
    state = batch.start()
    state.step = step
    rows = torch.as_tensor(batch.take(state, 1).rows[:, 0]).long()
    return batch.objective.sample.train.take(rows)


def test_examples_depend_on_the_seed_the_replica_and_the_step_alone(monkeypatch):
    inputs, targets = examples_at(3000, [0, 1])
    others = [examples_at(3001, [0, 1])[0], examples_at(3000, [0, 1], seed=1)[0]]
    assert torch.stack([inputs, *others]).unique().numel() == 3 * inputs.numel()
    monkeypatch.setattr("dropsde.objectives.online._STEPS_AT_ONCE", 7)
    alone = examples_at(3000, [1], MLP | {"width": 5}, noise=BERNOULLI)
    assert torch.equal(alone[0][0], inputs[1])
    assert_close(alone[1][0], targets[1], 1e-14)


@pytest.mark.parametrize("name", EXACT)
def test_the_closed_form_is_the_mean_over_fresh_examples(name):
    settings = {
        "model": EXACT[name],
        "noise": BERNOULLI | {"rescale": False, "per": "batch"},
        "dynamics": ONLINE | {"batch_size": 200_000},
    }
    batch = Batch([scenario(**settings).cells[()]], [0])
    state = batch.start()
    weights = state.weights + 0.3 * torch.arange(batch.model.size).cos()
    eta = [torch.linspace(-1, 1, batch.model.width).double().view(1, 1, 1, -1)]
    exact, sampled = (side.evaluate(weights, eta) for side in (batch.measured, batch.objective))
    for key, value in exact.items():
        np.testing.assert_allclose(value, sampled[key], 0.02)


def test_two_erf_units_have_the_arcsine_as_their_mean_product():
    model = {"kind": "mlp", "width": 2, "activation": "erf", "readout": 1, "teacher": {"dim": 2}}
    objective, weights = objective_and_weights(model=model, dynamics=ONLINE)
    a, b = rows = weights.view(2, 2)
    nodes, shares = map(torch.tensor, np.polynomial.hermite_e.hermegauss(80))
    units = torch.erf(torch.cartesian_prod(nodes, nodes) @ rows.T / math.sqrt(2))
    product = torch.outer(shares, shares).ravel() @ units.prod(1) / (2 * math.pi)
    assert_close(product, 2 / math.pi * torch.asin(a @ b / ((1 + a @ a) * (1 + b @ b)).sqrt()))
    # The loss is bilinear in the two units' factors, with twice that product as the coefficient.
    corners = torch.tensor([[0.0, 0.0], [0, -1], [-1, 0], [-1, -1]]).double().view(4, 1, 1, 2)
    losses = objective.evaluate(weights.expand(4, -1, -1), [corners])["noisy_loss"][:, 0]
    assert_close(losses[0] - losses[1] - losses[2] + losses[3], 2 * product)


@pytest.mark.usefixtures("short_blocks")
def test_a_soft_committee_machine_takes_the_steps_of_a_plain_loop():
    model = MLP | {"activation": "erf", "readout": 0.5, "init": {"std": 0.1}}
    results = run(model=model, noise="none", dynamics=ONLINE, record={"points": 2}, replicas=1)
    rows = torch.tensor(results["position"].values[0, 0]).view(3, 4).requires_grad_()
    for step in range(20):
        inputs, targets = (tensor[0] for tensor in examples_at(step, [0], model))
        outputs = 0.5 * torch.erf(inputs @ rows.T / math.sqrt(2)).sum(1, keepdim=True)
        (gradient,) = torch.autograd.grad((outputs - targets).square().sum(1).mean(), rows)
        rows = rows - 0.01 * gradient
    assert_close(last(results["position"])[0], rows.detach().ravel())
    assert not {"test_loss", "examples", "largest_label"} & set(results)


def test_gaussian_initial_weights_have_the_given_scale():
    model = {"kind": "mlp", "width": 100, "bias": True, "samples": 2, "init": {"std": 3}}
    objective, weights = objective_and_weights(model=model)
    tensors = objective.model.unpack(weights)
    hidden = tensors["features.1.weight"] / 3
    np.testing.assert_allclose([hidden.std(), hidden.pow(4).mean() / 3], 1, 0.15)
    assert not tensors["features.1.bias"].any()


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize("name", ON_KERNELS)
def test_kernels_see_the_same_fresh_examples_however_the_run_is_cut(name):
    cell = scenario(model=ON_KERNELS[name], noise=BERNOULLI, dynamics=ONLINE).cells[()]
    assert Plan(scenario(**dict(cell))).choices[0].engine == "fused"
    assert_close(advanced("fused", cell, (1, 9, 20)).weights, advanced("torch", cell).weights)


@pytest.mark.usefixtures("short_blocks")
def test_two_halves_equal_the_whole_and_other_losses_are_those_of_the_test_set(tmp_path):
    model = MLP | {"activation": "gelu", "test_samples": 50}
    settings = {"model": model, "record": {"points": 2}}
    first = run(tmp_path, **settings, dynamics=ONLINE | {"steps": 10})
    second = run(**settings, dynamics=ONLINE | {"steps": 10}, start=tmp_path)
    assert_close(last(second["loss"]), last(run(**settings, dynamics=ONLINE)["loss"]))
    finite = run(model=model | {"samples": 3}, dynamics=ONLINE | {"steps": 1})
    assert_close(first["loss"][:, 0], finite["test_loss"][:, 0])


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"model": {"kind": "mlp", "width": 3}}, "model.teacher"),
        (
            {"model": {"kind": "custom", "width": 1, "loss": max, "init": [1]}},
            "dynamics.batch_size",
        ),
        ({"dynamics": ONLINE | {"steps": None, "epochs": 2}}, "dynamics.epochs"),
        ({"dynamics": ONLINE | {"batch_size": None}}, "model.samples"),
        ({"noise": OU | {"at": "labels"}}, "noise.per"),
        ({"model": MLP | {"readout": 0}}, "model.readout"),
        (
            {"model": MLP | {"batch_norm": True}, "dynamics": ONLINE | {"batch_size": 1}},
            "dynamics.batch_size",
        ),
    ],
)
def test_what_online_sgd_cannot_do_is_refused_before_the_run(settings, key):
    with pytest.raises(ScenarioError) as error:
        Plan(scenario(**{"model": MLP, "dynamics": ONLINE} | settings))
    assert error.value.key == key
