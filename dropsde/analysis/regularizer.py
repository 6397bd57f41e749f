"""Is the noise, on average, the penalty vR? At fixed weights it may be, but not along a run."""

import math
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from dropsde.analysis.crossover import felt
from dropsde.analysis.decision import Decision
from dropsde.analysis.finding import (
    Analysis,
    Outcomes,
    finding,
    per_cell,
    place,
)
from dropsde.analysis.weights import as_path, last_state
from dropsde.noise.stream import Replicas
from dropsde.objectives.base import Objective, build_objective, main_sites, scales_units
from dropsde.objectives.examples import averages_exactly, precise_loss
from dropsde.objectives.model import Tensors
from dropsde.objectives.regularizer import NUDGE
from dropsde.results import NOISY
from dropsde.results.cells import Arrays, CellStore
from dropsde.results.statistics import healthy, named, spread_over
from dropsde.results.tails import tail_interval
from dropsde.results.tree import CANNOT_TELL, NOT_JUDGED
from dropsde.runner.job import Job, Method, Simulate, Task
from dropsde.runner.plan import Plan
from dropsde.scenario.sweep import Index

MAX_CELLS, MAX_COSTLY_CELLS = 16, 3
_DRAWS, _COSTLY_DRAWS, _EXAMPLES = 1024, 96, 64
_PROBED_EXAMPLES = 512
_COSTLY_SIZE = 5000
TOLERANCE, RESOLUTION = 0.1, 0.5
_TITLE = "Explicit regularizer"


@dataclass(frozen=True)
class SampledRatio(Method):
    """Sample (E L(w, eta) - L) / vR at the given weights, or at the initial ones."""

    name = "sampled ratio"
    most_replicas = 1

    draws: int
    state: Arrays = field(compare=False)

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        rows = []
        for job in task.jobs:
            objective = build_objective(job.cell, [0], job.cell.device)
            if state := cast(SampledRatio, job.method).state:
                weights, buffers = as_path(state, 0, objective)
            else:
                weights, buffers = objective.model.initial_weights()[None], {}
            ratio = _sampled_ratio(objective, weights, buffers, self.draws)
            rows.append([*ratio, averages_exactly(objective)])
        return dict(zip(("ratio", "error", "exact"), np.array(rows).T[..., None], strict=True))


def experiments(results: xr.DataTree, plan: Plan, store: CellStore) -> dict[Index, Job]:
    runs = results.to_dataset()
    jobs = {at: job for at, job in plan.jobs[NOISY].items() if job.cell.noise.variance > 0}
    costly = any(plan.footprints[job].parameters > _COSTLY_SIZE for job in jobs.values())
    chosen = {}
    for at in spread_over(list(jobs), MAX_COSTLY_CELLS if costly else MAX_CELLS):
        state = last_state(runs, plan, store, at)
        usable = state and np.isfinite(state["_weights"][0]).all()
        method = SampledRatio(_COSTLY_DRAWS if costly else _DRAWS, state if usable else {})
        chosen[at] = jobs[at].by(method)
    return chosen


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    """`sampled` is (E L(w, eta) - L) / vR at replica 0's last weights, or if it diverged, at its
    first. `felt` is the same ratio for the run's own noise, over its last half."""
    runs, scenario = results.to_dataset(), plan.scenario
    sampled, error, exact = (
        per_cell(scenario, {at: each.arrays[name][0] for at, each in outcomes.items()})
        for name in ("ratio", "error", "exact")
    )
    if sampled.isnull().all():
        return None

    estimates = named(
        sampled=xr.Dataset(
            {"mean": sampled, "low": sampled - 1.96 * error, "high": sampled + 1.96 * error}
        ),
        felt=felt(runs, plan),
        noisy_loss=tail_interval(healthy(runs, "noisy_loss"), skewed=True),
    )
    # Where E L = L + vR holds only to second order, a ratio other than 1 is no fault.
    judged = bool(((exact == 1) & sampled.notnull()).any())
    departures = (sampled - 1).where(exact == 1) if judged else sampled - 1
    decision = Decision(departures, error, _COSTLY_DRAWS - 1, TOLERANCE, RESOLUTION)
    worst = f"{decision.at_worst.times(1, plus=1)} times vR{place(scenario, decision.worst)}"
    if not judged:
        verdict = (
            f"At fixed weights the noise raises the loss by {worst}. For this noise and loss, vR "
            "is only the second-order term."
        )
        return finding(estimates, _TITLE, NOT_JUDGED, verdict)
    if decision.alarm:
        verdict = f"At fixed weights the noise should raise the loss by vR, but it adds {worst}."
        return finding(estimates, _TITLE, "differs", verdict)
    if not decision.agrees:
        verdict = f"Cannot tell from the masks drawn: at fixed weights they add {worst}."
        return finding(estimates, _TITLE, CANNOT_TELL, verdict)
    verdict = f"At fixed weights the noise adds vR to the loss. At worst it adds {worst}."
    return finding(estimates, _TITLE, "pass", verdict)


@torch.no_grad()
def _sampled_ratio(
    objective: Objective, weights: Tensor, buffers: Tensors | None, draws: int
) -> tuple[float, float]:
    """Return the mean and its standard error."""
    noise, own, rows = objective.cell.noise, objective.replicas, None
    # An estimate of R needs more examples than a closed form does.
    count = _EXAMPLES if scales_units(objective) else _PROBED_EXAMPLES
    if (objective.examples or 0) > count:
        rows = torch.arange(count, device=own.device)[None]

    def loss(eta: list[Tensor], scale: float) -> Tensor:
        cells = len(eta[0]) if eta else 1
        shared = buffers and {k: each.expand(cells, *each.shape[1:]) for k, each in buffers.items()}
        scaled = [scale * each for each in eta]
        copies = shared and {name: each.contiguous() for name, each in shared.items()}
        return precise_loss(objective, weights.expand(cells, -1, -1), scaled, rows, copies)

    plain, penalty = loss([], 0), noise.variance * objective.regularizer(weights, rows, buffers)
    values = sum(site.place.width for site in main_sites(objective))
    at_once = max(1, min(2**18 // objective.model.size, 2**22 // (count * values)))
    rises = []
    for first in range(0, draws, at_once):
        some = Replicas(own.seed, range(first, min(draws, first + at_once)), own.dtype, own.device)
        eta = [
            site.process([noise], 1, some).draw().transpose(0, 1) for site in main_sites(objective)
        ]
        # The linear term has the mean zero but a large scatter, so it is taken out.
        if averages_exactly(objective):
            rises.append((loss(eta, 1) + loss(eta, -1)) / 2 - plain)
        else:
            rises.append(
                loss(eta, 1) - plain - (loss(eta, NUDGE) - loss(eta, -NUDGE)) / (2 * NUDGE)
            )
    ratios = torch.cat(rises) / penalty
    rounding = 10 * torch.finfo(own.dtype).eps * float(1 + plain / penalty.abs())
    # Rare drops may not occur among the draws at all, and then their scatter says nothing.
    variance = noise.variance
    heavy_tail = max(0, variance + 1 / variance - 10) if noise.law == "two_point" else 0
    return float(ratios.mean()), math.sqrt(max(float(ratios.var()), heavy_tail) / draws) + rounding


ANALYSIS = Analysis(judge, experiments)
