"""How far a run has moved along the zero-loss manifold, beside how far the slow flow has."""

import numpy as np
import torch
import xarray as xr

from dropsde.analysis.finding import named, per_cell
from dropsde.analysis.weights import length, positions
from dropsde.models.base import build_model
from dropsde.results.statistics import interval
from dropsde.results.thinning import spread_over
from dropsde.results.tree import baselines_of
from dropsde.runner.plan import Plan
from dropsde.runner.slow_flow import manifold_at
from dropsde.scenario.grid import Index
from dropsde.theory.slow_flow import derivatives

MAX_CELLS = 24
_STAGES, _MARKS = 8, 12


def displacement(results: xr.DataTree, plan: Plan) -> xr.Dataset | None:
    """The run's displacement in the direction in which `limit` moves, at some stages of the run.

    The weights also jitter across the manifold, so they are first brought back onto it.
    `miss_of_<baseline>` is the length of the mean final error over that of the prediction.
    """
    scenario, baselines = plan.scenario, baselines_of(results)
    groups = {"run": results.to_dataset()} | {
        k: baselines[k] for k in ("limit", "katzenberger") if k in baselines
    }
    paths = {
        name: each.values for name, runs in groups.items() if (each := positions(runs)) is not None
    }
    if not paths.keys() >= {"run", "limit"}:
        return None
    moves: dict[str, dict[Index, np.ndarray]] = {name: {} for name in paths}
    times, curvatures = {}, {}
    for at in spread_over(list(scenario.cells), MAX_CELLS):
        job = plan.jobs["limit"][at]
        model, all_times = (
            build_model(job.cell, range(scenario.replicas)),
            np.array(plan.footprints[job].schedule.times),
        )
        stages = [
            abs(all_times - time).argmin()
            for time in np.linspace(0, all_times[-1], _STAGES + 1)[1:]
        ]
        own = {name: path[at].swapaxes(0, 1).astype(float) for name, path in paths.items()}
        start, size = own["limit"][:1], model.size
        if not (usable := np.isfinite(start[0]).all(-1)).any():
            continue
        point = model.tensor(np.nan_to_num(start[..., :size]))
        manifold = manifold_at(model, point)
        for stage in set(stages):
            weights = model.tensor(own["run"][stage, None, :, :size])
            own["run"][stage, :, :size] = manifold.retract(manifold.retract(weights))[0].numpy()
        for name, path in own.items():
            moves[name][at] = path[stages] - start
        hessian = derivatives(model.loss, point, model.width)[0][0, usable.argmax()]
        curvatures[at] = marks(job.cell.dynamics.speed * torch.linalg.eigvalsh(hessian).numpy())
        times[at] = all_times[stages]
    if not times:
        return None

    moved = {
        name: per_cell(scenario, each, ("stage", "replica", "coordinate"))
        for name, each in moves.items()
    }
    ends = {name: each.isel(stage=-1) for name, each in moved.items()}
    distance = length(ends["limit"]).where(lambda each: each > 1e-9)
    along = (moved["run"] * ends["limit"]).sum("coordinate", skipna=False) / distance
    unit = length(ends.get("katzenberger", ends["limit"])).mean("replica")
    estimates = named(measured=interval(along.isel(stage=-1) / unit), progress=interval(along))
    estimates["predicted"] = distance.mean("replica") / unit
    for name in list(moved)[1:]:
        miss = length((ends["run"] - ends[name]).mean("replica"))
        estimates[f"miss_of_{name}"] = miss / length(ends[name]).mean("replica")
        estimates[f"progress_of_{name}"] = length(moved[name]).mean("replica")
    return estimates.assign(
        stage_time=per_cell(scenario, times, ("stage",)),
        curvatures=per_cell(scenario, curvatures, ("eigenvalue",)),
    ).assign_attrs(quantity="displacement along the manifold")


def marks(curvatures: np.ndarray) -> np.ndarray:
    """A fixed number of the non-zero eigenvalues, from the least to the largest."""
    stiff = curvatures[curvatures > 1e-4 * curvatures.max()]
    return np.quantile(stiff, np.linspace(0, 1, _MARKS), method="nearest")
