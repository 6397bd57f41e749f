"""Is the step right: not so large that halving it matters, nor so small that rounding eats it?

- A flow is run again at dt / 2, on the same noise. For L and for R,

      shift = the value at dt - the value at dt / 2,  over the last half of what is covered

  is judged in half-widths of the result's own interval. For descent the step is part of the
  model, and no error.
- A long float32 run goes on for some steps in both precisions, to see what rounding loses.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import xarray as xr

from dropsde.analysis.base import (
    Analysis,
    Experiments,
    Outcome,
    Outcomes,
    at_cell,
    finding,
    largest_variance,
    of_cells,
    per_cell,
    where_least,
)
from dropsde.analysis.decision import Decision
from dropsde.analysis.runs import FinishedRuns
from dropsde.engines.batch import Batch
from dropsde.engines.choice import engine_for_given_noise, engine_of
from dropsde.noise.halving import Bridged, HeldOver, can_halve
from dropsde.noise.laws import GaussianProcess
from dropsde.noise.sampler import NoiseSampler
from dropsde.noise.stream import SITES
from dropsde.results import NOISY
from dropsde.results.cells import Arrays
from dropsde.results.statistics import named, spread_over, student_interval
from dropsde.results.tree import scenario_of
from dropsde.results.verdicts import Mark, Verdict
from dropsde.runner.job import Job, Method, Simulate, Simulation, Task
from dropsde.runner.recording import BLOW_UP, Recording
from dropsde.scenario import Cell
from dropsde.scenario.measurements import COMMON
from dropsde.scenario.sweep import Index

MAX_CELLS = 32
# In half-widths of the result's own interval. Euler's error is twice what halving the step moves.
TOLERANCE, RESOLUTION = 0.5, 2
# No half-width counts as less than this share of the result.
_FLOOR = 0.01
# The check takes twice the steps that it covers, so a long run is covered only in part.
_FUSED_WORK, _TORCH_WORK, _MOST_TORCH_STEPS, _FEWEST_STEPS = 3e8, 3e9, 1000, 8
_FEWEST_STOPS, _MOST_STOPS = 3, 16
# The variables that are compared, with their symbols.
_QUANTITIES = {"loss": "L", "regularizer": "R"}

MAX_ROUNDING_JOBS = 8
# The share of the weights' norm that rounding may cost a whole run.
ROUNDING_TOLERANCE = 0.01
_EPSILON = float(np.finfo(np.float32).eps)
# The check of rounding takes at most this share of the run's steps, and at most this much work.
_ROUNDING_SHARE, _ROUNDING_FUSED_WORK, _ROUNDING_TORCH_STEPS = 0.02, 2e7, 500
_TITLE = "Step size"


class _Cut(NamedTuple):
    """The label of a cell's run with each step in one or two pieces."""

    at: Index
    pieces: int


class _Rounded(NamedTuple):
    """The label of the check of rounding, on a cell's run or on one of its baselines."""

    role: str
    at: Index


@dataclass(frozen=True)
class CutSteps(Method):
    """Take a run's steps up to the last of `stops`, each in one or two `pieces`, on its noise.

    It stores L and R at the start and at each stop, as (job, replica, 1 + stop).
    """

    name = "cut steps on the run's noise"
    most_replicas = 8

    stops: tuple[int, ...]
    pieces: int

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        batch = coarse = self._batch(task, 1)
        state = task.start(coarse)
        if self.pieces == 2:
            batch = self._batch(task, 2)
            batch.samplers[:] = [_halved(coarse, k) for k in range(len(coarse.samplers))]
            state.step = batch.timeline.first_step
        recording = Recording(batch, {name: COMMON[name] for name in _QUANTITIES})
        return simulate(engine_for_given_noise(batch.cell)(batch), state, recording)

    def _batch(self, task: Task, pieces: int) -> Batch:
        whole, steps = task.footprint.timeline, self.stops[-1]
        timeline = replace(
            whole,
            steps=pieces * steps,
            duration=steps * whole.dt,
            snapshots=(0, *(pieces * stop for stop in self.stops)),
            first_step=pieces * whole.first_step,
        )
        return task.batch(timeline=timeline)


