"""The Python interface. The command line calls the same functions."""

import os
from collections.abc import Mapping
from typing import Any

import xarray as xr

from dropsde.analysis.suite import analyse
from dropsde.engines.batch import Batch
from dropsde.engines.choice import choose
from dropsde.engines.sde import DropoutSDE
from dropsde.errors import ScenarioError
from dropsde.report.html import write_report
from dropsde.results.cells import CellStore, MemoryStore
from dropsde.results.folder import ResultsFolder
from dropsde.runner.collect import collect
from dropsde.runner.execute import run_here
from dropsde.runner.plan import Plan, Task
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
    quiet: bool = False,
) -> xr.DataTree:
    """Simulate a scenario, given as a `Scenario`, a dict or the path of a file.

    The root of the returned tree holds the noisy runs; each baseline is a child. With `out`, the
    results and figures are also saved in that folder, and what is already there is reused.
    Diverged replicas and failed cells are listed in `attrs["problems"]`.
    """
    plan = _plan(scenario)
    if out is None:
        store = MemoryStore()
        results = _compute(plan, plan.tasks(store), store, quiet)
    else:
        folder, keys = ResultsFolder(out), [job.key for job in plan.footprints]
        with folder.claimed(plan.scenario, keys, overwrite):
            tasks = plan.tasks(folder.cells)
            results = _compute(plan, tasks, folder.cells, quiet)
            folder.save(results, reused_all=not tasks)
            folder.tidy(keys, overwrite)
            _present(results, folder, figures, quiet)
    if not quiet:
        show(f"\n{closing_text(results)}" + (f"\n\nSaved in {out}" if out else ""))
    return results


def check(scenario: ScenarioLike) -> None:
    """Validate a scenario and print its plan, without running it."""
    plan = _plan(scenario)
    show(describe_plan(plan))
    show(describe_stability(plan))


def sde(scenario: ScenarioLike) -> DropoutSDE:
    """The SDE of a one-cell scenario with OU noise and a flow, for `torchsde.sdeint`."""
    scenario = _as_scenario(scenario)
    cell, *others = scenario.cells.values()
    if others:
        remedy = 'Pick one, as in scenario.override({"sweep": {}, "cases": {}}).'
        raise ScenarioError(f"an SDE is one cell, and this has {len(others) + 1}. {remedy}")
    if not cell.is_ou_flow:
        raise ScenarioError("an SDE needs noise.kind: ou and dynamics.kind: flow.")
    device = choose(cell.model_copy(update={"engine": "torch"})).device
    return DropoutSDE.in_continuous_time(Batch([cell], range(scenario.replicas), device))


def _as_scenario(scenario: ScenarioLike) -> Scenario:
    if isinstance(scenario, Scenario):
        return scenario.revalidated()
    return Scenario(**scenario) if isinstance(scenario, Mapping) else load(scenario)


def _plan(scenario: ScenarioLike) -> Plan:
    scenario = _as_scenario(scenario)
    with scenario.locating_errors():
        return Plan(scenario)


def _compute(plan: Plan, tasks: list[Task], store: CellStore, quiet: bool) -> xr.DataTree:
    if not quiet:
        show(describe_plan(plan))
        paths = len(plan.footprints) * plan.scenario.replicas
        if reused := paths - sum(len(task.jobs) * len(task.replicas) for task in tasks):
            show(aligned({"resuming": f"{reused:,} of {paths:,} paths are already stored"}))
        if store.has_checkpoints():
            show(aligned({"resuming": "an interrupted batch goes on from its checkpoint"}))
    with progress_bar("Simulating", quiet) as report:
        failures = run_here(tasks, store, report)
    results = collect(plan, store, failures)
    with progress_bar("Analysing", quiet) as report:
        analyse(results, plan, report)
    return results


def _present(results: xr.DataTree, folder: ResultsFolder, draw: bool, quiet: bool) -> None:
    if draw:
        from dropsde.report.gallery import publish  # matplotlib is slow to import.

        with progress_bar("Drawing", quiet) as report:
            publish(results, folder, report)
    elif not folder.report.exists():
        write_report(results, folder)
