"""One contract for every registered model, optimizer, place and engine.

Each combination either keeps it, or is refused with a reason that names the key.
"""

import pytest
import torch
from torch import nn

import dropsde
from dropsde import registry
from dropsde.engines.batch import Batch
from dropsde.engines.choice import choose, engine_class
from dropsde.objectives.sites import words_for
from dropsde.runner.checkpoint import Checkpoint
from dropsde.runner.recording import Recording
from tests.helpers import DESCENT, FLOW, OU, assert_close, scenario, student, write_idx
from tests.models.test_custom import DATA, features
from tests.models.test_factorization import COMPLETION, SENSING

MLP = {"kind": "mlp", "width": 3, "hidden": [4], "samples": 7, "teacher": {"outputs": 3}}
IMAGES = {"data": "images", "criterion": "cross_entropy"}


def plain_loss(w, eta):
    return ((w[:2] * w[2:] * (1 + eta)).sum() - 1) ** 2


def whole_module():
    return nn.Sequential(
        nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 1)
    )


MODELS = {
    "student": {"model": student(width=4)},
    "student on samples": {"model": student(width=4, samples=7)},
    "sensing": {"model": SENSING},
    "sensing on samples": {"model": SENSING | {"samples": 7}},
    "completion": {"model": COMPLETION},
    "completion on samples": {"model": COMPLETION | {"samples": 7}},
    "ratings": {"model": {"kind": "matrix_completion", "width": 3}, "data": "ratings"},
    "linear": {"model": {"kind": "linear", "width": 3, "samples": 7}},
    "mlp": {"model": MLP | {"activation": "gelu", "bias": True}},
    "classifier": {
        "model": MLP | {"batch_norm": True, "activation": "tanh"},
        "criterion": {"kind": "cross_entropy", "smoothing": 0.1},
    },
    "mlp on images": {"model": {"kind": "mlp", "width": 3}} | IMAGES,
    "cnn": {"model": {"kind": "cnn", "width": 3, "batch_norm": True}} | IMAGES,
    "alexnet": {"model": {"kind": "alexnet", "width": 8}, "data": "images"},
    "sparse": {"model": {"kind": "sparse_regression", "width": 6, "samples": 7, "init": 0.5}},
    "features": {"model": {"kind": "custom", "width": 4, "features": features}, "data": DATA},
    "loss": {
        "model": {"kind": "custom", "width": 2, "loss": plain_loss, "init": [1, 0.2, 0.9, 0.3]}
    },
    "module": {"model": {"kind": "module", "module": whole_module}, "data": DATA},
    "transformer": {
        "model": {"kind": "transformer", "width": 4, "heads": 2, "layers": 1},
        "data": "text",
        "criterion": "cross_entropy",
    },
}
SMALL = DESCENT | {"lr": 0.003}
STEPS = {name: SMALL | {"optimizer": name} for name in registry.OPTIMIZERS}
STEPS |= {name: FLOW | {"dt": 0.003, "method": name} for name in registry.METHODS}
STEPS["nesterov"] = SMALL | {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "max_norm": 1}
ENGINES = ["fused", *registry.ENGINES]
# Every model meets every place and every optimizer, and these meet each other in turn. AlexNet is
# slow, and shares all but its list of layers with the small convolutional network.
CASES = [
    (model, place, list(STEPS)[(row + turn) % len(STEPS)])
    for row, model in enumerate(MODELS)
    for turn, place in enumerate([*registry.PLACES, "submodule"])
    if model != "alexnet" or place == "hidden"
] + [
    (model, "units", steps)
    for model in ("student", "student on samples", "completion on samples", "ratings")
    for steps in STEPS
]


