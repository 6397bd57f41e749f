"""With the noise off, training follows a plain torch loop."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import dropsde
from dropsde.noise.minibatches import Minibatches
from tests.helpers import (
    DESCENT,
    FLOW,
    assert_close,
    last,
    objective_and_weights,
    run,
    student,
    write_idx,
)

RANDOM = np.random.default_rng(0)
X, CLASSES = RANDOM.normal(size=(22, 3)), RANDOM.integers(3, size=22)
DATA = {"kind": "arrays", "x": X, "y": CLASSES, "test_fraction": 0}
RECIPES = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "weight_decay": 0.01}),
    ("sgd", {"momentum": 0.8, "nesterov": True}),
    ("adam", {"weight_decay": 0.01, "betas": (0.8, 0.95), "eps": 1e-6}),
    ("adam", {"betas": (0.0, 0.9), "eps": 1e-4}),
    ("adamw", {"eps": 1e-6}),
    ("adamw", {"weight_decay": 0.2, "eps": 1e-6}),
]
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
STEPS = 11


def trained(module, inputs, targets, criterion, optimizer="sgd", size=5, replica=0, **recipe):
    stepper = OPTIMIZERS[optimizer](module.train().parameters(), 0.05, **recipe)
    batches = Minibatches(0, [replica], len(inputs), size)
    for rows, count in zip(batches.rows(0, STEPS)[0], batches.sizes(0, STEPS), strict=True):
        stepper.zero_grad()
        criterion(module(inputs[rows[:count]]), targets[rows[:count]]).backward()
        stepper.step()
    return module.eval().requires_grad_(False)


def ours(optimizer="sgd", recipe=(), size=5, **settings):
    dynamics = DESCENT | {
        "steps": STEPS,
        "batch_size": size,
        "optimizer": optimizer,
        **dict(recipe),
    }
    defaults = {"noise": "none", "record": {"points": 2, "weights": "every"}, "data": DATA}
    return run(**defaults | {"dynamics": dynamics} | settings)


def at_the_start(results, replica=0):
    """The network as it was at the first snapshot, which has the place of the last in a copy."""
    rewound = results.copy(deep=True)
    for name in ("parameters", "buffers"):
        rewound[name].values[:, -1] = results[name].values[:, 0]
    return dropsde.trained_module(rewound, replica=replica)


def assert_same_state(found, expected):
    assert found.state_dict().keys() == expected.state_dict().keys()
    for name, tensor in found.state_dict().items():
        assert_close(tensor, expected.state_dict()[name], 1e-9)


@pytest.mark.parametrize(("optimizer", "recipe"), RECIPES, ids=str)
def test_every_optimizer_follows_torch_with_cross_entropy_and_batch_norm(optimizer, recipe):
    model = {"kind": "mlp", "hidden": [5], "width": 4, "batch_norm": True, "activation": "gelu"}
    criterion = {"kind": "cross_entropy", "smoothing": 0.1}
    results = ours(optimizer, recipe, model=model, criterion=criterion)
    loss, x, y = nn.CrossEntropyLoss(label_smoothing=0.1), torch.tensor(X), torch.tensor(CLASSES)
    expected = trained(at_the_start(results, 1), x, y, loss, optimizer, replica=1, **recipe)
    assert_same_state(dropsde.trained_module(results, replica=1), expected)
    assert_close(last(results["loss"])[1], loss(expected(x), y), 1e-9)
    assert_close(last(results["accuracy"])[1], (expected(x).argmax(1) == y).double().mean())


def test_the_convolutional_network_follows_torch_with_batch_norm(tmp_path):
    pixels, labels = write_idx(tmp_path)
    model, data = (
        {"kind": "cnn", "width": 4, "batch_norm": True},
        {"kind": "mnist", "path": tmp_path},
    )
    results = ours(*RECIPES[1], model=model, data=data, criterion="cross_entropy")
    x, y = torch.tensor(pixels[:, None] / 255), torch.tensor(labels).long()
    expected = trained(at_the_start(results), x, y, nn.CrossEntropyLoss(), **RECIPES[1][1])
    assert_same_state(dropsde.trained_module(results), expected)


@pytest.mark.parametrize(("optimizer", "recipe"), RECIPES[:4], ids=str)
def test_a_model_with_a_kernel_follows_torch_on_whichever_engine_auto_picks(optimizer, recipe):
    dynamics = DESCENT | {"optimizer": optimizer, **recipe}
    u, v, target = np.eye(2) + 0.2, np.eye(2) - 0.3, torch.tensor([[1.0, 2], [0, 1]]).double()
    model = {"kind": "matrix_completion", "width": 2, "samples": 9, "init": {"u": u, "v": v}}
    given = {"model": model | {"target": {"matrix": target}}, "noise": "none", "dynamics": dynamics}
    results = run(**given)
    assert results.attrs["engine"] == ("torch" if recipe else "fused")
    rows, columns = objective_and_weights(**given)[0].sample.train.inputs[0].long().T
    u, v = (torch.tensor(each, requires_grad=True) for each in (u, v))
    stepper = OPTIMIZERS[optimizer]([u, v], 0.05, **recipe)
    for _ in range(40):
        stepper.zero_grad()
        (u @ v.T - target)[rows, columns - 2].square().mean().backward()
        stepper.step()
    assert_close(last(results["u"])[0], u.detach(), 1e-9)


@pytest.mark.parametrize("method", ["euler", "heun"])
def test_a_flow_takes_weight_decay(method):
    model = {"kind": "custom", "width": 1, "init": [2], "loss": lambda w, eta: 0 * (w * eta).sum()}
    flow = FLOW | {"weight_decay": 0.4, "rate": 0.5, "method": method}
    factor = 1 - 0.01 + 0.01**2 / 2 * (method == "heun")
    assert_close(last(run(model=model, dynamics=flow)["position"]), 2 * factor**40)


class Tagger(nn.Module):
    """It has tied and frozen weights, dropout, two kinds of buffer, and `.logits`."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.norm, self.drop = nn.BatchNorm1d(3), nn.Dropout(0.5)
        self.block = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
        self.out.weight = self.embed.weight
        self.out.bias.requires_grad_(False)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens):
        if self.training:
            self.calls = self.calls + 1
        hidden = self.block(self.drop(self.norm(self.embed(tokens))))
        return SimpleNamespace(logits=self.out(hidden))


