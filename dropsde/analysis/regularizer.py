"""Is the noise, on average, the penalty vR? At fixed weights it may be, but not along a run.

    sampled = (E L(w, eta) - L(w)) / vR(w),  over fresh draws of eta at fixed weights w

This is 1 under the squared loss if the outputs are linear in eta, and otherwise only to second
order. `felt` is the same ratio for the run's own noise, which the weights may follow.
"""

import math
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from dropsde.analysis.base import Analysis, Experiments, Outcomes, at_cell, finding, per_cell
from dropsde.analysis.crossover import felt
from dropsde.analysis.decision import Decision
from dropsde.analysis.runs import FinishedRuns, restored
from dropsde.noise.stream import Replicas
from dropsde.objectives.base import Objective, build_objective, main_sites, scales_units
from dropsde.objectives.facts import averages_exactly, precise_loss
from dropsde.objectives.model import Tensors
from dropsde.objectives.regularizer import NUDGE
from dropsde.results.cells import Arrays
from dropsde.results.statistics import healthy, named, spread_over
from dropsde.results.tails import tail_interval
from dropsde.results.tree import scenario_of
from dropsde.results.verdicts import Mark, Verdict
from dropsde.runner.job import Method, Simulate, Task

TOLERANCE, RESOLUTION = 0.1, 0.5
# A model with more parameters than this is costly, and gets fewer cells and draws.
_COSTLY_SIZE = 5000
MAX_CELLS, MAX_COSTLY_CELLS = 16, 3
_DRAWS, _COSTLY_DRAWS = 1024, 96
# An estimate of R needs more examples than a closed form does.
_EXAMPLES, _EXAMPLES_FOR_AN_ESTIMATE = 64, 512
_TITLE = "Explicit regularizer"


@dataclass(frozen=True)
class SampledRatio(Method):
    """Sample (E L(w, eta) - L) / vR at the first replica's last weights, which are in `state`.

    It stores the `ratio`, its standard `error`, and whether it should be `exact`ly 1.
    """

    name = "sampled ratio"
    most_replicas = 1

    draws: int
    state: Arrays = field(compare=False)

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        rows = []
        for job in task.jobs:
            objective = build_objective(job.cell, [0], job.cell.device)
            weights, buffers = cast(SampledRatio, job.method).fixed_point(objective)
            ratio = _sampled_ratio(objective, weights, buffers, self.draws)
            rows.append([*ratio, averages_exactly(objective)])
        return dict(zip(("ratio", "error", "exact"), np.array(rows).T[..., None], strict=True))

    def fixed_point(self, objective: Objective) -> tuple[Tensor, Tensors]:
        """Return the weights (1, 1, parameter) and the buffers at which to sample."""
        return restored(self.state, 0, objective)


@dataclass(frozen=True)
class SampledRatioAtStart(SampledRatio):
    """Sample the ratio at the initial weights, for a replica that diverged."""

    name = "sampled ratio at the start"

    def fixed_point(self, objective: Objective) -> tuple[Tensor, Tensors]:
        return objective.model.initial_weights()[None], {}


