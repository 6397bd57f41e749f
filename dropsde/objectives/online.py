"""Online SGD: each step trains on fresh examples of a teacher, and the population is measured.

A model with a teacher brings one function, which makes examples from random numbers. That serves
its training set, its test set and its fresh examples alike. Engines never see the difference: they
train on an ordinary sample, whose examples `FreshBatches` replaces as the steps go by.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from dropsde.noise.example_draws import ExampleDraws, FreshDraws
from dropsde.noise.stream import Replicas
from dropsde.objectives.base import Objective, measured_tensors
from dropsde.objectives.examples import ExampleObjective, SampledObjective
from dropsde.objectives.model import Tensors
from dropsde.objectives.optional import working_values
from dropsde.objectives.sample import Examples, Sample, Shape
from dropsde.objectives.sites import Eta
from dropsde.scenario import Cell

# The examples that stand for the population, in a model without the key `test_samples`.
MEASURED_EXAMPLES = 2000
# A replica's fresh examples are drawn for at most so many steps at once, and so many inputs.
_STEPS_AT_ONCE, _INPUTS_AT_ONCE = 1024, 2**16


class Population(Protocol):
    """The closed form of a model's squared loss on all of its teacher's examples.

    `tensors` are the model's, and begin with the axes (cell, replica).
    """

    def exact_loss(self, tensors: Tensors, eta: Tensor | None = None) -> Tensor:
        """Return the loss without label noise, with the units scaled by 1 + eta (..., 1, unit)."""

    def exact_energies(self, tensors: Tensors) -> Tensor:
        """Return each unit's share of R, as (cell, replica, unit)."""


def drawn_sample(
    cell: Cell, replicas: Replicas, shape: Shape, draw: Callable[[ExampleDraws], Examples]
) -> Sample:
    """Return the sample that `draw` makes.

    Under online SGD there is no training set. The test set then takes its place, to be measured on.
    """
    if cell.is_online:
        shape = replace(shape, train=shape.test or MEASURED_EXAMPLES, test=0)
        parts = [ExampleDraws(replicas, shape.train, part=1)]
    else:
        counts = [shape.train, shape.test] if shape.test else [shape.train]
        parts = [ExampleDraws(replicas, count, part) for part, count in enumerate(counts)]
    return Sample(shape, lambda: list(map(draw, parts)), draw)


