"""Matrix completion: entries of a synthetic low-rank matrix, or real ratings."""

from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from dropsde.data.source import load_data
from dropsde.engines.choice import FUSED
from dropsde.models.factorization.model import FactorPopulation, Factors
from dropsde.models.factorization.ratings import scores
from dropsde.models.factorization.settings import MatrixCompletion
from dropsde.noise.example_draws import ExampleDraws
from dropsde.noise.stream import Purpose, Replicas
from dropsde.objectives.base import Objective, measured_weights, scales_units
from dropsde.objectives.examples import ExampleObjective, SampledObjective
from dropsde.objectives.model import Tensors
from dropsde.objectives.online import drawn_sample, online_if_asked
from dropsde.objectives.pieces import Piece
from dropsde.objectives.places import UNITS
from dropsde.objectives.sample import Examples, Sample, Shape
from dropsde.objectives.sites import Eta, Pass
from dropsde.scenario import Cell
from dropsde.theory import Bound, completion_bound


class Completion(Factors):
    """Factors whose output for an input is one entry of U V'.

    An input is a pair of row numbers in the table of both factors. So the second is the entry's
    column plus the number of U's rows.
    """

    settings: MatrixCompletion
    takes_integers = True

    @cached_property
    def probabilities(self) -> list[np.ndarray]:
        """The probabilities p (row) and q (column) with which a synthetic target is sampled."""
        sampling = self.settings.sampling
        weights = [
            np.array(listed or np.arange(1.0, count + 1) ** -sampling.skew)
            for listed, count in zip((sampling.rows, sampling.columns), self.shape, strict=True)
        ]
        return [side / side.sum() for side in weights]

    @cached_property
    def frequencies(self) -> tuple[Tensor, Tensor]:
        device = self.replicas.device
        rows, columns = (torch.tensor(p, device=device)[None, :, None] for p in self.probabilities)
        return rows, columns

    def default_spectrum(self, rank: int) -> np.ndarray:
        # Entries of mean square 1, as ratings roughly have.
        spectrum = super().default_spectrum(rank)
        return spectrum * np.sqrt(self.shape[0] * self.shape[1] / np.square(spectrum).sum())

    def design(self, inputs: Tensor) -> Tensor:
        rows, columns = self.shape
        entries = inputs[..., 0].long() * columns + inputs[..., 1] - rows
        return self.replicas.tensor(torch.nn.functional.one_hot(entries, rows * columns))

    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        pairs = inputs.long()[None, ..., None].expand(len(tensors["u"]), -1, -1, -1, self.width)
        u = tensors["u"].gather(2, pairs[:, :, :, 0])
        v = tensors["v"].gather(2, (pairs[:1, :, :, 1, :1] - self.shape[0]).expand_as(u))
        return visit(UNITS, u * v).sum(-1, keepdim=True)


class RatedCompletion(Completion):
    """Completion of real ratings, whose frequencies are those of each replica's training set."""

    chunk = 2**16
    sample: Sample

    @cached_property
    def frequencies(self) -> tuple[Tensor, Tensor]:
        pairs = self.sample.train.inputs
        counts = torch.stack(
            [of_replica.flatten().bincount(minlength=sum(self.shape)) for of_replica in pairs]
        )
        rows, columns = (counts.double() / pairs.shape[1])[..., None].split(self.shape, dim=1)
        return rows, columns


class _EntriesObjective(ExampleObjective):
    """The squared loss on finitely many entries, with its memory and its generalization bound."""

    model: Completion

    @property
    def working_values(self) -> int:
        size, examples = self.model.size, self.sample.shape.train
        if self.cell.engine == FUSED:
            return 2 * size + examples
        per_step = min(examples, self.cell.batch_size or examples)
        return 6 * size + 4 * examples + 10 * per_step * self.model.width

    @property
    def step_operations(self) -> int:
        """An entry touches only two rows, but fetching them costs more than their arithmetic."""
        examples = self.sample.shape.train
        return 32 * min(examples, self.cell.batch_size or examples) * self.model.width

    def bounds(self, measured: dict[str, Any]) -> list[Bound]:
        bound = completion_bound(
            regularizer=measured["regularizer"],
            width=self.model.width,
            examples=self.sample.shape.train,
            shape=self.model.shape,
            largest_row_norm=measured["largest_row_norm"],
            least_frequency=measured["least_frequency"],
            target_norm=None if self.cell.data else measured["target_singular_values"][0],
        )
        return [bound]


