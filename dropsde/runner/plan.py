"""The plan of a run: its jobs, the memory that they need, and how they are cut into batches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace

import torch

from dropsde.data.source import load_data
from dropsde.engines.choice import Placement, choose_for_run, engine_of, placements_allowed
from dropsde.engines.devices import forget_trials, free_bytes
from dropsde.errors import ScenarioError
from dropsde.objectives.hessian import method_for
from dropsde.objectives.measurements import check_requests
from dropsde.objectives.own_code import TRIAL_RESULTS
from dropsde.registry import BASELINES, load
from dropsde.results import NOISY
from dropsde.results.cells import COMPUTED_BY, EXAMINED_REPLICAS, CellStore
from dropsde.runner.checkpoint import divided
from dropsde.runner.job import Footprint, Job, Simulation, Task, chunks, normalised
from dropsde.runner.start import origins_of
from dropsde.runtime.memory import (
    bytes_in_use,
    memory_limit,
    refuse_over_half_the_memory,
    refuse_over_the_memory,
)
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.measurements import Measurement
from dropsde.scenario.runnable import check_runnable
from dropsde.scenario.sweep import Index
from dropsde.scenario.timeline import Timeline

# Larger batches are no faster on a CPU, and an interruption would catch more of them unfinished.
CPU_BATCH_BYTES = 2**27
# What a run loads after its plan: compiled kernels, and the libraries that analyse and draw.
_LOADED_LATER_BYTES = 200 * 10**6
_SMALLER = "Reduce record.points, replicas or the sweep"


class Plan:
    """The jobs of a scenario, with their costs. Making it refuses a scenario that cannot be run.

    `jobs` has each cell's job by role, which is "noisy" or the name of a baseline. `footprints` and
    `keys` list the distinct jobs. A plan needs the data and the devices, so on a cluster a worker
    makes it. `change` is applied to each cell first.
    """

    def __init__(self, scenario: Scenario, change: Callable[[Cell], Cell] | None = None) -> None:
        check_runnable(scenario)
        self.scenario = scenario
        forget_trials()
        TRIAL_RESULTS.clear()
        cells = {at: normalised(cell) for at, cell in scenario.cells.items()}
        cells = {at: change(cell) for at, cell in cells.items()} if change else cells
        choices = choose_for_run(cells.values(), scenario.replicas)
        on_devices = {at: cell.but(device=choices[cell].device) for at, cell in cells.items()}
        jobs = _jobs_by_role(scenario, on_devices)
        distinct = dict.fromkeys(job for by_cell in jobs.values() for job in by_cell.values())
        footprints = {job: Footprint.of(job) for job in distinct}
        check_requests(cells.values())
        variants = _numbered_variants(distinct)
        self.jobs = {
            role: {at: variants[job] for at, job in by_cell.items()}
            for role, by_cell in jobs.items()
        }
        self.footprints = {variants[job]: footprint for job, footprint in footprints.items()}
        self._footprints_of_runs = {
            (job.cell, job.origin, job.substeps): footprint for job, footprint in footprints.items()
        }
        self.keys = [job.key for job in self.footprints]
        self._allowed = _allowed_placements(jobs, cells)
        self.choices = list(dict.fromkeys(choices.values()))
        sources = list(dict.fromkeys(cell.data for cell in cells.values() if cell.data))
        self.data_read = " ".join(dict.fromkeys(load_data(data).describe() for data in sources[:3]))
        self.measurements = self._all_measurements()
        recorded = self.recorded_bytes
        refuse_over_half_the_memory(recorded, "the recordings need", f"{_SMALLER}.", "record")
        # The memory that a run into a folder adds to what is in use, which includes the data.
        self.added_bytes = _LOADED_LATER_BYTES + recorded + self._largest_batch_bytes()
        self.peak_bytes = bytes_in_use() + self.added_bytes
        is_one_path = self.working_bytes > recorded
        remedy = "Reduce its width, dimensions or examples" if is_one_path else _SMALLER
        refuse_over_the_memory(self.peak_bytes, f"{remedy}.", "model" if is_one_path else "record")

    @property
    def extents(self) -> dict[str, int]:
        """The largest length of each of the measurements' own dimensions."""
        footprints = self.footprints.values()
        return dict(sorted(pair for footprint in footprints for pair in footprint.extents.items()))

    @property
    def remarks(self) -> dict[str, str]:
        """What the user should know about how the cells are run, by heading."""
        methods = dict.fromkeys(
            method_for(footprint.parameters)
            for job, footprint in self.footprints.items()
            if "curvature" in job.cell.record.words
        )
        return self._remark_on_precision | {"curvature": "; ".join(methods)}

    @property
    def _remark_on_precision(self) -> dict[str, str]:
        if self.scenario.precision != "auto":
            return {}
        cells = self.scenario.cells.values()
        doubled = (cell for cell in cells if cell.precision == "float64")
        if not (losses := list(filter(None, (cell.lost_to_float32 for cell in doubled)))):
            return {"precision": " and ".join(sorted({cell.precision for cell in cells}))}
        where = f" in {len(losses)} of {len(cells)} cells" if len(losses) < len(cells) else ""
        return {"precision": f"float64{where}, because float32 would round away {losses[0]}"}

    @property
    def recorded_bytes(self) -> int:
        """The size of all recordings in memory. A baseline that cells share counts once."""
        # Ragged cells are padded to the largest.
        largest = max(footprint.recorded_bytes for footprint in self.footprints.values())
        stored = len(self.scenario.cells) + sum(
            len(set(self.jobs[name].values())) for name in self.scenario.baselines
        )
        return stored * self.scenario.replicas * largest

    @property
    def working_bytes(self) -> int:
        """The most memory that it takes to advance one path."""
        return max(footprint.working_bytes for footprint in self.footprints.values())

    def check_room_without_folder(self) -> None:
        """Refuse a run whose cells do not fit in memory beside the results."""
        examined = min(EXAMINED_REPLICAS, self.scenario.replicas)
        states = sum(
            examined * footprint.parameters * getattr(torch, job.cell.precision).itemsize
            for job, footprint in self.footprints.items()
        )
        remedy = f"{_SMALLER}, or give a folder as `out`, which needs less."
        refuse_over_the_memory(self.peak_bytes + self.recorded_bytes + states, remedy, "record")

    def footprint(self, job: Job) -> Footprint:
        """Return a job's footprint. An experiment has that of the run which it examines."""
        return (
            self.footprints.get(job) or self._footprints_of_runs[job.cell, job.origin, job.substeps]
        )

    def replicas_of(self, job: Job) -> tuple[int, ...]:
        """Return the numbers of a job's replicas. An experiment may take only the first few."""
        return tuple(range(self.scenario.replicas)[: job.method.most_replicas])

    def allowed_placements(self, job: Job) -> list[Placement]:
        """List the engines and types of device whose stored paths count for a job."""
        return self._allowed.get(job.cell, [])

    def computed_by(self, store: CellStore, jobs: Iterable[Job]) -> list[Placement]:
        """List the engines and devices that took the steps of these jobs' finished paths."""
        names: list[str] = []
        for job in dict.fromkeys(jobs):
            for piece in store.pieces(job.key, COMPUTED_BY.__eq__):
                used = piece["replica"] < self.scenario.replicas
                if COMPUTED_BY in piece and used.any():
                    names += piece[COMPUTED_BY][used][0].decode().split(", ")
        return [Placement.read(name) for name in dict.fromkeys(names)]

    def ruled_out(self, store: CellStore, jobs: Iterable[Job]) -> dict[Job, Placement]:
        """Find the jobs with stored paths from an engine or a device that the scenario excludes."""
        begun_by: dict[str, list[Placement]] = defaultdict(list)
        for batch in store.unfinished_batches():
            for key in batch.keys:
                begun_by[key] += map(Placement.read, batch.computed_by)
        return {
            job: placement
            for job in jobs
            if (allowed := self.allowed_placements(job))
            for placement in self.computed_by(store, [job]) + begun_by[job.key]
            if _without_index(placement) not in allowed
        }

    def tasks(self, store: CellStore, jobs: Iterable[Job] | None = None) -> list[Task]:
        """Return batches for every replica that `store` lacks, of these jobs or of the plan's own.

        Those with a checkpoint come first. The rest are cut from a fresh run's batches, so that
        resuming changes no rounding.
        """
        wanted = {job: self.replicas_of(job) for job in (self.footprints if jobs is None else jobs)}
        by_key = {job.key: job for job in wanted}
        missing = {job: set(replicas) - store.finished(job.key) for job, replicas in wanted.items()}
        tasks = []
        for keys, replicas, computed_by in store.unfinished_batches():
            members = tuple(by_key[key] for key in keys if key in by_key)
            if (
                len(members) == len(keys)
                and set(wanted[members[0]]) >= set(replicas)
                and any(missing[job] & set(replicas) for job in members)
            ):
                task = Task(members, replicas, self.footprint(members[0]))
                if {str(job.placement) for job in members} <= set(computed_by):
                    tasks.append(task)
                else:
                    # Another engine or device began it, and may have had room for larger batches.
                    tasks += divided(task, self.batched(dict.fromkeys(members, replicas)), store)
                missing |= {job: missing[job] - set(replicas) for job in members}
        for task in self.batched(wanted):
            left = {job: tuple(sorted(missing[job] & set(task.replicas))) for job in task.jobs}
            tasks += [task] if set(left.values()) == {task.replicas} else self.batched(left)
        return tasks

    def batched(self, replicas: Mapping[Job, tuple[int, ...]]) -> list[Task]:
        """Group these replicas of each job into tasks, each of a size that fits in memory."""
        groups: dict[tuple[Hashable, tuple[int, ...]], list[Job]] = defaultdict(list)
        for job, some in replicas.items():
            groups[self._batch_key(job), some].append(job)
        return [task for (_, some), jobs in groups.items() for task in self._split(jobs, some)]

    def _largest_batch_bytes(self) -> int:
        """Return what the host holds while it advances a batch or analyses two copies of a path."""
        sizes = []
        for task in self.batched({job: self.replicas_of(job) for job in self.footprints}):
            size = task.paths * task.footprint.recorded_bytes
            if task.jobs[0].cell.device == "cpu":
                size += max(2, task.paths) * task.footprint.working_bytes
            else:
                of_path, of_replica = _bytes_on_host(task.footprint, task.jobs[0].cell)
                size += task.paths * of_path + len(task.replicas) * of_replica
            sizes.append(size)
        return max(sizes)

    def _batch_key(self, job: Job) -> Hashable:
        """Return a value that is equal for jobs that differ only in noise levels and speed."""
        cell = job.cell
        rest = cell.with_dynamics(**{cell.dynamics.speed_key: 1.0}).but(
            noise=None, extra_noise=None
        )
        noises = tuple(
            (
                key,
                type(noise.process),
                noise.correlated,
                noise.mean_scale,
                *noise.where_and_when.values(),
            )
            for key, noise in cell.noises.items()
        )
        return rest, noises, self.footprint(job).timeline, job.variance > 0, job.method

    def _split(self, jobs: list[Job], replicas: tuple[int, ...]) -> Iterable[Task]:
        """Cut jobs that can advance together into tasks of a size that suits their device."""
        footprint, cell = self.footprint(jobs[0]), jobs[0].cell
        on_cpu, threads = cell.device == "cpu", torch.get_num_threads()
        budget = CPU_BATCH_BYTES if on_cpu else free_bytes(cell.device) // 2
        path_bytes = footprint.working_bytes + footprint.recorded_bytes
        paths = max(1, budget // path_bytes)
        most_replicas = max(1, len(replicas))
        if not on_cpu:
            (of_path, of_replica), room = _bytes_on_host(footprint, cell), memory_limit() // 8
            paths = max(1, min(paths, room // (of_path + footprint.recorded_bytes)))
            most_replicas = max(1, room // max(1, of_replica))
        # Cells share random numbers and data, so replicas are split first; but not so far that
        # every path is saved in a file of its own.
        replicas_at_once = max(1, paths // len(jobs), min(8, paths // 16))
        if on_cpu and engine_of(cell).is_fused and paths < 2 * threads:
            # A kernel gives each thread whole paths, so even large ones must come several at once.
            paths = max(paths, min(2 * threads, memory_limit() // 8 // path_bytes))
            replicas_at_once = max(1, min(threads, paths // len(jobs)))
        for some_replicas in chunks(replicas, min(replicas_at_once, most_replicas)):
            for some_jobs in chunks(jobs, paths // len(some_replicas)):
                yield Task(some_jobs, some_replicas, footprint)

    def _all_measurements(self) -> dict[str, Measurement]:
        """Return what any job records, by name. Jobs must agree on each one's dimensions."""
        measurements: dict[str, Measurement] = {}
        for footprint in self.footprints.values():
            for name, measurement in footprint.measurements.items():
                first = measurements.setdefault(name, measurement)
                if (first.dims, first.evolves) != (measurement.dims, measurement.evolves):
                    problem = f"gives `{name}` different dimensions in different cells."
                    raise ScenarioError(f"{problem} Record the same in all of them.", "record")
        return measurements


def _bytes_on_host(footprint: Footprint, cell: Cell) -> tuple[int, int]:
    """Return what the host holds of a GPU's batch, for each path and for each replica.

    A checkpoint has the weights and up to two more tensors of their size. A replica has the order
    of its examples, and ratings are split on the host, at three numbers each.
    """
    examples = footprint.shape.train + footprint.shape.test if footprint.shape else 0
    itemsize = getattr(torch, cell.precision).itemsize
    return 3 * footprint.parameters * itemsize, 4 * examples * itemsize


def _jobs_by_role(scenario: Scenario, cells: dict[Index, Cell]) -> dict[str, dict[Index, Job]]:
    """Make the job of each cell's noisy run, and of each of its baselines."""
    makers = {NOISY: Job.noisy} | {name: load(BASELINES[name].job) for name in scenario.baselines}
    origins = origins_of(scenario, list(makers))
    return {
        role: {
            at: _with_substeps_of(cell, replace(make(cell), origin=origins.get((role, at))))
            for at, cell in cells.items()
        }
        for role, make in makers.items()
    }


def _with_substeps_of(cell: Cell, job: Job) -> Job:
    """Give a simulated baseline the sub-steps that the noise makes its cell take."""
    if not (isinstance(job.method, Simulation) and cell.dynamics.is_continuous):
        return job
    substeps = Timeline.of(cell, None).substeps
    is_coarser = substeps > 1 and Timeline.of(job.cell, None).substeps < substeps
    return replace(job, substeps=substeps) if is_coarser else job


def _numbered_variants(jobs: Iterable[Job]) -> dict[Job, Job]:
    """Map each job to one whose key is its own, where a scenario compares what keys leave out.

    That is engines, types of device, or equal code files in different folders, which may import
    different neighbours. The first of such jobs keeps its key.
    """
    variants_by_key: dict[str, list[Hashable]] = defaultdict(list)
    numbered = {}
    for job in jobs:
        variants = variants_by_key[job.key]
        variant = _without_index(job.placement), *job.cell.code_files.values()
        if variant not in variants:
            variants.append(variant)
        number = variants.index(variant)
        numbered[job] = replace(job, variant=number) if number else job
    return numbered


def _allowed_placements(
    jobs: dict[str, dict[Index, Job]], cells: dict[Index, Cell]
) -> dict[Cell, list[Placement]]:
    """For each job's cell, list the placements whose paths count for it, with its own first.

    `auto` admits any, except those with which the scenario compares this one. So the `jobs` are
    taken before their variants are numbered.
    """
    compared: dict[str, set[Placement]] = defaultdict(set)
    for by_cell in jobs.values():
        for job in by_cell.values():
            compared[job.key].add(_without_index(job.placement))
    allowed: dict[Cell, list[Placement]] = {}
    for by_cell in jobs.values():
        for at, job in by_cell.items():
            admitted = placements_allowed(cells[at], job.cell)
            here = [_without_index(job.placement)]
            here += [placement for placement in admitted if placement not in compared[job.key]]
            earlier = allowed.get(job.cell, here)
            allowed[job.cell] = [placement for placement in earlier if placement in here]
    return allowed


def _without_index(placement: Placement) -> Placement:
    """Keep only the type of the device, since it makes no difference which GPU it is."""
    return Placement(placement.engine, placement.device.partition(":")[0])
