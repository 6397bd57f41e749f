"""One step of each noise law, exact at any gamma * dt.

With the persistence rho = exp(-gamma dt), a Gaussian value shrinks by rho and gets a kick that
restores its variance; a two-point value is redrawn with probability 1 - rho. Fresh noise is
rho = 0, and so is the first draw of correlated noise, which therefore starts stationary.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dropsde.noise.philox import GROUP, fill_words, in_groups, words_to_normals
from dropsde.scenario.noise import Noise
from dropsde.simd.kernel import inline, kernel
from dropsde.simd.vector import LANES, full, load, store, where

# Random numbers are made this many at a time and handed to every cell while still in cache.
CHUNK = 32 * GROUP


def coefficients(noise: Noise, dt: float) -> tuple[float, float, float]:
    """Return the three numbers that define a step of length `dt`, which may be infinite.

    For Gaussian noise they are 1 - rho, the kick and 0. For two-point noise they are the words
    below which a unit is dropped and below which it is redrawn, and the value of a kept unit.
    """
    renewal = 1.0 if math.isinf(dt) else -math.expm1(-noise.decay_rate * dt)
    if noise.law == "gaussian":
        return renewal, math.sqrt(noise.variance * renewal * (2 - renewal)), 0.0
    dropped = noise.variance / (1 + noise.variance)
    return _word_at(renewal * dropped), _word_at(renewal), noise.variance


def _word_at(probability: float) -> int:
    return min(round(probability * 2**32) - 2**31, 2**31 - 1)


def tensor_step(gaussian: bool, eta: Tensor, draws: Tensor, table: Iterable[Tensor]) -> Tensor:
    """Return the next value from normals or words. `table` holds the three coefficients."""
    if gaussian:
        leak, kick, _ = (each.to(eta.dtype) for each in table)
        return eta + (kick * draws - leak * eta)
    drop_below, redraw_below, kept = table
    redrawn = torch.where(draws < drop_below, -1, kept.to(eta.dtype))
    return torch.where(draws < redraw_below, redrawn, eta)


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

    A correlated path continues from its first entry, so its shares must be whole replicas.
    """
    cells, _, steps, size = path.shape
    for pair in range(start, stop):
        replica, step = divmod(pair, steps)
        if correlated and step == 0:
            continue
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
                    _gaussian(out, before, correlated, normals, table[0, cell], table[1, cell])
                else:
                    _two_point(out, before, correlated, words, table[:, cell])


class MaskSource(NamedTuple):
    """Fresh masks for a kernel to make as it goes, where a block of them would not fit in cache."""

    gaussian: bool
    table: np.ndarray
    seed: int
    purpose: int
    replicas: np.ndarray


@inline
def _gaussian(
    out: Any, before: Any, correlated: bool, normals: Any, leak: float, kick: float
) -> None:
    for unit in range(0, out.size, LANES):
        eta = load(before, unit) if correlated else full(out, 0)
        # rho * eta would lose a slow decay altogether: in float32, 1 - 1e-8 is 1.
        store(out, unit, eta + (kick * load(normals, unit) - leak * eta))


@inline
def _two_point(out: Any, before: Any, correlated: bool, words: Any, table: Any) -> None:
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
