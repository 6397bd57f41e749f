"""What is predicted, and how it follows from the units' moments."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import erf

from dropsde.theory.relu_field import population_loss
from dropsde.theory.student_closure.gauss_newton import norms_of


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
