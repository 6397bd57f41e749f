"""Objectives that are one formula in the weights and the units' noise, with no examples."""

from abc import abstractmethod
from functools import cached_property, partial

import torch
from torch import Tensor

from dropsde.errors import ScenarioError
from dropsde.objectives.base import Objective, scales_units
from dropsde.objectives.model import Tensors
from dropsde.objectives.places import UNITS, of_weights
from dropsde.objectives.regularizer import TraceEstimator, curvature_by_differences
from dropsde.objectives.sites import Eta, Pass, Site, mean_scale_at, sites_of


class FormulaObjective(Objective):
    """An objective without examples. A subclass gives `value` and `energies`.

    Their `eta` is (cell, replica, 1, unit), and scales the units. Noise on the weights, and several
    noises on the units, follow from that.
    """

    @abstractmethod
    def value(self, weights: Tensor, eta: Tensor) -> Tensor:
        """Return the loss (cell, replica) with each unit multiplied by 1 + eta."""

    @abstractmethod
    def energies(self, weights: Tensor) -> Tensor:
        """Return each unit's share of R, as (cell, replica, unit)."""

    def derivative(self, weights: Tensor, eta: Tensor, variance: Tensor | None) -> Tensor:
        """Return the gradient of value + variance * R. A subclass may write it out."""
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            total = self.value(weights, eta)
            if variance is not None:
                total = total + variance * self.energies(weights).sum(-1)
            return torch.autograd.grad(total.sum(), weights)[0]

    @cached_property
    def sites(self) -> list[Site]:
        """The cell's noises at their places. A formula cannot take one that adds to its units."""
        sites = sites_of(self.cell, self.places)
        for site in sites:
            if site.adds and site.place.name == UNITS:
                remedy = "Use acts: scale, or a model with examples."
                problem = f"this loss knows only noise that scales its units. {remedy}"
                raise ScenarioError(problem, f"{site.key}.acts")
        return sites

    @cached_property
    def unit_scale(self) -> float:
        """The constant factor that masks of zeros and ones leave on the units."""
        return 1.0 if self.cell.is_rescaled else mean_scale_at(self.sites, UNITS)

    def exact_loss(self, tensors: Tensors, eta: Tensor | None = None) -> Tensor:
        """Return `value` for named tensors. With this, a formula can serve as a `Population`."""
        weights = self.model.pack(tensors)
        return self.value(weights, self._silence(weights) if eta is None else eta)

    def exact_energies(self, tensors: Tensors) -> Tensor:
        """Return `energies` for named tensors."""
        return self.energies(self.model.pack(tensors))

    def loss(self, weights: Tensor, eta: Eta = (), rows: Tensor | None = None) -> Tensor:
        visit = Pass(self.sites if eta or not self.cell.is_rescaled else (), eta)
        return self.value(self._disturbed(weights, visit), self._on_units(weights, visit))

    def gradient(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        variance: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensor:
        visit = Pass(self.sites, eta)
        on_units = self._on_units(weights, visit)
        if variance is not None and self.unit_scale != 1:
            variance = variance * self.unit_scale**2
        if visit.noise.keys() <= {UNITS}:
            return self.derivative(weights, on_units, variance)
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            disturbed = self._disturbed(weights, visit)
        outer = self.derivative(disturbed.detach(), on_units, variance)
        return torch.autograd.grad(disturbed, weights, outer)[0]

    def evaluate(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensors:
        clean = weights if self.cell.is_rescaled else self._disturbed(weights, Pass(self.sites, ()))
        loss, energies = self.loss(weights), self.energies(clean) * self.unit_scale**2
        return {
            "loss": loss,
            "noisy_loss": self.loss(weights, eta)
            if any(values is not None for values in eta)
            else loss,
            "energies": energies,
            "unit_regularizer": energies.sum(-1),
        }

    def regularizer(
        self,
        weights: Tensor,
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
        evaluated: Tensors | None = None,
    ) -> Tensor:
        if scales_units(self):
            return (evaluated or self.evaluate(weights))["unit_regularizer"]
        loss = partial(loss_in_float64, self, weights)
        return self._estimator.estimate(weights, partial(curvature_by_differences, loss))

    @cached_property
    def _estimator(self) -> TraceEstimator:
        return TraceEstimator(self)

    def _disturbed(self, weights: Tensor, visit: Pass) -> Tensor:
        """Return the flat weights with the noise that acts on them."""
        if visit.noise.keys() <= {UNITS}:
            return weights
        tensors = self.model.unpack(weights).items()
        return torch.cat(
            [visit(of_weights(name), tensor).flatten(2) for name, tensor in tensors], -1
        )

    def _on_units(self, weights: Tensor, visit: Pass) -> Tensor:
        """Return the one eta that scales the units as all their noises do together."""
        noises = [eta for _, eta in visit.noise.get(UNITS, ()) if eta is not None]
        total, *others = noises or [self._silence(weights)]
        for eta in others:
            total = total + eta + total * eta
        return total if self.unit_scale == 1 else self.unit_scale * (1 + total) - 1

    def _silence(self, weights: Tensor) -> Tensor:
        """Return the eta (cell, replica, 1, unit) that leaves the units as they are."""
        return weights.new_zeros((*weights.shape[:2], 1, self.model.width))


def loss_in_float64(objective: Objective, weights: Tensor, eta: Eta) -> Tensor:
    """Return the loss of an objective without examples, computed in float64."""
    precise_eta = [None if values is None else values.double() for values in eta]
    return objective.loss(weights.double(), precise_eta)
