"""The steps of a run: how many there are, how long they are, and which ones are recorded."""

import math
from dataclasses import dataclass, replace
from typing import Self

from dropsde.scenario.cell import Cell
from dropsde.scenario.record import Record
from dropsde.scenario.schedule import Scheduled
from dropsde.schedules import CONSTANT, Curve, Schedule


@dataclass(frozen=True)
class Timeline:
    """A run's grid of steps. Everything counts the steps really taken, so sub-steps are steps too.

    `steps`, `duration` and `snapshots` count from the run's own start. That is at `first_step`
    and `first_time` of the clock, which are zero unless the run goes on from an earlier one.
    """

    steps: int
    duration: float
    # The numbers of steps after which the run is measured, from 0 to `steps`.
    snapshots: tuple[int, ...]
    # Into how many steps each of the scenario's own is cut, so that fast noise is resolved.
    substeps: int = 1
    examples_per_step: int | None = None
    # What warm-up and decay multiply the step size by, at each step of the clock.
    step_factors: Schedule = CONSTANT
    first_step: int = 0
    first_time: float = 0.0
    # The duration that schedules span by default. It stays if an experiment shortens the run.
    full_duration: float = 0.0

    @classmethod
    def of(cls, cell: Cell, examples: int | None, least_substeps: int = 1) -> Self:
        """Return the timeline of a cell whose training set has so many `examples`, if any."""
        dynamics = cell.in_real_time().dynamics
        steps, duration = dynamics.steps_and_duration(examples)
        fastest = max(cell.decay_rates.values(), default=0.0)
        substeps = max(dynamics.substeps(fastest), least_substeps)
        return cls(
            steps * substeps,
            duration,
            tuple(step * substeps for step in _snapshots(steps, cell.record)),
            substeps,
            cell.batch_size if cell.is_online else dynamics.examples_per_step(examples),
            dynamics.step_schedule(examples),
            full_duration=duration,
        )

    @property
    def dt(self) -> float:
        """The length of a step. Under descent it is 1."""
        return self.duration / self.steps

    @property
    def times(self) -> list[float]:
        """The clock's time at each snapshot."""
        # Dividing whole steps keeps the times equal, to the last bit, with and without sub-steps.
        whole_steps = self.steps // self.substeps
        return [
            self.first_time + step // self.substeps * self.duration / whole_steps
            for step in self.snapshots
        ]

    def step_at(self, time: float) -> float:
        """Return the first step of the clock that starts at or after `time`, or infinity."""
        steps = (time - self.first_time) / self.dt
        return self.first_step + math.ceil(steps - 1e-6) if math.isfinite(steps) else math.inf

    def in_time(self, scheduled: Scheduled) -> Curve:
        """Return a schedule as a function of the clock's time."""
        last_time = self.first_time + (self.full_duration or self.duration)
        return scheduled.over(self.first_time, last_time)

    def in_steps(self, scheduled: Scheduled, pieces: int = 1) -> Curve:
        """Return a schedule as a function of the clock's step, or of groups of so many steps."""
        curve = self.in_time(scheduled)
        steps = [self.first_step + (time - self.first_time) / self.dt for time in curve.times]
        # Rounding must not put off a jump by a whole step.
        steps = [round(step) if abs(step - round(step)) < 1e-6 else step for step in steps]
        return replace(curve, times=tuple(step / pieces for step in steps))


def _snapshots(steps: int, record: Record) -> tuple[int, ...]:
    """Spread the snapshots over whole steps, evenly or geometrically, with both ends."""
    if record.spacing == "linear":
        inner = (steps * k / (record.points - 1) for k in range(record.points))
    else:
        inner = (steps ** (k / (record.points - 2)) for k in range(record.points - 2))
    return tuple(sorted({0, steps, *map(round, inner)}))
