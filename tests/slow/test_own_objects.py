"""A user's measurements, modules and arrays, and what the runner does with them."""

import gc
import shutil
import types

import numpy as np
import pytest
import torch
from torch import nn

import dropsde
from dropsde.analysis import step_check
from dropsde.runner import execute
from dropsde.scenario import objects
from dropsde.scenario.contents import digest_of
from tests.helpers import DESCENT, OU, assert_close, command, last, run, scenario, student
from tests.models.test_custom import DATA, X, custom, features
from tests.models.test_factorization import SENSING


def measuring(points=5, **functions):
    return {"record": {"points": points, "measure": functions}}


def test_a_measurement_is_a_variable_like_any_other(tmp_path):
    own = measuring(
        Size=lambda w: w["u"].norm().item(), product=lambda w: w["u"].mul_(2) @ w["v"].T / 2
    )
    own["record"]["measure"]["twice"] = lambda w: 2 * np.linalg.norm(w["u"].numpy())
    settings = {"model": SENSING, "baselines": ["averaged"], "sweep": {"model.width": [2, 3]}}
    run(tmp_path, **settings, **own)
    results = dropsde.open_results(tmp_path)
    for group in (results, results["averaged"]):
        u, v = (group[name].fillna(0).values for name in "uv")
        assert_close(group["Size"], np.linalg.norm(u, axis=(-2, -1)))
        assert_close(group["product"], u @ v.swapaxes(-2, -1))
    assert results["loss"].equals(run(**settings)["loss"])
    assert {"Size_mean", "averaged_twice_low"} <= set(dropsde.summary(results))
    figures = dropsde.plot(results)
    assert figures["final_values"].axes[0].get_ylabel() == "Size"
    assert figures["own_measurements"].axes[0].get_ylabel() == "twice"


def test_what_is_measured_is_part_of_the_key(here):
    (here / "mine.py").write_text("def size(w): return w['w'].norm()")
    arguments = "run", "small.yaml", "--no-figures", "--set", "record.measure.size=mine.py:size"
    assert "--allow-code" in command(*arguments).stderr
    assert command(*arguments, "--allow-code").exit_code == 0
    (here / "mine.py").write_text("def size(w): return 0 * w['w'].norm() + 7")
    assert "other settings" in command(*arguments, "--allow-code").stderr
    command(*arguments, "--allow-code", "--overwrite")
    assert (dropsde.open_results("runs/small")["size"] == 7).all()


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"size": lambda w: w["u"]}, r"record\.measure\.size: your code raised KeyError: 'u'"),
        ({"size": lambda w: None}, "must return a real number or a tensor, not this NoneType"),
        ({"size": lambda w: w["w"] * 1j}, "must return a real number"),
        ({"loss": len}, "the results already use this name"),
        ({"a/b": len}, "Rename it"),
    ],
)
def test_a_faulty_measurement_is_refused_before_the_simulation(functions, message, monkeypatch):
    monkeypatch.setattr(execute, "run_task", lambda *_: pytest.fail("it has begun"))
    with pytest.raises(dropsde.InputError, match=message):
        run(**measuring(**functions))


def test_a_measurement_that_fails_later_costs_only_its_own_values():
    def picky(w):
        assert w["w"].min() < 0, "all positive"
        return 1

    model = student(width=1, teacher={"angles": [45]}, init={"weights": [[1, -0.1]]})
    results = run(**measuring(picky=picky), model=model)
    assert "record.measure.picky: your code raised AssertionError" in results.attrs["problems"]
    assert results["picky"].notnull().all("replica").values[[0, -1]].tolist() == [True, False]
    assert results["loss"].notnull().all()


def test_every_snapshot_can_keep_the_weights():
    results = run(record={"points": 4, "weights": "every"})
    assert_close(results["parameters"], results["weights"].values.reshape(2, 4, -1), 0)
    with pytest.raises(dropsde.InputError, match="different dimensions in different cells"):
        run(model=SENSING, sweep={"record.weights": [True, "every"]})


