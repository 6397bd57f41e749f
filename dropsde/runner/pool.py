"""The client's side of a cluster: keeping track of the workers, and handing batches to them.

Workers may join and leave at any time. Each is examined before it gets work, and gets one batch at
a time, so that the batches can be cut for whoever joins later.
"""

import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client, Future, KilledWorker

from dropsde.errors import Failure, InputError
from dropsde.results.cells import CellStore, FolderStore
from dropsde.runner.checkpoint import divided, saved_step
from dropsde.runner.execute import Report
from dropsde.runner.job import Job, Task
from dropsde.runner.worker import (
    Needs,
    Profile,
    Stopped,
    ask_to_pause,
    examine,
    on_threads,
    run_batch,
)

# The user is told after so long that the cluster has no worker.
NOTICE_SECONDS = 10.0
_UPDATE_SECONDS, _POLL_SECONDS = 0.25, 0.01
_log = logging.getLogger("dropsde")
# So many workers in a row may be lost on one batch without moving its checkpoint on.
ATTEMPTS = 4


class WorkerLostError(Exception):
    """The worker was gone before it gave its answer."""


@dataclass
class Assignment:
    """A call that is bound to one worker, so that Dask never moves it to an unexamined one."""

    pool: "WorkerPool"
    address: str
    future: Future

    @property
    def is_over(self) -> bool:
        """Whether the call has ended, or its worker is gone."""
        return self.future.done() or self.address not in self.pool.present

    def result(self) -> Any:
        """Return what the call returned, raise what it raised, or raise `WorkerLostError`."""
        # Dask would wait forever for a result that was lost with its worker.
        patience = 5
        while self.future.done() and not self.future.cancelled():
            try:
                return self.future.result(patience)
            except KilledWorker:
                break
            except TimeoutError:
                if self.future.status == "error":
                    raise
                patience *= 2
        self.close()
        raise WorkerLostError

    def close(self) -> None:
        """Cancel the call, if it is still under way."""
        if not self.future.done() and self.pool.client.status == "running":
            with suppress(OSError):
                self.future.cancel()

    def ask_to_pause(self) -> None:
        """Ask a running batch to stop at a checkpoint. It does so only if that is worth it."""
        with suppress(OSError):  # The worker has just gone.
            self.pool.client.run(ask_to_pause, self.future.key, workers=[self.address])


