"""Does the noise regularize as fast as the slow flow predicts, with no fitted number?

The rate is relative to that under infinitely fast noise, and is measured in one of two ways.

- With the baseline `limit`, it is the run's displacement along the zero-loss manifold. If d is the
  run's displacement, l that of `limit` and k that of `katzenberger`, then

      measured = (d . l) / (|l| |k|),    predicted = |l| / |k|.

- Otherwise a model family may have a `RateExperiment` of its own.

The departure that is judged is measured / predicted - 1.
"""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import xarray as xr

from dropsde.analysis.base import (
    Analysis,
    Experiments,
    Outcome,
    Outcomes,
    Reasons,
    at_cell,
    finding,
    largest_variance,
    of_cells,
    per_cell,
    where_least,
)
from dropsde.analysis.decision import Decision, lies_beyond
from dropsde.analysis.runs import FinishedRuns, is_sound, length, positions
from dropsde.objectives.base import build_objective, flat_loss
from dropsde.registry import MODELS, load
from dropsde.results import NOISY
from dropsde.results.cells import Arrays
from dropsde.results.statistics import Estimate, interval, named, spread_over
from dropsde.results.tree import baselines_of, flagged, scenario_of
from dropsde.results.verdicts import Mark, Verdict
from dropsde.runner.baselines.theories import MAX_VARIANCE
from dropsde.runner.job import Job, Method, Simulate, Task
from dropsde.runner.plan import Plan
from dropsde.scenario import Scenario
from dropsde.scenario.sweep import Index
from dropsde.scenario.timeline import Timeline
from dropsde.theory.manifold import Manifold

MAX_CELLS = 24
TOLERANCE, RESOLUTION = 0.1, 0.5
# A rate needs some decay to be measured from.
_LEAST_E_FOLDINGS = 0.1
# The displacement is measured at so many times, and so many of the Hessian's eigenvalues are kept.
_STAGES, _EIGENVALUES = 8, 12
_SLOW_FLOWS = "limit", "katzenberger"
_TITLE = "Regularization rate"


@dataclass(frozen=True)
class Rates:
    """What a `RateExperiment` found. Rates are relative to that of the averaged flow.

    `measured` is (replica,). `e_foldings` is the decay that the experiment was predicted to cover,
    and `curvatures` are the Hessian's eigenvalues, times the rate or the lr.
    """

    quantity: str
    measured: np.ndarray
    predicted: float
    e_foldings: float
    curvatures: np.ndarray


@dataclass(frozen=True)
class RateExperiment(Method):
    """An experiment of a model family's own, which measures a rate that its theory predicts."""

    most_replicas = 32

    @abstractmethod
    def rates(self, arrays: Arrays) -> Rates:
        """Read the rates off the experiment's stored arrays."""


@dataclass(frozen=True)
class Retraction(Method):
    """Bring a run's weights, which jitter across the zero-loss manifold, back onto it.

    `starts` is (replica, coordinate) and lies on the manifold. `points` is (replica, stage,
    coordinate), and is stored retracted, beside the manifold's `curvatures`. A sketch of the
    weights cannot be retracted, and stays as it is.
    """

    name = "retraction"

    run_key: str
    starts: np.ndarray = field(compare=False)
    points: np.ndarray = field(compare=False)

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        (job,), size, replicas = task.jobs, task.footprint.parameters, list(task.replicas)
        starts, points = self.starts[replicas], self.points[replicas]
        curvatures = np.full((len(replicas), _EIGENVALUES), np.nan)
        # Replicas with the same start and no examples of their own share one manifold.
        rows_by_manifold: dict[object, list[int]] = {}
        for row in np.flatnonzero(np.isfinite(starts).all(1) & (size <= starts.shape[1])).tolist():
            identity = row if task.footprint.shape else starts[row].tobytes()
            rows_by_manifold.setdefault(identity, []).append(row)
        for rows in rows_by_manifold.values():
            loss = flat_loss(build_objective(job.cell, [replicas[rows[0]]]))
            manifold = Manifold.through(loss, starts[rows[0], :size])
            points[rows, :, :size] = manifold.retract(points[rows, :, :size])
            curvatures[rows] = _quantiles(job.cell.dynamics.speed * manifold.curvatures)
        return {"points": points[None], "curvatures": curvatures[None]}


