"""Is the step right: not so large that halving it matters, nor so small that rounding eats it?"""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import xarray as xr

from dropsde.analysis import rounding
from dropsde.analysis.decision import Decision
from dropsde.analysis.finding import (
    Analysis,
    Outcomes,
    finding,
    of_cells,
    per_cell,
    place,
    strongest,
)
from dropsde.analysis.half_steps import QUANTITIES, CutSteps
from dropsde.engines.choice import engine_of
from dropsde.results import NOISY
from dropsde.results.cells import Arrays, CellStore
from dropsde.results.statistics import named, spread_over, student_interval
from dropsde.results.tree import CANNOT_TELL
from dropsde.runner.job import Job, Task
from dropsde.runner.plan import Plan
from dropsde.runner.recording import BLOW_UP
from dropsde.scenario.dynamics import Flow
from dropsde.scenario.sweep import Index

MAX_CELLS = 32
# In half-widths of the result's own interval. Euler's error is twice what halving the step moves.
TOLERANCE, RESOLUTION = 0.5, 2
# The check takes twice the steps that it covers, so a long run is covered only in part.
_FUSED_WORK, _WORK, _STEPS, _FEWEST_STEPS = 3e8, 3e9, 1000, 8
_FEWEST_STOPS, _MOST_STOPS = 3, 16
_FLOOR = 0.01
_TITLE, _ROUNDING = "Step size", "rounding"


def experiments(results: xr.DataTree, plan: Plan, store: CellStore) -> dict[tuple[Any, Any], Job]:
    """Halve the steps of flows only. For descent the step is part of the model, and no error."""
    jobs = {at: job for at, job in plan.jobs[NOISY].items() if isinstance(job.cell.dynamics, Flow)}
    chosen = spread_over(list(dict.fromkeys(jobs.values())), MAX_CELLS)
    replicas = tuple(range(plan.scenario.replicas)[: CutSteps.most_replicas])
    tasks = plan.batched(dict.fromkeys(chosen, replicas))
    stops = {job: _stops(task, len(tasks)) for task in tasks for job in task.jobs}
    found: dict[tuple[Any, Any], Job] = {
        (at, pieces): job.by(CutSteps(stops[job], pieces))
        for pieces in (1, 2)
        for at, job in jobs.items()
        # The run itself is the coarse half, if it was recorded at the stops.
        if job in stops
        and (pieces == 2 or not set(stops[job]) <= set(plan.footprints[job].timeline.snapshots))
    }
    return found | {(_ROUNDING, job): job for job in rounding.rounding_experiments(plan, store)}


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    """Each shift is the value at dt less that at dt / 2, over the last half of what is covered."""
    halved = _halving(results, plan, outcomes)
    lost = {
        job: float(each.arrays["lost"][0]) for (k, job), each in outcomes.items() if k == _ROUNDING
    }
    if not lost or lost[worst := max(lost, key=lost.__getitem__)] <= rounding.TOLERANCE:
        return halved
    role, at = next(
        (role, at)
        for role, jobs in plan.jobs.items()
        for at, job in jobs.items()
        if replace(job, method=worst.method) == worst
    )
    verdict = (
        f"The updates of the {'run' if role == NOISY else f'{role} baseline'}"
        f"{place(plan.scenario, at)} are too small for float32, which rounds them away. At the "
        f"present pace that costs the whole run {lost[worst]:.0%} of the weights' norm. Set "
        "precision: float64."
    )
    if halved is not None and halved.attrs["status"] == "warn":
        verdict += f" {halved.attrs['verdict']}"
    estimates = xr.Dataset() if halved is None else halved.drop_attrs()
    return finding(estimates.assign(lost_to_rounding=lost[worst]), _TITLE, "warn", verdict)


