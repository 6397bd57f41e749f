"""Has each cell stopped drifting?"""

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
from dropsde.results.statistics import final, healthy, interval
from dropsde.results.tails import elapsed, snapshots_in_tail, time_average
from dropsde.runner.plan import Plan

TOLERANCE = 0.02


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    """Each drift is the mean over the last quarter less that over the third, relative to its size.

    `slow_times` is rate * v * duration. Noise needs several to have its full effect.
    """
    runs, scenario = results.to_dataset(), plan.scenario
    regularizer, loss = healthy(runs, "regularizer"), healthy(runs, "loss")
    if final(loss).isnull().all():
        return None
    rates = per_cell(scenario, {at: cell.slow_rate for at, cell in scenario.cells.items()})
    slow_times = rates * elapsed(runs).max("snapshot")
    if (snapshots_in_tail(loss) < 2).any():
        verdict = "Too few snapshots in the last half to tell. Raise record.points."
        return finding(xr.Dataset({"slow_times": slow_times}), "Settled", "note", verdict)

    objective = loss + healthy(runs, "penalty")
    drifts, moving = {}, []
    for name, values in {"regularizer": regularizer, "objective": objective}.items():
        # A loss on its way to zero has settled once it is negligible.
        size = (abs(time_average(values)) + 1e-3 * abs(values.isel(snapshot=0, drop=True))).mean(
            "replica"
        )
        drift = interval((time_average(values, 0.75, 1) - time_average(values, 0.5, 0.75)) / size)
        by_chance = (drift["low"] < 0) & (drift["high"] > 0)
        moving.append(abs(drift["mean"]).where(~by_chance, 0))
        drifts[f"{name}_drift"] = drift
    largest = xr.concat(moving, "quantity").max("quantity")
    size = xr.concat([abs(drift["mean"]) for drift in drifts.values()], "quantity").max("quantity")
    # Noise that has not yet forgotten its start can hold a run still without its having settled.
    decay_rates = per_cell(
        scenario, {at: cell.noise.decay_rate for at, cell in scenario.cells.items()}
    )
    frozen = (decay_rates * elapsed(runs).max("snapshot") < 3) & (rates * decay_rates > 0)
    unsettled = (largest > TOLERANCE) | frozen
    estimates = named(**drifts).assign(
        slow_times=slow_times, settled=(~unsettled).where(unsettled | (size <= TOLERANCE))
    )

    covered = (
        f" The runs cover {float(slow_times.min()):.4g} to {float(slow_times.max()):.4g} slow "
        "times."
    )
    if slow_times.min() == slow_times.max():
        covered = (
            f" The run covers {float(slow_times.max()):.4g} slow times." if slow_times.max() else ""
        )
    seen = float(size.max())
    if not unsettled.any() and seen > TOLERANCE:
        verdict = (
            f"Cannot tell: drifts of up to {seen:.0%} are within their errors. Raise "
            f"replicas.{covered}"
        )
        return finding(estimates, "Settled", "note", verdict)
    if not unsettled.any():
        verdict = f"No drift above {TOLERANCE:.0%} is seen over the last half of the run.{covered}"
        return finding(estimates, "Settled", "pass", verdict)
    worst = where_least(-largest.fillna(0).where(unsettled))
    cause = (
        f"drifts by {float(largest[worst]):.0%}"
        if largest[worst] > TOLERANCE
        else "is shorter than three correlation times (3 / gamma)"
    )
    verdict = (
        f"{int(unsettled.sum())} of {unsettled.size} cells have not settled: the "
        f"run{place(scenario, worst)} {cause}.{covered} "
        f"Raise dynamics.{scenario.cells[worst].dynamics.length_key} if you want the long-run "
        "state."
    )
    return finding(estimates, "Settled", "warn", verdict)


ANALYSIS = Analysis(judge)
