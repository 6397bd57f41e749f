"""The student under gradient flow with correlated noise.

The coefficients of the moment equations say how the network answers the noise. With the
Gauss-Newton matrix G frozen, its mode of curvature h and direction Q obeys the linear system

    g = h (x + v u) + xi,     dx/dt = -g,     du/dt = -g - gamma u,

from rest, where x is its displacement and xi is an OU force. With P_jk = Q_jk . m_j / |m_j| and
b_jk = h_k Q_jk . (m_j + y_j), the forces on the modes k and l have the covariance

    B_kl = v sum_j (b_jk b_jl + h_k h_l P_jk P_jl V_j).

Each of x, u and g - xi is a sum of two exponential filters of xi, so their moments are explicit.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dropsde.simd.kernel import inline, kernel
from dropsde.theory import arguments
from dropsde.theory.relu_field import ReluSum, update_field
from dropsde.theory.student_closure import integration
from dropsde.theory.student_closure.gauss_newton import Modes, directions_of, leading_modes
from dropsde.theory.student_closure.integration import (
    Fluctuations,
    Schedules,
    StudentPrediction,
    fluctuations_of,
    free_shares,
    just_before,
)

# Times are in units of 1 / (a^2 n), the shortest time scale that G can have.
_FIRST_STEP = 0.01
_FIRST_REFRESH = 0.1
# The equations divide by the time and by sigma, so these stand in for zero.
_LEAST_TIME = 1e-12
_LEAST_VARIANCE = 1e-14
# The filters' covariance is 0 / 0 for frozen noise, which this gamma * t stands in for.
_LEAST_DECAY = 1e-8


def predict_student_flow(
    initial_weights: ArrayLike,
    teacher: ArrayLike,
    *,
    beta: float,
    gamma: ArrayLike,
    variance: ArrayLike,
    times: ArrayLike,
    rate: ArrayLike = 1.0,
    schedules: Schedules | None = None,
) -> StudentPrediction:
    """Predict dw/dt = -rate grad L(w, eta) for stationary noise with the decay rate gamma.

    `initial_weights` is (..., unit, dim) and `teacher` is (teachers, dim). `gamma`, `variance` and
    `rate` broadcast against the leading axes, and each path's result is the same as if it were
    alone. The noise is OU or telegraph; gamma = 0 freezes it.

    Each unit has a mean m, a regression y = Cov(w, eta) / v on its own noise, and a variance V of
    its norm that y does not explain. It is replaced by the twins w+- = m +- sigma y, with the gains
    a (1 +- sigma) / 2. With phi that student's gradient without its leading gain, at rate 1,

        F+-   = -a (1 +- sigma) phi(w+-) - M w+-
        dm/dt = (F+ + F-) / 2
        dy/dt = (F+ - F-) / (2 sigma) - gamma y
        dV/dt = 2 free [D + gamma (|w+| - |w-|)^2 / 4] - 2 kappa V.

    `respond` defines M, D, kappa and free. Under `schedules`, sigma and gamma take their present
    values, and it is sigma y that goes on unchanged when sigma changes.
    """
    weights = arguments.checked_weights("initial_weights", initial_weights)
    teacher = arguments.checked_teacher(teacher, weights.shape[-1])
    gain = arguments.checked_beta(beta) / weights.shape[-2]
    times = arguments.checked_times("times", times)
    shape, (weights, gammas, variances, rates) = arguments.broadcast_paths(
        weights,
        gamma=arguments.checked_setting("gamma", gamma, may_be_zero=True),
        variance=arguments.checked_setting("variance", variance, may_be_zero=True),
        rate=arguments.checked_setting("rate", rate, may_be_zero=False),
    )

    def build(paths: np.ndarray) -> FlowClosure:
        rate = float(rates[paths[0]])
        settings = gammas[paths], variances[paths], rate
        return FlowClosure(weights[paths], teacher, gain, *settings, schedules, times[-1])

    return integration.predict(build, shape, weights, rates, variances > 0, times, schedules)


class Moments(NamedTuple):
    """The state that is integrated: the moments of each unit over the noise."""

    means: np.ndarray  # m: (path, unit, dim)
    regressions: np.ndarray  # y: (path, unit, dim)
    residual_variances: np.ndarray  # V: (path, unit)


class Coefficients(NamedTuple):
    """The coefficients of the moment equations, which stay fixed between two refreshes."""

    shrinkage: np.ndarray  # M: (path, unit, dim, dim)
    contraction: np.ndarray  # kappa: (path, unit)
    diffusion: np.ndarray  # D: (path, unit)
    free: np.ndarray  # The share of a unit's radial motion that G does not undo: (path, unit)


class StepSettings(NamedTuple):
    """What the compiled steps need besides the coefficients, in the time of rate 1."""

    gain: float
    gamma: np.ndarray  # (path)
    sigma: np.ndarray  # (path)
    longest_steps: np.ndarray  # (path)


class FlowClosure:
    """The `Closure` of a batch of flows with one rate.

    It is run at rate 1, for the time rate * t and with gamma / rate.
    """

    def __init__(
        self,
        weights: np.ndarray,
        teacher: np.ndarray,
        gain: float,
        gamma: np.ndarray,
        variance: np.ndarray,
        rate: float,
        schedules: Schedules | None = None,
        horizon: float = math.inf,
    ) -> None:
        self.gain, self.teacher = gain, teacher
        self.moments = Moments(weights.copy(), np.zeros(weights.shape), np.zeros(weights.shape[:2]))
        self._rate, self._gamma = rate, gamma / rate
        self._variance = np.maximum(variance, _LEAST_VARIANCE)
        self._schedules, self._horizon = schedules, horizon
        # The settings that the schedules multiply.
        self._full_gamma, self._full_variance = self._gamma, variance
        self._time_scale = 1 / (gain**2 * weights.shape[1])
        self._relu_sum = ReluSum.allocate(2 * weights.shape[1], teacher)
        self._modes: Modes | None = None

    def next_refresh(self, time: float) -> float:
        first = _FIRST_REFRESH * self._time_scale / self._rate
        end = time + max(first, integration.REFRESH_SHARE * time)
        if self._schedules:
            return min(end, self._schedules.longest_stretch(time, self._horizon))
        return end

    def refresh(self, time: float) -> Fluctuations:
        age = max(self._rate * time, _LEAST_TIME * self._time_scale)
        self._modes = modes = leading_modes(self.moments.means, self.gain, self._modes)
        self._coefficients, fluctuations = self._respond(modes, age, just_before(time))
        if self._schedules:
            # What is observed now has the present values, and the next stretch those at its middle.
            self._coefficients, _ = self._respond(modes, age, (time + self.next_refresh(time)) / 2)
        accurate = max(_FIRST_STEP * self._time_scale, integration.STEP_SHARE * age)
        stable = 1 / ((1 + self._variance) * modes.curvatures[:, -1])
        self._longest_steps = np.minimum(accurate, stable)
        return fluctuations

    def _respond(self, modes: Modes, age: float, time: float) -> tuple[Coefficients, Fluctuations]:
        """Take on the settings of a `time`, and respond to them. `age` is in the time of rate 1."""
        if schedules := self._schedules:
            variance = np.maximum(self._full_variance * schedules.variance(time), _LEAST_VARIANCE)
            self.moments.regressions[:] *= np.sqrt(self._variance / variance)[:, None, None]
            self._variance, self._gamma = variance, self._full_gamma * schedules.gamma(time)
        return respond(modes, *self.moments, self.gain, self._gamma, self._variance, age)

    def advance(self, start: float, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        paths, width, dim = self.moments.means.shape
        records = np.empty((paths, stops.size, 2, width, dim)), np.empty((paths, stops.size, width))
        settings = StepSettings(
            self.gain, self._gamma, np.sqrt(self._variance), self._longest_steps
        )
        spans = self._rate * np.diff(stops, prepend=start)
        _advance(self.moments, self._coefficients, settings, self._relu_sum, spans, *records)
        return records


@kernel
def _advance(
    moments: Moments,
    coefficients: Coefficients,
    settings: StepSettings,
    relu_sum: ReluSum,
    spans: np.ndarray,
    twins: np.ndarray,
    residual_variances: np.ndarray,
) -> None:
    """Cover each span of time in equal steps, and record the twins and V at its end."""
    paths, width, dim = moments.means.shape
    for path in range(paths):
        gamma, sigma = settings.gamma[path], settings.sigma[path]
        for unit in range(width):
            relu_sum.gains[unit] = settings.gain * (1 + sigma) / 2
            relu_sum.gains[width + unit] = settings.gain * (1 - sigma) / 2
        for stop in range(spans.size):
            steps = math.ceil(spans[stop] / settings.longest_steps[path])
            for _ in range(steps):
                _step(moments, coefficients, relu_sum, path, gamma, sigma, spans[stop] / steps)
            for unit in range(width):
                residual_variances[path, stop, unit] = moments.residual_variances[path, unit]
                for axis in range(dim):
                    offset = sigma * moments.regressions[path, unit, axis]
                    twins[path, stop, 0, unit, axis] = moments.means[path, unit, axis] + offset
                    twins[path, stop, 1, unit, axis] = moments.means[path, unit, axis] - offset


@inline
def _step(
    moments: Moments,
    coefficients: Coefficients,
    relu_sum: ReluSum,
    path: int,
    gamma: float,
    sigma: float,
    dt: float,
) -> None:
    """Take Euler's step in m and V, and an exponential one in y, which is stable at any gamma."""
    means, regressions = moments.means[path], moments.regressions[path]
    residual_variances, shrinkage = moments.residual_variances[path], coefficients.shrinkage[path]
    rows, gains, field, norms = relu_sum.rows, relu_sum.gains, relu_sum.field, relu_sum.norms
    width, dim = means.shape
    for axis in range(dim):
        for unit in range(width):
            rows[axis, unit] = means[unit, axis] + sigma * regressions[unit, axis]
            rows[axis, width + unit] = means[unit, axis] - sigma * regressions[unit, axis]
    update_field(relu_sum)
    damped_dt = -math.expm1(-gamma * dt) / gamma if gamma > 0 else dt
    for unit in range(width):
        twin = width + unit
        for axis in range(dim):
            up, down = -2 * gains[unit] * field[axis, unit], -2 * gains[twin] * field[axis, twin]
            for other in range(dim):
                up -= shrinkage[unit, axis, other] * rows[other, unit]
                down -= shrinkage[unit, axis, other] * rows[other, twin]
            means[unit, axis] += dt * (up + down) / 2
            change = (up - down) * (0.5 / sigma) - gamma * regressions[unit, axis]
            regressions[unit, axis] += damped_dt * change
        heat = coefficients.diffusion[path, unit] + gamma * (norms[unit] - norms[twin]) ** 2 / 4
        cooling = coefficients.contraction[path, unit] * residual_variances[unit]
        residual_variances[unit] += 2 * dt * (coefficients.free[path, unit] * heat - cooling)


