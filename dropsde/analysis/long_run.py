"""Where did the run end up: how near each baseline, and how near the optimum of L + vR?"""

import xarray as xr

from dropsde.analysis import settled
from dropsde.analysis.decision import Decision
from dropsde.analysis.finding import (
    Analysis,
    Outcomes,
    finding,
    of_cells,
    per_cell,
    place,
    where_least,
)
from dropsde.analysis.optimum import IMPLEMENTS, Optimum
from dropsde.analysis.weights import final_positions, final_weights, length
from dropsde.results import NOISY
from dropsde.results.cells import CellStore
from dropsde.results.statistics import Estimate, final, healthy, interval, named, spread_over
from dropsde.results.tails import tail_interval, time_average
from dropsde.results.tree import CANNOT_TELL, NOT_JUDGED, baselines_of
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.support import unimplemented
from dropsde.scenario.sweep import Index

MAX_CELLS = 32
TOLERANCE, RESOLUTION = 0.1, 0.3
# Noise counts as fast where gamma is this many times the rate or the lr.
_FAST = 100
_TITLE = "Optimum of L + vR"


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
    estimates = {f"tail_{k}": tail_interval(each, skewed=k == "loss") for k, each in tails.items()}
    own = final_positions(runs, plan.scenario)
    for name, baseline in baselines_of(results).items():
        if own is not None and (other := final_positions(baseline, plan.scenario)) is not None:
            estimates[f"distance_to_{name}"] = interval(length(own - other) / length(other))

    optima = {at: each.arrays for at, each in outcomes.items() if "least" in each.arrays}
    if not optima:
        verdict = "No optimum of L + vR is known for these settings, or it is too costly to find."
        return finding(named(**estimates), _TITLE, NOT_JUDGED, verdict)
    scenario = plan.scenario
    least, distance = (
        per_cell(scenario, {at: each[name] for at, each in optima.items()}, ("replica",)).pad(
            replica=(0, scenario.replicas - len(next(iter(optima.values()))[name]))
        )
        for name in ("least", "distance")
    )
    excess = time_average(tails["objective"]) / least.where(least > 0) - 1
    estimates |= {
        "optimum": interval(least),
        "excess": interval(excess),
        "distance_to_optimum": interval(distance),
    }
    return finding(named(**estimates), _TITLE, *_verdict(excess, results, scenario))


def _verdict(excess: xr.DataArray, results: xr.DataTree, scenario: Scenario) -> tuple[str, str]:
    """Judge the cells that the theory is about: those with fast noise that have settled."""
    drift = settled.decide(settled.drifts(results), scenario)
    at_rest = drift.resolved.all("quantity") & ~settled.too_short(results, scenario)
    applies = at_rest & (of_cells(scenario, _is_fast) == 1)
    decision = Decision.over_replicas(excess.where(applies), TOLERANCE, RESOLUTION)
    if not decision.distinct:
        verdict = "A run reaches the least L + vR only once it has settled under fast noise."
        if (estimates := interval(excess))["mean"].notnull().any():
            best = where_least(estimates["mean"])
            above = Estimate.at(estimates, best).as_percent()
            verdict += f" Here it comes within {above}{place(scenario, best)}."
        return NOT_JUDGED, verdict
    worst = (
        f"L + vR is {decision.at_worst.as_percent()} above its least value"
        f"{place(scenario, decision.worst)}"
    )
    if decision.alarm:
        step = scenario.cells[decision.worst].dynamics.step_key
        remedy = f"The weights jitter around it, and less so at a smaller dynamics.{step}."
        return "differs", f"The run has settled under fast noise, but {worst}. {remedy}"
    if not decision.agrees:
        return CANNOT_TELL, f"Cannot tell: {worst}. Raise replicas."
    return "pass", f"Fast noise settles near the optimum of L + vR. At worst, {worst}."


def _is_fast(cell: Cell) -> bool:
    return cell.noise.decay_rate >= _FAST * cell.dynamics.drift_speed


ANALYSIS = Analysis(judge, experiments)
