"""The range and the eigenvalues of a symmetric matrix of low rank, from its products alone."""

from collections.abc import Callable

import numpy as np
from scipy import linalg

from dropsde.theory.manifold.declined import Declined
from dropsde.theory.manifold.derivatives import BLOCK

MAX_RANK = 500
# An eigenvalue counts as zero below this share of the largest.
ZERO = 1e-8
_SPARE_PROBES = 4


def spanning_rows(
    multiply: Callable[[np.ndarray], np.ndarray], size: int, name: str, expected_rank: int = 0
) -> np.ndarray:
    """Find orthonormal rows whose span holds the range of a symmetric size x size matrix.

    The products with random probes span the whole range as soon as they are linearly dependent, so
    probes are added until some are to spare (Halko, Martinsson and Tropp's range finder). `name`
    is what the matrix is called if its rank is above MAX_RANK.
    """
    random, products = np.random.default_rng(0), np.empty((0, size))
    count = BLOCK * -(-(expected_rank + _SPARE_PROBES) // BLOCK)
    while count < size:
        # Uniform probes do as well as Gaussian ones, and are several times quicker to draw.
        probes = random.random((count - len(products), size)) - 0.5
        products = np.concatenate([products, multiply(probes)])
        if not np.isfinite(products).all():
            raise Declined(f"{name} is not finite")
        columns, triangle = linalg.qr(products.T, mode="economic", check_finite=False)
        strengths = linalg.svdvals(triangle)
        rank = np.count_nonzero(strengths > ZERO * strengths[0])
        if rank > MAX_RANK:
            raise Declined(f"{name} has too many non-zero eigenvalues; the limit is {MAX_RANK}")
        if rank + _SPARE_PROBES <= count:
            return columns.T
        count = min(2 * count, MAX_RANK + _SPARE_PROBES)
    return np.eye(size)
