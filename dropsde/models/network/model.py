"""What all networks share: a feature map, whose outputs are the units, and a linear readout."""

import math
from abc import abstractmethod
from collections import OrderedDict
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.models.network.layers import (
    ACTIVATIONS,
    NORMS,
    ChannelsLast,
    affine,
    apply_layer,
    norm_product,
    output_shape,
    path_norm,
)
from dropsde.noise.stream import Purpose, Replicas, Stream
from dropsde.objectives.examples import ExampleObjective
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.places import INPUTS, READOUT, UNITS, Place
from dropsde.objectives.sample import Sample, Shape
from dropsde.objectives.sites import Pass
from dropsde.scenario import Cell
from dropsde.theory import Bound
from dropsde.theory.bounds import relu_network_bounds


class Network(Model):
    """A feature map, whose outputs are the units, followed by a linear readout.

    A subclass lists the torch layers of its feature map. They only say what is computed, and hold
    no numbers: they are made on the meta device, and the weights come from the flat tensor.
    """

    stacks_paths = False
    chunk = 256
    is_sequence = True

    def __init__(self, settings: Any, replicas: Replicas, shape: Shape) -> None:
        super().__init__(settings, replicas)
        self.shape = shape
        self.mixes_examples = getattr(settings, "batch_norm", False)

    @abstractmethod
    def make_features(self) -> nn.Module:
        """Return the map from a batch of inputs to (example, width)."""

    def make_architecture(self) -> nn.Sequential:
        """Return a new module of two parts, `features` and `readout`."""
        bias = getattr(self.settings, "bias", True)
        readout = nn.Linear(self.width, self.shape.outputs, bias, "meta")
        return nn.Sequential(OrderedDict(features=self.make_features(), readout=readout))

    @cached_property
    def architecture(self) -> nn.Sequential:
        with torch.device("meta"):
            return self.make_architecture()

    @cached_property
    def layout(self) -> dict[str, tuple[int, ...]]:
        tensors = self.architecture.named_parameters()
        return {name: tuple(tensor.shape) for name, tensor in tensors if tensor.requires_grad}

    @cached_property
    def layers(self) -> dict[str, nn.Module]:
        """The feature map's layers in order, by the names with which their tensors begin."""
        return {f"features.{k}": layer for k, layer in enumerate(self.architecture[0].children())}

    @cached_property
    def places(self) -> list[Place]:
        """The places for noise: after each layer, at the units, and after the readout."""
        places, shape = [], tuple(self.shape.inputs)
        for position, (name, layer) in enumerate(self.layers.items(), 1):
            shape = output_shape(layer, shape)
            # The top activation goes by the name of the units.
            hidden = type(layer) in ACTIVATIONS.values() and position < len(self.layers)
            places.append(Place(name, shape, "hidden" if hidden else "layer"))
        units = Place(UNITS, (self.width,), "hidden" if len(self.layers) > 1 else "layer")
        return [*places, units, Place(READOUT, (self.shape.outputs,))]

    @property
    def values_per_example(self) -> int:
        return sum(place.width for place in self.places if place.role == "hidden") or self.width

    def initial_weights(self) -> Tensor:
        return self.replicas.draw(Purpose.INIT, self._initial_weights)

    def initial_buffers(self) -> Tensors:
        return self._initial_buffers

    def initial_half_width(self, shape: tuple[int, ...]) -> float:
        """Return half the range of a layer's uniform weights: Xavier's, or torch's for filters."""
        return math.sqrt(6 / sum(shape) if len(shape) == 2 else 1 / math.prod(shape[1:]))

    def initial_matrix(self, shape: tuple[int, ...], stream: Stream, number: int) -> np.ndarray:
        """Draw a layer's flat weights. `number` tells its draw from those of the other layers."""
        return self.initial_half_width(shape) * (2 * stream.uniform(math.prod(shape), number) - 1)

    def features(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        """Map the inputs to the units (..., example, unit), with any noise after each layer."""
        for name, layer in self.layers.items():
            inputs = visit(name, apply_layer(layer, name, tensors, inputs, visit.training))
        return inputs

    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        units = visit(UNITS, self.features(tensors, inputs, visit))
        return visit("readout", self.read_out(tensors, units))

    def readout(self, tensors: Tensors) -> Tensor:
        return tensors["readout.weight"]

    def read_out(self, tensors: Tensors, units: Tensor) -> Tensor:
        return affine(units, self.readout(tensors), tensors.get("readout.bias"))

    def absorbing(self, place: str) -> dict[str, float]:
        """Give a factor to the layer that made the values, or else to the next that reads them."""
        if place == UNITS:
            return {f"{READOUT}.weight": 1}
        layers = self.layers | {READOUT: self.architecture[1]}
        if place != INPUTS and hasattr(layers[place], "weight"):
            return {f"{place}.{name}": 1 for name, _ in layers[place].named_parameters()}
        names = list(layers)
        for name in names if place == INPUTS else names[names.index(place) + 1 :]:
            if isinstance(layers[name], nn.Linear | nn.Conv2d):
                return {f"{name}.weight": 1}
            if not isinstance(layers[name], nn.Flatten | ChannelsLast | nn.MaxPool2d):
                break
        return {}

    def constrained(self, weights: Tensor) -> list[Tensor]:
        """Return each hidden layer's weights as (cell, replica, unit, incoming weight)."""
        tensors = self.unpack(weights)
        hidden = [tensor for name, tensor in tensors.items() if name.startswith("features.")]
        return [tensor.flatten(3) for tensor in hidden if tensor.dim() > 3]

    def path_norm(self, tensors: Tensors | None) -> Tensor | None:
        return path_norm(self.architecture, tensors, self.shape.inputs) if tensors else None

    def norm_product(self, tensors: Tensors | None) -> Tensor | None:
        return norm_product(self.architecture, tensors, self.shape.inputs) if tensors else None

    def module(self, tensors: Tensors) -> nn.Module:
        with torch.device("meta"):
            network = self.make_architecture()
        network.load_state_dict(tensors, assign=True)
        return network

    def _initial_weights(self, stream: Stream) -> np.ndarray:
        """Draw one replica's flat weights: uniform weights, zero biases, and batch norm's 1 and
        0.
        """
        parts, draws = [], 0
        for name, shape in self.layout.items():
            layer, _, kind = name.rpartition(".")
            # Batch norm takes no draw, so the other layers start alike with and without it.
            if self.mixes_examples and isinstance(self.layers.get(layer), NORMS):
                parts.append(np.full(shape, float(kind == "weight")))
                continue
            drawn = self.initial_matrix(shape, stream, draws)
            parts.append(0 * drawn if name.endswith("bias") else drawn)
            draws += 1
        return np.concatenate(parts)

    @cached_property
    def _initial_buffers(self) -> Tensors:
        """Batch norm's running statistics (replica, ...): variances of 1, and all else 0."""
        return {
            name: torch.full(
                (len(self.replicas), *buffer.shape),
                name.endswith("running_var"),
                dtype=self.replicas.dtype if buffer.is_floating_point() else buffer.dtype,
                device=self.replicas.device,
            )
            for name, buffer in self.architecture.named_buffers()
        }


class NetworkObjective(ExampleObjective):
    """A network's loss on examples, with the generalization bounds for ReLU networks."""

    model: Network

    def __init__(self, cell: Cell, model: Network, sample: Sample) -> None:
        super().__init__(cell, model, sample)
        shape = sample.shape
        if shape.classes:
            remedy = "Give one class for each example, or probabilities as floats."
            raise ScenarioError(f"each example has several whole numbers. {remedy}", "criterion")
        if cell.criterion.classifies and shape.outputs < 2:
            remedy = "Set model.teacher.outputs." if cell.data is None else "Check the targets."
            raise ScenarioError(f"needs at least two classes. {remedy}", "criterion")

    def bounds(self, measured: dict[str, Any]) -> list[Bound]:
        outputs, largest = self.sample.shape.outputs, measured["largest_label"]
        return relu_network_bounds(measured, self.model.width, outputs, largest, None)
