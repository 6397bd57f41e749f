"""Random numbers as a function of (seed, purpose, site, replica, step) and of nothing else."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dropsde.noise.philox import fill_words, in_groups, words_to_normals
from dropsde.simd.kernel import kernel


class Purpose(IntEnum):
    """What random numbers are for. Each purpose has numbers of its own.

    The values are part of every result: add to them, and never renumber.
    """

    NOISE = 0
    INIT = 1
    TARGET = 2
    INPUTS = 3
    SHUFFLE = 4
    PROBE = 5
    LABELS = 6
    SPLIT = 7
    SKETCH = 8
    SIGNS = 9
    MODULE = 10
    CURVATURE = 11
    FRESH_DRAWS = 12
    # This and the numbers above it, up to 255, serve a process that draws several times a step.
    FURTHER_NOISE = 128


# A site's number goes into the counter above the purpose and the step's high bits.
SITES = 2**15


def at_site(purpose: Purpose, site: int) -> int:
    """Return the part of Philox's counter that sets one site's numbers apart from another's."""
    return int(purpose) + (site << 16)


@dataclass(frozen=True)
class Stream:
    """One replica's random numbers for one purpose, as NumPy arrays.

    It has no position: the same call always gives the same numbers, and another `step` gives
    independent ones. A longer draw begins with the numbers of a shorter one.
    """

    seed: int
    purpose: Purpose
    replica: int = 0
    site: int = 0

    def normal(self, *shape: int, step: int = 0) -> np.ndarray:
        count = math.prod(shape)
        words = self._words(count, step)
        normals = np.empty(words.size)
        _normals(words, normals)
        return normals[:count].reshape(shape)

    def uniform(self, count: int, step: int = 0) -> np.ndarray:
        """Return `count` uniform numbers strictly between 0 and 1."""
        return (self._words(count, step)[:count] + 0.5) * 2.0**-32 + 0.5

    def signs(self, count: int) -> np.ndarray:
        """Return `count` random signs, as int8."""
        return self._words(-(-count // 4), 0).view(np.int8)[:count] >> 7 | 1

    def permutation(self, count: int, step: int = 0) -> np.ndarray:
        """Return the numbers below `count` in a random order."""
        order = np.empty(count, np.int32)
        _shuffle(self._words(count, step), order)
        return order

    def _words(self, count: int, step: int) -> np.ndarray:
        words = np.empty(in_groups(count), np.int32)
        _fill(words, self.seed, at_site(self.purpose, self.site), self.replica, step)
        return words


@dataclass(frozen=True)
class Replicas:
    """The replicas that are computed together: their random streams, precision and device."""

    seed: int
    numbers: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    def __len__(self) -> int:
        return len(self.numbers)

    def tensor(self, values: Any) -> Tensor:
        """Return `values` as a tensor in the replicas' precision and on their device."""
        return torch.as_tensor(values, dtype=self.dtype, device=self.device)

    def streams(self, purpose: Purpose, site: int = 0) -> list[Stream]:
        return [Stream(self.seed, purpose, number, site) for number in self.numbers]

    def draw(self, purpose: Purpose, sample: Callable[[Stream], np.ndarray]) -> Tensor:
        """Call `sample` with each replica's stream, and stack the results."""
        return torch.stack([self.tensor(sample(stream)) for stream in self.streams(purpose)])


@kernel
def _fill(words: np.ndarray, seed: int, purpose: int, replica: int, step: int) -> None:
    fill_words(words, seed, purpose, replica, step, 0)


@kernel
def _normals(words: np.ndarray, normals: np.ndarray) -> None:
    words_to_normals(words, normals)


@kernel
def _shuffle(words: np.ndarray, order: np.ndarray) -> None:
    """Fill `order` with a permutation, by Fisher and Yates's shuffle, inside out."""
    for placed in range(order.size):
        slot = ((words[placed] + 2**31) * (placed + 1)) >> 32
        order[placed] = order[slot]
        order[slot] = placed
