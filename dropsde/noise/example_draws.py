"""The random numbers from which a teacher's examples are made: a fixed set, or fresh ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dropsde.noise.philox import fill_words, in_groups, words_to_normals
from dropsde.noise.stream import Purpose, Replicas, at_site
from dropsde.simd.kernel import kernel


@dataclass(frozen=True)
class ExampleDraws:
    """Each replica's random numbers for a fixed set of `count` examples.

    `part` is 0 for the training set, and 1 for the set on which the population is measured.
    """

    replicas: Replicas
    count: int
    part: int = 0

    def normals(self, purpose: Purpose, *shape: int) -> Iterator[np.ndarray]:
        """Yield each replica's standard normals, as (example, *shape) in float64."""
        for stream in self.replicas.streams(purpose):
            yield stream.normal(self.count, *shape, step=self.part)

    def uniforms(self, purpose: Purpose, side: int) -> Iterator[np.ndarray]:
        """Yield each replica's uniform numbers (example). The sides 0 and 1 are independent."""
        for stream in self.replicas.streams(purpose):
            yield stream.uniform(self.count, 2 * self.part + side)

    def normal_tensor(self, purpose: Purpose, *shape: int) -> Tensor:
        """Return `normals` as (replica, example, *shape), in the run's precision."""
        return torch.stack(list(map(self.replicas.tensor, self.normals(purpose, *shape))))


@dataclass(frozen=True, kw_only=True)
class FreshDraws(ExampleDraws):
    """The same for `count` fresh examples at each of some `steps`, one step after another.

    A step's numbers depend only on the seed, the replica and the step. The fixed sets have the
    stream's site 0, and these have the sites above it.
    """

    steps: range

    def normals(self, purpose: Purpose, *shape: int) -> Iterator[np.ndarray]:
        size = self.count * math.prod(shape)
        for words in self._words(at_site(purpose, 1), size):
            normals = np.empty(words.shape)
            _to_normals(words.ravel(), normals.ravel())
            yield normals[:, :size].reshape(-1, *shape)

    def uniforms(self, purpose: Purpose, side: int) -> Iterator[np.ndarray]:
        for words in self._words(at_site(purpose, 1 + side), self.count):
            yield (words[:, : self.count].ravel() + 0.5) * 2.0**-32 + 0.5

    def _words(self, address: int, size: int) -> Iterator[np.ndarray]:
        """Yield each replica's random words as (step, at least `size`)."""
        words = np.empty((len(self.steps), in_groups(size)), np.int32)
        for replica in self.replicas.numbers:
            _fill_steps(words, self.replicas.seed, address, replica, self.steps.start)
            yield words


@kernel
def _fill_steps(words: np.ndarray, seed: int, purpose: int, replica: int, first: int) -> None:
    for step in range(len(words)):
        fill_words(words[step], seed, purpose, replica, first + step, 0)


@kernel
def _to_normals(words: np.ndarray, normals: np.ndarray) -> None:
    words_to_normals(words, normals)
