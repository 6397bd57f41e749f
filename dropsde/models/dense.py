"""Linear regression and multilayer perceptrons, with all paths stacked in one matrix product."""

import itertools
import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.models.examples import ACTIVATIONS
from dropsde.models.network import NetworkModel, Parameters, affine
from dropsde.scenario.network import Dense, TeacherNetwork
from dropsde.theory import Bound
from dropsde.theory.bounds import relu_network_bounds

_MAX_WHITENED_VALUES = 2**26


class DenseModel(NetworkModel):
    stacks_paths = True
    chunk = 2048

    @property
    def settings(self) -> Dense:
        return cast(Dense, self.cell.model)

    @property
    def width(self) -> int:
        if self.settings.hidden_widths:
            return self.settings.width
        inputs = math.prod(self.shape.inputs)
        if self.settings.width not in (None, inputs):
            raise ScenarioError(
                f"is the number of inputs, which is {inputs}. Remove it.", "model.width"
            )
        return inputs

    @property
    def working_values(self) -> int:
        return super().working_values + 3 * min(self.chunk, self.examples) * sum(
            self.settings.hidden_widths
        )

    def make_features(self) -> nn.Module:
        layers: list[nn.Module] = [nn.Flatten()]
        widths = math.prod(self.shape.inputs), *self.settings.hidden_widths
        for below, above in itertools.pairwise(widths):
            layers += [
                nn.Linear(below, above, self.settings.bias, "meta"),
                ACTIVATIONS[self.settings.nonlinearity](),
            ]
        return nn.Sequential(*layers)

    def activations(self, parameters: Parameters, inputs: Tensor) -> Tensor:
        hidden = inputs.flatten(2)
        for name, layer in list(self.architecture["features"].named_children())[1:]:
            if isinstance(layer, nn.Linear):
                hidden = affine(
                    hidden,
                    parameters[f"features.{name}.weight"],
                    parameters.get(f"features.{name}.bias"),
                )
            else:
                hidden = layer(hidden)
        return hidden

    def constrained(self, weights: Tensor) -> list[Tensor]:
        return super().constrained(weights) or [self.unpack(weights)["readout.weight"]]

    def measure_once(self, weights: Tensor) -> dict[str, Tensor]:
        measured, settings = super().measure_once(weights), self.settings
        two_layer_relu = len(settings.hidden_widths) == 1 and settings.nonlinearity == "relu"
        if two_layer_relu and not settings.bias and self.shape.outputs == 1 and self._is_small:
            # With C the training inputs' second moment, sum_i x_i' C^+ x_i is n times its rank.
            rank = torch.linalg.matrix_rank(self.data[0].inputs.flatten(2).double())
            measured["whitened_input_norm"] = (
                (self.examples * rank).sqrt().expand(weights.shape[:2])
            )
            measured["amplitude_sum"] = self.energies(weights).sqrt().sum(-1)
        return measured

    def bounds(self, measured: dict[str, Any]) -> list[Bound]:
        if self.settings.nonlinearity != "relu":
            return []
        if self.cell.data:
            return super().bounds(measured)
        teacher = self.settings.teacher or TeacherNetwork()
        bounded = teacher.inputs == "sphere" and not teacher.label_noise
        largest = measured["largest_label"] if bounded else math.inf
        return relu_network_bounds(measured, self.width, self.shape.outputs, largest, True)

    def closed_form_optimum(
        self, weights: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Noise on the inputs is a ridge penalty. Above a linear layer, it only rescales."""
        settings, deep = self.settings, bool(self.settings.hidden_widths)
        if (
            settings.nonlinearity != "linear"
            or settings.bias
            or (deep and self.shape.outputs > 1)
            or not self._is_small
        ):
            return None
        inputs, targets = self.data[0].take(slice(None))
        x, strength = inputs.flatten(2), variance[..., None, None]
        moment, cross = x.mT @ x / self.examples, x.mT @ targets / self.examples
        ridge = moment / self.width if deep else moment.diagonal(dim1=-2, dim2=-1).diag_embed()
        best = torch.linalg.pinv(moment + strength * ridge, hermitian=True) @ cross
        least = targets.square().sum(-1).mean(-1) - (best * cross).sum((-2, -1))
        parameters = self.unpack(weights)
        reached = affine(self.activations(parameters, inputs), parameters["readout.weight"], None)
        distance = torch.linalg.matrix_norm(reached - x @ best) / torch.linalg.matrix_norm(x @ best)
        return least.expand_as(distance), distance

    @property
    def _is_small(self) -> bool:
        return self.examples * math.prod(self.shape.inputs) <= _MAX_WHITENED_VALUES
