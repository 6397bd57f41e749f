"""How the network answers correlated noise: the coefficients of the flow's moment equations.

With G frozen, the mode of curvature h obeys the linear system

    g = h (x + v u) + xi,     dx/dt = -g,     du/dt = -g - gamma u,

from rest, where x is its displacement and xi is an OU force. With P_jk = Q_jk . m_j / |m_j| and
b_jk = h_k Q_jk . (m_j + y_j), the forces on the modes k and l have the covariance

    B_kl = v sum_j (b_jk b_jl + h_k h_l P_jk P_jl V_j).

Each of x, u and g - xi is a sum of two exponential filters of xi, so their moments are explicit.
"""

from typing import NamedTuple

import numpy as np

from dropsde.theory.student_closure.gauss_newton import Modes, directions_of
from dropsde.theory.student_closure.observables import Fluctuations, fluctuations_of, free_shares

# The filters' covariance is 0 / 0 for frozen noise, which this gamma * t stands in for.
_LEAST_DECAY = 1e-8


class Coefficients(NamedTuple):
    shrinkage: np.ndarray  # M: (path, unit, dim, dim)
    contraction: np.ndarray  # kappa: (path, unit)
    diffusion: np.ndarray  # D: (path, unit)
    free: np.ndarray  # The share of a unit's radial motion that G does not undo: (path, unit)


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
