"""The shortcuts by which a large table is measured give the plain values."""

import numpy as np
import pytest
import torch

from dropsde.engines.batch import Batch
from dropsde.theory.rank import rank
from tests.helpers import OU, assert_close, scenario

X = np.random.default_rng(0).normal(size=(60, 40))
TABLES = {
    "tall": X,
    "wide and centred": X.T - X.T.mean(0),
    "centred in float32": (X.T - X.T.mean(0)).astype(np.float32),
    "repeated and empty columns": np.hstack([X[:, :9], X[:, :3] @ X[:3, :20], 0 * X[:, :2]]),
    "columns of any size": X * np.logspace(0, -10, 40),
    "powers": np.vander(np.linspace(0, 1, 60), 12),
    "bytes": np.eye(5, dtype=np.uint8)[np.arange(20) % 4] * 255,
    "zero": 0 * X,
}


@pytest.mark.parametrize("name", TABLES)
def test_the_rank_is_that_of_the_singular_values(name):
    assert rank(TABLES[name]) == np.linalg.matrix_rank(TABLES[name].astype(float))


@pytest.mark.parametrize("at", ["units", "inputs"])
def test_linear_regression_on_a_large_table_is_measured_as_by_its_formulas(at):
    x = np.random.default_rng(1).normal(size=(2100, 128))
    data = {"kind": "arrays", "x": x, "y": x[:, 0], "test_fraction": 0}
    cells = [
        scenario(model={"kind": "linear"}, data=data, noise=OU | {"at": at, "sigma": sigma})
        for sigma in (0.2, 0.5)
    ]
    batch = Batch(cells, [0, 1])
    state, table = batch.start(), torch.tensor(x)
    eta = batch.noise_at(state)
    for weights in (state.weights, 1 + state.weights * torch.tensor([2, 3])[:, None, None]):
        measured = batch.objective.evaluate(weights, eta)
        for name, slopes in {
            "loss": weights,
            "noisy_loss": weights * (1 + eta[0][:, :, 0]),
        }.items():
            assert_close(measured[name], (slopes @ table.T - table[:, 0]).square().mean(-1))
        assert_close(measured["energies"], weights.square() * table.square().mean(0))
