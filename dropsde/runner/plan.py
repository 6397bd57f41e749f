"""Everything that is decided before any work: jobs, schedules, memory and batches."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import psutil
import torch

from dropsde.engines.batch import Batch
from dropsde.engines.choice import choose
from dropsde.errors import ScenarioError
from dropsde.models.base import build_model
from dropsde.results import NOISY
from dropsde.results.cells import CellStore
from dropsde.runner.job import Job, digest
from dropsde.scenario import Scenario
from dropsde.scenario.grid import Index
from dropsde.scenario.schedule import Schedule

# Larger batches are no faster on a CPU, and an interruption would catch more of them unfinished.
CPU_BATCH_BYTES = 2**27
MAX_HESSIAN_PARAMETERS = 256
T = TypeVar("T")


@dataclass(frozen=True)
class Footprint:
    """What one path of a job takes."""

    schedule: Schedule
    parameters: int
    working_bytes: int
    recorded_bytes: int
    extents: dict[str, int]

    @classmethod
    def of(cls, job: Job) -> "Footprint":
        model = build_model(job.cell, [0])
        schedule = Schedule.of(job.cell, model.examples)
        recorded = sum(
            math.prod(model.extents.get(dim, 0) for dim in measurement.dims)
            * (len(schedule.snapshots) if measurement.evolves else 1)
            for measurement in job.cell.model.measurements.values()
        )
        masks = (schedule.examples_per_step or 1) if job.cell.noise_per_example else 1
        working = model.working_values + masks * model.width
        if job.theory:
            # A Hessian takes a copy of the path for each parameter; a large model is declined.
            working *= model.size if model.size <= MAX_HESSIAN_PARAMETERS else 1
        itemsize = model.dtype.itemsize
        return cls(schedule, model.size, working * itemsize, recorded * itemsize, model.extents)


@dataclass(frozen=True)
class Task:
    """One batch to run."""

    jobs: tuple[Job, ...]
    replicas: tuple[int, ...]
    footprint: Footprint

    @property
    def key(self) -> str:
        return digest([[job.key for job in self.jobs], self.replicas])

    @property
    def work(self) -> float:
        """A rough cost, for the progress bar."""
        schedule = self.footprint.schedule
        per_step = self.footprint.parameters * (schedule.examples_per_step or 1)
        return float(len(self.jobs) * len(self.replicas) * schedule.steps * per_step)

    def halves(self) -> list["Task"]:
        """The same work in two batches, or none if it is a single path."""
        if len(self.replicas) > 1:
            return [
                replace(self, replicas=some)
                for some in _chunks(self.replicas, -(-len(self.replicas) // 2))
            ]
        if len(self.jobs) > 1:
            return [
                replace(self, jobs=some) for some in _chunks(self.jobs, -(-len(self.jobs) // 2))
            ]
        return []

    def batch(self) -> Batch:
        cells, variances = [job.cell for job in self.jobs], [job.variance for job in self.jobs]
        return Batch(cells, self.replicas, cells[0].device, variances)


class Plan:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        cells = scenario.cells.items()
        self.jobs: dict[str, dict[Index, Job]] = {
            NOISY: {at: Job.noisy(cell) for at, cell in cells}
        }
        for name in scenario.baselines:
            self.jobs[name] = {at: Job.baseline(name, cell) for at, cell in cells}
        distinct = dict.fromkeys(job for jobs in self.jobs.values() for job in jobs.values())
        self.footprints = {job: Footprint.of(job) for job in distinct}
        self.keys = [job.key for job in distinct]
        self.choices = list(dict.fromkeys(choose(cell) for _, cell in cells))
        self._refuse_what_cannot_fit()

    @property
    def extents(self) -> dict[str, int]:
        """The largest length of each of the measurements' own dimensions."""
        found = (
            pair for footprint in self.footprints.values() for pair in footprint.extents.items()
        )
        return dict(sorted(found))

    @property
    def recorded_bytes(self) -> int:
        # Ragged cells are padded to the largest.
        largest = max(footprint.recorded_bytes for footprint in self.footprints.values())
        stored = len(self.scenario.cells) + sum(
            len(set(self.jobs[name].values())) for name in self.scenario.baselines
        )
        return stored * self.scenario.replicas * largest

    @property
    def working_bytes(self) -> int:
        return max(footprint.working_bytes for footprint in self.footprints.values())

    def tasks(self, store: CellStore) -> list[Task]:
        """Batches for every replica that `store` lacks: first those that it has checkpoints of.

        The rest are cut from a fresh run's batches, so that resuming changes no rounding.
        """
        wanted, by_key = (
            set(range(self.scenario.replicas)),
            {job.key: job for job in self.footprints},
        )
        missing = {job: wanted - store.finished(job.key) for job in self.footprints}
        tasks = []
        for keys, replicas in store.checkpointed():
            jobs = tuple(by_key[key] for key in keys if key in by_key)
            if (
                len(jobs) == len(keys)
                and wanted >= set(replicas)
                and any(missing[job] & set(replicas) for job in jobs)
            ):
                tasks.append(Task(jobs, replicas, self.footprints[jobs[0]]))
                missing |= {job: missing[job] - set(replicas) for job in jobs}
        for task in self.batched(dict.fromkeys(missing, tuple(sorted(wanted)))):
            left = {job: tuple(sorted(missing[job] & set(task.replicas))) for job in task.jobs}
            tasks += [task] if set(left.values()) == {task.replicas} else self.batched(left)
        return tasks

    def batched(self, replicas: Mapping[Job, tuple[int, ...]]) -> list[Task]:
        groups: dict[tuple[Hashable, tuple[int, ...]], list[Job]] = defaultdict(list)
        for job, some in replicas.items():
            groups[self._batch_key(job), some].append(job)
        return [task for (_, some), jobs in groups.items() for task in self._split(jobs, some)]

    def _batch_key(self, job: Job) -> Hashable:
        """Equal for jobs that differ only in their noise levels and their speed."""
        cell = job.cell
        rest = cell.with_dynamics(**{cell.dynamics.speed_key: 1.0}).model_copy(
            update={"noise": None}
        )
        noise = cell.noise.law, cell.noise.correlated, cell.noise_per_example
        return rest, noise, self.footprints[job].schedule, job.variance > 0, job.theory

    def _split(self, jobs: list[Job], replicas: tuple[int, ...]) -> Iterable[Task]:
        footprint, device = self.footprints[jobs[0]], jobs[0].cell.device
        budget = CPU_BATCH_BYTES if device == "cpu" else torch.cuda.mem_get_info(device)[0] // 2
        each = footprint.working_bytes + footprint.recorded_bytes
        paths = max(1, budget // each)
        # Cells share random numbers and data, so replicas are split first; but not so far that
        # every path is saved in a file of its own.
        replicas_at_once = max(1, paths // len(jobs), min(8, paths // 16))
        if (jobs[0].cell.engine, device) == ("fused", "cpu") and paths < 2 * (
            threads := torch.get_num_threads()
        ):
            # A kernel gives each thread whole paths, so even large ones must come several at once.
            paths = max(paths, min(2 * threads, psutil.virtual_memory().total // 8 // each))
            replicas_at_once = max(1, min(threads, paths // len(jobs)))
        for some_replicas in _chunks(replicas, replicas_at_once):
            for some_jobs in _chunks(jobs, paths // len(some_replicas)):
                yield Task(some_jobs, some_replicas, footprint)

    def _refuse_what_cannot_fit(self) -> None:
        limit = psutil.virtual_memory().total // 2
        over = f"over the limit of half this machine's memory ({in_units(limit)})"
        if self.working_bytes > limit:
            need = f"one path needs about {in_units(self.working_bytes)}, {over}."
            raise ScenarioError(f"{need} Reduce its width, dimensions or examples.", "model")
        if self.recorded_bytes > limit:
            need = f"the recordings need {in_units(self.recorded_bytes)}, {over}."
            raise ScenarioError(f"{need} Reduce record.points, replicas or the sweep.", "record")


def in_units(size: float) -> str:
    power = min(4, max(1, int(math.log(size + 1, 999.5))))
    return f"{size / 1000**power:.3g} {' kMGT'[power]}B"


def _chunks(items: Sequence[T], most: int) -> list[tuple[T, ...]]:
    """The fewest near-equal runs of at most `most` items."""
    count = math.ceil(len(items) / most)
    return [
        tuple(items[len(items) * k // count : len(items) * (k + 1) // count]) for k in range(count)
    ]
