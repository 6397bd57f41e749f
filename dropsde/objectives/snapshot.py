"""The `Snapshot`: a batch of paths at one moment, of which every measurement is a function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from dropsde.noise.stream import Purpose, Stream
from dropsde.objectives.base import (
    Objective,
    measured_tensors,
    measured_weights,
    scales_units,
    unabsorbed_sites,
)
from dropsde.objectives.model import COORDINATES, Model, Tensors, pack_buffers
from dropsde.objectives.optional import HasTestLoss
from dropsde.objectives.sites import Eta

T = TypeVar("T")
# The signs of each model's sketch, which are kept for as long as the model lives.
_SKETCH_SIGNS: WeakKeyDictionary[Model, Tensor] = WeakKeyDictionary()


@dataclass
class Snapshot:
    """A batch of paths at one moment. Every measurement is a function of this.

    What several measurements need is computed once, and only if one of them asks for it. A
    property is None where its variable does not apply, or was not asked for.
    """

    # Any, because a family's measurements use what only its own objective has.
    objective: Any
    weights: Tensor  # (cell, replica, parameter)
    eta: Eta = ()
    buffers: Tensors = field(default_factory=dict)
    # (cell, replica): the paths that have not diverged, or None for all.
    healthy: np.ndarray | None = None
    time: float = 0.0
    # For `sampled`: fresh draws of the noises that act, each (cell, replica, draw, value).
    draws: Eta = ()
    _shared: dict[Any, Any] = field(default_factory=dict)

    @property
    def model(self) -> Any:
        return self.objective.model

    @property
    def scales_units(self) -> bool:
        """Whether `noise` multiplies the units and acts nowhere else."""
        return scales_units(self.objective)

    @property
    def has_training_set(self) -> bool:
        """Whether training goes over finitely many examples, as bounds on the gap suppose."""
        return bool(self.objective.examples) and not self.objective.cell.is_online

    @cached_property
    def measured_weights(self) -> Tensor:
        """The weights, with the factor 1 - p of any mask that is not rescaled in them."""
        return measured_weights(self.objective, self.weights)

    @cached_property
    def measured_tensors(self) -> Tensors | None:
        """The same by name, with the frozen ones. It is None if they cannot hold such a factor."""
        if unabsorbed_sites(self.objective):
            return None
        return measured_tensors(self.objective, self.weights)

    @cached_property
    def extents(self) -> dict[str, int]:
        """The length of each dimension of the recorded variables."""
        return extents_of(self.objective)

    @cached_property
    def training(self) -> Tensors:
        """What `Objective.evaluate` gives on the whole training set."""
        return self.objective.evaluate(self.weights, self.eta, None, self.buffers)

    @cached_property
    def held_out(self) -> Tensors:
        """The loss, and perhaps the accuracy, on the test set. It is empty without one."""
        if not isinstance(self.objective, HasTestLoss):
            return {}
        return self.objective.held_out(self.weights, self.buffers)

    @cached_property
    def regularizer(self) -> Tensor:
        return self.objective.regularizer(self.weights, None, self.buffers, self.training)

    @property
    def gap(self) -> Tensor | None:
        return self.held_out["loss"] - self.training["loss"] if self.held_out else None

    @property
    def position(self) -> Tensor | None:
        return position_of(self.model, self.weights) if "coordinate" in self.extents else None

    @property
    def examples(self) -> Tensor | None:
        return self.for_all(self.objective.examples) if self.has_training_set else None

    @property
    def stored_weights(self) -> Tensor | None:
        return self.weights if "parameter" in self.extents else None

    @property
    def stored_buffers(self) -> Tensor | None:
        return pack_buffers(self.model, self.buffers) if "buffer" in self.extents else None

    @property
    def input_scaling(self) -> Tensor | None:
        """The inputs' mean and deviation, without which a stored network is of no use."""
        if "input" not in self.extents:
            return None
        return self.objective.sample.train.scaling.flatten(2).expand(len(self.weights), -1, -1, -1)

    def shared(self, function: Callable[["Snapshot"], T]) -> T:
        """Return `function` of this snapshot, which is computed only once."""
        if function not in self._shared:
            self._shared[function] = function(self)
        return self._shared[function]

    def for_all(self, value: Any) -> Tensor:
        """Return a tensor (cell, replica, ...) in which every path has the same value."""
        tensor = self.objective.replicas.tensor(value)
        return tensor.expand(*self.weights.shape[:2], *tensor.shape)


def position_of(model: Model, weights: Tensor) -> Tensor:
    """Return the weights, or if they are many, a sketch that keeps distances within about 5%.

    The sketch adds the weights up in 256 sums, each with random signs. So (..., parameter) becomes
    (..., coordinate).
    """
    if model.size <= COORDINATES:
        return weights
    if model not in _SKETCH_SIGNS:
        drawn = Stream(model.replicas.seed, Purpose.SKETCH).signs(model.size)
        _SKETCH_SIGNS[model] = torch.as_tensor(drawn, device=model.replicas.device)
    sketch = weights.new_zeros((*weights.shape[:-1], COORDINATES))
    parts = zip(weights.split(2**18, -1), _SKETCH_SIGNS[model].split(2**18), strict=True)
    for part, signs in parts:
        padded = torch.nn.functional.pad(part * signs, (0, -len(signs) % COORDINATES))
        sketch += padded.unflatten(-1, (-1, COORDINATES)).sum(-2)
    return sketch


def extents_of(objective: Objective) -> dict[str, int]:
    """Return the length of each dimension that the built-in measurements of a cell have."""
    model, extents = objective.model, dict(objective.model.extents)
    if not objective.cell.record.weights:
        return extents
    extents["parameter"] = model.size
    if objective.sample:
        shape = objective.sample.shape
        if buffers := model.initial_buffers():
            extents["buffer"] = sum(buffer[0].numel() for buffer in buffers.values())
        if shape.standardized:
            extents |= {"moment": 2, "input": prod(shape.inputs)}
        if shape.centered:
            extents["target_column"] = shape.outputs
    return extents
