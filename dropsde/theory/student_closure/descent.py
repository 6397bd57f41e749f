"""The student under gradient descent with fresh noise at every step."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dropsde.simd.kernel import inline, kernel
from dropsde.theory import arguments
from dropsde.theory.relu_field import ReluSum, update_field
from dropsde.theory.student_closure import integration
from dropsde.theory.student_closure.gauss_newton import (
    Modes,
    directions_of,
    leading_modes,
    norms_of,
)
from dropsde.theory.student_closure.integration import (
    Fluctuations,
    Schedules,
    StudentPrediction,
    fluctuations_of,
    free_shares,
    just_before,
)

# A stride does not foresee how G changes. One unit that turns changes it by about a^2, so a stride
# covers at most this share of the time 1 / ((1 + v) a^2).
_LONGEST_STRIDE = 0.5
# The equations divide by the step size, so this share of it stands in for a schedule's zero.
_LEAST_LR = 1e-9


def predict_student_descent(
    initial_weights: ArrayLike,
    teacher: ArrayLike,
    *,
    beta: float,
    variance: ArrayLike,
    lr: ArrayLike,
    steps: ArrayLike,
    schedules: Schedules | None = None,
) -> StudentPrediction:
    """Predict w <- w - lr grad L(w, eta) with a fresh eta at every step, after each of `steps`.

    `initial_weights` is (..., unit, dim) and `teacher` is (teachers, dim). `variance`, which is
    p / (1 - p) for Bernoulli dropout, and `lr` broadcast against the leading axes, and each path's
    result is the same as if it were alone.

    Each unit has a mean m and a variance V of its norm. With G's eigenpairs h_k and Q_k,
    P_jk = Q_jk . m_j / |m_j|, and * elementwise, the modes' gradient noise and their covariance are

        B    = v h h' * (P' diag(|m|^2 + V) P)
        S_kl = lr^2 B_kl sum_(i < step) ((1 - lr h_k) (1 - lr h_l))^i,

    and with free_j = 1 - sum_k P_jk^2 h_k / (h_k + v a^2), one step is

        m   <- m - lr (grad L + v a^2 m)
        V_j <- (1 - lr v a^2)^2 V_j
               + lr^2 v free_j [(P (B + h h' * S) P')_jj + (grad_j L . m_j / |m_j|)^2].

    This is unstable once lr (h_max + v a^2) >= 2, which is checked whenever the number of steps
    has grown by a quarter. Such a path is flagged, and is NaN after the last check that it passed.
    Under `schedules`, v and lr take their present values.
    """
    weights = arguments.checked_weights("initial_weights", initial_weights)
    teacher = arguments.checked_teacher(teacher, weights.shape[-1])
    gain = arguments.checked_beta(beta) / weights.shape[-2]
    steps = arguments.checked_times("steps", steps, whole=True)
    shape, (weights, variances, lrs) = arguments.broadcast_paths(
        weights,
        variance=arguments.checked_setting("variance", variance, may_be_zero=True),
        lr=arguments.checked_setting("lr", lr, may_be_zero=False),
    )

    def build(paths: np.ndarray) -> DescentClosure:
        settings = variances[paths], float(lrs[paths[0]])
        return DescentClosure(weights[paths], teacher, gain, *settings, schedules, steps[-1])

    return integration.predict(build, shape, weights, lrs, variances > 0, steps, schedules)


class Coefficients(NamedTuple):
    """The coefficients of the steps of m and V, which stay fixed between two refreshes."""

    gain: float
    lr: float
    variance: np.ndarray  # v: (path)
    modes: Modes
    kicks: np.ndarray  # (P (B + h h' * S) P')_jj: (path, unit)
    free: np.ndarray  # (path, unit)
    longest_strides: np.ndarray  # In steps: (path)


class DescentClosure:
    """The `Closure` of a batch of paths of descent with one step size."""

    def __init__(
        self,
        weights: np.ndarray,
        teacher: np.ndarray,
        gain: float,
        variance: np.ndarray,
        lr: float,
        schedules: Schedules | None = None,
        horizon: float = math.inf,
    ) -> None:
        self.gain, self.teacher, self._variance, self._lr = gain, teacher, variance, lr
        self._means, self._norm_variances = weights.copy(), np.zeros(weights.shape[:2])
        self._schedules, self._horizon = schedules, horizon
        # The sum of the step sizes so far.
        self._travelled = 0.0
        self._stable = np.ones(len(weights), bool)
        self._relu_sum = ReluSum.allocate(weights.shape[1], teacher)
        self._relu_sum.gains[: weights.shape[1]] = gain
        self._modes: Modes | None = None

    def next_refresh(self, time: float) -> float:
        end = time + 1 + math.floor(integration.REFRESH_SHARE * time)
        if self._schedules and self._horizon:
            return min(end, math.ceil(self._schedules.longest_stretch(time, self._horizon)))
        return end

    def refresh(self, time: float) -> Fluctuations:
        self._modes = modes = leading_modes(self._means, self.gain, self._modes)
        fluctuations = self._respond(modes, time, just_before(time))
        if self._schedules:
            # What is observed now has the present values, and the next stretch those at its middle.
            self._respond(modes, time, (time + self.next_refresh(time) - 1) / 2)
        return fluctuations

    def _respond(self, modes: Modes, time: float, of_settings: float) -> Fluctuations:
        """Set the coefficients after `time` steps, with the settings of the step `of_settings`."""
        lr, v, steps_of_this_size = self._lr, self._variance, time
        if schedules := self._schedules:
            lr *= max(schedules.lr(of_settings), _LEAST_LR)
            v, steps_of_this_size = v * schedules.variance(of_settings), self._travelled / lr
        decay, squares = v * self.gain**2, norms_of(self._means) ** 2 + self._norm_variances
        self._stable &= np.isfinite(squares).all(-1)
        h, radial = modes.curvatures, modes.components(directions_of(self._means))
        self._stable &= lr * (h[:, -1] + decay) < 2

        products = h[:, :, None] * h[:, None]
        forces = v[:, None, None] * products * (radial.mT @ (squares[..., None] * radial))
        kept = (1 - lr * h) ** round(steps_of_this_size)
        damping = h[:, :, None] + h[:, None] - lr * products
        covariance = lr * forces * (1 - kept[:, :, None] * kept[:, None]) / damping
        kicks = ((radial @ (forces + products * covariance)) * radial).sum(-1)
        free = free_shares(h, radial, decay)
        turning_steps = _LONGEST_STRIDE / (lr * (1 + v) * self.gain**2)
        strides = np.maximum(np.minimum(integration.STEP_SHARE * time, turning_steps) // 1, 1)
        # An unstable path takes no steps.
        strides[~self._stable] = np.inf
        self._coefficients = Coefficients(self.gain, lr, v, modes, kicks, free, strides)
        excess_loss = (h * np.diagonal(covariance, 0, 1, 2)).sum(-1) / 2
        if time > 0:
            excess_loss[~self._stable] = np.nan
        return fluctuations_of(radial, covariance, excess_loss, free)

    def advance(self, start: float, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        paths, width, dim = self._means.shape
        records = np.empty((paths, stops.size, 1, width, dim)), np.empty((paths, stops.size, width))
        spans = np.diff(stops, prepend=start).astype(np.int64)
        shortfalls = np.empty(self._coefficients.modes.curvatures.shape[1])
        moments = self._means, self._norm_variances
        self._travelled += self._coefficients.lr * spans.sum()
        _advance(*moments, self._coefficients, self._relu_sum, shortfalls, spans, *records)
        return records


@kernel
def _advance(
    means: np.ndarray,
    norm_variances: np.ndarray,
    coefficients: Coefficients,
    relu_sum: ReluSum,
    shortfalls: np.ndarray,
    spans: np.ndarray,
    recorded_means: np.ndarray,
    recorded_variances: np.ndarray,
) -> None:
    """Cover each span of steps in strides, and record m and V at its end."""
    paths, width, dim = means.shape
    for path in range(paths):
        for stop in range(spans.size):
            left = spans[stop]
            for strides in range(math.ceil(left / coefficients.longest_strides[path]), 0, -1):
                steps = left // strides
                _stride(
                    means[path],
                    norm_variances[path],
                    coefficients,
                    relu_sum,
                    shortfalls,
                    path,
                    steps,
                )
                left -= steps
            for unit in range(width):
                recorded_variances[path, stop, unit] = norm_variances[path, unit]
                for axis in range(dim):
                    recorded_means[path, stop, 0, unit, axis] = means[path, unit, axis]


@inline
def _stride(
    means: np.ndarray,
    norm_variances: np.ndarray,
    coefficients: Coefficients,
    relu_sum: ReluSum,
    shortfalls: np.ndarray,
    path: int,
    steps: int,
) -> None:
    """Take several steps with one gradient, as if the Hessian of L were G. One step is exact.

    Along a mode of curvature c = h + v a^2, they move by lr sum_i (1 - lr c)^i times the gradient.
    All weights first move as if h were 0, and `shortfalls` (mode) then corrects each mode of G.
    """
    gain, lr, v = coefficients.gain, coefficients.lr, coefficients.variance[path]
    curvatures, vectors = coefficients.modes.curvatures[path], coefficients.modes.vectors[path]
    (width, dim), decay = means.shape, v * gain**2
    for unit in range(width):
        for axis in range(dim):
            relu_sum.rows[axis, unit] = means[unit, axis]
    update_field(relu_sum)

    flat_move = lr * _geometric_sum(1 - lr * decay, steps)
    kept = (1 - lr * decay) ** 2
    kept_at_end, heating = kept**steps, lr**2 * v * _geometric_sum(kept, steps)
    for mode in range(shortfalls.size):
        shortfalls[mode] = 0
    for unit in range(width):
        radial = 0.0
        for axis in range(dim):
            radial += gain * relu_sum.field[axis, unit] * relu_sum.directions[axis, unit]
            gradient = gain * relu_sum.field[axis, unit] + decay * means[unit, axis]
            means[unit, axis] -= flat_move * gradient
            for mode in range(shortfalls.size):
                shortfalls[mode] += vectors[axis, unit, mode] * gradient
        heat = coefficients.free[path, unit] * (coefficients.kicks[path, unit] + radial**2)
        norm_variances[unit] = kept_at_end * norm_variances[unit] + heating * heat
    if steps == 1:
        return
    for mode in range(shortfalls.size):
        move = lr * _geometric_sum(1 - lr * (curvatures[mode] + decay), steps)
        shortfalls[mode] *= flat_move - move
    for unit in range(width):
        for axis in range(dim):
            correction = 0.0
            for mode in range(shortfalls.size):
                correction += vectors[axis, unit, mode] * shortfalls[mode]
            means[unit, axis] += correction


@inline
def _geometric_sum(ratio: float, terms: int) -> float:
    """Return 1 + ratio + ratio^2 + ..., with so many terms."""
    return terms if terms == 1 or abs(1 - ratio) < 1e-10 else (1 - ratio**terms) / (1 - ratio)