def _halved(coarse: Batch, number: int) -> NoiseSampler:
    """Return one of a batch's noises at half its step, with the same values at the whole steps."""
    sampler = coarse.samplers[number]
    if not sampler.correlated:
        return HeldOver(sampler, 2)
    # The last site numbers are free, so these normals are independent of every noise.
    address = sampler.width, sampler.masks, SITES - 1 - number
    normals = NoiseSampler([GaussianProcess(1.0)], 1, coarse.replicas, *address)
    return Bridged(sampler, normals)


@dataclass(frozen=True)
class BesideFloat64(Method):
    """Go on from a run's last `weights` (1, parameter) in both precisions, on one noise.

    `lost` is the distance between the two moves, scaled up to the whole run and relative to the
    weights' norm. Of twice `steps` steps only the later count, once stiff directions have relaxed.
    """

    name = "beside float64"
    most_replicas = 1

    steps: int
    weights: np.ndarray = field(compare=False)

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        ends = np.array([cast(BesideFloat64, job.method).weights for job in task.jobs])
        single, double = self._move(task, ends, "float32"), self._move(task, ends, "float64")
        size = np.linalg.norm(ends, axis=-1) * self.steps + 1e-300
        lost = np.linalg.norm(double - single, axis=-1) / size
        speed = np.linalg.norm(double, axis=-1) / size
        # Paths that move faster than this part by chance, and not because their updates vanish.
        return {"lost": np.where(speed < 10 * _EPSILON, lost * task.footprint.timeline.steps, 0)}

    def _move(self, task: Task, ends: np.ndarray, precision: str) -> np.ndarray:
        batch = task.batch(change=lambda cell: cell.but(precision=precision))
        state, engine = batch.start(), engine_for_given_noise(batch.cell)(batch)
        state.weights[:] = batch.replicas.tensor(ends)
        engine.advance(state, self.steps)
        relaxed = state.weights.clone()
        engine.advance(state, self.steps)
        return (state.weights - relaxed).double().cpu().numpy()


def experiments(runs: FinishedRuns) -> Experiments:
    return Experiments({**_halving_jobs(runs), **_rounding_jobs(runs)})


def _halving_jobs(runs: FinishedRuns) -> dict[Any, Job]:
    """Ask for some flows at dt / 2, and at dt unless the run itself has snapshots at the stops."""
    plan = runs.plan
    flows = {
        at: job
        for at, job in runs.jobs.items()
        if job.cell.dynamics.is_continuous and not _unhalvable(job.cell)
    }
    chosen = spread_over(list(dict.fromkeys(flows.values())), MAX_CELLS)
    replicas = tuple(range(plan.scenario.replicas)[: CutSteps.most_replicas])
    tasks = plan.batched(dict.fromkeys(chosen, replicas))
    stops = {job: _stops(task, len(tasks)) for task in tasks for job in task.jobs}
    return {
        _Cut(at, pieces): job.by(CutSteps(stops[job], pieces))
        for pieces in (1, 2)
        for at, job in flows.items()
        if job in stops
        and (pieces == 2 or not set(stops[job]) <= set(plan.footprints[job].timeline.snapshots))
    }


def _unhalvable(cell: Cell) -> list[str]:
    """List the kinds of a flow's noises whose paths cannot be refined to half steps."""
    noises = cell.noises.values() if cell.dynamics.is_continuous else ()
    return [noise.kind for noise in noises if noise.variance and not can_halve(noise.process)]


