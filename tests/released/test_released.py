"""What was released keeps its numbers and its folders."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import dropsde
from dropsde.migrate.keys import format_1_keys
from dropsde.runner import execute
from dropsde.runner.plan import Plan
from tests.released import stored
from tests.released.runs import HERE, fingerprint, scenarios, stored_scenario

PINNED = json.loads((HERE / "pinned.json").read_text())


@pytest.mark.parametrize("name", PINNED)
def test_a_short_run_keeps_its_numbers_and_the_migration_finds_its_cells(name, here):
    given, pinned = scenarios(here)[name], PINNED[name]
    found = fingerprint(given)
    if pinned["keys"]:
        old_keys = [format_1_keys(job, [job.placement]) for job in Plan(given).footprints]
        assert " ".join(key for (key,) in old_keys) == pinned["keys"]
    # Another processor may round differently, so the last bits are left open.
    rounding = 1e-9 if given.precision == "float64" else 1e-4
    for variable, expected in pinned["sums"].items():
        if variable.endswith("norm_product"):
            # Released as a lower bound, which for AlexNet's seven layers was 6% short.
            assert expected * (1 - rounding) <= found["sums"][variable] < 1.07 * expected
        else:
            assert found["sums"][variable] == pytest.approx(expected, rel=rounding), variable


def test_the_same_command_runs_into_a_released_folder_and_computes_nothing(tmp_path, monkeypatch):
    folder = shutil.copytree(HERE / "folder", tmp_path / "folder")
    before = dropsde.open_results(folder)
    monkeypatch.setattr(execute, "run_task", lambda *given: pytest.fail("a cell was computed"))
    again = dropsde.run(stored_scenario(), folder, figures=False, quiet=True)
    for node in before.subtree:
        xr.testing.assert_equal(again[node.path].to_dataset(), node.to_dataset())


@pytest.fixture
def released(request, here):
    """A folder of 44a2393 as `out`, and its scenario, whose files lie where they did then."""
    shutil.copytree(HERE / "44a2393" / request.param, "out")
    Path(stored.FOLDER).mkdir(exist_ok=True)
    with contextlib.chdir(stored.FOLDER):
        scenario = dropsde.Scenario(**stored.scenarios()[request.param])
    yield request.param, scenario
    shutil.rmtree(stored.FOLDER)


@pytest.mark.parametrize("released", ["student", "module_file", "module_object"], indirect=True)
def test_a_folder_of_the_second_release_opens_goes_on_and_is_reused(released, monkeypatch):
    (name, scenario), options = released, {"quiet": True, "figures": False, "allow_code": True}
    results = dropsde.open_results("out")
    if name != "student":
        network = dropsde.trained_module(results, allow_code=True)
        errors = network(torch.tensor(stored.ROWS[:, :2]).float()).detach()[:, 0] - torch.tensor(
            stored.ROWS[:, 2]
        )
        expected = (22 * results["loss"][0, -1] + 2 * results["test_loss"][0, -1]) / 24
        assert float(errors.square().mean()) == pytest.approx(float(expected), rel=1e-4)
    continued = dropsde.run(scenario.override({"start": "out"}), **options)
    with np.load(HERE / "44a2393" / "longer.npz") as longer:
        np.testing.assert_allclose(continued["loss"][..., -1], longer[name], rtol=1e-2)
    monkeypatch.setattr(execute, "run_task", lambda *given: pytest.fail("a cell was computed"))
    for _ in range(2):
        xr.testing.assert_equal(dropsde.run(scenario, "out", **options)["loss"], results["loss"])
