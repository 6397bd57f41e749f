"""Jobs, the units of work, and tasks, the batches in which they run.

A job is one computation for each replica: a cell's noisy run, a baseline, or an experiment of an
analysis. Equal jobs run once, however many cells ask for them. A task is several similar jobs for
some replicas, which advance together.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, reduce
from operator import getitem
from typing import ClassVar, TypeVar

import torch

from dropsde.data.source import load_data
from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State, masks_of
from dropsde.engines.choice import Placement, engine_of, placed, placed_without_sde
from dropsde.engines.passes import Passes
from dropsde.errors import ScenarioError
from dropsde.files import checksum_of, checksum_of_json
from dropsde.objectives.base import Objective, build_objective
from dropsde.objectives.measurements import measurements_of, values_for_requests
from dropsde.objectives.model import incoming_weights
from dropsde.objectives.online import OnlineObjective
from dropsde.objectives.optional import RunsModules, working_values
from dropsde.objectives.sample import Shape
from dropsde.results.cells import KEY_LENGTH, Arrays
from dropsde.runner.recording import Recording
from dropsde.runner.start import StartingPoint, check_fit, end_of, go_on
from dropsde.runtime.memory import refuse_over_half_the_memory
from dropsde.scenario import Cell
from dropsde.scenario.measurements import Measurement
from dropsde.scenario.noise import Noise
from dropsde.scenario.timeline import Timeline
from dropsde.simd.vector import padded
from dropsde.version import NUMERICS_VERSION

# Runs an engine from a state to the end of its batch, with checkpoints and progress.
Simulate = Callable[[Engine, State, Recording], Arrays]
T = TypeVar("T")


@dataclass(frozen=True)
class Method(ABC):
    """How a job is computed: by training, by a theory, or by an experiment.

    Its name and its compared fields are part of the job's key.
    """

    name: ClassVar[str]
    # An experiment may need only the first few replicas.
    most_replicas: ClassVar[int | None] = None
    # Why its paths may diverge at any step size, if they may, in sentences for the user.
    why_it_diverges: ClassVar[str] = ""

    @property
    def key(self) -> str:
        values = (getattr(self, setting.name) for setting in fields(self) if setting.compare)
        return " ".join(map(str, [self.name, *values]))

    def passes(self, cell: Cell) -> Passes:
        """Return the passes that make up the gradient of each step."""
        return Passes(cell.dynamics.draws)

    def objection(self, job: "Job") -> str | None:
        """Say why a theory will decline the job, as far as that is known before it runs."""
        return None

    def doubt(self, job: "Job") -> str | None:
        """Say why a theory's numbers will be flagged, as far as the job's settings tell."""
        return None

    @abstractmethod
    def run(self, task: "Task", simulate: Simulate) -> Arrays:
        """Compute a task, and return named arrays, each (job, replica, ...)."""


@dataclass(frozen=True)
class Simulation(Method):
    """Train, and record all that the cell measures."""

    name = ""

    def run(self, task: "Task", simulate: Simulate) -> Arrays:
        batch = task.batch()
        state = task.start(batch)
        recordings = simulate(engine_of(batch.cell)(batch), state, Recording(batch))
        return recordings | end_of(batch, state, [job.origin for job in task.jobs])


@dataclass(frozen=True)
class Job:
    """One computation for each replica. Its `cell` names an engine and a device, never `auto`."""

    cell: Cell
    # This times R is added to the loss, as the baseline `averaged` needs.
    variance: float = 0.0
    method: Method = field(default_factory=Simulation)
    # Where the paths go on from, if the cell has `start`.
    origin: StartingPoint | None = None
    # A baseline takes the sub-steps of its run, so that both have the same solver error.
    substeps: int = 1
    # Tells apart the jobs of one plan that would share a key, as in a comparison of engines.
    variant: int = 0

    @classmethod
    def noisy(cls, cell: Cell) -> "Job":
        """Return the job that trains a cell under its own noise."""
        noise = _simplest(cell.noise, cell)
        if noise.is_none and cell.extra_noise is None:
            cell = cell.with_dynamics(draws=1)
        has_lost_its_memory = cell.noise.correlated and not noise.correlated
        return cls((placed_without_sde if has_lost_its_memory else placed)(cell.but(noise=noise)))

    def by(self, method: Method) -> "Job":
        """Return the job that applies another method to the same cell, such as an experiment."""
        return replace(self, method=method)

    @property
    def placement(self) -> Placement:
        return Placement(self.cell.engine, self.cell.device)

    @cached_property
    def key(self) -> str:
        """A hash of all that decides the job's numbers, under which its paths are stored.

        Engines and devices agree up to rounding, so they are left out. So are defaults, in order
        that a new setting changes no key. Data and code count by their contents, and not by where
        their files lie.
        """
        cell = self.cell
        settings = cell.model_dump(mode="json", exclude_defaults=True, exclude={"engine", "device"})
        if cell.data:
            data, unused = load_data(cell.data), cell.data.keys_covered_by_checksum
            block = {name: value for name, value in settings["data"].items() if name not in unused}
            settings["data"] = block | {"checksum": data.checksum}
            if cell.model.keeps_integers:
                settings["data"]["integers"] = getattr(data, "integer_inputs", False)
        for dotted_key, file in cell.code_files.items():
            *parents, name = dotted_key.split(".")
            block = reduce(getitem, parents, settings)
            block[name] = block[name].replace(str(file), checksum_of([file.read_bytes()]))
        origin = self.origin and self.origin.key
        parts = [settings, self.variance, self.method.key, origin, self.substeps, self.variant]
        return checksum_of_json([NUMERICS_VERSION, *parts])[:KEY_LENGTH]


def normalised(cell: Cell) -> Cell:
    """Spell out a cell's length, and drop what makes no difference to any of its jobs."""
    cell = cell.in_real_time().but(start=None)
    if cell.noise.at == cell.model.default_place:
        cell = cell.but(noise=cell.noise.model_copy(update={"at": None}))
    return cell.with_extra_noise(lambda key, noise: noise if noise.variance else None)


