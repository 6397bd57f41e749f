"""Running batches in this process, and the one loop that advances, records and checkpoints them."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
import torch

from dropsde.engines.base import Engine
from dropsde.engines.batch import State
from dropsde.engines.devices import settings_for
from dropsde.engines.graphs import GRAPH_STEPS
from dropsde.errors import Failure, InputError
from dropsde.objectives.optional import ShortcutError, hidden_state
from dropsde.objectives.own_code import is_out_of_memory
from dropsde.results.cells import COMPUTED_BY, Arrays, CellStore, FolderStore
from dropsde.runner.checkpoint import Checkpoint, divided
from dropsde.runner.job import Job, Task
from dropsde.runner.plan import Plan
from dropsde.runner.recording import Recording
from dropsde.runtime.torch_settings import usual_settings

# It is told the share of the work that is done, from 0 to 1.
Report = Callable[[float], None]
T = TypeVar("T")
# An engine is called for about so long at a time, so that Ctrl-C takes effect at once.
_SECONDS_PER_CALL = 0.1


class Executor:
    """Does a run's work in this process. The subclass `OnCluster` hands it to Dask workers."""

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function where the data and the devices are."""
        return function(*arguments)

    def check(self, plan: Plan, store: CellStore) -> None:
        """Raise an `InputError` if the work would lack its data, its folder or memory."""
        if not isinstance(store, FolderStore):
            plan.check_room_without_folder()

    def run(self, tasks: Sequence[Task], store: CellStore, report: Report) -> dict[Job, Failure]:
        """Run every task, and return why the jobs that failed did."""
        failures: dict[Job, Failure] = {}
        total, done = sum(task.work for task in tasks), 0.0
        for task in tasks:
            try:
                run_task(task, store, _part_of(report, done / total, task.work / total))
            except (InputError, OSError):
                raise  # The next task would meet the same file or the same full disk.
            except Exception as error:
                failures |= dict.fromkeys(task.jobs, Failure.of(error))
            done += task.work
        return failures


@usual_settings()
def run_task(
    task: Task,
    store: CellStore,
    report: Report = lambda share: None,
    before_writing: Callable[[], None] = lambda: None,
) -> None:
    """Run a batch and store its paths. If it runs out of memory, go on in halves.

    `before_writing` is called before anything is stored. A worker raises in it if its run has
    ended.
    """
    first, keys = task.jobs[0], task.keys
    checkpoint = None
    if isinstance(store, FolderStore):
        path = store.checkpoint_path(keys, task.replicas)
        checkpoint = Checkpoint(path, keys, task.replicas, str(first.placement), before_writing)

    def with_checkpoints(engine: Engine, state: State, recording: Recording) -> Arrays:
        return simulate(engine, state, recording, checkpoint, report)

    arrays = None
    try:
        with settings_for(first.cell):
            arrays = first.method.run(task, with_checkpoints)
    except ShortcutError:
        # The steps since the last check cannot be trusted, so the batch starts again.
        if checkpoint:
            checkpoint.discard()
        run_task(task, store, report, before_writing)
        return
    except (RuntimeError, MemoryError) as error:
        if not (is_out_of_memory(error) and task.halves()):
            raise
    before_writing()
    # Outside the handler, whose traceback would keep the failed batch's tensors alive.
    if arrays is None:
        torch.cuda.empty_cache()
        for k, half in enumerate(divided(task, task.halves(), store)):
            run_task(half, store, _part_of(report, k / 2, 1 / 2), before_writing)
        return
    if checkpoint:
        shape = len(keys), len(task.replicas)
        arrays[COMPUTED_BY] = np.full(shape, ", ".join(checkpoint.computed_by).encode())
    for position, key in enumerate(keys):
        store.save(key, task.replicas, {name: array[position] for name, array in arrays.items()})
    if checkpoint:
        checkpoint.discard()


def _part_of(report: Report, start: float, length: float) -> Report:
    """Return the report for a part of the work, which begins at the share `start` of it all."""
    return lambda share: report(start + share * length)


class Paused(BaseException):
    """A `report` raises this to stop its batch at a fresh checkpoint."""


def simulate(
    engine: Engine,
    state: State,
    recording: Recording,
    checkpoint: Checkpoint | None = None,
    report: Callable[[float], None] = lambda share: None,
) -> Arrays:
    """Advance `state` to the end of the engine's batch, and return the recorded arrays.

    If the checkpoint has been saved before, the batch goes on from there.
    """
    timeline = engine.batch.timeline
    if not (checkpoint and checkpoint.restore(state, recording)):
        recording.add(0, state)
    # The number of steps in a call adapts to their speed. Under CUDA graphs it is a multiple of a
    # graph's. Fewer would not be replayed, and so would stay slow enough to keep the calls short.
    stride = unit = GRAPH_STEPS[0] if getattr(engine, "uses_graphs", False) else 1
    timed_steps, seconds, on_gpu = 0, 0.0, state.weights.is_cuda
    while (done := state.step - timeline.first_step) < timeline.steps:
        if recording.all_diverged:
            break
        snapshot = bisect_right(timeline.snapshots, done)
        count = min(stride, timeline.snapshots[snapshot] - done)
        started = perf_counter()
        engine.advance(state, count)
        timed_steps += count
        # A GPU only queues the steps. The host waits for it once a stride, and not at a snapshot.
        is_timed = timed_steps >= stride or not on_gpu
        if on_gpu and is_timed:
            torch.cuda.synchronize(state.weights.device)
        seconds += perf_counter() - started
        if is_timed:
            affordable = _SECONDS_PER_CALL * timed_steps / max(seconds, 1e-6)
            stride = unit * max(1, min(int(affordable), 8 * stride, engine.longest_block) // unit)
            timed_steps, seconds = 0, 0.0
        if done + count == timeline.snapshots[snapshot]:
            recording.add(snapshot, state)
        if checkpoint and checkpoint.is_due:
            checkpoint = _saved(checkpoint, engine, state, recording)
        try:
            report((done + count) / timeline.steps)
        except Paused:
            if checkpoint:
                _saved(checkpoint, engine, state, recording)
            raise
    return recording.finish(state)


def _saved(
    checkpoint: Checkpoint, engine: Engine, state: State, recording: Recording
) -> Checkpoint | None:
    """Save the batch and return the checkpoint, unless a module has state that it would lack."""
    if hidden_state(engine.batch.objective):
        return None
    checkpoint.save(state, recording)
    return checkpoint
