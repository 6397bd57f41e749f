"""What runs on a Dask worker."""

import ctypes
import os
import platform
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar

import loky
import psutil
import torch
from distributed import get_worker
from rich.filesize import decimal

from dropsde.engines.choice import choose
from dropsde.errors import InputError
from dropsde.results.cells import FolderStore, MemoryStore
from dropsde.runner.execute import Paused, run_task
from dropsde.runner.job import Job, Task
from dropsde.runner.memory import bytes_in_use, memory_limit

T = TypeVar("T")
# A batch that is nearer its end than this is not worth stopping and setting up again.
WORTH_SHARING_SECONDS = 10.0
_REPORT_SECONDS = 1.0
# Dask pauses a worker at this share of its memory limit, and kills it a little above.
_DASK_PAUSES_AT = 0.8
_NANNYS_THRESHOLD = "65536"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_asked_to_pause: set[str] = set()


class Stopped(Enum):
    """Why a batch came back unfinished."""

    PAUSED = auto()
    CANCELLED = auto()


class _Cancelled(BaseException):
    pass


@dataclass(frozen=True)
class Needs:
    """What a worker must have. `token` is a file that only this run's folder holds."""

    jobs: dict[str, Job]
    token: Path | None
    memory: int


@dataclass(frozen=True)
class Profile:
    objection: str | None
    host: str = ""
    process: int = 0
    cores: frozenset[int] = frozenset()
    # Without hyper-threads, and within a container's quota.
    usable_cores: int = 1
    # By Slurm, which need not bind a job to its cores.
    granted_cores: int = 1
    given_threads: int | None = None


def examine(needs: Needs | None) -> Profile:
    """Prepare this worker, and say what it has to offer or why it cannot take part."""
    _keep_freed_memory()
    cores = psutil.Process().cpu_affinity() if psutil.LINUX else range(os.cpu_count() or 1)
    usable = loky.cpu_count(only_physical_cores=True)
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK", usable))
    objection = objection_to(needs, get_worker().memory_manager.memory_limit) if needs else None
    process = socket.gethostname(), os.getpid()
    return Profile(objection, *process, frozenset(cores), usable, granted, _given_threads())


def objection_to(needs: Needs, dask_limit: int | None = None) -> str | None:
    if needs.token and not _appears(needs.token):
        remedy = "Put --out on a file system that all workers share."
        return f"cannot write to {needs.token.parents[2]}. {remedy}"
    try:
        if any(replace(job).key != key for key, job in needs.jobs.items()):
            return "has other data, or another version of dropsde. Give all workers the same."
    except (InputError, OSError) as error:
        return f"cannot read the data: {error}"
    for job in needs.jobs.values():
        try:
            choose(job.cell)
        except InputError as error:
            return f"cannot run {job.placement}, as the plan does. {error}"
    needed = bytes_in_use() + needs.memory
    if dask_limit and dask_limit < memory_limit() and needed > _DASK_PAUSES_AT * dask_limit:
        problem = f"needs about {decimal(needed)}, and Dask limits it to {decimal(dask_limit)}."
        return f"{problem} Start it with --memory-limit 0, or give its job more memory."
    if needed > memory_limit():
        return f"needs about {decimal(needed)} and has {decimal(memory_limit())}. Give it more."
    return None


def on_threads(threads: int | None, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function on so many threads, if any are given. Dask's nanny leaves torch only one."""
    if threads is None:
        return function(*arguments)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(before)


def run_batch(task: Task, store: FolderStore | None, topic: str) -> MemoryStore | Stopped:
    """Run a batch into `store`, or into the store that is returned. Progress goes to `topic`."""
    own, watch = MemoryStore(), _Watch(topic, has_checkpoints=store is not None)
    try:
        run_task(task, store or own, watch.report, watch.stop_if_cancelled)
    except Paused:
        return Stopped.PAUSED
    except _Cancelled:
        return Stopped.CANCELLED
    finally:
        _asked_to_pause.discard(watch.key)
    return own


def ask_to_pause(key: str) -> None:
    _asked_to_pause.add(key)


class _Watch:
    """Dask cannot stop a running task, so the task itself looks whether it is still wanted."""

    def __init__(self, topic: str, has_checkpoints: bool) -> None:
        self._worker, self._topic, self._has_checkpoints = get_worker(), topic, has_checkpoints
        self.key = str(self._worker.get_current_task())
        self._started = self._reported = time.monotonic()
        # The time and the share of the first report, which comes after setting up and compiling.
        self._first: tuple[float, float] | None = None

    def stop_if_cancelled(self) -> None:
        """The scheduler also cancels the tasks of a client that was killed."""
        task = self._worker.state.tasks.get(self.key)
        is_open = self._worker.status.name in ("running", "paused", "closing_gracefully")
        if not (is_open and task and task.state == "executing"):
            raise _Cancelled

    def report(self, share: float) -> None:
        self.stop_if_cancelled()
        now = time.monotonic()
        if self._first is None:
            self._first, self._reported = (now, share), now
        if now - self._reported < _REPORT_SECONDS or share <= self._first[1]:
            return
        self._reported = now
        self._worker.log_event(self._topic, [self.key, share])
        began, first_share = self._first
        left = (1 - share) * (now - began) / (share - first_share)
        is_long = left > max(WORTH_SHARING_SECONDS, 2 * (began - self._started))
        # Without a checkpoint, two workers that start again are faster only before half-time.
        if self.key in _asked_to_pause and is_long and (self._has_checkpoints or share < 0.5):
            raise Paused


def _keep_freed_memory() -> None:
    """Undo the nanny's default, under which glibc hands all freed memory back to the system.

    Each step of the torch engine would fault its tensors in again. Once glibc has been given a
    threshold it no longer adapts any, so these are the values at which its own would end.
    """
    if (
        os.environ.get("MALLOC_TRIM_THRESHOLD_") == _NANNYS_THRESHOLD
        and platform.libc_ver()[0] == "glibc"
    ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**26)


def _given_threads() -> int | None:
    """Return the threads that the user has named for this worker, if any."""
    named = os.environ.get("OMP_NUM_THREADS", "")
    if named == "1" and get_worker().nanny and (nanny := psutil.Process().parent()):
        # That is also the nanny's default. The environment that it started with tells which.
        named = nanny.environ().get("OMP_NUM_THREADS", "")
    return int(named) if named.isdigit() and int(named) else None


def _appears(token: Path) -> bool:
    # A network file system may show a new file a little late.
    for _ in range(10):
        if token.exists():
            return os.access(token.parent, os.W_OK)
        time.sleep(0.2)
    return False
