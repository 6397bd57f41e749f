"""Running a plan's batches in this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from dropsde.engines.base import Engine
from dropsde.engines.batch import State
from dropsde.errors import Failure, InputError
from dropsde.results.cells import Arrays, CellStore, FolderStore
from dropsde.runner.checkpoint import Checkpoint
from dropsde.runner.job import Job
from dropsde.runner.loop import simulate
from dropsde.runner.plan import Plan
from dropsde.runner.recording import Recording
from dropsde.runner.task import Task

Report = Callable[[float], None]
T = TypeVar("T")


class Executor:
    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call it where the data and the devices are."""
        return function(*arguments)

    def check(self, plan: Plan, store: CellStore) -> None:
        """Raise an `InputError` if the work could not reach its data or its folder."""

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


def run_task(task: Task, store: CellStore, report: Report = lambda share: None) -> None:
    """Run a batch and store it. If it runs out of memory, run it again in halves."""
    checkpoint = None
    if isinstance(store, FolderStore):
        checkpoint = Checkpoint(
            store.checkpoint_path(task.key), [job.key for job in task.jobs], task.replicas
        )

    def with_checkpoints(engine: Engine, state: State, recording: Recording) -> Arrays:
        return simulate(engine, state, recording, checkpoint, report)

    arrays = None
    try:
        with tf32_allowed(task.jobs[0].cell.tf32):
            arrays = task.jobs[0].method.run(task, with_checkpoints)
    except (torch.OutOfMemoryError, MemoryError):
        if not task.halves():
            raise
    # Outside the handler, whose traceback would keep the failed batch's tensors alive.
    if arrays is None:
        torch.cuda.empty_cache()
        for k, half in enumerate(task.halves()):
            run_task(half, store, _part_of(report, k / 2, 1 / 2))
    else:
        for position, job in enumerate(task.jobs):
            store.save(
                job.key, task.replicas, {name: array[position] for name, array in arrays.items()}
            )
    if checkpoint:
        checkpoint.discard()


@contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    """Within this, a GPU rounds products to ten bits only if `allowed`. By default it may."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def _part_of(report: Report, start: float, length: float) -> Report:
    return lambda share: report(start + share * length)
