"""What the theories share: how they see a cell, and the range in which they hold.

A theory declines a cell that it does not cover, for a reason called its objection. Where it gives
numbers that were not shown to hold, it flags them, for a reason called its doubt. Both are worded
to follow "because". The limits of the ranges were set on random scenarios, and
`benchmarks/ranges.py` tests them on others.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from dropsde.engines.choice import GENERAL
from dropsde.noise.laws import GaussianProcess, MaskProcess
from dropsde.noise.moving_sum import MovingSumProcess
from dropsde.noise.process import Process
from dropsde.results.cells import Arrays
from dropsde.scenario import Cell
from dropsde.scenario.dynamics import Dynamics
from dropsde.scenario.noise import Noise
from dropsde.theory.response import DescentResponse, FlowResponse, Response

# Up to this variance, a theory of first order in it holds for noise that has a memory.
MAX_VARIANCE = 0.1
STRONG_NOISE = f"the noise's variance is above {MAX_VARIANCE}"
SLOW_NOISE = "the noise is too strong for one that the weights can follow"
SLOW_MASK = "a mask lasts long enough for the weights to follow it, and is then no small noise"
NO_HEUN = "for fresh noise the theory needs plain steps, and not Heun's"
# A mask is small noise only up to this lag, and up to this step size times the curvature.
_MAX_MASK_LAG, _MAX_MASK_STEP = 0.07, 0.5


class Memory(NamedTuple):
    """Whether a noise is a mask, and how it forgets.

    The decay rate is infinite if the noise is fresh, or has a list of correlations in `lags`.
    """

    is_mask: bool
    decay_rate: float
    lags: tuple[float, ...] = ()

    def __repr__(self) -> str:
        # It is part of a job's key, which leaves defaults out.
        lags = f", lags={self.lags}" if self.lags else ""
        return f"Memory(is_mask={self.is_mask}, decay_rate={self.decay_rate}{lags})"

    @classmethod
    def of(cls, noise: Noise) -> Self:
        return cls(isinstance(noise.process, MaskProcess), noise.decay_rate, noise.correlations)

    @property
    def process(self) -> Process:
        """A Gaussian process with the same correlations."""
        if self.lags:
            return MovingSumProcess(1.0, lags=self.lags)
        return GaussianProcess(1.0, self.decay_rate)

    def diffusion(self, dt: float) -> float:
        """Return how fast the variance of the integral of this noise grows, at unit variance."""
        return max(0.0, dt + 2 * self.process.transform(0, dt))

    def lag(self, dynamics: Dynamics, curvature: float) -> float:
        """Return how long the noise remembers, over the time in which the weights follow it.

        For a flow this is rate * curvature / gamma. For fresh noise it is 0.
        """
        correlation_time = abs(self.process.transform(0, dt=0 if dynamics.is_continuous else 1))
        return dynamics.drift_speed * curvature * correlation_time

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
    """Return the arrays in which a job stores its doubts. `reasons` is (cell, replica), and "" is
    none.
    """
    return {"flagged": (reasons != "").astype(float), "flag": reasons.astype(str)}


def in_float64(cell: Cell) -> Cell:
    """Return the cell as theory computes it, whatever the run's own engine and precision."""
    return cell.but(precision="float64", engine=GENERAL, device="cpu")


def response_of(cell: Cell, dt: float, decay_rates: np.ndarray, lags: ArrayLike = ()) -> Response:
    """Return how a cell's weights respond to noises with these decay rates, a flat array.

    `lags` (noise, lag) has the correlations of those that are moving sums, and 0 for the others.
    """
    dynamics, persistence = cell.dynamics, np.exp(-decay_rates * dt)
    if dynamics.is_continuous and np.isfinite(decay_rates).all():
        return FlowResponse(decay_rates, dynamics.speed)
    # Fresh noise has no limit in continuous time, so its flow is descent with the step rate * dt.
    return DescentResponse(
        dynamics.speed * dt, persistence, dynamics.momentum, dynamics.nesterov, lags
    )
