"""A shallow ReLU student, its teacher, and its loss on the population and on a finite sample."""

import copy
import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dropsde.models.student.settings import StudentTeacher
from dropsde.noise.example_draws import ExampleDraws
from dropsde.noise.stream import Purpose, Replicas, Stream
from dropsde.objectives.base import Objective
from dropsde.objectives.examples import SampledObjective
from dropsde.objectives.formula import FormulaObjective
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.online import drawn_sample, online_if_asked
from dropsde.objectives.places import UNITS
from dropsde.objectives.sample import Examples, Shape
from dropsde.objectives.sites import Pass
from dropsde.scenario import Cell
from dropsde.theory import Bound, relu_kernel
from dropsde.theory.bounds import relu_network_bounds


class Student(Model):
    """The network (beta / n) sum_i relu(w_i . x), of which only the n rows w_i are trained.

    It also holds the teacher, whose output is the mean of its own ReLU units.
    """

    settings: StudentTeacher

    @property
    def layout(self) -> dict[str, tuple[int, ...]]:
        return {"w": (self.width, self.settings.dim)}

    @property
    def extents(self) -> dict[str, int]:
        teachers = self.settings.teacher.width
        return {"unit": self.width, "dim": self.settings.dim, "teacher": teachers}

    @cached_property
    def teacher(self) -> Tensor:
        """The teacher's rows (teacher, dim). They define the task, so all replicas have the
        same.
        """
        teacher, dim, tensor = self.settings.teacher, self.settings.dim, self.replicas.tensor
        if teacher.weights:
            return tensor(teacher.weights)
        if teacher.angles:
            angles = np.radians(teacher.angles)
            in_plane = np.stack([np.cos(angles), np.sin(angles)], axis=1)
            return tensor(np.pad(in_plane, ((0, 0), (0, dim - 2))))
        rows = Stream(self.replicas.seed, Purpose.TARGET).normal(teacher.width, dim)
        return tensor(rows / np.linalg.norm(rows, axis=1, keepdims=True))

    @cached_property
    def rays(self) -> Tensor:
        """The teacher's rows as unit vectors, in float64."""
        return relu_kernel.directions(self.teacher.double())[1]

    @cached_property
    def gains(self) -> Tensor:
        """The fixed output weights (unit). Those of a mirrored student's second half are
        negative.
        """
        gains = np.full(self.width, self.settings.scale / self.width)
        gains[self.settings.free_units :] *= -1
        return self.replicas.tensor(gains)

    @cached_property
    def start(self) -> Tensor:
        """The initial weights (replica, parameter), from which the displacement is measured."""
        return self.initial_weights()

    def initial_weights(self) -> Tensor:
        init, shape = self.settings.init, (self.settings.free_units, self.settings.dim)
        if init.std is None:
            rows = self.replicas.tensor(init.weights).expand(len(self.replicas), -1, -1)
        else:
            rows = self.replicas.draw(Purpose.INIT, lambda stream: init.std * stream.normal(*shape))
        return rows.repeat(1, 1 + self.settings.mirrored, 1).flatten(1)

    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        return visit(UNITS, (inputs @ tensors["w"].mT).relu() * self.gains).sum(-1, keepdim=True)

    def absorbing(self, place: str) -> dict[str, float]:
        return {"w": 1}

    def constrained(self, weights: Tensor) -> list[Tensor]:
        return [self.units(weights)]

    def units(self, weights: Tensor) -> Tensor:
        """View flat weights as (..., unit, dim)."""
        return weights.unflatten(-1, (self.width, -1))

    def directions(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the units' norms (..., unit) and unit vectors (..., unit, dim), in float64."""
        norms, directions = relu_kernel.directions(self.units(weights).double())
        return norms.squeeze(-1), directions


class StudentPopulation(FormulaObjective):
    """The exact squared loss under standard Gaussian inputs, by the formulas of `relu_kernel`."""

    model: Student
    # Only a mirrored student, standing in as its own teacher, has units that count negatively.
    teacher_signs: Tensor | None = None
    roughness = (
        "L has no third derivative where rows are parallel; the rate analysis covers this model"
    )

    @property
    def working_values(self) -> int:
        dim, teachers = self.model.settings.dim, self.model.settings.teacher.width
        return (self.model.width + teachers) * (20 * dim + 4 * teachers)

    @property
    def step_operations(self) -> int:
        settings = self.model.settings
        return 4 * settings.dim * (self.model.width + settings.teacher.width) ** 2

    def value(self, weights: Tensor, eta: Tensor) -> Tensor:
        # A small loss is a difference of large sums, which float32 would drown.
        return relu_kernel.loss(*self._with_teacher(weights.double(), eta.double())).clamp_min(0)

    def energies(self, weights: Tensor) -> Tensor:
        """Return each unit's share of R, which is a^2 |w_i|^2 / 2 for the output weight a."""
        return self.model.gains.square() * self.model.units(weights).square().sum(-1) / 2

    def derivative(self, weights: Tensor, eta: Tensor, variance: Tensor | None) -> Tensor:
        gradient = relu_kernel.gradient(*self._with_teacher(weights, eta))
        gradient = gradient[..., : self.model.width, :].flatten(-2)
        if variance is None:
            return gradient
        return gradient + variance[..., None] * self.model.gains[0].square() * weights

    def fitted_by(self, weights: Tensor, most_examples: int) -> Objective:
        """Return the objective in which the student with these weights is its own teacher."""
        model = copy.copy(self.model)
        # The teacher is the mean of its units, and a ReLU passes a positive factor through.
        model.teacher = model.units(weights)[0, 0] * (model.width * model.gains.abs())[:, None]
        fitted = StudentPopulation(self.cell, model)
        fitted.teacher_signs = model.gains.sign()
        return fitted

    def _with_teacher(self, weights: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        """Write the student minus the teacher as one sum of ReLU units.

        Return its rows (cell, replica, row, dim) and their gains (cell, replica, row).
        """
        model, paths, teachers = self.model, weights.shape[:-1], len(self.model.teacher)
        rows = torch.cat([model.units(weights), model.teacher.expand(*paths, -1, -1)], dim=-2)
        gains = (model.gains * (1 + eta[..., 0, :])).expand(*paths, -1)
        teacher_gains = gains.new_full((*paths, teachers), -1 / teachers)
        if self.teacher_signs is not None:
            teacher_gains = teacher_gains * self.teacher_signs
        return rows, torch.cat([gains, teacher_gains], dim=-1)


class StudentSample(SampledObjective):
    """The squared loss on each replica's training set. The test loss is the population's."""

    def bounds(self, measured: dict[str, Any]) -> list[Bound]:
        # Under Gaussian inputs the labels have no bound.
        return relu_network_bounds(
            measured, self.model.width, outputs=1, largest_label=math.inf, symmetric_inputs=True
        )


def objective(cell: Cell, replicas: Replicas, data: None) -> Objective:
    """Return the population loss, or that on Gaussian inputs, which are a sample or fresh."""
    model = Student(cell.model, replicas)
    population, count, dim = (
        StudentPopulation(cell, model),
        model.settings.samples,
        model.settings.dim,
    )
    if not (count or cell.is_online):
        return population

    def examples(draws: ExampleDraws) -> Examples:
        inputs = draws.normal_tensor(Purpose.INPUTS, dim)
        # Not a matrix product, whose rounding would depend on the number of replicas.
        units = ((inputs * row).sum(-1).relu() for row in model.teacher)
        labels = sum(units, replicas.tensor(0)) / len(model.teacher)
        return Examples(inputs, labels[..., None])

    sample = drawn_sample(cell, replicas, Shape((dim,), 1, count or 0), examples)
    return online_if_asked(StudentSample(population, sample))
