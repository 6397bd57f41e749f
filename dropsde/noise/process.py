"""The protocol of a noise process: how eta is drawn, and what theory may know about it.

Reading a scenario imports this module and the processes, and must stay quick. So they do not import
torch or numba, nor NumPy until it is needed, and call the methods of the tensors that they get.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

from dropsde.schedules import CONSTANT, Constant, Curve, Product, Schedule, Times

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike
    from torch import Tensor


class Draws(Protocol):
    """The random numbers of one step, with one number for each value of eta.

    Each call returns new, independent numbers. They are a function of the seed, the site, the
    replica, the step and the order of the calls, so all cells of a sweep get the same ones.
    """

    def uniform(self) -> Tensor:
        """Return uniform numbers between 0 and 1, in float64."""

    def normal(self) -> Tensor:
        """Return standard normal numbers, in the run's precision."""

    def words(self) -> Tensor:
        """Return integers that are uniform on [-2^31, 2^31)."""


@dataclass(frozen=True)
class Process(ABC):
    """A stationary random process eta with mean 0. Each unit has an independent copy of it.

    Engines get eta from `init` and `advance`, which work entry by entry on tensors of any shape.
    Theory asks for `variance`, `correlation` and `transform`. The noise check compares what is
    drawn with those, and with `cdf`.

    A new process defines `init`, `advance`, `cdf` and `kurtosis`. If its correlation is not
    exp(-decay_rate * lag), it defines `correlation` and `transform` too.
    """

    # The variance of the values that are drawn, which is that of the noise while it acts.
    peak_variance: float
    # The rate at which the process forgets: infinite for fresh noise, and 0 for frozen noise.
    decay_rate: float = math.inf
    # The factor of the variance at each time. The process runs on while the factor is 0.
    schedule: Schedule = CONSTANT
    # The variance and the decay rate at each time, if they have schedules. The two numbers above
    # are then their largest values, and `init`, `advance` and `cdf` describe the noise at those.
    variances: Schedule | None = field(default=None, kw_only=True)
    decay_rates: Curve | None = field(default=None, kw_only=True)

    # What declarations and stored states call the process. By default, its class's name.
    name: ClassVar[str]
    # Whether another variance only multiplies the values, and leaves the law's shape as it is.
    variance_only_scales: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        # Not inherited, or a subclass with another law would pass for its parent.
        cls.name = vars(cls).get("name", cls.__name__)

    @abstractmethod
    def init(self, draws: Draws) -> Tensor:
        """Return values from the stationary law. Fresh noise takes these at every step."""

    @abstractmethod
    def advance(self, eta: Tensor, draws: Draws, dt: float) -> Tensor:
        """Return the values a time `dt` after `eta`. This must be exact in law at any `dt`."""

    def variance(self, time: Times) -> Times:
        """Return the variance with which the noise acts at a time, or at each of some times."""
        level = self.variances(time) if self.variances else self.peak_variance
        return level * self.schedule(time)

    @property
    def changes_law(self) -> bool:
        """Whether a schedule changes how values are drawn, and not only their `amplitude`."""
        return bool(self.decay_rates or (self.variances and not self.variance_only_scales))

    def amplitude(self, time: np.ndarray) -> np.ndarray:
        """Return the factor by which the drawn values are multiplied before they act.

        Where the variance only scales the values, they are drawn at the peak variance throughout.
        A schedule that went into the kicks instead would lag by the correlation time.
        """
        if self.variances and self.variance_only_scales and self.peak_variance:
            return (self.variances(time) / self.peak_variance) ** 0.5
        return 0.0 * time + 1.0

    def drawn_variance(self, time: Times) -> Times:
        """Return the variance of the values that are drawn at a time, before their `amplitude`."""
        if self.variances and not self.variance_only_scales:
            return self.variances(time)
        return 0.0 * time + self.peak_variance

    def held_at(self, time: float) -> Self:
        """Return the process without schedules whose values have the law of those drawn then."""
        variance = float(self.drawn_variance(time))
        return replace(self, peak_variance=variance, variances=None, decay_rates=None)

    def decay(self, steps: np.ndarray, dt: float) -> np.ndarray:
        """Return the integral of the decay rate over each of the steps, which last `dt`.

        Here the process's schedules must count time in steps.
        """
        if not self.decay_rates:
            return 0.0 * steps + self.decay_rate * dt
        integral = self.decay_rates.integral
        return dt * (integral(steps + 1) - integral(steps)).clip(0)

    def correlation(self, lag: ArrayLike) -> np.ndarray:
        """Return the correlation C of two values that are a time `lag` apart."""
        import numpy as np

        lag = np.abs(lag)
        # Fresh noise at no lag would give infinity times 0.
        return np.exp(-np.where(lag > 0, self.decay_rate, 0.0) * lag)

    def transform(self, rate: float, dt: float = 0.0) -> float:
        """Return the Laplace transform of the correlation: the integral of C(t) exp(-rate t).

        It says how far a mode of the weights that relaxes at `rate` follows the noise. At the rate
        0 it is the correlation time. With `dt`, the integral becomes the sum over whole steps
        k >= 1 of dt C(k dt) exp(-rate (k - 1) dt).
        """
        total_rate = self.decay_rate + rate
        if not total_rate:
            return math.inf
        if not dt:
            return 1 / total_rate
        return dt * math.exp(-self.decay_rate * dt) / -math.expm1(-total_rate * dt)

    @abstractmethod
    def cdf(self, values: np.ndarray) -> np.ndarray:
        """Return the chance that eta is at most each of `values`, under the stationary law."""

    @property
    @abstractmethod
    def kurtosis(self) -> float:
        """The fourth moment over the squared variance. It sets the error bars of checks."""

    @property
    def correlated(self) -> bool:
        """Whether a value depends on the one before it, so that a run has to carry eta along."""
        return math.isfinite(self.decay_rate)

    @property
    def memory_time(self) -> float:
        """Roughly how long a value bears on later ones. It is 0 for fresh noise."""
        return self.transform(0)

    def sampling_variances(self, lag: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how much two statistics of values x and y, a time `lag` apart, scatter.

        The first is the variance of x y over the squared variance of eta. The second is the
        variance of (y - x)^2 over its squared mean. These formulas are exact for a process that
        either keeps its value or redraws it. One that moves in small steps scatters less.
        """
        kept = self.correlation(lag)
        of_product = kept * self.kurtosis + 1 - kept - kept**2
        return of_product, (self.kurtosis + 3) / (2 * (1 - kept)).clip(1e-200) - 1

    def with_variance(self, variance: float) -> Self:
        """Return the same kind of process with another peak variance."""
        return replace(self, peak_variance=variance)

    def times(self, factor: float) -> Self:
        """Return the same kind of process with `factor` times the variance, at all times."""
        variances = self.variances and Product((self.variances, Constant(factor)))
        return replace(self.with_variance(self.peak_variance * factor), variances=variances)

    def factor_from(self, name: str, variance: float) -> float | None:
        """Return the factor that turns stored values of another process into values of this one.

        `name` and `variance` describe the other process. None means that there is no such factor.
        """
        if name != self.name:
            return None
        if variance == self.peak_variance:
            return 1.0
        can_rescale = self.variance_only_scales and variance > 0
        return math.sqrt(self.peak_variance / variance) if can_rescale else None
