"""What all networks share: a feature map, one linear readout, and noise between the two."""

import math
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dropsde.models.base import Model, dead_fraction, equalization
from dropsde.models.examples import Examples, Shape, make_examples, shape_of
from dropsde.models.layer_norms import norm_product, path_norm
from dropsde.models.layers import Standardize
from dropsde.noise.stream import Purpose, Stream
from dropsde.theory import Bound
from dropsde.theory.bounds import relu_network_bounds

Paths = tuple[slice, slice]
Parameters = dict[str, Tensor]


class NetworkModel(Model):
    """A subclass gives `make_features`. Paths then run one by one, unless it can stack them."""

    stacks_paths = False
    # Examples evaluated at once. More would only leave the cache.
    chunk = 256

    @abstractmethod
    def make_features(self) -> nn.Module:
        """The map from a batch of inputs to (example, width). Its own weights are not used."""

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self)

    @cached_property
    def architecture(self) -> nn.ModuleDict:
        with torch.device("meta"):
            return self.with_readout(self.make_features())

    def with_readout(self, features: nn.Module) -> nn.ModuleDict:
        readout = nn.Linear(
            self.width, self.shape.outputs, getattr(self.cell.model, "bias", True), "meta"
        )
        return nn.ModuleDict({"features": features, "readout": readout})

    @cached_property
    def layout(self) -> dict[str, torch.Size]:
        """The trained tensors, in their order within the flat weights."""
        return {
            name: each.shape
            for name, each in self.architecture.named_parameters()
            if each.requires_grad
        }

    @property
    def size(self) -> int:
        return sum(shape.numel() for shape in self.layout.values())

    @property
    def examples(self) -> int:
        return self.shape.train

    @property
    def working_values(self) -> int:
        per_step = min(self.examples, self.cell.batch_size or self.examples)
        per_example = math.prod(self.shape.inputs)
        own = 0 if self.shape.images else (self.examples + self.shape.test) * per_example
        held = max(per_step, min(self.chunk, self.examples)) if self.stacks_paths else self.chunk
        return 6 * self.size + own + held * 4 * (per_example + self.width)

    @cached_property
    def data(self) -> tuple[Examples, Examples]:
        return make_examples(self, self.shape)

    def initial_weights(self) -> Tensor:
        return self.draw(
            Purpose.INIT,
            lambda stream: np.concatenate(
                [
                    self.initial_tensor(name, shape, stream, position).ravel()
                    for position, (name, shape) in enumerate(self.layout.items())
                ]
            ),
        )

    def initial_tensor(
        self, name: str, shape: torch.Size, stream: Stream, position: int
    ) -> np.ndarray:
        reach = 0.0 if name.endswith("bias") else self.initial_reach(shape)
        return reach * (2 * stream.uniform(shape.numel(), position) - 1)

    def initial_reach(self, shape: torch.Size) -> float:
        """Half the range of a layer's uniform weights: Xavier's, and torch's for a convolution."""
        return math.sqrt(6 / sum(shape) if len(shape) == 2 else 1 / shape[1:].numel())

    def unpack(self, weights: Tensor) -> Parameters:
        parts = weights.split([shape.numel() for shape in self.layout.values()], dim=-1)
        return {
            name: part.unflatten(-1, shape or (1,)).view(part.shape[:-1] + shape)
            for (name, shape), part in zip(self.layout.items(), parts, strict=True)
        }

    def constants(self, paths: Paths) -> Parameters:
        """Tensors that are not trained, but that differ between replicas."""
        return {}

    def activations(self, parameters: Parameters, inputs: Tensor) -> Tensor:
        """The top hidden layer (cell, replica, example, unit). Here, of one path."""
        own = {
            name.removeprefix("features."): each.view(each.shape[2:])
            for name, each in parameters.items()
            if name.startswith("features.")
        }
        return torch.func.functional_call(self.architecture["features"], own, inputs[0])[None, None]

    def loss(self, weights: Tensor, eta: Tensor, rows: Tensor | None = None) -> Tensor:
        loss = weights.new_zeros(weights.shape[:2])
        for paths, inputs, targets, masks, share in self._pieces(weights, eta, rows):
            loss[paths] += share * self._objective(
                self.unpack(weights[paths]) | self.constants(paths), inputs, targets, masks
            )
        return loss

    def energies(self, weights: Tensor, rows: Tensor | None = None) -> Tensor:
        energies = weights.new_zeros((*weights.shape[:2], self.width))
        for paths, inputs, _, _, share in self._pieces(weights, energies[:, :, None], rows):
            parameters = self.unpack(weights[paths]) | self.constants(paths)
            energies[paths] += share * _energies(parameters, self.activations(parameters, inputs))
        return energies

    def gradient(
        self,
        weights: Tensor,
        eta: Tensor,
        rows: Tensor | None = None,
        variance: Tensor | None = None,
    ) -> Tensor:
        gradient = torch.zeros_like(weights)
        for paths, slopes, share in self._slopes(weights, eta, rows, variance):
            for total, slope in zip(self.unpack(gradient[paths]).values(), slopes, strict=True):
                total.add_(slope, alpha=share)
        return gradient

    def descend(
        self,
        weights: Tensor,
        step_size: Tensor,
        eta: Tensor,
        rows: Tensor | None,
        variance: Tensor | None,
    ) -> None:
        if (self.examples if rows is None else rows.shape[1]) > self.chunk:
            super().descend(weights, step_size, eta, rows, variance)
            return
        # Each layer moves while its slope is still in cache, and no flat gradient is made.
        for paths, slopes, _ in self._slopes(weights, eta, rows, variance):
            for layer, slope in zip(self.unpack(weights[paths]).values(), slopes, strict=True):
                layer.addcmul_(
                    step_size[paths[0]].view(-1, *[1] * (layer.dim() - 1)), slope, value=-1
                )

    def constrained(self, weights: Tensor) -> list[Tensor]:
        hidden = (
            each for name, each in self.unpack(weights).items() if name.startswith("features.")
        )
        return [each.flatten(3) for each in hidden if each.dim() > 3]

    def measure(self, weights: Tensor, eta: Tensor) -> dict[str, Tensor]:
        measured = self._evaluate(weights, eta, held_out=False)
        energies = measured.pop("energies")
        measured["regularizer"] = energies.sum(-1)
        if self.shape.test:
            test = self._evaluate(weights, eta, held_out=True)
            measured |= {
                f"test_{name}": test[name] for name in ("loss", "accuracy") if name in test
            }
            measured["gap"] = test["loss"] - measured["loss"]
        measured |= {
            "rademacher_as_stated": (self.width * measured["regularizer"] / self.examples).sqrt(),
            "co_adaptation": equalization(energies),
            "dead_fraction": dead_fraction(energies),
        }
        return measured | self._per_path("path_norm", path_norm, weights)

    def measure_once(self, weights: Tensor) -> dict[str, Tensor]:
        labels = torch.cat([part.targets for part in self.data], dim=1)
        largest = {"largest_label": labels.abs().amax((1, 2)).expand(weights.shape[:2])}
        return (
            super().measure_once(weights)
            | largest
            | self._per_path("norm_product", norm_product, weights)
        )

    def bounds(self, measured: dict[str, Any]) -> list[Bound]:
        return relu_network_bounds(
            measured, self.width, self.shape.outputs, measured["largest_label"], None
        )

    def module(self, weights: Tensor) -> nn.Module:
        """The first replica's network with these weights and no noise. It takes the raw inputs."""
        layers = OrderedDict(self.with_readout(self.make_features()).items())
        if scaling := self.data[0].scaling:
            layers = OrderedDict(standardize=Standardize(scaling[0][0], scaling[1][0]), **layers)
        network = nn.Sequential(layers)
        network.load_state_dict(
            {name: each.clone() for name, each in self.unpack(weights).items()},
            strict=False,
            assign=True,
        )
        return network.eval()

    def _slopes(
        self, weights: Tensor, eta: Tensor, rows: Tensor | None, variance: Tensor | None
    ) -> Iterator[tuple[Paths, tuple[Tensor, ...], float]]:
        """Each piece's gradient by layer, from one forward pass for both L and R."""
        for paths, inputs, targets, masks, share in self._pieces(weights, eta, rows):
            with torch.enable_grad():
                leaves = {
                    name: each.requires_grad_()
                    for name, each in self.unpack(weights[paths].detach()).items()
                }
                penalty = None if variance is None else variance[paths[0]]
                objective = self._objective(
                    leaves | self.constants(paths), inputs, targets, masks, penalty
                ).sum()
                slopes = torch.autograd.grad(
                    objective, list(leaves.values()), materialize_grads=True
                )
            yield paths, slopes, share

    def _objective(
        self,
        parameters: Parameters,
        inputs: Tensor,
        targets: Tensor,
        eta: Tensor,
        variance: Tensor | None = None,
    ) -> Tensor:
        hidden = self.activations(parameters, inputs)
        loss = (_read_out(parameters, hidden * (1 + eta)) - targets).square().sum(-1).mean(-1)
        return loss if variance is None else loss + variance * _energies(parameters, hidden).sum(-1)

    def _evaluate(self, weights: Tensor, eta: Tensor, held_out: bool) -> dict[str, Tensor]:
        totals: dict[str, Tensor] = {}
        for paths, inputs, targets, masks, share in self._pieces(weights, eta, None, held_out):
            parameters = self.unpack(weights[paths]) | self.constants(paths)
            hidden = self.activations(parameters, inputs)
            predictions = _read_out(parameters, hidden)
            means = {
                "loss": (predictions - targets).square().sum(-1).mean(-1),
                "noisy_loss": (_read_out(parameters, hidden * (1 + masks)) - targets)
                .square()
                .sum(-1)
                .mean(-1),
                "energies": _energies(parameters, hidden),
            }
            if self.shape.images:
                means["accuracy"] = (predictions.argmax(-1) == targets.argmax(-1)).double().mean(-1)
            for name, mean in means.items():
                blank = mean.new_zeros(weights.shape[:2] + mean.shape[2:], dtype=torch.float64)
                totals.setdefault(name, blank)[paths] += share * mean
        return totals

    def _pieces(
        self, weights: Tensor, eta: Tensor, rows: Tensor | None, held_out: bool = False
    ) -> Iterator[tuple[Paths, Tensor, Tensor, Tensor, float]]:
        """Paths, their inputs, targets and masks, and the share of the examples that those are."""
        examples, (cells, replicas) = self.data[held_out], weights.shape[:2]
        count = examples.targets.shape[1] if rows is None else rows.shape[1]
        eta = eta.expand(cells, replicas, -1, -1)
        for some_replicas in self._runs(replicas):
            for start in range(0, count, self.chunk):
                span = slice(start, start + self.chunk)
                inputs, targets = examples.take(
                    span if rows is None else rows[:, span], some_replicas
                )
                masks = eta if eta.shape[2] == 1 else eta[:, :, span]
                for some_cells in self._runs(cells):
                    paths = some_cells, some_replicas
                    yield paths, inputs, targets, masks[paths], targets.shape[1] / count

    def _runs(self, count: int) -> list[slice]:
        return [slice(None)] if self.stacks_paths else [slice(k, k + 1) for k in range(count)]

    def _per_path(self, name: str, norm: Any, weights: Tensor) -> dict[str, Tensor]:
        value = norm(self.architecture, self.unpack(weights), self.shape.inputs)
        return {} if value is None else {name: value}


def affine(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A dense layer for every path: (cell, replica, example, outputs)."""
    outputs = inputs @ weight.mT
    return outputs if bias is None else outputs + bias[..., None, :]


def _read_out(parameters: Parameters, hidden: Tensor) -> Tensor:
    return affine(hidden, parameters["readout.weight"], parameters.get("readout.bias"))


def _energies(parameters: Parameters, hidden: Tensor) -> Tensor:
    return parameters["readout.weight"].square().sum(-2) * hidden.square().mean(-2)
