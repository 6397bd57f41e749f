"""Handing batches to workers, one at a time, so that they can be cut for whoever joins later."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from dropsde.errors import Failure, InputError
from dropsde.results.cells import CellStore, FolderStore
from dropsde.runner.checkpoint import divided, saved_step
from dropsde.runner.crew import Assignment, Crew, WorkerLostError
from dropsde.runner.execute import Report
from dropsde.runner.job import Job
from dropsde.runner.task import Task
from dropsde.runner.worker import Stopped, run_batch

# So many workers in a row may be lost on one batch without moving its checkpoint on.
ATTEMPTS = 4


@dataclass
class _Running:
    task: Task
    assignment: Assignment
    from_step: int | None
    share: float = 0.0
    asked_to_pause: bool = False


class Dispatch:
    def __init__(self, crew: Crew, tasks: Sequence[Task], store: CellStore) -> None:
        self._crew, self._store = crew, store
        self._waiting = sorted(tasks, key=lambda task: task.work)
        self._running: dict[str, _Running] = {}
        self._fruitless: dict[str, int] = {}
        self._failures: dict[Job, Failure] = {}
        self._done = 0.0
        self._topic = f"dropsde-{secrets.token_hex(8)}"

    def run(self, report: Report) -> dict[Job, Failure]:
        total, shown = sum(task.work for task in self._waiting), 0.0
        self._crew.client.subscribe_topic(self._topic, self._note_progress)
        try:
            while self._waiting or self._running:
                self._crew.poll()
                for address in [k for k, each in self._running.items() if each.assignment.is_over]:
                    self._settle(self._running.pop(address))
                self._occupy_idle_workers()
                under_way = sum(each.share * each.task.work for each in self._running.values())
                report(shown := max(shown, (self._done + under_way) / total))
        finally:
            for each in self._running.values():
                each.assignment.close()
        self._crew.client.unsubscribe_topic(self._topic)
        return self._failures

    def _note_progress(self, event: tuple[float, Sequence]) -> None:
        key, share = event[1]
        for each in list(self._running.values()):
            if each.assignment.future.key == key:
                each.share = share

    def _occupy_idle_workers(self) -> None:
        idle = [address for address in self._crew.ready if address not in self._running]
        if not idle:
            return
        self._cut(len(idle) + len(self._crew.examining))
        shared = self._store if isinstance(self._store, FolderStore) else None
        while idle and self._waiting:
            address, task = idle.pop(), self._waiting.pop()
            step = saved_step(task, self._store)
            assignment = self._crew.submit(address, run_batch, task, shared, self._topic)
            self._running[address] = _Running(task, assignment, step)
        # For each worker that is still idle, one of the longest batches is called back to be cut.
        divisible = [each for each in self._running.values() if _is_divisible(each.task)]
        divisible.sort(key=lambda each: (each.share - 1) * each.task.work)
        for each in divisible[: len(idle)]:
            if not each.asked_to_pause:
                each.asked_to_pause = True
                each.assignment.ask_to_pause()

    def _cut(self, count: int) -> None:
        """Halve the largest waiting batches until there are so many, or only single paths."""
        while len(self._waiting) < count and any(map(_is_divisible, self._waiting)):
            largest = max(k for k, task in enumerate(self._waiting) if _is_divisible(task))
            task = self._waiting.pop(largest)
            self._queue(divided(task, task.halves(), self._store))

    def _queue(self, tasks: list[Task]) -> None:
        self._waiting = sorted(self._waiting + tasks, key=lambda task: task.work)

    def _settle(self, running: _Running) -> None:
        task = running.task
        try:
            outcome = running.assignment.result()
        except WorkerLostError:
            outcome = Stopped.CANCELLED
        except (InputError, OSError):
            raise
        except Exception as error:
            outcome = Failure.of(error)
        if outcome is Stopped.CANCELLED and self._is_hopeless(running):
            remedy = "Give the workers more memory or a longer walltime, and the run a folder"
            outcome = Failure(f"{ATTEMPTS} workers in a row were lost on it. {remedy}.", "")
        if isinstance(outcome, Stopped):
            self._queue([task])
            return
        self._done += task.work
        if isinstance(outcome, Failure):
            self._failures |= dict.fromkeys(task.jobs, outcome)
        else:
            outcome.copy_into(self._store)

    def _is_hopeless(self, lost: _Running) -> bool:
        """A batch may outlast any number of walltimes, but must not kill worker after worker."""
        key, has_moved = lost.task.key, saved_step(lost.task, self._store) != lost.from_step
        self._fruitless[key] = 0 if has_moved else self._fruitless.get(key, 0) + 1
        return self._fruitless[key] >= ATTEMPTS


def _is_divisible(task: Task) -> bool:
    return len(task.jobs) * len(task.replicas) > 1
