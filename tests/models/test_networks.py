import os
from pathlib import Path

import numpy as np
import pytest
import torch

import dropsde
from dropsde.objectives.pieces import as_taken
from tests.helpers import (
    BERNOULLI,
    DESCENT,
    FLOW,
    advanced,
    assert_close,
    last,
    mean_over_all_masks,
    objective_and_weights,
    run,
    scenario,
    write_idx,
)

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
MLP = {"kind": "mlp", "width": 4, "samples": 20, "teacher": {"dim": 3}}
NETWORKS = {
    "linear": {"kind": "linear", "width": 4, "samples": 20, "bias": True},
    "relu": MLP,
    "tanh": MLP | {"activation": "tanh", "hidden": [5, 3], "bias": True, "teacher": {"outputs": 2}},
    "cnn": {"kind": "cnn", "width": 6},
    "alexnet": {"kind": "alexnet", "width": 2},
}


@pytest.fixture
def network(request, tmp_path):
    model = NETWORKS[request.param]
    write_idx(tmp_path, count=6)
    return {"model": model} | (
        {} if "samples" in model else {"data": {"kind": "mnist", "path": tmp_path}}
    )


@pytest.mark.parametrize("network", NETWORKS, indirect=True)
def test_dropout_adds_the_explicit_regularizer(network):
    objective, weights = objective_and_weights(**network)
    penalty = 0.3 / 0.7 * objective.regularizer(weights).sum()
    assert penalty > 0
    assert_close(
        mean_over_all_masks(objective, weights, 0.3),
        objective.loss(weights) + penalty,
        1e-13,
    )


@pytest.mark.parametrize("network", ["linear", "tanh", "cnn"], indirect=True)
def test_the_gradient_in_chunks_matches_a_finite_difference(network):
    objective, weights = objective_and_weights(replicas=2, **network)
    model = objective.model
    model.chunk = 2
    eta = torch.linspace(-1, 1, 6 * model.width).double().view(1, 2, 3, -1)
    rows, variance = torch.tensor([[0, 4, 2], [5, 1, 0]]), objective.replicas.tensor([[0.3]])
    direction = torch.linspace(-1, 2, model.size).double().sin()
    ahead, behind = (
        objective.loss(point, [eta], rows) + variance * objective.regularizer(point, rows)
        for point in (weights + 1e-8 * direction, weights - 1e-8 * direction)
    )
    assert_close(
        objective.gradient(weights, [eta], rows, variance) @ direction,
        (ahead - behind) / 2e-8,
        1e-5,
    )


@pytest.mark.parametrize("network", ["cnn"], indirect=True)
def test_torchsde_follows_the_same_path_on_a_cnn(network):
    cell = scenario(**network, dynamics=FLOW | {"dt": 0.002})
    assert_close(*(advanced(name, cell, [10]).weights for name in ("torchsde", "torch")))


@pytest.mark.parametrize("network", ["tanh", "cnn"], indirect=True)
def test_kept_weights_load_back_as_a_module_with_the_recorded_loss_and_norms(network, tmp_path):
    dynamics = DESCENT | {"lr": 0.01, "steps": 5, "batch_size": 4, "max_norm": 0.5}
    run(
        tmp_path / "out",
        **network,
        noise=BERNOULLI,
        dynamics=dynamics,
        record={"weights": True},
        sweep={"noise.p": [0.1, 0.2]},
    )
    results = dropsde.open_results(tmp_path / "out")
    module = dropsde.trained_module(results, p=0.2, replica=1).requires_grad_(False)
    end = last(results.to_dataset()).sel(p=0.2, replica=1)
    objective, _ = objective_and_weights(replicas=2, **network)
    inputs, targets = objective.sample.train.take(slice(None), 1)
    assert_close(
        (module(inputs := as_taken(inputs, objective.model)) - targets).square().sum(1).mean(),
        end["loss"],
    )

    product, flow = module.readout.weight.norm(), inputs[:1]
    for layer in module.features:
        if hasattr(layer, "weight"):
            assert layer.weight.flatten(1).norm(dim=1).max() < 0.5 + 1e-12
            product *= torch.linalg.matrix_norm(
                torch.func.jacrev(layer)(flow).reshape(-1, flow.numel()), 2
            )
        flow = layer(flow)
    np.testing.assert_allclose(end["norm_product"], product, rtol=0.02)


def test_the_path_norm_sums_over_all_paths():
    objective, weights = objective_and_weights(model=MLP | {"hidden": [2]})
    layers = (each.square() for each in objective.model.unpack(weights[0, 0]).values())
    assert_close(
        objective.model.path_norm(objective.model.unpack(weights)) ** 2,
        torch.einsum("ai,ba,ob->", *layers),
    )


@pytest.mark.parametrize("deep", [False, True])
def test_linear_networks_reach_their_closed_forms(deep, monkeypatch):
    teacher = {"dim": 3, "correlation": 0.5, "label_noise": 0.3, "scale": 3}
    shape = (
        {"kind": "mlp", "activation": "linear", "depth": 2, "width": 4}
        if deep
        else {"kind": "linear"}
    )
    settings = {
        "model": shape | {"teacher": teacher, "samples": 30},
        "replicas": 1,
        "noise": BERNOULLI | {"p": 0.5},
    }
    results = run(
        **settings,
        dynamics=DESCENT | {"lr": 0.04, "steps": 1500},
        baselines=["averaged"],
        analyses=["long_run"],
    )
    objective, _ = objective_and_weights(**settings)
    x, y = (each[0].numpy() for each in objective.sample.train.take(slice(None)))
    moment = x.T @ x / 30
    ridge = moment / 4 if deep else np.diag(np.diag(moment))
    best = np.linalg.solve(moment + ridge, x.T @ y / 30)
    end = last(results["averaged"].to_dataset())
    assert_close(end["loss"], np.mean((x @ best - y) ** 2), 1e-4)
    assert_close(end["regularizer"], (best.T @ ridge @ best).item(), 1e-4)
    assert_close(results["analysis/long_run/optimum"], end["loss"] + end["penalty"], 1e-4)


def test_a_table_is_standardized_by_its_training_rows(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.arange(40.0).reshape(20, 2) ** 2, y=np.arange(20))
    objective, _ = objective_and_weights(
        model={"kind": "linear"}, data={"kind": "table", "path": tmp_path / "t.npz"}
    )
    train, test = objective.sample.parts
    assert_close(train.targets.mean(), 0)
    assert_close(train.inputs.mean(1), 0)
    assert_close(train.inputs.std(1, correction=0), 1)
    targets = torch.cat([train.targets, test.targets], 1) + train.target_mean
    assert_close(targets.flatten().sort().values, range(20))


@pytest.mark.skipif(
    not (FASHION_MNIST.exists() or os.environ.get("CI")), reason="needs dataset-fashion-mnist"
)
def test_the_cnn_learns_real_fashion_mnist_and_dropout_lowers_its_regularizer():
    results = run(
        model={"kind": "cnn", "width": 64},
        data={
            "kind": "fashion_mnist",
            "path": FASHION_MNIST,
            "train_limit": 6000,
            "test_limit": 2000,
        },
        noise=BERNOULLI | {"p": 0.5},
        dynamics={"kind": "descent", "lr": 0.05, "batch_size": 64, "epochs": 3},
        record={"points": 2},
        replicas=1,
        precision="float32",
        baselines=["noiseless"],
    )
    assert last(results["test_accuracy"]) > 0.7
    assert last(results["regularizer"]) < last(results["noiseless/regularizer"]) / 2
