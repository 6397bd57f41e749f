"""Where did the run end up: how near each baseline, and how near the optimum of L + vR?

    excess = (the mean of L + vR over the last half of the run) / (the least L + vR) - 1

Fast noise acts as the penalty vR, so a run that has settled under it should have no excess.
"""

from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
import xarray as xr
from scipy import optimize
from torch import Tensor

from dropsde.analysis import settled
from dropsde.analysis.base import (
    Analysis,
    Experiments,
    Outcomes,
    at_cell,
    finding,
    of_cells,
    per_cell,
    where_least,
)
from dropsde.analysis.decision import Decision
from dropsde.analysis.runs import FinishedRuns, final_positions, is_sound, length
from dropsde.objectives.base import Objective, build_objective
from dropsde.objectives.optional import HasClosedOptimum
from dropsde.results.cells import Arrays
from dropsde.results.statistics import Estimate, final, healthy, interval, named, spread_over
from dropsde.results.tails import tail_interval, time_average
from dropsde.results.tree import baselines_of, scenario_of
from dropsde.results.verdicts import Mark, Verdict
from dropsde.runner.job import Method, Simulate, Task
from dropsde.runtime.threads import one_blas_thread
from dropsde.scenario import Cell, support

MAX_CELLS = 32
TOLERANCE, RESOLUTION = 0.1, 0.3
# Noise counts as fast where gamma is this many times the rate or the lr.
_FAST = 100
# L-BFGS takes so many iterations, for a model with at most so many parameters times examples.
_ITERATIONS, _MAX_WORK = 200, 300_000
_TITLE = "Optimum of L + vR"
# The settings under which a run that has settled should be at a minimum of L + vR.
_IMPLEMENTS = (
    support.ANY_PROBLEM,
    support.ANY_PROCESS,
    support.PLAIN_STEPS,
    support.STEP_SCHEDULE,
    support.MINIBATCHES,
    support.ON_UNITS,
    "dynamics.method dynamics.optimizer=adam dynamics.momentum dynamics.nesterov dynamics.betas",
    "dynamics.eps dynamics.draws",
)


@dataclass(frozen=True)
class Optimum(Method):
    """Find the `least` L + vR, and the relative `distance` to it from a run's last weights.

    `ends` holds those weights as (replica, parameter). Without a closed form, the optimum is the
    local one that L-BFGS reaches from there. Nothing is stored if that would be too costly.
    """

    name = "optimum"
    most_replicas = 8

    ends: np.ndarray = field(compare=False)

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        objective = build_objective(task.jobs[0].cell.but(precision="float64"), task.replicas)
        tensor, model = objective.replicas.tensor, objective.model
        variance = tensor([job.cell.noise.variance for job in task.jobs])[:, None]
        all_ends = np.array([cast(Optimum, job.method).ends for job in task.jobs])
        ends = tensor(all_ends[:, task.replicas])
        # A path that diverged would spoil the others, so it is solved from its start and blanked.
        finite = ends.isfinite().all(-1)
        ends = torch.where(finite[..., None], ends, model.initial_weights())
        optimum = None
        if isinstance(objective, HasClosedOptimum):
            optimum = objective.closed_form_optimum(ends, variance)
        if optimum is None:
            if model.size * (objective.examples or 1) > _MAX_WORK:
                return {}
            optimum = _minimise(objective, ends, variance)
        least, distance = torch.stack(optimum).where(finite, torch.nan).numpy()
        return {"least": least, "distance": distance}


