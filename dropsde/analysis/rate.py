"""Does the noise regularize as fast as the slow flow predicts? The prediction has no fitted number."""

import numpy as np
import torch
import xarray as xr

from dropsde.analysis.equalization_probe import can_probe, probe
from dropsde.analysis.finding import finding, named, per_cell, place, spread_over, where_least
from dropsde.analysis.weights import length, positions
from dropsde.models.base import build_model
from dropsde.results import NOISY
from dropsde.results.statistics import final, interval
from dropsde.results.tree import baselines_of
from dropsde.runner.plan import Plan
from dropsde.theory.slow_flow import derivatives

MAX_CELLS, MAX_REPLICAS = 24, 32
# The theory is first order in v, and a rate needs some decay to be measured from.
SMALL_VARIANCE, _LEAST_E_FOLDINGS = 0.1, 0.1
TOLERANCE = 0.1
_MARKS = 12


def regularization_rate(results: xr.DataTree, plan: Plan) -> xr.Dataset | None:
    """`measured` and `predicted` rates, relative to that of noise which is infinitely fast."""
    has_limit = "limit" in baselines_of(results)
    estimates = _displacement(results, plan) if has_limit else _equalization(plan)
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
        f"The {estimates.attrs['quantity']} matches theory, within its error or {TOLERANCE:.0%}, in "
        f"{int((judged & ~misses).sum())} of the {int(judged.sum())} cells with small noise and a long enough run. "
        f"The furthest is {float(measured[worst]):.3g} against {float(predicted[worst]):.3g}{place(scenario, worst)}."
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
                {at: _marks(each.curvatures) for at, each in probes.items()},
                ("eigenvalue",),
            ),
        )
        .assign_attrs(quantity="norm-equalization rate")
    )


def _displacement(results: xr.DataTree, plan: Plan) -> xr.Dataset | None:
    """How far the run got in the direction in which `limit` moves.

    `miss_of_<baseline>` is the length of the mean error over that of the predicted displacement.
    """
    baselines = baselines_of(results)
    own, limit = positions(results.to_dataset()), positions(baselines["limit"])
    if own is None or limit is None:
        return None
    start = limit.isel(snapshot=0, drop=True)
    moved, predicted = final(own) - start, {"limit": final(limit) - start}
    if "katzenberger" in baselines and (other := positions(baselines["katzenberger"])) is not None:
        predicted["katzenberger"] = final(other) - start
    distance = length(predicted["limit"])
    distance = distance.where(distance > 1e-9 * length(start))
    unit = length(predicted.get("katzenberger", predicted["limit"])).mean("replica")
    along = (moved * predicted["limit"]).sum("coordinate", skipna=False) / distance
    estimates = named(measured=interval(along / unit))
    estimates["predicted"] = distance.mean("replica") / unit
    for name, expected in predicted.items():
        estimates[f"miss_of_{name}"] = length((moved - expected).mean("replica")) / length(
            expected
        ).mean("replica")

    curvatures = {}
    for at in spread_over(list(plan.scenario.cells), MAX_CELLS):
        cell = plan.jobs["limit"][at].cell
        model = build_model(cell, [0])
        point = model.tensor(start.values[at][0, : model.size]).view(1, 1, -1)
        if point.isfinite().all() and point.shape[-1] == model.size:
            spectrum = torch.linalg.eigvalsh(derivatives(model.loss, point, model.width)[0])
            curvatures[at] = _marks(cell.dynamics.speed * spectrum.numpy().ravel())
    if curvatures:
        estimates["curvatures"] = per_cell(plan.scenario, curvatures, ("eigenvalue",))
    return estimates.assign_attrs(quantity="displacement along the manifold")


def _marks(curvatures: np.ndarray) -> np.ndarray:
    """A fixed number of the non-zero eigenvalues, from the least to the largest."""
    stiff = curvatures[curvatures > 1e-4 * curvatures.max()]
    return np.quantile(stiff, np.linspace(0, 1, _MARKS), method="nearest")
