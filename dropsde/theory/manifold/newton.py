"""Newton's method for the nearby minimum of each of a batch of points, where H is singular."""

import numpy as np
from numpy.linalg import norm

from dropsde.theory.manifold.derivatives import Expansion, NoisyLoss

_NEWTON_STEPS, _HALVINGS, _CONJUGATE_STEPS = 40, 12, 1000
# Off the manifold its flat directions have small curvatures of either sign. A loose solve ends
# before it resolves them, and so does not slide along the manifold.
_LOOSE = 0.03


def settle(loss: NoisyLoss, points: np.ndarray, tolerance: float) -> np.ndarray:
    """Descend until each gradient is shorter than `tolerance`. A point that fails becomes NaN."""
    points, expansion = points.copy(), Expansion(loss, points)
    for _ in range(_NEWTON_STEPS):
        gradients = expansion.gradients[:, : loss.size]
        lengths = norm(gradients, axis=1)
        if not (lengths > tolerance).any():
            break
        steps = solve(expansion, gradients, np.maximum(_LOOSE * lengths, tolerance / 2))
        # The margin is for rounding, which hides the last gains where the least loss is not zero.
        ceiling = (
            expansion.losses + 1e-12 * abs(expansion.losses) + tolerance * norm(points, axis=1)
        )
        for _ in range(_HALVINGS):
            expansion = Expansion(loss, points - steps)
            if not (worse := np.isfinite(ceiling) & ~(expansion.losses <= ceiling)).any():
                break
            steps[worse] /= 2
        else:
            steps[worse] = np.nan
        points -= steps
    points[~(norm(expansion.gradients[:, : loss.size], axis=1) <= tolerance)] = np.nan
    return points


def solve(expansion: Expansion, targets: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    """Solve H x = target at each point by conjugate gradients, which stay in the range of H.

    A solve ends when its residual is within its tolerance, or when it meets negative curvature.
    """
    solutions, residuals, directions = np.zeros_like(targets), targets.copy(), targets.copy()
    squares = np.vecdot(residuals, residuals)
    going = squares > tolerances**2
    for iteration in range(_CONJUGATE_STEPS):
        if not going.any():
            break
        products = expansion.second(directions)[:, : targets.shape[1]]
        bends = np.vecdot(directions, products)
        # The first direction is the gradient, which leads downhill whatever the curvature's sign.
        moving = going & (bends > 0 if iteration else abs(bends) > 0)
        lengths = (squares[moving] / abs(bends[moving]))[:, None]
        solutions[moving] += lengths * directions[moving]
        residuals[moving] -= lengths * products[moving]
        before, squares = squares, np.vecdot(residuals, residuals)
        going &= (bends > 0) & (squares > tolerances**2)
        kept = (squares[going] / before[going])[:, None]
        directions[going] = residuals[going] + kept * directions[going]
    return solutions
