"""One computation to run for each replica. Many cells, baselines and analyses can share it."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from dropsde.data.source import load_data
from dropsde.engines.base import Engine
from dropsde.engines.batch import State
from dropsde.engines.choice import Placement, engine_of, placed
from dropsde.results.cells import Arrays
from dropsde.runner.recording import Recording
from dropsde.runner.start import Origin, end_of
from dropsde.scenario import Cell
from dropsde.scenario.noise import Noise
from dropsde.scenario.timeline import Timeline

if TYPE_CHECKING:
    from dropsde.runner.task import Task

# Raise this when the same settings give other numbers, so that stored cells are not reused.
NUMERICS_VERSION = 1
# Runs an engine from a state to the end of its batch, with checkpoints and progress.
Simulate = Callable[[Engine, State, Recording], Arrays]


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
        return cls(placed(cell.but(noise=_simplest(cell.noise, cell))))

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
                k: each for k, each in settings["data"].items() if k not in cell.data.layout_keys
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
    if noise.variance == 0 and not noise.correlated:
        return noise.silenced()
    by_default = noise.model_copy(update={"per": "auto"})
    same = noise.at is None and cell.per_example(by_default) == cell.per_example(noise)
    return by_default if same else noise
