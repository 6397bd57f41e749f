"""What one engine or device has stored counts for another, where the scenario says `auto`."""

import shutil

import numpy as np
import pytest

import dropsde
from dropsde.engines.choice import Placement
from dropsde.registry import MODELS
from dropsde.results.cells import FolderStore
from dropsde.runner import execute
from dropsde.runner.plan import Plan
from tests.engines.pretend import pretend_gpu
from tests.helpers import DESCENT, assert_close, run, scenario
from tests.released import table
from tests.released.runs import HERE, stored_scenario

FUSED, TORCH, GPU = Placement("fused", "cpu"), Placement("torch", "cpu"), Placement("torch", "cuda")
SWEEP = {"sweep": {"noise.gamma": [1, 2]}, "device": "auto"}


@pytest.fixture
def batches(monkeypatch):
    """The engine, the shape and the share of the first report of every batch that is simulated."""
    seen, simulate = [], execute.simulate

    def watched(engine, *given):
        shares = []
        arrays = simulate(engine, *given[:-1], lambda x: given[-1](x) or shares.append(x))
        seen.append((engine.batch.cell.engine, engine.batch.shape, shares[0]))
        return arrays

    monkeypatch.setattr(execute, "simulate", watched)
    return seen


def without_kernels(patch):
    for model in MODELS.values():
        patch.delitem(model.kernels, "cpu", raising=False)


def on_a_gpu(patch):
    without_kernels(patch)
    pretend_gpu(patch)


def computed_by(folder, given):
    plan = Plan(given)
    return plan.computed_by(FolderStore(folder / "cells"), plan.footprints)


def interrupt(patch, after=0.5):
    def report(share):
        if share >= after:
            raise KeyboardInterrupt

    patch.setattr("dropsde.runner.checkpoint.INTERVAL_SECONDS", 0)
    patch.setattr("dropsde.runner.checkpoint.MAX_SHARE_OF_TIME", np.inf)
    patch.setattr(execute, "_part_of", lambda *given: report)


@pytest.mark.parametrize(("elsewhere", "first"), [(without_kernels, TORCH), (on_a_gpu, GPU)])
def test_stored_cells_count_and_keep_their_engine_and_device(elsewhere, first, batches, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        elsewhere(patch)
        before = run(tmp_path, **SWEEP)
    batches.clear()
    again = dropsde.run(scenario(**SWEEP), tmp_path, overwrite=True, quiet=True, figures=False)
    assert again["weights"].equals(before["weights"])
    assert (batches, computed_by(tmp_path, scenario(**SWEEP))) == ([], [first])

    grown = run(tmp_path, **SWEEP, replicas=3)
    assert [each[:2] for each in batches] == [("fused", (2, 1))]
    assert grown["weights"][:, :2].equals(before["weights"])
    assert_close(grown["weights"], run(**SWEEP, replicas=3)["weights"])
    assert computed_by(tmp_path, scenario(**SWEEP, replicas=3)) == [first, FUSED]


def test_a_gpus_checkpoint_goes_on_in_batches_that_suit_the_cpu(batches, tmp_path, monkeypatch):
    settings = SWEEP | {"replicas": 3, "record": {"points": 5, "spacing": "linear"}}
    with pytest.MonkeyPatch.context() as patch:
        on_a_gpu(patch)
        interrupt(patch)
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, **settings)
    monkeypatch.setattr(Plan, "_split", in_single_replicas(Plan._split))
    resumed = run(tmp_path, **settings)
    assert [(*each[:2], each[2] > 0.5) for each in batches] == [("fused", (2, 1), True)] * 3
    whole = run(**settings)
    for name in ("weights", "eta", "loss"):
        assert_close(resumed[name], whole[name])
    assert computed_by(tmp_path, scenario(**settings)) == [GPU, FUSED]


def in_single_replicas(split):
    return lambda plan, jobs, some: [task for k in some for task in split(plan, jobs, (k,))]


def test_a_released_folder_is_reused_when_auto_picks_otherwise(batches, tmp_path, monkeypatch):
    folder = shutil.copytree(HERE / "folder", tmp_path / "folder")
    stored = dropsde.open_results(folder)
    without_kernels(monkeypatch)
    again = dropsde.run(stored_scenario(), folder, figures=False)
    assert not batches
    assert again["loss"].equals(stored["loss"])
    assert again["averaged/loss"].equals(stored["averaged/loss"])
    assert computed_by(folder, stored_scenario()) == [FUSED, TORCH]


def test_a_named_engine_or_device_takes_no_others_cells(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        on_a_gpu(patch)
        run(tmp_path, **SWEEP)
    for named in ({"engine": "fused"}, {"device": "cpu"}):
        with pytest.raises(dropsde.InputError, match="other settings"):
            run(tmp_path, **SWEEP | named)
    run(tmp_path, **SWEEP)
    named = SWEEP | {"engine": "fused"}
    with pytest.raises(dropsde.InputError, match="computed by torch on cuda"):
        run(tmp_path, **named)
    dropsde.run(scenario(**named), tmp_path, overwrite=True, quiet=True, figures=False)
    assert computed_by(tmp_path, scenario(**named)) == [FUSED]


def test_a_comparison_of_engines_runs_each(batches, tmp_path):
    run(tmp_path, engine="torch")
    run(tmp_path, cases={"general": {"engine": "torch"}, "fastest": {}})
    assert [each[0] for each in batches] == ["torch", "fused"]


def test_a_continuation_outlives_a_change_of_its_origins_engine(batches, tmp_path):
    going_on = {"start": tmp_path / "a", "dynamics": DESCENT}
    with pytest.MonkeyPatch.context() as patch:
        without_kernels(patch)
        run(tmp_path / "a")
        before = run(tmp_path / "b", **going_on)
    batches.clear()
    run(tmp_path / "a")
    assert run(tmp_path / "b", **going_on)["weights"].equals(before["weights"])
    assert not batches
    assert_close(run(**going_on)["weights"], before["weights"])


def test_a_batch_that_runs_out_of_memory_late_keeps_its_progress(batches, tmp_path, monkeypatch):
    def report(share):
        if share >= 0.5 and not failed:
            failed.append(share)
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    failed, settings = [], {"record": {"points": 5, "spacing": "linear"}}
    interrupt(monkeypatch)
    monkeypatch.setattr(execute, "_part_of", lambda *given: report)
    halved = run(tmp_path, **settings)
    assert [(each[1], each[2] > 0.5) for each in batches] == [((1, 1), True)] * 2
    assert halved["weights"].equals(run(**settings)["weights"])


def test_a_released_folder_of_a_table_is_not_replaced_by_other_numbers(here):
    """Its targets were not centred, so its cells are replaced and not reused."""
    table.write_table()
    folder = shutil.copytree(table.HERE / "table_21506df", here / "out")
    with pytest.raises(dropsde.InputError, match=r"other settings \(.*data\.center"):
        dropsde.run(table.SETTINGS, folder, figures=False, quiet=True)
    results = dropsde.run(table.SETTINGS, folder, figures=False, quiet=True, overwrite=True)
    assert "target_mean" in results
