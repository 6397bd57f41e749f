"""The main job from the command line: its first run, a warm one, and one on a finished folder.

With COMMIT in the environment, that commit's code and scenario file are timed too, in turns with
today's. The memory is the peak of all processes, and counts what they share once.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.measure import is_quick

COMMIT = os.environ.get("COMMIT")
ROOT = Path(__file__).parents[1]
_SHORT = (
    "--set replicas=2 --set dynamics.duration=1 --set noise.gamma=1 --set noise.sigma=1 "
    "--set baselines=[] --set analyses=[] --no-figures"
)
# Sampling more often would take time from the run, which uses both cores.
_SAMPLE_SECONDS = 0.1


class Cost(NamedTuple):
    seconds: float
    seconds_to_the_answer: float
    megabytes: float

    def __str__(self) -> str:
        answer = f"answer after {self.seconds_to_the_answer:5.2f} s"
        return f"{self.seconds:5.2f} s, {answer}, {self.megabytes:4.0f} MB"


def job(checkout: Path, out: Path, flags: list[str], finished: bool = False) -> Cost:
    """Run the main job of a checkout into `out`, which is emptied unless it is `finished`."""
    if not finished:
        shutil.rmtree(out, ignore_errors=True)
    # Python looks for the package in the working folder first.
    command = [sys.executable, "-m", "dropsde", "run", "scenarios/student_teacher.yaml"]
    command += ["--out", str(out), *flags]
    # An installed package has its bytecode.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    started = time.perf_counter()
    with (
        subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE) as run,
        ThreadPoolExecutor(1) as sampler,
    ):
        peak = sampler.submit(peak_bytes, psutil.Process(run.pid))
        # An empty line parts the plan from the answer.
        empty_lines = [time.perf_counter() for line in run.stdout if not line.strip()]
        status, ended = run.wait(), time.perf_counter()
    if status:
        raise RuntimeError(f"the run in {checkout} ended with status {status}")
    return Cost(ended - started, empty_lines[0] - started, peak.result() / 1e6)


def peak_bytes(process: psutil.Process) -> int:
    """Sample the memory of a process and its children until it ends."""
    peak = 0
    while process.is_running():
        with suppress(psutil.Error):
            helpers = [child.memory_info() for child in process.children()]
            unshared = sum(memory.rss - memory.shared for memory in helpers)
            peak = max(peak, process.memory_info().rss + unshared)
        time.sleep(_SAMPLE_SECONDS)
    return peak


def without_caches(folder: Path) -> Path:
    """Copy today's code into `folder`, so that it has a true first run."""
    for part in ("dropsde", "scenarios"):
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def checked_out(commit: str, folder: Path) -> Path:
    """Unpack a commit into `folder`."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"COMMIT={commit} cannot be read: {archive.stderr.decode().strip()}")
    folder.mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def main() -> None:
    quick = is_quick(__doc__)
    flags, rounds = (_SHORT.split(), 1) if quick else ([], 3)
    stages = [("warm", rounds, False), ("finished folder", rounds, True)]
    if not quick:
        stages.insert(0, ("first run", 1, False))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        checkouts = {"now": ROOT if quick else without_caches(folder / "now")}
        if COMMIT:
            checkouts[COMMIT] = checked_out(COMMIT, folder / "then")
        for stage, repeats, finished in stages:
            # They take turns, so that a slow spell hits both.
            turns = [
                [
                    job(checkout, folder / f"results-{number}", flags, finished)
                    for number, checkout in enumerate(checkouts.values())
                ]
                for _ in range(repeats)
            ]
            best = [min(costs) for costs in zip(*turns, strict=True)]
            parts = [f"{name} {cost}" for name, cost in zip(checkouts, best, strict=True)]
            if COMMIT:
                parts.append(f"ratio {best[0].seconds / best[1].seconds:.2f}")
            print(f"{stage:<16}", " | ".join(parts), flush=True)


if __name__ == "__main__":
    main()
