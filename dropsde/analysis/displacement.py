"""How far a run has moved along the zero-loss manifold, beside how far the slow flow has."""

from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from dropsde.analysis.finding import Outcomes, per_cell
from dropsde.analysis.weights import length, positions
from dropsde.objectives.base import build_objective
from dropsde.results import NOISY
from dropsde.results.cells import Arrays
from dropsde.results.statistics import interval, named, spread_over
from dropsde.results.tree import baselines_of
from dropsde.runner.baselines.slow_flow import flat_loss
from dropsde.runner.job import Job, Method, Simulate, Task
from dropsde.runner.plan import Plan
from dropsde.scenario.sweep import Index
from dropsde.theory.manifold import Manifold

MAX_CELLS = 24
_STAGES, _MARKS = 8, 12


@dataclass(frozen=True)
class Retraction(Method):
    """Bring a run's weights, which jitter across the manifold, back onto it.

    `starts` is (replica, coordinate) and lies on the manifold. `points` is (replica, stage,
    coordinate). A sketch of the weights cannot be retracted, and stays as it is.
    """

    name = "retraction"

    run_key: str
    starts: np.ndarray = field(compare=False)
    points: np.ndarray = field(compare=False)

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        (job,), size, replicas = task.jobs, task.footprint.parameters, list(task.replicas)
        starts, points = self.starts[replicas], self.points[replicas]
        curvatures = np.full((len(replicas), _MARKS), np.nan)
        # Replicas without examples of their own have the same manifold.
        groups: dict[object, list[int]] = {}
        for row in np.flatnonzero(np.isfinite(starts).all(1) & (size <= starts.shape[1])).tolist():
            groups.setdefault(row if task.footprint.shape else starts[row].tobytes(), []).append(
                row
            )
        for rows in groups.values():
            loss = flat_loss(build_objective(job.cell, [replicas[rows[0]]]), [])
            manifold = Manifold.through(loss, starts[rows[0], :size])
            points[rows, :, :size] = manifold.retract(points[rows, :, :size])
            curvatures[rows] = marks(job.cell.dynamics.speed * manifold.curvatures)
        return {"points": points[None], "curvatures": curvatures[None]}


def retractions(results: xr.DataTree, plan: Plan) -> dict[Index, Job]:
    paths, jobs = _paths(results, plan), {}
    for at in spread_over(list(plan.scenario.cells), MAX_CELLS) if "limit" in paths else []:
        starts = paths["limit"][at][:, 0].astype(float)
        if np.isfinite(starts).any():
            points = paths["run"][at][:, [0, *_stages(plan, at)]].astype(float)
            method = Retraction(plan.jobs[NOISY][at].key, starts, points)
            jobs[at] = plan.jobs["limit"][at].by(method)
    return jobs


def displacement(
    results: xr.DataTree, plan: Plan, outcomes: Outcomes
) -> tuple[xr.DataArray, xr.Dataset]:
    """Measure the run's displacement in the direction in which `limit` moves, at some stages.

    Return each replica's final displacement, and the estimates. Of those, `miss_of_<baseline>` is
    the length of the mean final error over that of the prediction, with an interval.
    """
    scenario, paths = plan.scenario, _paths(results, plan)
    moved = {}
    for name, path in paths.items():
        moves = {}
        for at, (job, arrays) in outcomes.items():
            points = arrays["points"] if name == "run" else path[at][:, [0, *_stages(plan, at)]]
            # A fresh run starts off the manifold. One that goes on has its own place on it.
            moves[at] = points[:, 1:] - (points if job.origin else paths["limit"][at])[:, :1]
        moved[name] = per_cell(scenario, moves, ("replica", "stage", "coordinate"))
    ends = {name: each.isel(stage=-1) for name, each in moved.items()}
    distance = length(ends["limit"]).where(lambda each: each > 1e-9)
    along = (moved["run"] * ends["limit"]).sum("coordinate", skipna=False) / distance
    # Label noise has no drift in Katzenberger's limit, so there `limit` is its own unit.
    own, unit = (
        distance.mean("replica"),
        length(ends.get("katzenberger", ends["limit"])).mean("replica"),
    )
    unit = unit.where(unit > 1e-3 * own, own)
    measured = along.isel(stage=-1) / unit
    estimates = named(measured=interval(measured), progress=interval(along))
    estimates["predicted"] = own / unit
    for name in list(moved)[1:]:
        errors = (ends["run"] - ends[name]) / length(ends[name]).mean("replica").where(
            lambda d: d > 1e-9
        )
        estimates.update(named(**{f"miss_of_{name}": _length_of_mean(errors)}))
        estimates[f"progress_of_{name}"] = length(moved[name]).mean("replica")
    times = {at: _times(plan, at)[_stages(plan, at)] for at in outcomes}
    curvatures = {
        at: np.fmax.reduce(each.arrays["curvatures"][:1]) for at, each in outcomes.items()
    }
    return measured, estimates.assign(
        stage_time=per_cell(scenario, times, ("stage",)),
        curvatures=per_cell(scenario, curvatures, ("eigenvalue",)),
    ).assign_attrs(quantity="displacement along the manifold")


def marks(curvatures: np.ndarray) -> np.ndarray:
    """Return a fixed number of the non-zero eigenvalues, from the least to the largest."""
    stiff = curvatures[curvatures > 1e-4 * curvatures.max()]
    return np.quantile(stiff, np.linspace(0, 1, _MARKS), method="nearest")


def _length_of_mean(vectors: xr.DataArray) -> xr.Dataset:
    """Return the length of the mean over replicas, with a conservative 95% interval.

    The mean lies within a radius of the true one, and so does its length. The radius is the length
    of the coordinates' half-widths, which covers at least 95% however they are correlated.
    """
    each = interval(vectors)
    size, radius = length(each["mean"]), length((each["high"] - each["low"]) / 2)
    return xr.Dataset({"mean": size, "low": (size - radius).clip(0), "high": size + radius})


def _paths(results: xr.DataTree, plan: Plan) -> dict[str, np.ndarray]:
    baselines = baselines_of(results)
    groups = {"run": results.to_dataset()}
    groups |= {name: baselines[name] for name in ("limit", "katzenberger") if name in baselines}
    found = {name: positions(runs, plan.scenario) for name, runs in groups.items()}
    return {name: each.values for name, each in found.items() if each is not None}


def _times(plan: Plan, at: Index) -> np.ndarray:
    return np.array(plan.footprints[plan.jobs["limit"][at]].timeline.times)


def _stages(plan: Plan, at: Index) -> list[int]:
    """Return the snapshots that are nearest to evenly spaced times."""
    times = _times(plan, at)
    return [
        int(abs(times - each).argmin())
        for each in np.linspace(times[0], times[-1], _STAGES + 1)[1:]
    ]
