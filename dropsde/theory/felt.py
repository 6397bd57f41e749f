"""How much of the penalty vR the weights feel, at any gamma, from a few matrix products.

The noise pushes on the weights with the force b. A mode of the Gauss-Newton matrix G that is faster
than the noise follows it, and so lowers the loss in place of raising it. With c_k the share of the
noise's effect on the outputs that lies in the mode of curvature h_k, a flow has

    felt = (E L(w, eta) - L) / vR = 1 - 2 sum_k c_k rate h_k / (gamma + rate h_k).
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from dropsde.errors import InputError
from dropsde.theory.response import Response

# Below this share of the largest, a curvature or a remainder is only the products' rounding.
_NEGLIGIBLE = 1e-5


def felt_spectrum(
    product: Callable[[np.ndarray], np.ndarray],
    forces: ArrayLike,
    regularizer: float,
    steps: int = 14,
) -> tuple[np.ndarray, np.ndarray]:
    """Return curvatures h_k and their shares c_k, by Lanczos iteration from each force.

    `forces` is (probe, parameter). A probe is a vector of random signs of eta, and its force is the
    derivative of the gradient along it, without the residual's term. `regularizer` is R, as the
    same signs estimate it. `product` multiplies each row of such an array by G. Both results are
    flat, with `steps` entries for each probe, and the shares sum to at most 1.
    """
    forces = np.asarray(forces, float)
    if forces.ndim != 2 or not np.isfinite(forces).all():
        raise InputError("give finite forces as (probe, parameter).")
    if np.ndim(regularizer) or not regularizer > 0:
        raise InputError("give the regularizer as one number above 0.")
    lengths = np.linalg.norm(forces, axis=1)
    basis = [forces / np.where(lengths > 0, lengths, np.inf)[:, None]]
    tridiagonal = np.zeros((len(forces), steps + 1, steps + 1))
    for k in range(steps):
        rest = np.array(product(basis[k]), float)
        if rest.shape != forces.shape:
            raise InputError(
                f"product returns the shape {rest.shape}. It must keep that of forces, "
                f"{forces.shape}."
            )
        tridiagonal[:, k, k] = (rest * basis[k]).sum(1)
        for earlier in basis:
            rest -= (rest * earlier).sum(1, keepdims=True) * earlier
        length = np.linalg.norm(rest, axis=1)
        goes_on = length > _NEGLIGIBLE * abs(tridiagonal).max((1, 2))
        tridiagonal[:, k + 1, k] = length * goes_on
        basis.append(rest / np.where(goes_on, length, np.inf)[:, None])
    curvatures, vectors = np.linalg.eigh(tridiagonal[:, :steps, :steps])
    weights = np.square(lengths[:, None] * vectors[:, 0]) / (len(forces) * regularizer)
    stiff = curvatures > _NEGLIGIBLE**2 * abs(curvatures).max()
    curvatures = np.where(stiff, curvatures, abs(curvatures).max() or 1.0)
    return curvatures.ravel(), (stiff * weights / (2 * curvatures)).ravel()


def felt_ratio(curvatures: ArrayLike, shares: ArrayLike, response: Response) -> np.ndarray:
    """Return `felt`, from +1 for fast noise to -1 for noise that the weights follow entirely.

    The response's gamma, or its persistence, is a 1-D array, and the result has its length. It is
    NaN if descent is unstable at these curvatures.
    """
    curvatures, shares = np.asarray(curvatures, float), np.asarray(shares, float)
    if curvatures.ndim != 1 or curvatures.shape != shares.shape or not (curvatures > 0).all():
        raise InputError("give curvatures above 0 as a flat array, and one share for each.")
    speed, memory = map(np.shape, response.speed_and_memory)
    if len(memory) > 1 or speed not in ((), memory):
        raise InputError(
            "give gamma or persistence as a flat array, and one rate or lr for all of its values "
            "or for each."
        )
    following = response.following(curvatures)
    is_stable = curvatures[shares > 0].max(initial=0) < response.curvature_limit
    return np.where(is_stable, 1 + 2 * (shares * curvatures) @ following, np.nan)