class OnlineObjective(ExampleObjective):
    """The loss on a teacher's whole population, as online SGD measures it.

    `finite` is the model's own objective on a `drawn_sample`. Whatever has no closed form in the
    `population` is measured on that sample, which training never sees.
    """

    def __init__(
        self, finite: ExampleObjective, population: Population | None, label_variance: float
    ) -> None:
        super().__init__(finite.cell, finite.model, finite.sample)
        self._finite, self._population, self._label_variance = finite, population, label_variance

    def on(self, sample: Sample) -> ExampleObjective:
        """Return the model's own objective on other examples."""
        objective = copy.copy(self._finite)
        objective.sample = sample
        return objective

    def evaluate(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensors:
        if self._population is None or rows is not None:
            return super().evaluate(weights, eta, rows, buffers)
        tensors = measured_tensors(self, weights)
        loss = noisy_loss = self._population.exact_loss(tensors) + self._label_variance
        acting = [
            (site, values)
            for site, values in zip(self.sites, eta, strict=False)
            if values is not None and not site.on_gradient
        ]
        if not all(site.scales_units and values.shape[2] == 1 for site, values in acting):
            # Only the noise's rise is sampled, so that the sample's own error cancels.
            sampled = super().evaluate(weights, eta, None, buffers)
            noisy_loss = (loss + sampled["noisy_loss"] - sampled["loss"]).clamp_min(0)
        elif acting:
            factors: Any = math.prod(1 + values for _, values in acting)
            noisy_loss = self._population.exact_loss(tensors, factors - 1) + self._label_variance
        energies = self._population.exact_energies(tensors)
        return {
            "loss": loss,
            "noisy_loss": noisy_loss,
            "energies": energies,
            "unit_regularizer": energies.sum(-1),
        }

    @property
    def has_closed_form(self) -> bool:
        return self._population is not None

    @property
    def batch_size(self) -> int:
        assert self.cell.batch_size
        return self.cell.batch_size

    @property
    def steps_at_once(self) -> int:
        """The number of steps whose examples are drawn and held together."""
        inputs = self.batch_size * math.prod(self.sample.shape.inputs)
        return min(_STEPS_AT_ONCE, max(1, _INPUTS_AT_ONCE // inputs))

    @property
    def remark(self) -> str:
        """What the plan says about where the loss comes from."""
        source = f"measured on {self.examples:,} fixed examples"
        return (
            "each step draws fresh examples, and the loss is the population's, "
            f"{source if self._population is None else 'in closed form'}"
        )

    @property
    def working_values(self) -> int:
        shape, model, record = self.sample.shape, self.model, self.cell.record
        per_example = math.prod(shape.inputs) + shape.outputs
        # The next examples are made while the last ones are still held.
        fresh = 3 * self.steps_at_once * self.batch_size * per_example
        step = 6 * model.size + 4 * self.batch_size * (per_example + model.values_per_example)
        population: Any = self._population
        is_exact = all(site.scales_units or site.on_gradient for site in self.sites)
        if population is not None and is_exact and not (record.functions or record.words):
            return fresh + max(step, working_values(population))
        return fresh + step + super().working_values


def loss_formula(objective: Objective) -> Callable[[Tensor], Tensor] | None:
    """Return the recorded `loss` as a function of the weights, unless it is a sample's mean."""
    if isinstance(objective, OnlineObjective) and objective.has_closed_form:
        return lambda weights: objective.evaluate(weights)["loss"]
    return None if isinstance(objective, ExampleObjective) else objective.loss


def online_if_asked(finite: SampledObjective) -> ExampleObjective:
    """Return the objective as it is, or under online SGD that of its population."""
    if not finite.cell.is_online:
        return finite
    return OnlineObjective(finite, finite.population, finite.label_variance)


class FreshBatches:
    """The minibatches of online SGD. It takes the place of `noise.minibatches.Minibatches`.

    Engines train on its `objective`, whose sample holds the examples of a few steps. They are
    overwritten in place, so memory does not grow, and kernels and CUDA graphs need not know.
    """

    def __init__(self, online: OnlineObjective, first_step: int) -> None:
        assert online.sample.draw
        self._draw, self._replicas = online.sample.draw, online.replicas
        self._size, self._steps = online.batch_size, online.steps_at_once
        self._first_held = first_step - first_step % self._steps
        self._held = self._examples_from(self._first_held)
        shape = replace(online.sample.shape, train=self._steps * self._size)
        self.objective = online.on(Sample(shape, lambda: [self._held]))

    def next_refill(self, step: int) -> int:
        """Return the first later step whose examples are not held together with this step's."""
        return step - step % self._steps + self._steps

    def sizes(self, first: int, count: int) -> np.ndarray:
        """Return each step's number of examples."""
        return np.full(count, self._size)

    def rows(self, first: int, count: int) -> np.ndarray:
        """Put the examples of some steps into the sample, and return their numbers there.

        The result is (replica, step, example). The steps must end by the `next_refill`.
        """
        offset = first % self._steps
        assert offset + count <= self._steps
        if first - offset != self._first_held:
            self._first_held = first - offset
            examples = self._examples_from(self._first_held)
            self._held.inputs.copy_(examples.inputs)
            self._held.targets.copy_(examples.targets)
        rows = np.arange(offset * self._size, (offset + count) * self._size, dtype=np.int32)
        return np.tile(rows.reshape(count, self._size), (len(self._replicas), 1, 1))

    def _examples_from(self, step: int) -> Examples:
        steps = range(step, step + self._steps)
        return self._draw(FreshDraws(self._replicas, self._size, steps=steps))
