import pytest
import xarray as xr

import dropsde
from dropsde.results.folder import ResultsFolder
from dropsde.runner import execute
from dropsde.runner.plan import Plan
from tests.helpers import run, scenario


def test_more_sweep_values_and_replicas_compute_only_what_is_new(tmp_path, monkeypatch):
    run(tmp_path, sweep={"noise.gamma": [1, 2]}, baselines=["averaged"])
    expected = run(sweep={"noise.gamma": [1, 3, 2]}, baselines=["averaged"], replicas=3)
    shapes, simulate = [], execute.simulate
    monkeypatch.setattr(
        execute,
        "simulate",
        lambda engine, *rest: shapes.append(engine.batch.shape) or simulate(engine, *rest),
    )
    grown = run(tmp_path, sweep={"noise.gamma": [1, 3, 2]}, baselines=["averaged"], replicas=3)
    assert sorted(shapes) == [(1, 1), (1, 3), (2, 1)]
    xr.testing.assert_allclose(grown, expected, rtol=1e-12)
    assert grown["weights"].equals(expected["weights"])


def test_a_damaged_cell_file_is_computed_again(tmp_path):
    first = run(tmp_path)
    (piece,) = tmp_path.glob("cells/*/*.npz")
    piece.write_bytes(piece.read_bytes()[:500])
    xr.testing.assert_identical(run(tmp_path), first)


def test_a_second_run_on_a_busy_folder_is_refused(tmp_path):
    busy = ResultsFolder(tmp_path).locked_for(scenario(), overwrite=False)
    with busy, pytest.raises(dropsde.InputError, match="another run is writing"):
        run(tmp_path)


def test_batches_that_workers_had_split_are_formed_again_from_their_checkpoints(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("dropsde.runner.checkpoint.INTERVAL_SECONDS", 0)
    plan, store = Plan(scenario(replicas=8)), ResultsFolder(tmp_path).cells
    quarters = [quarter for half in plan.tasks(store)[0].halves() for quarter in half.halves()]
    execute.run_task(quarters[0], store)
    for quarter in quarters[1:3]:
        with pytest.raises(ZeroDivisionError):
            execute.run_task(quarter, store, lambda share: 1 / 0)
    assert sorted(task.replicas for task in plan.tasks(store)) == [(2, 3), (4, 5), (6, 7)]
