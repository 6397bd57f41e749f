"""The interface of a model: initial weights, outputs from inputs, and places for noise."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dropsde.errors import InputError
from dropsde.noise.stream import Purpose, Replicas, Stream
from dropsde.objectives.places import UNITS, Place
from dropsde.objectives.sites import Pass

Tensors = dict[str, Tensor]
_COORDINATES = 256


class Model(ABC):
    """One model for many paths at once. Weights are flat, as (cell, replica, parameter).

    Building a model allocates little, so that a plan can refuse one that is too large.
    """

    # Whether `outputs` takes all paths at once. If not, it gets one path, without those two axes.
    stacks_paths = True
    # The most examples to evaluate at once, where more would only leave the cache.
    chunk: int | None = None
    # Whether, in training, an example's output depends on the rest of its batch.
    mixes_examples = False
    # Whether whole-number inputs reach `outputs` as integers.
    takes_integers = False
    # Whether a CUDA graph may replay the forward pass, which a user's code need not allow.
    is_replayable = True
    # Whether `module` returns a plain sequence of layers, before which another may be put.
    is_sequence = False
    # Whether a step may give some tensors no gradient, which the optimizer must then leave alone.
    skips_tensors = False

    def __init__(self, settings: Any, replicas: Replicas) -> None:
        self.settings = settings
        self.replicas = replicas

    @property
    @abstractmethod
    def layout(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the trained tensors by name, in their order within the flat weights."""

    @abstractmethod
    def initial_weights(self) -> Tensor:
        """Return them as (replica, parameter)."""

    @abstractmethod
    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        """Map inputs (replica or 1, example, ...) to outputs (cell, replica, example, output).

        `tensors` holds the weights and the buffers by name. The values at each of the model's
        places must go through `visit`.
        """

    @property
    def width(self) -> int:
        return self.settings.width

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.layout.values()))

    @property
    def places(self) -> list[Place]:
        """The places inside the model. The objective adds its inputs, weights and labels."""
        return [Place(UNITS, (self.width,), "hidden")]

    @property
    def extents(self) -> dict[str, int]:
        """The length of each dimension that the model's measurements name."""
        return {"unit": self.width, "coordinate": min(self.size, _COORDINATES)}

    @property
    def values_per_example(self) -> int:
        """Roughly how many numbers the forward pass makes for one example."""
        return sum(place.width for place in self.places)

    @property
    def takes_lone_examples(self) -> bool:
        """Whether it can train on a batch of one example, which batch norm cannot."""
        return not self.mixes_examples

    @property
    def impurity(self) -> str:
        """Why its training is more than autograd on a function of its tensors, if it is."""
        return ""

    def examples_at_once(self, training: bool) -> int | None:
        """Return the most examples that one pass should take, or None if it must take all."""
        return None if training and self.mixes_examples else self.chunk

    def hidden_state(self) -> str:
        """Name some state that the paths have built up and that no checkpoint can hold, if any."""
        return ""

    def readout(self, tensors: Tensors) -> Tensor | None:
        """Return the matrix (..., output, unit) that reads the units, or None for their sum."""
        return None

    def read_out(self, tensors: Tensors, units: Tensor) -> Tensor:
        """Map the units to the outputs. This is the last, linear part of `outputs`."""
        return units.sum(-1, keepdim=True)

    def initial_buffers(self) -> Tensors:
        """Return the state that the forward pass itself updates, each as (replica, ...)."""
        return {}

    def frozen(self, replica: int) -> Tensors:
        """Return the tensors that never change, for the replica at that position."""
        return {}

    def constants(self) -> Tensors:
        """Return the tensors that the first replica's module holds as plain attributes."""
        return {}

    def unpack(self, weights: Tensor) -> Tensors:
        """Return views of flat weights by name."""
        parts = weights.split(self._sizes, dim=-1) if len(self._sizes) > 1 else [weights]
        return {
            name: part.view(part.shape[:-1] + shape)
            for (name, shape), part in zip(self.layout.items(), parts, strict=True)
        }

    def pack_buffers(self, buffers: Tensors) -> Tensor:
        parts = [each.reshape(*each.shape[:2], each[0, 0].numel()) for each in buffers.values()]
        return torch.cat([part.to(self.replicas.dtype) for part in parts], dim=-1)

    def unpack_buffers(self, flat: Tensor) -> Tensors:
        """Undo `pack_buffers`. What has not changed keeps any digits that packing rounded away."""
        initial = self.initial_buffers()
        sizes = [each[0].numel() for each in initial.values()]
        parts = (part.contiguous() for part in flat[..., : sum(sizes)].split(sizes, dim=-1))
        buffers = {}
        for (name, start), part in zip(initial.items(), parts, strict=True):
            stored = part.view(flat.shape[:-1] + start.shape[1:])
            buffers[name] = torch.where(stored == start.to(flat), start, stored.to(start.dtype))
        return buffers

    def constrained(self, weights: Tensor) -> list[Tensor]:
        """Return views of `weights` whose vectors along the last axis `max_norm` limits.

        Each vector is the incoming weights of one unit. A model without such units returns none.
        """
        return []

    def module(self, tensors: Tensors) -> nn.Module:
        """Return the first replica's model as a torch module, with these weights and buffers."""
        raise InputError("These results hold no network. Run one with record: {weights: true}.")

    def position(self, weights: Tensor) -> Tensor:
        """Return the weights, or if they are many, a sketch that keeps distances within about 5%.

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
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.layout.values()]

    @cached_property
    def _signs(self) -> Tensor:
        signs = Stream(self.replicas.seed, Purpose.SKETCH).signs(self.size)
        return torch.as_tensor(signs, device=self.replicas.device)
