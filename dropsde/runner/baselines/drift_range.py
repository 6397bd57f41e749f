"""Where the slow flow gives a run's displacement along the manifold within 10%.

`memories` are those of the run's own noises, by their keys. Katzenberger's flow is the same for all
of them, but its range is not.
"""

import math
from collections.abc import Mapping

import numpy as np
from numpy.linalg import norm

from dropsde.engines.optimizers import make_optimizer
from dropsde.runner.baselines.ranges import (
    MAX_VARIANCE,
    SLOW_MASK,
    STRONG_NOISE,
    Memory,
    first_doubt,
)
from dropsde.runner.job import Footprint, Job
from dropsde.runner.stability import stable_step
from dropsde.theory.manifold import Declined, Manifold, Response
from dropsde.theory.manifold.derivatives import magnitude
from dropsde.theory.manifold.drift import SlowLaw

# The jitter shifts the mean weights once, while the drift grows with time. The miss is about
# 1.5 over the number of correlation times, or up to twice the jitter's share of the way.
_FEWEST_CORRELATION_TIMES, _MAX_JITTER_SHARE = 30, 0.035
# How far Katzenberger's drift may be from the one at the run's own gamma and step size.
_MAX_LAG, _MAX_DIFFERENCE = 0.1, 0.06

_SHORT_RUN = f"the run lasts under {_FEWEST_CORRELATION_TIMES} of the noise's correlation times"
_MINIBATCHES = "minibatches add a jitter of their own"
_NOT_FAST = "the noise is not much faster than the weights"
_SHORT_WAY = "the drift is too short beside the weights' jitter"


def doubt_from_settings(job: Job, memories: Mapping[str, Memory], needs_fast: bool) -> str | None:
    """Judge by the settings, and by the curvature at the initial weights."""
    cell, footprint = job.cell, Footprint.of(job)
    dynamics, timeline = cell.dynamics, footprint.timeline
    acting = [memories[key] for key, noise in cell.noises.items() if noise.variance]
    slowest = min((memory.decay_rate for memory in acting), default=math.inf)
    doubt = first_doubt(
        {
            STRONG_NOISE: max(noise.variance for noise in cell.noises.values()) > MAX_VARIANCE,
            _SHORT_RUN: slowest * timeline.duration < _FEWEST_CORRELATION_TIMES,
            _MINIBATCHES: cell.batch_size,
        }
    )
    if doubt or not (needs_fast or any(memory.is_mask for memory in acting)):
        return doubt
    stable_move = stable_step(job, footprint) * dynamics.step_scale
    curvature = make_optimizer(dynamics).stability_edge / stable_move
    lags = [memory.lag(dynamics, curvature) for memory in acting]
    return first_doubt(
        {
            SLOW_MASK: any(m.is_slow_mask(dynamics, timeline.dt, curvature) for m in acting),
            _NOT_FAST: needs_fast and max(lags, default=0) > _MAX_LAG,
        }
    )


def doubt_from_path(
    path: np.ndarray, start: Manifold, law: SlowLaw, response: Response
) -> str | None:
    """Judge the `path` (time, weight) of a `law` by the `response` that the run really has."""
    try:
        drift = SlowLaw(response, law.weight_decay).drift(start)
    except Declined as reason:
        return str(reason)
    own_drift = drift if law.response else law.drift(start)
    jitter = np.trace(response.moments(start.curvatures, start.forces)[1]) / magnitude(start.point)
    way = np.nanmax(norm(path - start.point, axis=1))
    return first_doubt(
        {
            _NOT_FAST: norm(drift - own_drift) > _MAX_DIFFERENCE * norm(own_drift),
            _SHORT_WAY: jitter > _MAX_JITTER_SHARE * way,
        }
    )
