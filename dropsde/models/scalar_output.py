"""Models that predict one number, from finitely many examples or over the whole population."""

from abc import abstractmethod

import torch
from torch import Tensor

from dropsde.models.base import Model


class ScalarOutputModel(Model):
    @property
    @abstractmethod
    def labels(self) -> Tensor:
        """(replica, example)"""

    @abstractmethod
    def unit_outputs(self, weights: Tensor, rows: Tensor | None) -> Tensor:
        """(cell, replica, example, unit)"""

    @abstractmethod
    def population_loss(self, weights: Tensor, eta: Tensor) -> Tensor: ...

    @abstractmethod
    def population_energies(self, weights: Tensor) -> Tensor: ...

    def loss(self, weights: Tensor, eta: Tensor, rows: Tensor | None = None) -> Tensor:
        if self.examples is None:
            return self.population_loss(weights, eta)
        predictions = (self.unit_outputs(weights, rows) * (1 + eta)).sum(-1)
        return (predictions - pick(self.labels, rows)).square().mean(-1)

    def energies(self, weights: Tensor, rows: Tensor | None = None) -> Tensor:
        if self.examples is None:
            return self.population_energies(weights)
        return self.unit_outputs(weights, rows).square().mean(-2)


def pick(values: Tensor, rows: Tensor | None) -> Tensor:
    """The minibatch `rows` of `values`, which is (replica, example, ...)."""
    if rows is None:
        return values
    return values[torch.arange(len(rows), device=rows.device)[:, None], rows]
