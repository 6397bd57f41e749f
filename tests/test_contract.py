"""One contract for every registered model, optimizer, place and engine.

Each combination either keeps it, or gets the refusal that the tables here expect.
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
    "plain cnn": {"model": {"kind": "cnn", "width": 3}} | IMAGES,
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

EVERYWHERE = "units hidden inputs weights labels submodule"
PLACES = {
    "student": "units hidden weights",
    "student on samples": "units hidden inputs weights labels",
    "sensing": "units hidden weights",
    "sensing on samples": "units hidden inputs weights labels",
    "completion": "units hidden weights",
    "completion on samples": "units hidden weights labels",
    "ratings": "units hidden weights labels",
    "linear": "units inputs weights labels submodule",
    "mlp": EVERYWHERE,
    "classifier": EVERYWHERE,
    "mlp on images": EVERYWHERE,
    "cnn": EVERYWHERE,
    "plain cnn": EVERYWHERE,
    "alexnet": EVERYWHERE,
    "sparse": "units hidden inputs weights labels",
    "features": "units inputs weights labels submodule",
    "loss": "units hidden weights",
    "module": "inputs weights labels dropout submodule",
    "transformer": "weights labels dropout submodule",
}
# The places and the steps that each model's kernel must take.
KERNELS = {
    "student": ("units", "sgd euler heun"),
    "student on samples": ("units", "sgd euler heun"),
    "sensing": ("units", "sgd euler heun nesterov"),
    "sensing on samples": ("units", "sgd euler heun nesterov"),
    "completion": ("units", "sgd euler heun nesterov"),
    "completion on samples": ("units", "sgd euler"),
    "ratings": ("units", "sgd euler"),
    "linear": ("units inputs", "sgd euler heun nesterov"),
    "mlp on images": ("units hidden inputs", "sgd euler heun nesterov"),
    "plain cnn": ("units", "sgd euler heun nesterov"),
    "sparse": ("units labels", "sgd euler heun nesterov"),
}
# Why every other model has no kernel.
WITHOUT_KERNEL = {
    "mlp": "this model.activation",
    "classifier": "this model.batch_norm",
    "cnn": "this model.batch_norm",
} | dict.fromkeys(["alexnet", "features", "loss", "module", "transformer"], "no fused kernel")
# The key that a kernel names when it declines such steps.
STEP_KEYS = {
    "adam": "optimizer",
    "adamw": "optimizer",
    "heun": "method",
    "nesterov": "weight_decay",
}
# Every model meets every place and every optimizer, and these meet each other in turn. AlexNet is
# slow, and it and the plain CNN share all but their lists of layers with "cnn". Each kernel meets
# every optimizer at each of its places.
CASES = [
    (model, place, list(STEPS)[(row + turn) % len(STEPS)])
    for row, model in enumerate(MODELS)
    for turn, place in enumerate([*registry.PLACES, "submodule"])
    if model not in ("alexnet", "plain cnn") or place == "hidden"
] + [
    (model, place, steps)
    for model, (places, _) in KERNELS.items()
    for place in places.split()
    for steps in STEPS
]


def expected_refusal(engine, model, place, steps):
    """Return words of the engine's reason to decline, or None if it must run the case."""
    if engine == "torchsde":
        if steps != "euler":
            return "only Euler flow"
        if place == "labels":
            return "noise.per"
        return "buffers" if model in ("classifier", "cnn", "module") else None
    if model in WITHOUT_KERNEL:
        return WITHOUT_KERNEL[model]
    places, rules = KERNELS[model]
    if place not in places.split():
        return "this noise.at"
    return None if steps in rules.split() else f"this dynamics.{STEP_KEYS[steps]}"


def test_the_contract_covers_every_kind_of_model():
    assert {settings["model"]["kind"] for settings in MODELS.values()} == set(registry.MODELS)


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
    if (model, steps) == ("loss", "nesterov"):  # It has no units whose weights could be limited.
        settings["dynamics"] = settings["dynamics"] | {"max_norm": None}
    offered = words_for(Batch([scenario(**settings, noise="none")], [0]).objective.places)
    word = place
    if place == "submodule":
        word = next((word for word in reversed(offered) if word not in registry.PLACES), "layer")
    cell = scenario(**settings, noise=OU | {"sigma": 0.2, "at": word})
    if place not in [*PLACES[model].split(), "gradient"]:  # Every model has a gradient.
        with pytest.raises(dropsde.InputError, match=rf"noise\.at: .* no place '{word}'"):
            dropsde.check(cell)
        return
    # The kernel of sparse regression takes only full batches.
    if cell.model.has_examples and cell.dynamics.kind == "descent" and model != "sparse":
        cell = cell.override({"dynamics.batch_size": 5})

    assert_gradient_matches_a_finite_difference(Batch([cell], range(2)))
    monkeypatch.setattr("dropsde.runner.checkpoint.INTERVAL_SECONDS", 0)
    reference = resumed("torch", cell, tmp_path)
    for engine in ["fused", *registry.ENGINES.keys() - {"torch"}]:
        if refusal := expected_refusal(engine, model, place, steps):
            with pytest.raises(dropsde.InputError, match=f"{engine} cannot run this: .*{refusal}"):
                choose(cell.but(engine=engine))
            continue
        assert choose(cell.but(engine=engine)).engine == engine
        for name, tensor in resumed(engine, cell, tmp_path).items():
            assert_close(tensor, reference[name])


def assert_gradient_matches_a_finite_difference(batch):
    objective, state = batch.objective, batch.start()
    weights, eta = state.weights, batch.noise_at(state)
    # Off the zero biases, at which a ReLU may sit on its corner.
    weights += 1e-3 * torch.arange(batch.model.size).cos()
    direction = torch.arange(batch.model.size, dtype=torch.float64).sin() + 0.1
    nudge = 1e-6 / direction.norm()
    ahead, behind = (objective.loss(weights + k * nudge * direction, eta) for k in (1, -1))
    is_in_the_loss = not batch.cell.noise.on_gradient
    assert torch.equal(objective.loss(weights, eta), objective.loss(weights)) != is_in_the_loss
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
