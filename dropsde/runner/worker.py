"""The worker's side of a cluster: checking that it can take part, and running one batch."""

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
from dropsde.runtime.memory import bytes_in_use, memory_limit

T = TypeVar("T")
# A batch that is nearer its end than this is not worth stopping and setting up again.
WORTH_SHARING_SECONDS = 10.0
_REPORT_SECONDS = 1.0
# Dask pauses a worker at this share of its memory limit, and kills it a little above.
_DASK_PAUSES_AT = 0.8
# What Dask's nanny sets MALLOC_TRIM_THRESHOLD_ to, and glibc's numbers for two options of mallopt.
_NANNYS_THRESHOLD = "65536"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The Dask keys of the running batches that the client would like to cut.
_asked_to_pause: set[str] = set()


class Stopped(Enum):
    """Why a batch came back unfinished."""

    PAUSED = auto()
    CANCELLED = auto()


class _Cancelled(BaseException):
    """Stops a batch that its run no longer wants."""


@dataclass(frozen=True)
class Needs:
    """What a worker must have to take part in a run."""

    # One job for each data set, code file and device of the run, under the key that the plan has
    # for it. A worker with other data or code computes another key.
    jobs: dict[str, Job]
    # A file in the results folder, which a worker sees only if it shares that file system.
    token: Path | None
    # The bytes that the run adds to a process.
    memory: int


@dataclass(frozen=True)
class Profile:
    """What a worker has found out about itself."""

    # Why it cannot take part, as the rest of a sentence about it.
    objection: str | None
    host: str = ""
    process: int = 0
    cores: frozenset[int] = frozenset()
    # The number of cores without hyper-threads, and within a container's quota.
    usable_cores: int = 1
    # The number that Slurm has granted. It need not bind a job to its cores.
    granted_cores: int = 1
    # What the user has set in OMP_NUM_THREADS.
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
    """Say why this process cannot take part, if it lacks the folder, data, device or memory."""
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
    in_memory, reporter = MemoryStore(), _ProgressReporter(topic, has_checkpoints=store is not None)
    try:
        run_task(task, store or in_memory, reporter.report, reporter.stop_if_cancelled)
    except Paused:
        return Stopped.PAUSED
    except _Cancelled:
        return Stopped.CANCELLED
    finally:
        _asked_to_pause.discard(reporter.key)
    return in_memory


def ask_to_pause(key: str) -> None:
    """Ask the batch with this Dask key to stop at a checkpoint, so that it can be shared."""
    _asked_to_pause.add(key)


class _ProgressReporter:
    """Sends a batch's progress to the client, and stops the batch if the client wants that.

    Dask cannot stop a running task, so the task itself has to look.
    """

    def __init__(self, topic: str, has_checkpoints: bool) -> None:
        self._worker, self._topic, self._has_checkpoints = get_worker(), topic, has_checkpoints
        self.key = str(self._worker.get_current_task())
        self._started = self._reported = time.monotonic()
        # The time and the share of the first report, which comes after setting up and compiling.
        self._first: tuple[float, float] | None = None

    def stop_if_cancelled(self) -> None:
        """Raise if the task was cancelled. The scheduler also does that when a client is killed."""
        task = self._worker.state.tasks.get(self.key)
        is_open = self._worker.status.name in ("running", "paused", "closing_gracefully")
        if not (is_open and task and task.state == "executing"):
            raise _Cancelled

    def report(self, share: float) -> None:
        """Send the share that is done. Pause on request, if enough work is left to share."""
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
    """Tell whether a file shows up here within two seconds, in a folder that can be written."""
    # A network file system may show a new file a little late.
    for _ in range(10):
        if token.exists():
            return os.access(token.parent, os.W_OK)
        time.sleep(0.2)
    return False
