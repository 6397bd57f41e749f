"""Running a plan's batches on Dask workers."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from dropsde.errors import Failure, InputError
from dropsde.results.cells import CellStore, FolderStore, MemoryStore
from dropsde.runner.execute import Executor, Report, run_task
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from dropsde.runner.task import Task
from dropsde.scenario import Scenario

try:
    from distributed import Client, LocalCluster, as_completed
except ImportError:
    raise InputError(
        'Workers need Dask. From the checkout, run: pip install ".[cluster]"'
    ) from None

T = TypeVar("T")
_START_SECONDS = 120


class OnCluster(Executor):
    """Workers write their cells into the results folder themselves, and checkpoint there.

    Dask gives a lost worker's batch to another, which goes on from that checkpoint.
    """

    def __init__(self, client: Client) -> None:
        self._client = client

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self._client.submit(_call(function, *arguments), pure=False).result()

    def check(self, plan: Plan, store: CellStore) -> None:
        jobs = {
            (job.cell.data, *job.cell.code_files.values()): job for job in plan.footprints
        }.values()
        with ExitStack() as stack:
            token = None
            if isinstance(store, FolderStore):
                token = Path(
                    stack.enter_context(
                        tempfile.NamedTemporaryFile(dir=store.folder, prefix=".")
                    ).name
                )
            answers = self._client.run(_call(_objection, {job.key: job for job in jobs}, token))
        for worker, objection in answers.items():
            if objection:
                raise InputError(f"The worker at {worker} {objection}")

    def run(self, tasks: Sequence[Task], store: CellStore, report: Report) -> dict[Job, Failure]:
        shared = store if isinstance(store, FolderStore) else None
        tasks = _enough_for(list(tasks), len(self._client.nthreads()), store)
        futures = {
            self._client.submit(_call(_run, task, shared), pure=False, priority=task.work): task
            for task in tasks
        }
        failures: dict[Job, Failure] = {}
        total, done = sum(task.work for task in tasks), 0.0
        try:
            for future in as_completed(futures, loop=self._client.loop):
                task = futures[future]
                try:
                    if pieces := future.result():
                        pieces.copy_into(store)
                except (InputError, OSError):
                    raise
                except Exception as error:
                    failures |= dict.fromkeys(task.jobs, Failure.of(error))
                done += task.work
                report(done / total)
        finally:
            self._client.cancel(list(futures))
        return failures


@contextmanager
def connected(scenario: Scenario, workers: int | None, scheduler: Any) -> Iterator[OnCluster]:
    """`scheduler` is an address or a client. Without one, `workers` are started on this machine."""
    if workers and any(":" in cell.device for cell in scenario.cells.values()):
        raise InputError(
            "Each worker gets its own GPU. Use device: cuda, and choose cards with "
            "CUDA_VISIBLE_DEVICES."
        )
    with ExitStack() as stack:
        if scheduler is None:
            client = stack.enter_context(_local_cluster(workers or 1))
        elif isinstance(scheduler, Client):
            client = scheduler
        else:
            try:
                client = stack.enter_context(Client(scheduler, timeout=10, set_as_default=False))
            except (OSError, ValueError):
                raise InputError(
                    f"No scheduler answers at {scheduler}. Start one with `dask scheduler`."
                ) from None
        try:
            # A queue may take hours to grant a worker, so a caller's own client is waited for.
            client.wait_for_workers(workers or 1, None if client is scheduler else _START_SECONDS)
        except TimeoutError:
            raise InputError(
                "Too few workers have joined. Start them with `dask worker ADDRESS`."
            ) from None
        yield OnCluster(client)


@contextmanager
def _local_cluster(workers: int) -> Iterator[Client]:
    """Workers are programs of their own: each gets its GPU, and none reruns the caller's script."""
    visible = os.environ.get(
        "CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))
    )
    gpus = visible.split(",")
    settings = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // workers)),
        "DASK_LOGGING__DISTRIBUTED": "error",
    }
    with ExitStack() as stack:
        cluster = stack.enter_context(
            LocalCluster(
                n_workers=0,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs="critical",
            )
        )
        options = "--host 127.0.0.1 --nthreads 1 --memory-limit 0 --no-dashboard --death-timeout 30"
        for worker in range(workers):
            program = [
                sys.executable,
                "-m",
                "dask",
                "worker",
                cluster.scheduler_address,
                *options.split(),
            ]
            own_gpu = {"CUDA_VISIBLE_DEVICES": gpus[worker % len(gpus)]}
            process = subprocess.Popen(
                program,
                env=os.environ | settings | own_gpu,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.callback(_stop, process)
        yield stack.enter_context(Client(cluster, set_as_default=False))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With the process that does its work. What that was writing is under a temporary name."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _enough_for(tasks: list[Task], workers: int, store: CellStore) -> list[Task]:
    """Halve the largest batches until none is more than a worker's share."""
    share = sum(task.work for task in tasks) / max(1, workers)
    ready = []
    while tasks:
        task = tasks.pop()
        if (
            task.work > share * 1.01
            and not store.has_checkpoint(task.key)
            and (halves := task.halves())
        ):
            tasks += halves
        else:
            ready.append(task)
    return ready


def _call(function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
    """Wrap a call, so that Dask pickles it whole, with any functions of the user's in it."""

    def on_worker() -> T:
        return function(*arguments)

    on_worker.__name__ = function.__name__.strip("_")
    return on_worker


def _run(task: Task, store: FolderStore | None) -> MemoryStore | None:
    own = MemoryStore()
    run_task(task, store or own)
    return None if store else own


def _objection(jobs: dict[str, Job], token: Path | None) -> str | None:
    if token and not _appears(token):
        return (
            f"cannot write to {token.parents[1]}. Put --out on a file system that all workers "
            "share."
        )
    try:
        same = all(replace(job).key == key for key, job in jobs.items())
    except (InputError, OSError) as error:
        return f"cannot read the data: {error}"
    return (
        None
        if same
        else "has other data, or another version of dropsde. Give all workers the same."
    )


def _appears(token: Path) -> bool:
    # A network file system may show a new file a little late.
    for _ in range(10):
        if token.exists():
            return os.access(token.parent, os.W_OK)
        time.sleep(0.2)
    return False
