"""The general objective: a model, a criterion and noise, on a sample of examples."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dropsde.noise.stream import Purpose
from dropsde.objectives.base import Objective
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.places import INPUTS, LABELS, UNITS, Place, of_weights
from dropsde.objectives.sample import Examples, Sample
from dropsde.objectives.sites import Eta, Pass, of_paths
from dropsde.scenario import Cell


class _Piece(NamedTuple):
    """Some examples for some paths. `share` is their share of the examples in the loss."""

    paths: tuple[int, ...]  # (cell, replica), or () for all paths
    inputs: Tensor
    targets: Tensor
    eta: Eta
    share: float


class ExampleObjective(Objective):
    sample: Sample

    def __init__(self, cell: Cell, model: Model, sample: Sample) -> None:
        super().__init__(cell, model)
        self.sample = sample

    @property
    def places(self) -> list[Place]:
        shape = self.sample.shape
        places = [*super().places, Place(LABELS, self.output_shape, "labels")]
        if not (shape.integer_inputs and self.model.takes_integers):
            places.append(Place(INPUTS, tuple(shape.inputs), "inputs"))
        return places

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the model's outputs for one example."""
        return (self.sample.shape.outputs,)

    @cached_property
    def extents(self) -> dict[str, int]:
        extents, shape = super().extents, self.sample.shape
        if self.cell.record.weights and (buffers := self.model.initial_buffers()):
            extents["buffer"] = sum(each[0].numel() for each in buffers.values())
        if self.cell.record.weights and shape.standardized:
            extents |= {"moment": 2, "input": math.prod(shape.inputs)}
        return extents

    @property
    def working_values(self) -> int:
        shape, model = self.sample.shape, self.model
        inputs = math.prod(shape.inputs)
        per_step = min(shape.train, self.cell.batch_size or shape.train)
        held = min(shape.train, model.chunk or shape.train)
        held = max(held, per_step) if model.mixes_examples else held
        own = 0 if shape.shared else (shape.train + shape.test) * inputs
        return 6 * model.size + own + 4 * held * (inputs + model.values_per_example)

    def loss(self, weights: Tensor, eta: Eta = (), rows: Tensor | None = None) -> Tensor:
        buffers = self.initial_buffers(len(weights))

        def measure(piece: _Piece) -> Tensors:
            return {"loss": self._training_loss(self._tensors(weights, buffers, piece), piece)}

        return self._mean(measure, self._pieces(weights, eta, rows, training=True))["loss"]

    def gradient(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        variance: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensor:
        gradient = torch.empty_like(weights)
        begun = set()
        for piece, _, layers in self._gradients(weights, eta, rows, variance, buffers):
            totals = self.model.unpack(of_paths(gradient, piece.paths)).values()
            for total, layer in zip(totals, layers, strict=True):
                if piece.paths in begun:
                    total.add_(layer, alpha=piece.share)
                else:
                    torch.mul(layer, piece.share, out=total)
            begun.add(piece.paths)
        return gradient

    @torch.no_grad()
    def descend(self, weights: Tensor, step_size: Tensor, *conditions: Any) -> None:
        rows = conditions[1]
        count = self.sample.shape.train if rows is None else rows.shape[1]
        if count > self._chunk(count, training=True):
            super().descend(weights, step_size, *conditions)
            return
        # Each layer moves while its gradient is still in cache, and no flat gradient is made.
        for piece, tensors, layers in self._gradients(weights, *conditions):
            own_step = of_paths(step_size, piece.paths[:1])
            for tensor, layer in zip(tensors, layers, strict=True):
                shape = () if piece.paths else (-1, *[1] * (tensor.dim() - 1))
                tensor.addcmul_(own_step.view(shape), layer, value=-1)

    def evaluate(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensors:
        buffers = buffers or self.initial_buffers(len(weights))

        def measure(piece: _Piece) -> Tensors:
            tensors = self._tensors(weights, buffers, piece)
            quiet, noisy = (Pass(self.sites, each, piece.paths, False) for each in ((), piece.eta))
            outputs, targets = self._forward(tensors, piece, quiet)
            measured = self._scores(outputs, targets, piece)
            if quiet.units is not None:
                measured |= self._of_units(tensors, quiet.units, outputs)
            measured["noisy_loss"] = measured["loss"]
            if noisy.noise:
                disturbed = self._again(tensors, piece, noisy, quiet.units)
                measured["noisy_loss"] = self._mean_loss(*disturbed, piece)
            return measured

        return self._mean(measure, self._pieces(weights, eta, rows))

    def held_out(self, weights: Tensor, buffers: Tensors | None = None) -> Tensors:
        if not self.sample.shape.test:
            return {}
        buffers = buffers or self.initial_buffers(len(weights))

        def measure(piece: _Piece) -> Tensors:
            tensors, quiet = self._tensors(weights, buffers, piece), Pass((), (), training=False)
            return self._scores(*self._forward(tensors, piece, quiet), piece)

        return self._mean(measure, self._pieces(weights, (), None, examples=self.sample.test))

    def precise_loss(
        self, weights: Tensor, eta: Eta, rows: Tensor | None, buffers: Tensors | None
    ) -> Tensor:
        buffers = buffers or self.initial_buffers(len(weights))

        def measure(piece: _Piece) -> Tensors:
            visit = Pass(self.sites, piece.eta, piece.paths, training=False)
            if piece.targets.is_floating_point():
                piece = piece._replace(targets=piece.targets.double())
            outputs, targets = self._forward(self._tensors(weights, buffers, piece), piece, visit)
            return {"loss": self._mean_loss(outputs.double(), targets, piece)}

        return self._mean(measure, self._pieces(weights, eta, rows))["loss"]

    def fitted_by(self, weights: Tensor, most_examples: int) -> Objective:
        order = self.replicas.streams(Purpose.SIGNS)[0].permutation(self.sample.shape.train)
        rows = torch.as_tensor(order[None, :most_examples], device=weights.device).long()
        buffers, outputs = self.initial_buffers(1), []
        for piece in self._pieces(weights, (), rows, training=True):
            own = self._forward(self._tensors(weights, buffers, piece), piece, Pass((), ()))[0]
            outputs.append(own.reshape(-1, *self.output_shape))
        targets = self.cell.criterion.fitted_targets(torch.cat(outputs)).flatten(1)[None]
        examples = Examples(self.sample.train.take(rows)[0], targets)
        fitted = copy.copy(self)
        shape = replace(self.sample.shape, train=rows.shape[1], classes=None)
        fitted.sample = Sample(shape, lambda: [examples])
        return fitted

    def least_loss(self, replica: int = 0) -> float | None:
        targets = self.sample.train.take(slice(None), replica)[1]
        if not targets.is_floating_point():
            targets = one_hot(targets, self.output_shape[-1]).to(self.replicas.dtype)
        least = self.cell.criterion.least_losses(targets.reshape(-1, *self.output_shape))
        return None if least is None else float(least.mean())

    @property
    def has_minimum(self) -> bool:
        return self.cell.criterion.has_minimum(hard_labels=self.sample.shape.classes is not None)

    def _gradients(
        self,
        weights: Tensor,
        eta: Eta,
        rows: Tensor | None,
        variance: Tensor | None,
        buffers: Tensors | None,
    ) -> Iterator[tuple[_Piece, list[Tensor], tuple[Tensor, ...]]]:
        """Yield each piece, views of its paths' weights by layer, and their gradients."""
        buffers, weights = buffers or self.initial_buffers(len(weights)), weights.detach()
        for piece in self._pieces(weights, eta, rows, training=True):
            tensors = self._tensors(weights, buffers, piece)
            leaves = [tensors[name].requires_grad_() for name in self.model.layout]
            own_variance = None if variance is None else of_paths(variance, piece.paths[:1])
            with torch.enable_grad():
                total = self._training_loss(tensors, piece, own_variance).sum()
            yield piece, leaves, torch.autograd.grad(total, leaves, materialize_grads=True)

    def _training_loss(
        self, tensors: Tensors, piece: _Piece, variance: Tensor | None = None
    ) -> Tensor:
        visit = Pass(self.sites, piece.eta, piece.paths)
        outputs, targets = self._forward(tensors, piece, visit)
        loss = self._mean_loss(outputs, targets, piece)
        if variance is None or visit.units is None:
            return loss
        return loss + variance * self._of_units(tensors, visit.units, outputs)["unit_regularizer"]

    def _tensors(self, weights: Tensor, buffers: Tensors, piece: _Piece) -> Tensors:
        tensors = self.model.unpack(of_paths(weights, piece.paths))
        tensors |= {name: of_paths(each, piece.paths) for name, each in buffers.items()}
        return tensors | self.model.frozen(piece.paths[1]) if piece.paths else tensors

    def _forward(self, tensors: Tensors, piece: _Piece, visit: Pass) -> tuple[Tensor, Tensor]:
        """Return the outputs and the targets, both with their noise."""
        if visit.noise:
            tensors = {name: visit(of_weights(name), each) for name, each in tensors.items()}
        outputs = self.model.outputs(tensors, visit(INPUTS, piece.inputs), visit)
        targets, shape = piece.targets, self.output_shape
        if targets.is_floating_point():
            targets = targets.unflatten(-1, shape) if len(shape) > 1 else targets
        elif LABELS in visit.noise:
            targets = one_hot(targets, shape[-1]).to(outputs.dtype)
        return outputs, visit(LABELS, targets)

    def _again(
        self, tensors: Tensors, piece: _Piece, visit: Pass, units: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Repeat a pass with noise. If only the units get any, all below them is known."""
        if units is not None and visit.noise.keys() == {UNITS}:
            return self.model.read_out(tensors, visit(UNITS, units)), piece.targets
        return self._forward(tensors, piece, visit)

    def _mean_loss(self, outputs: Tensor, targets: Tensor, piece: _Piece) -> Tensor:
        return _over_examples(self.cell.criterion.losses(outputs, targets), piece)

    def _scores(self, outputs: Tensor, targets: Tensor, piece: _Piece) -> Tensors:
        scores = {"loss": self._mean_loss(outputs, targets, piece)}
        if self.sample.shape.has_accuracy:
            classes = targets.argmax(-1) if targets.is_floating_point() else targets
            scores["accuracy"] = _over_examples((outputs.argmax(-1) == classes).double(), piece)
        return scores

    def _of_units(self, tensors: Tensors, units: Tensor, outputs: Tensor) -> Tensors:
        readout, criterion, squares = (
            self.model.readout(tensors),
            self.cell.criterion,
            units.square(),
        )
        energies = squares.mean(-2)
        if readout is not None:
            energies = readout.square().sum(-2) * energies
        measured = {"energies": energies}
        if criterion.is_quadratic:
            measured["unit_regularizer"] = energies.sum(-1)
        elif readout is not None and (bend := criterion.curvatures(outputs, readout)) is not None:
            measured["unit_regularizer"] = (bend * squares).sum(-1).mean(-1)
        return measured

    def _mean(self, measure: Callable[[_Piece], Tensors], pieces: Iterator[_Piece]) -> Tensors:
        """Add up the pieces' measurements, and lay them out by cell and replica."""
        totals: dict[str, dict[tuple[int, ...], Tensor]] = {}
        for piece in pieces:
            for name, value in measure(piece).items():
                own = totals.setdefault(name, {})
                if piece.share < 1:
                    value = own.get(piece.paths, 0) + (piece.share * value).double()
                own[piece.paths] = value
        if self.model.stacks_paths:
            return {name: own[()] for name, own in totals.items()}
        return {
            name: torch.stack([own[at] for at in sorted(own)]).unflatten(
                0, (-1, len(self.replicas))
            )
            for name, own in totals.items()
        }

    def _chunk(self, count: int, training: bool) -> int:
        return count if training and self.model.mixes_examples else self.model.chunk or count

    def _pieces(
        self,
        weights: Tensor,
        eta: Eta,
        rows: Tensor | None,
        training: bool = False,
        examples: Examples | None = None,
    ) -> Iterator[_Piece]:
        examples, (cells, replicas) = examples or self.sample.train, weights.shape[:2]
        count = examples.targets.shape[1] if rows is None else rows.shape[1]
        chunk = self._chunk(count, training)
        for replica in [None] if self.model.stacks_paths else range(replicas):
            for start in range(0, count, chunk):
                span = slice(start, start + chunk)
                some = span if rows is None else rows if chunk >= count else rows[:, span]
                inputs, targets = examples.take(some, replica)
                inputs, share = self.as_taken(inputs), min(chunk, count - start) / count
                masks = (
                    [e if e is None or e.shape[2] == 1 else e[:, :, span] for e in eta]
                    if chunk < count
                    else eta
                )
                for paths in [()] if replica is None else [(k, replica) for k in range(cells)]:
                    yield _Piece(paths, inputs, targets, masks, share)

    def as_taken(self, inputs: Tensor) -> Tensor:
        """Convert inputs from the form in which they are stored to the one the model takes."""
        if inputs.dtype == torch.uint8:
            return inputs.to(self.replicas.dtype).div_(255)
        return (
            inputs
            if self.model.takes_integers or inputs.is_floating_point()
            else inputs.to(self.replicas.dtype)
        )


def _over_examples(values: Tensor, piece: _Piece) -> Tensor:
    """Average over the examples, and over their positions if they have any."""
    return values.mean() if piece.paths else values.mean(-1)


class SampledObjective(ExampleObjective):
    """A sample from a population whose loss is known, and which therefore serves as the test."""

    def __init__(self, population: Objective, sample: Sample, label_variance: float = 0) -> None:
        super().__init__(population.cell, population.model, sample)
        self._population = population
        self._label_variance = label_variance

    def held_out(self, weights: Tensor, buffers: Tensors | None = None) -> Tensors:
        return {"loss": self._population.loss(weights) + self._label_variance}
