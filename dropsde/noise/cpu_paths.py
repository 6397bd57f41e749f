"""The CPU kernel that draws paths of Gaussian noise and of masks.

It takes the steps that `laws` defines, from a table of each step's and cell's coefficients.
"""

from typing import Any, NamedTuple

import numpy as np

from dropsde.noise.philox import GROUP, fill_words, in_groups, words_to_normals
from dropsde.simd.kernel import inline, kernel
from dropsde.simd.vector import LANES, full, load, store, where

# Random numbers are made this many at a time and handed to every cell while still in cache.
CHUNK = 32 * GROUP


@kernel
def fill_paths(
    path: np.ndarray,
    gaussian: bool,
    correlated: bool,
    table: np.ndarray,
    seed: int,
    purpose: int,
    replicas: np.ndarray,
    first_step: int,
    words: np.ndarray,
    normals: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Fill `path` (cell, replica, step, value) for the (replica, step) pairs from start to stop.

    `table` is (step or 1, coefficient, cell), and `words` and `normals` are one thread's scratch
    of `CHUNK` values. A correlated path continues from its first entry, so its shares must be whole
    replicas.
    """
    cells, _, steps, size = path.shape
    for pair in range(start, stop):
        replica, step = divmod(pair, steps)
        if correlated and step == 0:
            continue
        row = min(step, len(table) - 1)
        for first in range(0, size, CHUNK):
            count = min(CHUNK, size - first)
            drawn = words[: in_groups(count)]
            fill_words(drawn, seed, purpose, replicas[replica], first_step + step, first)
            if gaussian:
                words_to_normals(drawn, normals)
            for cell in range(cells):
                out = path[cell, replica, step, first : first + count]
                before = path[cell, replica, step - correlated, first : first + count]
                if gaussian:
                    leak, kick = table[row, 0, cell], table[row, 1, cell]
                    _gaussian(out, before, correlated, normals, leak, kick)
                elif correlated and table.shape[1] > 3:
                    _scheduled_two_point(out, before, words, table[row, :, cell])
                else:
                    _two_point(out, before, correlated, words, table[row, :, cell])


class MaskSource(NamedTuple):
    """What a kernel needs to draw fresh masks as it goes, since a block would not fit in cache.

    The last three fields are the address in the random stream. Each step brings its coefficients.
    """

    gaussian: bool
    seed: int
    purpose: int
    replicas: np.ndarray


@inline
def _gaussian(
    out: Any, before: Any, correlated: bool, normals: Any, leak: float, kick: float
) -> None:
    """Write one Gaussian step from `before` into `out`."""
    for unit in range(0, out.size, LANES):
        eta = load(before, unit) if correlated else full(out, 0)
        # rho * eta would lose a slow decay altogether: in float32, 1 - 1e-8 is 1.
        store(out, unit, eta + (kick * load(normals, unit) - leak * eta))


@inline
def _two_point(out: Any, before: Any, correlated: bool, words: Any, table: Any) -> None:
    """Write one step of a mask from `before` into `out`."""
    drop_below, redraw_below, kept = (
        full(words, table[0]),
        full(words, table[1]),
        full(out, table[2]),
    )
    for unit in range(0, out.size, LANES):
        word = load(words, unit)
        eta = where(word < drop_below, -1, kept)
        if correlated:
            eta = where(word < redraw_below, eta, load(before, unit))
        store(out, unit, eta)


@inline
def _scheduled_two_point(out: Any, before: Any, words: Any, table: Any) -> None:
    """Write one step of a correlated mask whose p may change, from `before` into `out`."""
    drop_below, redraw_below = full(words, table[0]), full(words, table[1])
    kept, set_above, set_to = full(out, table[2]), full(words, table[3]), full(out, table[4])
    for unit in range(0, out.size, LANES):
        word = load(words, unit)
        carried = where(load(before, unit) < full(out, 0), -1, kept)
        carried = where(word > set_above, set_to, carried)
        store(out, unit, where(word < redraw_below, where(word < drop_below, -1, kept), carried))
