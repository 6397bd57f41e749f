"""The largest step that the curvature of the loss allows."""

import numpy as np

from dropsde.engines.torch_engine import next_gradient
from dropsde.runner.job import Footprint, Job, Task
from dropsde.theory.spectrum import largest_eigenvalue


def stable_step(job: Job, footprint: Footprint, replica: int = 0) -> float:
    """Return the `dt` or `lr` above which the first step is unstable, under that step's noise.

    The curvature moves with the weights and the noise, so this is a guide and no guarantee.
    It is NaN for an optimizer whose steps do not scale with the gradient.
    """
    task = Task((job,), (replica,), footprint)
    batch = task.batch(change=lambda cell: cell.but(precision="float64"))
    state, dynamics = task.start(batch), job.cell.dynamics
    if np.isnan(edge := batch.optimizer.stability_edge):
        return edge
    gradient, tensor = next_gradient(batch, state), batch.replicas.tensor
    gradient(state.weights.clone())  # Only this first call changes a module or its buffers.
    at_start, length = gradient(state.weights), 1e-8 * max(float(state.weights.norm()), 1e-3)

    def curve(direction: np.ndarray) -> np.ndarray:
        """Multiply by the Hessian through a difference, which needs no second derivative."""
        nudge = length / (np.linalg.norm(direction) or 1)
        change = gradient(state.weights + nudge * tensor(direction.ravel())) - at_start
        return change.cpu().numpy().ravel() / nudge

    curvature = largest_eigenvalue(curve, batch.model.size, 0.02) + (dynamics.weight_decay or 0)
    limit = edge / curvature if curvature else np.inf
    return limit / dynamics.step_scale
