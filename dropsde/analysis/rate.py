"""Does the noise regularize as fast as the slow flow predicts, with no fitted number?"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import xarray as xr

from dropsde.analysis.decision import Decision
from dropsde.analysis.displacement import displacement, marks, retractions
from dropsde.analysis.finding import (
    Analysis,
    Outcomes,
    finding,
    of_cells,
    per_cell,
    place,
    strongest,
    where_least,
)
from dropsde.registry import MODELS, load
from dropsde.results import NOISY
from dropsde.results.cells import Arrays, CellStore
from dropsde.results.statistics import Estimate, interval, named, spread_over
from dropsde.results.tree import CANNOT_TELL, NOT_JUDGED, baselines_of, flagged
from dropsde.runner.baselines.ranges import MAX_VARIANCE
from dropsde.runner.job import Job, Method
from dropsde.runner.plan import Plan
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.sweep import Index
from dropsde.scenario.timeline import Timeline

MAX_CELLS = 24
# A rate needs some decay to be measured from.
_LEAST_E_FOLDINGS = 0.1
TOLERANCE, RESOLUTION = 0.1, 0.5
_TITLE = "Regularization rate"


@dataclass(frozen=True)
class Rates:
    """What a probe found. Rates are relative to that of the averaged flow."""

    quantity: str
    measured: np.ndarray  # (replica)
    predicted: float
    e_foldings: float
    curvatures: np.ndarray


@dataclass(frozen=True)
class Probe(Method):
    """An experiment of a model family's own, which measures a rate that its theory predicts."""

    most_replicas = 32

    @abstractmethod
    def doubt(self, job: Job) -> str | None:
        """Say why the predicted rate is flagged, if it is."""

    @abstractmethod
    def rates(self, arrays: Arrays) -> Rates:
        """Read the rates off the experiment's stored arrays."""


def doubt(cell: Cell) -> str | None:
    """Say why the rate that a model family's own probe predicts for a cell will be flagged."""
    if not (make_probe := MODELS[cell.model.kind].probe):
        return None
    probe = load(make_probe)(Job(cell), Timeline.of(cell, None))
    return probe and cast(Probe, probe.method).doubt(probe)


def experiments(results: xr.DataTree, plan: Plan, store: CellStore) -> dict[Index, Job]:
    if "limit" in baselines_of(results):
        return retractions(results, plan)
    makers = {kind: model.probe for kind, model in MODELS.items() if model.probe}
    jobs = {at: job for at, job in plan.jobs[NOISY].items() if job.cell.model.kind in makers}
    # Stronger noise cannot be judged, so it is probed only where there is no other.
    jobs = {at: job for at, job in jobs.items() if strongest(job.cell) <= MAX_VARIANCE} or jobs
    probes = {
        job: load(makers[job.cell.model.kind])(job, plan.footprints[job].timeline)
        for job in spread_over(list(dict.fromkeys(jobs.values())), MAX_CELLS)
    }
    return {at: probes[job] for at, job in jobs.items() if probes.get(job)}


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    """`measured` and `predicted` are rates, relative to that of infinitely fast noise.

    Only cells that are not `flagged` are judged.
    """
    if not outcomes:
        return None
    has_limit = "limit" in baselines_of(results)
    measured, estimates = (
        displacement(results, plan, outcomes) if has_limit else _probed(plan, outcomes)
    )
    scenario, baselines = plan.scenario, baselines_of(results)
    if estimates["predicted"].isnull().all():
        verdict = "Theory predicts no drift along the manifold under this noise."
        return finding(estimates, _TITLE, NOT_JUDGED, verdict)
    if has_limit:
        outside = flagged(baselines["limit"])
    else:
        doubts = {at: bool(cast(Probe, job.method).doubt(job)) for at, (job, _) in outcomes.items()}
        outside = per_cell(scenario, doubts) == 1
        outside |= of_cells(scenario, strongest) > MAX_VARIANCE
    estimates["flagged"] = outside.astype(float)
    judged = ~outside
    if "e_foldings" in estimates:
        judged &= estimates["e_foldings"] >= _LEAST_E_FOLDINGS
    ratios = measured / estimates["predicted"].where(estimates["predicted"] != 0)
    decision = Decision.over_replicas(ratios.where(judged) - 1, TOLERANCE, RESOLUTION)
    if not decision.distinct:
        verdict = "No cell is within the theory's range. Lower the noise, or lengthen the run."
        return finding(estimates, _TITLE, NOT_JUDGED, verdict)
    if not decision.alarm and (miss := _worst_miss(estimates, baselines, scenario)):
        return finding(estimates, _TITLE, "differs", miss)
    quantity = estimates.attrs["quantity"] + ("" if has_limit else " of a separate experiment")
    return finding(estimates, _TITLE, *_verdict(decision, quantity, scenario))


def _verdict(decision: Decision, quantity: str, scenario: Scenario) -> tuple[str, str]:
    if decision.resolved.any() and not decision.alarm:
        decision = replace(decision, mean=decision.mean.where(decision.resolved))
    worst = f"{decision.at_worst.times(1, plus=1)} times the predicted one"
    worst += place(scenario, decision.worst)
    if decision.alarm:
        return "differs", f"The {quantity} is {worst}."
    if not decision.agrees:
        return CANNOT_TELL, f"Cannot tell: the {quantity} is {worst}. Raise replicas."
    verdict = f"The {quantity} agrees with theory, and is at worst {worst}."
    if (judged := int(decision.resolved.sum())) < len(scenario.cells):
        verdict += f" That covers {judged} of {len(scenario.cells)} cells."
    return "pass", verdict


def _worst_miss(
    estimates: xr.Dataset, baselines: dict[str, xr.Dataset], scenario: Scenario
) -> str | None:
    """Report a slow flow that, within its range, ends at another place than the run.

    The rate alone would not show an error at right angles to the drift.
    """
    for name in "limit", "katzenberger":
        if f"miss_of_{name}" not in estimates:
            continue
        least = estimates[f"miss_of_{name}_low"].where(~flagged(baselines[name]))
        if (least > TOLERANCE).any():
            at = where_least(-least)
            parts = (estimates[f"miss_of_{name}{end}"].values[at] for end in ("", "_low", "_high"))
            miss = Estimate(*map(float, parts)).as_percent()
            return f"`{name}` misses the run's displacement by {miss}{place(scenario, at)}."
    return None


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
        .assign_attrs(quantity=first.quantity)
    )


ANALYSIS = Analysis(judge, experiments)