TOKENS = RANDOM.integers(5, size=(22, 4))
TEXT = {"kind": "arrays", "x": TOKENS[:, :3], "y": TOKENS[:, 1:], "test_fraction": 0}


def test_a_whole_module_follows_torch_with_its_buffers_and_integer_inputs():
    torch.manual_seed(0)
    given = Tagger().eval()
    model = {"kind": "module", "module": given}
    results = ours(*RECIPES[1], model=model, data=TEXT, criterion="cross_entropy")
    expected = copy.deepcopy(given).double()
    for layer in expected.modules():
        layer.p = 0.0
    expected.block.self_attn.dropout = 0.0

    def loss(outputs, targets):
        return nn.functional.cross_entropy(outputs.logits.mT, targets)

    x, y = torch.tensor(TEXT["x"]), torch.tensor(TEXT["y"])
    expected = trained(expected, x, y, loss, **RECIPES[1][1])
    assert_same_state(dropsde.trained_module(results), expected)
    assert (given.calls, expected.calls, given.training) == (0, STEPS, False)
    assert_close(last(results["loss"])[0], loss(expected(x), y), 1e-9)


def test_a_function_builds_each_replicas_module_under_its_seed():
    model = {"kind": "module", "module": lambda: nn.Sequential(nn.LazyLinear(3))}
    first, again = (ours(model=model, criterion="cross_entropy")["parameters"] for _ in range(2))
    assert first.equals(again)
    assert (first[0, 0] != first[1, 0]).all()


