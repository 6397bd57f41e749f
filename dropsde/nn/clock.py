"""Correlated noise at any reading of its clock, without the steps that lead there.

The clock counts correlation times: each step adds gamma to it. The values are a function of the
seed, the clock and the unit's number alone. So a layer need not store them, nor know how many
units it has, and gamma may change at any step.
"""

import math

import numpy as np

from dropsde.noise.philox import fill_words, in_groups, philox, words_to_normals
from dropsde.noise.stream import Purpose, at_site
from dropsde.simd.kernel import kernel

# Values that lie this far apart are independent, to the last bit.
FORGOTTEN = 64.0
# Halving that span so often resolves 2e-10 correlation times.
_HALVINGS = 38
_PURPOSE = at_site(Purpose.NOISE, 1)


def normals_at(clock: float, start: np.ndarray, seed: int) -> np.ndarray:
    """Return Ornstein-Uhlenbeck processes of variance 1, which were `start` at the clock 0."""
    size = in_groups(len(start))
    ends = np.zeros((3, size))
    ends[0, : len(start)] = start
    _bisect(clock, seed, np.empty(size, np.int32), *ends)
    return ends[0, : len(start)]


def levels_at(clock: float, start: np.ndarray, seed: int) -> np.ndarray:
    """Return uniform numbers that were `start` at the clock 0, and are each redrawn at the rate 1.

    A unit is dropped while its level is below p, which makes a telegraph process for every p.
    """
    levels = start.copy()
    _last_redrawn(clock, seed, levels)
    return levels


@kernel
def _bisect(
    clock: float,
    seed: int,
    words: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    normals: np.ndarray,
) -> None:
    """Lévy's construction: draw a span's middle given its ends, and keep the clock's half."""
    span, rest = int(clock // FORGOTTEN), clock % FORGOTTEN
    if span:
        fill_words(words, seed, _PURPOSE, span, 0, 0)
        words_to_normals(words, left)
    fill_words(words, seed, _PURPOSE, span + 1, 0, 0)
    words_to_normals(words, right)
    half, node = FORGOTTEN, 1
    for _ in range(_HALVINGS):
        half /= 2
        fill_words(words, seed, _PURPOSE, span, node, 0)
        words_to_normals(words, normals)
        pull, spread = 0.5 / math.cosh(half), math.sqrt(math.tanh(half))
        is_later = rest >= half
        moved = left if is_later else right
        for unit in range(left.size):
            moved[unit] = pull * (left[unit] + right[unit]) + spread * normals[unit]
        rest, node = rest - half * is_later, 2 * node + is_later


@kernel
def _last_redrawn(clock: float, seed: int, levels: np.ndarray) -> None:
    """Walk back to each unit's last redraw. Each whole correlation time has its own redraws."""
    for unit in range(levels.size):
        span, number, time = int(clock), 0, 1.0
        while span >= 0:
            gap, level, _, _ = philox(unit, number, span, _PURPOSE + (span >> 32) * 256, seed)
            time += math.log((gap + 0.5) * 2.0**-32)
            number += 1
            if time <= 0:
                span, number, time = span - 1, 0, 1.0
            elif time <= clock - span:
                levels[unit] = (level + 0.5) * 2.0**-32
                break
