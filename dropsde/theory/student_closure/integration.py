"""The time loop that the flow and descent share, and the flags on its result."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from dropsde.runtime.threads import one_blas_thread
from dropsde.simd.kernel import share_out
from dropsde.theory.student_closure.observables import (
    Fluctuations,
    Observation,
    StudentPrediction,
    observe,
)

STRONG_NOISE = "the noise is too strong and slow for the theory"
NARROW_STUDENT = "the student is too narrow for the theory"
UNSTABLE = "the step is too large to be stable"

# A step is at most this share of the time so far.
STEP_SHARE = 0.005
# The coefficients are computed anew whenever the time has grown by this share.
REFRESH_SHARE = 0.25
_MAX_NOISE_SHARE = 0.15
_MIN_FREE_SHARE = 0.9
# Entries of G held at once by one thread, over its paths.
_BATCH_ENTRIES = 2**18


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
) -> StudentPrediction:
    """Integrate all paths, in batches that `build` makes from the paths' numbers.

    A batch has one value of `speeds`, the rate or the step size. So its refreshes fall at times
    that each of its paths would also have alone. The paths are given along one axis, and are
    returned in `shape`.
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
                        for whole, part in zip(result, observation, strict=True):
                            whole[batch, some_times] = part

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
