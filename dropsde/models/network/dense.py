"""Linear regression and multilayer perceptrons."""

import itertools
import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.models.network.layers import ACTIVATIONS, LARGE_INPUTS
from dropsde.models.network.model import Network, NetworkObjective
from dropsde.models.network.settings import Dense, TeacherNetwork
from dropsde.models.network.teacher import DensePopulation, Teacher
from dropsde.noise.stream import Replicas, Stream
from dropsde.objectives.examples import ExampleObjective
from dropsde.objectives.model import Tensors
from dropsde.objectives.online import OnlineObjective, drawn_sample
from dropsde.objectives.pieces import as_taken
from dropsde.objectives.places import INPUTS, UNITS
from dropsde.objectives.sample import Sample
from dropsde.objectives.sites import Eta, Pass
from dropsde.scenario import Cell
from dropsde.theory import Bound
from dropsde.theory.bounds import relu_network_bounds
from dropsde.theory.rank import rank

# The most values of training inputs whose second moment is inverted or whose rank is taken.
_MAX_WHITENED_VALUES = 2**26


class DenseNetwork(Network):
    """A multilayer perceptron, or with no hidden layer, linear regression.

    Each layer takes all paths in one batched matrix product.
    """

    settings: Dense
    stacks_paths = True
    chunk = 2048

    @cached_property
    def width(self) -> int:
        """The number of units: the top hidden layer's, or for linear regression the inputs'."""
        if self.settings.hidden_widths:
            return self.settings.width
        inputs = math.prod(self.shape.inputs)
        if self.settings.width not in (None, inputs):
            problem = f"is the number of inputs, which is {inputs}. Remove it."
            raise ScenarioError(problem, "model.width")
        return inputs

    def make_features(self) -> nn.Module:
        # Counted from the end, so that it also flattens the inputs of stacked paths.
        layers: list[nn.Module] = [nn.Flatten(-len(self.shape.inputs))]
        widths = math.prod(self.shape.inputs), *self.settings.hidden_widths
        for below, above in itertools.pairwise(widths):
            layers.append(nn.Linear(below, above, self.settings.bias))
            if self.mixes_examples:
                layers.append(nn.BatchNorm1d(above))
            layers.append(ACTIVATIONS[self.settings.nonlinearity]())
        return nn.Sequential(*layers)

    def make_architecture(self) -> nn.Sequential:
        architecture: Any = super().make_architecture()
        architecture.readout.weight.requires_grad_(self.settings.frozen_readout is None)
        return architecture

    @cached_property
    def frozen_tensors(self) -> Tensors:
        if (value := self.settings.frozen_readout) is None:
            return {}
        readout = np.full((self.shape.outputs, self.width), value)
        return {"readout.weight": self.replicas.tensor(readout)}

    def readout(self, tensors: Tensors) -> Tensor:
        if not self.frozen_tensors:
            return super().readout(tensors)
        paths = tensors["features.1.weight"].shape[:-2]
        return self.frozen_tensors["readout.weight"].expand(*paths, -1, -1)

    def initial_matrix(self, shape: tuple[int, ...], stream: Stream, number: int) -> np.ndarray:
        if self.settings.init is None:
            return super().initial_matrix(shape, stream, number)
        return self.settings.init.std * stream.normal(math.prod(shape), step=number)

    def module(self, tensors: Tensors) -> nn.Module:
        network: Any = super().module(tensors)
        network.features[0] = nn.Flatten()
        return network

    def constrained(self, weights: Tensor) -> list[Tensor]:
        """Return the hidden layers' weights, or for linear regression the readout's."""
        return super().constrained(weights) or [self.unpack(weights)["readout.weight"]]


