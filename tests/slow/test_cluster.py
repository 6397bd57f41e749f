import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import distributed
import loky
import pytest
import torch
import xarray as xr

import dropsde
from dropsde.results.cells import FolderStore, MemoryStore
from dropsde.runner import cluster, execute, pool, worker
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from tests.helpers import FLOW, run, scenario, student

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
LONG = {"model": student(width=50), "precision": "float32", "sweep": {"noise.gamma": [1, 2]}}


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    """A real scheduler and two worker processes on loopback. The first is under Dask's nanny."""
    file = tmp_path_factory.mktemp("dask") / "scheduler.json"
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    one = ["worker", "--nthreads", "1", "--memory-limit", "0"]
    programs = [["scheduler", "--port", "0"], one, [*one, "--no-nanny"]]
    plain = {name: each for name, each in os.environ.items() if "_NUM_THREADS" not in name}
    with ExitStack() as stack:
        processes = []
        for program in programs:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *program, *common, "--scheduler-file", file],
                env=plain | ({"OMP_NUM_THREADS": "1"} if "--no-nanny" in program else {}),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.callback(cluster._stop, process)
            processes.append(process)
        client = stack.enter_context(
            distributed.Client(scheduler_file=str(file), set_as_default=False)
        )
        client.wait_for_workers(2, 60)
        yield client, processes[1:]


def test_with_a_worker_killed_midway_the_results_are_the_local_ones(dask, tmp_path):
    client, workers = dask
    long = scenario(**LONG, dynamics=FLOW | {"duration": 15_000}, replicas=4)

    def kill_one_at_work():
        while (
            sum(any("run" in str(key) for key in keys) for keys in client.processing().values()) < 2
        ):
            time.sleep(0.02)
        time.sleep(0.2)
        workers[1].kill()

    killer = threading.Thread(target=kill_one_at_work, daemon=True)
    killer.start()
    remote = dropsde.run(
        long, tmp_path, scheduler=client.scheduler.address, quiet=True, figures=False
    )
    assert workers[1].poll() == -9
    xr.testing.assert_identical(remote, dropsde.run(long, quiet=True))


