"""Random numbers as a function of (seed, purpose, replica, step) and of nothing else."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from dropsde.noise.philox import fill_words, in_groups, words_to_normals
from dropsde.simd.kernel import kernel


class Purpose(IntEnum):
    """The values are part of every result: add to them, and never renumber."""

    NOISE = 0
    INIT = 1
    TARGET = 2
    INPUTS = 3
    SHUFFLE = 4
    PROBE = 5
    LABELS = 6
    SPLIT = 7
    SKETCH = 8


@dataclass(frozen=True)
class Stream:
    """Draws on the host. A longer draw begins with the numbers of a shorter one."""

    seed: int
    purpose: Purpose
    replica: int = 0

    def normal(self, *shape: int, step: int = 0) -> np.ndarray:
        count = math.prod(shape)
        words = self._words(count, step)
        normals = np.empty(words.size)
        _normals(words, normals)
        return normals[:count].reshape(shape)

    def uniform(self, count: int, step: int = 0) -> np.ndarray:
        return (self._words(count, step)[:count] + 0.5) * 2.0**-32 + 0.5

    def signs(self, count: int) -> np.ndarray:
        return self._words(-(-count // 4), 0).view(np.int8)[:count] >> 7 | 1

    def permutation(self, count: int, step: int = 0) -> np.ndarray:
        order = np.empty(count, np.int32)
        _shuffle(self._words(count, step), order)
        return order

    def _words(self, count: int, step: int) -> np.ndarray:
        words = np.empty(in_groups(count), np.int32)
        _fill(words, self.seed, int(self.purpose), self.replica, step)
        return words


@kernel
def _fill(words: np.ndarray, seed: int, purpose: int, replica: int, step: int) -> None:
    fill_words(words, seed, purpose, replica, step, 0)


@kernel
def _normals(words: np.ndarray, normals: np.ndarray) -> None:
    words_to_normals(words, normals)


@kernel
def _shuffle(words: np.ndarray, order: np.ndarray) -> None:
    """Fisher and Yates's shuffle, inside out."""
    for placed in range(order.size):
        slot = ((words[placed] + 2**31) * (placed + 1)) >> 32
        order[placed] = order[slot]
        order[slot] = placed
