"""Every key of the schema changes the results or is refused, in every context.

A key's entry in `OTHER` is a value that it has in no context. `Given` adds the settings that
the key needs in order to matter. A new key fails here until it has an entry.
"""

import functools
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from torch import nn

import dropsde
from dropsde import registry
from dropsde.results.cells import MemoryStore
from dropsde.runner.execute import run_task
from dropsde.runner.plan import Plan
from dropsde.scenario.schedule import Scheduled
from dropsde.scenario.schema import all_settings
from dropsde.scenario.settings import Named
from dropsde.scenario.sweep import value_at
from tests.helpers import write_idx

BY_DESIGN = {
    "engine": "all engines give the same paths",
    "device": "all devices give the same paths",
    "tf32": "only a GPU rounds to it",
    "analyses": "they only judge the numbers, and each says where it applies",
    "data.name": "it needs a download, and stands for a path",
    # These say how to read a file, and tests/data has a file for each that needs it.
    "data.decimal": "a file without ambiguous numbers reads the same",
    "data.missing": "a file without gaps reads the same",
    "data.repeats": "data without repeats stays the same",
    "data.row_numbers": "a table without row numbers stays the same",
}


class Given(NamedTuple):
    needs: dict
    value: object


def network(hidden=4):
    """Its dropout sees two positions, so that a mask of units is not one of entries."""
    layers = nn.Linear(3, 2 * hidden), nn.Unflatten(1, (2, hidden)), nn.Dropout(0.3), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2 * hidden, 3))


def features(width):
    return nn.Sequential(nn.Linear(3, width), nn.Tanh())


def plain_loss(weights, eta):
    return (((1 + eta) * weights).sum() - 1) ** 2


def mean_square(outputs, targets):
    return outputs.square().mean(-1)


