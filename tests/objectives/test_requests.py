"""`record.also`, and measurements of two arguments, against plain torch and closed forms."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import dropsde
from dropsde.engines.batch import Batch
from dropsde.objectives import hessian
from dropsde.objectives.base import build_objective
from tests.helpers import BERNOULLI, DESCENT, OU, assert_close, last, run, scenario, student

RANDOM = np.random.default_rng(0)
X, X_TEST = (torch.tensor(RANDOM.normal(size=(count, 3))) for count in (24, 10))
TELEGRAPH = {"kind": "telegraph", "p": 0.3, "gamma": 0.2}
ALL = ["curvature", "masked", "sampled"]
SENSING = {"kind": "matrix_sensing", "width": 2, "target": {"shape": [3, 2], "rank": 1}}


def problem(classes=False, **model):
    """A small network on fixed arrays, which `trained_module` rebuilds for plain torch."""
    y, y_test = ((x.argmax(1) if classes else x[:, :1].sin()) for x in (X, X_TEST))
    return {
        "model": model if "kind" in model else {"kind": "mlp", "width": 4, "bias": True} | model,
        "data": {"kind": "arrays", "x": X, "y": y, "x_test": X_TEST, "y_test": y_test},
        "criterion": "cross_entropy" if classes else "squared",
        "noise": TELEGRAPH,
        "dynamics": DESCENT | {"steps": 6},
        "engine": "torch",
    }


def record(**keys):
    return {"points": 2, "weights": True} | keys


def loss_of(outputs, targets):
    if targets.is_floating_point():
        return (outputs - targets).square().mean()
    return cross_entropy(outputs, targets)


def dense_hessian(network, targets):
    parameters = dict(network.named_parameters())

    def loss(flat):
        parts = flat.split([tensor.numel() for tensor in parameters.values()])
        tensors = {
            k: part.view_as(v) for (k, v), part in zip(parameters.items(), parts, strict=True)
        }
        return loss_of(torch.func.functional_call(network, tensors, X), targets)

    flat = nn.utils.parameters_to_vector(parameters.values()).detach()
    return torch.autograd.functional.hessian(loss, flat, vectorize=True)


def with_batch_norm():
    return nn.Sequential(
        nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 1)
    )


class Merging(nn.Module):
    """Adds its trained part to a frozen one in eval mode, as a low-rank update does."""

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.ones(3, 1), requires_grad=False)
        self.update, self.drop, self.merged = nn.Parameter(torch.zeros(3, 1)), nn.Dropout(), False

    def train(self, mode=True):
        if mode == self.merged:
            self.base.data += self.update.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return self.drop(inputs) @ (self.base if self.merged else self.base + self.update)


NETWORKS = {
    "relu": problem(),
    "classifier": problem(classes=True, activation="tanh", batch_norm=True),
    "module": problem(kind="module", module=with_batch_norm),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_small_networks_curvature_is_that_of_its_dense_hessian(name):
    settings = NETWORKS[name]
    results = run(**settings, record=record(also="curvature"))
    matrix = dense_hessian(dropsde.trained_module(results, replica=1), settings["data"]["y"])
    assert_close(last(results["sharpness"])[1], torch.linalg.eigvalsh(matrix)[-1], 1e-9)
    assert_close(last(results["hessian_trace"])[1], matrix.trace(), 1e-9)


@pytest.mark.parametrize("model", [student(width=3), student(width=2, dim=3), SENSING])
def test_a_populations_curvature_is_that_of_second_differences_of_its_loss(model):
    objective = build_objective(scenario(model=model), [0])
    weights, size = objective.model.initial_weights()[None], objective.model.size
    nudges = 1e-4 * torch.eye(size, dtype=torch.float64)
    matrix = sum(
        a * b * objective.loss((weights + a * nudges[:, None] + b * nudges).view(-1, 1, size))
        for a in (1, -1)
        for b in (1, -1)
    ).view(size, size) / (4 * 1e-8)
    measured = hessian.Hessian(objective).curvature(weights, {})
    assert_close(measured["sharpness"][0, 0], torch.linalg.eigvalsh(matrix)[-1], 1e-5)
    assert_close(measured["hessian_trace"][0, 0], matrix.trace(), 1e-5)


@pytest.mark.parametrize(
    "model",
    [
        student(width=4, mirrored=True),
        {"kind": "mlp", "width": 2, "teacher": {"dim": 3}},
        {"kind": "mlp", "width": 2, "teacher": {"dim": 3}, "activation": "erf"},
    ],
)
def test_under_online_sgd_the_curvature_and_the_path_are_the_populations(model):
    settings = {"model": model, "dynamics": DESCENT | {"steps": 2, "batch_size": 3}}
    keys = record(also="curvature", measure={"clean": lambda w, path: path.loss(w)})
    results = run(**settings, record=keys, engine="torch")
    assert_close(results["clean"], results["loss"])
    objective = build_objective(scenario(**settings), [0])
    weights, size = objective.model.initial_weights()[None], objective.model.size
    nudges = 1e-5 * torch.eye(size, dtype=torch.float64)[:, None]
    ahead, here, behind = (objective.evaluate(weights + k * nudges)["loss"] for k in (1, 0, -1))
    assert_close(results["hessian_trace"][0, 0], (ahead + behind - 2 * here).sum() / 1e-10, 1e-3)


def test_sharpness_is_the_largest_eigenvalue_and_not_the_largest_in_size(monkeypatch):
    curvatures = torch.linspace(-5, 1, 40, dtype=torch.float64)
    model = {"kind": "custom", "width": 1, "init": [1] * 40}
    model["loss"] = lambda w, eta: (curvatures * w**2).sum() / 2
    for limit in (40, 0):
        monkeypatch.setattr(hessian, "EXACT_CURVATURE_UP_TO", limit)
        objective = build_objective(scenario(model=model), [0])
        measured = hessian.Hessian(objective).curvature(*objective.init(1))
        assert_close(measured["sharpness"], 1, 1e-4)
        assert_close(measured["hessian_trace"], -80)


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_the_estimates_agree_with_the_dense_hessian(precision):
    settings = problem(width=110, activation="tanh") | {"precision": precision, "replicas": 12}
    objective = build_objective(scenario(**settings), range(12))
    weights = objective.model.initial_weights()[:1].expand(1, 12, -1)
    assert objective.model.size > hessian.EXACT_CURVATURE_UP_TO
    measured = hessian.Hessian(objective).curvature(weights, {})
    network = objective.model.module(objective.model.unpack(weights[0, 0].double()))
    matrix = dense_hessian(network, settings["data"]["y"])
    assert_close(measured["sharpness"], torch.linalg.eigvalsh(matrix)[-1], 1e-4)
    # Hutchinson's variance, from the entries between parameters that share one of 32 vectors.
    deviation = float((2 * (matrix.square().sum() - matrix.diagonal().square().sum()) / 32).sqrt())
    errors = (measured["hessian_trace"][0] - matrix.trace()) / deviation
    assert abs(errors.mean()) < 3 / 12**0.5
    assert 0.4 < errors.std() < 1.6


@pytest.mark.parametrize("name", ["relu", "classifier"])
def test_the_noisy_test_losses_are_those_of_plain_torch(name):
    settings = NETWORKS[name]
    keys = record(also=ALL[1:], measure={"eta": lambda w, path: path.eta["units"]})
    results = run(**settings, record=keys, baselines=["noiseless", "averaged"])
    network, targets = dropsde.trained_module(results, replica=1), settings["data"]["y_test"]
    units, eta = network.features(X_TEST).detach(), torch.tensor(last(results["eta"])[1].values)
    network.requires_grad_(False)
    assert set(eta.round(decimals=6).tolist()) <= {-1, round(0.3 / 0.7, 6)}
    expected = loss_of(network.readout(units * (1 + eta)), targets)
    assert_close(last(results["masked_test_loss"])[1], expected)

    batch = Batch([scenario(**settings, record=keys)], [1])
    state = batch.start()
    state.step = 6
    outputs = network.readout(units * (1 + batch.fresh_draws(state)[0][0, 0, :, None]))
    predictions = outputs if name == "relu" else outputs.softmax(-1)
    mean = predictions.mean(0) if name == "relu" else predictions.mean(0).log()
    assert len(predictions) == 32
    assert_close(last(results["sampled_test_loss"])[1], loss_of(mean, targets))
    assert_close(last(results["sampled_spread"])[1], predictions.var(0).mean().sqrt())
    for baseline in results["noiseless"], results["averaged"]:
        assert_close(baseline["masked_test_loss"], baseline["test_loss"], 0)
        assert_close(baseline["sampled_test_loss"], baseline["test_loss"], 0)
        assert not baseline["sampled_spread"].any()
        assert not baseline["eta"].any()


def test_on_a_population_the_noisy_test_losses_have_closed_forms():
    keys = record(also=ALL[1:], measure={"eta": lambda w, path: path.eta["units"]})
    settings = {"model": {"kind": "sparse_regression", "width": 6, "support": 2, "samples": 7}}
    settings |= {"noise": OU | {"at": "units"}, "dynamics": DESCENT | {"lr": 0.01, "steps": 3}}
    results = run(**settings, record=keys, engine="torch")
    squares, truth = results["parameters"].values ** 2, np.arange(6) < 2
    masked = squares * (1 + last(results["eta"]).values)
    assert_close(last(results["masked_test_loss"]), np.square(masked - truth).sum(-1))
    batch = Batch([scenario(**settings, record=keys)], [0, 1])
    state = batch.start()
    state.step = 3
    draws = squares[:, None] * (1 + batch.fresh_draws(state)[0][0].numpy())
    assert_close(last(results["sampled_test_loss"]), np.square(draws.mean(1) - truth).sum(-1))
    assert_close(last(results["sampled_spread"]) ** 2, draws.var(1, ddof=1).sum(-1))


def test_fresh_draws_have_the_noises_law_and_are_not_those_of_training():
    cell = scenario(
        model=student(width=500, samples=2), noise=BERNOULLI, record={"also": "sampled"}
    )
    batch = Batch([cell], [0])
    (draws,), (own,) = batch.fresh_draws(state := batch.start()), batch.noise_at(state)
    correlations = np.corrcoef(torch.cat([own, draws], 2)[0, 0]) - np.eye(33)
    assert abs(correlations).max() < 0.2
    assert_close((draws == -1).double().mean(), 0.2, 0.01)


def gradient_norm(weights, path):
    gradients = torch.autograd.grad(path.loss(weights), list(weights.values()))
    return torch.cat([gradient.flatten() for gradient in gradients]).norm()


def by_torch_func(weights, path):
    return sum(part.square().sum() for part in torch.func.grad(path.loss)(weights).values()).sqrt()


def vandal(weights, path):
    with torch.no_grad():
        for tensors in (weights.values(), path.train, path.test, path.eta.values()):
            for tensor in (*tensors, *path.buffers.values()):
                tensor.zero_()
    return torch.rand(())


@pytest.mark.parametrize("name", NETWORKS)
def test_a_measurement_sees_its_path_and_changes_nothing(name):
    functions = {
        "vandal": vandal,
        "slope": gradient_norm,
        "same_slope": by_torch_func,
        "clean": lambda w, path: path.loss(w),
        "tested": lambda w, path: loss_of(path.outputs(w, path.test[0]), path.test[1]),
        "clock": lambda w, path: path.time,
    }
    settings = NETWORKS[name]
    results = run(**settings, record=record(points=3, also=ALL, measure=functions))
    assert not results.attrs["problems"]
    plain = run(**settings, record=record(points=3))
    assert all(results[variable].equals(plain[variable]) for variable in plain.data_vars)
    assert_close(results["clean"], results["loss"])
    assert_close(results["tested"], results["test_loss"])
    assert_close(results["clock"][0], results["time"])
    assert_close(results["same_slope"], results["slope"])
    network = dropsde.trained_module(results, replica=1)
    loss_of(network(X), settings["data"]["y"]).backward()
    slope = torch.cat([tensor.grad.flatten() for tensor in network.parameters()]).norm()
    assert_close(last(results["slope"])[1], slope)


def test_autograd_works_on_a_population_and_with_one_argument():
    def doubled(weights, factor=2):
        leaf = weights["w"].requires_grad_()
        return torch.autograd.grad(factor * leaf.square().sum() / 2, leaf)[0]

    functions = {"slope": gradient_norm, "same": by_torch_func, "doubled": doubled}
    results = run(model=student(width=4, mirrored=True), record=record(measure=functions))
    objective = build_objective(scenario(model=student(width=4, mirrored=True)), [0, 1])
    assert_close(results["slope"][:, 0], objective.gradient(objective.init(1)[0])[0].norm(dim=-1))
    assert_close(results["same"], results["slope"])
    assert_close(results["doubled"], 2 * results["weights"].values)


def test_a_module_that_merges_its_weights_gives_values_but_no_derivatives():
    settings = problem(kind="module", module=Merging)

    def shifted(weights, path):
        return path.loss(weights | {"update": torch.ones(3, 1)})

    results = run(**settings, record=record(measure={"shifted": shifted}))
    assert_close(results["shifted"], loss_of(2 * X.sum(1, keepdim=True), settings["data"]["y"]))
    for keys in ({"also": "curvature"}, {"measure": {"slope": gradient_norm}}):
        with pytest.raises(dropsde.InputError, match="since eval mode changes"):
            run(**settings, record=keys)


@pytest.mark.parametrize(
    ("word", "settings", "cause"),
    [
        ("sampled", {"dynamics": DESCENT | {"batch_size": 2}}, "online SGD has only"),
        ("masked", {}, "no examples to hold out. Set model.samples"),
        (
            "sampled",
            problem() | {"data": {"kind": "arrays", "x": X, "y": X, "test_fraction": 0}},
            "needs a test set",
        ),
        ("masked", problem() | {"noise": BERNOULLI | {"per": "example"}}, "noise.per: batch"),
        ("sampled", problem() | {"noise": OU | {"at": "labels"}}, "needs noise inside the model"),
        ("masked", {"model": student(samples=5), "noise": OU | {"at": "inputs"}}, "population's"),
        ("sampled", {"model": student(samples=5), "noise": OU | {"at": "weights"}}, "population's"),
        ("curveture", {}, "curvature"),
        ("curvature", {"record": {"measure": {"sharpness": len}}}, "already use this name"),
    ],
)
def test_what_makes_no_sense_is_refused_before_the_run(word, settings, cause):
    keys = settings.get("record", {}) | {"also": [word]}
    with pytest.raises(dropsde.InputError, match=cause):
        dropsde.check(scenario(**settings | {"record": keys}))


def test_requested_variables_lead_the_answer_and_are_in_the_summary():
    settings = problem() | {"sweep": {"noise.p": [0, 0.5]}, "baselines": ["noiseless"]}
    results = run(**settings, record=record(also=["sampled", "CURVATURE"]))
    assert "tail_sharpness_minus_noiseless_mean" in dropsde.summary(results)
    assert '"sampled_spread"' in results.attrs["effects"]
    assert scenario(record={"also": []}).record == scenario(record={}).record
