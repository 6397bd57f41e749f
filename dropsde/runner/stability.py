"""The largest step that the curvature of the loss allows."""

import numpy as np

from dropsde.engines.torch_engine import next_gradient
from dropsde.objectives.curvature import sharpness
from dropsde.runner.job import Footprint, Job, Task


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
    gradient = next_gradient(batch, state)
    gradient(state.weights.clone())  # Only this first call changes a module or its buffers.
    curvature = sharpness(gradient, state.weights) + (dynamics.weight_decay or 0)
    limit = edge / curvature if curvature else np.inf
    return limit / dynamics.step_scale
