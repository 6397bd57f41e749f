"""What was released keeps its numbers, its job keys and its folders."""

import json
import shutil

import pytest
import xarray as xr

import dropsde
from dropsde.runner import execute
from tests.released.runs import HERE, fingerprint, scenarios, stored_scenario

PINNED = json.loads((HERE / "pinned.json").read_text())


@pytest.mark.parametrize("name", PINNED)
def test_a_short_run_keeps_its_numbers_and_its_job_keys(name, here):
    given, pinned = scenarios(here)[name], PINNED[name]
    found = fingerprint(given)
    assert found["keys"] == pinned["keys"]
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
    stored = dropsde.open_results(folder)
    monkeypatch.setattr(execute, "run_task", lambda *given: pytest.fail("a cell was computed"))
    again = dropsde.run(stored_scenario(), folder, figures=False, quiet=True)
    for node in stored.subtree:
        xr.testing.assert_equal(again[node.path].to_dataset(), node.to_dataset())
