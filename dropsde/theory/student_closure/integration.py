"""What the flow and descent share: the time loop, the predicted quantities and their flags."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import erf

from dropsde.runtime.threads import one_blas_thread
from dropsde.schedules import CONSTANT, Schedule, Times
from dropsde.simd.kernel import share_out
from dropsde.theory.relu_field import population_loss
from dropsde.theory.student_closure.gauss_newton import norms_of

STRONG_NOISE = "the noise is too strong and slow for the theory"
NARROW_STUDENT = "the student is too narrow for the theory"
UNSTABLE = "the step is too large to be stable"

# A step is at most this share of the time so far.
STEP_SHARE = 0.005
# The coefficients are computed anew whenever the time has grown by this share.
REFRESH_SHARE = 0.25
# Under schedules they are also computed at least so many times in a run.
_SCHEDULED_REFRESHES = 80
# The noise has gone once its strength is below this share of the most that it has been.
_GONE = 0.05
_MAX_NOISE_SHARE = 0.15
_MIN_FREE_SHARE = 0.9
# Entries of G held at once by one thread, over its paths.
_BATCH_ENTRIES = 2**18


class Schedules(NamedTuple):
    """Functions of time that multiply the variance, a flow's gamma and descent's lr, in all paths.

    `corners` are the times at which one of them jumps or bends. The equations take the present
    values. They miss the small loss that is left once the noise has gone, by a quarter or more, so
    the loss is NaN wherever lr * variance is below 5% of the most that it has been.
    """

    variance: Schedule = CONSTANT
    gamma: Schedule = CONSTANT
    lr: Schedule = CONSTANT
    corners: tuple[float, ...] = ()

    def longest_stretch(self, time: float, horizon: float) -> float:
        """Return until when the values may be taken as constant, in a run up to `horizon`."""
        later_corners = (corner for corner in self.corners if corner > time)
        return min([time + horizon / _SCHEDULED_REFRESHES, *later_corners])

    def noise_has_gone(self, times: np.ndarray) -> np.ndarray:
        """Tell for each of the times whether the noise has gone by then."""
        moments = np.unique(np.clip([0, *self.corners, *times], 0, None))
        strength = self.variance(just_before(moments)) * self.lr(just_before(moments))
        has_gone = strength < _GONE * np.maximum.accumulate(strength)
        return has_gone[moments.searchsorted(times)]


def just_before(time: Times) -> Times:
    """Return a time at which a schedule that jumps at `time` still has its earlier value."""
    return time * (1 - 1e-12)


@dataclass(frozen=True)
class StudentPrediction:
    """Expectations over the noise, for each path and time.

    `norm_spread` is the standard deviation of the units' norms over their mean. `regularizer` is
    R = (beta / n)^2 sum |w_j|^2 / 2, and `loss` is the population loss L with the noise switched
    off. `flags` maps each reason to distrust a prediction to the paths that it applies to at any of
    the times. The noise is too strong where it holds over 15% of the mean |w_j|^2. The student is
    too narrow where the network undoes over 10% of a unit's radial motion, on average.
    """

    norm_spread: np.ndarray  # (..., time)
    regularizer: np.ndarray  # (..., time)
    loss: np.ndarray  # (..., time)
    mean_weights: np.ndarray  # (..., time, unit, dim)
    flags: dict[str, np.ndarray]  # Each is boolean, (...).


class Fluctuations(NamedTuple):
    """What the weights' covariance S within G's modes adds. The leading axes are the paths'."""

    norm_variances: np.ndarray  # (P S P')_jj: (..., unit)
    common_variance: np.ndarray  # c' S c, which moves all norms together: (...)
    excess_loss: np.ndarray  # (...)
    free_share: np.ndarray  # mean(free): (...)


class Observation(NamedTuple):
    """The fields of `StudentPrediction` as (path, time, ...), and the two shares behind its
    flags.
    """

    norm_spread: np.ndarray
    regularizer: np.ndarray
    loss: np.ndarray
    mean_weights: np.ndarray
    noise_share: np.ndarray  # The part of mean |w_j|^2 that is not in the mean weights.
    free_share: np.ndarray


