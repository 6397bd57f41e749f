"""Does the noise regularize as fast as the slow flow predicts, with no fitted number?"""

import xarray as xr

from dropsde.analysis.displacement import displacement, marks
from dropsde.analysis.equalization_probe import can_probe, probe
from dropsde.analysis.finding import finding, named, per_cell, place, where_least
from dropsde.results import NOISY
from dropsde.results.statistics import interval
from dropsde.results.thinning import spread_over
from dropsde.results.tree import baselines_of
from dropsde.runner.plan import Plan

MAX_CELLS, MAX_REPLICAS = 24, 32
# The theory is first order in v, and a rate needs some decay to be measured from.
SMALL_VARIANCE, _LEAST_E_FOLDINGS = 0.1, 0.1
TOLERANCE = 0.1


def regularization_rate(results: xr.DataTree, plan: Plan) -> xr.Dataset | None:
    """`measured` and `predicted` rates, relative to that of noise which is infinitely fast."""
    has_limit = "limit" in baselines_of(results)
    estimates = displacement(results, plan) if has_limit else _equalization(plan)
    if estimates is None:
        return None
    scenario = plan.scenario
    variance = per_cell(scenario, {at: cell.noise.variance for at, cell in scenario.cells.items()})
    measured, predicted = estimates["measured"], estimates["predicted"]
    judged = (variance <= SMALL_VARIANCE) & measured.notnull()
    if "e_foldings" in estimates:
        judged &= estimates["e_foldings"] >= _LEAST_E_FOLDINGS
    if not judged.any():
        verdict = (
            f"Not judged: the prediction needs a variance of at most {SMALL_VARIANCE} and a run "
            "long enough to show a rate. Lower the noise, or lengthen the run."
        )
        return finding(estimates, "Regularization rate", "note", verdict)

    error = abs(measured / predicted - 1).where(judged)
    covered = (estimates["measured_low"] <= predicted) & (predicted <= estimates["measured_high"])
    misses = (error > TOLERANCE) & ~covered
    worst = where_least(-error.where(misses) if misses.any() else -error)
    verdict = (
        f"The {estimates.attrs['quantity']} matches theory, within its error or {TOLERANCE:.0%}, "
        "in "
        f"{int((judged & ~misses).sum())} of the {int(judged.sum())} cells with small noise and a "
        "long enough run. "
        f"The furthest is {float(measured[worst]):.3g} against "
        f"{float(predicted[worst]):.3g}{place(scenario, worst)}."
    )
    return finding(estimates, "Regularization rate", "differs" if misses.any() else "pass", verdict)


def _equalization(plan: Plan) -> xr.Dataset | None:
    jobs = {at: job for at, job in plan.jobs[NOISY].items() if can_probe(job.cell)}
    replicas = min(plan.scenario.replicas, MAX_REPLICAS)
    by_job = {
        job: probe(job.cell, replicas)
        for job in spread_over(list(dict.fromkeys(jobs.values())), MAX_CELLS)
    }
    probes = {at: by_job[job] for at, job in jobs.items() if job in by_job}
    if not probes:
        return None
    scenario = plan.scenario
    measured = per_cell(scenario, {at: each.measured for at, each in probes.items()}, ("replica",))
    return (
        named(measured=interval(measured))
        .assign(
            predicted=per_cell(scenario, {at: each.predicted for at, each in probes.items()}),
            e_foldings=per_cell(scenario, {at: each.e_foldings for at, each in probes.items()}),
            curvatures=per_cell(
                scenario,
                {at: marks(each.curvatures) for at, each in probes.items()},
                ("eigenvalue",),
            ),
        )
        .assign_attrs(quantity="norm-equalization rate")
    )
