"""Matrix sensing: y = <M, A> for Gaussian matrices A, or the population loss |M - U V'|^2."""

import math
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from dropsde.models.factorization.model import FactorPopulation, Factors
from dropsde.models.factorization.settings import MatrixSensing
from dropsde.noise.example_draws import ExampleDraws
from dropsde.noise.stream import Purpose, Replicas
from dropsde.objectives.base import Objective
from dropsde.objectives.examples import SampledObjective
from dropsde.objectives.model import Tensors
from dropsde.objectives.online import drawn_sample, online_if_asked
from dropsde.objectives.places import UNITS
from dropsde.objectives.sample import Examples, Shape
from dropsde.objectives.sites import Pass
from dropsde.scenario import Cell
from dropsde.theory import shrinkage_optimum


class Sensing(Factors):
    """Factors whose output for an input matrix A is the inner product <A, U V'>."""

    @cached_property
    def matrix(self) -> Tensor:
        """The target M (row, column), in the run's precision."""
        return self.replicas.tensor(self.target[0] @ self.target[1].mT)

    @property
    def values_per_example(self) -> int:
        return self.shape[0] * self.width

    def design(self, inputs: Tensor) -> Tensor:
        return inputs.flatten(2)

    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        """Sum the units' outputs u_j' A v_j, for inputs (replica, example, row, column)."""
        halfway = torch.einsum("...nab,...bj->...naj", inputs, tensors["v"])
        return visit(UNITS, (halfway * tensors["u"][:, :, None]).sum(-2)).sum(-1, keepdim=True)


class SensingPopulation(FactorPopulation):
    """The loss under standard Gaussian matrices A, which is |U diag(1 + eta) V' - M|^2."""

    model: Sensing

    @property
    def working_values(self) -> int:
        return 12 * self.model.size + 3 * math.prod(self.model.shape)

    def derivative(self, weights: Tensor, eta: Tensor, variance: Tensor | None) -> Tensor:
        # Written out, because autograd's overhead is most of a step on matrices this small.
        (u, v), gains = self.model.factors(weights), 1 + eta
        residual = (u * gains) @ v.mT - self.model.matrix
        by_u, by_v = residual @ v * gains, residual.mT @ u * gains
        if variance is not None:
            by_u += variance[..., None, None] * v.square().sum(-2, keepdim=True) * u
            by_v += variance[..., None, None] * u.square().sum(-2, keepdim=True) * v
        return 2 * torch.cat([by_u, by_v], dim=-2).flatten(-2)

    def closed_form_optimum(self, weights: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least L + vR, and the distance of U V' from the shrunk target that has it."""
        target, width, (u, v) = self.model.matrix, self.model.width, self.model.factors(weights)
        optima = [
            shrinkage_optimum(target.cpu().numpy(), width, value)
            for value in variance[:, 0].tolist()
        ]
        best = self.replicas.tensor(np.array(optima))[:, None]
        penalty = variance * torch.linalg.matrix_norm(best, "nuc").square() / width
        least = (best - target).square().sum((-2, -1)) + penalty
        distance = torch.linalg.matrix_norm(u @ v.mT - best) / torch.linalg.matrix_norm(best)
        return least.expand_as(distance), distance


def objective(cell: Cell, replicas: Replicas, data: None) -> Objective:
    """Return the population loss, or that on Gaussian measurements, a sample or fresh ones."""
    settings = cast(MatrixSensing, cell.model)
    model, count = Sensing(settings, replicas, settings.target.size), settings.samples
    population = SensingPopulation(cell, model)
    if not (count or cell.is_online):
        return population

    def examples(draws: ExampleDraws) -> Examples:
        inputs = draws.normal_tensor(Purpose.INPUTS, *model.shape)
        return Examples(
            inputs, model.with_label_noise((inputs * model.matrix).sum((-2, -1)), draws)
        )

    sample = drawn_sample(cell, replicas, Shape(model.shape, 1, count or 0), examples)
    return online_if_asked(SampledObjective(population, sample, settings.label_noise**2))
