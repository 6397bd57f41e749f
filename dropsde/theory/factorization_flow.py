"""The whole run of a noisy matrix factorization, to first order in the noise's variance."""

from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm
from numpy.typing import ArrayLike

from dropsde.errors import InputError
from dropsde.runtime.threads import one_blas_thread
from dropsde.theory.arguments import Declined, shape_of_paths
from dropsde.theory.factorization_jitter import Jitter, Problems
from dropsde.theory.response import DescentResponse, Response

# The largest rows x columns. A step diagonalizes a matrix with that many rows.
MAX_ENTRIES = 400
# A path is flagged if, in the last half of its time, the jitter makes more than this share of R.
MAX_JITTER_SHARE = 0.1

STRONG_NOISE = "the noise is too strong and slow for an expansion in its variance"
UNSTABLE = "the step is too large for the curvature, so descent is unstable"
STOPPED = "the prediction needs too many steps, so it stops early"

_TOLERANCE = 1e-3
_MAX_STEPS = 5000
# Paths advance in groups whose entries x entries matrices hold this many numbers, to stay in cache.
_GROUP_SIZE = 2**16


@dataclass(frozen=True)
class FactorizationPrediction:
    """The mean factors (..., time, row or column, unit), and the mean loss and R (..., time).

    `flags` maps each reason for doubt to a boolean array (...) of the paths to which it applies.
    A path that is unstable or stops early is NaN from there on.
    """

    u: np.ndarray
    v: np.ndarray
    loss: np.ndarray
    regularizer: np.ndarray
    flags: dict[str, np.ndarray]