def respond(
    modes: Modes,
    means: np.ndarray,
    regressions: np.ndarray,
    residual_variances: np.ndarray,
    gain: float,
    gamma: np.ndarray,
    variance: np.ndarray,
    time: float,
) -> tuple[Coefficients, Fluctuations]:
    """Compute the coefficients at a positive time from m, y and V, with gamma and v as (path).

    Write z_k(p) for the covariance of p in mode k with its own force, per unit of the force's
    variance, S for the covariance of x, and T_k = 1 + z_k(g - xi). Then

        M_j     = v sum_k T_k h_k Q_jk Q_jk'        kappa_j = v sum_k T_k h_k P_jk^2
        D_j     = -v sum_kl P_jk P_jl Cov(g_k, u_l)
        free_j  = 1 - sum_k P_jk^2 h_k / (h_k + mean(kappa) + 1 / t)

    and with Y_jk = Q_jk . y_j, the loss exceeds that of the twins by

        sum_k (h_k / 2) [S_kk + v sum_j (2 b_jk Y_jk z_k(x) + Y_jk^2)].
    """
    h, vectors = modes.curvatures, modes.vectors.swapaxes(1, 2)
    v, gamma = variance[:, None], np.maximum(gamma, _LEAST_DECAY / time)[:, None]
    directions = directions_of(means)
    radial, tilts = modes.components(directions), modes.components(regressions)
    kicks = h[:, None] * modes.components(means + regressions)
    stiff = h[:, None] * radial
    forces = v[..., None] * (kicks.mT @ kicks + stiff.mT @ (residual_variances[..., None] * stiff))

    # The two filters' rates are the roots of l^2 - (gamma + (1 + v) h) l + gamma h.
    gap = np.sqrt((gamma - h) ** 2 + v * h * (2 * gamma + (2 + v) * h))
    fast = (gamma + (1 + v) * h + gap) / 2
    rates, gaps = np.array([fast, gamma * h / fast]), np.array([gap, -gap])
    of_x, of_u = (gamma - rates) / gaps, -rates / gaps
    of_g = h * (of_x + v * of_u)
    with_force = _relaxed(rates + gamma, time)
    z_x, z_u, z_g = ((shares * with_force).sum(0) for shares in (of_x, of_u, of_g))
    filters = _filter_covariances(rates, gamma, with_force, time)
    displacements = forces * np.einsum("ipk,ijpkl,jpl->pkl", of_x, filters, of_x)
    heating = forces * (np.einsum("ipk,ijpkl,jpl->pkl", of_g, filters, of_u) + z_u[:, None])

    # Over all modes, h_k Q_jk Q_jk' sums to a^2 I. Using that sum counts the modes that were left
    # out with z = 0, as is right for a small curvature.
    relief = (vectors * (h * z_g)[:, None, None]) @ vectors.mT
    shrinkage = v[..., None, None] * (gain**2 * np.eye(means.shape[-1]) + relief)
    contraction = v * (gain**2 + np.einsum("pjk,pk->pj", radial**2, h * z_g))
    diffusion = -v * ((radial @ heating) * radial).sum(-1)
    free = free_shares(h, radial, contraction.mean(-1) + 1 / time)
    in_modes = np.diagonal(displacements, 0, 1, 2) + 2 * v * z_x * (kicks * tilts).sum(1)
    excess_loss = ((h * in_modes).sum(-1) + variance * gain**2 * (regressions**2).sum((1, 2))) / 2
    return (
        Coefficients(shrinkage, contraction, diffusion, free),
        fluctuations_of(radial, displacements, excess_loss, free),
    )


def _filter_covariances(
    rates: np.ndarray, gamma: np.ndarray, with_force: np.ndarray, time: float
) -> np.ndarray:
    """Return the covariance I(l, l') of two filters of unit OU noise, as (2, 2, path, mode, mode).

    I is the integral of exp(-l s - l' s' - gamma |s - s'|) over [0, t]^2. Equating two forms of its
    time derivative gives a formula with no singularity at l = gamma, and no exponential of a pair:

        (l + l') I = E(l + gamma) - exp(-l' t) C(l) + the same with l and l' swapped,

    where C(l) is the integral of exp(-l s - gamma (t - s)) over [0, t].
    """
    apart = np.maximum(abs(rates - gamma), 1e-100)
    convolved = np.exp(-np.minimum(rates, gamma) * time) * _relaxed(apart, time)
    row, column = np.s_[:, None, :, :, None], np.s_[None, :, :, None, :]
    half = with_force[row] - convolved[row] * np.exp(-rates * time)[column]
    return (half + half.transpose(1, 0, 2, 4, 3)) / (rates[row] + rates[column])


def _relaxed(rates: np.ndarray, time: float) -> np.ndarray:
    """Return E(c) = (1 - exp(-c t)) / c."""
    return -np.expm1(-rates * time) / rates
