import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import distributed
import pytest
import xarray as xr

import dropsde
from dropsde.runner import cluster
from tests.helpers import FLOW, scenario, student

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    """A real scheduler and two worker processes on loopback."""
    file = tmp_path_factory.mktemp("dask") / "scheduler.json"
    common = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        file,
    ]
    programs = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--no-nanny"]] * 2]
    with ExitStack() as stack:
        processes = []
        for program in programs:
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *program, *common],
                env=environment,
                stderr=subprocess.DEVNULL,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        client = stack.enter_context(
            distributed.Client(scheduler_file=str(file), set_as_default=False)
        )
        client.wait_for_workers(2, 60)
        yield client, processes[1:]


def test_with_a_worker_killed_midway_the_results_are_the_local_ones(dask, tmp_path):
    client, workers = dask
    long = scenario(
        model=student(width=50),
        dynamics=FLOW | {"duration": 15_000},
        precision="float32",
        replicas=4,
        sweep={"noise.gamma": [1, 2]},
    )

    def kill_one_at_work():
        while (
            sum(any("run" in str(key) for key in keys) for keys in client.processing().values()) < 2
        ):
            time.sleep(0.02)
        time.sleep(0.2)
        workers[0].kill()

    killer = threading.Thread(target=kill_one_at_work, daemon=True)
    killer.start()
    remote = dropsde.run(
        long, tmp_path, scheduler=client.scheduler.address, quiet=True, figures=False
    )
    assert workers[0].poll() == -9
    xr.testing.assert_identical(remote, dropsde.run(long, quiet=True))


def test_failed_cells_are_all_named_and_the_users_objects_travel(dask):
    def loss(w, eta):
        return ((w * (1 + eta)).sum() - 1) ** 2

    def fragile(w, eta):
        calls.append(None)
        if len(calls) > 3:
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


def test_a_worker_that_cannot_see_the_folder_or_the_data_objects(tmp_path):
    (tmp_path / "t.csv").write_text("1,2\n3,4\n5,6\n")
    table = scenario(model={"kind": "linear"}, data={"kind": "table", "path": tmp_path / "t.csv"})
    job = cluster.Job.noisy(table.cells[()])
    jobs = {job.key: job}
    assert cluster._objection(jobs, tmp_path / "t.csv") is None
    assert "all workers share" in cluster._objection(jobs, tmp_path / "cells/absent")
    (tmp_path / "t.csv").write_text("1,2\n3,4\n5,67\n")
    assert "has other data" in cluster._objection(jobs, None)
    (tmp_path / "t.csv").unlink()
    assert "cannot read the data" in cluster._objection(jobs, None)


def test_local_workers_serve_a_script_without_a_main_guard(here):
    (here / "script.py").write_text(
        "import dropsde\ndropsde.run('small.yaml', 'out', workers=2, figures=False)\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert dropsde.open_results("out")["weights"].equals(
        dropsde.run("small.yaml", quiet=True)["weights"]
    )
