"""`dropsde.measure`: measuring afterwards gives what measuring during the run gives."""

import gc

import numpy as np
import pytest
import torch

import dropsde
from tests.helpers import DESCENT, OU, assert_close, last, run, scenario
from tests.objectives.test_requests import gradient_norm, problem


def situation(weights, path):
    """Numbers that depend on the time, the noise and the buffers."""
    parts = [
        sum(value.double().square().sum() for value in tensors.values())
        for tensors in (path.eta, path.buffers)
    ]
    return torch.tensor([path.time, *parts])


def size(weights):
    return sum(tensor.square().sum() for tensor in weights.values())


FUNCTIONS = {"situation": situation, "slope": gradient_norm}


def test_final_weights_give_the_last_snapshot_and_a_selection_its_own_part():
    settings = problem() | {"sweep": {"dynamics.steps": [2, 5]}, "replicas": 3}
    during = run(**settings, record={"points": 4, "weights": True, "also": "masked"})
    later = dropsde.measure(during, "masked", size=size)
    measured, expected = later["masked_test_loss"], during["masked_test_loss"]
    assert (measured.count("snapshot") == 1).all()
    assert_close(measured.max("snapshot"), expected.where(measured.notnull()).max("snapshot"))
    table = dropsde.summary(later)
    assert_close(table["tail_size_mean"], table["size_mean"])
    assert_close(later["size"].max("snapshot"), np.square(during["parameters"]).sum("parameter"))
    part = dropsde.measure(later.sel(steps=5, replica=[2]).isel(snapshot=[-1]), "masked")
    assert_close(part["masked_test_loss"].item(), last(expected.sel(steps=5, replica=2)))
    assert '"size"' in dropsde.measure(later, "sampled").attrs["effects"]


def test_a_run_that_went_on_from_another_has_its_noise_and_its_clock(tmp_path):
    settings = problem() | {"record": {"points": 2, "weights": True}}
    run(tmp_path, **settings)
    during = run(
        **settings | {"record": settings["record"] | {"measure": FUNCTIONS}}, start=tmp_path
    )
    assert_close(last(dropsde.measure(during, again=situation)["again"]), last(during["situation"]))


def test_a_path_is_measured_until_it_diverges():
    settings = problem() | {"sweep": {"dynamics.lr": [0.05, 1e3]}}
    results = run(**settings, record={"points": 4, "weights": "every"})
    later = dropsde.measure(results, "curvature", size=size)
    assert results["diverged"].sel(lr=1e3).all()
    for name in ("size", "sharpness"):
        assert later[name].notnull().equals(results["loss"].notnull())


def test_what_is_missing_or_has_changed_is_refused_with_the_remedy(tmp_path):
    def refused(cause, results, *words, **functions):
        with pytest.raises(dropsde.InputError, match=cause):
            dropsde.measure(results, *words, **functions)

    refused("record: {weights: true}", run(**problem()), "curvature")
    rows, table, code = (
        np.random.default_rng(0).normal(size=(20, 3)),
        tmp_path / "t.csv",
        tmp_path / "net.py",
    )
    np.savetxt(table, rows, delimiter=",")
    code.write_text("from torch import nn\nnet = lambda: nn.Sequential(nn.Linear(2, 1), nn.Tanh())")
    settings = {"model": {"kind": "module", "module": f"{code}:net"}, "dynamics": DESCENT}
    settings |= {"data": {"kind": "table", "path": table}, "noise": OU | {"at": "inputs"}}
    given = scenario(**settings, record={"points": 2, "weights": True})
    results = dropsde.run(given, allow_code=True, quiet=True)
    refused("Nothing is asked for", results)
    refused("needs a function", results, size=3)
    refused("allow_code", results, "curvature")
    refused("already use this name", results, allow_code=True, loss=size)
    refused("Select with lists", results.isel(snapshot=-1), "curvature")
    code.write_text(code.read_text().replace("Tanh", "Sigmoid"))
    refused("code has changed since this run. Restore it", results, "masked", allow_code=True)
    rows[0, 0] += 1e-6
    np.savetxt(table, rows, delimiter=",", fmt="%.12f")
    refused("The data has changed since this run. Restore it", results, "masked", allow_code=True)


def test_the_name_of_a_key_that_moves_with_another_is_taken():
    sweep = {
        "dynamics.steps": [2, 3],
        "dynamics.lr": {"with": "dynamics.steps", "values": [0.01, 0.02]},
    }
    results = run(**problem() | {"sweep": sweep}, record={"points": 2, "weights": True})
    with pytest.raises(dropsde.InputError, match="already use this name"):
        dropsde.measure(results, lr=size)


def test_arrays_from_python_must_be_given_again(tmp_path):
    x = np.random.default_rng(5).normal(size=(12, 2))
    settings = {"model": {"kind": "linear"}, "data": {"kind": "arrays", "x": x, "y": x[:, 0] ** 2}}
    run(tmp_path, **settings, record={"points": 2, "weights": True}, engine="torch")
    gc.collect()
    with pytest.raises(dropsde.InputError, match=r"data.x.*Make a dropsde.Scenario with it"):
        dropsde.measure(dropsde.open_results(tmp_path), "curvature")
    _kept = scenario(**settings)
    assert last(dropsde.measure(dropsde.open_results(tmp_path), "curvature")["sharpness"]).min() > 0


def test_a_folder_with_measurements_of_the_noise_and_the_time_is_reused(tmp_path):
    settings = problem() | {
        "noise": OU | {"from": 2},
        "record": {"points": 2, "measure": FUNCTIONS},
    }
    first = run(tmp_path, **settings)
    assert run(tmp_path, **settings)["situation"].equals(first["situation"])