def experiments(runs: FinishedRuns) -> Experiments:
    """Ask for retractions if `limit` was computed, and else for the families' own experiments."""
    if "limit" in baselines_of(runs.results):
        return Experiments(_retractions(runs))
    # Stronger noise cannot be judged, so it is examined only where there is no other.
    jobs = {at: job for at, job in runs.jobs.items() if MODELS[job.cell.model.kind].rate_experiment}
    jobs = {
        at: job for at, job in jobs.items() if largest_variance(job.cell) <= MAX_VARIANCE
    } or jobs
    chosen = spread_over(list(dict.fromkeys(jobs.values())), MAX_CELLS)
    planned = {job: _own_experiment(job, runs.plan) for job in chosen}
    by_cell = {at: planned.get(job) for at, job in jobs.items()}
    return Experiments({at: job for at, job in by_cell.items() if job})


def doubts(plan: Plan) -> Reasons:
    """Say why each cell's predicted rate will be flagged. With `limit`, it has that one's flags."""
    limits = plan.jobs.get("limit", {})
    jobs: dict[Index, Job | None] = {
        at: job for at, job in limits.items() if not job.method.objection(job)
    }
    jobs = jobs or {at: _own_experiment(job, plan) for at, job in plan.jobs[NOISY].items()}
    return {at: job.method.doubt(job) for at, job in jobs.items() if job}


def _own_experiment(job: Job, plan: Plan) -> Job | None:
    """Return the job of a `RateExperiment` on this run, if its model family has one for it."""
    if not (planner := MODELS[job.cell.model.kind].rate_experiment):
        return None
    return load(planner)(job, plan.footprints[job].timeline)


def _retractions(runs: FinishedRuns) -> dict[Index, Job]:
    paths, jobs = _paths(runs.results), {}
    for at in spread_over(list(runs.jobs), MAX_CELLS) if "limit" in paths else []:
        limit, starts = runs.plan.jobs["limit"][at], paths["limit"][at][:, 0].astype(float)
        if np.isfinite(starts).any():
            snapshots = [0, *_stages(runs.plan.footprints[limit].timeline)]
            points = paths["run"][at][:, snapshots].astype(float)
            jobs[at] = limit.by(Retraction(runs.jobs[at].key, starts, points))
    return jobs


def judge(results: xr.DataTree, outcomes: Outcomes) -> xr.Dataset | None:
    """Set the `measured` rate beside the `predicted` one, and judge the cells not `flagged`."""
    if not outcomes.by_label:
        return None
    scenario, baselines = scenario_of(results), baselines_of(results)
    if "limit" in baselines:
        measured, estimates = _from_displacements(results, outcomes.by_label)
        outside, quantity = flagged(baselines["limit"]), estimates.attrs["quantity"]
    else:
        measured, estimates = _from_own_experiments(results, outcomes.by_label)
        has_doubt = {at: bool(job.method.doubt(job)) for at, (job, *_) in outcomes.by_label.items()}
        outside = per_cell(scenario, has_doubt) == 1
        outside |= of_cells(scenario, largest_variance) > MAX_VARIANCE
        quantity = f"{estimates.attrs['quantity']} of a separate experiment"
    estimates["flagged"] = outside.astype(float)

    predicted = estimates["predicted"].where(estimates["predicted"] != 0)
    is_long_enough = estimates.get("e_foldings", _LEAST_E_FOLDINGS) >= _LEAST_E_FOLDINGS
    judged = predicted.notnull() & ~outside & is_long_enough
    decision = Decision.over_replicas(
        (measured / predicted).where(judged) - 1, TOLERANCE, RESOLUTION
    )
    if not decision.distinct:
        if predicted.isnull().all():
            text = "Theory gives no drift along the manifold with which to compare the run."
        elif judged.any():
            text = f"The {quantity} could not be measured, because the paths diverged or scatter."
        else:
            text = "No cell is within the theory's range. Lower the noise, or lengthen the run."
        return finding(estimates, Verdict(Mark.NOT_JUDGED, _TITLE, text))
    if not decision.alarm and (miss := _worst_miss(estimates, baselines, scenario)):
        return finding(estimates, Verdict(Mark.DIFFERS, _TITLE, miss))
    return finding(estimates, _verdict(decision, quantity, scenario))


