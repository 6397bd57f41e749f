"""Does the noise regularize as fast as the slow flow predicts, with no fitted number?"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import cast

import numpy as np
import xarray as xr

from dropsde.analysis.displacement import displacement, marks, retractions
from dropsde.analysis.finding import (
    Analysis,
    Outcomes,
    finding,
    named,
    per_cell,
    place,
    where_least,
)
from dropsde.registry import PROBES
from dropsde.results import NOISY
from dropsde.results.cells import Arrays, CellStore
from dropsde.results.statistics import interval
from dropsde.results.thinning import spread_over
from dropsde.results.tree import baselines_of
from dropsde.runner.job import Job, Method
from dropsde.runner.plan import Plan
from dropsde.scenario.grid import Index

MAX_CELLS = 24
# The theory is first order in v, and a rate needs some decay to be measured from.
SMALL_VARIANCE, _LEAST_E_FOLDINGS = 0.1, 0.1
TOLERANCE = 0.1


@dataclass(frozen=True)
class Rates:
    """What a probe found. Rates are relative to that of the averaged flow."""

    quantity: str
    experiment: str  # a sentence that says what was measured
    measured: np.ndarray  # (replica)
    predicted: float
    e_foldings: float
    curvatures: np.ndarray


@dataclass(frozen=True)
class Probe(Method):
    """An experiment of a model family's own, which measures a rate that its theory predicts."""

    most_replicas = 32

    @abstractmethod
    def rates(self, arrays: Arrays) -> Rates:
        """Read the rates off the experiment's stored arrays."""


def experiments(results: xr.DataTree, plan: Plan, store: CellStore) -> dict[Index, Job]:
    if "limit" in baselines_of(results):
        return retractions(results, plan)
    jobs = {at: job for at, job in plan.jobs[NOISY].items() if job.cell.model.kind in PROBES}
    probes = {
        job: PROBES[job.cell.model.kind](job, plan.footprints[job].schedule)
        for job in spread_over(list(dict.fromkeys(jobs.values())), MAX_CELLS)
    }
    return {at: probes[job] for at, job in jobs.items() if probes.get(job)}


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    """`measured` and `predicted` are rates, relative to that of infinitely fast noise."""
    if not outcomes:
        return None
    has_limit = "limit" in baselines_of(results)
    estimates = displacement(results, plan, outcomes) if has_limit else _probed(plan, outcomes)
    scenario, apart = plan.scenario, estimates.attrs.pop("experiment", "")
    variance = per_cell(
        scenario,
        {
            at: max(noise.variance for noise in cell.noises.values())
            for at, cell in scenario.cells.items()
        },
    )
    measured, predicted = estimates["measured"], estimates["predicted"]
    judged = (variance <= SMALL_VARIANCE) & measured.notnull()
    if "e_foldings" in estimates:
        judged &= estimates["e_foldings"] >= _LEAST_E_FOLDINGS
    if predicted.isnull().all():
        verdict = "Not judged: theory predicts no drift along the manifold under this noise."
        return finding(estimates, "Regularization rate", "note", verdict)
    if not judged.any():
        verdict = (
            f"Not judged: the prediction needs a variance of at most {SMALL_VARIANCE} and a run "
            f"long enough to show a rate. Lower the noise, or lengthen the run.{apart}"
        )
        return finding(estimates, "Regularization rate", "note", verdict)

    error = abs(measured / predicted - 1).where(judged)
    covered = (estimates["measured_low"] <= predicted) & (predicted <= estimates["measured_high"])
    is_vague = estimates["measured_high"] - estimates["measured_low"] > abs(predicted)
    if not (judged := judged & ~(covered & is_vague & (error > TOLERANCE))).any():
        verdict = (
            f"Cannot tell: the interval is wider than the predicted rate. Raise replicas.{apart}"
        )
        return finding(estimates, "Regularization rate", "note", verdict)
    error = error.where(judged)
    misses = (error > TOLERANCE) & ~covered
    worst = where_least(-error.where(misses) if misses.any() else -error)
    verdict = (
        f"The {estimates.attrs['quantity']} matches theory, within its error or {TOLERANCE:.0%}, "
        "in "
        f"{int((judged & ~misses).sum())} of the {int(judged.sum())} cells with small noise and a "
        "long enough run. "
        f"The furthest is {float(measured[worst]):.3g} against "
        f"{float(predicted[worst]):.3g}{place(scenario, worst)}.{apart}"
    )
    return finding(estimates, "Regularization rate", "differs" if misses.any() else "pass", verdict)


def _probed(plan: Plan, outcomes: Outcomes) -> xr.Dataset:
    scenario = plan.scenario
    probes = {at: cast(Probe, job.method).rates(arrays) for at, (job, arrays) in outcomes.items()}
    measured = per_cell(scenario, {at: each.measured for at, each in probes.items()}, ("replica",))
    curvatures = {at: marks(each.curvatures) for at, each in probes.items()}
    first = next(iter(probes.values()))
    return (
        named(measured=interval(measured))
        .assign(
            predicted=per_cell(scenario, {at: each.predicted for at, each in probes.items()}),
            e_foldings=per_cell(scenario, {at: each.e_foldings for at, each in probes.items()}),
            curvatures=per_cell(scenario, curvatures, ("eigenvalue",)),
        )
        .assign_attrs(quantity=first.quantity, experiment=f" {first.experiment}")
    )


ANALYSIS = Analysis(judge, experiments)
