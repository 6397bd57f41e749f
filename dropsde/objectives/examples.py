"""The general objective: a model, a criterion and noise, on a sample of examples."""

import copy
import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import one_hot

from dropsde.noise.stream import Purpose, Stream
from dropsde.objectives.base import Objective
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.own_code import OwnCriterion
from dropsde.objectives.pieces import Piece, Pieces
from dropsde.objectives.places import INPUTS, LABELS, UNITS, Place, of_weights
from dropsde.objectives.sample import Examples, Sample
from dropsde.objectives.sites import Eta, Pass, of_paths
from dropsde.scenario import Cell
from dropsde.scenario.criterion import IGNORED

# Each output costs a backward pass, where R has no closed form.
_MOST_EXACT_OUTPUTS = 32


class ExampleObjective(Objective):
    sample: Sample

    def __init__(self, cell: Cell, model: Model, sample: Sample) -> None:
        super().__init__(cell, model)
        self.sample = sample

    @property
    def places(self) -> list[Place]:
        shape = self.sample.shape
        places = [*super().places, Place(LABELS, self._label_shape, "labels")]
        if not (shape.keywords or (shape.integer_inputs and self.model.takes_integers)):
            places.append(Place(INPUTS, tuple(shape.inputs), "inputs"))
        return places

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the model's outputs for one example."""
        return (self.sample.shape.outputs,)

    @property
    def _label_shape(self) -> tuple[int, ...]:
        """The shape of the targets that a noise acts on. A user's loss may have other outputs."""
        is_raw = self.cell.criterion.code and self.sample.shape.classes is None
        return (self.sample.shape.outputs,) if is_raw else self.output_shape

    @cached_property
    def extents(self) -> dict[str, int]:
        extents, shape = super().extents, self.sample.shape
        if self.cell.record.weights and (buffers := self.model.initial_buffers()):
            extents["buffer"] = sum(each[0].numel() for each in buffers.values())
        if self.cell.record.weights and shape.standardized:
            extents |= {"moment": 2, "input": math.prod(shape.inputs)}
        if self.cell.record.weights and shape.centered:
            extents["target_column"] = shape.outputs
        return extents

    @property
    def working_values(self) -> int:
        shape, model = self.sample.shape, self.model
        inputs = math.prod(shape.inputs)
        per_step = min(shape.train, self.cell.batch_size or shape.train)
        measured = min(shape.train, model.examples_at_once(False) or shape.train)
        held = max(measured, min(per_step, model.examples_at_once(True) or per_step))
        own = 0 if shape.shared else (shape.train + shape.test) * inputs
        return 6 * model.size + own + 4 * held * (inputs + model.values_per_example)

    @property
    def averages_exactly(self) -> bool:
        is_quadratic = self.cell.criterion.is_quadratic
        return is_quadratic and (self.scales_units or self._is_linear_in_noise)

    @property
    def has_minimum(self) -> bool:
        return self.cell.criterion.has_minimum(hard_labels=self.sample.shape.classes is not None)

    def loss(self, weights: Tensor, eta: Eta = (), rows: Tensor | None = None) -> Tensor:
        pieces = self._pieces(weights, eta, rows, training=True)
        return pieces.mean(lambda piece: {"loss": self._training_loss(piece)})["loss"]

    def gradient(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        variance: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensor:
        gradient, begun = torch.empty_like(weights), set()
        for piece in self._pieces(weights.detach(), eta, rows, buffers, training=True):
            totals = self.model.unpack(of_paths(gradient, piece.paths)).values()
            for total, layer in zip(totals, self._by_layer(piece, variance), strict=True):
                if piece.paths in begun:
                    total.add_(layer, alpha=piece.share)
                else:
                    torch.mul(layer, piece.share, out=total)
            begun.add(piece.paths)
        return gradient

    @torch.no_grad()
    def descend(self, weights: Tensor, step_size: Tensor, *conditions: Any) -> None:
        eta, rows, variance, buffers = conditions
        pieces = self._pieces(weights.detach(), eta, rows, buffers, training=True)
        if pieces.chunk < pieces.count:
            super().descend(weights, step_size, *conditions)
            return
        # Each layer moves while its gradient is still in cache, and no flat gradient is made.
        for piece in pieces:
            own_step = of_paths(step_size, piece.paths[:1])
            for name, layer in zip(self.model.layout, self._by_layer(piece, variance), strict=True):
                shape = () if piece.paths else (-1, *[1] * (layer.dim() - 1))
                piece.tensors[name].addcmul_(own_step.view(shape), layer, value=-1)

    def evaluate(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensors:
        def measure(piece: Piece) -> Tensors:
            quiet, noisy = (Pass(self.sites, each, piece.paths, False) for each in ((), piece.eta))
            outputs, targets = self._forward(piece, quiet)
            measured = self._scores(piece, outputs, targets)
            if quiet.units is not None:
                measured |= self._of_units(piece, quiet.units, outputs)
            if quiet.units is not None and noisy.noise.keys() == {UNITS}:
                # All that lies below the units is known already.
                outputs = self.model.read_out(piece.tensors, noisy(UNITS, quiet.units))
            elif noisy.noise:
                outputs, targets = self._forward(piece, noisy)
            return measured | {"noisy_loss": self._mean_loss(piece, outputs, targets)}

        return self._pieces(weights, eta, rows, buffers).mean(measure)

    def held_out(self, weights: Tensor, buffers: Tensors | None = None) -> Tensors:
        if not self.sample.shape.test:
            return {}
        pieces = replace(self._pieces(weights, (), None, buffers), examples=self.sample.test)

        def measure(piece: Piece) -> Tensors:
            return self._scores(piece, *self._forward(piece, Pass((), (), piece.paths, False)))

        return pieces.mean(measure)

    def precise_loss(
        self, weights: Tensor, eta: Eta, rows: Tensor | None, buffers: Tensors | None
    ) -> Tensor:
        pieces = self._pieces(weights, eta, rows, buffers)
        return pieces.mean(lambda piece: {"loss": self._precise_loss(piece)})["loss"]

    def curvature_along(
        self, weights: Tensor, eta: list[Tensor], rows: Tensor | None, buffers: Tensors | None
    ) -> Tensor:
        """Take it by autograd. A difference that straddles a ReLU's corner would be far off."""

        def measure(piece: Piece) -> Tensors:
            size = weights.new_zeros((*weights.shape[:2], 1, 1), requires_grad=True)
            loss = self._precise_loss(
                piece._replace(eta=[e if e is None else size * e for e in piece.eta])
            )
            for _ in range(2):
                if not loss.requires_grad:
                    return {"half": torch.zeros_like(of_paths(size, piece.paths)[..., 0, 0])}
                (loss,) = torch.autograd.grad(
                    loss.sum(), size, create_graph=True, materialize_grads=True
                )
            return {"half": of_paths(loss, piece.paths)[..., 0, 0].detach() / 2}

        try:
            with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
                return self._pieces(weights, eta, rows, buffers).mean(measure)["half"]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # Some operation of a user's module has no second derivative.
            return super().curvature_along(weights, eta, rows, buffers)

    def fitted_by(self, weights: Tensor, most_examples: int) -> Objective:
        order = self.replicas.streams(Purpose.SIGNS)[0].permutation(self.sample.shape.train)
        rows = torch.as_tensor(order[None, :most_examples], device=weights.device).long()
        pieces, outputs = self._pieces(weights, (), rows, training=True), []
        for piece in pieces:
            with pieces.within(piece):
                fit = self._forward(piece, Pass((), (), piece.paths))[0]
            outputs.append(fit.reshape(-1, *self.output_shape))
        inputs, labels = self.sample.train.take(rows)
        targets = self.cell.criterion.fitted_targets(torch.cat(outputs))[None]
        if self.sample.shape.ignores:
            # Probabilities of 0 give no loss, and the others then make up the mean.
            counted = (labels != IGNORED).to(targets.dtype)
            targets = targets * (counted / counted.mean())[..., None]
        examples, fitted = Examples(inputs, targets.flatten(2)), copy.copy(self)
        shape = replace(self.sample.shape, train=rows.shape[1], classes=None, ignores=False)
        fitted.sample = Sample(shape, lambda: [examples])
        return fitted

    def least_loss(self, replica: int = 0) -> float | None:
        if self.cell.criterion.code:
            return None
        targets = self.sample.train.take(slice(None), replica)[1]
        if not targets.is_floating_point():
            targets = one_hot(targets.clamp_min(0), self.output_shape[-1]).to(self.replicas.dtype)
        least = self.cell.criterion.least_losses(targets.reshape(-1, *self.output_shape))
        return None if least is None else float(least.mean())

    def _pieces(
        self,
        weights: Tensor,
        eta: Eta,
        rows: Tensor | None,
        buffers: Tensors | None = None,
        training: bool = False,
    ) -> Pieces:
        buffers = buffers or self.initial_buffers(len(weights))
        given = self.model, self.sample.train, weights, buffers, eta, rows, training
        return Pieces(*given, self._stacks(weights), self.sample.shape.ignores)

    def _stacks(self, weights: Tensor) -> bool:
        """Tell whether one pass takes all these paths at once."""
        return self.model.stacks_paths

    def _forward(self, piece: Piece, visit: Pass) -> tuple[Tensor, Tensor]:
        """Return the outputs and the targets, both with their noise."""
        tensors, targets, shape = piece.tensors, piece.targets, self._label_shape
        if visit.noise:
            tensors = {name: visit(of_weights(name), each) for name, each in tensors.items()}
        outputs = self.model.outputs(tensors, visit(INPUTS, piece.inputs), visit)
        if self._own_criterion and LABELS not in visit.noise:
            return outputs, targets
        if targets.is_floating_point():
            targets = targets.unflatten(-1, shape) if len(shape) > 1 else targets
        else:
            # An ignored target has the weight 0, so any class may stand for it.
            targets = targets.clamp_min(0) if self.sample.shape.ignores else targets
            if LABELS in visit.noise:
                targets = one_hot(targets, shape[-1]).to(outputs.dtype)
        return outputs, visit(LABELS, targets)

    def _by_layer(self, piece: Piece, variance: Tensor | None) -> tuple[Tensor, ...]:
        """Return a piece's gradient for each tensor of the layout."""
        leaves = [piece.tensors[name].requires_grad_() for name in self.model.layout]
        with torch.enable_grad():
            total = self._training_loss(piece, variance).sum()
        return torch.autograd.grad(total, leaves, materialize_grads=True)

    def _training_loss(self, piece: Piece, variance: Tensor | None = None) -> Tensor:
        visit = Pass(self.sites, piece.eta, piece.paths)
        outputs, targets = self._forward(piece, visit)
        loss = self._mean_loss(piece, outputs, targets)
        if variance is None:
            return loss
        if self.scales_units and visit.units is not None:
            regularizer = self._of_units(piece, visit.units, outputs)["unit_regularizer"]
        else:
            regularizer = self._squared_sensitivity(piece)
        return loss + of_paths(variance, piece.paths[:1]) * regularizer

    def _squared_sensitivity(self, piece: Piece) -> Tensor:
        """Return R where the outputs are linear in eta: the squares of their derivatives in it.

        Each example gets its own eta, so one backward pass gives an output's derivatives for all.
        """
        like = piece.tensors[next(iter(self.model.layout))]
        paths = tuple(position + 1 for position in piece.paths) or like.shape[:2]
        examples = piece.inputs.shape[not piece.paths]
        eta = [
            like.new_zeros((*paths, examples, site.place.width), requires_grad=True)
            for site in self.own_sites
        ]
        outputs = self._forward(piece, Pass(self.sites, eta, piece.paths))[0]
        slopes = (
            slope
            for output in outputs.unbind(-1)
            for slope in torch.autograd.grad(output.sum(), eta, create_graph=True)
        )
        return of_paths(
            torch.stack([slope.square().sum(-1).mean(-1) for slope in slopes]).sum(0), piece.paths
        )

    @cached_property
    @torch.no_grad()
    def _is_linear_in_noise(self) -> bool:
        """Tell by a trial, at random weights and with large eta, whether the outputs are."""
        sites, model, tensor = self.own_sites, self.model, self.replicas.tensor
        on_activations = all(site.place.role not in ("weights", "labels") for site in sites)
        if not (sites and on_activations and self.sample.shape.outputs <= _MOST_EXACT_OUTPUTS):
            return False
        if model.mixes_examples or model.impurity or any(site.place.varies for site in sites):
            return False
        if not all(site.place.has_examples for site in sites):
            return False
        stream = Stream(self.cell.seed, Purpose.PROBE)
        weights = model.initial_weights()[None] + 0.1 * tensor(stream.normal(model.size))
        rows = torch.arange(min(4, self.sample.shape.train), device=weights.device)
        draws = [
            tensor(stream.normal(site.place.width, step=1 + k)) for k, site in enumerate(sites)
        ]

        def outputs_at(size: float) -> Tensor:
            eta = [(size * draw).expand(*weights.shape[:2], 1, -1) for draw in draws]
            pieces = self._pieces(weights, eta, rows.expand(weights.shape[1], -1), training=True)
            piece = next(iter(pieces))
            return self._forward(piece, Pass(self.sites, piece.eta, piece.paths))[0]

        at_rest, near = outputs_at(0), outputs_at(1)
        gaps = (outputs_at(size) - at_rest - size * (near - at_rest) for size in (-30, 30))
        return all(gap.norm() < 1e-3 * (near - at_rest).norm() for gap in gaps)

    def _precise_loss(self, piece: Piece) -> Tensor:
        if piece.targets.is_floating_point():
            piece = piece._replace(targets=piece.targets.double())
        outputs, targets = self._forward(piece, Pass(self.sites, piece.eta, piece.paths, False))
        return self._mean_loss(piece, outputs.double(), targets)

    def _mean_loss(self, piece: Piece, outputs: Tensor, targets: Tensor) -> Tensor:
        if self._own_criterion:
            return piece.mean(self._own_criterion.losses(outputs, targets, not piece.paths))
        return piece.mean(self.cell.criterion.losses(outputs, targets))

    @cached_property
    def _own_criterion(self) -> OwnCriterion | None:
        code = self.cell.criterion.code
        return OwnCriterion(code["loss"], self.sample.shape) if code else None

    @property
    def _has_accuracy(self) -> bool:
        """Whether there are classes, and an output for each. A user's loss need not have that."""
        shape, outputs = self.sample.shape, self.output_shape
        has_logits = shape.classes is None or (
            outputs[:-1] == shape.classes and outputs[-1:] > (1,)
        )
        return shape.has_accuracy and has_logits

    def _scores(self, piece: Piece, outputs: Tensor, targets: Tensor) -> Tensors:
        scores = {"loss": self._mean_loss(piece, outputs, targets)}
        if self._has_accuracy:
            classes = targets.argmax(-1) if targets.is_floating_point() else targets
            scores["accuracy"] = piece.mean((outputs.argmax(-1) == classes).double())
        return scores

    def _of_units(self, piece: Piece, units: Tensor, outputs: Tensor) -> Tensors:
        readout, criterion = self.model.readout(piece.tensors), self.cell.criterion
        squares = units.square()
        energies = squares.mean(-2)
        if readout is not None:
            energies = readout.square().sum(-2) * energies
        measured = {"energies": energies}
        if criterion.is_quadratic:
            measured["unit_regularizer"] = energies.sum(-1)
        elif readout is not None and (bend := criterion.curvatures(outputs, readout)) is not None:
            measured["unit_regularizer"] = (bend * squares).sum(-1).mean(-1)
        return measured


class SampledObjective(ExampleObjective):
    """A sample from a population whose loss is known, and which therefore serves as the test."""

    def __init__(self, population: Objective, sample: Sample, label_variance: float = 0) -> None:
        super().__init__(population.cell, population.model, sample)
        self._population = population
        self._label_variance = label_variance

    def held_out(self, weights: Tensor, buffers: Tensors | None = None) -> Tensors:
        return {"loss": self._population.loss(weights) + self._label_variance}