@torch.no_grad()
def _sampled_ratio(
    objective: Objective, weights: Tensor, buffers: Tensors | None, draws: int
) -> tuple[float, float]:
    """Return the mean of the ratio over so many draws of eta, and its standard error."""
    noise, replicas, rows = objective.cell.noise, objective.replicas, None
    examples = _EXAMPLES if scales_units(objective) else _EXAMPLES_FOR_AN_ESTIMATE
    # Without rows, online SGD's R would be the population's, and not that of these examples.
    if (objective.examples or 0) > examples or objective.cell.is_online:
        rows = torch.arange(min(examples, objective.examples or 0), device=replicas.device)[None]

    def loss(eta: list[Tensor], scale: float) -> Tensor:
        """Return the loss under each draw of `scale` times eta. The draws stand in for cells."""
        cells = len(eta[0]) if eta else 1
        copies = buffers and {
            name: buffer.expand(cells, *buffer.shape[1:]).contiguous()
            for name, buffer in buffers.items()
        }
        scaled = [scale * at_site for at_site in eta]
        return precise_loss(objective, weights.expand(cells, -1, -1), scaled, rows, copies)

    clean, penalty = loss([], 0), noise.variance * objective.regularizer(weights, rows, buffers)
    sites = main_sites(objective)
    values = sum(site.place.width for site in sites)
    at_once = max(1, min(2**18 // objective.model.size, 2**22 // (examples * values)))
    rises, is_exact = [], averages_exactly(objective)
    for first in range(0, draws, at_once):
        numbers = range(first, min(draws, first + at_once))
        streams = Replicas(replicas.seed, numbers, replicas.dtype, replicas.device)
        eta = [site.sampler([noise.process], 1, streams).draw().transpose(0, 1) for site in sites]
        # The term that is linear in eta has the mean zero but a large scatter, so it is taken out.
        if is_exact:
            rises.append((loss(eta, 1) + loss(eta, -1)) / 2 - clean)
        else:
            rises.append(
                loss(eta, 1) - clean - (loss(eta, NUDGE) - loss(eta, -NUDGE)) / (2 * NUDGE)
            )
    ratios = torch.cat(rises) / penalty
    rounding = 10 * torch.finfo(replicas.dtype).eps * float(1 + clean / penalty.abs())
    # Rare drops may not occur among the draws at all, and then their scatter says nothing.
    heavy_tail = max(0, noise.process.kurtosis - 9)
    return float(ratios.mean()), math.sqrt(max(float(ratios.var()), heavy_tail) / draws) + rounding


def experiments(runs: FinishedRuns) -> Experiments:
    """Ask for the sampled ratio in some of the noisy cells."""
    noisy = {
        at: job
        for at, job in runs.jobs.items()
        if job.cell.noise.variance > 0 and not job.cell.noise.on_gradient
    }
    costly = any(runs.plan.footprints[job].parameters > _COSTLY_SIZE for job in noisy.values())
    most_cells, draws = (MAX_COSTLY_CELLS, _COSTLY_DRAWS) if costly else (MAX_CELLS, _DRAWS)
    jobs = {}
    for at in spread_over(list(noisy), most_cells):
        state = runs.last_state(at, most_replicas=1)
        if state and np.isfinite(state["_weights"]).all():
            jobs[at] = noisy[at].by(SampledRatio(draws, state))
        else:
            jobs[at] = noisy[at].by(SampledRatioAtStart(draws, {}))
    return Experiments(jobs)


def judge(results: xr.DataTree, outcomes: Outcomes) -> xr.Dataset | None:
    """Judge `sampled` against 1 where that is exact, and set `felt` beside it."""
    runs, scenario = results.to_dataset(), scenario_of(results)
    sampled, error, exact = (
        per_cell(scenario, {at: arrays[name][0] for at, (*_, arrays) in outcomes.by_label.items()})
        for name in ("ratio", "error", "exact")
    )
    if sampled.isnull().all():
        return None

    estimates = named(
        sampled=xr.Dataset(
            {"mean": sampled, "low": sampled - 1.96 * error, "high": sampled + 1.96 * error}
        ),
        felt=felt(runs, scenario),
        noisy_loss=tail_interval(healthy(runs, "noisy_loss"), skewed=True),
    )
    # Where E L = L + vR holds only to second order, a ratio other than 1 is no fault.
    is_judged = bool(((exact == 1) & sampled.notnull()).any())
    departures = (sampled - 1).where(exact == 1) if is_judged else sampled - 1
    decision = Decision(departures, error, _COSTLY_DRAWS - 1, TOLERANCE, RESOLUTION)
    worst = f"{decision.at_worst.times(1, plus=1)} times vR{at_cell(scenario, decision.worst)}"
    if not is_judged:
        text = (
            f"At fixed weights the noise raises the loss by {worst}. For this noise and loss, vR "
            "is only the second-order term."
        )
        return finding(estimates, Verdict(Mark.NOT_JUDGED, _TITLE, text))
    verdict = decision.verdict(
        _TITLE,
        Mark.DIFFERS,
        alarm=f"At fixed weights the noise should raise the loss by vR, but it adds {worst}.",
        undecided=f"Cannot tell from the masks drawn: at fixed weights they add {worst}.",
        ok=f"At fixed weights the noise adds vR to the loss. At worst it adds {worst}.",
    )
    return finding(estimates, verdict)


ANALYSIS = Analysis(judge, experiments)
