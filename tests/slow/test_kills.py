"""The command line, killed at random moments or out of disk space."""

import random
import signal
import subprocess
import sys
import time

import pytest
import xarray as xr

import dropsde
from dropsde.runner import execute
from tests.helpers import BERNOULLI, DESCENT, FLOW, run, scenario, student, write_idx

# The real command, but checkpointing at every chance, so that kills also land inside a save.
EAGER = (
    "import dropsde.runner.checkpoint as c; c.INTERVAL_SECONDS, c.MAX_SHARE_OF_TIME = 0, 1\n"
    "from dropsde.cli import main; main()"
)


def start(folder, prelude=""):
    arguments = ["run", folder / "s.yaml", "--out", folder / "out", "--no-figures"]
    program = [sys.executable, "-c", prelude + EAGER, *arguments]
    return subprocess.Popen(program, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_a_new_checkpoint(folder, process):
    since = time.time_ns()
    while process.poll() is None:
        for path in (folder / "out/cells/unfinished").glob("[0-9a-f]*.npz"):
            if path.exists() and path.stat().st_mtime_ns > since:
                return
        time.sleep(0.01)
    pytest.fail(f"The run ended before it could be stopped: {process.communicate()}")


@pytest.mark.parametrize("kind", ["fused", "cnn"])
def test_a_run_killed_at_random_moments_resumes_bit_for_bit(tmp_path, kind):
    write_idx(tmp_path)
    settings = {
        "fused": {
            "model": student(width=50),
            "dynamics": FLOW | {"duration": 40_000},
            "replicas": 4,
        },
        "cnn": {
            "model": {"kind": "cnn", "width": 16},
            "data": {"kind": "mnist", "path": tmp_path},
            "noise": BERNOULLI,
            "dynamics": DESCENT | {"lr": 0.01, "batch_size": 5, "steps": 800},
        },
    }[kind]
    whole = scenario(**settings, precision="float32", record={"points": 20, "spacing": "linear"})
    (tmp_path / "s.yaml").write_text(whole.to_yaml())
    moments = random.Random(kind)
    for stop in (signal.SIGKILL, signal.SIGINT if kind == "fused" else signal.SIGTERM):
        with start(tmp_path) as process:
            wait_for_a_new_checkpoint(tmp_path, process)
            time.sleep(moments.uniform(0, 0.15))
            process.send_signal(stop)
            errors = process.communicate()[1]
        assert process.returncode == (-9 if stop == signal.SIGKILL else 130)
        assert "Traceback" not in errors

    with pytest.raises(dropsde.InputError, match=r"unfinished run of other settings \(seed"):
        dropsde.run(whole.override({"seed": 1}), tmp_path / "out")
    shares, simulate = [], execute.simulate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execute, "simulate", lambda *given: simulate(*given[:-1], shares.append))
        resumed = dropsde.run(whole, tmp_path / "out", quiet=True, figures=False)
    assert shares[0] > 1 / (whole.dynamics.steps if kind == "cnn" else 800_000)
    xr.testing.assert_identical(resumed, dropsde.run(whole, quiet=True))
    assert not list((tmp_path / "out").rglob(".writing*"))


def test_a_full_disk_leaves_the_folder_readable(tmp_path):
    first = run(tmp_path / "out")
    (tmp_path / "s.yaml").write_text(scenario(replicas=3).to_yaml())
    room = (tmp_path / "out/results.nc").stat().st_size // 2
    with start(
        tmp_path, f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))\n"
    ) as process:
        errors = process.communicate()[1]
    assert process.returncode == 2
    assert "free space" in errors
    assert "Traceback" not in errors
    xr.testing.assert_identical(dropsde.open_results(tmp_path / "out"), first)
