"""A batch of jobs to run, and what it will take."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from dropsde.engines.batch import Batch, State, masks_of
from dropsde.errors import ScenarioError
from dropsde.objectives.base import Objective, build_objective
from dropsde.objectives.measurements import measurements_of
from dropsde.objectives.sample import Shape
from dropsde.runner.job import Job, digest
from dropsde.runner.memory import refuse_over_half_the_memory
from dropsde.runner.start import check_fit, go_on
from dropsde.scenario import Cell
from dropsde.scenario.measurements import Measurement
from dropsde.scenario.timeline import Timeline
from dropsde.simd.vector import padded

T = TypeVar("T")


@dataclass(frozen=True)
class Footprint:
    """What one path of a job takes, and what it records."""

    timeline: Timeline
    parameters: int
    working_bytes: int
    recorded_bytes: int
    extents: dict[str, int]
    # Without their functions, which would keep the objective and its data alive.
    measurements: dict[str, Measurement]
    shape: Shape | None
    has_buffers: bool
    remark: str

    @classmethod
    def of(cls, job: Job) -> "Footprint":
        """Work it out, and so refuse before any simulation what could not be run."""
        objective = build_objective(job.cell, [0])
        model, itemsize = objective.model, objective.replicas.dtype.itemsize
        timeline = Timeline.of(job.cell, objective.examples, job.substeps)
        if job.origin:
            timeline = replace(timeline, first_step=job.origin.step, first_time=job.origin.time)
            check_fit(job.origin, objective)
        _refuse_lone_examples(objective)
        if job.cell.max_norm and not model.constrained(
            torch.empty(1, 1, model.size, device="meta")
        ):
            problem = "this model has no units with incoming weights to limit. Remove it."
            raise ScenarioError(problem, "dynamics.max_norm")
        objective.refuse_what_cannot_be_run()
        masks = sum(
            masks_of(site, objective.examples, timeline) * padded(site.place.width)
            for site in objective.sites
        )
        # A correlated mask is held before and after a step, and each has its product.
        working = (objective.working_values + 4 * masks) * itemsize
        refuse_over_half_the_memory(
            working, "one path needs about", "Reduce its width, dimensions or examples.", "model"
        )
        measurements, extents = measurements_of(objective)
        recorded = itemsize * sum(
            math.prod(extents.get(dim, 0) for dim in each.dims)
            * (len(timeline.snapshots) if each.evolves else 1)
            for each in measurements.values()
        )
        described = {name: each.described() for name, each in measurements.items()}
        shape = objective.sample.shape if objective.sample else None
        return cls(
            timeline,
            model.size,
            working,
            recorded,
            extents,
            described,
            shape,
            bool(model.initial_buffers()),
            objective.remark,
        )


@dataclass(frozen=True)
class Task:
    """Jobs that differ only in their noise levels and their speed, for some replicas."""

    jobs: tuple[Job, ...]
    replicas: tuple[int, ...]
    footprint: Footprint

    @property
    def key(self) -> str:
        return batch_key([job.key for job in self.jobs], self.replicas)

    @property
    def work(self) -> float:
        """A rough cost, for the progress bar."""
        timeline = self.footprint.timeline
        per_step = self.footprint.parameters * (timeline.examples_per_step or 1)
        return float(len(self.jobs) * len(self.replicas) * timeline.steps * per_step)

    def halves(self) -> list["Task"]:
        """Return the same work in two batches, or none if it is a single path."""
        for name in ("replicas", "jobs"):
            if len(items := getattr(self, name)) > 1:
                halves: Any = chunks(items, -(-len(items) // 2))
                return [replace(self, **{name: half}) for half in halves]
        return []

    def batch(
        self,
        draws: int = 1,
        timeline: Timeline | None = None,
        change: Callable[[Cell], Cell] | None = None,
    ) -> Batch:
        """Build the batch, of the jobs' cells as `change` leaves them."""
        cells = [change(job.cell) if change else job.cell for job in self.jobs]
        variances, timeline = (
            [job.variance for job in self.jobs],
            timeline or self.footprint.timeline,
        )
        return Batch(cells, self.replicas, cells[0].device, variances, draws, timeline)

    def start(self, batch: Batch) -> State:
        """Return the batch's first state, which may be the last of an earlier run."""
        state = batch.start()
        for position, job in enumerate(self.jobs):
            if job.origin:
                go_on(job.origin, batch, state, position)
        return state


def batch_key(keys: Sequence[str], replicas: Sequence[int]) -> str:
    """Return the name of a batch's checkpoint."""
    return digest([keys, replicas])


def chunks(items: Sequence[T], most: int) -> list[tuple[T, ...]]:
    """Cut `items` into the fewest near-equal runs of at most `most`."""
    count = math.ceil(len(items) / most)
    return [
        tuple(items[len(items) * k // count : len(items) * (k + 1) // count]) for k in range(count)
    ]


def _refuse_lone_examples(objective: Objective) -> None:
    examples = objective.examples or 0
    size = min(examples, objective.cell.batch_size or examples)
    if size and (examples % size or size) == 1 and not objective.model.takes_lone_examples:
        raise ScenarioError(
            f"leaves a batch with one of the {examples:,} training examples, which batch norm "
            "cannot take. Change it.",
            "dynamics.batch_size",
        )
