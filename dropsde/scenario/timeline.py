"""The steps of a run: how many, how long, and after which ones it is recorded."""

import math
from dataclasses import dataclass
from typing import Any, Self

from dropsde.errors import ScenarioError
from dropsde.scenario.cell import Cell
from dropsde.scenario.dynamics import MAX_DECAY_PER_STEP, MAX_STEPS, Descent, Flow
from dropsde.scenario.record import Record


@dataclass(frozen=True)
class Timeline:
    """Everything is counted in the steps really taken, so sub-steps are steps too.

    `steps`, `duration` and `snapshots` count from the run's own start. That is at `first_step`
    and `first_time` of the clock, which are zero unless the run goes on from an earlier one.
    """

    steps: int
    duration: float
    snapshots: tuple[int, ...]
    substeps: int = 1
    examples_per_step: int | None = None
    decay_factor: float = 1.0
    decay_every: int = 1
    warmup_steps: int = 1
    first_step: int = 0
    first_time: float = 0.0

    @property
    def dt(self) -> float:
        return self.duration / self.steps

    @property
    def times(self) -> list[float]:
        # Dividing whole steps keeps the times equal, to the last bit, with and without sub-steps.
        whole_steps = self.steps // self.substeps
        return [
            self.first_time + step // self.substeps * self.duration / whole_steps
            for step in self.snapshots
        ]

    def step_factors(self, steps: Any) -> Any:
        """Return what warm-up and decay multiply the step size by, at an array of steps."""
        warmup = ((steps + 1) / self.warmup_steps).clip(max=1)
        return self.decay_factor ** (steps // self.decay_every) * warmup

    def step_at(self, time: float) -> float:
        """Return the first step of the clock that starts at or after `time`, or infinity."""
        steps = (time - self.first_time) / self.dt
        return self.first_step + math.ceil(steps - 1e-6) if math.isfinite(steps) else math.inf

    @classmethod
    def of(cls, cell: Cell, examples: int | None, least_substeps: int = 1) -> Self:
        cell = cell.in_real_time()
        if isinstance(flow := cell.dynamics, Flow):
            assert flow.duration
            steps = _pieces(flow.duration, flow.dt)
            rates = [noise.decay_rate for noise in cell.noises.values() if noise.correlated]
            substeps = _pieces(max(rates, default=0) * flow.duration / steps, MAX_DECAY_PER_STEP)
            substeps = max(substeps, least_substeps)
            snapshots = tuple(step * substeps for step in _snapshots(steps, cell.record))
            return cls(steps * substeps, flow.duration, snapshots, substeps, examples)

        descent = cell.dynamics
        assert isinstance(descent, Descent)
        per_step, steps_per_unit = examples, 1
        if examples and descent.batch_size:
            per_step = min(descent.batch_size, examples)
            steps_per_unit = math.ceil(examples / per_step) if descent.epochs else 1
        steps = (descent.epochs or descent.steps or 0) * steps_per_unit
        if steps > MAX_STEPS:
            problem = f"these are {steps:.1e} steps, and the limit is {MAX_STEPS:.0e}. Use fewer."
            raise ScenarioError(problem, f"dynamics.{descent.length_key}")
        return cls(
            steps,
            duration=float(steps),
            snapshots=_snapshots(steps, cell.record),
            examples_per_step=per_step,
            decay_factor=descent.decay.factor if descent.decay else 1.0,
            decay_every=descent.decay.every * steps_per_unit if descent.decay else 1,
            warmup_steps=descent.warmup * steps_per_unit if descent.warmup else 1,
        )


def _pieces(length: float, longest: float) -> int:
    # Rounding must not add a piece: 0.07 / 0.01 is a hair above 7.
    return max(1, math.ceil(length / longest * (1 - 1e-14)))


def _snapshots(steps: int, record: Record) -> tuple[int, ...]:
    if record.spacing == "linear":
        inner = (steps * k / (record.points - 1) for k in range(record.points))
    else:
        inner = (steps ** (k / (record.points - 2)) for k in range(record.points - 2))
    return tuple(sorted({0, steps, *map(round, inner)}))