def _simplest(noise: Noise, cell: Cell) -> Noise:
    """Return the plainest way to write a noise, so that equal runs are one job."""
    # A correlated noise of variance 0 keeps its kind, to share a batch with the stronger ones of
    # its sweep. It cannot where its gamma makes those take sub-steps.
    if noise.variance == 0 and (
        not noise.correlated or cell.dynamics.substeps(noise.decay_rate) > 1
    ):
        return noise.silenced()
    by_default = noise.model_copy(update={"per": "auto"})
    same = noise.at is None and cell.per_example(by_default) == cell.per_example(noise)
    return by_default if same else noise


@dataclass(frozen=True)
class Footprint:
    """What one path of a job costs in steps and memory, and what it records."""

    timeline: Timeline
    parameters: int
    working_bytes: int
    recorded_bytes: int
    # The length of each of the measurements' own dimensions.
    extents: dict[str, int]
    # Without their functions, which would keep the objective and its data alive.
    measurements: dict[str, Measurement]
    # The sizes of the training data, if the model has any.
    shape: Shape | None
    has_buffers: bool
    # What the plan says about how a module, or online SGD, is run.
    remark: str

    @classmethod
    def of(cls, job: Job) -> "Footprint":
        """Build the job's objective to find this out, and refuse a job that could not be run."""
        objective = build_objective(job.cell, [0])
        model, itemsize = objective.model, objective.replicas.dtype.itemsize
        timeline = Timeline.of(job.cell, objective.examples, job.substeps)
        if job.origin:
            timeline = replace(timeline, first_step=job.origin.step, first_time=job.origin.time)
            check_fit(job.origin, objective)
        _refuse_lone_examples(objective)
        if job.cell.max_norm and not incoming_weights(
            model, torch.empty(1, 1, model.size, device="meta")
        ):
            problem = "this model has no units with incoming weights to limit. Remove it."
            raise ScenarioError(problem, "dynamics.max_norm")
        # A correlated mask is held before and after a step, and each has its product. A moving sum
        # also holds a step of normals for each of its lags.
        noise_values = job.method.passes(job.cell).copies * sum(
            (4 + len(job.cell.noises[site.key].correlations))
            * masks_of(site, objective.examples, timeline)
            * padded(site.place.width)
            for site in objective.sites
        )
        values = working_values(objective) + values_for_requests(objective) + noise_values
        working = values * itemsize
        refuse_over_half_the_memory(
            working, "one path needs about", "Reduce its width, dimensions or examples.", "model"
        )
        measurements, extents = measurements_of(objective)
        recorded = itemsize * sum(
            math.prod(extents.get(dim, 0) for dim in measurement.dims)
            * (len(timeline.snapshots) if measurement.evolves else 1)
            for measurement in measurements.values()
        )
        described = {name: measurement.described() for name, measurement in measurements.items()}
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
            objective.remark if isinstance(objective, RunsModules | OnlineObjective) else "",
        )


