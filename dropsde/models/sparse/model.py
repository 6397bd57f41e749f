"""The model f = x . (v * v), and its loss on the population and on a finite sample."""

from functools import cached_property

import torch
from torch import Tensor

from dropsde.noise.example_draws import ExampleDraws
from dropsde.noise.stream import Purpose, Replicas
from dropsde.objectives.examples import ExampleObjective, SampledObjective
from dropsde.objectives.formula import FormulaObjective
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.online import drawn_sample, online_if_asked
from dropsde.objectives.optional import descend_along_gradient
from dropsde.objectives.places import LABELS, UNITS
from dropsde.objectives.sample import Examples, Shape
from dropsde.objectives.sites import Eta, Pass
from dropsde.scenario import Cell


class SquaredWeights(Model):
    """The linear model whose coefficients are the squares v_j^2. Each term x_j v_j^2 is a unit."""

    @property
    def layout(self) -> dict[str, tuple[int, ...]]:
        return {"v": (self.width,)}

    @property
    def truth(self) -> Tensor:
        """The true coefficients (input): 1 on the support, and 0 elsewhere."""
        return self.replicas.tensor(torch.arange(self.width) < self.settings.support)

    def initial_weights(self) -> Tensor:
        return self.replicas.tensor(self.settings.init).expand(len(self.replicas), self.width)

    def absorbing(self, place: str) -> dict[str, float]:
        return {"v": 0.5}

    def constrained(self, weights: Tensor) -> list[Tensor]:
        return [weights[..., None]]

    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        return visit(UNITS, inputs * tensors["v"].square()[:, :, None]).sum(-1, keepdim=True)


class SparsePopulation(FormulaObjective):
    """The loss under standard Gaussian inputs, which is |(1 + eta) v^2 - truth|^2."""

    model: SquaredWeights

    def value(self, weights: Tensor, eta: Tensor) -> Tensor:
        return (weights.square() * (1 + eta[:, :, 0]) - self.model.truth).square().sum(-1)

    def energies(self, weights: Tensor) -> Tensor:
        return weights**4


class SparseSample(SampledObjective):
    """The squared loss on each replica's training set. The test loss is the population's."""

    descend = descend_along_gradient

    def gradient(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        variance: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensor:
        """Return the gradient, which for label noise is 4 v * mean(residual * x).

        That case is written out, because autograd's overhead is most of so small a step.
        """
        if rows is not None or not self._adds_to_labels:
            return super().gradient(weights, eta, rows, variance, buffers)
        inputs, labels = self.sample.train.inputs, self.sample.train.targets
        noisy = sum((noise for noise in eta if noise is not None), labels)
        residuals = inputs @ weights.square()[..., None] - noisy
        return (residuals.mT @ inputs)[:, :, 0].mul_(weights).mul_(4 / inputs.shape[1])

    @cached_property
    def _adds_to_labels(self) -> bool:
        return all(site.place.name == LABELS and site.adds for site in self.sites)


def objective(cell: Cell, replicas: Replicas, data: None) -> ExampleObjective:
    """Return the loss on Gaussian inputs, whose labels are exact."""
    model = SquaredWeights(cell.model, replicas)

    def examples(draws: ExampleDraws) -> Examples:
        inputs = draws.normal_tensor(Purpose.INPUTS, model.width)
        return Examples(inputs, (inputs * model.truth).sum(-1, keepdim=True))

    shape = Shape((model.width,), 1, model.settings.samples or 0)
    sample = drawn_sample(cell, replicas, shape, examples)
    return online_if_asked(SparseSample(SparsePopulation(cell, model), sample))
