"""Running a plan on a Dask cluster: one that exists, or one that is started on this machine."""

import logging
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import psutil
import torch

from dropsde.errors import Failure, InputError
from dropsde.results.cells import CellStore, FolderStore
from dropsde.runner.execute import Executor, Report
from dropsde.runner.job import Job, Task
from dropsde.runner.plan import Plan
from dropsde.scenario import Scenario

try:
    import cryptography  # noqa: F401 (Dask makes the run's certificate with it.)
    import dask.config
    from distributed import Client, LocalCluster, Security
except ImportError:
    raise InputError(
        'Workers need Dask and cryptography. From the checkout, run: pip install ".[cluster]"'
    ) from None

from dropsde.runner.pool import ATTEMPTS, Dispatcher, WorkerLostError, WorkerPool
from dropsde.runner.worker import Needs

T = TypeVar("T")
_START_SECONDS = 120
_MANUAL = "as the manual's page on clusters shows"
_log = logging.getLogger("dropsde")


class OnCluster(Executor):
    """An executor whose work is done by Dask workers.

    They write their cells and checkpoints into the results folder themselves.
    """

    def __init__(self, client: Client) -> None:
        self._pool = WorkerPool(client)
        self._token: Path | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function on any ready worker, and on another if that one is lost."""
        for _ in range(ATTEMPTS):
            assignment = self._pool.submit(self._pool.wait_for_one(), function, *arguments)
            with closing(assignment), suppress(WorkerLostError):
                while not assignment.is_over:
                    self._pool.poll()
                return assignment.result()
        raise InputError(
            f"{ATTEMPTS} workers in a row were lost while planning or analysing. Give them more "
            "memory (--memory-limit 0) or a longer walltime. The same command resumes."
        )

    def check(self, plan: Plan, store: CellStore) -> None:
        """Have every worker examined for this plan, and wait until one has passed."""
        super().check(plan, store)
        # One job of each sort is enough to examine a worker.
        examples = {
            (job.cell.data, job.cell.model.kind, job.placement, *job.cell.code_files.values()): job
            for job in plan.footprints
        }
        if isinstance(store, FolderStore) and not self._token:
            store.unfinished.mkdir(parents=True, exist_ok=True)
            self._token = store.unfinished / f"token-{secrets.token_hex(8)}"
            self._token.touch()
        jobs = {job.key: job for job in examples.values()}
        self._pool.require(Needs(jobs, self._token, plan.added_bytes))
        self._pool.wait_for_one()

    def run(self, tasks: Sequence[Task], store: CellStore, report: Report) -> dict[Job, Failure]:
        return Dispatcher(self._pool, tasks, store).run(report)

    def close(self) -> None:
        """Remove the file by which workers showed that they can see the results folder."""
        if self._token:
            self._token.unlink(missing_ok=True)


@contextmanager
def connected(scenario: Scenario, workers: int | None, scheduler: Any) -> Iterator[OnCluster]:
    """Yield an executor on a cluster, and afterwards close whatever was opened for it.

    `scheduler` is an address or a Dask client. Without one, `workers` are started on this machine.
    """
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
            # Dask raises the last two where an address and the settings for TLS do not agree.
            except (OSError, ValueError, TypeError, RuntimeError):
                raise InputError(
                    f"No scheduler at {scheduler} admits this run. Start one, and give the run its "
                    f"certificate, {_MANUAL}."
                ) from None
        if client.scheduler and client.scheduler.address.startswith(("tcp://", "ws://")):
            _log.warning(
                "Whoever can reach %s can run code as you. Give the cluster a certificate, %s.",
                client.scheduler.address,
                _MANUAL,
            )
        try:
            # A queue may take hours to grant a worker, so a caller's own client has no time limit.
            if client is not scheduler:
                client.wait_for_workers(workers or 1, _START_SECONDS)
        except TimeoutError:
            raise InputError(f"Too few workers have joined. Start them {_MANUAL}.") from None
        yield stack.enter_context(closing(OnCluster(client)))


@contextmanager
def _local_cluster(workers: int) -> Iterator[Client]:
    """Start a cluster on loopback that admits only holders of a certificate made for this run.

    Workers are programs of their own: each gets its GPU, and none reruns the caller's script.
    """
    security = Security.temporary()
    visible = os.environ.get(
        "CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))
    )
    gpus = visible.split(",")
    settings = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // workers)),
        "DASK_LOGGING__DISTRIBUTED": "error",
        # Other accounts can read a process's arguments, but not its environment.
        "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True",
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": security.tls_ca_file,
        "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
    }
    for role in ("WORKER", "CLIENT"):
        settings[f"DASK_DISTRIBUTED__COMM__TLS__{role}__CERT"] = security.tls_worker_cert
        settings[f"DASK_DISTRIBUTED__COMM__TLS__{role}__KEY"] = security.tls_worker_key
    with ExitStack() as stack:
        # Workers import from their scratch folder, and all accounts share Dask's default one.
        scratch = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        settings["DASK_TEMPORARY_DIRECTORY"] = scratch
        # Dask's web pages ask for no certificate, and show the logs and the running code.
        with dask.config.set(
            {"distributed.scheduler.http.routes": [], "temporary-directory": scratch}
        ):
            cluster = stack.enter_context(
                LocalCluster(
                    n_workers=0,
                    host="127.0.0.1",
                    security=security,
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
            gpu = {"CUDA_VISIBLE_DEVICES": gpus[worker % len(gpus)]}
            process = subprocess.Popen(
                program,
                env=os.environ | settings | gpu,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.callback(_stop, process)
        yield stack.enter_context(Client(cluster, security=security, set_as_default=False))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Kill a local worker and its children. This is safe: files are renamed only when complete."""
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            worker = psutil.Process(process.pid)
            for member in (worker, *worker.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
    process.wait()
