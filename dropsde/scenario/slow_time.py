"""Slow time under schedules: the integral of the drift's speed times the noise's variance.

With constant settings it is rate * v * t. Only schedules count here: `from`, `until`, `warmup` and
`decay` leave it as it is.
"""

import math
from functools import lru_cache
from typing import TYPE_CHECKING

from dropsde.scenario.dynamics import MAX_STEPS, Dynamics
from dropsde.scenario.noise import Noise
from dropsde.schedules import Constant, Product, Schedule, quadrature

if TYPE_CHECKING:
    import numpy as np

# The share of the whole drift that may be slower than what `low_share` returns.
_NEGLIGIBLE = 0.1


def slow_time(dynamics: Dynamics, noise: Noise, start: float, stop: float) -> float:
    """Return the slow time that passes in a run from `start` to `stop`."""
    rates, weights = _relative_rates(dynamics, noise, start, stop)
    return dynamics.drift_speed * noise.variance * float(rates @ weights)


@lru_cache(maxsize=4096)
def length_of_slow_time(dynamics: Dynamics, noise: Noise) -> float:
    """Return the length of the run that lasts `slow_duration`, or infinity if none does.

    A schedule without `times` stretches with the run, so the length is found by bisection.
    """
    assert dynamics.slow_duration
    if not noise.variance or slow_time(dynamics, noise, 0, MAX_STEPS) < dynamics.slow_duration:
        return math.inf
    # No run is shorter than the one that stays at the peaks throughout.
    short, long = dynamics.slow_duration / (dynamics.drift_speed * noise.variance), MAX_STEPS * 1.0
    while long > short * (1 + 1e-14):
        middle = math.sqrt(short * long)
        is_enough = slow_time(dynamics, noise, 0, middle) >= dynamics.slow_duration
        short, long = (short, middle) if is_enough else (middle, long)
    return float(f"{long:.12g}")


def low_share(dynamics: Dynamics, noise: Noise, length: float) -> float:
    """Return how slow a run's drift gets while it still matters, as a share of its peak.

    A tenth of the run's slow time passes at a lower rate. So a schedule that ends at 0 does not
    count as slow, and one that stays low for most of its effect does.
    """
    if not (dynamics.schedules or noise.schedules):
        return 1.0
    rates, weights = _relative_rates(dynamics, noise, 0, length)
    order = rates.argsort()
    passed = (rates * weights)[order].cumsum()
    return float(rates[order][passed.searchsorted(_NEGLIGIBLE * passed[-1])]) or 1.0


def _relative_rates(
    dynamics: Dynamics, noise: Noise, start: float, stop: float
) -> "tuple[np.ndarray, np.ndarray]":
    """Return speed times variance over the product of their peaks, and weights to integrate it."""
    schedules = [*dynamics.schedules.values(), *noise.schedules.values()]
    corners = [time for scheduled in schedules for time in scheduled.over(start, stop).times]
    times, weights = quadrature(start, stop, corners)
    factors: list[Schedule] = [
        dynamics.speeds(lambda scheduled: scheduled.over(start, stop)),
        Constant(1 / dynamics.speed),
    ]
    variances = noise.variances(lambda scheduled: scheduled.over(start, stop))
    if variances and noise.variance:
        factors += [variances, Constant(1 / noise.variance)]
    return Product(tuple(factors))(times), weights