def predict_factorization(
    u: ArrayLike,
    v: ArrayLike,
    *,
    gram: ArrayLike,
    moment: ArrayLike,
    constant: ArrayLike,
    variance: ArrayLike,
    times: ArrayLike,
    response: Response,
    masks: bool = False,
) -> FactorizationPrediction:
    """Predict the runs that start at u (..., row, unit) and v (..., column, unit).

    The loss is m' gram m - 2 moment . m + constant, where m holds the rows of U diag(1 + eta) V'
    one after another. `moment` is (..., entry). `gram` has the same leading axes, and is either
    (..., entry, entry) or only its diagonal (..., entry). `times` (..., time) are on the response's
    clock: rate * t for a flow, and lr * steps for descent. The leading axes broadcast, as do
    `constant`, `variance` and the response's settings, which here hold one value per path. With
    `masks`, eta is a Bernoulli or telegraph mask with p = variance / (1 + variance), and otherwise
    it is Gaussian.

    `Jitter` states the equations. Each path takes its own steps, so that it does not depend on the
    others. Descent's mean path is taken as a flow, which is off by order lr while the loss falls.

    Raises `Declined` above MAX_ENTRIES entries, and for momentum or lags.
    """
    u, v, gram, moment, times = (np.asarray(array, float) for array in (u, v, gram, moment, times))
    if min(u.ndim, v.ndim) < 2 or u.shape[-1] != v.shape[-1]:
        raise InputError("u and v must be matrices with the same number of columns.")
    entries = u.shape[-2] * v.shape[-2]
    if entries > MAX_ENTRIES:
        raise Declined(f"{entries:,} matrix entries are too many; the limit is {MAX_ENTRIES}")
    if np.ndim(masks):
        raise InputError("masks must be True or False, for all paths at once.")
    if isinstance(response, DescentResponse) and response.momentum:
        raise Declined("the prediction for a factorization has no momentum")
    if isinstance(response, DescentResponse) and np.size(response.lags):
        raise Declined("the prediction for a factorization has no lags")
    if moment.shape[-1:] != (entries,) or gram.shape not in (
        moment.shape,
        (*moment.shape, entries),
    ):
        raise InputError(
            f"moment must have the {entries} entries of U V' on its last axis, and gram must have "
            "moment's shape, or one more such axis."
        )
    if gram.shape == moment.shape:
        gram = gram[..., None] * np.eye(entries)
    if not (times.ndim and np.isfinite(times).all() and (np.diff(times, prepend=0) >= 0).all()):
        raise InputError("times must be finite, at least 0 and in rising order.")
    if not (np.asarray(variance) >= 0).all():
        raise InputError("variance must be at least 0.")

    names = ("lr", "persistence") if isinstance(response, DescentResponse) else ("gamma", "rate")
    numbers = [constant, variance, *(getattr(response, name) for name in names)]
    # Each argument, with the number of its last axes that do not count paths.
    arguments = [(u, 2), (v, 2), (times, 1), (gram, 2), (moment, 1)]
    arguments += [(np.asarray(array, float)[..., None, None], 2) for array in numbers]
    if not all(np.isfinite(array).all() for array, _ in arguments[:-2]):
        raise InputError("the factors, the loss and the variance must be finite.")
    labels = "u", "v", "times", "gram", "moment", "constant", "variance", *names
    shape = shape_of_paths(
        **{
            label: array.shape[:-axes]
            for label, (array, axes) in zip(labels, arguments, strict=True)
        }
    )
    arrays = [
        np.broadcast_to(array, (1, *shape, *array.shape[-axes:])) for array, axes in arguments
    ]

    paths, count, groups = int(np.prod(shape)), max(1, _GROUP_SIZE // entries**2), []
    with one_blas_thread():
        for first in range(0, paths, count):
            chosen = np.unravel_index(np.arange(first, min(first + count, paths)), (1, *shape))
            left, right, clocks, grams, moments, constants, variances, *settings = (
                array[chosen] for array in arrays
            )
            responses = type(response)(settings[0], settings[1])
            problems = Problems.of(
                u.shape[-2], grams, moments, constants, variances, responses, masks
            )
            groups.append(_integrate(problems, np.concatenate([left, right], 1), clocks))
    weights, observed, unstable = (
        np.concatenate(parts).reshape(shape + parts[0].shape[1:])
        for parts in zip(*groups, strict=True)
    )

    loss, regularizer, from_jitter = np.moveaxis(observed, -1, 0)
    late = np.broadcast_to(times >= times[..., -1:] / 2, loss.shape)
    flags = {
        STRONG_NOISE: (late & (abs(from_jitter) > MAX_JITTER_SHARE * regularizer)).any(-1),
        UNSTABLE: unstable,
        STOPPED: np.isnan(loss).any(-1) & ~unstable,
    }
    u, v = np.split(weights, [u.shape[-2]], axis=-2)
    return FactorizationPrediction(u, v, loss, regularizer, flags)


def _integrate(
    problems: Problems, weights: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weights and `Jitter.observables` at the times, and which paths became unstable.

    `weights` is (path, row of U and then of V, unit), and `times` is (path, time). This is the
    exponential Runge-Kutta method of second order (Cox and Matthews's ETD2RK), with G as its linear
    part. G holds all the stiffness, and the drift has diagonalized it already.
    """
    paths, count = times.shape
    recorded = np.full((paths, count, *weights.shape[1:]), np.nan)
    observed, unstable = np.full((paths, count, 3), np.nan), np.zeros(paths, bool)
    now, filled, steps = np.zeros(paths), np.zeros(paths, int), np.full(paths, np.inf)
    running = np.arange(paths)
    for _ in range(_MAX_STEPS + count):
        jitter = Jitter(problems, weights)
        unstable[running] = jitter.unstable
        due = (times[running] == now[running, None]) & (np.arange(count) >= filled[running, None])
        due &= ~jitter.unstable[:, None]
        if due.any():
            path, time = due.nonzero()
            recorded[running[path], time] = weights[path]
            observed[running[path], time] = jitter.observables()[path]
            filled[running] += due.sum(1)
        continues = (filled[running] < count) & ~jitter.unstable
        if not continues.any():
            break

        velocity, length = jitter.drift(), norm(weights, axis=(1, 2)) + 1e-100
        goal = times[running, np.minimum(filled[running], count - 1)]
        # The weights move by at most their own length, so that a trial step cannot overflow.
        longest = np.minimum(steps[running], length / (norm(velocity, axis=(1, 2)) + 1e-200))
        pieces = np.maximum(1, np.ceil((goal - now[running]) / longest))
        step = (goal - now[running]) / pieces
        move = jitter.relaxed(velocity, step, 1)
        change = Jitter(problems, weights + move).drift() - velocity + jitter.times_g(move)
        correction = jitter.relaxed(change, step, 2)

        error = norm(correction, axis=(1, 2)) / (_TOLERANCE * length)
        accepted = error <= 1
        weights = np.where(accepted[:, None, None], weights + move + correction, weights)
        now[running] = np.where(
            accepted, np.where(pieces == 1, goal, now[running] + step), now[running]
        )
        steps[running] = np.where(step > 0, step, 1) * np.clip(0.8 / np.sqrt(error + 1e-9), 0.2, 5)
        if not continues.all():
            running, weights, problems = (
                running[continues],
                weights[continues],
                problems.only(continues),
            )
    return recorded, observed, unstable