RANDOM = np.random.default_rng(0)
X, Y, X2, Y2 = RANDOM.normal(size=(4, 16, 3))
MATRIX = X[:4].tolist()
ARRAYS = {"kind": "arrays", "x": X, "y": Y}
CLASSES = ARRAYS | {"y": Y.argmax(1)}
TARGET = {"shape": [4, 3], "rank": 2}
TEACHER = {"teacher": {"dim": 3}, "samples": 8}
STUDENT = {"kind": "student_teacher", "width": 4}
SENSING = {"kind": "matrix_sensing", "width": 4, "target": TARGET}
COMPLETION = SENSING | {"kind": "matrix_completion"}
MLP = {"kind": "mlp", "width": 4}
IMAGES = {"kind": "mnist", "path": "images"}
OWN_LOSS = {"kind": "custom", "loss": lambda outputs, targets: (outputs - targets).abs().sum(-1)}
PROBLEMS = {
    "student": {"model": STUDENT},
    "sampled student": {"model": STUDENT | {"samples": 8}},
    "sensing": {"model": SENSING},
    "sampled sensing": {"model": SENSING | {"samples": 8}},
    "completion": {"model": COMPLETION},
    "sampled completion": {"model": COMPLETION | {"samples": 8}},
    "weighted completion": {
        "model": COMPLETION | {"sampling": {"rows": [1, 2, 2, 1], "columns": [2, 1, 2]}}
    },
    "ratings": {
        "model": {"kind": "matrix_completion", "width": 4},
        "data": {"kind": "ratings", "path": "ratings.csv"},
    },
    "linear": {"model": {"kind": "linear"} | TEACHER},
    "one input": {"model": {"kind": "linear", "width": 1, "samples": 8}},
    "table": {"model": {"kind": "linear"}, "data": {"kind": "table", "path": "table.csv"}},
    "npz": {"model": MLP, "data": {"kind": "table", "path": "table.npz"}},
    "mlp": {"model": MLP | TEACHER},
    "arrays": {"model": MLP, "data": ARRAYS},
    "classes": {"model": MLP, "data": CLASSES, "criterion": "cross_entropy"},
    "own criterion": {"model": MLP, "data": ARRAYS, "criterion": OWN_LOSS},
    "cifar": {"model": MLP, "data": {"kind": "cifar10", "path": "cifar"}},
    "cnn": {"model": {"kind": "cnn", "width": 16}, "data": IMAGES},
    "alexnet": {"model": {"kind": "alexnet", "width": 16}, "data": IMAGES},
    "sparse": {"model": {"kind": "sparse_regression", "width": 6, "samples": 8}},
    "transformer": {
        "model": {"kind": "transformer", "width": 4, "layers": 1, "heads": 1},
        "data": {"kind": "text", "path": "text.txt", "context": 4, "test_fraction": 0.2},
        "criterion": "cross_entropy",
    },
    "features": {"model": {"kind": "custom", "width": 4, "features": features}, "data": ARRAYS},
    "plain loss": {"model": {"kind": "custom", "width": 2, "loss": plain_loss, "init": [1, 2]}},
    "module": {"model": {"kind": "module", "module": network}, "data": ARRAYS},
}
PROBLEMS["text without a test set"] = PROBLEMS["transformer"] | {
    "data": PROBLEMS["transformer"]["data"] | {"test_fraction": 0}
}
NOISES = {
    "none": {"kind": "none"},
    "bernoulli": {"kind": "bernoulli", "p": 0.4},
    "gaussian": {"kind": "gaussian", "sigma": 0.4},
    "ou": {"kind": "ou", "sigma": 0.4, "gamma": 1},
    "telegraph": {"kind": "telegraph", "p": 0.4, "gamma": 0.2},
    "relative": {"kind": "bernoulli"},
}
FLOW = {"kind": "flow", "dt": 0.5, "rate": 0.01, "duration": 4}
DESCENT = {"kind": "descent", "lr": 0.005, "steps": 4}
DYNAMICS = {"flow": FLOW, "heun": FLOW | {"method": "heun"}} | {
    name: DESCENT | {"optimizer": name} for name in registry.OPTIMIZERS
}
DECAY = {"dynamics.decay": {"factor": 0.5, "every": 2}}
FALLING_LR = {"dynamics.lr.schedule": [0.005, 0]}
TEST_SET = {"data.x_test": X2, "data.y_test": Y2}
FACTORS = {"model.init": {"u": np.ones((4, 4)), "v": np.ones((3, 4))}}