def test_a_worker_under_a_nanny_gets_its_share_of_the_cores(dask):
    client, executor = dask[0], cluster.OnCluster(dask[0])
    (address,) = (
        k for k, nanny in client.run(lambda dask_worker: dask_worker.nanny).items() if nanny
    )
    assert client.run(lambda: os.environ["MKL_NUM_THREADS"], workers=[address]) == {address: "1"}
    while address not in executor._pool.ready:
        executor._pool.poll()
    share = max(1, loky.cpu_count(only_physical_cores=True) // len(executor._pool.ready))
    assert executor._pool.submit(address, torch.get_num_threads).future.result() == share


@pytest.mark.parametrize(
    ("workers", "threads"),
    [
        ([("a", range(32), 16, 16, None)], [16]),
        ([("a", range(8), 8, 8, None)] * 2 + [("b", range(8), 8, 8, None)], [4, 4, 8]),
        ([("a", range(4), 4, 4, None), ("a", range(4, 8), 4, 4, None)], [4, 4]),
        ([("a", range(64), 64, 8, None)] * 2, [8, 8]),
        ([("a", range(8), 8, 8, 3)], [3]),
    ],
    ids=["alone", "sharing", "bound to cores", "granted by Slurm", "named"],
)
def test_workers_share_the_cores_that_they_may_use(workers, threads):
    shared = pool.WorkerPool(None)
    shared._profiles = {
        k: worker.Profile(None, host, 0, frozenset(cores), *rest)
        for k, (host, cores, *rest) in enumerate(workers)
    }
    assert [shared._threads(k) for k in shared._profiles] == threads


@pytest.fixture
def growing(monkeypatch):
    """A cluster within this process that begins with one worker, and checkpoints at once."""
    monkeypatch.setattr("dropsde.runner.checkpoint.INTERVAL_SECONDS", 0)
    monkeypatch.setattr("dropsde.runner.checkpoint.MAX_SHARE_OF_TIME", 1e9)
    monkeypatch.setattr(worker, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(pool, "_UPDATE_SECONDS", 0.02)
    options = {"processes": False, "host": "127.0.0.1", "protocol": "tcp://", "memory_limit": 0}
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=1, dashboard_address="127.0.0.1:0", **options
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield local, client


def test_results_are_saved_beside_the_default_client_that_the_slurm_recipe_makes(growing, tmp_path):
    with distributed.Client(growing[0]) as client:
        results = dropsde.run(scenario(), tmp_path, scheduler=client, quiet=True, figures=False)
        xr.testing.assert_identical(dropsde.open_results(tmp_path), results)


@pytest.fixture
def slowly(monkeypatch):
    """Steps come one by one, slowly until `hurry` is set. `batches` notes who took which."""
    simulate, pace = execute.simulate, SimpleNamespace(hurry=threading.Event(), batches=[])

    def watched(engine, *given):
        def report(share):
            shares.append(share)
            given[-1](share)
            pace.hurry.wait(0.02)

        shares = []
        pace.batches.append((distributed.get_worker().address, engine.batch.shape, shares))
        engine.longest_block = 1
        return simulate(engine, *given[:-1], report)

    monkeypatch.setattr(execute, "simulate", watched)
    yield pace
    pace.hurry.set()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_begun(pace, batches=1):
    return lambda: len(pace.batches) >= batches and len(pace.batches[batches - 1][2]) > 2


def in_background(given, out, client):
    threads = ThreadPoolExecutor(1)
    running = threads.submit(dropsde.run, given, out, scheduler=client, quiet=True, figures=False)
    threads.shutdown(wait=False)
    return running


MANY_STEPS = {"dynamics": FLOW | {"duration": 50}, "record": {"points": 3}}


@pytest.mark.parametrize("has_folder", [True, False])
def test_a_late_worker_gets_half_of_a_running_batch(
    has_folder, growing, tmp_path, monkeypatch, request
):
    (local, client), expected = growing, run(**MANY_STEPS)
    monkeypatch.setattr(worker, "WORTH_SHARING_SECONDS", 0)
    pace = request.getfixturevalue("slowly")
    running = in_background(scenario(**MANY_STEPS), tmp_path if has_folder else None, client)
    until(has_begun(pace))
    local.scale(2)
    until(has_begun(pace, 3))
    pace.hurry.set()
    xr.testing.assert_allclose(running.result(), expected, rtol=1e-12)
    assert running.result()["weights"].equals(expected["weights"])
    whole, *halves = pace.batches
    assert [each[1] for each in pace.batches] == [(1, 2), (1, 1), (1, 1)]
    assert halves[0][0] != halves[1][0]
    assert [each[2][0] > whole[2][-1] for each in halves] == [has_folder] * 2


def test_a_late_worker_that_is_unfit_is_named_and_gets_no_work(
    growing, slowly, tmp_path, monkeypatch, caplog
):
    local, client = growing
    running = in_background(scenario(**MANY_STEPS), tmp_path, client)
    until(has_begun(slowly))
    monkeypatch.setattr(worker, "_appears", lambda token: False)
    local.scale(2)
    until(lambda: re.search("gets no work. It cannot write to", caplog.text))
    slowly.hurry.set()
    assert not running.result().attrs["problems"]
    assert len(slowly.batches) == 1
    with pytest.raises(dropsde.InputError, match=r"The worker at .* all workers share"):
        in_background(scenario(), tmp_path / "other", client).result()


def test_a_run_says_that_it_waits_and_goes_on_with_the_next_worker(
    growing, slowly, tmp_path, monkeypatch, caplog
):
    local, client = growing
    monkeypatch.setattr(pool, "NOTICE_SECONDS", 0)
    running = in_background(scenario(**MANY_STEPS), tmp_path, client)
    until(has_begun(slowly))
    local.scale(0)
    until(lambda: "The cluster has no worker" in caplog.text)
    local.scale(1)
    until(has_begun(slowly, 2))
    slowly.hurry.set()
    assert not running.result().attrs["problems"]
    assert slowly.batches[1][2][0] >= slowly.batches[0][2][2]


@pytest.mark.parametrize("end", ["interrupted", "killed"])
def test_a_worker_stops_writing_when_its_run_has_ended(end, growing, slowly, tmp_path):
    def report(share):
        if has_begun(slowly)():
            if end == "killed":
                client.close()  # The scheduler sees the same when a process dies.
            raise KeyboardInterrupt

    (local, client), store = growing, FolderStore(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        cluster.OnCluster(client).run(Plan(scenario(**MANY_STEPS)).tasks(store), store, report)
    until(lambda: not local.workers[0].state.executing)
    assert slowly.batches[0][2][-1] < 0.5
    assert [path.parent.name for path in tmp_path.rglob("*.npz")] == ["unfinished"]


def test_a_batch_outlasts_any_number_of_workers_only_while_it_moves_on(growing, monkeypatch):
    def lose(*given):
        attempts.append(None)
        raise worker._Cancelled

    attempts, store = [], MemoryStore()
    monkeypatch.setattr(worker, "run_task", lose)
    monkeypatch.setattr(pool, "saved_step", lambda task, store: min(len(attempts), 6))
    tasks = Plan(scenario()).tasks(store)
    (failure,) = cluster.OnCluster(growing[1]).run(tasks, store, lambda share: None).values()
    assert len(attempts) == 6 + pool.ATTEMPTS
    assert "longer walltime" in failure.summary


def test_failed_cells_are_all_named_and_the_users_objects_travel(dask):
    def loss(w, eta):
        return ((w * (1 + eta)).sum() - 1) ** 2

    def fragile(w, eta):
        if "run_batch" in str(distributed.get_worker().get_current_task()):
            calls.append(None)
        if len(calls) > 10:
            raise RuntimeError("no luck")
        return loss(w, eta)

    calls = []
    model = {"kind": "custom", "width": 2, "loss": loss, "init": [1, 2]}
    settings = scenario(
        model=model,
        cases={"good": {}, "bad": {"model.loss": fragile}},
        sweep={"noise.gamma": [1, 2]},
    )
    results = dropsde.run(settings, scheduler=dask[0], quiet=True)
    assert results.attrs["problems"].count("case=bad failed: RuntimeError: no luck") == 2
    assert results["loss"].sel(case="good").notnull().all()


def test_a_worker_that_lacks_the_data_the_memory_or_the_gpu_objects(tmp_path):
    (tmp_path / "t.csv").write_text("1,2\n3,4\n5,6\n")
    table = scenario(model={"kind": "linear"}, data={"kind": "table", "path": tmp_path / "t.csv"})
    job = Job.noisy(table.cells[()].but(engine="torch"))
    needs = worker.Needs({job.key: job}, tmp_path / "t.csv", 10**8)
    assert worker.objection_to(needs) is None
    assert "--memory-limit 0" in worker.objection_to(needs, dask_limit=10**8)
    assert "Give it more" in worker.objection_to(replace(needs, memory=10**15))
    on_gpu = Job(job.cell.but(device="cuda:99"))
    assert "GPU" in worker.objection_to(replace(needs, jobs={on_gpu.key: on_gpu}))
    needs = replace(needs, token=None)
    (tmp_path / "t.csv").write_text("1,2\n3,4\n5,67\n")
    assert "has other data" in worker.objection_to(needs)
    (tmp_path / "t.csv").unlink()
    assert "cannot read the data" in worker.objection_to(needs)


WITH_LOCAL_WORKERS = """
import asyncio, http.client, ssl, distributed, dropsde, psutil
from dropsde.runner.cluster import OnCluster

def admits(address, context):
    async def ask():
        arguments = {"ssl_context": context} if context else {}
        async with distributed.rpc(address, timeout=0.5, connection_args=arguments) as server:
            return await server.identity()

    try:
        return bool(asyncio.run(ask()))
    except OSError:
        return False

def who_is_admitted(address, security):
    contexts = {
        "own": security.get_connection_args("client")["ssl_context"],
        "other": distributed.Security.temporary().get_connection_args("client")["ssl_context"],
        "none": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    }
    for context in contexts.values():  # Each trusts the cluster, so any refusal is the cluster's.
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    admitted = [name for name, context in contexts.items() if admits(address, context)]
    return admitted + ["plain"] * admits(address.replace("tls:", "tcp:"), None)

def print_hosts(self):
    processes = psutil.Process(), *psutil.Process().children(recursive=True)
    sockets = (each for process in processes for each in process.net_connections())
    print("hosts:", *{each.laddr.ip for each in sockets if each.status == "LISTEN"})
    own = self._pool.client
    for address in (own.scheduler.address, min(own.nthreads())):
        print("admitted:", *who_is_admitted(address, own.security))
    page = http.client.HTTPConnection("127.0.0.1", own.cluster.scheduler.http_server.port)
    page.request("GET", "/info/main/logs.html")
    print("logs:", page.getresponse().status)
    close(self)

close, OnCluster.close = OnCluster.close, print_hosts
dropsde.run("small.yaml", "out", workers=2, figures=False)
"""


def test_local_workers_admit_only_their_run_and_serve_a_script_without_a_main_guard(here):
    (here / "script.py").write_text(WITH_LOCAL_WORKERS)
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stderr) == (0, "")
    seen = re.findall("^(?:hosts|admitted|logs): (.*)", done.stdout, re.MULTILINE)
    assert seen == ["127.0.0.1", "own", "own", "404"]
    assert dropsde.open_results("out")["weights"].equals(
        dropsde.run("small.yaml", quiet=True)["weights"]
    )
