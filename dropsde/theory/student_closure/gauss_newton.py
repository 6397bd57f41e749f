"""The student's Gauss-Newton matrix G, and its leading modes along a run."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dropsde.simd.kernel import kernel
from dropsde.simd.vector import LANES, full, load, padded, sqrt, store, where
from dropsde.theory.arguments import checked_beta, checked_weights
from dropsde.theory.relu_field import acute_angle

# The largest width * dim whose prediction takes about a second a path, to t = 1000. Outside the
# plane, the cost grows as its cube.
MAX_STUDENT_WEIGHTS = 400

# In the plane, the smaller modes turn the units and hardly change their norms. In more dimensions,
# slow noise feels all the modes.
_PLANAR_MODES = 32
_NEGLIGIBLE_CURVATURE = 1e-9


class Modes(NamedTuple):
    """The leading eigenpairs of G for several paths, the largest last."""

    curvatures: np.ndarray  # h: (path, mode)
    vectors: np.ndarray  # Q: (path, dim, unit, mode)

    def components(self, rows: np.ndarray) -> np.ndarray:
        """Return Q_jk . rows_j as (path, unit, mode), for rows (path, unit, dim)."""
        return np.einsum("pdjk,pjd->pjk", self.vectors, rows)


def gauss_newton_modes(weights: ArrayLike, beta: float) -> tuple[np.ndarray, np.ndarray]:
    """Diagonalize the Gauss-Newton matrix G = 2 E_x[grad f grad f'] of a ReLU student.

    For weights (..., unit, dim), return all unit * dim eigenvalues (..., mode) in rising order, and
    the orthonormal eigenvectors (..., unit, dim, mode). With a = beta / n, the block of G between
    units with the directions p and q at the angle t is

        (a^2 / pi) [(pi - t) I + sin t (s s' - e e')],

    where s and e are the unit vectors along p + q and p - q. A zero row counts as at right angles
    to all rows, as if relu'(0) were 1/2.
    """
    weights = checked_weights("weights", weights)
    *paths, width, dim = weights.shape
    matrix = _matrix(weights.reshape(-1, width, dim), checked_beta(beta) / width)
    curvatures, vectors = np.linalg.eigh(matrix)
    vectors = vectors.reshape(*paths, dim, width, width * dim).swapaxes(-3, -2)
    return np.maximum(curvatures, 0).reshape(*paths, width * dim), vectors


def leading_modes(weights: np.ndarray, gain: float, previous: Modes | None = None) -> Modes:
    """Find the modes that matter for weights (path, unit, dim).

    In the plane they are few, and subspace iteration updates them from the `previous` ones.
    """
    paths, width, dim = weights.shape
    matrix = _matrix(weights, gain)
    count = min(width * dim, _PLANAR_MODES) if dim == 2 else width * dim
    if previous is None:
        # The cells of a sweep share their starts, and each start is decomposed once.
        _, first, of_path = np.unique(weights, return_index=True, return_inverse=True, axis=0)
        decomposed = np.linalg.eigh(matrix[first])
        curvatures, vectors = (part[of_path][..., -count:] for part in decomposed)
    elif count == width * dim:
        curvatures, vectors = np.linalg.eigh(matrix)
    else:
        basis = np.linalg.qr(matrix @ previous.vectors.reshape(paths, -1, count))[0]
        curvatures, rotation = np.linalg.eigh(basis.mT @ (matrix @ basis))
        vectors = basis @ rotation
    # The response divides by the curvatures, although a mode's weight vanishes with its curvature.
    curvatures = np.maximum(curvatures, _NEGLIGIBLE_CURVATURE * curvatures[:, -1:])
    return Modes(curvatures, np.ascontiguousarray(vectors).reshape(paths, dim, width, count))


def _matrix(weights: np.ndarray, gain: float) -> np.ndarray:
    """Return G for weights (path, unit, dim), with its rows and columns ordered as (dim, unit)."""
    paths, width, dim = weights.shape
    directions = np.zeros((paths, dim, padded(width)))
    # A decomposition raises on NaN, so one diverged path would take the others down as well.
    directions[..., :width] = np.nan_to_num(directions_of(weights)).mT
    matrix = np.empty((paths, dim, width, dim, padded(width)))
    _fill_blocks(directions, gain**2 / math.pi, matrix)
    return matrix[..., :width].reshape(paths, width * dim, width * dim)


def directions_of(rows: np.ndarray) -> np.ndarray:
    """Return the unit vectors along the last axis. A zero row has the zero vector."""
    norms = norms_of(rows)
    return rows / np.where(norms > 0, norms, 1)[..., None]


def norms_of(rows: np.ndarray) -> np.ndarray:
    """Return the norms along the last axis, quicker than NumPy's norm does for a short one."""
    return np.sqrt(np.einsum("...d,...d->...", rows, rows))


@kernel
def _fill_blocks(directions: np.ndarray, scale: float, matrix: np.ndarray) -> None:
    """Fill `matrix` (path, dim, unit, dim, padded unit) from `directions` (path, dim, padded unit).

    `gauss_newton_modes` has the formula. One unit p is paired with eight units q at a time.
    """
    for path in range(len(matrix)):
        units, dim = directions[path], directions.shape[1]
        for i in range(matrix.shape[2]):
            for j in range(0, units.shape[1], LANES):
                plus = minus = full(units, 0)
                for axis in range(dim):
                    p, q = units[axis, i], load(units, (axis, j))
                    plus, minus = plus + (p + q) * (p + q), minus + (p - q) * (p - q)
                # Unlike the cosine, |p + q| |p - q| / 2 resolves the angle of nearly parallel rows.
                sine = where(plus + minus > 3, sqrt(plus * minus) / 2, 1)
                acute = acute_angle(sine, (plus - minus) / 4)
                overlap = where(plus < minus, acute, math.pi - acute)
                along, across = where(plus > 0, sine / plus, 0), where(minus > 0, sine / minus, 0)
                for axis in range(dim):
                    p, q = units[axis, i], load(units, (axis, j))
                    s, e = along * (p + q), across * (p - q)
                    for other in range(dim):
                        p, q = units[other, i], load(units, (other, j))
                        entry = s * (p + q) - e * (p - q) + overlap * int(axis == other)
                        store(matrix, (path, axis, i, other, j), scale * entry)