# A function of the cell gives a value that depends on the context. A key before which a kind
# stands has that entry in blocks of that kind.
OTHER = {
    "seed": 1,
    "replicas": 2,
    "baselines": ["noiseless"],
    "sweep": {"seed": [0, 1]},
    "cases": {"a": {}, "b": {"seed": 1}},
    "start": "earlier",
    "precision": "float32",
    "extra_noise": {"more": NOISES["gaussian"]},
    "record.points": 5,
    "record.spacing": Given({"record.points": 3}, "linear"),
    # The student has its final weights among its variables in any case.
    "record.weights": lambda cell: "every" if cell.model.kind == "student_teacher" else True,
    "record.also": lambda cell: ["sampled" if cell.data else "curvature"],
    "record.measure": {"one": lambda weights: 1.0},
    "criterion.smoothing": 0.2,
    "criterion.loss": lambda cell: mean_square,
    "criterion.classes": Given({"data.y": Y.argmax(1), "criterion.loss": mean_square}, False),
    "noise.p": 0.1,
    "noise.sigma": 0.1,
    "noise.gamma": 50,
    "noise.lags": -0.5,
    "noise.p.schedule": [0.4, 0],
    "noise.sigma.schedule": [0.4, 0],
    "noise.gamma.schedule": [1, 50],
    "noise.from": 1,
    "noise.until": 1,
    "noise.at": lambda cell: "inputs" if cell.noise.at == "weights" else "weights",
    "noise.acts": lambda cell: "scale" if cell.noise.at in ("labels", "gradient") else "add",
    "noise.per": lambda cell: "batch" if has_a_mask_per_example(cell) else "example",
    "noise.mask": lambda cell: "unit" if cell.noise.mask == "entry" else "entry",
    "noise.rescale": False,
    "noise.relative": Given({"noise.p": 0.1}, True),
    "gaussian noise.relative": True,
    "ou noise.relative": True,
    "none noise.relative": True,
    "dynamics.slow_duration": 0.01,
    "dynamics.weight_decay": 0.5,
    "dynamics.draws": 2,
    "dynamics.rate": 0.02,
    "dynamics.dt": 0.25,
    "dynamics.duration": 2,
    "dynamics.method": lambda cell: "euler" if cell.uses_heun else "heun",
    "dynamics.lr": 0.002,
    "dynamics.lr.schedule": [0.005, 0],
    "dynamics.lr.times": Given(FALLING_LR, [0, 2]),
    "dynamics.lr.shape": Given(FALLING_LR, "cosine"),
    "dynamics.steps": 3,
    "dynamics.epochs": 3,
    "dynamics.batch_size": 4,
    "dynamics.warmup": 3,
    "dynamics.decay.factor": Given(DECAY, 0.1),
    "dynamics.decay.every": Given(DECAY, 1),
    "dynamics.max_norm": 0.01,
    "dynamics.clip": 1e-4,
    "dynamics.optimizer": lambda cell: "adam" if cell.dynamics.optimizer != "adam" else "adamw",
    "dynamics.momentum": 0.5,
    "dynamics.nesterov": Given({"dynamics.momentum": 0.5}, True),
    "dynamics.betas": [0.5, 0.5],
    "dynamics.eps": 0.1,
    "model.width": 8,
    "model.samples": 6,
    "model.test_samples": 9,
    "model.dim": 3,
    "model.beta": 3,
    "model.mirrored": True,
    "model.teacher.angles": [10, 50],
    "model.teacher.weights": [[1, 2]],
    "model.teacher.units": 2,
    "model.teacher.dim": 2,
    "model.teacher.outputs": 2,
    "model.teacher.scale": 2,
    "model.teacher.inputs": "sphere",
    "model.teacher.correlation": 0.5,
    "model.teacher.label_noise": 0.5,
    "model.init": lambda cell: 0.5 if cell.model.kind == "sparse_regression" else [2, 1],
    "model.init.std": 0.3,
    "model.readout": 0.5,
    "model.init.weights": X[:4, :2],
    "model.init.u": Given(FACTORS, np.eye(4)),
    "model.init.v": Given(FACTORS, np.eye(3, 4)),
    "model.target.matrix": MATRIX,
    "model.target.shape": [3, 3],
    "model.target.rank": 1,
    "model.target.singular_values": [3, 1],
    "model.label_noise": 0.5,
    "model.sampling.skew": 1,
    "model.sampling.rows": [9, 1, 1, 1],
    "model.sampling.columns": [9, 1, 1],
    "model.bias": True,
    "model.depth": 2,
    "model.hidden": [3],
    "model.activation": "tanh",
    "model.batch_norm": True,
    "model.support": 2,
    "model.layers": 2,
    "model.heads": 2,
    "model.dropout": Given({"noise": NOISES["relative"]}, 0.4),
    "model.features": lambda cell: lambda width: nn.Linear(3, width),
    "model.loss": lambda cell: lambda weights, eta: 2 * plain_loss(weights, eta),
    "model.module": lambda cell: functools.partial(network, 5),
    "model.arguments": {"hidden": 5},
    "data.path": lambda cell: f"other/{Path(cell.data.path).name}",
    "data.test_path": lambda cell: f"other/{Path(cell.data.path).name}",
    "data.train_limit": 6,
    "data.test_limit": 2,
    "data.test_fraction": 0.4,
    "data.separator": "semicolon",
    "data.header": False,
    "data.skip": 3,
    "data.columns.user": Given({"data.columns": {"user": 1, "item": 2, "rating": 3}}, 4),
    "data.columns.item": Given({"data.columns": {"user": 1, "item": 2, "rating": 3}}, 4),
    "data.columns.rating": Given({"data.columns": {"user": 1, "item": 2, "rating": 3}}, 4),
    "data.center": lambda cell: not cell.data.center,
    "data.standardize": lambda cell: not cell.data.standardize,
    "data.target": "a",
    "data.inputs": "a",
    "data.x": X2,
    "data.y": lambda cell: Y2.argmax(1) if cell.criterion.classifies else Y2,
    "data.x_test": Given(TEST_SET, X2 + 1),
    "data.y_test": Given(TEST_SET, Y2 + 1),
    "data.context": 3,
}