class DenseObjective(NetworkObjective):
    """A dense network's loss, with what theory knows of two-layer and of linear networks."""

    model: DenseNetwork

    def evaluate(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensors:
        """On a large table, let linear regression mask its weights and not a copy of the table."""
        pairs = zip(self.sites, eta, strict=False)
        acting = [(site, values) for site, values in pairs if values is not None]
        are_masks = all(
            site.place.name in (INPUTS, UNITS) and not site.adds and values.shape[2] == 1
            for site, values in acting
        )
        if not (acting and are_masks and self._regresses_on_large_table):
            return super().evaluate(weights, eta, rows, buffers)
        masked = weights.clone()
        for _, values in acting:
            self.model.unpack(masked)["readout.weight"].mul_(1 + values)
        noisy_loss = self.loss(masked, (), rows)
        return super().evaluate(weights, (), rows, buffers) | {"noisy_loss": noisy_loss}

    def _mean_squares(self, units: Tensor) -> Tensor:
        """Compute them only once where the units are the table itself, which never changes."""
        if not self._regresses_on_large_table or units.requires_grad:
            return super()._mean_squares(units)
        table = self.sample.train.inputs
        if units.untyped_storage().data_ptr() != table.untyped_storage().data_ptr():
            return super()._mean_squares(units)
        if (part := (units.data_ptr(), units.shape)) not in self._mean_squares_of_table:
            self._mean_squares_of_table[part] = super()._mean_squares(units)
        return self._mean_squares_of_table[part]

    @cached_property
    def _mean_squares_of_table(self) -> dict[tuple[int, torch.Size], Tensor]:
        return {}

    @property
    def _regresses_on_large_table(self) -> bool:
        """Whether it is linear regression, on many values that stay the same from step to step."""
        shape = self.sample.shape
        is_large = shape.train * math.prod(shape.inputs) >= LARGE_INPUTS
        return is_large and not (self.model.settings.hidden_widths or self.cell.is_online)

    def rank_for_bound(self) -> Tensor | None:
        """Return the rank (replica) of the training inputs, if the two-layer bound applies."""
        settings = self.model.settings
        two_layer_relu = len(settings.hidden_widths) == 1 and settings.nonlinearity == "relu"
        if not (two_layer_relu and self._is_plain and self.sample.shape.outputs == 1):
            return None
        tables = self.sample.train.inputs.flatten(2)
        ranks = [rank(table.cpu().numpy()) for table in tables]
        return torch.tensor(ranks, device=tables.device)

    def bounds(self, measured: dict[str, Any]) -> list[Bound]:
        if self.model.settings.nonlinearity != "relu":
            return []
        if self.cell.data:
            return super().bounds(measured)
        teacher = self.model.settings.teacher or TeacherNetwork()
        bounded = teacher.inputs == "sphere" and not teacher.label_noise
        largest = measured["largest_label"] if bounded else math.inf
        return relu_network_bounds(measured, self.model.width, teacher.outputs, largest, True)

    def closed_form_optimum(
        self, weights: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Return a linear network's least L + vR, and the distance of its outputs from that fit's.

        With C the inputs' second moment, the best linear map f solves a ridge regression. Noise on
        the inputs has R = f' diag(C) f. Noise above a linear layer has at least R = f' C f / width,
        which only rescales f.
        """
        model, shape, deep = self.model, self.sample.shape, bool(self.model.settings.hidden_widths)
        if model.settings.nonlinearity != "linear" or not self._is_plain:
            return None
        if deep and shape.outputs > 1:
            return None
        inputs, targets = as_taken(self.sample.train.inputs, model), self.sample.train.targets
        x, strength = inputs.flatten(2), variance[..., None, None]
        moment, cross = x.mT @ x / shape.train, x.mT @ targets / shape.train
        ridge = moment / model.width if deep else moment.diagonal(dim1=-2, dim2=-1).diag_embed()
        best = torch.linalg.pinv(moment + strength * ridge, hermitian=True) @ cross
        least = targets.square().sum(-1).mean(-1) - (best * cross).sum((-2, -1))
        reached = model.outputs(model.unpack(weights), inputs, Pass((), ()))
        distance = torch.linalg.matrix_norm(reached - x @ best) / torch.linalg.matrix_norm(x @ best)
        return least.expand_as(distance), distance

    @property
    def _is_plain(self) -> bool:
        """Whether it has neither biases nor batch norm, and its inputs are few enough to whiten."""
        shape, model = self.sample.shape, self.model
        is_small = shape.train * math.prod(shape.inputs) <= _MAX_WHITENED_VALUES
        return is_small and not (model.settings.bias or model.mixes_examples)


def objective(cell: Cell, replicas: Replicas, data: Sample | None) -> ExampleObjective:
    """Return the loss on the scenario's data, or without any, on a teacher's examples."""
    if data:
        return DenseObjective(cell, DenseNetwork(cell.model, replicas, data.shape), data)
    teacher = Teacher(cell)
    finite = objective(
        cell, replicas, drawn_sample(cell, replicas, teacher.shape, teacher.examples)
    )
    if not cell.is_online:
        return finite
    population = DensePopulation(teacher) if DensePopulation.exists(cell) else None
    label_variance = teacher.settings.outputs * teacher.settings.label_noise**2
    return OnlineObjective(finite, population, label_variance)
