"""Matrix sensing: y = <M, A> for Gaussian matrices A, or the population loss |M - U V'|^2."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dropsde.models.factorization import FactorizationModel
from dropsde.models.scalar_output import pick
from dropsde.noise.stream import Purpose
from dropsde.theory import shrinkage_optimum


class SensingModel(FactorizationModel):
    @property
    def working_values(self) -> int:
        entries, examples = math.prod(self.shape), self.examples or 0
        return (
            12 * self.size
            + 3 * entries * (1 + examples)
            + 4 * examples * self.shape[0] * self.width
        )

    @cached_property
    def matrix(self) -> Tensor:
        return self.tensor(self.target[0] @ self.target[1].mT)

    @cached_property
    def measurements(self) -> Tensor:
        """(replica, example, row, column)"""
        return self.draw(
            Purpose.INPUTS, lambda stream: stream.normal(self.examples or 0, *self.shape)
        )

    @cached_property
    def labels(self) -> Tensor:
        return (self.measurements * self.matrix).sum((-2, -1)) + self.label_errors()

    def gradient(
        self,
        weights: Tensor,
        eta: Tensor,
        rows: Tensor | None = None,
        variance: Tensor | None = None,
    ) -> Tensor:
        if self.examples is not None:
            return super().gradient(weights, eta, rows, variance)
        # Written out, because autograd's overhead is most of a step on matrices this small.
        (u, v), gains = self.factors(weights), 1 + eta
        residual = (u * gains) @ v.mT - self.matrix
        by_u, by_v = residual @ v * gains, residual.mT @ u * gains
        if variance is not None:
            by_u += variance[..., None, None] * v.square().sum(-2, keepdim=True) * u
            by_v += variance[..., None, None] * u.square().sum(-2, keepdim=True) * v
        return 2 * torch.cat([by_u, by_v], dim=-2).flatten(-2)

    def closed_form_optimum(
        self, weights: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        if self.examples is not None:
            return None
        matrix, (u, v) = self.matrix.cpu().numpy(), self.factors(weights)
        optima = [shrinkage_optimum(matrix, self.width, each) for each in variance[:, 0].tolist()]
        best = self.tensor(np.array(optima))[:, None]
        penalty = variance * torch.linalg.matrix_norm(best, "nuc").square() / self.width
        least = (best - self.matrix).square().sum((-2, -1)) + penalty
        distance = torch.linalg.matrix_norm(u @ v.mT - best) / torch.linalg.matrix_norm(best)
        return least.expand_as(distance), distance

    def unit_outputs(self, weights: Tensor, rows: Tensor | None) -> Tensor:
        """u_j' A v_j as (cell, replica, example, unit)."""
        u, v = self.factors(weights)
        halfway = torch.einsum("rnab,crbj->crnaj", pick(self.measurements, rows), v)
        return (halfway * u[:, :, None]).sum(-2)