def test_the_contract_covers_every_kind_of_model():
    assert {each["model"]["kind"] for each in MODELS.values()} == set(registry.MODELS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_idx(folder, count=7)
    (folder / "r.csv").write_text("".join(f"{k % 4},{k % 5},{k % 3}\n" for k in range(20)))
    (folder / "t.txt").write_text("to be or not to be, that is")
    return {
        "text": {"kind": "text", "path": folder / "t.txt", "context": 3},
        "images": {"kind": "mnist", "path": folder},
        "ratings": {"kind": "ratings", "path": folder / "r.csv"},
    }


@pytest.mark.parametrize(("model", "place", "steps"), dict.fromkeys(CASES))
def test_the_gradient_resuming_and_parity(model, place, steps, files, tmp_path, monkeypatch):
    settings = MODELS[model] | {"dynamics": STEPS[steps]}
    if isinstance(settings.get("data"), str):
        settings["data"] = files[settings["data"]]
    offered = words_for(Batch([scenario(**settings, noise="none")], [0]).objective.places)
    if place == "submodule":
        place = next((word for word in reversed(offered) if word not in registry.PLACES), "layer")
    cell = scenario(**settings, noise=OU | {"sigma": 0.2, "at": place})
    if place not in offered:
        with pytest.raises(dropsde.InputError, match=rf"noise\.at: .* no place '{place}'"):
            dropsde.check(cell)
        return
    if cell.model.has_examples and cell.dynamics.kind == "descent":
        cell = cell.override({"dynamics.batch_size": 5})

    assert_gradient_matches_a_finite_difference(Batch([cell], range(2)))
    monkeypatch.setattr("dropsde.runner.checkpoint.INTERVAL_SECONDS", 0)
    reference = resumed("torch", cell, tmp_path)
    for engine in set(ENGINES) - {"torch"}:
        try:
            choose(cell.but(engine=engine))
        except dropsde.InputError as refusal:
            reason = str(refusal)
        else:
            reason = None
            for name, tensor in resumed(engine, cell, tmp_path).items():
                assert_close(tensor, reference[name])
        assert reason is None or reason.startswith(f"engine: {engine} cannot run this: ")


def assert_gradient_matches_a_finite_difference(batch):
    objective, state = batch.objective, batch.start()
    weights, eta = state.weights, batch.noise_at(state)
    # Off the zero biases, at which a ReLU may sit on its corner.
    weights += 1e-3 * torch.arange(batch.model.size).cos()
    direction = torch.arange(batch.model.size, dtype=torch.float64).sin() + 0.1
    nudge = 1e-6 / direction.norm()
    ahead, behind = (objective.loss(weights + k * nudge * direction, eta) for k in (1, -1))
    assert not torch.equal(objective.loss(weights, eta), objective.loss(weights))
    assert_close(objective.gradient(weights, eta) @ direction, (ahead - behind) / (2 * nudge), 1e-5)


def resumed(engine, cell, folder):
    """Take three steps, check that a checkpoint after the first leads to the same bits, and return
    the last state."""
    ends, path = [], folder / f"{engine}.npz"
    for goes_on in (False, True):
        batch = Batch([cell], range(2))
        stepper, state = engine_class(engine, cell, "cpu")(batch), batch.start()
        checkpoint = Checkpoint(path, ["key"], range(2))
        if goes_on:
            assert checkpoint.restore(state, Recording(batch))
        else:
            stepper.advance(state, 1)
            checkpoint.save(state, Recording(batch))
        stepper.advance(state, 2)
        ends.append(state.tensors())
    assert all(torch.equal(tensor, ends[1][name]) for name, tensor in ends[0].items())
    assert not torch.equal(state.weights, batch.start().weights)
    return ends[0]


@pytest.mark.parametrize(
    "change",
    [
        {"dynamics.momentum": 0.5},
        {"dynamics.weight_decay": 0.1},
        {"dynamics.optimizer": "adam"},
        {"noise.at": "weights"},
        {"noise.acts": "add"},
        {"extra_noise.more": OU},
    ],
    ids=lambda change: next(iter(change)),
)
@pytest.mark.parametrize("model", ["student on samples", "completion on samples"])
def test_a_kernel_declines_by_name_what_it_does_not_implement(model, change):
    cell = scenario(**MODELS[model], dynamics=DESCENT)
    assert choose(cell).engine == "fused"
    choice = choose(cell.override(change))
    assert choice.engine == "torch"
    assert next(iter(change)).removesuffix(".more") in choice.reason
