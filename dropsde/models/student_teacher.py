"""A shallow ReLU student, (beta / n) sum_i (1 + eta_i) relu(w_i . x), and its teacher."""

import math
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from dropsde.models.base import dead_fraction
from dropsde.models.scalar_output import ScalarOutputModel, pick
from dropsde.noise.stream import Purpose, Stream
from dropsde.scenario.student_teacher import StudentTeacher
from dropsde.theory import Bound, relu_kernel
from dropsde.theory.bounds import relu_network_bounds


class StudentTeacherModel(ScalarOutputModel):
    @property
    def settings(self) -> StudentTeacher:
        return cast(StudentTeacher, self.cell.model)

    @property
    def size(self) -> int:
        return self.width * self.settings.dim

    @property
    def examples(self) -> int | None:
        return self.settings.samples

    @property
    def extents(self) -> dict[str, int]:
        return {
            "unit": self.width,
            "dim": self.settings.dim,
            "teacher": self.settings.teacher.width,
        }

    @property
    def working_values(self) -> int:
        dim, teachers = self.settings.dim, self.settings.teacher.width
        per_row = 20 * dim + 4 * teachers + 8 * (self.examples or 0)
        return (self.width + teachers) * per_row + 2 * dim * (self.examples or 0)

    @property
    def roughness(self) -> str | None:
        if self.examples is not None:
            return None
        return (
            "L has no third derivative where rows are parallel; the rate analysis covers this model"
        )

    @cached_property
    def teacher(self) -> Tensor:
        """(teacher, dim). It is the problem itself, so all replicas have the same one."""
        given, dim = self.settings.teacher, self.settings.dim
        if given.weights:
            return self.tensor(given.weights)
        if given.angles:
            angles = np.radians(given.angles)
            in_plane = np.stack([np.cos(angles), np.sin(angles)], axis=1)
            return self.tensor(np.pad(in_plane, ((0, 0), (0, dim - 2))))
        rows = Stream(self.cell.seed, Purpose.TARGET).normal(given.width, dim)
        return self.tensor(rows / np.linalg.norm(rows, axis=1, keepdims=True))

    @cached_property
    def readout(self) -> Tensor:
        """Each unit's fixed output weight. The second half of a mirrored student is negative."""
        readout = np.full(self.width, self.settings.scale / self.width)
        readout[self.settings.free_units :] *= -1
        return self.tensor(readout)

    @cached_property
    def inputs(self) -> Tensor:
        """(replica, example, dim)"""
        shape = self.examples or 0, self.settings.dim
        return self.draw(Purpose.INPUTS, lambda stream: stream.normal(*shape))

    @cached_property
    def labels(self) -> Tensor:
        # Not a matrix product, whose rounding would depend on the number of replicas.
        units = ((self.inputs * row).sum(-1).relu() for row in self.teacher)
        return sum(units, self.tensor(0)) / len(self.teacher)

    def initial_weights(self) -> Tensor:
        init, shape = self.settings.init, (self.settings.free_units, self.settings.dim)
        if init.std is None:
            rows = self.tensor(init.weights).expand(len(self.replicas), -1, -1)
        else:
            rows = self.draw(Purpose.INIT, lambda stream: init.std * stream.normal(*shape))
        return rows.repeat(1, 1 + self.settings.mirrored, 1).flatten(1)

    def population_energies(self, weights: Tensor) -> Tensor:
        return self.readout.square() * self.units(weights).square().sum(-1) / 2

    def gradient(
        self,
        weights: Tensor,
        eta: Tensor,
        rows: Tensor | None = None,
        variance: Tensor | None = None,
    ) -> Tensor:
        if self.examples is not None:
            return super().gradient(weights, eta, rows, variance)
        gradient = relu_kernel.gradient(*self._with_teacher(weights, eta))
        gradient = gradient[..., : self.width, :].flatten(-2)
        if variance is None:
            return gradient
        return gradient + variance[..., None] * self.readout[0].square() * weights

    def constrained(self, weights: Tensor) -> list[Tensor]:
        return [self.units(weights)]

    def measure(self, weights: Tensor, eta: Tensor) -> dict[str, Tensor]:
        norms, directions = relu_kernel.directions(self.units(weights).double())
        norms = norms.squeeze(-1)
        cosines, nearest = (directions @ self._teacher_directions.mT).max(-1)
        angles = cosines.clamp(-1, 1).acos().rad2deg()
        counts = norms.new_zeros((*norms.shape[:-1], len(self.teacher)))
        measured = super().measure(weights, eta) | {
            "weights": self.units(weights),
            "eta": eta[..., 0, :],
            "norm_spread": norms.std(-1, correction=0) / norms.mean(-1),
            # Weighted by norm, because the direction of a vanishing unit does not matter.
            "teacher_angle": (norms * angles).sum(-1) / norms.sum(-1),
            "units_per_teacher": counts.scatter_add_(-1, nearest, (norms > 0).double()),
            "dead_fraction": dead_fraction(self.energies(weights)),
            "displacement": (weights - self._start).norm(dim=-1) / self._start.norm(dim=-1),
        }
        if self.examples is not None:
            measured["test_loss"] = self.population_loss(weights, torch.zeros_like(eta))
        return measured

    def measure_once(self, weights: Tensor) -> dict[str, Tensor]:
        paths = weights.shape[:2]
        measured = super().measure_once(weights)
        measured["teacher_weights"] = self.teacher.expand(*paths, -1, -1)
        if self.examples:
            measured |= {
                "amplitude_sum": (self.units(weights).norm(dim=-1) * self.readout.abs()).sum(-1)
                / 2**0.5,
                "whitened_input_norm": self.inputs.flatten(1).norm(dim=1).expand(paths),
            }
        return measured

    def bounds(self, measured: dict[str, Any]) -> list[Bound]:
        # Under Gaussian inputs the labels have no bound.
        return relu_network_bounds(
            measured, self.width, outputs=1, largest_label=math.inf, symmetric_inputs=True
        )

    def units(self, weights: Tensor) -> Tensor:
        """(..., unit, dim)"""
        return weights.unflatten(-1, (self.width, -1))

    @cached_property
    def _start(self) -> Tensor:
        return self.initial_weights()

    @cached_property
    def _teacher_directions(self) -> Tensor:
        return relu_kernel.directions(self.teacher.double())[1]

    def unit_outputs(self, weights: Tensor, rows: Tensor | None) -> Tensor:
        return (pick(self.inputs, rows) @ self.units(weights).mT).relu() * self.readout

    def population_loss(self, weights: Tensor, eta: Tensor) -> Tensor:
        # A small loss is a difference of large sums, which float32 would drown.
        return relu_kernel.loss(*self._with_teacher(weights.double(), eta.double())).clamp_min(0)

    def _with_teacher(self, weights: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        """The rows and gains of student minus teacher."""
        paths, teachers = weights.shape[:-1], len(self.teacher)
        rows = torch.cat([self.units(weights), self.teacher.expand(*paths, -1, -1)], dim=-2)
        gains = (self.readout * (1 + eta[..., 0, :])).expand(*paths, -1)
        return rows, torch.cat([gains, gains.new_full((*paths, teachers), -1 / teachers)], dim=-1)
