"""One computation to run for each replica. Many cells, baselines and analyses can share it."""

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch

from dropsde.data.source import load_data
from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State, masks_of
from dropsde.engines.choice import Placement, engine_of, placed, placed_without_sde
from dropsde.errors import ScenarioError
from dropsde.objectives.base import Objective, build_objective
from dropsde.objectives.measurements import measurements_of
from dropsde.objectives.model import incoming_weights
from dropsde.objectives.optional import RunsModules, working_values
from dropsde.objectives.sample import Shape
from dropsde.results.cells import Arrays
from dropsde.runner.memory import refuse_over_half_the_memory
from dropsde.runner.recording import Recording
from dropsde.runner.start import Origin, check_fit, end_of, go_on
from dropsde.scenario import Cell
from dropsde.scenario.measurements import Measurement
from dropsde.scenario.noise import Noise
from dropsde.scenario.timeline import Timeline
from dropsde.simd.vector import padded

# Raise this when the same settings give other numbers, so that stored cells are not reused.
NUMERICS_VERSION = 1
# Runs an engine from a state to the end of its batch, with checkpoints and progress.
Simulate = Callable[[Engine, State, Recording], Arrays]
T = TypeVar("T")


@dataclass(frozen=True)
class Method(ABC):
    """How a job is computed. Its fields are part of the job's key, unless they are not compared."""

    name: ClassVar[str]
    # The names under which earlier releases stored what this method now computes better.
    former_names: ClassVar[tuple[str, ...]] = ()
    # An experiment may need only the first few replicas.
    most_replicas: ClassVar[int | None] = None

    @property
    def key(self) -> str:
        values = (getattr(self, each.name) for each in fields(self) if each.compare)
        return " ".join(map(str, [self.name, *values]))

    def objection(self, job: "Job") -> str | None:
        """Say why a theory will decline the job, as far as that is known before it runs."""
        return None

    def doubt(self, job: "Job") -> str | None:
        """Say why a theory's numbers will be flagged, as far as the job's settings tell."""
        return None

    @abstractmethod
    def run(self, task: "Task", simulate: Simulate) -> Arrays:
        """Return named arrays of (job, replica, ...)."""


@dataclass(frozen=True)
class Simulation(Method):
    """Train, and record all that the cell measures."""

    name = ""
    draws: ClassVar[int] = 1

    def run(self, task: "Task", simulate: Simulate) -> Arrays:
        batch = task.batch(draws=self.draws)
        state = task.start(batch)
        return simulate(engine_of(batch.cell)(batch), state, Recording(batch)) | end_of(
            batch, state, [job.origin for job in task.jobs]
        )


@dataclass(frozen=True)
class Job:
    """`cell` names its engine and device outright. `variance` adds variance * R to the loss."""

    cell: Cell
    variance: float = 0.0
    method: Method = field(default_factory=Simulation)
    origin: Origin | None = None
    # A baseline takes the sub-steps of its run, so that both have the same solver error.
    substeps: int = 1

    @classmethod
    def noisy(cls, cell: Cell) -> "Job":
        noise = _simplest(cell.noise, cell)
        has_lost_its_memory = cell.noise.correlated and not noise.correlated
        return cls((placed_without_sde if has_lost_its_memory else placed)(cell.but(noise=noise)))

    def by(self, method: Method) -> "Job":
        """Return an experiment on this job's cell."""
        return replace(self, method=method)

    @property
    def placement(self) -> Placement:
        return Placement(self.cell.engine, self.cell.device)

    @cached_property
    def key(self) -> str:
        """The name of the job's files. It holds the engine and the type of the device."""
        return next(iter(self.keys_on([self.placement])))

    def keys_on(
        self, placements: Iterable[Placement], names: Mapping[str, str] | None = None
    ) -> dict[str, Placement]:
        """Return the job's keys on these engines and devices, with its Python objects renamed."""
        return self._keys_with(self.method.key, placements, names or {})

    def former_keys_on(self, placements: list[Placement]) -> list[str]:
        """Return the keys under which an earlier release may have stored what this job replaces."""
        names = self.method.former_names
        return [key for name in names for key in self._keys_with(name, placements, {})]

    def _keys_with(
        self, method: str, placements: Iterable[Placement], names: Mapping[str, str]
    ) -> dict[str, Placement]:
        """Leave defaults out, so that a new setting changes no key."""
        cell = self.cell
        settings: dict[str, Any] = cell.model_dump(mode="json", exclude_defaults=True)
        if cell.precision == "float32":
            del settings["precision"]
        if self.substeps > 1 or cell.mixes_memories:
            substeps = Timeline.of(cell, None, self.substeps).substeps
            settings |= {"substeps": substeps} if substeps > 1 else {}
        if cell.data:
            data = load_data(cell.data)
            own = {
                k: each
                for k, each in settings["data"].items()
                if k not in cell.data.keys_covered_by_checksum
            }
            # Keys of format 1 hold these four, as nulls.
            nulls = dict.fromkeys(["path", "name", "columns", "decimal"])
            settings["data"] = own | nulls | {"checksum": data.checksum}
            if cell.model.keeps_integers:
                settings["data"]["integers"] = getattr(data, "integer_inputs", False)
        for key, file in cell.code_files.items():
            name = "code" if key.startswith("model.") else key
            settings[name] = hashlib.sha256(file.read_bytes()).hexdigest()
        for name, stored_name in names.items():
            settings = json.loads(json.dumps(settings).replace(name, stored_name))
        earlier = [self.origin.key] if self.origin else []
        keys = {}
        for each in placements:
            settings |= {"engine": each.engine, "device": each.device.partition(":")[0]}
            keys[digest([NUMERICS_VERSION, settings, self.variance, method, *earlier])] = each
        return keys


def normalised(cell: Cell) -> Cell:
    """Spell out a cell's length, and drop what makes no difference to any of its jobs."""
    cell = cell.in_real_time().but(start=None)
    if cell.noise.at == cell.model.default_place:
        cell = cell.but(noise=cell.noise.model_copy(update={"at": None}))
    return cell.with_extra_noise(lambda key, noise: noise if noise.variance else None)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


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
        if job.cell.max_norm and not incoming_weights(
            model, torch.empty(1, 1, model.size, device="meta")
        ):
            problem = "this model has no units with incoming weights to limit. Remove it."
            raise ScenarioError(problem, "dynamics.max_norm")
        masks = sum(
            masks_of(site, objective.examples, timeline) * padded(site.place.width)
            for site in objective.sites
        )
        # A correlated mask is held before and after a step, and each has its product.
        working = (working_values(objective) + 4 * masks) * itemsize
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
            objective.remark if isinstance(objective, RunsModules) else "",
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
    if isinstance(objective, RunsModules):
        takes_lone_examples = objective.takes_lone_examples
    else:
        takes_lone_examples = not objective.model.mixes_examples
    if size and (examples % size or size) == 1 and not takes_lone_examples:
        raise ScenarioError(
            f"leaves a batch with one of the {examples:,} training examples, which batch norm "
            "cannot take. Change it.",
            "dynamics.batch_size",
        )
