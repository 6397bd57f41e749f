"""Where did the run end up: how near each baseline, and how near the optimum of L + vR?"""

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
from dropsde.analysis.optimum import IMPLEMENTS, Optimum
from dropsde.analysis.weights import final_positions, final_weights, length
from dropsde.results import NOISY
from dropsde.results.cells import CellStore
from dropsde.results.statistics import final, healthy, interval
from dropsde.results.tails import tail_interval, time_average
from dropsde.results.thinning import spread_over
from dropsde.results.tree import baselines_of
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from dropsde.scenario.grid import Index
from dropsde.scenario.support import unimplemented

MAX_CELLS = 32
_CLOSE = 0.1


def experiments(results: xr.DataTree, plan: Plan, store: CellStore) -> dict[Index, Job]:
    runs, chosen = results.to_dataset(), {}
    jobs = {at: job for at, job in plan.jobs[NOISY].items() if job.cell.noise.variance > 0}
    for at in spread_over(list(jobs), MAX_CELLS):
        job, footprint = jobs[at], plan.footprints[jobs[at]]
        if footprint.has_buffers or unimplemented(job.cell, *IMPLEMENTS):
            continue
        if (ends := final_weights(runs, at, job.cell, footprint)) is not None:
            chosen[job] = job.by(Optimum(ends))
    return {at: chosen[job] for at, job in jobs.items() if job in chosen}


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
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
    own = final_positions(runs, plan.scenario)
    for name, baseline in baselines_of(results).items():
        if own is not None and (other := final_positions(baseline, plan.scenario)) is not None:
            estimates[f"distance_to_{name}"] = interval(length(own - other) / length(other))

    verdict, status = "", "note"
    if optima := {at: each.arrays for at, each in outcomes.items() if "least" in each.arrays}:
        least, distance = (
            per_cell(
                plan.scenario, {at: each[name] for at, each in optima.items()}, ("replica",)
            ).pad(replica=(0, plan.scenario.replicas - len(next(iter(optima.values()))[name])))
            for name in ("least", "distance")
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


ANALYSIS = Analysis(judge, experiments)
