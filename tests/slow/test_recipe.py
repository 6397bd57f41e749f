"""The manual's recipe for several machines, as it is written, on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil

import dropsde
from dropsde.runner.cluster import _stop
from tests.test_docs import blocks, text_of


def test_the_cluster_serves_only_a_run_with_its_certificate(here):
    section = text_of("gpu-and-clusters").partition("### Several machines")[2]
    certificate, settings, programs = (code for _, code in blocks(section)[:3])
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {
        "HOME": str(here),
        "HOST": "127.0.0.1",
        "NODE": "127.0.0.1",
        "PATH": path,
    }

    def shell(script):
        return subprocess.run(
            ["bash", "-c", script], env=environment, capture_output=True, text=True
        )

    assert shell(certificate).returncode == 0
    assert (here / "dask.pem").stat().st_mode & 0o077 == 0
    run = f"python -m dropsde run small.yaml --no-figures --scheduler tls://$HOST:{port} --out "
    with ExitStack() as stack:
        for program in programs.replace("8786", port).replace("\\\n", "").splitlines():
            process = subprocess.Popen(["bash", "-c", settings + program], env=environment)
            stack.callback(_stop, process)
        done = shell(settings + run + "out")
        assert (done.returncode, done.stderr) == (0, "")
        processes = psutil.Process().children(recursive=True)
        sockets = [each for process in processes for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
        for script in (run, run.replace("tls:", "tcp:")):
            refused = shell(script + "other")
            assert refused.returncode == 2
            assert "admits this run" in refused.stderr
    expected = dropsde.run("small.yaml", quiet=True)
    assert dropsde.open_results("out")["weights"].equals(expected["weights"])
