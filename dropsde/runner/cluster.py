"""Running a plan's batches on Dask workers."""

import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from dropsde.errors import Failure, InputError
from dropsde.results.cells import CellStore, FolderStore
from dropsde.runner.execute import Executor, Report
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from dropsde.runner.task import Task
from dropsde.scenario import Scenario

try:
    from distributed import Client, LocalCluster
except ImportError:
    raise InputError(
        'Workers need Dask. From the checkout, run: pip install ".[cluster]"'
    ) from None

from dropsde.runner.crew import Crew, WorkerLostError
from dropsde.runner.dispatch import ATTEMPTS, Dispatch
from dropsde.runner.worker import Needs

T = TypeVar("T")
_START_SECONDS = 120


class OnCluster(Executor):
    """Workers write their cells into the results folder themselves, and checkpoint there."""

    def __init__(self, client: Client) -> None:
        self._crew = Crew(client)
        self._token: Path | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        for _ in range(ATTEMPTS):
            assignment = self._crew.submit(self._crew.wait_for_one(), function, *arguments)
            with closing(assignment), suppress(WorkerLostError):
                while not assignment.is_over:
                    self._crew.poll()
                return assignment.result()
        raise InputError(
            f"{ATTEMPTS} workers in a row were lost while planning or analysing. Give them more "
            "memory (--memory-limit 0) or a longer walltime. The same command resumes."
        )

    def check(self, plan: Plan, store: CellStore) -> None:
        super().check(plan, store)
        kinds = {
            (job.cell.data, job.cell.model.kind, job.placement, *job.cell.code_files.values()): job
            for job in plan.footprints
        }
        if isinstance(store, FolderStore) and not self._token:
            store.unfinished.mkdir(parents=True, exist_ok=True)
            self._token = store.unfinished / f"token-{secrets.token_hex(8)}"
            self._token.touch()
        jobs = {job.key: job for job in kinds.values()}
        self._crew.require(Needs(jobs, self._token, plan.added_bytes))
        self._crew.wait_for_one()

    def run(self, tasks: Sequence[Task], store: CellStore, report: Report) -> dict[Job, Failure]:
        return Dispatch(self._crew, tasks, store).run(report)

    def close(self) -> None:
        if self._token:
            self._token.unlink(missing_ok=True)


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
            # A queue may take hours to grant a worker, so a caller's own client has no time limit.
            if client is not scheduler:
                client.wait_for_workers(workers or 1, _START_SECONDS)
        except TimeoutError:
            raise InputError(
                "Too few workers have joined. Start them with "
                "`dask worker ADDRESS --memory-limit 0`."
            ) from None
        yield stack.enter_context(closing(OnCluster(client)))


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
        # Even without a dashboard, a worker serves HTTP, and by default on every interface.
        options = (
            "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0 "
            "--nthreads 1 --memory-limit 0 --death-timeout 30"
        )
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
