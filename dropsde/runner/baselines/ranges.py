"""What the theories' ranges have in common. Outside its range, a theory's numbers are flagged.

A doubt is the reason for a flag, worded to follow "because". The limits were set on random
scenarios, and `benchmarks/ranges.py` tests them on others.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from dropsde.noise.laws import MaskProcess
from dropsde.results.cells import Arrays
from dropsde.scenario.dynamics import Dynamics
from dropsde.scenario.noise import Noise

# Up to this variance, a theory of first order in it holds for noise that has a memory.
MAX_VARIANCE = 0.1
STRONG_NOISE = f"the noise's variance is above {MAX_VARIANCE}"
SLOW_NOISE = "the noise is too strong for one that the weights can follow"
SLOW_MASK = "a mask lasts long enough for the weights to follow it, and is then no small noise"
# A mask is small noise only up to this lag, and up to this step size times the curvature.
_MAX_MASK_LAG, _MAX_MASK_STEP = 0.07, 0.5


class Memory(NamedTuple):
    """How a noise moves, whatever its strength and place."""

    is_mask: bool
    decay_rate: float

    @classmethod
    def of(cls, noise: Noise) -> Self:
        return cls(isinstance(noise.process, MaskProcess), noise.decay_rate)

    def lag(self, dynamics: Dynamics, curvature: float) -> float:
        """Return how long the noise remembers, over the time in which the weights follow it.

        For a flow this is rate * curvature / gamma. For fresh noise it is 0.
        """
        if not self.decay_rate:
            return math.inf
        rate = self.decay_rate
        if not dynamics.is_continuous and rate < math.inf:
            rate = math.expm1(min(rate, 50))
        return dynamics.drift_speed * curvature / rate

    def is_slow_mask(self, dynamics: Dynamics, dt: float, curvature: float) -> bool:
        """Tell whether the weights move far while one unit is dropped, however small p is."""
        step = dynamics.drift_speed * dt * curvature
        return self.is_mask and (
            self.lag(dynamics, curvature) > _MAX_MASK_LAG or step > _MAX_MASK_STEP
        )


def first_doubt(doubts: Mapping[str, object]) -> str | None:
    """Return the first reason whose condition is true."""
    return next((reason for reason, applies in doubts.items() if applies), None)


def as_flags(reasons: np.ndarray) -> Arrays:
    """Return what a job stores of its paths' doubts. An empty reason is no doubt."""
    return {"flagged": (reasons != "").astype(float), "flag": reasons.astype(str)}