@dataclass(frozen=True)
class Task:
    """A batch to run: some replicas of jobs that differ only in noise levels and speed."""

    jobs: tuple[Job, ...]
    replicas: tuple[int, ...]
    footprint: Footprint

    @property
    def keys(self) -> list[str]:
        return [job.key for job in self.jobs]

    @property
    def paths(self) -> int:
        return len(self.jobs) * len(self.replicas)

    @property
    def work(self) -> float:
        """A rough cost, for the progress bar."""
        timeline = self.footprint.timeline
        per_step = self.footprint.parameters * (timeline.examples_per_step or 1)
        return float(self.paths * timeline.steps * per_step)

    def halves(self) -> list["Task"]:
        """Return the same work in two batches, or none if it is a single path."""
        if len(self.replicas) > 1:
            halves = chunks(self.replicas, math.ceil(len(self.replicas) / 2))
            return [replace(self, replicas=half) for half in halves]
        if len(self.jobs) > 1:
            return [
                replace(self, jobs=half)
                for half in chunks(self.jobs, math.ceil(len(self.jobs) / 2))
            ]
        return []

    def batch(
        self,
        timeline: Timeline | None = None,
        change: Callable[[Cell], Cell] | None = None,
    ) -> Batch:
        """Build the batch that an engine advances. `change` is applied to each job's cell first."""
        cells = [change(job.cell) if change else job.cell for job in self.jobs]
        variances = [job.variance for job in self.jobs]
        timeline = timeline or self.footprint.timeline
        passes = self.jobs[0].method.passes(cells[0])
        return Batch(cells, self.replicas, cells[0].device, variances, passes, timeline)

    def start(self, batch: Batch) -> State:
        """Return the batch's first state, which may be the last of an earlier run."""
        state = batch.start()
        for position, job in enumerate(self.jobs):
            if job.origin:
                go_on(job.origin, batch, state, position)
        return state


def chunks(items: Sequence[T], most: int) -> list[tuple[T, ...]]:
    """Cut `items` into the fewest near-equal runs of at most `most`."""
    count = math.ceil(len(items) / most)
    return [
        tuple(items[len(items) * k // count : len(items) * (k + 1) // count]) for k in range(count)
    ]


def _refuse_lone_examples(objective: Objective) -> None:
    """Refuse a batch size that would hand batch norm a single example."""
    examples = objective.examples or 0
    size = min(examples, objective.cell.batch_size or examples)
    if isinstance(objective, OnlineObjective):
        examples = size = objective.batch_size
    if isinstance(objective, RunsModules):
        takes_lone_examples = objective.takes_lone_examples
    else:
        takes_lone_examples = not objective.model.mixes_examples
    if size and (examples % size or size) == 1 and not takes_lone_examples:
        which = f"one of the {examples:,} training examples" if examples > 1 else "one example"
        raise ScenarioError(
            f"leaves a batch with {which}, which batch norm cannot take. Change it.",
            "dynamics.batch_size",
        )
