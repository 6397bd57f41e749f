"""The least value of L + vR that lies near the end of a run."""

from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from scipy import optimize
from threadpoolctl import threadpool_limits
from torch import Tensor

from dropsde.objectives.base import Objective, build_objective
from dropsde.objectives.optional import HasClosedOptimum
from dropsde.results.cells import Arrays
from dropsde.runner.job import Method, Simulate, Task
from dropsde.scenario import support

# The settings under which a run that has settled should be at a minimum of L + vR.
IMPLEMENTS = (
    support.ANY_PROBLEM,
    support.PLAIN_STEPS,
    support.STEP_SCHEDULE,
    support.MINIBATCHES,
    support.ON_UNITS,
    "dynamics.method dynamics.optimizer=adam dynamics.momentum dynamics.nesterov dynamics.betas",
    "dynamics.eps",
)
_ITERATIONS = 200
_MAX_WORK = 300_000


@dataclass(frozen=True)
class Optimum(Method):
    """Find the `least` L + vR, and the relative `distance` to it from the weights `ends`.

    Without a closed form, it is the local minimum that L-BFGS reaches from there.
    """

    name = "optimum"
    most_replicas = 8

    ends: np.ndarray = field(compare=False)

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        objective = build_objective(task.jobs[0].cell.but(precision="float64"), task.replicas)
        tensor, model = objective.replicas.tensor, objective.model
        variance = tensor([job.cell.noise.variance for job in task.jobs])[:, None]
        ends = tensor(
            np.array([cast(Optimum, job.method).ends for job in task.jobs])[:, task.replicas]
        )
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
    """Solve all paths as one problem, each scaled to its own size. They do not interact."""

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
    with threadpool_limits(1, "blas"):
        solved = optimize.minimize(
            value_and_gradient, start.numpy().ravel(), jac=True, method="L-BFGS-B", options=options
        )
    best = torch.tensor(solved.x).view(start.shape)
    return total(best), (best - start).norm(dim=-1) / best.norm(dim=-1)