def _halving(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    scenario = plan.scenario
    jobs = {at: each.job for (at, pieces), each in outcomes.items() if pieces == 2}
    if not jobs:
        return None
    values = {at: _compared(results, plan, outcomes, at) for at in jobs}
    table = per_cell(scenario, values, ("run", "quantity", "replica"))
    start, coarse, fine = (table.isel(run=k) for k in range(3))
    result, shift = student_interval(coarse), coarse - fine
    floor = _FLOOR * (abs(result["mean"]) + _FLOOR * start.mean("replica"))
    error = np.fmax(result["high"] - result["mean"], floor.where(floor > 0, 1))
    # Paths are sensitive, so they part company at any step size. Only a common shift is an error.
    quiet = of_cells(scenario, strongest) == 0
    certain = quiet | (abs(shift) <= TOLERANCE * error).all("replica")
    decision = Decision.over_replicas(shift / error, TOLERANCE, RESOLUTION, certain)
    blown_up = (start.notnull() & coarse.isnull()).any(["quantity", "replica"])
    shares = {
        at: cast(CutSteps, job.method).stops[-1] / plan.footprint(job).timeline.steps
        for at, job in jobs.items()
    }
    shifts = student_interval(shift)
    estimates = named(
        **{f"{name}_shift": shifts.isel(quantity=k) for k, name in enumerate(QUANTITIES)}
    ).assign(
        shift_over_error=abs(decision.mean).max("quantity").where(~blown_up, np.inf),
        share_of_run=per_cell(scenario, shares),
    )
    least = min(shares.values())
    part = f" This covers the first {100 * least:.2g}% of the run or more." * (least < 1)

    if blown_up.any():
        at = tuple(map(int, np.argwhere(blown_up.values)[0]))
        effect = f"the run blows up{place(scenario, at)}"
    elif decision.mean.isnull().all():
        return None
    else:
        at, size = decision.worst[:-1], float(abs(result["mean"])[decision.worst] or 1)
        moved = decision.at_worst.times(-float(error[decision.worst]) / size).as_percent()
        effect = f"halving dt changes {'LR'[decision.worst[-1]]} by {moved}{place(scenario, at)}"
    if blown_up.any() or decision.alarm:
        other_remedy = "" if scenario.cells[at].uses_heun else ", or set dynamics.method: heun"
        verdict = f"The step is too coarse: {effect}. Lower dynamics.dt{other_remedy}.{part}"
        return finding(estimates, _TITLE, "warn", verdict)
    if not decision.agrees:
        verdict = f"Cannot tell solver error from chance: {effect}. Raise replicas.{part}"
        return finding(estimates, _TITLE, CANNOT_TELL, verdict)
    verdict = f"No solver error stands out from the error bars. At the most, {effect}.{part}"
    return finding(estimates, _TITLE, "pass", verdict)


def _stops(task: Task, tasks: int) -> tuple[int, ...]:
    """Return the steps at which to compare: the run's own snapshots, if enough are in reach."""
    timeline, fused = task.footprint.timeline, engine_of(task.jobs[0].cell).is_fused
    affordable = timeline.steps * (_FUSED_WORK if fused else _WORK) / (task.work * tasks)
    steps = max(_FEWEST_STEPS, int(affordable if fused else min(affordable, _STEPS)))
    steps = min(steps, timeline.steps)
    last = min((stop for stop in timeline.snapshots if stop >= steps), default=steps)
    own = [stop for stop in timeline.snapshots if last / 2 <= stop <= last]
    if len(own) >= _FEWEST_STOPS and last <= 1.5 * steps:
        return tuple(spread_over(own, _MOST_STOPS))
    return tuple(np.unique(np.linspace(steps / 2, steps, 5).round().astype(int).clip(1)).tolist())


def _compared(results: xr.DataTree, plan: Plan, outcomes: Outcomes, at: Index) -> np.ndarray:
    """Return (run, quantity, replica), where the runs are the start, dt and dt / 2."""
    job, fine = outcomes[at, 2]
    if (at, 1) in outcomes:
        coarse: Arrays = outcomes[at, 1].arrays
    else:
        stops = [0, *cast(CutSteps, job.method).stops]
        columns = np.searchsorted(plan.footprint(job).timeline.snapshots, stops)
        coarse = {k: results.dataset[k].values[at][: len(fine[k]), columns] for k in QUANTITIES}
    start = [coarse[name][:, 0] for name in QUANTITIES]
    means = ([run[name][:, 1:].mean(1) for name in QUANTITIES] for run in (coarse, fine))
    table = np.array([start, *means], float)
    return np.where(table < BLOW_UP * np.maximum(table[:1], 1), table, np.nan)


ANALYSIS = Analysis(judge, experiments)
