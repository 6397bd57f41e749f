"""Everything that is decided before any work: jobs, timelines, memory and batches."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

import torch

from dropsde.data.source import load_data
from dropsde.engines.choice import Placement, choose, engine_of, placements_allowed
from dropsde.engines.devices import forget_trials, free_bytes
from dropsde.errors import ScenarioError
from dropsde.objectives.own_code import TRIAL_RESULTS
from dropsde.registry import BASELINES, load
from dropsde.results import NOISY
from dropsde.results.cells import COMPUTED_BY, EXAMINED_REPLICAS, CellStore
from dropsde.runner.checkpoint import divided
from dropsde.runner.job import Footprint, Job, Simulation, Task, chunks, normalised
from dropsde.runner.memory import (
    bytes_in_use,
    memory_limit,
    refuse_over_half_the_memory,
    refuse_over_the_memory,
)
from dropsde.runner.start import origins_of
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
    def __init__(self, scenario: Scenario) -> None:
        check_runnable(scenario)
        self.scenario = scenario
        forget_trials()
        TRIAL_RESULTS.clear()
        cells = {at: normalised(cell) for at, cell in scenario.cells.items()}
        makers = {NOISY: Job.noisy} | {
            name: load(BASELINES[name].job) for name in scenario.baselines
        }
        origins = origins_of(scenario, list(makers))
        self.jobs: dict[str, dict[Index, Job]] = {
            role: {
                at: _beside(cell, replace(make(cell), origin=origins.get((role, at))))
                for at, cell in cells.items()
            }
            for role, make in makers.items()
        }
        distinct = dict.fromkeys(job for jobs in self.jobs.values() for job in jobs.values())
        self.footprints = {job: Footprint.of(job) for job in distinct}
        self._examined = {
            (job.cell, job.origin, job.substeps): each for job, each in self.footprints.items()
        }
        self.keys = [job.key for job in distinct]
        self._placements = self._allowed_placements(cells)
        # The names that a folder's cells have for the scenario's Python objects, where they differ.
        self.stored_names: Mapping[str, str] = {}
        self.choices = list(dict.fromkeys(map(choose, cells.values())))
        sources = list(dict.fromkeys(cell.data for cell in cells.values() if cell.data))
        self.data_read = " ".join(dict.fromkeys(load_data(each).describe() for each in sources[:3]))
        self.measurements = self._all_measurements()
        recorded = self.recorded_bytes
        refuse_over_half_the_memory(recorded, "the recordings need", f"{_SMALLER}.", "record")
        # For a run into a folder. What is in use by now includes the data.
        self.added_bytes = _LOADED_LATER_BYTES + recorded + self._largest_batch_bytes()
        self.peak_bytes = bytes_in_use() + self.added_bytes
        is_one_path = self.working_bytes > recorded
        remedy = "Reduce its width, dimensions or examples" if is_one_path else _SMALLER
        refuse_over_the_memory(self.peak_bytes, f"{remedy}.", "model" if is_one_path else "record")

    @property
    def extents(self) -> dict[str, int]:
        """The largest length of each of the measurements' own dimensions."""
        return dict(
            sorted(pair for each in self.footprints.values() for pair in each.extents.items())
        )

    @property
    def remarks(self) -> dict[str, str]:
        """What the user should know about how the cells are run, by heading."""
        if self.scenario.precision != "auto":
            return {}
        cells = self.scenario.cells.values()
        doubled = (cell for cell in cells if cell.precision == "float64")
        if not (losses := list(filter(None, (cell.lost_to_float32 for cell in doubled)))):
            return {"precision": " and ".join(sorted({cell.precision for cell in cells}))}
        where = f" in {len(losses)} of {len(cells)} cells" if len(losses) < len(cells) else ""
        return {"precision": f"float64{where}, because float32 would round away {losses[0]}"}

    def former_keys(self) -> list[str]:
        """List what a folder may hold in place of `keys`, with nothing lost by running into it."""
        return [
            key
            for job in self.footprints
            for key in (*self.stand_ins(job), *job.former_keys_on(self._placements[job.cell]))
        ]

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

    def check_room_without_folder(self) -> None:
        """Refuse a run whose cells do not fit in memory beside the results."""
        examined = min(EXAMINED_REPLICAS, self.scenario.replicas)
        states = sum(
            examined * each.parameters * getattr(torch, job.cell.precision).itemsize
            for job, each in self.footprints.items()
        )
        remedy = f"{_SMALLER}, or give a folder as `out`, which needs less."
        refuse_over_the_memory(self.peak_bytes + self.recorded_bytes + states, remedy, "record")

    def footprint(self, job: Job) -> Footprint:
        """Return a job's footprint. An experiment has that of the run which it examines."""
        return self.footprints.get(job) or self._examined[job.cell, job.origin, job.substeps]

    def replicas_of(self, job: Job) -> tuple[int, ...]:
        return tuple(range(self.scenario.replicas)[: job.method.most_replicas])

    def stand_ins(self, job: Job, names: Mapping[str, str] | None = None) -> dict[str, Placement]:
        """Return the other keys whose cells count for a job, as far as `auto` admits them."""
        placements, names = self._placements.get(job.cell, []), names or self.stored_names
        keys = job.keys_on(placements) | (job.keys_on(placements, names) if names else {})
        return {key: placement for key, placement in keys.items() if key != job.key}

    def computed_by(self, store: CellStore, jobs: Iterable[Job]) -> list[Placement]:
        """List the engines and devices that took the steps of these jobs' stored paths."""
        found: list[Placement] = []
        for job in dict.fromkeys(jobs):
            for key, piece in store.sourced_pieces(job.key, COMPUTED_BY.__eq__):
                if not (used := piece["replica"] < self.scenario.replicas).any():
                    continue
                if COMPUTED_BY in piece:
                    note = piece[COMPUTED_BY][used][0].decode()
                    found += map(Placement.read, note.split(", "))
                else:
                    found.append(job.placement if key == job.key else self.stand_ins(job)[key])
        return list(dict.fromkeys(found))

    def tasks(self, store: CellStore, jobs: Iterable[Job] | None = None) -> list[Task]:
        """Return batches for every replica that `store` lacks, of these jobs or of the plan's own.

        Those with a checkpoint come first. The rest are cut from a fresh run's batches, so that
        resuming changes no rounding. `store` takes over the cells and checkpoints of stand-ins.
        """
        wanted = {job: self.replicas_of(job) for job in (self.footprints if jobs is None else jobs)}
        stand_ins = {job: self.stand_ins(job) for job in wanted}
        store.accept({job.key: keys for job, keys in stand_ins.items()})
        by_key = {key: job for job in wanted for key in (job.key, *stand_ins[job])}
        missing = {job: set(replicas) - store.finished(job.key) for job, replicas in wanted.items()}
        tasks = []
        for keys, replicas in list(store.checkpointed()):
            members = tuple(by_key[key] for key in keys if key in by_key)
            if (
                len(members) == len(keys)
                and set(wanted[members[0]]) >= set(replicas)
                and any(missing[job] & set(replicas) for job in members)
            ):
                task = Task(members, replicas, self.footprint(members[0]))
                is_own = keys == [job.key for job in members]
                tasks += [task] if is_own else self._taken_over(task, keys, store)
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

    def _largest_batch_bytes(self) -> int:
        """Return what the host holds while it advances a batch or analyses two copies of a path."""
        sizes = []
        for task in self.batched({job: self.replicas_of(job) for job in self.footprints}):
            paths, each = len(task.jobs) * len(task.replicas), task.footprint
            on_host = task.jobs[0].cell.device == "cpu"
            sizes.append(paths * each.recorded_bytes + on_host * max(2, paths) * each.working_bytes)
        return max(sizes)

    def _allowed_placements(self, cells: dict[Index, Cell]) -> dict[Cell, list[Placement]]:
        """A scenario that compares engines or devices must not let one stand in for another."""
        own, allowed = set(self.keys), dict[Cell, list[Placement]]()
        for jobs in self.jobs.values():
            for at, job in jobs.items():
                keys = job.keys_on(placements_allowed(cells[at], job.cell))
                here = [each for key, each in keys.items() if key == job.key or key not in own]
                allowed[job.cell] = [each for each in allowed.get(job.cell, here) if each in here]
        return allowed

    def _taken_over(self, task: Task, keys: list[str], store: CellStore) -> list[Task]:
        """Cut a batch that another engine or device began into batches that suit this one."""
        first = task.jobs[0]
        begun_by = self.stand_ins(first).get(keys[0], first.placement)
        parts = self.batched(dict.fromkeys(task.jobs, task.replicas))
        return divided(task, parts, store, keys, str(begun_by))

    def _batch_key(self, job: Job) -> Hashable:
        """Return a value that is equal for jobs that differ only in noise levels and speed."""
        cell = job.cell
        rest = cell.with_dynamics(**{cell.dynamics.speed_key: 1.0}).but(
            noise=None, extra_noise=None
        )
        noises = tuple(
            (key, type(noise.process), noise.correlated, *noise.where_and_when.values())
            for key, noise in cell.noises.items()
        )
        return rest, noises, self.footprint(job).timeline, job.variance > 0, job.method

    def _split(self, jobs: list[Job], replicas: tuple[int, ...]) -> Iterable[Task]:
        footprint, cell = self.footprint(jobs[0]), jobs[0].cell
        on_cpu, threads = cell.device == "cpu", torch.get_num_threads()
        budget = CPU_BATCH_BYTES if on_cpu else free_bytes(cell.device) // 2
        each = footprint.working_bytes + footprint.recorded_bytes
        paths = max(1, budget // each)
        # Cells share random numbers and data, so replicas are split first; but not so far that
        # every path is saved in a file of its own.
        replicas_at_once = max(1, paths // len(jobs), min(8, paths // 16))
        if on_cpu and engine_of(cell).is_fused and paths < 2 * threads:
            # A kernel gives each thread whole paths, so even large ones must come several at once.
            paths = max(paths, min(2 * threads, memory_limit() // 8 // each))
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


def _beside(cell: Cell, job: Job) -> Job:
    """Give a simulated baseline the sub-steps that the noise makes its cell take."""
    if not (isinstance(job.method, Simulation) and cell.dynamics.is_continuous):
        return job
    substeps = Timeline.of(cell, None).substeps
    is_coarser = substeps > 1 and Timeline.of(job.cell, None).substeps < substeps
    return replace(job, substeps=substeps) if is_coarser else job