def test_a_scenario_owns_copies_and_lets_go_of_them():
    gc.collect()
    before, module, x = len(objects._alive), features(4), X.copy()
    given = scenario(**custom(module, data=DATA | {"x": x}))
    expected = dropsde.run(given, quiet=True)["loss"]
    nn.init.zeros_(module[0].weight)
    x[:] = 0
    assert dropsde.run(given, quiet=True)["loss"].equals(expected)
    assert scenario(**custom(module)).model.features != given.model.features
    del given
    gc.collect()
    assert len(objects._alive) == before


def test_code_whose_surroundings_have_changed_never_gets_stale_cells(tmp_path):
    target = [1.0]
    model = {"kind": "custom", "width": 1, "init": [0]}
    given = scenario(model=model | {"loss": lambda w, eta: (w - target[0]).square().sum()})
    dropsde.run(given, tmp_path, quiet=True, figures=False)
    target[0] = 3.0
    results = dropsde.run(given, tmp_path, quiet=True, figures=False, overwrite=True)
    assert_close(results["loss"][:, 0], 9)


def test_a_decorator_does_not_hide_a_change():
    first, second = (torch.no_grad()(each) for each in (lambda w: 1, lambda w: 2))
    assert digest_of(first) != digest_of(second)


def test_a_network_can_be_rebuilt_after_its_scenario_is_gone(tmp_path):
    run(tmp_path, **custom(lambda width: features(width + 0), record={"weights": True}))
    gc.collect()
    assert dropsde.trained_module(dropsde.open_results(tmp_path))(torch.tensor(X)).shape == (30, 1)


def test_a_stored_network_does_not_change_with_its_data_file(here):
    np.savetxt("t.csv", X, delimiter=",")
    data, x = {"kind": "table", "path": "t.csv", "center": False}, torch.tensor(X[:, :2])
    run("out", model={"kind": "mlp", "width": 4}, data=data, record={"weights": True})
    results = dropsde.open_results("out")
    expected = dropsde.trained_module(results)(x)
    # As a release without these two stored it.
    older = results.copy()
    del older["input_scaling"]
    older.attrs["shapes"] = "[]"
    assert torch.equal(dropsde.trained_module(older)(x), expected)
    np.savetxt("t.csv", 5 * X, delimiter=",")
    with pytest.raises(dropsde.InputError, match="has changed since this run"):
        dropsde.trained_module(older)
    (here / "t.csv").unlink()
    assert torch.equal(dropsde.trained_module(results)(x), expected)


def by_index(w, eta):
    target = torch.zeros(2)
    target[0] = 3.0
    return ((1 + eta) * w - target).square().sum()


def through_a_view(w, eta):
    target = torch.zeros(1, 2)
    target.view(-1)[:1].add_(3)
    return ((1 + eta) * w - target).square().sum()


def into_a_closure(w, eta, scratch=torch.zeros(2)):  # noqa: B008
    torch.mul(torch.tensor([1.0, 0]), 3, out=scratch)
    return ((1 + eta) * w - scratch).square().sum()


def into_its_argument(w, eta):
    w[0] -= 3
    return ((1 + eta) * w).square().sum()


@pytest.mark.parametrize("loss", [by_index, through_a_view, into_a_closure, into_its_argument])
def test_a_plain_loss_keeps_its_writes_in_place(loss):
    model = {"kind": "custom", "width": 2, "loss": loss, "init": [1, 1]}
    results = run(model=model, noise="none", dynamics=DESCENT | {"lr": 0.5, "steps": 1})
    assert_close(results["loss"], [[5, 0]] * 2)
    assert_close(last(results["position"]), [[3, 0]] * 2)


