"""The largest step that the curvature of the loss allows."""

import torch

from dropsde.engines.batch import Batch
from dropsde.noise.stream import Purpose
from dropsde.runner.job import Job

_ITERATIONS = 12


def stable_step(job: Job, replica: int = 0) -> float:
    """The `dt` or `lr` above which the first step is unstable, under that step's noise.

    Euler and Heun both need step * curvature < 2. The curvature moves with the weights and the
    noise, so this is a guide and no guarantee.
    """
    cell = job.cell.model_copy(update={"precision": "float64"})
    batch = Batch([cell], [replica], cell.device, [job.variance])
    model, state = batch.model, batch.start()
    block = batch.take(state, 1)
    eta = block.eta[:, :, 0, :, : model.width]
    rows = (
        None
        if block.rows is None
        else torch.as_tensor(block.rows[:, 0], device=model.device).long()
    )
    slope = model.gradient(state.weights, eta, rows, batch.variance)

    # Power iteration on differences of the gradient, which need no second derivative.
    nudge = 1e-8 * max(float(state.weights.norm()), 1e-3)
    direction = model.draw(Purpose.PROBE, lambda stream: stream.normal(model.size))
    for _ in range(_ITERATIONS):
        nudged = state.weights + nudge * direction / direction.norm().clamp_min(1e-300)
        direction = (model.gradient(nudged, eta, rows, batch.variance) - slope) / nudge
    limit = float(2 / direction.norm())
    dynamics = cell.dynamics
    return limit if dynamics.step_key == dynamics.speed_key else limit / dynamics.speed
