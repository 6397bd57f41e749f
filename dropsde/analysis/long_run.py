"""Where did the run end up: how near each baseline, and how near the optimum of L + vR?"""

import numpy as np
import torch
import xarray as xr
from scipy import optimize
from threadpoolctl import threadpool_limits

from dropsde.analysis.finding import (
    Status,
    finding,
    named,
    per_cell,
    place,
    where_least,
)
from dropsde.analysis.weights import final_positions, final_weights, length
from dropsde.engines.batch import Batch
from dropsde.results import NOISY
from dropsde.results.statistics import final, healthy, interval
from dropsde.results.tails import tail_interval, time_average
from dropsde.results.thinning import spread_over
from dropsde.results.tree import baselines_of
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan, Task
from dropsde.scenario.grid import Index

MAX_CELLS, MAX_REPLICAS = 32, 8
_ITERATIONS = 200
_MAX_WORK = 300_000
_CLOSE = 0.1


def long_run(results: xr.DataTree, plan: Plan) -> xr.Dataset | None:
    """Averages over the last half of the run, and distances at its end relative to the norm.

    `excess` is L + vR over its optimum, less 1. Without a closed form that optimum is the local
    one which L-BFGS reaches from the run's end.
    """
    runs = results.to_dataset()
    loss, regularizer, penalty = (
        healthy(runs, name) for name in ("loss", "regularizer", "penalty")
    )
    if final(loss).isnull().all():
        return None
    tails = {"loss": loss, "regularizer": regularizer, "objective": loss + penalty}
    estimates = {f"tail_{name}": tail_interval(values) for name, values in tails.items()}
    own = final_positions(runs)
    for name, baseline in baselines_of(results).items():
        if own is not None and (other := final_positions(baseline)) is not None:
            estimates[f"distance_to_{name}"] = interval(length(own - other) / length(other))

    optima = _optima(runs, plan)
    verdict = ""
    status: Status = "note"
    if optima:
        least, distance = (
            per_cell(plan.scenario, {at: pair[k] for at, pair in optima.items()}, ("replica",))
            for k in (0, 1)
        )
        excess = time_average(tails["objective"]) / least.where(least > 0) - 1
        estimates |= {
            "optimum": interval(least),
            "excess": interval(excess),
            "distance_to_optimum": interval(distance),
        }
        if (mean := estimates["excess"]["mean"]).notnull().any():
            near, best = int((mean <= _CLOSE).sum()), where_least(mean)
            status = "pass" if near == mean.count() else "differs"
            verdict = (
                f"L + vR is within {_CLOSE:.0%} of its optimum in {near} of {int(mean.count())} "
                "cells; "
                f"the least excess is {float(mean[best]):.1%}{place(plan.scenario, best)}. "
            )
    return finding(named(**estimates), "Long run", status, (verdict + _nearest(estimates)).strip())


def _nearest(estimates: dict[str, xr.Dataset]) -> str:
    distances = {
        name.removeprefix("distance_to_"): each["mean"].values.ravel()
        for name, each in estimates.items()
        if name.startswith("distance_to_") and name != "distance_to_optimum"
    }
    if len(distances) < 2:
        tail = estimates["tail_objective"]["mean"]
        return f"Over the last half of the run, L + vR is at least {float(tail.min()):.4g}."
    table = np.array(list(distances.values()))
    nearest = np.nan_to_num(table, nan=np.inf).argmin(0)[np.isfinite(table).any(0)]
    counts = zip(distances, np.bincount(nearest, minlength=len(table)), strict=True)
    listed = ", ".join(f"{count} {name}" for name, count in counts if count)
    return f"Cells by their nearest baseline: {listed}."


def _optima(runs: xr.Dataset, plan: Plan) -> dict[Index, np.ndarray]:
    """For each cell that has them, (2, replica): the least L + vR, and the distance to it."""
    jobs = {at: job for at, job in plan.jobs[NOISY].items() if job.cell.noise.variance > 0}
    places = {jobs[at]: at for at in spread_over(list(jobs), MAX_CELLS)}
    found: dict[Job, np.ndarray] = {}
    for task in plan.batched(
        dict.fromkeys(places, tuple(range(min(MAX_REPLICAS, plan.scenario.replicas))))
    ):
        if (optima := _optima_of(task, runs, places)) is not None:
            for job, values in zip(task.jobs, optima.swapaxes(0, 1), strict=True):
                found.setdefault(job, np.full((2, plan.scenario.replicas), np.nan))[
                    :, task.replicas
                ] = values
    return {at: found[job] for at, job in jobs.items() if job in found}


def _optima_of(task: Task, runs: xr.Dataset, places: dict[Job, Index]) -> np.ndarray | None:
    cells = [job.cell.model_copy(update={"precision": "float64"}) for job in task.jobs]
    batch = Batch(cells, task.replicas, "cpu", [cell.noise.variance for cell in cells])
    model, variance = batch.model, batch.variance
    stored = [final_weights(runs, places[job], model) for job in task.jobs]
    if variance is None or stored[0] is None or cells[0].max_norm:
        return None
    ends = model.tensor(np.array(stored)[:, task.replicas])
    finite = ends.isfinite().all(-1)
    ends = torch.where(finite[..., None], ends, model.initial_weights())
    if (optimum := model.closed_form_optimum(ends, variance)) is None:
        if model.size * (model.examples or 1) > _MAX_WORK:
            return None
        optimum = _minimise(batch, ends, variance)
    return torch.stack(optimum).where(finite, torch.nan).numpy()


def _minimise(
    batch: Batch, start: torch.Tensor, variance: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """All paths as one problem, each scaled to its own size: they do not interact."""
    model, silence = batch.model, start.new_zeros((1, 1, 1, batch.model.width))

    def objective(weights: torch.Tensor) -> torch.Tensor:
        return model.loss(
            weights, silence.expand(*start.shape[:2], 1, -1)
        ) + variance * model.energies(weights).sum(-1)

    scale = 1 / objective(start).clamp_min(1e-100)

    def value_and_slope(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(flat).view(start.shape)
        slope = model.gradient(weights, silence.expand(*start.shape[:2], 1, -1), None, variance)
        return float((scale * objective(weights)).sum()), (scale[..., None] * slope).numpy().ravel()

    options = {"maxiter": _ITERATIONS, "maxfun": 2 * _ITERATIONS, "ftol": 1e-6}
    # Two pools of spinning threads, torch's and BLAS's, would slow each other tenfold.
    with threadpool_limits(1, "blas"):
        solved = optimize.minimize(
            value_and_slope, start.numpy().ravel(), jac=True, method="L-BFGS-B", options=options
        )
    best = torch.tensor(solved.x).view(start.shape)
    return objective(best), (best - start).norm(dim=-1) / best.norm(dim=-1)
