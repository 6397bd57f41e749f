"""Everything that is decided before any work: jobs, schedules, memory and batches."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

import psutil
import torch

from dropsde.data.source import load_data
from dropsde.engines.choice import choose, engine_of
from dropsde.errors import ScenarioError
from dropsde.measurements import Measurement
from dropsde.registry import BASELINES
from dropsde.results import NOISY
from dropsde.results.cells import CellStore
from dropsde.runner.job import Job, normalised
from dropsde.runner.start import origins_of
from dropsde.runner.task import Footprint, Task, chunks, refuse_over_half_the_memory
from dropsde.scenario import Scenario
from dropsde.scenario.grid import Index

# Larger batches are no faster on a CPU, and an interruption would catch more of them unfinished.
CPU_BATCH_BYTES = 2**27


class Plan:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        cells = {at: normalised(cell) for at, cell in scenario.cells.items()}
        makers = {NOISY: Job.noisy} | {name: BASELINES[name] for name in scenario.baselines}
        origins = origins_of(scenario, list(makers))
        self.jobs: dict[str, dict[Index, Job]] = {
            role: {
                at: replace(make(cell), origin=origins.get((role, at)))
                for at, cell in cells.items()
            }
            for role, make in makers.items()
        }
        distinct = dict.fromkeys(job for jobs in self.jobs.values() for job in jobs.values())
        self.footprints = {job: Footprint.of(job) for job in distinct}
        self._examined = {(job.cell, job.origin): each for job, each in self.footprints.items()}
        self.keys = [job.key for job in distinct]
        self.former_keys = [key for job in distinct for key in job.former_keys]
        self.choices = list(dict.fromkeys(map(choose, cells.values())))
        sources = list(dict.fromkeys(cell.data for cell in cells.values() if cell.data))
        self.data_read = " ".join(dict.fromkeys(load_data(each).describe() for each in sources[:3]))
        self.measurements = self._all_measurements()
        remedy = "Reduce record.points, replicas or the sweep."
        refuse_over_half_the_memory(self.recorded_bytes, "the recordings need", remedy, "record")

    @property
    def extents(self) -> dict[str, int]:
        """The largest length of each of the measurements' own dimensions."""
        return dict(
            sorted(pair for each in self.footprints.values() for pair in each.extents.items())
        )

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

    def footprint(self, job: Job) -> Footprint:
        """Return a job's footprint. An experiment has that of the run which it examines."""
        return self.footprints.get(job) or self._examined[job.cell, job.origin]

    def replicas_of(self, job: Job) -> tuple[int, ...]:
        return tuple(range(self.scenario.replicas)[: job.method.most_replicas])

    def tasks(self, store: CellStore, jobs: Iterable[Job] | None = None) -> list[Task]:
        """Return batches for every replica that `store` lacks, of these jobs or of the plan's own.

        Those with a checkpoint come first. The rest are cut from a fresh run's batches, so that
        resuming changes no rounding.
        """
        wanted = {job: self.replicas_of(job) for job in (self.footprints if jobs is None else jobs)}
        by_key = {job.key: job for job in wanted}
        missing = {job: set(replicas) - store.finished(job.key) for job, replicas in wanted.items()}
        tasks = []
        for keys, replicas in store.checkpointed():
            members = tuple(by_key[key] for key in keys if key in by_key)
            if (
                len(members) == len(keys)
                and set(wanted[members[0]]) >= set(replicas)
                and any(missing[job] & set(replicas) for job in members)
            ):
                tasks.append(Task(members, replicas, self.footprint(members[0])))
                missing |= {job: missing[job] - set(replicas) for job in members}
        for task in self.batched(wanted):
            left = {job: tuple(sorted(missing[job] & set(task.replicas))) for job in task.jobs}
            tasks += [task] if set(left.values()) == {task.replicas} else self.batched(left)
        return tasks

    def batched(self, replicas: Mapping[Job, tuple[int, ...]]) -> list[Task]:
        groups: dict[tuple[Hashable, tuple[int, ...]], list[Job]] = defaultdict(list)
        for job, some in replicas.items():
            groups[self._batch_key(job), some].append(job)
        return [task for (_, some), jobs in groups.items() for task in self._split(jobs, some)]

    def _batch_key(self, job: Job) -> Hashable:
        """Return a value that is equal for jobs that differ only in noise levels and speed."""
        cell = job.cell
        rest = cell.with_dynamics(**{cell.dynamics.speed_key: 1.0}).but(
            noise=None, extra_noise=None
        )
        noises = tuple(
            (key, noise.law, noise.correlated, *noise.placement.values())
            for key, noise in cell.noises.items()
        )
        return rest, noises, self.footprint(job).schedule, job.variance > 0, job.method

    def _split(self, jobs: list[Job], replicas: tuple[int, ...]) -> Iterable[Task]:
        footprint, cell = self.footprint(jobs[0]), jobs[0].cell
        on_cpu, threads = cell.device == "cpu", torch.get_num_threads()
        budget = CPU_BATCH_BYTES if on_cpu else torch.cuda.mem_get_info(cell.device)[0] // 2
        each = footprint.working_bytes + footprint.recorded_bytes
        paths = max(1, budget // each)
        # Cells share random numbers and data, so replicas are split first; but not so far that
        # every path is saved in a file of its own.
        replicas_at_once = max(1, paths // len(jobs), min(8, paths // 16))
        if on_cpu and engine_of(cell).is_fused and paths < 2 * threads:
            # A kernel gives each thread whole paths, so even large ones must come several at once.
            paths = max(paths, min(2 * threads, psutil.virtual_memory().total // 8 // each))
            replicas_at_once = max(1, min(threads, paths // len(jobs)))
        for some_replicas in chunks(replicas, replicas_at_once):
            for some_jobs in chunks(jobs, paths // len(some_replicas)):
                yield Task(some_jobs, some_replicas, footprint)

    def _all_measurements(self) -> dict[str, Measurement]:
        found: dict[str, Measurement] = {}
        for footprint in self.footprints.values():
            for name, each in footprint.measurements.items():
                known = found.setdefault(name, each)
                if (known.dims, known.evolves) != (each.dims, each.evolves):
                    problem = f"gives `{name}` different dimensions in different cells."
                    raise ScenarioError(f"{problem} Record the same in all of them.", "record")
        return found
