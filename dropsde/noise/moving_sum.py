"""Gaussian noise with a given list of correlations, which is a moving sum of fresh noise.

With fresh standard normals x_n and q + 1 *taps* a_j, the noise

    eta_n = sigma (a_0 x_n + ... + a_q x_(n+q))

has the correlations C(k) = sum_j a_j a_(j+k), which are 0 beyond q. The taps (1, -1) / sqrt(2) give
anticorrelated noise, with C(1) = -1/2: each step takes back the kick of the step before it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from dropsde.errors import ScenarioError
from dropsde.noise.laws import GaussianProcess
from dropsde.noise.process import Draws

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike
    from torch import Tensor

MAX_LAGS = 300
# Where the spectrum touches 0, Newton's method converges only linearly, and stalls above rounding.
_NEWTON_STEPS, _EXACT, _ACCEPTED = 100, 1e-14, 1e-9
_FREQUENCIES_PER_LAG = 1024


@dataclass(frozen=True)
class MovingSumProcess(GaussianProcess):
    """Gaussian noise on whole steps, whose correlations C(1), C(2) and so on are the `lags`.

    One value does not determine the law of the next, so it has no `advance`. The sampler sums the
    normals of the random stream, which it can have for any step, with the `taps`.
    """

    lags: tuple[float, ...] = ()

    name = "moving_sum"

    @property
    def taps(self) -> tuple[float, ...]:
        """The weights of the fresh normals in a value of unit variance."""
        return taps_of(self.lags)

    @property
    def correlated(self) -> bool:
        return True

    @property
    def memory_time(self) -> float:
        return float(len(self.lags))

    def advance(self, eta: Tensor, draws: Draws, dt: float) -> Tensor:
        raise NotImplementedError("a moving sum is drawn through its taps")

    def correlation(self, lag: ArrayLike) -> np.ndarray:
        """Return C at a lag in steps. Between whole steps it is interpolated, for drawing."""
        import numpy as np

        return np.interp(np.abs(lag), range(len(self.lags) + 2), [1, *self.lags, 0])

    def transform(self, rate: float, dt: float = 0.0) -> float:
        """Return the sum over k >= 1 of C(k) exp(-rate (k - 1)). Its time always counts steps."""
        return sum(value * math.exp(-rate * k) for k, value in enumerate(self.lags))

    def factor_from(self, name: str, variance: float) -> None:
        # Its values follow from the step alone, so a run that goes on needs no stored ones.
        return None


@lru_cache(maxsize=1024)
def taps_of(lags: tuple[float, ...]) -> tuple[float, ...]:
    """Return the taps of the noise with these correlations, or raise an error if there is none.

    There is one if the spectrum 1 + 2 sum_k C(k) cos(k omega) is nowhere negative. The taps solve
    quadratic equations, on which Newton's method converges from (1, 0, ..., 0) (Wilson, 1969).
    """
    import numpy as np

    wanted, count = np.array([1.0, *lags]), len(lags) + 1
    least = float(2 * np.fft.rfft(wanted, _FREQUENCIES_PER_LAG * count).real.min() - 1)
    lag, tap = np.indices((count, count))
    taps = best = np.append(1.0, np.zeros(count - 1))
    error = math.inf
    for _ in range(_NEWTON_STEPS if least > -_ACCEPTED else 0):
        # The derivative of C(k) by a_j is a_(j+k) + a_(j-k). Taps beyond either end are 0.
        padded = np.append(taps, np.zeros(count))
        jacobian = padded[tap + lag] + padded[tap - lag]
        misses = jacobian @ taps / 2 - wanted
        if abs(misses).max() < error:
            best, error = taps, abs(misses).max()
        if error < _EXACT:
            break
        taps = taps - np.linalg.lstsq(jacobian, misses)[0]
    if error > _ACCEPTED:
        factor = math.floor(1e4 / (1 - min(least, -1e-5))) / 1e4
        raise ScenarioError(
            "no process has these correlations: their spectrum 1 + 2 sum C(k) cos(k omega) must "
            f"stay at or above 0, and it reaches {least:.3g}. Multiply them by {factor:g} or less.",
            "lags",
        )
    return tuple(best.tolist())
