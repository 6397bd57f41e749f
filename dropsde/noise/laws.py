"""The built-in noise processes: Gaussian noise, dropout masks, and no noise.

With the persistence rho = exp(-gamma dt), a Gaussian value shrinks by rho and gets a kick that
restores its variance, and a mask's value is redrawn with probability 1 - rho. Both steps are exact
at any gamma * dt. Fresh noise is rho = 0, and so is the first draw of correlated noise, which
therefore starts stationary.

Under a schedule for gamma, rho = exp(-integral of gamma over the step). When a mask's p moves to
p', the fewest further units change sides that make the share of dropped ones p' at once:

    P(drop | dropped) = (1 - rho) p' + rho min(1, p' / p)
    P(drop | kept)    = (1 - rho) p' + rho max(0, p' - p) / (1 - p)
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from dropsde.noise.process import Draws, Process
from dropsde.schedules import Times

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


class TabulatedProcess(Process):
    """A process whose step is one formula with three coefficients.

    A table of the coefficients lets compiled code, or one tensor operation, step all the cells of
    a sweep at once.
    """

    @abstractmethod
    def coefficients(self, dt: float) -> tuple[float, float, float]:
        """Return the coefficients of a step of length `dt`. An infinite one is a fresh draw."""

    @abstractmethod
    def coefficients_into(self, steps: np.ndarray, dt: float) -> np.ndarray:
        """Return the (step, coefficient) that lead to each of `steps` from the one before it.

        They follow the process's schedules, which must count time in steps. Without a schedule,
        they take the very steps of `coefficients`.
        """

    @staticmethod
    @abstractmethod
    def step(eta: Tensor, draws: Draws, coefficients: Iterable[Tensor]) -> Tensor:
        """Return the next values. The coefficients are in float64, and broadcast against `eta`."""

    def advance(self, eta: Tensor, draws: Draws, dt: float) -> Tensor:
        return self.step(eta, draws, eta.double().new_tensor(self.coefficients(dt)))

    def renewal(self, dt: float) -> float:
        """Return 1 - rho, with all its digits even where rho rounds to 1."""
        return 1.0 if math.isinf(dt) else -math.expm1(-self.decay_rate * dt)

    def renewals_into(self, steps: np.ndarray, dt: float) -> np.ndarray:
        """Return 1 - rho on the way to each of `steps` from the one before it."""
        import numpy as np

        if self.decay_rates and math.isfinite(dt):
            return -np.expm1(-self.decay(steps - 1, dt))
        return np.full(steps.shape, self.renewal(dt))


class GaussianProcess(TabulatedProcess):
    """Gaussian noise. With a finite decay rate, it is the Ornstein-Uhlenbeck process."""

    name = "gaussian"
    variance_only_scales = True
    kurtosis = 3.0

    def init(self, draws: Draws) -> Tensor:
        return math.sqrt(self.peak_variance) * draws.normal()

    def coefficients(self, dt: float) -> tuple[float, float, float]:
        """Return the leak 1 - rho, the standard deviation of the kick, and an unused 0."""
        leak = self.renewal(dt)
        return leak, math.sqrt(self.peak_variance * leak * (2 - leak)), 0.0

    def coefficients_into(self, steps: np.ndarray, dt: float) -> np.ndarray:
        import numpy as np

        leak = self.renewals_into(steps, dt)
        return np.stack([leak, np.sqrt(self.peak_variance * leak * (2 - leak)), 0 * leak], axis=1)

    @staticmethod
    def step(eta: Tensor, draws: Draws, coefficients: Iterable[Tensor]) -> Tensor:
        leak, kick, _ = (coefficient.to(eta.dtype) for coefficient in coefficients)
        # rho * eta would lose a slow decay altogether: in float32, 1 - 1e-8 is 1.
        return eta + (kick * draws.normal() - leak * eta)

    def cdf(self, values: np.ndarray) -> np.ndarray:
        import numpy as np

        return np.vectorize(math.erfc)(-values / math.sqrt(2 * self.peak_variance)) / 2

    def sampling_variances(self, lag: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 1 + self.correlation(lag) ** 2, 0 * lag + 2.0


def drop_chance_of(variance: Times) -> Times:
    """Return the p of the dropout whose mask has this variance, which is p / (1 - p)."""
    return variance / (1 + variance)


class MaskProcess(TabulatedProcess):
    """A dropout mask: eta is -1 for a dropped unit, and the variance p / (1 - p) for a kept one.

    With a finite decay rate, it is the telegraph process, which redraws each unit at that rate.
    """

    name = "two_point"

    @property
    def drop_chance(self) -> float:
        """The p of the dropout."""
        return drop_chance_of(self.peak_variance)

    @property
    def kurtosis(self) -> float:
        return self.peak_variance + 1 / self.peak_variance - 1

    def init(self, draws: Draws) -> Tensor:
        drop_below, _, kept = self.coefficients(math.inf)
        words = draws.words().double()
        return words.new_tensor(kept).where(words >= drop_below, -1)

    def coefficients(self, dt: float) -> tuple[float, float, float]:
        """Return the words below which a unit is dropped and redrawn, and a kept unit's value.

        One random word decides both: among the redrawn units, the lowest share p is dropped.
        """
        renewal = self.renewal(dt)
        return _word_at(renewal * self.drop_chance), _word_at(renewal), self.peak_variance

    def coefficients_into(self, steps: np.ndarray, dt: float) -> np.ndarray:
        """Add two coefficients: the word above which a unit takes a set value, and that value.

        Those words lie at the top of the range, so they never belong to a unit that is redrawn.
        """
        import numpy as np

        renewal, kept = self.renewals_into(steps, dt), self.drawn_variance(steps)
        before, p = drop_chance_of(self.drawn_variance(steps - 1)), drop_chance_of(kept)
        moved = np.where(
            p > before, (p - before) / (1 - before), (before - p) / before.clip(1e-300)
        )
        chances = np.stack([renewal * p, renewal, 1 - (1 - renewal) * moved])
        drop_below, redraw_below, set_from = (chances * 2**32).round() - 2**31
        words = np.minimum([drop_below, redraw_below, set_from - 1], 2**31 - 1).clip(-(2**31))
        return np.stack([*words[:2], kept, words[2], np.where(p > before, -1, kept)], axis=1)

    @staticmethod
    def step(eta: Tensor, draws: Draws, coefficients: Iterable[Tensor]) -> Tensor:
        (drop_below, redraw_below, kept, *of_schedule), words = coefficients, draws.words()
        if of_schedule:
            set_above, set_to = of_schedule
            eta = kept.to(eta.dtype).where(eta >= 0, -1)
            eta = set_to.to(eta.dtype).where(words > set_above, eta)
        return kept.to(eta.dtype).where(words >= drop_below, -1).where(words < redraw_below, eta)

    def cdf(self, values: np.ndarray) -> np.ndarray:
        p = self.drop_chance
        return p * (values >= -1) + (1 - p) * (values >= self.peak_variance)

    def with_variance(self, variance: float) -> Self:
        # By way of p, so that it is rounded as the mask of a scenario with that p is.
        p = drop_chance_of(variance)
        return replace(self, peak_variance=p / (1 - p))


class ZeroProcess(Process):
    """No noise: eta is always 0."""

    name = "zero"
    variance_only_scales = True
    kurtosis = math.nan

    def init(self, draws: Draws) -> Tensor:
        return draws.normal().zero_()

    def advance(self, eta: Tensor, draws: Draws, dt: float) -> Tensor:
        return eta

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return 1.0 * (values >= 0)


def _word_at(probability: float) -> int:
    """Return the number below which a random word lies with this probability."""
    return min(round(probability * 2**32) - 2**31, 2**31 - 1)