def _verdict(decision: Decision, quantity: str, scenario: Scenario) -> Verdict:
    """Without an alarm, judge only the cells that are resolved, and say how many those are."""
    resolved, cells = int(decision.resolved.sum()), len(scenario.cells)
    if resolved and not decision.alarm:
        decision = replace(decision, mean=decision.mean.where(decision.resolved))
    worst = f"{decision.at_worst.times(1, plus=1)} times the predicted one"
    worst += at_cell(scenario, decision.worst)
    coverage = f" That covers {resolved} of {cells} cells." if resolved < cells else ""
    return decision.verdict(
        _TITLE,
        Mark.DIFFERS,
        alarm=f"The {quantity} is {worst}.",
        undecided=f"Cannot tell: the {quantity} is {worst}. Raise replicas.",
        ok=f"The {quantity} agrees with theory, and is at worst {worst}.{coverage}",
    )


def _worst_miss(
    estimates: xr.Dataset, baselines: dict[str, xr.Dataset], scenario: Scenario
) -> str | None:
    """Report a slow flow that, within its range, ends at another place than the run.

    The rate alone would not show an error at right angles to the drift.
    """
    for name in _SLOW_FLOWS:
        if f"miss_of_{name}" not in estimates:
            continue
        mean, low, high = (estimates[f"miss_of_{name}{end}"] for end in ("", "_low", "_high"))
        is_missed = lies_beyond(low, high, TOLERANCE) & ~flagged(baselines[name])
        if is_missed.any():
            at = where_least(-low.where(is_missed))
            miss = Estimate(float(mean[at]), float(low[at]), float(high[at])).as_percent()
            return f"`{name}` misses the run's displacement by {miss}{at_cell(scenario, at)}."
    return None


def _from_own_experiments(
    results: xr.DataTree, outcomes: dict[Index, Outcome]
) -> tuple[xr.DataArray, xr.Dataset]:
    """Return each replica's rate as (*axes, replica), and the estimates."""
    scenario = scenario_of(results)
    rates = {
        at: cast(RateExperiment, outcome.job.method).rates(outcome.arrays)
        for at, outcome in outcomes.items()
    }
    measured = per_cell(scenario, {at: rates[at].measured for at in rates}, ("replica",))
    # The experiment takes the run's steps, so where the run diverged it is unstable too.
    measured = measured.where(is_sound(results.to_dataset()).any("replica"))
    curvatures = {at: _quantiles(rates[at].curvatures) for at in rates}
    estimates = named(measured=interval(measured)).assign(
        predicted=per_cell(scenario, {at: rates[at].predicted for at in rates}),
        e_foldings=per_cell(scenario, {at: rates[at].e_foldings for at in rates}),
        curvatures=per_cell(scenario, curvatures, ("eigenvalue",)),
    )
    return measured, estimates.assign_attrs(quantity=next(iter(rates.values())).quantity)


