"""The rank of a large table, without its singular values."""

import numpy as np

from dropsde.files import checksum_of

# A column is clearly independent if this share of the longest one's square is left of it. Squares
# lose half of the digits, so they cannot decide about the others.
_CLEAR_SHARE = 1e-8
# The ranks of the last tables, by their checksums. Each job of a replica asks for the same one.
_known: dict[str, int] = {}
_MOST_KNOWN = 4096


def rank(table: np.ndarray) -> int:
    """Return the rank of a matrix in float64, as `numpy.linalg.matrix_rank` defines it.

    Its tolerance is relative to the Frobenius norm here, and not to the spectral one.
    """
    key = checksum_of([f"{table.shape} {table.dtype}".encode(), table.tobytes()])
    if (known := _known.get(key)) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        matrix = table.astype(float)
        known = _known[key] = _rank_of_tall(matrix if len(table) >= table.shape[1] else matrix.T)
    return known


def _rank_of_tall(matrix: np.ndarray) -> int:
    """Count the clearly independent columns by a pivoted Cholesky factorization of X'X.

    Singular values are then needed only of what those columns leave of the others.
    """
    from scipy.linalg import cho_solve, lapack  # It is slow to import.

    gram = matrix.T @ matrix
    tolerance = np.finfo(float).eps * len(matrix) * np.sqrt(gram.trace())
    factor, order, clear, _ = lapack.dpstrf(gram, _CLEAR_SHARE * gram.diagonal().max())
    if clear in (0, len(gram)):
        return clear
    basis, rest = np.split(matrix[:, order - 1], [clear], axis=1)
    # Each projection gains about eight digits.
    for _ in range(3):
        rest = rest - basis @ cho_solve((factor[:clear, :clear], False), basis.T @ rest)
    return clear + int(np.linalg.matrix_rank(rest, tolerance))