def test_rows_of_floats_are_probabilities_and_names_are_classes(tmp_path):
    names = np.array(["ant", "bee", "cat"])[CLASSES]
    lines = [",".join([*map(repr, row), name]) for row, name in zip(X.tolist(), names, strict=True)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,c,kind", *lines]))
    table = {"kind": "table", "path": tmp_path / "t.csv", "standardize": False, "test_fraction": 0}
    common = {"model": {"kind": "linear"}, "criterion": "cross_entropy"}
    expected = ours(**common)
    for data in (table, DATA | {"y": np.eye(3)[CLASSES]}):
        for name in ("loss", "accuracy", "regularizer"):
            assert_close(ours(**common, data=data)[name], expected[name])


def module_of(*layers):
    return {"model": {"kind": "module", "module": nn.Sequential(*layers)}, "data": DATA}


CLASSIFY = {"criterion": "cross_entropy", "dynamics": DESCENT}
NORMED = {"model": {"kind": "mlp", "width": 3, "batch_norm": True}, "data": DATA}
SHARED = nn.ReLU()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dynamics": FLOW | {"momentum": 0.9}}, r"dynamics\.momentum: .* use kind: descent"),
        ({"dynamics": DESCENT | {"optimizer": "adam", "momentum": 0.9}}, "use optimizer: sgd"),
        ({"dynamics": DESCENT | {"betas": [0.5, 0.6]}}, r"dynamics\.betas: .* adam or adamw"),
        ({"dynamics": DESCENT | {"nesterov": True}}, r"dynamics\.nesterov: needs momentum"),
        ({"dynamics": DESCENT | {"optimizer": "adma"}}, "Did you mean 'adam'"),
        ({"model": student()} | CLASSIFY, "criterion: this student_teacher has its own loss"),
        (
            {"model": {"kind": "matrix_completion", "width": 2}, **CLASSIFY}
            | {"data": {"kind": "ratings", "path": "unread.csv"}},
            "criterion: .* Remove this key",
        ),
        (NORMED | CLASSIFY | {"data": DATA | {"y": X[:, 0]}}, "criterion: needs targets that are"),
        (NORMED | CLASSIFY | {"data": DATA | {"y": X**2}}, "probabilities that sum to 1"),
        (NORMED | {"data": DATA | {"y": np.array(["a", "b"] * 11)}}, "Set criterion: cross_entr"),
        ({"model": {"kind": "mlp", "width": 2, "samples": 4}} | CLASSIFY, r"teacher\.outputs"),
        (
            NORMED | {"dynamics": DESCENT | {"batch_size": 7}},
            r"batch_size: leaves a batch with one",
        ),
        (NORMED | {"noise": {"kind": "gaussian", "sigma": 1, "at": "hiden"}}, "mean 'hidden'"),
        (
            module_of(nn.Linear(3, 1)),
            r"noise\.at: .* name another place\. Choose from: inputs, weights, .* 0",
        ),
        (
            module_of(nn.Linear(3, 2)) | CLASSIFY | {"noise": "none"},
            r"shape \(2,\) .* need .*\(3,\)",
        ),
        (module_of(nn.Linear(4, 1)), r"model\.module: your code raised RuntimeError"),
        (
            module_of(nn.Linear(3, 3), SHARED, nn.Linear(3, 1), SHARED)
            | {"noise": {"kind": "bernoulli", "p": 0.1, "at": 1}},
            "1 is not called exactly once",
        ),
    ],
)
def test_a_bad_combination_is_refused_before_any_step(settings, message, monkeypatch, tmp_path):
    monkeypatch.setattr("dropsde.runner.execute.run_task", lambda *_: pytest.fail("it has begun"))
    with pytest.raises(dropsde.InputError, match=message):
        run(tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()