class WorkerPool:
    """The workers of a Dask client, and which of them are fit for this run."""

    def __init__(self, client: Client) -> None:
        self.client = client
        # The addresses of all workers that the scheduler has.
        self.present: set[str] = set()
        self.examining: dict[str, Assignment] = {}
        self._profiles: dict[str, Profile] = {}
        self._needs: Needs | None = None
        self._last_update = 0.0
        # When a worker was last seen, or infinity once the wait has been announced.
        self._last_seen = time.monotonic()

    @property
    def ready(self) -> list[str]:
        """The addresses of the workers that have passed their examination."""
        return [address for address, profile in self._profiles.items() if not profile.objection]

    def require(self, needs: Needs) -> None:
        """Set what a worker must have. All are examined again, as is each that joins later."""
        self._needs, self._profiles, self.examining = needs, {}, {}

    def submit(self, address: str, function: Callable[..., Any], *arguments: Any) -> Assignment:
        """Call a function on one worker, with that worker's share of its machine's cores."""
        return self._bind(
            address, function, on_threads, self._threads(address), function, *arguments
        )

    def wait_for_one(self) -> str:
        """Return the address of a ready worker, however long it takes for one to join."""
        self.poll()
        while not self.ready:
            self.poll()
        return self.ready[0]

    def poll(self) -> None:
        """Wait a moment, and note who has come and gone. Raise if nobody can do the work."""
        time.sleep(_POLL_SECONDS)
        if time.monotonic() > self._last_update + _UPDATE_SECONDS:
            self._update_workers()
        for address in self.present - self._profiles.keys() - self.examining.keys():
            self.examining[address] = self._bind(address, examine, examine, self._needs)
        for address in [address for address, call in self.examining.items() if call.is_over]:
            self._admit(address)

    def _update_workers(self) -> None:
        """Ask the scheduler which workers it has, and tell the user if the run has to wait."""
        try:
            self.present = set(self.client.nthreads())
        except (OSError, RuntimeError, AttributeError):  # A closed client has no scheduler to ask.
            raise InputError(
                "The scheduler has stopped. Start it again, and the same command resumes."
            ) from None
        self._last_update = now = time.monotonic()
        self._profiles = {
            address: profile
            for address, profile in self._profiles.items()
            if address in self.present
        }
        if self._profiles and not (self.ready or self.examining):
            address, profile = next(iter(self._profiles.items()))
            raise InputError(f"The worker at {address} {profile.objection}")
        if self.present:
            if self._last_seen > now:
                _log.warning("A worker has joined, and the run goes on.")
            self._last_seen = now
        elif now > self._last_seen + NOTICE_SECONDS:
            self._last_seen = float("inf")
            _log.warning(
                "The cluster has no worker, so the run waits for one. If a queue's jobs have "
                "reached their walltime, submit more; `cluster.adapt` does so by itself."
            )

    def _admit(self, address: str) -> None:
        """Note the outcome of a worker's examination."""
        try:
            profile = self.examining.pop(address).result()
        except WorkerLostError:
            return
        except Exception as error:
            cause = Failure.of(error).summary
            profile = Profile(f"cannot run dropsde ({cause}). Install the same version there.")
        self._profiles[address] = profile
        if profile.objection and (self.ready or self.examining):
            _log.warning("The worker at %s gets no work. It %s", address, profile.objection)

    def _threads(self, address: str) -> int | None:
        """Return a worker's number of threads: its share of the cores that it may run on."""
        worker = self._profiles[address]
        if (worker.host, worker.process) == (socket.gethostname(), os.getpid()):
            return None  # The caller's own process keeps its setting.
        sharing = sum(
            other.host == worker.host and not other.cores.isdisjoint(worker.cores)
            for other in self._profiles.values()
        )
        return worker.given_threads or max(
            1, min(worker.granted_cores, worker.usable_cores // sharing)
        )

    def _bind(
        self, address: str, named: Callable[..., Any], function: Callable[..., Any], *arguments: Any
    ) -> Assignment:
        """Submit a call to one worker. Dask shows it under the name of the function `named`."""

        # A closure, so that Dask pickles the call whole, with any functions of the user's in it.
        def on_worker() -> Any:
            return function(*arguments)

        on_worker.__name__ = getattr(named, "__name__", "call").strip("_")
        return Assignment(
            self, address, self.client.submit(on_worker, workers=[address], pure=False)
        )


@dataclass
class _RunningTask:
    """A batch that a worker is computing."""

    task: Task
    assignment: Assignment
    # The step of its checkpoint when it was handed out, if it had one.
    from_step: int | None
    # How much of it is done, from 0 to 1.
    share: float = 0.0
    asked_to_pause: bool = False


class Dispatcher:
    """Runs a list of batches on a pool, the largest first, and halves them for idle workers."""

    def __init__(self, pool: WorkerPool, tasks: Sequence[Task], store: CellStore) -> None:
        self._pool, self._store = pool, store
        self._waiting = sorted(tasks, key=lambda task: task.work)
        self._running: dict[str, _RunningTask] = {}
        self._losses_in_a_row: dict[tuple[object, ...], int] = {}
        self._failures: dict[Job, Failure] = {}
        self._done = 0.0
        self._topic = f"dropsde-{secrets.token_hex(8)}"

    def run(self, report: Report) -> dict[Job, Failure]:
        """Run every batch, and return why the jobs that failed did."""
        total, shown = sum(task.work for task in self._waiting), 0.0
        self._pool.client.subscribe_topic(self._topic, self._note_progress)
        try:
            while self._waiting or self._running:
                self._pool.poll()
                for address in list(self._running):
                    if self._running[address].assignment.is_over:
                        self._finish(self._running.pop(address))
                self._occupy_idle_workers()
                under_way = sum(
                    running.share * running.task.work for running in self._running.values()
                )
                report(shown := max(shown, (self._done + under_way) / total))
        finally:
            for running in self._running.values():
                running.assignment.close()
        self._pool.client.unsubscribe_topic(self._topic)
        return self._failures

    def _note_progress(self, event: tuple[float, Sequence]) -> None:
        """Take in a worker's message on how much of its batch is done."""
        key, share = event[1]
        for running in list(self._running.values()):
            if running.assignment.future.key == key:
                running.share = share

    def _occupy_idle_workers(self) -> None:
        """Give each idle worker a waiting batch. If there are too few, pause some running ones."""
        idle = [address for address in self._pool.ready if address not in self._running]
        if not idle:
            return
        self._cut(len(idle) + len(self._pool.examining))
        shared = self._store if isinstance(self._store, FolderStore) else None
        while idle and self._waiting:
            address, task = idle.pop(), self._waiting.pop()
            step = saved_step(task, self._store)
            assignment = self._pool.submit(address, run_batch, task, shared, self._topic)
            self._running[address] = _RunningTask(task, assignment, step)
        # For each worker that is still idle, one of the longest batches is called back to be cut.
        divisible = [running for running in self._running.values() if _is_divisible(running.task)]
        divisible.sort(key=lambda running: (running.share - 1) * running.task.work)
        for running in divisible[: len(idle)]:
            if not running.asked_to_pause:
                running.asked_to_pause = True
                running.assignment.ask_to_pause()

    def _cut(self, count: int) -> None:
        """Halve the largest waiting batches until there are so many, or only single paths."""
        while len(self._waiting) < count and any(map(_is_divisible, self._waiting)):
            largest = max(k for k, task in enumerate(self._waiting) if _is_divisible(task))
            task = self._waiting.pop(largest)
            self._queue(divided(task, task.halves(), self._store))

    def _queue(self, tasks: list[Task]) -> None:
        self._waiting = sorted(self._waiting + tasks, key=lambda task: task.work)

    def _finish(self, running: _RunningTask) -> None:
        """Store the outcome of a call that is over, or queue its batch again if it was stopped."""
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

    def _is_hopeless(self, lost: _RunningTask) -> bool:
        """Count a lost worker, and tell whether too many in a row were lost on this batch.

        The count starts again when the checkpoint has moved on, so a batch may outlast any number
        of walltimes.
        """
        key = lost.task.jobs, lost.task.replicas
        has_moved = saved_step(lost.task, self._store) != lost.from_step
        self._losses_in_a_row[key] = 0 if has_moved else self._losses_in_a_row.get(key, 0) + 1
        return self._losses_in_a_row[key] >= ATTEMPTS


def _is_divisible(task: Task) -> bool:
    return task.paths > 1