class CompletionSample(_EntriesObjective, SampledObjective):
    """The loss on sampled entries of a synthetic target. The test loss is the population's."""


class RatingsObjective(_EntriesObjective):
    """The loss on real ratings.

    Whole sets of them are measured by `ratings.scores`, since gathering their rows would fill
    memory.
    """

    def evaluate(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensors:
        """Measure the training set by that kernel, unless it is a minibatch or has several
        masks.
        """
        one_mask = scales_units(self) and len(self.sites) == 1
        mask = eta[0] if one_mask and eta else None
        if rows is not None or any(
            noise is not None and (noise is not mask or noise.shape[2] > 1) for noise in eta
        ):
            return super().evaluate(weights, eta, rows, buffers)
        return self._scores_of(self.sample.train, weights, mask)

    def held_out(self, weights: Tensor, buffers: Tensors | None = None) -> Tensors:
        return self._scores_of(self.sample.test, weights) if self.sample.shape.test else {}

    def eval_outputs(self, piece: Piece) -> tuple[Tensor, Tensor]:
        """Give the output 0 to a test rating's pair of -1, as that kernel does."""
        is_seen, first_pair = piece.inputs[..., :1] >= 0, self.sample.train.inputs[0, 0]
        seen = piece._replace(inputs=piece.inputs.where(is_seen, first_pair))
        outputs, targets = super().eval_outputs(seen)
        return outputs * is_seen, targets

    def _scores_of(self, examples: Examples, weights: Tensor, eta: Tensor | None = None) -> Tensors:
        """Return the mean losses and R (cell, replica) on a whole set, under at most one mask."""
        table, labels = self.model.table(measured_weights(self, weights)), examples.targets[..., 0]
        mask = torch.zeros_like(table[:, :, 0]) if eta is None else eta[:, :, 0]
        means = scores(table, mask, examples.inputs, labels) / labels.shape[1]
        return dict(zip(("loss", "noisy_loss", "unit_regularizer"), means, strict=True))


def objective(cell: Cell, replicas: Replicas, ratings: Sample | None) -> Objective:
    """Return the loss on ratings, on sampled entries of a target, or on all its entries."""
    settings = cast(MatrixCompletion, cell.model)
    if cell.data and ratings:
        rated = RatedCompletion(settings, replicas, load_data(cell.data).shape)
        rated.sample = ratings
        return RatingsObjective(cell, rated, ratings)
    assert settings.target
    model, count = Completion(settings, replicas, settings.target.size), settings.samples
    population = FactorPopulation(cell, model)
    if not (count or cell.is_online):
        return population
    shape = Shape((2,), 1, count or 0, integer_inputs=True)
    sample = drawn_sample(cell, replicas, shape, partial(_entries, model))
    return online_if_asked(CompletionSample(population, sample, settings.label_noise**2))


def _entries(model: Completion, draws: ExampleDraws) -> Examples:
    """Draw entries independently and with replacement, the row by p and the column by q."""
    replicas, (left, right) = model.replicas, model.target
    sides = [
        [
            np.searchsorted(weights.cumsum()[:-1], uniforms)
            for uniforms in draws.uniforms(Purpose.INPUTS, side)
        ]
        for side, weights in enumerate(model.probabilities)
    ]
    rows, columns = torch.tensor(np.array(sides), device=replicas.device)
    labels = replicas.tensor((left[rows] * right[columns]).sum(-1))
    pairs = torch.stack([rows, columns + model.shape[0]], dim=-1).int()
    return Examples(pairs, model.with_label_noise(labels, draws))
