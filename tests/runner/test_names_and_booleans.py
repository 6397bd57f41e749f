"""Swept booleans, names that could collide, and keys that would do nothing."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from torch import nn

import dropsde
from dropsde.registry import ANALYSES
from dropsde.results.tree import scenario_of
from dropsde.scenario.loading import parse
from dropsde.scenario.names import dimension_names
from dropsde.scenario.schema import all_settings
from tests.helpers import BERNOULLI, DESCENT, OU, assert_close, last, run, scenario, student
from tests.released.runs import HERE

X = np.random.default_rng(0).normal(size=(12, 3))
ARRAYS = {"kind": "arrays", "x": X, "y": X[:, :1]}
MLP = {"kind": "mlp", "width": 3, "samples": 8, "test_samples": 8}
QUICK = {"dynamics": DESCENT | {"steps": 3}, "engine": "torch"}
BIASES = QUICK | {"model": MLP, "record": {"points": 2, "weights": True}}


def linear(bias=True, **others):
    return nn.Linear(3, 1, bias)


MODULE = QUICK | {"model": {"kind": "module", "module": linear}, "data": ARRAYS, "noise": "none"}


def size(weights):
    return weights["w"].norm()


def test_a_swept_boolean_is_a_boolean_in_all_that_is_stored(tmp_path):
    run(tmp_path, **BIASES, sweep={"model.bias": ["yes", 0]})
    results = dropsde.open_results(tmp_path)
    assert results["bias"].dtype == bool
    assert pd.read_csv(tmp_path / "summary.csv")["bias"].tolist() == [True, False]
    for bias in (True, False):
        alone = run(**BIASES | {"model": MLP | {"bias": bias}})
        assert_close(results["loss"].sel(bias=bias), alone["loss"])
        assert (dropsde.trained_module(results, bias=bias).readout.bias is not None) == bias
        further = run(**BIASES | {"model": MLP | {"bias": bias}}, start=tmp_path)
        assert_close(further["loss"][:, 0], last(alone["loss"]))


def test_figures_and_comparisons_take_no_list_of_booleans_for_a_mask():
    first = run(**BIASES, sweep={"model.bias": [True, False]})
    second = run(**BIASES, sweep={"model.bias": [False, True]})
    comparison = dropsde.compare(first, second)
    assert set(comparison.differences["bias"]) == {False, True}
    assert (comparison.differences["difference"] == 0).all()
    assert len(comparison.plot()) == 2
    axes = dropsde.plot_variable(first, "loss", against="bias")
    assert [label.get_text() for label in axes.get_xticklabels()] == ["false", "true"]


def test_an_anchored_true_stays_true_and_is_no_number():
    text = "model: {kind: module, module: m.py:f, arguments: {a: &on true, b: *on, c: 1}}\n"
    text += "data: {kind: table, path: t.csv}\ndynamics: {kind: descent, lr: 1, steps: 1}\n"
    read = parse(text + "sweep: {model.arguments.d: [*on, false]}", "", {})
    assert [type(value) for _, value in read.model.arguments] == [bool, bool, int, bool]
    assert [type(label) for label in read.axes[0].labels] == [bool, bool]
    for line in ("seed: *on", "sweep: {dynamics.lr: [*on, 2]}", "replicas: *on"):
        with pytest.raises(dropsde.InputError, match="needs a number, not true"):
            parse(text + line, "", {})


def test_a_word_for_false_does_not_reach_a_builder_as_true():
    with pytest.raises(dropsde.InputError, match=r"arguments\.bias: the text 'no' would count"):
        run(**MODULE | {"model": MODULE["model"] | {"arguments": {"bias": "no"}}})


def test_labels_of_mixed_types_are_text_and_are_found_by_their_values():
    mixed = scenario(**MODULE, sweep={"model.arguments.fast": [1, True, None, 2**70]})
    assert mixed.axes[0].labels == ("1", "true", "null", str(2**70))
    assert [mixed.index_of({"fast": value}) for value in (1, True, None)] == [(0,), (1,), (2,)]
    with pytest.raises(dropsde.InputError, match="needs one of"):
        scenario(sweep={"seed": [0, 1]}).index_of({"seed": True})


@pytest.mark.parametrize(
    "name",
    ["replicas", "first", "loss_mean", "noiseless", "quantity", "mean", "baseline", "felt", "run"],
)
def test_an_axis_whose_name_is_taken_has_its_full_key(name):
    swept = scenario(**MODULE, sweep={f"model.arguments.{name}": [1, 2]})
    assert swept.axes[0].name == f"model_arguments_{name}"


def test_no_axis_can_get_a_name_that_an_analysis_stores():
    sweep = {"noise.gamma": [0.1, 10], "noise.sigma": [0.1, 0.2]}
    everything = {"baselines": ["noiseless", "averaged"], "analyses": list(ANALYSES)}
    results = run(model=student(width=4), sweep=sweep, engine="torch", **everything)
    groups = results["analysis"].children.values()
    names = {name for group in groups for name in (*group.variables, *group.dims)}
    assert len(names) > 40
    for name in names - {"gamma", "sigma", *scenario().model.result_names}:
        swept = scenario(**MODULE, sweep={f"model.arguments.{name}": [1]})
        assert swept.axes[0].name != name


def test_a_key_of_the_schema_keeps_its_short_name_unless_the_model_stores_that():
    (cell,) = scenario().cells.values()
    names = {name for settings in all_settings() for name in settings.model_fields}
    renamed = {
        name for name in names if name not in dimension_names([f"a.{name}"], [cell]).values()
    }
    assert renamed - cell.model.result_names == {"replicas"}


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (["tail_loss"], {}),
        (["noiseless_loss"], {}),
        (["size", "tail_size_minus_averaged"], {}),
        (["size", "size_axis0"], {}),
        (["file"], {}),
        (["page_row"], {}),
        (["seed"], {"sweep": {"seed": [0, 1]}}),
        (["gamma", "noise_gamma"], {"sweep": {"noise.gamma": [1, 2]}}),
    ],
)
def test_a_measurement_whose_name_is_taken_is_refused(names, settings):
    with pytest.raises(dropsde.InputError, match=rf"record\.measure\.{names[-1]}: the results"):
        run(record={"measure": dict.fromkeys(names, size)}, **settings)


def test_a_measurement_may_not_have_the_name_of_another_case_s_variable():
    cases = {"a": {"record.measure.path_norm": size}, "b": {"model": MLP}}
    with pytest.raises(dropsde.InputError, match="path_norm: the results already use"):
        run(cases=cases)


@pytest.mark.parametrize("name", ["a\0b", "a\udc80"])
def test_a_label_that_cannot_be_stored_is_refused(name):
    with pytest.raises(dropsde.InputError, match=r"cases: .* cannot be stored"):
        run(cases={name: {}, "b": {}})
    with pytest.raises(dropsde.InputError, match=r"sweep\.model\.arguments\.a: .* be stored"):
        run(**MODULE, sweep={"model.arguments.a": [name, "b"]})


def test_a_key_that_acts_in_one_cell_may_reach_others():
    timed = scenario(noise=BERNOULLI | {"until": 1}, **QUICK)
    for changes in ({"sweep.noise.kind": ["none", "bernoulli"]}, {"noise.kind": "none"}):
        assert not dropsde.run(timed.override(changes), quiet=True).attrs["problems"]
    cases = {"teacher": {}, "data": {"data": ARRAYS, "model.samples": None}}
    run(model=MLP, cases=cases, **QUICK)
    with pytest.raises(dropsde.InputError, match="test_samples: does nothing, because the test"):
        run(model=MLP, cases={"data": cases["data"]}, **QUICK)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"kind": "linear", "test_samples": 9}, "data": ARRAYS},
        {"model": MLP | {"hidden": [1] * 1000}},
        {"extra_noise": {f"n{k}": OU for k in range(33)}},
        {"noise": {"kind": "none", "until": 1}},
        {"record": {"measure": {"tail_loss": size}}},
        MODULE | {"noise": "bernoulli", "dynamics": {"kind": "flow", "dt": 1, "slow_duration": 1}},
    ],
)
def test_a_stored_scenario_that_can_no_longer_be_run_is_still_read(settings):
    written = scenario(**settings)
    stored = xr.DataTree(xr.Dataset(attrs={"scenario": written.to_yaml()}))
    assert scenario_of(stored).cells == written.cells
    with pytest.raises(dropsde.InputError):
        dropsde.run(written)


def test_a_released_folder_with_text_for_booleans_and_an_idle_key_serves_in_full(tmp_path):
    """Release 44a2393 wrote it, from the scenario that it holds."""
    folder = shutil.copytree(HERE / "44a2393" / "booleans", tmp_path / "old")
    results = dropsde.open_results(folder)
    as_stored = xr.load_dataset(folder / "results.nc", engine="h5netcdf")
    assert_close(results["loss"].sel(bias=False), as_stored["loss"].sel(bias="false"), 0)
    assert results["analysis/noise/process_path"].notnull().all()
    assert "bias" in repr(results)
    assert dropsde.plot_variable(results, "loss", against="bias").get_xlabel() == "bias"
    assert dropsde.trained_module(results, bias=False).readout.bias is None

    stored = scenario_of(results)
    with pytest.raises(dropsde.InputError, match=r"extra_noise\.off\.until: does nothing"):
        dropsde.run(stored)
    changes = {"extra_noise.off": None, "start": folder, "analyses": []}
    further = dropsde.run(stored.override(changes), quiet=True)
    assert_close(further["loss"].isel(snapshot=0), last(results["loss"]))
