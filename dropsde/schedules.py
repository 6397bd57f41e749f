"""Schedules: factors that change during a run.

A scenario's `from` and `until` are read into a schedule for the noise's variance, and `warmup` and
`decay` into one for the step size. Schedules are immutable values that compare by content, so jobs
with equal schedules can share a batch.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

# Reading a scenario imports this module, and does not wait for NumPy.
if TYPE_CHECKING:
    import numpy as np

Times = TypeVar("Times", float, "np.ndarray")


class Schedule(Protocol):
    """A factor as a function of time. Under descent, time counts steps."""

    def __call__(self, time: Times) -> Times:
        """Return the factor at one time, or at each of an array of times."""


class Window(NamedTuple):
    """The factor 1 from `start` up to but not including `stop`, and 0 at all other times."""

    start: float = 0.0
    stop: float = math.inf

    def __call__(self, time: Times) -> Times:
        return 1.0 * ((self.start <= time) & (time < self.stop))


@dataclass(frozen=True)
class Warmup:
    """A factor that rises linearly from 1 / `steps` at step 0, and stays at 1 once it is there."""

    steps: int

    def __call__(self, time: Times) -> Times:
        rise = (time + 1) / self.steps
        return rise * (rise < 1) + (rise >= 1)


@dataclass(frozen=True)
class StepDecay:
    """A factor that starts at 1, and is multiplied by `factor` once in `every` steps."""

    factor: float
    every: int

    def __call__(self, time: Times) -> Times:
        return self.factor ** (time // self.every)


@dataclass(frozen=True)
class Product:
    """The product of several schedules. The product of none is always 1."""

    schedules: tuple[Schedule, ...] = ()

    def __call__(self, time: Times) -> Times:
        product = 0.0 * time + 1.0
        for schedule in self.schedules:
            product = product * schedule(time)
        return product


CONSTANT = Product()
