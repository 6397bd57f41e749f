"""A Slurm of one node and two cores on loopback, from Debian's slurmctld, slurmd and munge."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
KillWait=5
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=9000
PartitionName=all Nodes=ALL Default=YES
"""


def output_of(*program):
    return subprocess.run(program, capture_output=True, text=True).stdout.strip()


def jobs():
    """Return the name, the state and the start of every job so far, in the order of submission."""
    listed = output_of("squeue", "--noheader", "--states=all", "--sort=i", "--format=%j %T %S")
    return [line.split() for line in listed.splitlines()]


@contextmanager
def one_node_slurm():
    host = socket.gethostname().partition(".")[0]
    # The daemons and the recipe's scheduler listen on the address of the machine's name.
    assert socket.gethostbyname(host) == "127.0.0.1", f"Map {host} to 127.0.0.1 in /etc/hosts."
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        folder.chmod(0o755)
        settings = CONFIGURATION.format(host=host, folder=folder, ports=_free_ports())
        (folder / "slurm.conf").write_text(settings)
        stack.enter_context(mock.patch.dict(os.environ, SLURM_CONF=str(folder / "slurm.conf")))

        def start(*program):
            daemon = stack.enter_context(subprocess.Popen(program))
            stack.callback(daemon.terminate)

        subprocess.run(["mungekey", f"--keyfile={folder}/munge.key"], check=True)
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        _wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        _wait_for(lambda: output_of("sinfo", "--noheader", "--format=%T") == "idle")
        stack.callback(_wait_for, lambda: not output_of("squeue", "--noheader"))
        stack.callback(output_of, "scancel", "--partition=all")
        yield


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return [each.getsockname()[1] for each in (a, b)]


def _wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "Slurm does not answer. Its log is in stderr."
        time.sleep(0.2)
