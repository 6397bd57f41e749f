import numpy as np
import pytest
import torch
from torch import nn

import dropsde
from dropsde.scenario.contents import digest_of
from tests.analysis.test_slow_flow import SENSING, U, V
from tests.helpers import OU, assert_close, command, last, objective_and_weights, run, scenario

X = np.random.default_rng(0).normal(size=(30, 3))
DATA = {"kind": "arrays", "x": X, "y": np.sin(X[:, 0])}


def features(width):
    return nn.Sequential(nn.Linear(3, width), nn.Tanh())


def custom(given, **settings):
    return {"model": {"kind": "custom", "width": 4, "features": given}, "data": DATA} | settings


def test_a_plain_loss_gives_the_built_in_models_run_and_baselines():
    def loss(w, eta):
        u, v = w.view(2, 2, 3)
        return ((u * (1 + eta)) @ v.T - torch.tensor(U @ V.T)).square().sum()

    settings = {
        "noise": OU | {"sigma": 0.2},
        "baselines": ["averaged", "limit"],
        "analyses": ["regularizer"],
    }
    own = run(
        model={"kind": "custom", "width": 3, "loss": loss, "init": np.append(U, V)}, **settings
    )
    built_in = run(model=SENSING, **settings)
    for name in ("regularizer", "position", "averaged/position", "limit/position"):
        assert_close(own[name], built_in[name], 1e-8)
    assert own["analysis/regularizer"].attrs["status"] == "pass"


def test_a_function_makes_a_module_for_each_replica_and_width():
    results = run(
        **custom(features, sweep={"model.width": [2, 5]}, record={"points": 3, "weights": True})
    )
    assert (last(results["loss"]) < results["loss"].isel(snapshot=0)).all()
    assert results["position"][0, 0, 0, 0] != results["position"][0, 1, 0, 0]
    assert dropsde.trained_module(results, width=5)(torch.tensor(X)).shape == (30, 1)


def test_a_module_keeps_its_own_start_and_its_frozen_weights():
    module = features(4)
    module[0].bias.requires_grad_(False)
    before = module[0].weight.detach().clone()
    results = run(**custom(module, record={"weights": True}))
    assert_close(results["position"][0, 0, :12], before.flatten())
    assert_close(dropsde.trained_module(results).features[0].bias, module[0].bias)
    assert torch.equal(module[0].weight, before)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Dropout(1e-6), "its own dropout"),
        (nn.BatchNorm1d(4), "batch norm"),
        (nn.Linear(4, 5), r"gives \(4, 5\)"),
        (nn.Linear(9, 4), "your code raised"),
    ],
)
def test_a_module_that_breaks_the_theory_is_refused(layer, message):
    with pytest.raises(dropsde.InputError, match=f"model.features: .*{message}"):
        run(**custom(nn.Sequential(features(4), layer)))


def test_the_same_layers_are_fine_in_eval_mode():
    assert not run(
        **custom(nn.Sequential(features(4), nn.Dropout(), nn.BatchNorm1d(4)).eval())
    ).attrs["problems"]


def test_objects_are_named_by_their_contents():
    def named(scale):
        return scenario(**custom(lambda width: features(width * scale))).model.features

    assert named(1) == named(1) != named(2)


def test_a_scenarios_code_runs_only_when_allowed(here):
    (here / "mine.py").write_text(
        "open('ran', 'w').close()\ndef loss(w, eta):\n    return ((w * (1 + eta)).sum() - 1) ** 2\n"
    )
    model = "model={kind: custom, width: 2, loss: 'mine.py:loss', init: [1, 2]}"
    for action in ("check", "run"):
        refused = command(action, "small.yaml", "--set", model)
        assert (refused.exit_code, "--allow-code" in refused.stderr) == (2, True)
    assert not (here / "ran").exists()
    assert (
        command("run", "small.yaml", "--set", model, "--allow-code", "--no-figures").exit_code == 0
    )
    (here / "ran").unlink()
    assert command("plot", "runs/small").exit_code == 0
    assert not (here / "ran").exists()


def test_keyword_defaults_inner_globals_and_class_attributes_count_as_contents():
    source = """
def by_default(w, eta, *, target={}): return target
def by_global(w, eta): return [TARGET for _ in w]
class ByAttribute: target = {}
TARGET = {}
"""
    versions = [{"__name__": "notebook"} for _ in range(2)]
    for value, names in enumerate(versions):
        exec(source.format(value, value, value), names)
    for name in ("by_default", "by_global", "ByAttribute"):
        assert digest_of(versions[0][name]) != digest_of(versions[1][name])


def test_frozen_random_features_differ_between_replicas():
    frozen = custom(lambda width: features(width).requires_grad_(False), record={"weights": True})
    results = run(**frozen)
    first, second = (
        dropsde.trained_module(results, replica=k).requires_grad_(False) for k in (0, 1)
    )
    assert not torch.equal(first.features[0].weight, second.features[0].weight)
    inputs, targets = objective_and_weights(replicas=2, **frozen)[0].sample.train.take(slice(None))
    assert_close((second(inputs[1]) - targets[1]).square().mean(), last(results["loss"])[1])


def test_a_loss_may_close_over_tensors_of_another_precision():
    x = torch.tensor(X[:1], dtype=torch.float32)
    model = {
        "kind": "custom",
        "width": 3,
        "init": [1, 0, 0],
        "loss": lambda w, eta: (x @ (w * (1 + eta)) - 1).square().sum(),
    }
    assert last(run(model=model, baselines=["limit"])["limit/loss"]).max() < 1e-20


def test_a_trained_module_takes_a_tables_raw_inputs():
    data = {
        "kind": "arrays",
        "x": 50 * X + 7,
        "y": (X - X.mean(0))[:, 0],
        "standardize": True,
        "test_fraction": 0,
    }
    dynamics = {"kind": "descent", "lr": 0.2, "steps": 200}
    results = run(
        model={"kind": "linear"},
        data=data,
        noise="none",
        dynamics=dynamics,
        record={"weights": True},
    )
    assert_close(dropsde.trained_module(results)(torch.tensor(data["x"])).detach()[:, 0], data["y"])