def _minimise(objective: Objective, start: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least L + vR near `start` and the relative distance to it, as (cell, replica).

    All paths are solved as one problem, each scaled to its own size. They do not interact.
    """

    def total(weights: Tensor) -> Tensor:
        evaluated = objective.evaluate(weights)
        return evaluated["loss"] + variance * evaluated["unit_regularizer"]

    scale = 1 / total(start).clamp_min(1e-100)

    def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(flat).view(start.shape)
        gradient = scale[..., None] * objective.gradient(weights, variance=variance)
        return float((scale * total(weights)).sum()), gradient.numpy().ravel()

    options = {"maxiter": _ITERATIONS, "maxfun": 2 * _ITERATIONS, "ftol": 1e-6}
    # Two pools of spinning threads, torch's and BLAS's, would slow each other tenfold.
    with one_blas_thread():
        solved = optimize.minimize(
            value_and_gradient, start.numpy().ravel(), jac=True, method="L-BFGS-B", options=options
        )
    best = torch.tensor(solved.x).view(start.shape)
    return total(best), (best - start).norm(dim=-1) / best.norm(dim=-1)


def experiments(runs: FinishedRuns) -> Experiments:
    """Ask for the optimum in some of the noisy cells that the theory covers."""
    noisy = {at: job for at, job in runs.jobs.items() if job.cell.noise.variance > 0}
    optima = {}
    for at in spread_over(list(noisy), MAX_CELLS):
        job = noisy[at]
        if runs.plan.footprints[job].has_buffers or support.unimplemented(job.cell, *_IMPLEMENTS):
            continue
        if (ends := runs.final_weights(at)) is not None:
            optima[job] = job.by(Optimum(ends))
    return Experiments({at: optima[job] for at, job in noisy.items() if job in optima})


def judge(results: xr.DataTree, outcomes: Outcomes) -> xr.Dataset | None:
    """Return means over the last half of the run, the `excess`, and distances at the run's end.

    A distance is relative to the norm of the baseline's weights, or of the optimum.
    """
    runs, scenario = results.to_dataset(), scenario_of(results)
    loss = healthy(runs, "loss")
    if final(loss).isnull().all():
        return None
    penalized = loss + healthy(runs, "penalty")
    estimates = {
        "tail_loss": tail_interval(loss, skewed=True),
        "tail_regularizer": tail_interval(healthy(runs, "regularizer")),
        "tail_objective": tail_interval(penalized),
    }
    ends = final_positions(runs, scenario)
    for name, baseline in baselines_of(results).items():
        if ends is not None and (other := final_positions(baseline, scenario)) is not None:
            estimates[f"distance_to_{name}"] = interval(length(ends - other) / length(other))

    optima = {at: arrays for at, (_, _, arrays) in outcomes.by_label.items() if "least" in arrays}
    if not optima:
        text = "No optimum of L + vR is known for these settings, or it is too costly to find."
        return finding(named(**estimates), Verdict(Mark.NOT_JUDGED, _TITLE, text))

    def of_sound_paths(name: str) -> xr.DataArray:
        values = per_cell(scenario, {at: optima[at][name] for at in optima}, ("replica",))
        padded = values.pad(replica=(0, scenario.replicas - values.sizes["replica"]))
        return padded.where(is_sound(runs))

    least = of_sound_paths("least")
    excess = time_average(penalized) / least.where(least > 0) - 1
    estimates |= {
        "optimum": interval(least),
        "excess": interval(excess),
        "distance_to_optimum": interval(of_sound_paths("distance")),
    }
    return finding(named(**estimates), _verdict(excess, results))


def _verdict(excess: xr.DataArray, results: xr.DataTree) -> Verdict:
    """Judge the cells that the theory is about: those with fast noise that have settled."""
    scenario = scenario_of(results)
    applies = settled.has_steady_values(results) & (of_cells(scenario, _is_fast) == 1)
    decision = Decision.over_replicas(excess.where(applies), TOLERANCE, RESOLUTION)
    if not decision.distinct:
        text = "A run reaches the least L + vR only once it has settled under fast noise."
        if (estimates := interval(excess))["mean"].notnull().any():
            best = where_least(estimates["mean"])
            above = Estimate.at(estimates, best).as_percent()
            text += f" Here it comes within {above}{at_cell(scenario, best)}."
        return Verdict(Mark.NOT_JUDGED, _TITLE, text)
    worst = (
        f"L + vR is {decision.at_worst.as_percent()} above its least value"
        f"{at_cell(scenario, decision.worst)}"
    )
    step_key = scenario.cells[decision.worst].dynamics.step_key
    return decision.verdict(
        _TITLE,
        Mark.DIFFERS,
        alarm=f"The run has settled under fast noise, but {worst}. The weights jitter around it, "
        f"and less so at a smaller dynamics.{step_key}.",
        undecided=f"Cannot tell: {worst}. Raise replicas.",
        ok=f"Fast noise settles near the optimum of L + vR. At worst, {worst}.",
    )


def _is_fast(cell: Cell) -> bool:
    return cell.noise.decay_rate >= _FAST * cell.dynamics.drift_speed


ANALYSIS = Analysis(judge, experiments)