def has_a_mask_per_example(cell):
    return cell.noise.at == "labels" or cell.per_example(cell.noise)


def write_data(folder, seed):
    random = np.random.default_rng(seed)
    write_idx(folder / "images", count=8, seed=seed)
    rows = random.normal(size=(16, 3))
    np.savetxt(folder / "table.csv", rows, delimiter=",", header="a,b,c", comments="")
    np.savez(folder / "table.npz", x=rows[:, :2], y=rows[:, 2], a=rows[:, 0] ** 2)
    ratings = [
        (user, item, random.integers(1, 6), 10 * user + item)
        for user, item in itertools.product(range(4), range(3))
    ]
    header = "user,item,rating,other"
    np.savetxt(folder / "ratings.csv", ratings, "%d", ",", header=header, comments="")
    (folder / "text.txt").write_text("".join(random.choice(list("abcd"), 100)))
    (folder / "cifar").mkdir()
    for name in ("data_batch_1.bin", "test_batch.bin"):
        (folder / "cifar" / name).write_bytes(random.integers(0, 10, 8 * 3073, np.uint8).tobytes())


@pytest.fixture(autouse=True)
def data_files(here):
    write_data(here, 0)
    write_data(here / "other", 1)


def keys_of(settings, prefix=""):
    """Yield every dotted key that these settings could have, with the class that has it."""
    kind = settings if isinstance(settings, type) else type(settings)
    for name in kind.model_fields:
        nested, block = kind.nested(name), getattr(settings, name, None)
        if not nested or issubclass(nested, Named):
            yield prefix + name, kind
        elif nested is Scheduled:
            # Every schedule is laid out in the same way, so one key stands for all in that.
            inner = nested.model_fields if name == "lr" else ["schedule"]
            yield prefix + name, kind
            yield from ((f"{prefix}{name}.{key}", nested) for key in inner)
        elif block or name != "data":
            yield from keys_of(block or nested, f"{prefix}{name}.")


def is_exempt(key):
    """A kind is no key to be tried, since it chooses the context."""
    return key in BY_DESIGN or key.endswith(".kind")


def scenario_of(problem, noise="ou", dynamics="sgd", engine="torch", at=None):
    return dropsde.Scenario(
        **PROBLEMS[problem],
        noise=NOISES[noise] | {"at": at},
        dynamics=DYNAMICS[dynamics],
        engine=engine,
        device="cpu",
        precision="float64",
        record={"points": 2},
        replicas=1,
        baselines=[],
        analyses=[],
    )


def numbers_of(scenario, changes):
    """Return all that the scenario's jobs record, or None if it is refused."""
    store = MemoryStore()
    try:
        plan = Plan(scenario.override(changes))
    except dropsde.InputError:
        return None
    for task in plan.tasks(store):
        run_task(task, store)
    pieces = [store.gathered(key, range(plan.scenario.replicas)) for key in plan.keys]
    assert all(np.isfinite(piece["loss"]).all() for piece in pieces), changes
    # Rounded, so that another order of the same sums does not pass for an effect.
    return [
        {name: np.float32(array).tobytes() for name, array in piece.items() if name != "fault"}
        for piece in pieces
    ]


