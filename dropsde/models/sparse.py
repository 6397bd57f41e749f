"""Sparse regression with f = x . (v * v), in which label noise finds the sparse solution.

The model is that of HaoChen, Wei, Lee and Ma, "Shape matters: understanding the implicit bias of
the noise covariance" (2021).
"""

from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor

from dropsde.errors import ScenarioError
from dropsde.measurements import COMMON, NON_NEGATIVE, Measurements
from dropsde.noise.stream import Purpose, Replicas
from dropsde.objectives.base import Objective
from dropsde.objectives.examples import SampledObjective
from dropsde.objectives.formula import FormulaObjective
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.places import LABELS, UNITS
from dropsde.objectives.sample import Examples, Sample, Shape
from dropsde.objectives.sites import Eta, Pass
from dropsde.objectives.snapshot import Snapshot
from dropsde.scenario import Cell
from dropsde.scenario.model import ModelSettings
from dropsde.scenario.settings import Count, Positive

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dropsde.report.pages import Page

MEASUREMENTS = Measurements(COMMON)


@MEASUREMENTS.add("final $v_j^2$", "unit", evolves=False)
def coefficients(at: Snapshot) -> Tensor:
    return at.weights.square()


@MEASUREMENTS.add("squared recovery error", log_scale=True, limits=NON_NEGATIVE)
def squared_recovery_error(at: Snapshot) -> Tensor:
    """Return |v * v - the true weights|^2, which under Gaussian inputs is the test loss."""
    return at.held_out["loss"]


class SparseRegression(ModelSettings):
    """`width` is the number of inputs, of which the first `support` have the true weight 1."""

    measurements = MEASUREMENTS
    headline = ("squared_recovery_error", "loss")

    support: Count = 5
    """So many inputs have the true weight 1, and the others 0."""
    samples: Count
    """The training examples of each replica."""
    init: Positive = 1.0
    """The initial value of every v_j."""

    @model_validator(mode="after")
    def _support_fits(self) -> Self:
        if self.support > self.width:
            raise ScenarioError(f"cannot exceed the width, {self.width}. Lower it.", "support")
        return self


class Squares(Model):
    """Each input's term x_j v_j^2 is a unit."""

    @property
    def layout(self) -> dict[str, tuple[int, ...]]:
        return {"v": (self.width,)}

    @property
    def truth(self) -> Tensor:
        return self.replicas.tensor(torch.arange(self.width) < self.settings.support)

    def initial_weights(self) -> Tensor:
        return self.replicas.tensor(self.settings.init).expand(len(self.replicas), self.width)

    def constrained(self, weights: Tensor) -> list[Tensor]:
        return [weights[..., None]]

    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        return self.read_out(tensors, visit(UNITS, inputs * tensors["v"].square()[:, :, None]))


class OnPopulation(FormulaObjective):
    model: Squares

    def value(self, weights: Tensor, eta: Tensor) -> Tensor:
        return (weights.square() * (1 + eta[:, :, 0]) - self.model.truth).square().sum(-1)

    def energies(self, weights: Tensor) -> Tensor:
        return weights**4


class OnSamples(SampledObjective):
    descend = Objective.descend

    def gradient(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        variance: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensor:
        """Write it out for label noise, because autograd's overhead is most of so small a step."""
        if rows is not None or not self._adds_to_labels:
            return super().gradient(weights, eta, rows, variance, buffers)
        inputs, labels = self.sample.train.inputs, self.sample.train.targets
        noisy = sum((each for each in eta if each is not None), labels)
        residuals = inputs @ weights.square()[..., None] - noisy
        return (residuals.mT @ inputs)[:, :, 0].mul_(weights).mul_(4 / inputs.shape[1])

    @cached_property
    def _adds_to_labels(self) -> bool:
        return all(site.place.name == LABELS and site.adds for site in self.sites)


def objective(cell: Cell, replicas: Replicas, data: None) -> SampledObjective:
    model = Squares(cell.model, replicas)
    shape = Shape((model.width,), 1, model.settings.samples)

    def examples() -> list[Examples]:
        inputs = replicas.draw(Purpose.INPUTS, lambda own: own.normal(shape.train, model.width))
        return [Examples(inputs, (inputs * model.truth).sum(-1, keepdim=True))]

    return OnSamples(OnPopulation(cell, model), Sample(shape, examples))


def recovered_weights(page: "Page") -> "Figure":
    """The dots are each input's final weight in every replica, and the line is the true weight."""
    from dropsde.report import style  # Only a figure should wait for matplotlib.

    page = page.thinned(3, 4)
    figure, grid = style.panels(len(page.rows), len(page.columns), (3.4, 2.2), sharey=True)
    for (row, column), axes in np.ndenumerate(grid):
        settings = page.cell(row, column).model
        found = page.runs["coefficients"].isel(page_row=row, page_column=column).values
        inputs = np.arange(1, found.shape[1] + 1)
        axes.plot(inputs, found.T, "o", color="#0072b2", markersize=2.5, alpha=0.6, mew=0)
        truth = inputs <= getattr(settings, "support", 0)
        axes.step(inputs, truth, where="mid", color=style.ACCENT, linewidth=0.9, zorder=1)
        title = ",  ".join(filter(None, [page.rows.labels[row], page.columns.labels[column]]))
        axes.set(title=title, xlabel="input $j$", ylabel="" if column else "final weight $v_j^2$")
    dots = style.key("simulation", color="#0072b2", marker="o", linestyle="")
    style.legend_below(figure, [dots, style.key("true weights", color=style.ACCENT)], page.title)
    return figure