def free_shares(curvatures: np.ndarray, radial: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """Return the share of each unit's radial motion that G does not undo, as (path, unit).

    It is 1 - sum_k P_jk^2 h_k / (h_k + rate), where the norms would relax at `rate` (path) anyway.
    """
    return 1 - np.einsum("pjk,pk->pj", radial**2, curvatures / (curvatures + rate[:, None]))


def fluctuations_of(
    radial: np.ndarray, covariance: np.ndarray, excess_loss: np.ndarray, free: np.ndarray
) -> Fluctuations:
    """Project S (path, mode, mode) onto the norms with P (path, unit, mode)."""
    projected = radial @ covariance
    common = (projected.mean(1) * radial.mean(1)).sum(-1)
    return Fluctuations((projected * radial).sum(-1), common, excess_loss, free.mean(-1))


def observe(
    twins: np.ndarray,
    residual_variances: np.ndarray,
    fluctuations: Fluctuations,
    gain: float,
    teacher: np.ndarray,
) -> Observation:
    """Compute the observables from the twins (..., twin, unit, dim) and V (..., unit).

    Each twin's norm is taken as |N(rho, s^2)|, with rho = |w| and s^2 = V_j + (P S P')_jj. Over all
    twins, mu0 is the mean of rho, mu that of the folded Gaussian, and q that of rho^2 + s^2. Then

        norm_spread = sqrt(q - c' S c - mu^2) / mu,     R = (a^2 n / 2) q (mu0 / mu)^2.

    The last factor undoes the growth of the mean norm that the folding alone would cause.
    """
    *leading, count, width, dim = twins.shape
    rows = twins.reshape(*leading, count * width, dim)
    norms = norms_of(rows)
    variances = np.tile(np.maximum(residual_variances + fluctuations.norm_variances, 1e-200), count)
    scale = np.sqrt(2 * variances)
    ratio = np.minimum(norms / scale, 10)
    folded = (norms * erf(ratio) + scale * np.exp(-(ratio**2)) / math.sqrt(math.pi)).mean(-1)
    square = (norms**2 + variances).mean(-1)
    mean_weights = twins.mean(-3)
    return Observation(
        np.sqrt(np.maximum(square - fluctuations.common_variance - folded**2, 0)) / folded,
        gain**2 * width / 2 * square * (norms.mean(-1) / folded) ** 2,
        population_loss(rows, gain / count, teacher) + fluctuations.excess_loss,
        mean_weights,
        1 - (norms_of(mean_weights) ** 2).mean(-1) / square,
        fluctuations.free_share,
    )


class Closure(Protocol):
    """The moments of a batch of paths, with the coefficients of their equations."""

    gain: float
    teacher: np.ndarray

    def next_refresh(self, time: float) -> float:
        """Return the time until which coefficients that were computed at `time` may be used."""

    def refresh(self, time: float) -> Fluctuations:
        """Compute the coefficients from the present moments."""

    def advance(self, start: float, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Move on through the stops, and return the twins and V at each, as (path, stop, ...)."""


def predict(
    build: Callable[[np.ndarray], Closure],
    shape: tuple[int, ...],
    weights: np.ndarray,
    speeds: np.ndarray,
    noisy: np.ndarray,
    times: np.ndarray,
    schedules: Schedules | None,
) -> StudentPrediction:
    """Integrate all paths, in batches that `build` makes from the paths' numbers.

    `weights` is (path, unit, dim), and the result has the paths in `shape`. `speeds` (path) is the
    rate or the step size, and `noisy` (path) says whether the variance is above 0. A batch has one
    speed, so its refreshes fall at times that each of its paths would also have alone.
    """
    paths, width, dim = weights.shape
    trailing = {"mean_weights": (width, dim)}
    result = Observation(
        *(np.empty((paths, times.size, *trailing.get(name, ()))) for name in Observation._fields)
    )
    batch_size = max(1, _BATCH_ENTRIES // (width * dim) ** 2)

    def work(start: int, stop: int) -> None:
        for speed in np.unique(speeds[start:stop]):
            alike = start + np.flatnonzero(speeds[start:stop] == speed)
            for batch in np.array_split(alike, -(-alike.size // batch_size)):
                # An unstable path may overflow before it is found and flagged.
                with np.errstate(all="ignore"):
                    for some_times, observation in _follow(build(batch), times):
                        for recorded, part in zip(result, observation, strict=True):
                            recorded[batch, some_times] = part

    # The matrices are small, and BLAS's own threads would compete with these.
    with one_blas_thread():
        share_out(work, paths)
    lost = np.logical_or.accumulate(~np.isfinite(result.loss + result.norm_spread), axis=1)
    for part in result:
        part[lost] = np.nan
    flags = {
        STRONG_NOISE: (result.noise_share > _MAX_NOISE_SHARE).any(1).reshape(shape),
        # Without noise there is nothing to approximate, at any width.
        NARROW_STUDENT: ((result.free_share < _MIN_FREE_SHARE).any(1) & noisy).reshape(shape),
        UNSTABLE: lost[:, -1].reshape(shape),
    }
    if schedules:
        result.loss[:, schedules.noise_has_gone(times)] = np.nan
    spread, regularizer, loss, means = (part.reshape(shape + part.shape[1:]) for part in result[:4])
    return StudentPrediction(spread, regularizer, loss, means, flags)


def _follow(closure: Closure, times: np.ndarray) -> Iterator[tuple[slice, Observation]]:
    """Yield what is observed between each two refreshes, with its place among the times.

    The fluctuations are known only at the refreshes, and are interpolated between them.
    """
    start, done, before = 0.0, 0, closure.refresh(0.0)
    while done < times.size:
        end = min(closure.next_refresh(start), times[-1])
        inside = slice(done, int(np.searchsorted(times, end, side="right")))
        twins, residual_variances = closure.advance(start, np.append(times[inside], end))
        after = closure.refresh(end)
        if inside.stop > done:
            progress = (times[inside] - start) / (end - start or 1)
            between = (_interpolate(*ends, progress) for ends in zip(before, after, strict=True))
            moments = twins[:, :-1], residual_variances[:, :-1], Fluctuations(*between)
            yield inside, observe(*moments, closure.gain, closure.teacher)
        start, done, before = end, inside.stop, after


def _interpolate(before: np.ndarray, after: np.ndarray, progress: np.ndarray) -> np.ndarray:
    """Blend two arrays (path, ...) linearly into (path, time, ...)."""
    progress = progress.reshape(-1, *[1] * (before.ndim - 1))
    return before[:, None] + np.where(progress > 0, progress * (after - before)[:, None], 0)
