"""What dropout does to a factorization M = U V', in closed form."""

import numpy as np
from numpy.typing import ArrayLike

from dropsde.errors import InputError
from dropsde.theory.arguments import checked_array, checked_number


def equalized_factors(matrix: ArrayLike, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return U (row, width) and V (column, width) with U V' = `matrix` and the least R.

    That R is the squared trace norm over the width. The factors are balanced first and then
    rotated. A rotation alone cannot equalize them.
    """
    matrix = checked_array("matrix", matrix, axes=2)
    checked_number("width", width)
    left, spectrum, right = np.linalg.svd(matrix, full_matrices=False)
    rank = int(np.linalg.matrix_rank(matrix))
    if width < max(rank, 1):
        raise InputError(f"A matrix of rank {rank} needs a width of at least {max(rank, 1)}.")
    mixing = np.eye(rank, width) * np.sqrt(spectrum[:rank, None])
    share = spectrum[:rank].sum() / width
    # Each rotation gives one column its share and leaves the rest to the next. That column stays
    # orthogonal to all that are still untouched, which keeps the angle this simple.
    untouched, carried = list(range(1, width)), 0
    while untouched:
        energies = np.square(mixing).sum(0)
        pick = min if energies[carried] > share else max
        untouched.remove(other := pick(untouched, key=energies.__getitem__))
        gap = energies[carried] - energies[other]
        kept = np.clip((share - energies[other]) / gap, 0, 1) if gap else 1.0
        cosine, sine = np.sqrt(kept), np.sqrt(1 - kept)
        mixing[:, [carried, other]] = mixing[:, [carried, other]] @ [
            [cosine, -sine],
            [sine, cosine],
        ]
        carried = other
    return left[:, :rank] @ mixing, right[:rank].T @ mixing


def optimal_spectrum(singular_values: ArrayLike, width: int, variance: float) -> np.ndarray:
    """Return the singular values, largest first, of the minimiser of |M - U V'|^2 + variance * R.

    All that survive shrink by the same amount (Mianjy, Arora and Vidal, 2018).
    """
    spectrum = np.sort(checked_array("singular_values", singular_values, axes=1))[::-1]
    checked_number("width", width, least=1)
    variance = checked_number("variance", variance)
    counts = np.arange(1, len(spectrum) + 1)
    thresholds = variance * spectrum.cumsum() / (width + variance * counts)
    survivors = counts[(spectrum > thresholds) & (counts <= width)].max(initial=0)
    return np.where(counts <= survivors, spectrum - thresholds[survivors - 1], 0)


def shrinkage_optimum(matrix: ArrayLike, width: int, variance: float) -> np.ndarray:
    """Return the product U V' (row, column) that minimises |matrix - U V'|^2 + variance * R."""
    matrix = checked_array("matrix", matrix, axes=2)
    left, spectrum, right = np.linalg.svd(matrix, full_matrices=False)
    return left * optimal_spectrum(spectrum, width, variance) @ right
