"""Running a plan's batches in this process."""

from collections.abc import Callable, Sequence

from dropsde.engines.choice import engine_class
from dropsde.errors import InputError
from dropsde.results.cells import CellStore, FolderStore
from dropsde.runner.checkpoint import Checkpoint
from dropsde.runner.job import Job
from dropsde.runner.loop import simulate
from dropsde.runner.plan import Task

Report = Callable[[float], None]


def run_task(task: Task, store: CellStore, report: Report = lambda share: None) -> None:
    cell, checkpoint = task.jobs[0].cell, None
    if isinstance(store, FolderStore):
        checkpoint = Checkpoint(store.checkpoint_path(task.key))
    if task.jobs[0].theory:
        from dropsde.runner.slow_flow import follow_slow_flow  # scipy's solvers are slow to import.

        arrays = follow_slow_flow(task)
    else:
        engine = engine_class(cell.engine, cell, cell.device)(task.batch())
        arrays = simulate(engine, checkpoint, report)
    for position, job in enumerate(task.jobs):
        store.save(
            job.key, task.replicas, {name: array[position] for name, array in arrays.items()}
        )
    if checkpoint:
        checkpoint.discard()


def run_here(tasks: Sequence[Task], store: CellStore, report: Report) -> dict[Job, str]:
    """Run every task, and return why the jobs that failed did."""
    failures: dict[Job, str] = {}
    total, done = sum(task.work for task in tasks), 0.0
    for task in tasks:
        try:
            run_task(task, store, _part_of(report, done / total, task.work / total))
        except (InputError, OSError):
            raise  # The next task would meet the same file or the same full disk.
        except Exception as error:
            failures |= dict.fromkeys(task.jobs, describe_failure(error))
        done += task.work
    return failures


def describe_failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _part_of(report: Report, start: float, length: float) -> Report:
    return lambda share: report(start + share * length)
