"""Does halving the step, on the same noise path, move the result beyond its error?"""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import xarray as xr

from dropsde.analysis.finding import (
    Analysis,
    Outcomes,
    finding,
    named,
    per_cell,
    place,
    where_least,
)
from dropsde.engines.choice import engine_of, probing_engine
from dropsde.measurements import COMMON
from dropsde.noise.halving import EverySecondValue, HeldTwice
from dropsde.results import NOISY
from dropsde.results.cells import Arrays, CellStore
from dropsde.results.statistics import interval
from dropsde.results.thinning import spread_over
from dropsde.runner.job import Job, Method, Simulate
from dropsde.runner.plan import Plan
from dropsde.runner.recording import BLOW_UP, Recording
from dropsde.runner.task import Task
from dropsde.scenario.dynamics import Flow
from dropsde.scenario.grid import Index

MAX_CELLS, MAX_REPLICAS = 32, 8
# The check takes three times the steps that it covers, so a long run is covered only in part.
_FUSED_WORK, _WORK, _STEPS, _FEWEST_STEPS = 3e8, 3e9, 1000, 8
_QUANTITIES = ("loss", "regularizer")
_FLOOR = 0.01


@dataclass(frozen=True)
class CutSteps(Method):
    """Take a run's first `steps`, each cut into one or two `pieces`, on one and the same noise."""

    name = "cut steps"
    most_replicas = MAX_REPLICAS

    steps: int
    pieces: int

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        whole = task.footprint.schedule
        stops = np.unique(np.linspace(self.steps / 2, self.steps, 5).round().astype(int).clip(1))
        coarse, fine = (
            task.batch(
                schedule=replace(
                    whole,
                    steps=pieces * self.steps,
                    duration=self.steps * whole.dt,
                    snapshots=(0, *(pieces * stops).tolist()),
                    first_step=pieces * whole.first_step,
                )
            )
            for pieces in (1, 2)
        )
        for site, (slow, fast) in enumerate(zip(coarse.processes, fine.processes, strict=True)):
            shared: Any = EverySecondValue(fast) if fast.correlated else HeldTwice(slow)
            (coarse if fast.correlated else fine).processes[site] = shared
        batch, state = (coarse, fine)[self.pieces - 1], task.start(coarse)
        state.step = batch.schedule.first_step
        recording = Recording(batch, {name: COMMON[name] for name in _QUANTITIES})
        return simulate(probing_engine(batch.cell)(batch), state, recording)


def experiments(results: xr.DataTree, plan: Plan, store: CellStore) -> dict[tuple[Index, int], Job]:
    """Check flows only. For descent the step is part of the model, and no error."""
    jobs = {at: job for at, job in plan.jobs[NOISY].items() if isinstance(job.cell.dynamics, Flow)}
    chosen = spread_over(list(dict.fromkeys(jobs.values())), MAX_CELLS)
    replicas = tuple(range(min(plan.scenario.replicas, MAX_REPLICAS)))
    tasks = plan.batched(dict.fromkeys(chosen, replicas))
    steps = {job: _affordable_steps(task, len(tasks)) for task in tasks for job in task.jobs}
    return {
        (at, pieces): job.by(CutSteps(steps[job], pieces))
        for pieces in (1, 2)
        for at, job in jobs.items()
        if job in steps
    }


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    """Each shift is the value at dt less that at dt / 2, over the last half of what is covered."""
    if not outcomes:
        return None
    scenario, jobs = plan.scenario, {at: outcomes[at, 1].job for at, _ in outcomes}
    values = {at: _compared(outcomes[at, 1].arrays, outcomes[at, 2].arrays) for at in jobs}
    table = per_cell(scenario, values, ("run", "quantity", "replica"))
    start, coarse, fine = (table.isel(run=k) for k in range(3))

    result, shift = interval(coarse), interval(coarse - fine)
    floor = _FLOOR * (abs(result["mean"]) + _FLOOR * start.mean("replica"))
    error = np.fmax((result["high"] - result["low"]) / 2, floor)
    # Paths are sensitive, so they part company at any step size. Only a common shift is an error.
    by_chance = (shift["low"] < 0) & (shift["high"] > 0)
    severity = (abs(shift["mean"]) / error).where(~by_chance, 0).max("quantity")
    blown_up = (start.notnull() & coarse.isnull()).any(["quantity", "replica"])
    severity = severity.where(~blown_up, np.inf)
    share = per_cell(
        scenario,
        {
            at: cast(CutSteps, job.method).steps / plan.footprint(job).schedule.steps
            for at, job in jobs.items()
        },
    )
    shifts = {f"{name}_shift": shift.isel(quantity=k) for k, name in enumerate(_QUANTITIES)}
    estimates = named(**shifts).assign(shift_over_error=severity, share_of_run=share)

    part = (
        ""
        if share.min() == 1
        else f" This covers the first {float(share.min()):.1%} of the run or more."
    )
    if not (severity > 1).any() and (abs(shift["mean"]) > error).any():
        verdict = (
            "Cannot tell: halving dt moves the result, but by chance alone it might. Raise "
            "replicas."
        )
        return finding(estimates, "Step size", "note", verdict + part)
    if not (severity > 1).any():
        return finding(
            estimates,
            "Step size",
            "pass",
            f"Halving dt moves neither L nor R beyond its error.{part}",
        )
    worst = where_least(-severity.clip(max=1e30))
    effect = (
        "the run blows up"
        if blown_up[worst]
        else f"halving it moves L or R by {float(severity[worst]):.1f} times its error"
    )
    other_remedy = "" if scenario.cells[worst].uses_heun else ", or set dynamics.method: heun"
    verdict = (
        f"dt is too coarse in {int((severity > 1).sum())} of {len(jobs)} cells:"
        f"{place(scenario, worst)} {effect}. Lower dynamics.dt{other_remedy}.{part}"
    )
    return finding(estimates, "Step size", "warn", verdict)


def _affordable_steps(task: Task, tasks: int) -> int:
    steps, fused = task.footprint.schedule.steps, engine_of(task.jobs[0].cell).is_fused
    affordable = steps * (_FUSED_WORK if fused else _WORK) / (task.work * tasks)
    return min(steps, max(_FEWEST_STEPS, int(affordable if fused else min(affordable, _STEPS))))


def _compared(coarse: Arrays, fine: Arrays) -> np.ndarray:
    """Return (run, quantity, replica), where the runs are the start, dt and dt / 2."""
    start = [coarse[name][:, 0] for name in _QUANTITIES]
    means = ([run[name][:, 1:].mean(1) for name in _QUANTITIES] for run in (coarse, fine))
    table = np.array([start, *means])
    return np.where(table < BLOW_UP * np.maximum(table[:1], 1), table, np.nan)


ANALYSIS = Analysis(judge, experiments)
