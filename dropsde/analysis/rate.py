"""Does the noise regularize as fast as the slow flow predicts, with no fitted number?"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import xarray as xr

from dropsde.analysis.decision import Decision
from dropsde.analysis.displacement import displacement, marks, retractions
from dropsde.analysis.finding import (
    SMALL_VARIANCE,
    Analysis,
    Outcomes,
    finding,
    of_cells,
    per_cell,
    place,
    strongest,
)
from dropsde.registry import PROBES
from dropsde.results import NOISY
from dropsde.results.cells import Arrays, CellStore
from dropsde.results.statistics import interval, named
from dropsde.results.thinning import spread_over
from dropsde.results.tree import CANNOT_TELL, NOT_JUDGED, baselines_of
from dropsde.runner.job import Job, Method
from dropsde.runner.plan import Plan
from dropsde.scenario.grid import Index

MAX_CELLS = 24
# A rate needs some decay to be measured from.
_LEAST_E_FOLDINGS = 0.1
TOLERANCE, RESOLUTION = 0.1, 0.5
_TITLE = "Regularization rate"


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
    # Stronger noise cannot be judged, so it is probed only where there is no other.
    jobs = {at: job for at, job in jobs.items() if strongest(job.cell) <= SMALL_VARIANCE} or jobs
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
    measured, estimates = (
        displacement(results, plan, outcomes) if has_limit else _probed(plan, outcomes)
    )
    scenario, apart = plan.scenario, estimates.attrs.pop("experiment", "")
    ratios = measured / estimates["predicted"].where(estimates["predicted"] != 0)
    if estimates["predicted"].isnull().all():
        verdict = "Theory predicts no drift along the manifold under this noise."
        return finding(estimates, _TITLE, NOT_JUDGED, verdict)
    judged = of_cells(scenario, strongest) <= SMALL_VARIANCE
    if "e_foldings" in estimates:
        judged &= estimates["e_foldings"] >= _LEAST_E_FOLDINGS
    decision = Decision.over_replicas(ratios.where(judged) - 1, TOLERANCE, RESOLUTION)
    if not decision.distinct:
        verdict = (
            f"The predicted rate holds for v up to {SMALL_VARIANCE}, and shows only in a run that "
            f"is long enough. To test it, lower the noise or lengthen the run.{apart}"
        )
        return finding(estimates, _TITLE, NOT_JUDGED, verdict)

    vague = int((decision.mean.notnull() & ~decision.resolved).sum())
    if decision.resolved.any() and not decision.alarm:
        decision = replace(decision, mean=decision.mean.where(decision.resolved))
    quantity = estimates.attrs["quantity"]
    worst = f"{decision.at_worst.times(1, plus=1)} times the predicted one"
    worst += place(scenario, decision.worst)
    if decision.alarm:
        return finding(estimates, _TITLE, "differs", f"The {quantity} is {worst}.{apart}")
    if not decision.agrees:
        verdict = f"Cannot tell: the {quantity} is {worst}. Raise replicas.{apart}"
        return finding(estimates, _TITLE, CANNOT_TELL, verdict)
    verdict = f"Under weak noise, the {quantity} agrees with theory. At worst it is {worst}."
    verdict += f" Cells with too wide an interval to tell: {vague}." * (vague > 0)
    if unjudged := int((ratios.notnull().any("replica") & ~judged).sum()):
        verdict += f" Cells left out, as too short or too noisy for the theory: {unjudged}."
    return finding(estimates, _TITLE, "pass", verdict + apart)


def _probed(plan: Plan, outcomes: Outcomes) -> tuple[xr.DataArray, xr.Dataset]:
    """Return each replica's rate, and the estimates."""
    scenario = plan.scenario
    probes = {at: cast(Probe, job.method).rates(arrays) for at, (job, arrays) in outcomes.items()}
    measured = per_cell(scenario, {at: each.measured for at, each in probes.items()}, ("replica",))
    curvatures = {at: marks(each.curvatures) for at, each in probes.items()}
    first = next(iter(probes.values()))
    return measured, (
        named(measured=interval(measured))
        .assign(
            predicted=per_cell(scenario, {at: each.predicted for at, each in probes.items()}),
            e_foldings=per_cell(scenario, {at: each.e_foldings for at, each in probes.items()}),
            curvatures=per_cell(scenario, curvatures, ("eigenvalue",)),
        )
        .assign_attrs(quantity=first.quantity, experiment=f" {first.experiment}")
    )


ANALYSIS = Analysis(judge, experiments)
