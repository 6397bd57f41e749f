"""The general objective: a criterion's mean over a model's outputs on a sample of examples."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import one_hot

from dropsde.noise.stream import Purpose
from dropsde.objectives.base import Objective, main_sites, measured_tensors, scales_units
from dropsde.objectives.criteria import Loss
from dropsde.objectives.formula import FormulaObjective
from dropsde.objectives.model import HasReadout, Model, Tensors, initial_buffers
from dropsde.objectives.optional import DescendsInPlace, descend_along_gradient
from dropsde.objectives.pieces import Piece, Pieces
from dropsde.objectives.places import INPUTS, LABELS, READOUT, UNITS, Place, of_weights
from dropsde.objectives.regularizer import TraceEstimator, curvature_by_differences
from dropsde.objectives.sample import Examples, Sample
from dropsde.objectives.sites import Eta, Pass, mean_scale_at, of_paths
from dropsde.registry import CRITERIA, load
from dropsde.scenario import Cell
from dropsde.scenario.criterion import IGNORED


class ExampleObjective(Objective, DescendsInPlace):
    """A model and the cell's criterion on a sample. The gradient comes from autograd.

    All work is cut into `Pieces` that the model takes at once, so that memory stays bounded.
    """

    sample: Sample

    def __init__(self, cell: Cell, model: Model, sample: Sample) -> None:
        super().__init__(cell, model)
        self.sample = sample
        self._with_readout = model if isinstance(model, HasReadout) else None

    @cached_property
    def criterion(self) -> Loss:
        """The loss of outputs and targets. A user's own is loaded when it is first needed."""
        settings = self.cell.criterion
        return load(CRITERIA[settings.kind].loss)(settings, self.sample.shape)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the model's outputs for one example."""
        return (self.sample.shape.outputs,)

    @property
    def places(self) -> list[Place]:
        shape = self.sample.shape
        places = [*super().places, Place(LABELS, self._label_shape, "labels")]
        if not (shape.keywords or (shape.integer_inputs and self.model.takes_integers)):
            places.append(Place(INPUTS, tuple(shape.inputs), "inputs"))
        return places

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

    def evaluate(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensors:
        def measure(piece: Piece) -> Tensors:
            quiet, noisy = (Pass(self.sites, at, piece.paths, False) for at in ((), piece.eta))
            outputs, targets = self._forward(piece, quiet)
            measured = self._scores(piece, outputs, targets)
            if quiet.units is not None:
                measured |= self._of_units(piece, quiet.units, outputs)
            if quiet.bare_units is not None and noisy.noise.keys() == {UNITS}:
                # All that lies below the units is known already.
                outputs = self._read_out(piece.tensors, noisy(UNITS, quiet.bare_units))
            elif noisy.noise:
                outputs, targets = self._forward(piece, noisy)
            return measured | {"noisy_loss": self.mean_loss(piece, outputs, targets)}

        return self._pieces(weights, eta, rows, buffers).mean(measure)

    def regularizer(
        self,
        weights: Tensor,
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
        evaluated: Tensors | None = None,
    ) -> Tensor:
        if scales_units(self):
            evaluated = evaluated or self.evaluate(weights, (), rows, buffers)
            if "unit_regularizer" in evaluated:
                return evaluated["unit_regularizer"]
        estimator = self._estimator if rows is None else TraceEstimator(self, rows)
        curvature = partial(self._curvature, weights, rows=estimator.rows, buffers=buffers)
        return estimator.estimate(weights, curvature)

    # The optional protocols, which `optional.py` describes.

    @torch.no_grad()
    def descend(self, weights: Tensor, step_size: Tensor, *arguments: Any) -> None:
        eta, rows, variance, buffers = arguments
        pieces = self._pieces(weights.detach(), eta, rows, buffers, training=True)
        if pieces.chunk < pieces.count:
            descend_along_gradient(self, weights, step_size, *arguments)
            return
        # Each layer moves while its gradient is still in cache, and no flat gradient is made.
        for piece in pieces:
            step = of_paths(step_size, piece.paths[:1])
            for name, layer in zip(self.model.layout, self._by_layer(piece, variance), strict=True):
                shape = () if piece.paths else (-1, *[1] * (layer.dim() - 1))
                piece.tensors[name].addcmul_(step.view(shape), layer, value=-1)

    def held_out(self, weights: Tensor, buffers: Tensors | None = None) -> Tensors:
        if not self.sample.shape.test:
            return {}
        pieces = self.eval_pieces(weights, (), buffers, held_out=True)
        return pieces.mean(lambda piece: self._scores(piece, *self.eval_outputs(piece)))

    def fitted_by(self, weights: Tensor, most_examples: int) -> Objective:
        order = self.replicas.streams(Purpose.SIGNS)[0].permutation(self.sample.shape.train)
        rows = torch.as_tensor(order[None, :most_examples], device=weights.device).long()
        fits = self.training_outputs(weights, (), rows)
        outputs = [fit.reshape(-1, *self.output_shape) for fit in fits]
        inputs, labels = self.sample.train.take(rows)
        targets = self.criterion.fitted_targets(torch.cat(outputs))[None]
        if self.sample.shape.ignores:
            # Probabilities of 0 give no loss, and the others then make up the mean.
            counted = (labels != IGNORED).to(targets.dtype)
            targets = targets * (counted / counted.mean())[..., None]
        examples, fitted = Examples(inputs, targets.flatten(2)), copy.copy(self)
        shape = replace(self.sample.shape, train=rows.shape[1], classes=None, ignores=False)
        fitted.sample = Sample(shape, lambda: [examples])
        return fitted

    @property
    def working_values(self) -> int:
        shape, model = self.sample.shape, self.model
        inputs = math.prod(shape.inputs)
        per_step = min(shape.train, self.cell.batch_size or shape.train)
        measured = min(shape.train, self._examples_at_once(training=False) or shape.train)
        at_once = max(measured, min(per_step, self._examples_at_once(training=True) or per_step))
        data = 0 if shape.shared else (shape.train + shape.test) * inputs
        return 6 * model.size + data + 4 * at_once * (inputs + model.values_per_example)

    # Cutting the work into pieces, and the passes through one piece.

    def eval_pieces(
        self, weights: Tensor, eta: Eta = (), buffers: Tensors | None = None, held_out: bool = False
    ) -> Pieces:
        """Return the pieces in which the training set, or else the test set, is measured."""
        pieces = self._pieces(weights, eta, None, buffers)
        return replace(pieces, examples=self.sample.test) if held_out else pieces

    def eval_outputs(self, piece: Piece) -> tuple[Tensor, Tensor]:
        """Return a piece's outputs and targets in eval mode, under its noise if it has any."""
        return self._forward(piece, Pass(self.sites, piece.eta, piece.paths, False))

    def training_outputs(self, weights: Tensor, eta: Eta, rows: Tensor) -> Iterator[Tensor]:
        """Yield the outputs in training mode on some rows (replica, example), piece by piece."""
        pieces = self._pieces(weights, eta, rows, training=True)
        for piece in pieces:
            with pieces.within(piece):
                outputs = self._forward(piece, Pass(self.sites, piece.eta, piece.paths))[0]
            yield outputs

    def _pieces(
        self,
        weights: Tensor,
        eta: Eta,
        rows: Tensor | None,
        buffers: Tensors | None = None,
        training: bool = False,
    ) -> Pieces:
        return Pieces(
            self.model,
            self.sample.train,
            weights,
            buffers or initial_buffers(self.model, len(weights)),
            eta,
            rows,
            stacked=self._stacks(weights),
            most_examples=self._examples_at_once(training),
            ignores=self.sample.shape.ignores,
        )

    def _stacks(self, weights: Tensor) -> bool:
        """Tell whether one pass takes all these paths at once."""
        return self.model.stacks_paths

    def _examples_at_once(self, training: bool) -> int | None:
        """Return the most examples that one pass should take, or None if it must take all."""
        return None if training and self.model.mixes_examples else self.model.chunk

    @property
    def _label_shape(self) -> tuple[int, ...]:
        """The shape of the targets that a noise acts on. A user's loss may have other outputs."""
        is_raw = self.cell.criterion.code and self.sample.shape.classes is None
        return (self.sample.shape.outputs,) if is_raw else self.output_shape

    def _forward(self, piece: Piece, visit: Pass) -> tuple[Tensor, Tensor]:
        """Return the outputs and the targets, both with their noise."""
        tensors, targets, shape = piece.tensors, piece.targets, self._label_shape
        if visit.noise:
            tensors = {name: visit(of_weights(name), tensor) for name, tensor in tensors.items()}
        outputs = self.model.outputs(tensors, visit(INPUTS, piece.inputs), visit)
        if self.cell.criterion.code and LABELS not in visit.noise:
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
        """Return a piece's L(w, eta) + variance * R(w), in training mode."""
        visit = Pass(self.sites, piece.eta, piece.paths)
        outputs, targets = self._forward(piece, visit)
        loss = self.mean_loss(piece, outputs, targets)
        if variance is None:
            return loss
        if scales_units(self) and visit.units is not None:
            regularizer = self._of_units(piece, visit.units, outputs)["unit_regularizer"]
        else:
            regularizer = self._squared_sensitivity(piece)
        return loss + of_paths(variance, piece.paths[:1]) * regularizer

    def mean_loss(self, piece: Piece, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the criterion's mean over a piece's examples, for each of its paths."""
        losses = self.criterion.losses if piece.paths else self.criterion.stacked_losses
        return piece.mean(losses(outputs, targets))

    def _scores(self, piece: Piece, outputs: Tensor, targets: Tensor) -> Tensors:
        """Return the loss, and the accuracy if there are classes and an output for each."""
        scores, shape = {"loss": self.mean_loss(piece, outputs, targets)}, self.sample.shape
        # Under a user's loss, the outputs need not be logits.
        has_logits = shape.classes is None or (
            self.output_shape[:-1] == shape.classes and self.output_shape[-1:] > (1,)
        )
        if shape.has_accuracy and has_logits:
            classes = targets.argmax(-1) if targets.is_floating_point() else targets
            scores["accuracy"] = piece.mean((outputs.argmax(-1) == classes).double())
        return scores

    def _read_out(self, tensors: Tensors, units: Tensor) -> Tensor:
        if self._with_readout is None:
            return units.sum(-1, keepdim=True)
        return self._with_readout.read_out(tensors, units)

    # Three ways to R: a closed form in the units, the outputs' slopes in eta, and an estimate.

    def _of_units(self, piece: Piece, units: Tensor, outputs: Tensor) -> Tensors:
        """Return the units' `energies`, and their `unit_regularizer` if it has a closed form."""
        readout = None if self._with_readout is None else self._with_readout.readout(piece.tensors)
        above = mean_scale_at(self.sites, READOUT, of_weights(f"{READOUT}.weight"))
        units = units if above == 1 else above * units
        energies = self._mean_squares(units)
        if readout is not None:
            energies = readout.square().sum(-2) * energies
        measured = {"energies": energies}
        if self.cell.criterion.is_quadratic:
            measured["unit_regularizer"] = energies.sum(-1)
        elif readout is not None:
            curvatures = self.criterion.curvatures(outputs, readout)
            if curvatures is not None:
                measured["unit_regularizer"] = (curvatures * units.square()).sum(-1).mean(-1)
        return measured

    def _mean_squares(self, units: Tensor) -> Tensor:
        """Average the squares of units (..., example, unit) over the examples."""
        return units.square().mean(-2)

    def _squared_sensitivity(self, piece: Piece) -> Tensor:
        """Return R where the outputs are linear in eta: the squares of their derivatives in it.

        Each example gets its own eta, so one backward pass gives an output's derivatives for all.
        """
        like = piece.tensors[next(iter(self.model.layout))]
        paths = tuple(position + 1 for position in piece.paths) or like.shape[:2]
        examples = piece.inputs.shape[0 if piece.paths else 1]
        eta = [
            like.new_zeros((*paths, examples, site.place.width), requires_grad=True)
            for site in main_sites(self)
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
    def _estimator(self) -> TraceEstimator:
        return TraceEstimator(self)

    def _curvature(
        self, weights: Tensor, eta: list[Tensor], rows: Tensor | None, buffers: Tensors | None
    ) -> Tensor:
        """Return half the second derivative of the loss along `eta`, as (cell, replica).

        It comes from autograd, since a difference that straddles a ReLU's corner would be far off.
        """

        def measure(piece: Piece) -> Tensors:
            size = weights.new_zeros((*weights.shape[:2], 1, 1), requires_grad=True)
            scaled = [None if values is None else size * values for values in piece.eta]
            loss = self._precise_loss(piece._replace(eta=scaled))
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
            loss = partial(self.precise_loss, weights, rows=rows, buffers=buffers)
            return curvature_by_differences(loss, eta)

    def precise_loss(
        self, weights: Tensor, eta: Eta, rows: Tensor | None, buffers: Tensors | None
    ) -> Tensor:
        """Return the noisy loss of `evaluate`, with the criterion taken in float64."""
        pieces = self._pieces(weights, eta, rows, buffers)
        return pieces.mean(lambda piece: {"loss": self._precise_loss(piece)})["loss"]

    def _precise_loss(self, piece: Piece) -> Tensor:
        if piece.targets.is_floating_point():
            piece = piece._replace(targets=piece.targets.double())
        outputs, targets = self.eval_outputs(piece)
        return self.mean_loss(piece, outputs.double(), targets)


class SampledObjective(ExampleObjective):
    """A sample from a population whose loss is known, and which therefore serves as the test."""

    def __init__(
        self, population: FormulaObjective, sample: Sample, label_variance: float = 0
    ) -> None:
        super().__init__(population.cell, population.model, sample)
        self.population, self.label_variance = population, label_variance

    def held_out(self, weights: Tensor, buffers: Tensors | None = None) -> Tensors:
        tensors = measured_tensors(self, weights)
        return {"loss": self.population.exact_loss(tensors) + self.label_variance}
