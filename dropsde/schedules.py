"""Schedules: numbers that change during a run.

A scenario's {schedule: VALUES} is read into a `Curve`. `from` and `until` become a factor of the
noise's variance, and `warmup` and `decay` one of the step size. Schedules are immutable values that
compare by content.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

# Reading a scenario imports this module, and does not wait for NumPy.
if TYPE_CHECKING:
    import numpy as np

Times = TypeVar("Times", float, "np.ndarray")
# How far a `StepTable` looks ahead: in steps, and in steps times cells.
_STEPS_AHEAD, _VALUES_AHEAD = 2**11, 2**18


class Schedule(Protocol):
    """A number as a function of time. Under descent, time counts steps."""

    def __call__(self, time: Times) -> Times:
        """Return the number at one time, or at each of an array of times."""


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


@dataclass(frozen=True)
class Constant:
    """The same number at all times."""

    value: float

    def __call__(self, time: Times) -> Times:
        return 0.0 * time + self.value


@dataclass(frozen=True)
class Mapped:
    """A function of another schedule's value, such as the variance that a scheduled p gives."""

    function: Callable[..., Any]
    schedule: Schedule

    def __call__(self, time: Times) -> Times:
        return self.function(self.schedule(time))


@dataclass(frozen=True)
class Curve:
    """A number that has the `values` at the rising `times`, and is held before and after them.

    From a value a to the next one b, with s the share of the time between them that has passed:

        linear   a + (b - a) s              cosine   b + (a - b) (1 + cos(pi s)) / 2
        step     a                          log      a (b / a)^s
    """

    times: tuple[float, ...]
    values: tuple[float, ...]
    shape: str = "linear"

    def __call__(self, time: Times) -> Times:
        import numpy as np

        piece, share = self._locate(time)
        a, b = np.take(self.values, piece), np.take(self.values, piece + 1)
        if self.shape == "linear":
            between = a + (b - a) * share
        elif self.shape == "cosine":
            between = a + (b - a) * np.sin(np.pi / 2 * share) ** 2
        else:
            between = a * (b / a) ** share if self.shape == "log" else a
        return cast(Times, np.where(time >= self.times[-1], b, between)[()])

    def integral(self, time: Times) -> Times:
        """Return the exact integral from the first of the `times` to `time`."""
        import numpy as np

        times, values = np.array(self.times), np.array(self.values)
        widths = np.diff(times)
        whole_pieces = widths * self._area(values[:-1], values[1:], np.ones(len(widths)))
        piece, share = self._locate(time)
        within = widths[piece] * self._area(values[piece], values[piece + 1], share)
        before = values[0] * np.minimum(time - times[0], 0)
        after = values[-1] * np.maximum(time - times[-1], 0)
        return before + np.append(0, whole_pieces.cumsum())[piece] + within + after

    @property
    def changes(self) -> list[tuple[float, float]]:
        """The start and the end of each change of the value. A jump starts and ends at once."""
        return [
            (end if self.shape == "step" else start, end)
            for (start, end), (a, b) in zip(
                pairwise(self.times), pairwise(self.values), strict=True
            )
            if a != b
        ]

    def _locate(self, time: Times) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of the piece that `time` lies in, and the share of it that is past."""
        import numpy as np

        times = np.array(self.times)
        piece = np.asarray(np.searchsorted(times[1:-1], time, side="right"))
        width = times[piece + 1] - times[piece]
        return piece, np.clip(time - times[piece], 0, width) / np.maximum(width, 1e-300)

    def _area(self, a: np.ndarray, b: np.ndarray, share: np.ndarray) -> np.ndarray:
        """Return the integral over s, from 0 to `share`, of the way from a to b."""
        import numpy as np

        if self.shape == "linear":
            return share * (a + (b - a) * share / 2)
        if self.shape == "cosine":
            return (a + b) / 2 * share + (a - b) * np.sin(np.pi * share) / (2 * np.pi)
        if self.shape == "log":
            growth = np.where(a == b, 1e-100, np.log(b / a))
            return a * np.expm1(growth * share) / growth
        return a * share


def quadrature(start: float, stop: float, corners: Sequence[float]) -> tuple[np.ndarray, ...]:
    """Return times and weights that integrate a function which is smooth between its `corners`."""
    import numpy as np

    edges = np.unique(np.clip([start, stop, *corners], start, stop))
    nodes, weights = np.polynomial.legendre.leggauss(48)
    half_widths = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half_widths * (1 + nodes)).ravel(), (half_widths * weights).ravel()


class StepTable:
    """One function of the step for each cell of a batch, evaluated many steps ahead.

    Engines ask for a few steps at a time, and a NumPy call for each cell would then cost as much as
    the steps do. Each function maps an array of steps to an array (step, ...).
    """

    def __init__(self, functions: Sequence[Callable[[np.ndarray], np.ndarray]]) -> None:
        self._functions = functions
        self._first = self._stop = 0

    def __call__(self, first: int, count: int) -> np.ndarray:
        """Return the values of `count` steps from `first`, as (step, ..., cell)."""
        import numpy as np

        if not self._first <= first < first + count <= self._stop:
            ahead = min(_STEPS_AHEAD, _VALUES_AHEAD // len(self._functions))
            self._first, self._stop = first, first + max(count, ahead)
            steps = np.arange(self._first, self._stop, dtype=float)
            self._values = np.stack([function(steps) for function in self._functions], axis=-1)
        return self._values[first - self._first :][:count]
