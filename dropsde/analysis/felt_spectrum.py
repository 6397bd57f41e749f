"""The curvatures that a run's noise pushes on, measured at the run's last weights."""

from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor

from dropsde.analysis.weights import as_path
from dropsde.noise.stream import Purpose
from dropsde.objectives.base import Objective, build_objective, main_sites
from dropsde.objectives.optional import fitted_by
from dropsde.objectives.regularizer import hadamard_row
from dropsde.results.cells import Arrays
from dropsde.runner.job import Method, Simulate, Task
from dropsde.theory import felt_spectrum

_STEPS, _EXAMPLES, _NUDGE = 14, 256, 1e-5


@dataclass(frozen=True)
class FeltSpectrum(Method):
    """Find the `curvatures` of the Gauss-Newton matrix and the noise's `shares` in them."""

    name = "felt spectrum"
    most_replicas = 2

    probes: int
    state: Arrays = field(compare=False)

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        found = np.full((2, len(task.jobs), len(task.replicas), self.probes * _STEPS), np.nan)
        for row, column in np.ndindex(found.shape[1:3]):
            job, replica = task.jobs[row], task.replicas[column]
            state = cast(FeltSpectrum, job.method).state
            if replica < len(state["_weights"]) and np.isfinite(state["_weights"][replica]).all():
                cell = job.cell.but(precision="float64")
                objective = build_objective(cell, [replica], cell.device)
                found[:, row, column] = self._at(objective, as_path(state, replica, objective)[0])
        return {"curvatures": found[0], "shares": found[1]}

    @torch.no_grad()
    def _at(self, objective: Objective, weights: Tensor) -> tuple[np.ndarray, np.ndarray] | float:
        """Where the targets are the model's own outputs, the Hessian is the Gauss-Newton matrix.

        All its products are then differences of gradients, so no second derivative is needed.
        """
        fitted, tensor = fitted_by(objective, weights, _EXAMPLES), objective.replicas.tensor
        copies, signs, first = weights.expand(self.probes, -1, -1), [], 0
        for site in main_sites(objective):
            own = objective.replicas.streams(Purpose.SIGNS, site.number)[0].signs(site.place.width)
            rows = [own * hadamard_row(k, first, site.place.width) for k in range(self.probes)]
            signs.append(tensor(np.array(rows))[:, None, None])
            first += site.place.width
        at_rest, reach = fitted.gradient(weights), _NUDGE * float(weights.norm())

        def product(directions: np.ndarray) -> np.ndarray:
            change = fitted.gradient(weights + reach * tensor(directions)[:, None]) - at_rest
            return change[:, 0].cpu().numpy() / reach

        forces = (fitted.gradient(copies, [_NUDGE * each for each in signs]) - at_rest) / _NUDGE
        rises = sum(fitted.loss(copies, [k * 1e-3 * each for each in signs]) for k in (1, -1))
        regularizer = float((rises - 2 * fitted.loss(weights)).mean()) / 2e-6
        if not (regularizer > 0 and forces.isfinite().all()):
            return np.nan
        return felt_spectrum(product, forces[:, 0].cpu().numpy(), regularizer, _STEPS)
