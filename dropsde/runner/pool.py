"""The workers of a cluster as they come and go, each examined before it gets work."""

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

NOTICE_SECONDS = 10.0
_ROLL_CALL_SECONDS, _POLL_SECONDS = 0.25, 0.01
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
        return self.future.done() or self.address not in self.pool.present

    def result(self) -> Any:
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
        with suppress(OSError):  # The worker has just gone.
            self.pool.client.run(ask_to_pause, self.future.key, workers=[self.address])


class WorkerPool:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.present: set[str] = set()
        self.examining: dict[str, Assignment] = {}
        self._profiles: dict[str, Profile] = {}
        self._needs: Needs | None = None
        self._called = 0.0
        # When a worker was last seen, or infinity once the wait has been announced.
        self._last_seen = time.monotonic()

    @property
    def ready(self) -> list[str]:
        return [address for address, each in self._profiles.items() if not each.objection]

    def require(self, needs: Needs) -> None:
        """Examine every worker again, and each that joins later."""
        self._needs, self._profiles, self.examining = needs, {}, {}

    def submit(self, address: str, function: Callable[..., Any], *arguments: Any) -> Assignment:
        return self._bind(
            address, function, on_threads, self._threads(address), function, *arguments
        )

    def wait_for_one(self) -> str:
        self.poll()
        while not self.ready:
            self.poll()
        return self.ready[0]

    def poll(self) -> None:
        """Wait a moment, and note who has come and gone. Raise if nobody can do the work."""
        time.sleep(_POLL_SECONDS)
        if time.monotonic() > self._called + _ROLL_CALL_SECONDS:
            self._call_the_roll()
        for address in self.present - self._profiles.keys() - self.examining.keys():
            self.examining[address] = self._bind(address, examine, examine, self._needs)
        for address in [address for address, each in self.examining.items() if each.is_over]:
            self._admit(address)

    def _call_the_roll(self) -> None:
        try:
            self.present = set(self.client.nthreads())
        except (OSError, RuntimeError, AttributeError):  # A closed client has no scheduler to ask.
            raise InputError(
                "The scheduler has stopped. Start it again, and the same command resumes."
            ) from None
        self._called = now = time.monotonic()
        self._profiles = {k: each for k, each in self._profiles.items() if k in self.present}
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
        """Share a machine's cores between the workers that may run on them."""
        own = self._profiles[address]
        if (own.host, own.process) == (socket.gethostname(), os.getpid()):
            return None  # The caller's own process keeps its setting.
        sharing = sum(
            each.host == own.host and not each.cores.isdisjoint(own.cores)
            for each in self._profiles.values()
        )
        return own.given_threads or max(1, min(own.granted_cores, own.usable_cores // sharing))

    def _bind(
        self, address: str, named: Callable[..., Any], function: Callable[..., Any], *arguments: Any
    ) -> Assignment:
        # A closure, so that Dask pickles the call whole, with any functions of the user's in it.
        def on_worker() -> Any:
            return function(*arguments)

        on_worker.__name__ = getattr(named, "__name__", "call").strip("_")
        return Assignment(
            self, address, self.client.submit(on_worker, workers=[address], pure=False)
        )


@dataclass
class _Running:
    task: Task
    assignment: Assignment
    from_step: int | None
    share: float = 0.0
    asked_to_pause: bool = False


class Dispatch:
    def __init__(self, pool: WorkerPool, tasks: Sequence[Task], store: CellStore) -> None:
        self._pool, self._store = pool, store
        self._waiting = sorted(tasks, key=lambda task: task.work)
        self._running: dict[str, _Running] = {}
        self._fruitless: dict[tuple[object, ...], int] = {}
        self._failures: dict[Job, Failure] = {}
        self._done = 0.0
        self._topic = f"dropsde-{secrets.token_hex(8)}"

    def run(self, report: Report) -> dict[Job, Failure]:
        total, shown = sum(task.work for task in self._waiting), 0.0
        self._pool.client.subscribe_topic(self._topic, self._note_progress)
        try:
            while self._waiting or self._running:
                self._pool.poll()
                for address in [k for k, each in self._running.items() if each.assignment.is_over]:
                    self._settle(self._running.pop(address))
                self._occupy_idle_workers()
                under_way = sum(each.share * each.task.work for each in self._running.values())
                report(shown := max(shown, (self._done + under_way) / total))
        finally:
            for each in self._running.values():
                each.assignment.close()
        self._pool.client.unsubscribe_topic(self._topic)
        return self._failures

    def _note_progress(self, event: tuple[float, Sequence]) -> None:
        key, share = event[1]
        for each in list(self._running.values()):
            if each.assignment.future.key == key:
                each.share = share

    def _occupy_idle_workers(self) -> None:
        idle = [address for address in self._pool.ready if address not in self._running]
        if not idle:
            return
        self._cut(len(idle) + len(self._pool.examining))
        shared = self._store if isinstance(self._store, FolderStore) else None
        while idle and self._waiting:
            address, task = idle.pop(), self._waiting.pop()
            step = saved_step(task, self._store)
            assignment = self._pool.submit(address, run_batch, task, shared, self._topic)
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
        key = lost.task.jobs, lost.task.replicas
        has_moved = saved_step(lost.task, self._store) != lost.from_step
        self._fruitless[key] = 0 if has_moved else self._fruitless.get(key, 0) + 1
        return self._fruitless[key] >= ATTEMPTS


def _is_divisible(task: Task) -> bool:
    return len(task.jobs) * len(task.replicas) > 1
