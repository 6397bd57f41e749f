"""The kernels of sensing, of sparse regression and of the networks, against the torch engine."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dropsde.data.source import load_data
from dropsde.engines.batch import Batch
from dropsde.engines.choice import choose, engine_class
from dropsde.engines.passes import Passes
from dropsde.models.network.fused import FusedCNN
from dropsde.models.sparse.fused import FusedSparse
from tests.helpers import BERNOULLI, DESCENT, FLOW, NOISES, OU, assert_close, scenario, write_idx

SENSING = {"kind": "matrix_sensing", "width": 5, "target": {"shape": [7, 6], "rank": 2}}
MLP = {"kind": "mlp", "width": 9, "samples": 150, "teacher": {"dim": 5}}
DEEP = MLP | {"hidden": [6, 17], "bias": True, "teacher": {"dim": 3, "outputs": 5}}
SPARSE = {"kind": "sparse_regression", "width": 21, "samples": 11, "init": 0.5}
X = np.random.default_rng(0).normal(size=(45, 2, 3))
CLASSES = {"kind": "arrays", "x": X, "y": X[:, 0].argmax(-1)}
PROBLEMS = {
    "sensing": {"model": SENSING},
    "wide sensing": {"model": SENSING | {"width": 19}},
    "completion": {"model": SENSING | {"kind": "matrix_completion", "sampling": {"skew": 0.7}}},
    "sampled sensing": {"model": SENSING | {"samples": 150, "label_noise": 0.1}},
    "wide sampled sensing": {"model": SENSING | {"width": 19, "samples": 21}},
    "linear": {"model": {"kind": "linear", "width": 11, "samples": 21, "bias": True}},
    "relu": {"model": MLP},
    "deep relu": {"model": DEEP},
    "deep linear": {"model": DEEP | {"activation": "linear", "bias": False}},
    "tanh": {"model": DEEP | {"activation": "tanh"}},
    "probabilities": {"model": DEEP, "criterion": "cross_entropy"},
    "classes": {
        "model": {"kind": "mlp", "width": 4, "activation": "tanh"},
        "data": CLASSES,
        "criterion": {"kind": "cross_entropy", "smoothing": 0.1},
    },
}
SLOW = DESCENT | {"lr": 0.005}
RECIPE = SLOW | {"momentum": 0.8, "max_norm": 0.7, "decay": {"factor": 0.5, "every": 4}}
DYNAMICS = [
    FLOW | {"dt": 0.005, "method": "heun", "weight_decay": 0.1},
    RECIPE,
    RECIPE | {"nesterov": True, "weight_decay": 0.1, "warmup": 3},
]


def ends(engine, cells, replicas=range(2), counts=(1, 6), **averaging):
    batch = Batch(cells, replicas, **averaging)
    state, stepper = batch.start(), engine_class(engine, cells[0], "cpu")(batch)
    for count in counts:
        stepper.advance(state, count)
    assert not torch.equal(state.weights, batch.start().weights)
    return state.tensors()


def assert_parity(cell, tolerance=1e-11, **averaging):
    assert choose(cell).engine == "fused"
    cells = [cell, cell.with_dynamics(**{cell.dynamics.speed_key: cell.dynamics.speed / 2})]
    if cell.noise.variance:
        cells[1] = cells[1].override(
            {"noise.p" if hasattr(cell.noise, "p") else "noise.sigma": 0.3}
        )
    own, reference = (ends(engine, cells, **averaging) for engine in ("fused", "torch"))
    for name, tensor in reference.items():
        assert_close(own[name], tensor, tolerance)


def with_minibatches(cell):
    takes_them = cell.model.has_examples and cell.dynamics.kind == "descent"
    return cell.override({"dynamics.batch_size": 17}) if takes_them else cell


@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_noise_and_rule_gives_the_torch_engines_steps(problem):
    for k, noise in enumerate(NOISES):
        for turn, per in enumerate(["batch", "example"]):
            cell = scenario(**PROBLEMS[problem], dynamics=DYNAMICS[(k + turn) % 3], noise=noise)
            if per == "batch" or cell.model.has_examples:
                assert_parity(with_minibatches(cell).override({"noise.per": per}))


@pytest.mark.parametrize("at", ["hidden", "inputs"])
@pytest.mark.parametrize("noise", [*NOISES[:3], OU | {"per": "example"}, OU], ids=str)
def test_noise_on_other_layers_may_start_and_stop(noise, at):
    noise = noise | {"at": at, "from": 2, "until": 5}
    assert_parity(with_minibatches(scenario(model=DEEP, dynamics=SLOW, noise=noise)))


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_averaged_baseline_follows_the_torch_engine(problem):
    cell = scenario(**PROBLEMS[problem], dynamics=SLOW)
    if cell.criterion.is_quadratic:
        assert_parity(cell, variances=[0.3, 0.0])
    else:
        for noise in (BERNOULLI, BERNOULLI | {"per": "example"}, NOISES[2] | {"per": "example"}):
            sampled = scenario(**PROBLEMS[problem], dynamics=SLOW, noise=noise | {"at": "hidden"})
            assert_parity(sampled, passes=Passes(4))
            assert_parity(with_minibatches(sampled), passes=Passes(4))


def test_sparse_regression_takes_the_torch_engines_steps_on_units_and_labels():
    for noise, dynamics in zip(NOISES, DYNAMICS * 2, strict=False):
        for where in ({}, {"at": "labels", "until": 4}, {"at": "labels", "per": "batch"}):
            assert_parity(scenario(model=SPARSE, noise=noise | where, dynamics=dynamics))
    assert_parity(scenario(model=SPARSE, dynamics=SLOW), variances=[0.3, 0.0])
    assert_parity(
        scenario(model=SPARSE, dynamics=SLOW, noise=OU | {"at": "labels"}), passes=Passes(4)
    )


def test_label_noise_that_the_kernel_draws_has_the_bits_of_the_block(monkeypatch):
    noise = {"kind": "gaussian", "sigma": 0.5, "at": "labels", "from": 1, "until": 5}
    model, dynamics = SPARSE | {"samples": 45}, SLOW | {"draws": 3}
    cell = scenario(model=model, noise=noise, dynamics=dynamics, precision="float32")
    assert FusedSparse(Batch([cell], [0])).makes_masks
    assert_parity(cell, 1e-5)
    drawn = ends("fused", [cell])["_weights"]
    monkeypatch.setattr(FusedSparse, "makes_masks", False)
    assert torch.equal(ends("fused", [cell])["_weights"], drawn)


@pytest.fixture
def cnn(tmp_path, monkeypatch):
    monkeypatch.setattr(FusedCNN, "largest_tile", 16)
    write_idx(tmp_path, side=9, count=37)
    return {"model": {"kind": "cnn", "width": 5}, "data": {"kind": "mnist", "path": tmp_path}}


def test_the_convolutional_kernel_takes_the_torch_engines_steps(cnn):
    for noise, dynamics in zip(NOISES, DYNAMICS * 2, strict=False):
        assert_parity(with_minibatches(scenario(**cnn, noise=noise, dynamics=dynamics)))
    assert_parity(scenario(**cnn, dynamics=SLOW | {"batch_size": 9}), variances=[0.3, 0.1])
    noise = BERNOULLI | {"per": "example"}
    assert_parity(
        scenario(**cnn, dynamics=SLOW, noise=noise, criterion="cross_entropy"), passes=Passes(4)
    )
    for key, value in {"model.batch_norm": True, "noise.at": "hidden", "model.width": 9999}.items():
        assert choose(scenario(**cnn).override({key: value})).engine == "torch"


def test_the_convolutional_kernel_takes_wide_layers_and_several_groups_of_terms(cnn, monkeypatch):
    monkeypatch.setattr(FusedCNN, "largest_tile", 64)
    write_idx(cnn["data"]["path"], side=14, count=101)
    wide = cnn | {"model": {"kind": "cnn", "width": 530}}
    assert_parity(scenario(**wide, dynamics=SLOW, noise=BERNOULLI | {"per": "example"}))


def test_the_convolutional_kernel_takes_colours_and_oblong_images(cnn, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (37, 3, 6, 11), np.uint8)
    images = replace(load_data(scenario(**cnn).data), train_images=pixels, test_images=pixels)
    monkeypatch.setattr("dropsde.objectives.datasets.load_data", lambda settings: images)
    assert_parity(with_minibatches(scenario(**cnn, dynamics=RECIPE | {"max_norm": 0.3})))


@pytest.mark.parametrize("problem", ["sensing", "sampled sensing", "classes", "deep relu"])
def test_a_path_depends_on_no_other_path_thread_or_pause(problem, monkeypatch):
    given = PROBLEMS[problem] | {"precision": "float32", "dynamics": RECIPE, "noise": BERNOULLI}
    cell = with_minibatches(scenario(**given))
    assert_parity(cell, 1e-5)
    alone = ends("fused", [cell], [4], [30])["_weights"]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 4)
    diverging = cell.with_dynamics(lr=1e38)
    among = ends("fused", [diverging, diverging, cell], range(7), [1, 12, 17])["_weights"]
    assert torch.equal(among[2, 4], alone[0, 0])


@pytest.mark.parametrize(
    ("model", "change", "reason"),
    [
        (MLP, {"model.activation": "gelu"}, "model.activation"),
        (MLP, {"model.batch_norm": True}, "model.batch_norm"),
        (MLP, {"noise.at": "labels"}, "noise.at"),
        (MLP, {"noise.at": ["inputs", "hidden"]}, "noise.at"),
        (MLP, {"model.width": 10**5}, "weights"),
        (SENSING, {"model.width": 10**5}, "rows x columns x width"),
        (PROBLEMS["completion"]["model"], {"model.width": 10**5}, "rows x columns x width"),
        (SPARSE, {"dynamics.batch_size": 4}, "dynamics.batch_size"),
        (SPARSE, {"noise.per": "example"}, "noise.per"),
        (SPARSE, {"noise.at": "labels", "noise.acts": "scale"}, "noise.acts"),
        *(
            (model, {key: value}, key.removesuffix(".more"))
            for model in (MLP, SENSING, SPARSE)
            for key, value in {
                "dynamics.optimizer": "adam",
                "noise.at": "weights",
                "noise.acts": "add",
                "extra_noise.more": OU,
            }.items()
        ),
    ],
)
def test_a_kernel_declines_by_name_what_it_does_not_implement(model, change, reason):
    choice = choose(scenario(model=model, dynamics=DESCENT).override(change))
    assert choice.engine == "torch"
    assert reason in choice.reason
