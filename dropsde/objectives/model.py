"""The `Model` protocol: initial weights, outputs from inputs, and the places for noise."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from dropsde.noise.stream import Replicas
from dropsde.objectives.places import UNITS, Place
from dropsde.objectives.sites import Pass

Tensors = dict[str, Tensor]
# The most coordinates that the measurement `position` has.
COORDINATES = 256


class Model(ABC):
    """One model for many paths at once. Its weights are flat, as (cell, replica, parameter).

    A subclass gives `layout`, `initial_weights` and `outputs`. It overrides `places` if it has
    more than one layer of units, and `initial_buffers` if its forward pass keeps statistics.
    Building a model should allocate little, so that a plan can refuse one that is too large.
    """

    # Whether `outputs` takes all paths at once. If not, it gets one path, without those two axes.
    stacks_paths = True
    # The most examples that `outputs` should get at once, where more would only leave the cache.
    chunk: int | None = None
    # Whether, in training, an example's output depends on the rest of its batch.
    mixes_examples = False
    # Whether whole-number inputs reach `outputs` as integers.
    takes_integers = False

    def __init__(self, settings: Any, replicas: Replicas) -> None:
        self.settings = settings
        self.replicas = replicas

    @property
    @abstractmethod
    def layout(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the trained tensors by name, in their order within the flat weights."""

    @abstractmethod
    def initial_weights(self) -> Tensor:
        """Return the weights at which training starts, as (replica, parameter)."""

    @abstractmethod
    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        """Map inputs (replica or 1, example, ...) to outputs (cell, replica, example, output).

        `tensors` holds the weights and the buffers by name. The values at each of the model's
        places must go through `visit`, which applies the noise. The output of a model with units
        must be their sum, unless the model `HasReadout`.
        """

    @property
    def places(self) -> list[Place]:
        """The places inside the model. The objective adds its inputs, weights and labels."""
        return [Place(UNITS, (self.width,), "hidden")]

    def initial_buffers(self) -> Tensors:
        """Return the state that the forward pass itself updates, each as (replica, ...)."""
        return {}

    @property
    def frozen_tensors(self) -> Tensors:
        """The weights that are not trained, by name. They are the same in all paths."""
        return {}

    def absorbing(self, place: str) -> dict[str, float]:
        """Return the tensors that can take over a positive factor at a place, if any can.

        Multiplying each by the given power of the factor has the same effect on the outputs.
        """
        return {}

    @property
    def width(self) -> int:
        """The number of units."""
        return self.settings.width

    @cached_property
    def size(self) -> int:
        """The number of trained parameters."""
        return sum(self._sizes)

    @property
    def extents(self) -> dict[str, int]:
        """The length of each dimension that the model's measurements name."""
        return {"unit": self.width, "coordinate": min(self.size, COORDINATES)}

    @property
    def values_per_example(self) -> int:
        """Roughly how many numbers the forward pass makes for one example."""
        return sum(place.width for place in self.places)

    def unpack(self, weights: Tensor) -> Tensors:
        """Return views of flat weights (..., parameter) as the tensors of the layout."""
        parts = weights.split(self._sizes, dim=-1) if len(self._sizes) > 1 else [weights]
        return {
            name: part.view(part.shape[:-1] + shape)
            for (name, shape), part in zip(self.layout.items(), parts, strict=True)
        }

    def pack(self, tensors: Tensors) -> Tensor:
        """Undo `unpack`."""
        parts = [(tensors[name], len(shape)) for name, shape in self.layout.items()]
        return torch.cat(
            [part.reshape(*part.shape[: part.dim() - axes], -1) for part, axes in parts], -1
        )

    def all_tensors(self, weights: Tensor) -> Tensors:
        """Return `unpack(weights)`, and the frozen tensors with the same leading axes."""
        return self.unpack(weights) | {
            name: tensor.expand(*weights.shape[:-1], *tensor.shape)
            for name, tensor in self.frozen_tensors.items()
        }

    @cached_property
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.layout.values()]


@runtime_checkable
class HasReadout(Protocol):
    """A model whose outputs are a trained linear map of its units, and not just their sum."""

    def readout(self, tensors: Tensors) -> Tensor:
        """Return the matrix (..., output, unit) of that map."""

    def read_out(self, tensors: Tensors, units: Tensor) -> Tensor:
        """Map units (..., example, unit) to outputs. This is the last part of `outputs`."""


@runtime_checkable
class HasIncomingWeights(Protocol):
    """A model to which `max_norm` can apply."""

    def constrained(self, weights: Tensor) -> list[Tensor]:
        """Return views of `weights` in which each vector along the last axis feeds one unit."""


@runtime_checkable
class Exportable(Protocol):
    """A model that `dropsde.trained_module` can return as a torch module."""

    # Whether that module is a plain sequence of layers, to which others may be added.
    is_sequence: bool

    def module(self, tensors: Tensors) -> nn.Module:
        """Return the first replica's model as a torch module, with these weights and buffers."""


def incoming_weights(model: Model, weights: Tensor) -> list[Tensor]:
    """Return the views of `weights` that `max_norm` limits. A model without units has none."""
    return model.constrained(weights) if isinstance(model, HasIncomingWeights) else []


def initial_buffers(model: Model, cells: int) -> Tensors:
    """Return new tensors (cell, replica, ...) of the model's initial buffers."""
    return {
        name: buffer.expand(cells, *buffer.shape).clone(memory_format=torch.contiguous_format)
        for name, buffer in model.initial_buffers().items()
    }


def pack_buffers(model: Model, buffers: Tensors) -> Tensor:
    """Join all buffers into one tensor (cell, replica, buffer), in the run's precision."""
    parts = [buffer.reshape(*buffer.shape[:2], buffer[0, 0].numel()) for buffer in buffers.values()]
    return torch.cat([part.to(model.replicas.dtype) for part in parts], dim=-1)


def unpack_buffers(model: Model, packed: Tensor) -> Tensors:
    """Undo `pack_buffers`. A value that has not changed keeps the digits that packing lost."""
    initial = model.initial_buffers()
    sizes = [buffer[0].numel() for buffer in initial.values()]
    parts = (part.contiguous() for part in packed[..., : sum(sizes)].split(sizes, dim=-1))
    buffers = {}
    for (name, start), part in zip(initial.items(), parts, strict=True):
        stored = part.view(packed.shape[:-1] + start.shape[1:])
        buffers[name] = torch.where(stored == start.to(packed), start, stored.to(start.dtype))
    return buffers
