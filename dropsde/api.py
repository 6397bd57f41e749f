"""The Python interface. The command line calls the same functions."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import xarray as xr

from dropsde.analysis.suite import analyse
from dropsde.engines.batch import Batch
from dropsde.engines.choice import choose
from dropsde.engines.sde import DropoutSDE
from dropsde.errors import InputError, ScenarioError
from dropsde.models.base import build_model
from dropsde.models.network import NetworkModel
from dropsde.report.helper import Helper, helper_for
from dropsde.report.html import write_report
from dropsde.results.cells import CellStore, MemoryStore
from dropsde.results.folder import ResultsFolder
from dropsde.results.tree import scenario_of
from dropsde.runner.collect import collect
from dropsde.runner.execute import Executor, tf32_allowed
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from dropsde.scenario import Scenario, load
from dropsde.terminal.closing import closing_text
from dropsde.terminal.plan_text import aligned, describe_plan, describe_stability
from dropsde.terminal.screen import progress_bar, show

ScenarioLike = Scenario | Mapping[str, Any] | str | os.PathLike[str]


def run(
    scenario: ScenarioLike,
    out: str | os.PathLike[str] | None = None,
    *,
    figures: bool = True,
    overwrite: bool = False,
    allow_code: bool = False,
    workers: int | None = None,
    scheduler: Any = None,
    quiet: bool = False,
) -> xr.DataTree:
    """Simulate a scenario, given as a `Scenario`, a dict or the path of a file.

    The root of the returned tree holds the noisy runs; each baseline is a child. With `out`, the
    results and figures are also saved in that folder, and what is already there is reused.
    `workers` starts a Dask cluster here; `scheduler` is the address of one, or a Dask client.
    Diverged replicas and failed cells are listed in `attrs["problems"]`.
    """
    scenario = _as_scenario(scenario, allow_code)
    with _executor(scenario, workers, scheduler) as executor:
        plan = executor.call(_plan, scenario)
        if out is None:
            results, _ = _compute(plan, MemoryStore(), executor, quiet)
        else:
            folder, keys = ResultsFolder(out), plan.keys
            with folder.claimed(scenario, keys, overwrite):
                results, reused_all = _compute(plan, folder.cells, executor, quiet)
                with helper_for(results, torch.get_num_threads() if figures else 0) as helper:
                    folder.save(results, reused_all)
                    folder.tidy(keys, overwrite)
                    _present(results, folder, figures, helper, quiet)
    if not quiet:
        show(f"\n{closing_text(results)}" + (f"\n\nSaved in {out}" if out else ""))
    return results


def check(scenario: ScenarioLike, *, allow_code: bool = False) -> None:
    """Validate a scenario and print its plan, without running it."""
    plan = _plan(_as_scenario(scenario, allow_code))
    show(describe_plan(plan))
    show(describe_stability(plan))


def sde(scenario: ScenarioLike, *, allow_code: bool = False) -> DropoutSDE:
    """The SDE of a one-cell scenario with OU noise and a flow, for `torchsde.sdeint`."""
    scenario = _as_scenario(scenario, allow_code)
    cell, *others = scenario.cells.values()
    if others:
        remedy = 'Pick one, as in scenario.override({"sweep": {}, "cases": {}}).'
        raise ScenarioError(f"an SDE is one cell, and this has {len(others) + 1}. {remedy}")
    if not cell.is_ou_flow:
        raise ScenarioError("an SDE needs noise.kind: ou and dynamics.kind: flow.")
    device = choose(cell.model_copy(update={"engine": "torch"})).device
    return DropoutSDE.in_continuous_time(Batch([cell], range(scenario.replicas), device))


def trained_module(
    results: xr.DataTree,
    *,
    replica: int = 0,
    baseline: str | None = None,
    allow_code: bool = False,
    **cell: Any,
) -> torch.nn.Module:
    """A network with its final weights, from a run with `record: {weights: true}`.

    Name the cell by its labels, as in `trained_module(results, p=0.5, width=128)`.
    """
    scenario = _as_scenario(scenario_of(results), allow_code)
    at = scenario.index_of(cell)
    model = build_model(scenario.cells[at], [replica])
    runs = (results.children[baseline] if baseline else results).to_dataset()
    if not isinstance(model, NetworkModel) or "parameter" not in model.extents:
        raise InputError("These results hold no network. Run one with record: {weights: true}.")
    labels = {
        axis.name: axis.labels[k]
        for axis, k in zip(scenario.axes, at, strict=True)
        if axis.name in runs.dims
    }
    return model.module(
        model.tensor(
            runs["parameters"].sel(labels | {"replica": replica}).values[: model.size].copy()
        )
    )


def _as_scenario(given: ScenarioLike, allow_code: bool) -> Scenario:
    if isinstance(given, Scenario):
        scenario = given.revalidated()
    else:
        scenario = Scenario(**given) if isinstance(given, Mapping) else load(given)
    with scenario.locating_errors():
        for cell in scenario.cells.values():
            if cell.model.code_file and not allow_code:
                remedy = "If you trust it, add --allow-code (from Python, allow_code=True)."
                raise ScenarioError(
                    f"this runs the code in {cell.model.code_file}. {remedy}", "model"
                )
    return scenario


def _executor(
    scenario: Scenario, workers: int | None, scheduler: Any
) -> AbstractContextManager[Executor]:
    if workers is None and scheduler is None:
        return nullcontext(Executor())
    if workers is not None and (workers < 1 or scheduler is not None):
        raise InputError("Give a number of workers of at least 1, or a scheduler, but not both.")
    from dropsde.runner.cluster import connected  # Dask is an extra.

    return connected(scenario, workers, scheduler)


def _plan(scenario: Scenario) -> Plan:
    with scenario.locating_errors():
        return Plan(scenario)


def _compute(
    plan: Plan, store: CellStore, executor: Executor, quiet: bool
) -> tuple[xr.DataTree, bool]:
    """The results, and whether the store held all of them already."""
    executor.check(plan, store)
    tasks = executor.call(plan.tasks, store)
    if not quiet:
        show(describe_plan(plan))
        paths = len(plan.footprints) * plan.scenario.replicas
        if reused := paths - sum(len(task.jobs) * len(task.replicas) for task in tasks):
            show(aligned({"resuming": f"{reused:,} of {paths:,} paths are already stored"}))
        if any(store.has_checkpoint(task.key) for task in tasks):
            show(aligned({"resuming": "an interrupted batch goes on from its checkpoint"}))
    with progress_bar("Simulating", quiet) as report:
        failures = executor.run(tasks, store, report)
    return executor.call(_analysed, plan, store, failures, quiet), not tasks


def _analysed(plan: Plan, store: CellStore, failures: dict[Job, str], quiet: bool) -> xr.DataTree:
    with tf32_allowed(plan.scenario.tf32), progress_bar("Analysing", quiet) as report:
        results = collect(plan, store, failures)
        analyse(results, plan, report)
    return results


def _present(
    results: xr.DataTree, folder: ResultsFolder, draw: bool, helper: Helper | None, quiet: bool
) -> None:
    if draw:
        from dropsde.report.gallery import publish  # matplotlib is slow to import.

        with progress_bar("Drawing", quiet) as report:
            publish(results, folder, report, helper=helper)
    elif not folder.report.exists():
        write_report(results, folder)
