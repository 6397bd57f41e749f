"""A manifold of minima, as seen from one of its points.

The Hessian H is singular there, and is known only by its products with vectors. Newton's method
with conjugate gradients finds a point of the manifold, and products with random vectors find the
range of H, which is the space normal to it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm
from numpy.typing import ArrayLike
from scipy import linalg
from torch import Tensor

from dropsde.errors import InputError
from dropsde.theory.arguments import Declined
from dropsde.theory.manifold.derivatives import (
    BLOCK,
    Expansion,
    NoisyLoss,
    as_array,
    check_derivatives,
    magnitude,
)
from dropsde.theory.spectrum import largest_eigenvalue

NO_MANIFOLD = "noiseless descent reaches no zero-loss point"
CORNER = "the manifold of minima ends or has a corner"
# Every non-zero eigenvalue of H must be above this share of the largest.
_GAP = 1e-4
# A gradient counts as zero below this share of the largest curvature times the weights' length.
_STATIONARY = 1e-13
# The polish may move the start by this share of its length. Newton's method and descent end at
# points that differ by the square of that.
_NEAR = 0.05
_LANDING_STEPS, _PROJECTIONS = 8, 40
_WEIGHTS_PER_BATCH = 2**18
_NEWTON_STEPS, _HALVINGS, _CONJUGATE_STEPS = 40, 12, 1000
# Off the manifold its flat directions have small curvatures of either sign. A loose solve ends
# before it resolves them, and so does not slide along the manifold.
_LOOSE = 0.03
MAX_RANK = 500
# An eigenvalue counts as zero below this share of the largest.
ZERO = 1e-8
_SPARE_VECTORS = 4


@dataclass(frozen=True)
class Manifold:
    """The manifold of minima through `point` (parameter).

    `curvatures` (mode) are the non-zero eigenvalues of the Hessian H there, in rising order.
    `normals` (mode, parameter) are their eigenvectors, and `forces` (mode, component) is the
    derivative of the gradient in each of those modes by each component of the noise.
    """

    loss: NoisyLoss
    point: np.ndarray
    expansion: Expansion
    curvatures: np.ndarray
    normals: np.ndarray
    forces: np.ndarray

    @staticmethod
    def through(
        loss: Callable[[Tensor], Tensor], w: ArrayLike | Tensor, *, floor: float | None = None
    ) -> "Manifold":
        """Find the manifold of minima of `loss(w)` at or near w, or raise `Declined`.

        If `floor` is given, the loss on the manifold must equal it.
        """
        w = as_array(w)
        return Manifold.near(NoisyLoss(lambda x, _: loss(x), w.size, np.empty(0)), w, floor)

    @staticmethod
    def near(loss: NoisyLoss, start: np.ndarray, floor: float | None) -> "Manifold":
        """Polish `start` by Newton's method, and check that it ends on a manifold of minima."""
        if start.ndim != 1:
            raise InputError("the weights must be one flat vector.")
        if not np.isfinite(start).all():
            raise Declined(f"{NO_MANIFOLD}: the weights are not finite")
        check_derivatives(loss, start)
        length, stiffness = magnitude(start), _largest_curvature(loss, start)
        point = settle(loss, start[None], _STATIONARY * stiffness * length)[0]
        if not norm(point - start) <= _NEAR * length:
            raise Declined(f"{NO_MANIFOLD}: there is no minimum near where it ends")
        expansion = loss.around(point)
        least = expansion.losses[0]
        # A floor may have been computed in float32.
        margin = _STATIONARY * stiffness * length**2 + 1e-6 * abs(least)
        if floor is not None and abs(least - floor) > margin:
            raise Declined(f"{NO_MANIFOLD}: it ends at a minimum that does not fit every example")
        return Manifold._at(loss, point, expansion)

    @staticmethod
    def _at(loss: NoisyLoss, point: np.ndarray, expansion: Expansion, rank: int = 0) -> "Manifold":
        """Diagonalize H at a minimum, and decline unless its spectrum is that of a manifold.

        `rank` is the expected number of non-zero eigenvalues, which only saves work.
        """
        size = loss.size
        rows = spanning_rows(
            lambda directions: expansion.second(directions)[:, :size], size, "H", rank
        )
        products = expansion.second(rows)
        if not np.isfinite(products).all():
            raise Declined("H is not finite")
        values, vectors = np.linalg.eigh(products[:, :size] @ rows.T)
        largest = abs(values).max()
        stiff = values > _GAP * largest
        if values[0] < -_GAP * largest:
            raise Declined(f"{NO_MANIFOLD}: it ends at a saddle, which has an unstable mode")
        if not stiff.any() or (abs(values[~stiff]) > ZERO * largest).any():
            raise Declined(
                f"H has no spectral gap: it is zero, or has eigenvalues between {ZERO:g} and "
                f"{_GAP:g} of its largest"
            )
        if stiff.sum() == size:
            raise Declined(f"{NO_MANIFOLD} on a manifold: its minimum is isolated")
        if stiff.sum() > MAX_RANK:
            raise Declined(f"H has too many non-zero eigenvalues; the limit is {MAX_RANK}")
        modes = vectors[:, stiff].T
        forces = modes @ products[:, size:]
        return Manifold(loss, point, expansion, values[stiff], modes @ rows, forces)

    @property
    def _tolerance(self) -> float:
        return _STATIONARY * self.curvatures[-1] * magnitude(self.point)

    def tangent(self, vector: np.ndarray) -> np.ndarray:
        """Project a vector onto the tangent space at `point`."""
        return vector - (self.normals @ vector) @ self.normals

    def moved_to(self, point: np.ndarray) -> "Manifold":
        """Go to where the manifold meets the plane through `point` that `normals` span.

        That is a smooth function of `point`, as a Runge-Kutta step needs, and Newton's method in
        the plane takes one batched product with H per step.
        """
        size, rank = self.loss.size, len(self.curvatures)
        for _ in range(_LANDING_STEPS):
            expansion = self.loss.around(point)
            gradient = expansion.gradients[0, :size]
            if norm(gradient) <= self._tolerance:
                moved = Manifold._at(self.loss, point, expansion, rank)
                if len(moved.curvatures) != rank:
                    raise Declined("H has no spectral gap where its rank changes")
                return moved
            hessian = expansion.second(self.normals)[:, :size] @ self.normals.T
            if not (np.isfinite(hessian).all() and np.linalg.eigvalsh(hessian)[0] > 0):
                break
            point = point - np.linalg.solve(hessian, self.normals @ gradient) @ self.normals
        raise Declined(CORNER)

    def retract(self, points: ArrayLike | Tensor) -> np.ndarray:
        """Return the nearest point of the manifold to each of `points` (..., parameter).

        They must be near the manifold, but may be far from `point`. The result is NaN for one that
        is not finite, or from which no nearest minimum at the manifold's loss is found.
        """
        points = as_array(points)
        if points.shape[-1:] != self.point.shape:
            raise InputError(f"each point must have {self.loss.size} weights, on the last axis.")
        return self._in_batches(self._nearest, points)

    def polish(self, points: np.ndarray) -> np.ndarray:
        """Do as `retract` does, but quicker, and only up to the square of each point's distance."""
        return self._in_batches(self._settle, points)

    def _in_batches(
        self, method: Callable[[np.ndarray], np.ndarray], points: np.ndarray
    ) -> np.ndarray:
        """Apply `method` to the finite `points`, a bounded number at a time. Others give NaN."""
        rows = points.reshape(-1, self.loss.size)
        minima, finite = np.full_like(rows, np.nan), np.flatnonzero(np.isfinite(rows).all(1))
        count = max(1, min(512, _WEIGHTS_PER_BATCH // self.loss.size))
        for first in range(0, len(finite), count):
            chosen = finite[first : first + count]
            minima[chosen] = method(rows[chosen])
        return minima.reshape(points.shape)

    def _settle(self, points: np.ndarray) -> np.ndarray:
        return settle(self.loss, points, self._tolerance)

    def _nearest(self, points: np.ndarray) -> np.ndarray:
        """Slide each minimum along the manifold until the offset to its point is normal to it."""
        size, length = self.loss.size, magnitude(self.point)
        level = self.expansion.losses[0]
        margin = self._tolerance * length + 1e-12 * abs(level)
        nearest, running, guesses = np.full_like(points, np.nan), np.arange(len(points)), points
        for _ in range(_PROJECTIONS):
            minima = self._settle(guesses)
            expansion, offsets = Expansion(self.loss, minima), points[running] - minima
            pulls = expansion.second(offsets)[:, :size]
            tolerances = np.maximum(1e-10 * norm(pulls, axis=1), self._tolerance)
            slides = offsets - solve(expansion, pulls, tolerances)
            on_level = abs(expansion.losses - level) <= margin
            done = norm(slides, axis=1) <= 1e-7 * length
            nearest[running[on_level & done]] = minima[on_level & done]
            running, guesses = running[on_level & ~done], (minima + slides)[on_level & ~done]
            if not len(running):
                break
        return nearest


def _largest_curvature(loss: NoisyLoss, point: np.ndarray) -> float:
    """Estimate H's largest eigenvalue at a point, roughly: it only sets the scale of tolerances."""
    expansion = Expansion(loss, point[None])

    def product(direction: np.ndarray) -> np.ndarray:
        return expansion.second(direction[None])[0, : loss.size]

    return largest_eigenvalue(product, loss.size, tolerance=0.1)


def settle(loss: NoisyLoss, points: np.ndarray, tolerance: float) -> np.ndarray:
    """Take Newton steps from `points` (point, parameter) to the minimum near each.

    A point is done when its gradient is shorter than `tolerance`. One that fails becomes NaN.
    """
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
    running = squares > tolerances**2
    for iteration in range(_CONJUGATE_STEPS):
        if not running.any():
            break
        products = expansion.second(directions)[:, : targets.shape[1]]
        bends = np.vecdot(directions, products)
        # The first direction is the gradient, which leads downhill whatever the curvature's sign.
        moving = running & (bends > 0 if iteration else abs(bends) > 0)
        lengths = (squares[moving] / abs(bends[moving]))[:, None]
        solutions[moving] += lengths * directions[moving]
        residuals[moving] -= lengths * products[moving]
        before, squares = squares, np.vecdot(residuals, residuals)
        running &= (bends > 0) & (squares > tolerances**2)
        kept = (squares[running] / before[running])[:, None]
        directions[running] = residuals[running] + kept * directions[running]
    return solutions


def spanning_rows(
    multiply: Callable[[np.ndarray], np.ndarray], size: int, name: str, expected_rank: int = 0
) -> np.ndarray:
    """Find orthonormal rows whose span holds the range of a symmetric size x size matrix.

    `multiply` applies the matrix to each row of its argument. Products with random vectors span the
    whole range as soon as they are linearly dependent, so vectors are added until some are to spare
    (Halko, Martinsson and Tropp's range finder). `name` is what the matrix is called if its rank is
    above MAX_RANK.
    """
    random, products = np.random.default_rng(0), np.empty((0, size))
    count = BLOCK * -(-(expected_rank + _SPARE_VECTORS) // BLOCK)
    while count < size:
        # Uniform vectors do as well as Gaussian ones, and are several times quicker to draw.
        vectors = random.random((count - len(products), size)) - 0.5
        products = np.concatenate([products, multiply(vectors)])
        if not np.isfinite(products).all():
            raise Declined(f"{name} is not finite")
        columns, triangle = linalg.qr(products.T, mode="economic", check_finite=False)
        strengths = linalg.svdvals(triangle)
        rank = np.count_nonzero(strengths > ZERO * strengths[0])
        if rank > MAX_RANK:
            raise Declined(f"{name} has too many non-zero eigenvalues; the limit is {MAX_RANK}")
        if rank + _SPARE_VECTORS <= count:
            return columns.T
        count = min(2 * count, MAX_RANK + _SPARE_VECTORS)
    return np.eye(size)