@pytest.mark.parametrize(
    "layers",
    [
        lambda width: [nn.Embedding(9, 2), nn.Flatten(), nn.Linear(6, width)],
        lambda width: [nn.Linear(3, width)],
        lambda width: [nn.LazyBatchNorm1d().eval(), nn.LazyLinear(width)],
    ],
    ids=["indices", "counts", "lazy"],
)
@pytest.mark.parametrize("as_function", [True, False])
def test_a_feature_map_takes_whole_numbers_as_it_needs_them(layers, as_function):
    def make(width):
        return nn.Sequential(*layers(width))

    data = DATA | {"x": np.arange(90).reshape(30, 3) % 9}
    dynamics = DESCENT | {"lr": 0.002}
    given = custom(make if as_function else make(4), data=data, noise="none", dynamics=dynamics)
    loss = run(**given)["loss"]
    assert (last(loss) < loss.isel(snapshot=0)).all()


def test_experiments_are_stored_like_runs(tmp_path, monkeypatch):
    analyses = list(dropsde.Scenario.model_fields["analyses"].default)
    first = run(tmp_path, analyses=analyses)
    monkeypatch.setattr(execute, "run_task", lambda *_: pytest.fail("it was computed again"))
    assert run(tmp_path, analyses=analyses).identical(first)
    assert "analysis" not in run(tmp_path).children


def test_a_crash_is_no_verdict_and_leaves_its_traceback(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(step_check.CutSteps, "run", lambda *given: 1 / 0)
        results = run(tmp_path, analyses=["step", "noise"])
    assert [each.attrs["status"] for each in results["analysis"].values()] == ["error", "pass"]
    assert "Traceback" in (tmp_path / "dropsde-errors.log").read_text()
    shutil.rmtree(tmp_path / "cells")
    run(tmp_path, analyses=["step"])
    assert not (tmp_path / "dropsde-errors.log").exists()


class Net(nn.Sequential):
    def __init__(self, width=1):
        super().__init__(nn.Linear(3, width))


def test_a_class_builds_a_module_as_a_function_does():
    assert run(**custom(Net))["loss"].equals(run(**custom(lambda width: Net(width)))["loss"])
    assert not run(model={"kind": "module", "module": Net}, data=DATA, noise="none").attrs[
        "problems"
    ]


def test_a_change_in_a_users_python_module_is_seen(tmp_path):
    settings = types.ModuleType("settings")
    settings.__file__, settings.target = str(tmp_path / "settings.py"), 1.0
    model = {"kind": "custom", "width": 1, "init": [0]}
    model["loss"] = lambda w, eta: (w - settings.target).square().sum()
    run(tmp_path, model=model)
    settings.target = 3.0
    with pytest.raises(dropsde.InputError, match="--overwrite"):
        run(tmp_path, model=model)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_modules_with_unusual_parts_train():
    layers = (
        nn.Embedding(9, 2, sparse=True),
        nn.Flatten(),
        dropsde.NoiseLayer("ou", gamma=1, sigma=1),
    )
    module = nn.Sequential(*layers, nn.utils.weight_norm(nn.Linear(6, 1)))
    data, noise = DATA | {"x": np.arange(90).reshape(30, 3) % 9}, OU | {"at": "weights:3.weight_v"}
    results = run(
        model={"kind": "module", "module": module},
        data=data,
        noise=noise | {"sigma": 0.01},
        record={"weights": True, "points": 2},
    )
    assert (last(results["loss"]) < results["loss"].isel(snapshot=0)).all()
    assert dropsde.trained_module(results)(torch.tensor(data["x"])).shape == (30, 1)


def test_a_module_that_always_mixes_examples_is_measured_on_all_at_once():
    x = np.sort(np.random.default_rng(0).normal(size=(600, 1)), axis=0)
    results = run(
        model={"kind": "module", "module": nn.BatchNorm1d(1, track_running_stats=False)},
        data={"kind": "arrays", "x": x, "y": x, "test_fraction": 0},
        noise="none",
        record={"weights": True, "points": 2},
    )
    outputs = dropsde.trained_module(results)(torch.tensor(x)).detach().numpy()
    assert_close(last(results["loss"])[0], np.square(outputs - x).mean())