def _stops(task: Task, tasks: int) -> tuple[int, ...]:
    """Return the steps at which to compare: the run's own snapshots, if enough are in reach."""
    timeline, fused = task.footprint.timeline, engine_of(task.jobs[0].cell).is_fused
    affordable = timeline.steps * (_FUSED_WORK if fused else _TORCH_WORK) / (task.work * tasks)
    steps = max(_FEWEST_STEPS, int(affordable if fused else min(affordable, _MOST_TORCH_STEPS)))
    steps = min(steps, timeline.steps)
    last = min((stop for stop in timeline.snapshots if stop >= steps), default=steps)
    snapshots = [stop for stop in timeline.snapshots if last / 2 <= stop <= last]
    if len(snapshots) >= _FEWEST_STOPS and last <= 1.5 * steps:
        return tuple(spread_over(snapshots, _MOST_STOPS))
    return tuple(np.unique(np.linspace(steps / 2, steps, 5).round().astype(int).clip(1)).tolist())


def _rounding_jobs(runs: FinishedRuns) -> dict[Any, Job]:
    """Check the float32 runs and baselines that are long enough to lose more than the tolerance."""
    plan = runs.plan
    labels: dict[Job, _Rounded] = {}
    for role, by_cell in plan.jobs.items():
        for at, job in by_cell.items():
            is_long = plan.footprints[job].timeline.steps * _EPSILON / 2 > ROUNDING_TOLERANCE
            if is_long and isinstance(job.method, Simulation) and job.cell.precision == "float32":
                labels.setdefault(job, _Rounded(role, at))
    jobs = {}
    # The weakest drift is the first to vanish, so it must be among those that are checked.
    for job in spread_over(sorted(labels, key=_drift_per_step), MAX_ROUNDING_JOBS):
        label, footprint = labels[job], plan.footprints[job]
        state = runs.last_state(label.at, label.role, most_replicas=1)
        if state and np.isfinite(state["_weights"]).all():
            work = footprint.parameters * (footprint.timeline.examples_per_step or 1)
            fused = engine_of(job.cell).is_fused
            affordable = _ROUNDING_FUSED_WORK / work if fused else _ROUNDING_TORCH_STEPS
            steps = max(1, int(min(affordable, _ROUNDING_SHARE * footprint.timeline.steps)))
            jobs[label] = job.by(BesideFloat64(steps, state["_weights"]))
    return jobs


def _drift_per_step(job: Job) -> float:
    step = job.cell.dynamics.longest_step(0) * job.cell.dynamics.drift_speed
    return step * (job.variance or job.cell.noise.variance or 1)


def judge(results: xr.DataTree, outcomes: Outcomes) -> xr.Dataset | None:
    """Return the shifts and their verdict. If rounding loses too much, that warning comes first."""
    by_label = outcomes.by_label
    halving = _halving(results, {k: by_label[k] for k in by_label if isinstance(k, _Cut)})
    rounded = [label for label in by_label if isinstance(label, _Rounded)]
    lost = xr.DataArray(np.array([by_label[k].arrays["lost"][0] for k in rounded], float))
    rounding = Decision.exact(lost, ROUNDING_TOLERANCE)
    if not rounding.alarm:
        return None if halving is None else finding(*halving)

    (role, at), worst = rounded[rounding.worst[0]], rounding.at_worst.mean
    text = (
        f"The updates of the {'run' if role == NOISY else f'{role} baseline'}"
        f"{at_cell(scenario_of(results), at)} are too small for float32, which rounds them away. "
        f"At the present pace that costs the whole run {worst:.0%} of the weights' norm. Set "
        "precision: float64."
    )
    estimates = xr.Dataset()
    if halving is not None:
        estimates, verdict = halving
        if verdict.mark == Mark.WARNING:
            text += f" {verdict.text}"
    return finding(estimates.assign(lost_to_rounding=worst), Verdict(Mark.WARNING, _TITLE, text))


