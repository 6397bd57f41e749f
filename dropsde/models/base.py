"""The interface between a model and everything else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dropsde.noise.stream import Purpose, Stream
from dropsde.scenario import Cell
from dropsde.theory import Bound

_COORDINATES = 256


class Model(ABC):
    """One model for many paths at once.

    Weights are flat: (cell, replica, parameter). `eta` is (cell, replica, example, unit), with an
    example axis of length 1 where one mask serves all. `rows` is a minibatch of example numbers,
    (replica, example), or None for the whole training set. Losses are (cell, replica).

    Building a model allocates little, so that a plan can refuse one that is too large.
    """

    def __init__(self, cell: Cell, replicas: Sequence[int], device: torch.device) -> None:
        self.cell = cell
        self.replicas = replicas
        self.dtype: torch.dtype = getattr(torch, cell.precision)
        self.device = device

    @property
    def width(self) -> int:
        return self.cell.model.width

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of parameters."""

    @property
    def examples(self) -> int | None:
        """The number of training examples, or None for a population loss."""
        return None

    @property
    def extents(self) -> dict[str, int]:
        """The length of each dimension that the measurements name."""
        kept = {"parameter": self.size} if self.cell.record.weights else {}
        return {"unit": self.width, "coordinate": min(self.size, _COORDINATES)} | kept

    @property
    def working_values(self) -> int:
        """Roughly how many numbers one path needs for a step or a measurement."""
        return 8 * (self.size + (self.examples or 0) * self.width)

    @property
    def roughness(self) -> str | None:
        """Why the loss lacks the three derivatives that the slow flow needs, if it does."""
        return None

    @abstractmethod
    def initial_weights(self) -> Tensor:
        """(replica, parameter)"""

    @abstractmethod
    def loss(self, weights: Tensor, eta: Tensor, rows: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def energies(self, weights: Tensor, rows: Tensor | None = None) -> Tensor:
        """Each unit's mean squared output, (cell, replica, unit). They sum to the regularizer."""

    def gradient(
        self,
        weights: Tensor,
        eta: Tensor,
        rows: Tensor | None = None,
        variance: Tensor | None = None,
    ) -> Tensor:
        """The gradient of L(w, eta) + variance * R(w), with `variance` as (cell, 1)."""
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            objective = self.loss(weights, eta, rows)
            if variance is not None:
                objective = objective + variance * self.energies(weights, rows).sum(-1)
            return torch.autograd.grad(objective.sum(), weights)[0]

    def descend(
        self,
        weights: Tensor,
        step_size: Tensor,
        eta: Tensor,
        rows: Tensor | None,
        variance: Tensor | None,
    ) -> None:
        """One gradient step in place. `step_size` is (cell, 1, 1)."""
        weights.addcmul_(step_size, self.gradient(weights, eta, rows, variance), value=-1)

    def constrained(self, weights: Tensor) -> list[Tensor]:
        """Views of `weights` whose vectors along the last axis `max_norm` limits."""
        return [weights]

    def measure(self, weights: Tensor, eta: Tensor) -> dict[str, Tensor]:
        """The values of a snapshot, each (cell, replica, ...)."""
        return {
            "loss": self.loss(weights, torch.zeros_like(eta)),
            "noisy_loss": self.loss(weights, eta),
            "regularizer": self.energies(weights).sum(-1),
        }

    def measure_once(self, weights: Tensor) -> dict[str, Tensor]:
        """What is stored once per path, given its final weights."""
        measured = {"parameters": weights} if "parameter" in self.extents else {}
        if self.examples:
            measured["examples"] = self.tensor(self.examples).expand(weights.shape[:2])
        return measured

    def closed_form_optimum(
        self, weights: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """The least L + vR, and each path's relative distance from its minimiser, as a function."""
        return None

    def bounds(self, measured: dict[str, Any]) -> list[Bound]:
        """The generalization bounds that apply, from one path's final measurements."""
        return []

    def position(self, weights: Tensor) -> Tensor:
        """The weights, or if they are many, a sketch of them that keeps distances within about 5%.

        The sketch adds the weights up in 256 sums, each with random signs.
        """
        if self.size <= _COORDINATES:
            return weights
        sketch = weights.new_zeros((*weights.shape[:-1], _COORDINATES))
        for part, signs in zip(weights.split(2**18, -1), self._signs.split(2**18), strict=True):
            whole = torch.nn.functional.pad(part * signs, (0, -len(signs) % _COORDINATES))
            sketch += whole.unflatten(-1, (-1, _COORDINATES)).sum(-2)
        return sketch

    @cached_property
    def _signs(self) -> Tensor:
        signs = Stream(self.cell.seed, Purpose.SKETCH).signs(self.size)
        return torch.as_tensor(signs, device=self.device)

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=self.dtype, device=self.device)

    def streams(self, purpose: Purpose) -> list[Stream]:
        return [Stream(self.cell.seed, purpose, replica) for replica in self.replicas]

    def draw(self, purpose: Purpose, sample: Callable[[Stream], np.ndarray]) -> Tensor:
        """`sample` of each replica's stream, stacked."""
        return torch.stack([self.tensor(sample(stream)) for stream in self.streams(purpose)])


def build_model(cell: Cell, replicas: Sequence[int], device: str = "cpu") -> Model:
    return resolve_name(cell.model.implementation)(cell, replicas, torch.device(device))


def dead_fraction(energies: Tensor) -> Tensor:
    """The share of units whose output is at most 1% of the units' root mean square."""
    return (energies <= 1e-4 * energies.mean(-1, keepdim=True)).to(energies.dtype).mean(-1)


def equalization(energies: Tensor) -> Tensor:
    """The units' mean size over their root mean square: 1 when all contribute equally."""
    return energies.sqrt().mean(-1) / energies.mean(-1).sqrt()