def _from_displacements(
    results: xr.DataTree, outcomes: dict[Index, Outcome]
) -> tuple[xr.DataArray, xr.Dataset]:
    """Return each replica's final displacement as (*axes, replica), and the estimates.

    `progress` is the run's displacement in the direction of `limit`, at each stage.
    `miss_of_<baseline>` is the length of the mean final error over that of the prediction.
    """
    scenario, moves = scenario_of(results), _moves(results, outcomes)
    ends = {name: move.isel(stage=-1) for name, move in moves.items()}
    distance = _unless_zero(length(ends["limit"]))
    progress = (moves["run"] * ends["limit"]).sum("coordinate", skipna=False) / distance
    of_limit = distance.mean("replica")
    unit = length(ends.get("katzenberger", ends["limit"])).mean("replica")
    # Label noise has no drift in Katzenberger's limit, so there `limit` is its own unit.
    unit = unit.where(unit > 1e-3 * of_limit, of_limit)
    measured = progress.isel(stage=-1) / unit
    estimates = named(measured=interval(measured), progress=interval(progress))
    estimates["predicted"] = of_limit / unit
    for name in filter(moves.__contains__, _SLOW_FLOWS):
        errors = (ends["run"] - ends[name]) / _unless_zero(length(ends[name]).mean("replica"))
        estimates.update(named(**{f"miss_of_{name}": _length_of_mean(errors)}))
        estimates[f"progress_of_{name}"] = length(moves[name]).mean("replica")
    times, curvatures = {}, {}
    for at, (_, timeline, arrays) in outcomes.items():
        times[at], curvatures[at] = (
            np.array(timeline.times)[_stages(timeline)],
            arrays["curvatures"][0],
        )
    return measured, estimates.assign(
        stage_time=per_cell(scenario, times, ("stage",)),
        curvatures=per_cell(scenario, curvatures, ("eigenvalue",)),
    ).assign_attrs(quantity="displacement along the manifold")


def _moves(results: xr.DataTree, outcomes: dict[Index, Outcome]) -> dict[str, xr.DataArray]:
    """Return how far the run and each slow flow have moved: (*axes, replica, stage, coordinate)."""
    paths, moves = _paths(results), {}
    for name, path in paths.items():
        by_cell = {}
        for at, (job, timeline, arrays) in outcomes.items():
            points = arrays["points"] if name == "run" else path[at][:, [0, *_stages(timeline)]]
            # A fresh run starts off the manifold. One that goes on has its own place on it.
            by_cell[at] = points[:, 1:] - (points if job.origin else paths["limit"][at])[:, :1]
        moves[name] = per_cell(scenario_of(results), by_cell, ("replica", "stage", "coordinate"))
    sound = is_sound(results.to_dataset()).drop_vars("replica")
    return moves | {"run": moves["run"].where(sound)}


def _paths(results: xr.DataTree) -> dict[str, np.ndarray]:
    """Return the `positions` of the run, and of those slow flows that have any."""
    baselines, scenario = baselines_of(results), scenario_of(results)
    groups = {"run": results.to_dataset()}
    groups |= {name: baselines[name] for name in _SLOW_FLOWS if name in baselines}
    paths = {name: positions(group, scenario) for name, group in groups.items()}
    return {name: path.values for name, path in paths.items() if path is not None}


def _stages(timeline: Timeline) -> list[int]:
    """Return the numbers of the snapshots that are nearest to evenly spaced times."""
    times = np.array(timeline.times)
    even_times = np.linspace(times[0], times[-1], _STAGES + 1)[1:]
    return [int(abs(times - time).argmin()) for time in even_times]


def _quantiles(curvatures: np.ndarray) -> np.ndarray:
    """Return a fixed number of the non-zero eigenvalues, from the least to the largest."""
    stiff = curvatures[curvatures > 1e-4 * curvatures.max()]
    return np.quantile(stiff, np.linspace(0, 1, _EIGENVALUES), method="nearest")


def _unless_zero(lengths: xr.DataArray) -> xr.DataArray:
    return lengths.where(lengths > 1e-9)


def _length_of_mean(vectors: xr.DataArray) -> xr.Dataset:
    """Return the length of the mean over replicas, with a conservative 95% interval.

    The mean lies within a radius of the true one, and so does its length. The radius is the length
    of the coordinates' half-widths, which covers at least 95% however they are correlated.
    """
    coordinates = interval(vectors)
    size = length(coordinates["mean"])
    radius = length((coordinates["high"] - coordinates["low"]) / 2)
    return xr.Dataset({"mean": size, "low": (size - radius).clip(0), "high": size + radius})


ANALYSIS = Analysis(judge, experiments, doubts=doubts)