def outcomes(scenario, blocks=("",)):
    """Tell of each key in these blocks whether it "acts", is "refused" or is "ignored"."""
    (cell,), plain, verdicts = scenario.cells.values(), numbers_of(scenario, {}), {}
    for key, _ in keys_of(scenario) if plain else ():
        if is_exempt(key) or not key.startswith(blocks):
            continue
        kind = value_at(cell, f"{key.partition('.')[0]}.kind")
        entry = OTHER.get(f"{kind} {key}", OTHER[key])
        needs, value = entry if isinstance(entry, Given) else ({}, entry)
        if key == "start":
            dropsde.run(scenario, value, quiet=True, figures=False, overwrite=True)
        before = numbers_of(scenario, needs) if needs else plain
        after = numbers_of(scenario, needs | {key: value(cell) if callable(value) else value})
        if after is None:
            verdicts[key] = "refused"
        else:
            verdicts[key] = "ignored" if before == after else "acts"
    return verdicts


def one_of_each_kind():
    return [
        *(scenario_of(problem) for problem in PROBLEMS),
        *(scenario_of("module", noise) for noise in NOISES),
        scenario_of("mlp", "bernoulli"),
        *(scenario_of("module", dynamics=dynamics) for dynamics in DYNAMICS),
    ]


def test_the_contexts_reach_every_class_of_the_schema_and_each_key_has_an_entry():
    scenarios = one_of_each_kind()
    reached = {pair for scenario in scenarios for pair in keys_of(scenario)}
    with_keys = {settings for settings in all_settings() if settings.model_fields}
    assert with_keys == {settings for _, settings in reached}
    keys = {key for key, _ in reached if not is_exempt(key)}
    assert keys == {key.split()[-1] for key in OTHER}


def test_no_entry_passes_only_because_it_is_always_refused():
    unproven = {key.split()[-1] for key in OTHER}
    for scenario in one_of_each_kind():
        if scenario.model.kind != "alexnet":
            verdicts = outcomes(scenario, tuple(unproven))
            unproven -= {key for key, verdict in verdicts.items() if verdict == "acts"}
    # These are read, and the file is then refused because they do not describe it.
    assert unproven == {"data.separator", "data.header"}


def ignored(verdicts):
    return [key for key, verdict in verdicts.items() if verdict == "ignored"]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_key_with_each_model(problem):
    # AlexNet is large, and differs from the small convolutional network only in its layers.
    blocks = ("model.", "noise.sigma") if problem == "alexnet" else ("",)
    verdicts = outcomes(scenario_of(problem), blocks)
    assert verdicts["noise.sigma"] == "acts"
    assert not ignored(verdicts)


@pytest.mark.parametrize("dynamics", DYNAMICS)
@pytest.mark.parametrize("problem", ["student", "mlp", "plain loss", "module"])
def test_the_keys_of_each_dynamics(problem, dynamics):
    verdicts = outcomes(scenario_of(problem, dynamics=dynamics), ("dynamics.", "noise."))
    assert verdicts["dynamics.weight_decay"] == "acts"
    assert not ignored(verdicts)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("problem", ["student", "sampled completion", "mlp", "module"])
def test_the_keys_of_each_noise_at_each_place(problem, noise):
    by_place = {
        at: ignored(outcomes(scenario_of(problem, noise, at=at), ("noise.",)))
        for at in (None, *registry.PLACES)
        if noise != "relative" or problem == "module"
    }
    assert not {at: keys for at, keys in by_place.items() if keys}


@pytest.mark.parametrize(
    ("engine", "dynamics"), [("fused", "sgd"), ("fused", "flow"), ("torchsde", "flow")]
)
@pytest.mark.parametrize(
    "kind", [kind for kind, model in registry.MODELS.items() if "cpu" in model.kernels]
)
def test_the_keys_that_each_engine_accepts(kind, engine, dynamics):
    blocks = "model.", "criterion.", "noise.", "extra_noise", "dynamics."
    problems = [name for name, problem in PROBLEMS.items() if problem["model"]["kind"] == kind]
    by_problem = {
        name: outcomes(scenario_of(name, dynamics=dynamics, engine=engine), blocks)
        for name in problems
    }
    assert any(by_problem.values())
    assert not {name: keys for name in problems if (keys := ignored(by_problem[name]))}
