"""The processor's peak rate of float32 multiplications, from which the arithmetic floors follow."""

from functools import cache
from timeit import repeat

import numba
import numpy as np
import torch

from dropsde.simd.kernel import aligned
from dropsde.simd.vector import LANES, WIDE, load, load_wide, store

# More independent sums than any processor has multiplications in flight, and all in registers.
_SUMS, _ROUNDS = 12, 2_000_000


def _multiplier(read):
    def multiply_add(values: np.ndarray, rounds: int) -> None:
        x, y = read(values, (_SUMS, 0)), read(values, (_SUMS + 1, 0))
        a, b, c = read(values, (0, 0)), read(values, (1, 0)), read(values, (2, 0))
        d, e, f = read(values, (3, 0)), read(values, (4, 0)), read(values, (5, 0))
        g, h, i = read(values, (6, 0)), read(values, (7, 0)), read(values, (8, 0))
        j, k, m = read(values, (9, 0)), read(values, (10, 0)), read(values, (11, 0))
        for _ in range(rounds):
            a, b, c, d, e, f = a * x + y, b * x + y, c * x + y, d * x + y, e * x + y, f * x + y
            g, h, i, j, k, m = g * x + y, h * x + y, i * x + y, j * x + y, k * x + y, m * x + y
        store(values, (0, 0), a + b + c + d + e + f + g + h + i + j + k + m)

    return numba.njit(multiply_add, nogil=True)


@cache
def peak_rate() -> float:
    """Return the multiplications a second that all of torch's threads could do at most.

    One thread runs a loop of nothing but multiply-adds in registers, at both widths of vector. Its
    best trial counts for every thread, so threads that share a core only make a floor lower.
    """
    rates, values = [], aligned((_SUMS + 2, WIDE), np.float32)
    for lanes, read in ((LANES, load), (WIDE, load_wide)):
        loop = _multiplier(read)
        values[:] = 0.5
        time = min(repeat(lambda loop=loop: loop(values, _ROUNDS), number=1, repeat=50))
        rates.append(_SUMS * _ROUNDS * lanes / time)
    return max(rates) * torch.get_num_threads()
