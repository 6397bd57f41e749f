"""The spectrum of a symmetric matrix that is known only by its products with vectors."""

import math
from collections.abc import Callable

import numpy as np

from dropsde.runtime.threads import one_blas_thread

Product = Callable[[np.ndarray], np.ndarray]


def largest_eigenvalue(product: Product, size: int, tolerance: float) -> float:
    """Return the size of the largest eigenvalue, or NaN if the products are not finite."""
    from scipy.sparse.linalg import LinearOperator, eigsh  # It is slow to import.

    start = product(np.random.default_rng(0).normal(size=size)).astype(float)
    if not np.isfinite(start).all():
        return math.nan
    if size == 1 or not start.any():
        return float(abs(product(np.ones(size))[0])) if start.any() else 0.0
    operator = LinearOperator((size, size), product, dtype=float)
    # Two pools of spinning threads, torch's and BLAS's, would slow each other down.
    with one_blas_thread():
        eigenvalues, _ = eigsh(operator, 1, v0=start, ncv=min(size, 10), tol=tolerance)
    return float(abs(eigenvalues[0]))
