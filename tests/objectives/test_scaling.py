"""Centring and standardizing a table, and undoing both in the trained module."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import dropsde
from dropsde.runner.job import Job
from tests.helpers import DESCENT, assert_close, last, objective_and_weights, run, scenario
from tests.released import table

X = np.random.default_rng(0).normal(size=(30, 2))
Y = [20, -3] + X @ [[1, 0], [-2, 5]]
LINEAR = {"model": {"kind": "linear"}, "noise": "none", "dynamics": DESCENT | {"lr": 0.3}}
LINEAR["record"] = {"weights": True, "points": 2}


def arrays(x=X, y=Y, **more):
    return {"kind": "arrays", "x": x, "y": y, "standardize": True} | more


def predictions(results, x, **which):
    return dropsde.trained_module(results, **which)(torch.as_tensor(x)).detach()


def test_a_linear_table_is_fitted_exactly_in_every_cell_and_without_its_file(here):
    np.savetxt("t.csv", np.c_[X, Y], delimiter=",")
    data = {"kind": "table", "path": "t.csv", "inputs": [1, 2], "test_fraction": 0.3}
    cases = {"both": {"data.target": [3, 4]}, "one": {"data.target": 4}}
    run("out", **LINEAR, data=data, cases=cases, baselines=["noiseless"])
    (here / "t.csv").unlink()
    results = dropsde.open_results("out")
    assert last(results["test_loss"]).max() < 1e-10
    assert_close(predictions(results, X, case="both", replica=1), Y, 1e-5)
    assert_close(predictions(results, X, case="one", baseline="noiseless"), Y[:, 1:], 1e-5)


class Wrapped(nn.Linear):
    def forward(self, inputs):
        return SimpleNamespace(logits=super().forward(inputs)[:, 0])


def test_a_modules_outputs_keep_their_shape():
    model = {"kind": "module", "module": Wrapped(2, 1, bias=False)}
    data = arrays(X - X.mean(0), Y[:, 0], standardize=False, center=True, test_fraction=0)
    results = run(**LINEAR | {"model": model}, data=data)
    assert_close(predictions(results, data["x"]), Y[:, 0], 1e-5)


@pytest.mark.parametrize(
    ("keys", "criterion", "centered"),
    [
        ({}, "squared", True),
        ({"center": False}, "squared", False),
        ({"standardize": False}, "squared", False),
        ({}, "cross_entropy", False),
    ],
)
def test_targets_are_centred_with_the_inputs_and_that_makes_another_job(keys, criterion, centered):
    settings = LINEAR | {"data": arrays(y=np.arange(30) % 2, **keys), "criterion": criterion}
    targets = objective_and_weights(**settings)[0].sample.train.targets
    assert bool(targets.min() < 0) == centered
    cell = scenario(**settings).cells[()]
    uncentered = cell.but(data=cell.data.model_copy(update={"center": False}))
    assert (Job.noisy(cell).key != Job.noisy(uncentered).key) == centered


def test_classes_cannot_be_centred():
    with pytest.raises(dropsde.InputError, match=r"data\.center: classes have no mean"):
        scenario(**LINEAR, data=arrays(center=True), criterion="cross_entropy")


@pytest.mark.parametrize(
    "column",
    [
        [0.998, 0.998],
        [1.7e18 + 256, 1.7e18 + 256],
        [0.3, 0.1 + 0.2],
        [3e20, np.nextafter(3e20, 0)],
        np.float32([1, 1 - 6e-8]),
    ],
)
def test_a_column_that_is_constant_but_for_rounding_becomes_zero(column):
    x = np.c_[X.astype(np.asarray(column).dtype), np.resize(column, 30)]
    for part in objective_and_weights(3, **LINEAR, data=arrays(x))[0].sample.parts:
        assert_close(part.inputs[..., 2], 0, 1e-6)


def test_a_column_that_varies_little_is_still_standardized():
    x = np.c_[1e9 + 1e-3 * X[:, 0], 1e-30 * X[:, 1]]
    inputs = objective_and_weights(**LINEAR, data=arrays(x))[0].sample.train.inputs
    assert_close(inputs.std(1, correction=0), 1, 1e-6)


def test_a_value_that_training_never_saw_in_a_constant_column_stays_small():
    x = np.c_[X, [0.997] + [0.998] * 29]
    results = run(**LINEAR, data=arrays(x, test_fraction=0.5), replicas=6, precision="float32")
    assert (results["input_scaling"][:, 1, 2] == 1).any()
    for replica in range(6):
        assert_close(predictions(results, np.float32(x), replica=replica), Y, 0.1)


@pytest.mark.parametrize("release", ["2cfe619", "21506df"])
def test_a_released_folder_gives_the_network_that_was_trained(release, here):
    """It had its target uncentred, and its constant column at +1 or -1."""
    rows = table.write_table()
    results = dropsde.open_results(shutil.copytree(table.HERE / f"table_{release}", "out"))
    results.attrs["scenario"] = results.attrs["scenario"].replace(table.FOLDER, str(here))
    errors = predictions(results, np.float32(rows[:, :3]))[:, 0].numpy() - rows[:, 3]
    assert np.mean(errors**2) == pytest.approx(float(last(results["loss"])[0]), rel=1e-3)
