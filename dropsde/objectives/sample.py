"""The training and test examples of each replica, on their device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dropsde.noise.example_draws import ExampleDraws


@dataclass(frozen=True)
class Shape:
    """The sizes and types of a sample, which are known without making it.

    `inputs` is the shape of one example, `outputs` the number of targets or classes, and `train`
    and `test` count examples.
    """

    inputs: tuple[int, ...]
    outputs: int
    train: int
    test: int = 0
    # The shape of an example's targets, where those are class numbers.
    classes: tuple[int, ...] | None = None
    has_accuracy: bool = False
    integer_inputs: bool = False
    standardized: bool = False
    centered: bool = False
    # Whether all replicas have the same examples.
    shared: bool = False
    # The shape of an example's targets as the user gave them, where that was in a table or array.
    targets: tuple[int, ...] | None = None
    # Whether some targets are of the class that is ignored.
    ignores: bool = False
    # Where the inputs are a dict of arrays, flattened side by side: each one's name, its shape for
    # one example, and its kind, which is "float", "int" or "bool".
    keywords: tuple[tuple[str, tuple[int, ...], str], ...] = ()


@dataclass(frozen=True)
class Examples:
    """Inputs and targets, both as (replica or 1, example, ...).

    Pixels stay bytes until they are used.
    """

    inputs: Tensor
    targets: Tensor
    # The mean and the deviation, (replica, 2, ...), by which the inputs were standardized.
    scaling: Tensor | None = None
    # What was subtracted from the targets, as (replica, output).
    target_mean: Tensor | None = None

    def take(self, rows: Tensor | slice, replica: int | None = None) -> tuple[Tensor, Tensor]:
        """Return the inputs and targets of some examples.

        `rows` is (replica, example), or one slice for all replicas. If the position of a `replica`
        is given, the results are for that one alone, and lack its axis.
        """
        if replica is None and isinstance(rows, slice) and self._covers_all(rows):
            return self.inputs, self.targets
        index: Any = slice(None), rows
        if replica is not None:
            index = replica % len(self.inputs), rows if isinstance(rows, slice) else rows[replica]
        elif isinstance(rows, Tensor):
            index = self._replicas, rows
        return self.inputs[index], self.targets[index]

    def _covers_all(self, span: slice) -> bool:
        count = self.targets.shape[1]
        return span.indices(count) == (0, count, 1)

    @cached_property
    def _replicas(self) -> Tensor:
        return torch.arange(len(self.inputs), device=self.inputs.device)[:, None]


@dataclass
class Sample:
    """Each replica's training and test examples, which are made only when they are first used.

    `make` returns the training examples, followed by the test examples if there are any. A
    teacher's sample also has `draw`, which makes further examples from random numbers.
    """

    shape: Shape
    make: Callable[[], Sequence[Examples]]
    draw: Callable[[ExampleDraws], Examples] | None = None

    @cached_property
    def parts(self) -> Sequence[Examples]:
        return self.make()

    @property
    def train(self) -> Examples:
        return self.parts[0]

    @property
    def test(self) -> Examples:
        return self.parts[1]
