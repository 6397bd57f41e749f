"""Does halving the step, on the same noise path, move the result beyond its error?"""

from typing import Any

import numpy as np
import torch
import xarray as xr

from dropsde.analysis.finding import finding, named, per_cell, place, where_least
from dropsde.engines.batch import Batch
from dropsde.engines.choice import probing_engine
from dropsde.noise.halving import EverySecondValue, HeldTwice
from dropsde.results import NOISY
from dropsde.results.statistics import interval
from dropsde.results.thinning import spread_over
from dropsde.runner.job import Job
from dropsde.runner.loop import advance_to
from dropsde.runner.plan import Plan, Task
from dropsde.runner.recording import BLOW_UP
from dropsde.scenario.dynamics import Flow

MAX_CELLS, MAX_REPLICAS = 32, 8
# The check takes three times the steps that it covers, so a long run is covered only in part.
_WORK = {"fused": 3e8, "torch": 3e9}
_TORCH_STEPS, _FEWEST_STEPS = 1000, 8
_QUANTITIES = ("loss", "regularizer")
_FLOOR = 0.01


def step_check(results: xr.DataTree, plan: Plan) -> xr.Dataset | None:
    """Each shift is the value at dt less that at dt / 2, over the last half of what is covered.

    For descent the step is part of the model and no error, so only flows are checked.
    """
    scenario = plan.scenario
    jobs = {at: job for at, job in plan.jobs[NOISY].items() if isinstance(job.cell.dynamics, Flow)}
    if not jobs:
        return None
    replicas = tuple(range(min(scenario.replicas, MAX_REPLICAS)))
    tasks = plan.batched(
        dict.fromkeys(spread_over(list(dict.fromkeys(jobs.values())), MAX_CELLS), replicas)
    )
    values: dict[Job, np.ndarray] = {}
    covered: dict[Job, float] = {}
    for task in tasks:
        steps = _affordable_steps(task, len(tasks))
        for job, each in zip(task.jobs, _at_both_steps(task, steps), strict=True):
            values.setdefault(job, np.full((*each.shape[:-1], len(replicas)), np.nan))[
                ..., task.replicas
            ] = each
            covered[job] = steps / task.footprint.schedule.steps
    jobs = {at: job for at, job in jobs.items() if job in values}
    table = per_cell(
        scenario, {at: values[job] for at, job in jobs.items()}, ("run", "quantity", "replica")
    )
    start, coarse, fine = (table.isel(run=k) for k in range(3))

    result, shift = interval(coarse), interval(coarse - fine)
    floor = _FLOOR * (abs(result["mean"]) + _FLOOR * start.mean("replica"))
    error = np.fmax((result["high"] - result["low"]) / 2, floor)
    # Paths are sensitive, so they part company at any step size. Only a common shift is an error.
    by_chance = (shift["low"] < 0) & (shift["high"] > 0)
    severity = (abs(shift["mean"]) / error).where(~by_chance, 0).max("quantity")
    blown_up = (start.notnull() & coarse.isnull()).any(["quantity", "replica"])
    severity = severity.where(~blown_up, np.inf)
    share = per_cell(scenario, {at: covered[job] for at, job in jobs.items()})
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
    steps, fused = task.footprint.schedule.steps, task.jobs[0].cell.engine == "fused"
    affordable = steps * _WORK["fused" if fused else "torch"] / (task.work * tasks)
    return min(
        steps, max(_FEWEST_STEPS, int(affordable if fused else min(affordable, _TORCH_STEPS)))
    )


def _at_both_steps(task: Task, steps: int) -> np.ndarray:
    """(cell, run, quantity, replica), the runs being the start, dt and dt / 2."""
    dt, batches = task.footprint.schedule.dt, []
    for pieces in (1, 2):
        change = {"dt": dt / pieces, "duration": steps * dt}
        cells = [job.cell.with_dynamics(**change) for job in task.jobs]
        batches.append(Batch(cells, task.replicas, cells[0].device))
    coarse, fine = batches
    shared: Any = EverySecondValue(fine.noise) if fine.noise.correlated else HeldTwice(coarse.noise)
    (coarse if fine.noise.correlated else fine).noise = shared

    stops = np.unique(np.linspace(steps / 2, steps, 5).round().astype(int).clip(1))
    runs = [_quantities(coarse, coarse.start().weights)]
    for pieces, batch in enumerate(batches, 1):
        engine, state, seen = probing_engine(batch), batch.start(), []
        for stop in stops.tolist():
            advance_to(engine, state, pieces * stop)
            seen.append(_quantities(batch, state.weights))
        runs.append(np.mean(seen, axis=0))
    table = np.stack(runs, axis=1)
    return np.where(table < BLOW_UP * np.maximum(table[:, :1], 1), table, np.nan)


@torch.no_grad()
def _quantities(batch: Batch, weights: torch.Tensor) -> np.ndarray:
    loss = batch.model.loss(weights, weights.new_zeros((*batch.shape, 1, batch.model.width)))
    return (
        torch.stack([loss.double(), batch.model.energies(weights).sum(-1).double()], dim=1)
        .cpu()
        .numpy()
    )