def _halving(results: xr.DataTree, cuts: dict[_Cut, Outcome]) -> tuple[xr.Dataset, Verdict] | None:
    """Compare the runs at dt and at dt / 2, if there are any."""
    scenario = scenario_of(results)
    halved = {at: outcome for (at, pieces), outcome in cuts.items() if pieces == 2}
    left_out = ""
    if kinds := {kind for cell in scenario.cells.values() for kind in _unhalvable(cell)}:
        reason = f"{' and '.join(sorted(kinds))} noise cannot be drawn on half steps"
        left_out = f" Some cells are left out, because {reason}."
        if not halved:
            text = f"Cannot tell, because {reason}. Compare a run at half of dynamics.dt."
            return xr.Dataset(), Verdict(Mark.CANNOT_TELL, _TITLE, text)
    if not halved:
        return None
    values = {at: _compared(results, cuts, at) for at in halved}
    table = per_cell(scenario, values, ("run", "quantity", "replica"))
    start, coarse, fine = (table.isel(run=k) for k in range(3))
    result, shift = student_interval(coarse), coarse - fine
    floor = _FLOOR * (abs(result["mean"]) + _FLOOR * start.mean("replica"))
    half_width = np.fmax(result["high"] - result["mean"], floor.where(floor > 0, 1))
    # Paths are sensitive, so they part company at any step size. Only a common shift is an error.
    is_quiet = of_cells(scenario, largest_variance) == 0
    certain = is_quiet | (abs(shift) <= TOLERANCE * half_width).all("replica")
    decision = Decision.over_replicas(shift / half_width, TOLERANCE, RESOLUTION, certain)
    # A run that blows up at dt has an infinite shift, and there is no doubt about it.
    stays_finite = ~(start.notnull() & coarse.isnull()).any(["quantity", "replica"])
    decision = replace(
        decision,
        mean=decision.mean.where(stays_finite, np.inf),
        error=decision.error.where(stays_finite, 0),
    )
    if not decision.distinct:
        return None

    shares = {
        at: cast(CutSteps, job.method).stops[-1] / timeline.steps
        for at, (job, timeline, _) in halved.items()
    }
    shifts = student_interval(shift)
    estimates = named(
        **{f"{name}_shift": shifts.isel(quantity=k) for k, name in enumerate(_QUANTITIES)}
    ).assign(
        shift_over_error=abs(decision.mean).max("quantity"),
        share_of_run=per_cell(scenario, shares),
    )

    if stays_finite.all():
        at, symbol = decision.worst[:-1], list(_QUANTITIES.values())[decision.worst[-1]]
        size = float(abs(result["mean"])[decision.worst] or 1)
        moved = decision.at_worst.times(-float(half_width[decision.worst]) / size).as_percent()
        effect = f"halving dt changes {symbol} by {moved}{at_cell(scenario, at)}"
    else:
        at = where_least(stays_finite)
        effect = f"the run blows up{at_cell(scenario, at)}"
    or_heun = "" if scenario.cells[at].uses_heun else ", or set dynamics.method: heun"
    coverage = left_out
    if (least := min(shares.values())) < 1:
        coverage += f" This covers the first {min(100 * least, 99):.2g}% of the run or more."
    return estimates, decision.verdict(
        _TITLE,
        Mark.WARNING,
        alarm=f"The step is too coarse: {effect}. Lower dynamics.dt{or_heun}.{coverage}",
        undecided=f"Cannot tell solver error from chance: {effect}. Raise replicas.{coverage}",
        ok=f"No solver error stands out from the error bars. At the most, {effect}.{coverage}",
    )


def _compared(results: xr.DataTree, cuts: dict[_Cut, Outcome], at: Index) -> np.ndarray:
    """Return a cell's values at the start, and its means at dt and at dt / 2.

    The result is (3, quantity, replica), with NaN for what has blown up.
    """
    job, timeline, fine = cuts[_Cut(at, 2)]
    if _Cut(at, 1) in cuts:
        coarse: Arrays = cuts[_Cut(at, 1)].arrays
    else:
        columns = np.searchsorted(timeline.snapshots, [0, *cast(CutSteps, job.method).stops])
        coarse = {k: results.dataset[k].values[at][: len(fine[k]), columns] for k in _QUANTITIES}
    start = [coarse[name][:, 0] for name in _QUANTITIES]
    means = ([run[name][:, 1:].mean(1) for name in _QUANTITIES] for run in (coarse, fine))
    table = np.array([start, *means], float)
    return np.where(table < BLOW_UP * np.maximum(table[:1], 1), table, np.nan)


ANALYSIS = Analysis(judge, experiments)
