"""Settings of the shallow ReLU student and its teacher."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from dropsde.errors import ScenarioError
from dropsde.models.student.measurements import MEASUREMENTS
from dropsde.scenario.model import ModelSettings
from dropsde.scenario.settings import Count, Matrix, Number, Positive, Settings


class Teacher(Settings):
    """The teacher's ReLU units, given in one of three ways."""

    alternatives = ("angles", "weights", "units")

    angles: Annotated[tuple[Number, ...], Field(min_length=1)] | None = None
    """The directions of the teacher's unit vectors, in degrees in the first two coordinates."""
    weights: Matrix | None = None
    """The teacher's weights, with a row for each unit."""
    units: Count | None = None
    """The number of random unit vectors, which are the same in all replicas."""

    @property
    def width(self) -> int:
        """The number of the teacher's units."""
        return self.units or len(self.angles or self.weights or ())


class StudentInit(Settings):
    """The student's initial weights: random, or given row by row."""

    alternatives = ("std", "weights")

    std: Positive | None = None
    """The standard deviation of the Gaussian initial weights."""
    weights: Matrix | None = None
    """The initial weights, with a row for each unit, or for each pair if mirrored."""


class StudentTeacher(ModelSettings):
    """A layer of ReLU units, the student, learns the function of a teacher with a few of them."""

    measurements = MEASUREMENTS
    path_variable = "weights"
    weights_variable = "weights"
    headline = ("norm_spread", "regularizer", "loss", "test_loss", "teacher_angle")

    dim: Count = 2
    """The number of inputs."""
    beta: Positive | Literal["sqrt_n"] = "sqrt_n"
    """The scale of the output, which is beta / width times the sum of the units."""
    teacher: Teacher = Teacher(units=3)
    """The network whose outputs the student learns."""
    init: StudentInit = StudentInit(std=0.2)
    """The student's initial weights."""
    mirrored: bool = False
    """Whether half of the units copy the others with negative signs, so the output starts at 0."""
    samples: Count | None = None
    """The size of each replica's training set. Left out, the loss is the population's."""

    @property
    def has_examples(self) -> bool:
        return self.samples is not None

    @property
    def can_draw_examples(self) -> bool:
        return self.samples is None

    @property
    def scale(self) -> float:
        """The value of beta as a number."""
        return math.sqrt(self.width) if self.beta == "sqrt_n" else self.beta

    @property
    def drift_scale(self) -> float:
        return (self.scale / self.width) ** 2

    @property
    def free_units(self) -> int:
        """The number of units with initial weights of their own."""
        return self.width // 2 if self.mirrored else self.width

    @field_validator("beta", mode="wrap")
    @classmethod
    def _read_beta(cls, value: object, read: ValidatorFunctionWrapHandler) -> object:
        """Accept sqrt_n in any case, and give one error for both of the field's types."""
        try:
            return read(value.lower() if isinstance(value, str) else value)
        except ValidationError:
            raise ScenarioError("needs a positive number or sqrt_n.") from None

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        if self.mirrored and self.width % 2:
            raise ScenarioError("mirrored units come in pairs. Use an even width.", "width")
        if self.teacher.angles and self.dim < 2:
            raise ScenarioError("angles need a plane. Give teacher.weights.", "teacher.angles")
        for key, rows in (("teacher", self.teacher.weights), ("init", self.init.weights)):
            if rows and len(rows[0]) != self.dim:
                problem = f"rows have {len(rows[0])} entries but dim is {self.dim}. Change one."
                raise ScenarioError(problem, f"{key}.weights")
        if self.teacher.weights and not all(any(row) for row in self.teacher.weights):
            raise ScenarioError("a row of zeros has no direction. Remove it.", "teacher.weights")
        if self.init.weights and len(self.init.weights) != self.free_units:
            owner = "mirrored pair" if self.mirrored else "unit"
            problem = f"has {len(self.init.weights)} rows. Give {self.free_units}, one per {owner}."
            raise ScenarioError(problem, "init.weights")
        return self
