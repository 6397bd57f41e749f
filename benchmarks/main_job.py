"""The main job from the command line, beside the first release's, which COMMIT may replace.

Each runs its own scenario file: the first release's has no prediction and no crossover.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.measure import is_quick

COMMIT = os.environ.get("COMMIT", "2cfe619")
ROOT = Path(__file__).parents[1]
_SHORT = "--set replicas=2 --set dynamics.duration=5 --set noise.gamma=[0.1,1] --set noise.sigma=1"


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def job(checkout: Path, flags: list[str], finished: bool = False) -> Cost:
    """Run it, and sample the memory of all its processes, counting what they share once."""
    if not finished:
        shutil.rmtree(checkout / "runs", ignore_errors=True)
    command = [sys.executable, "-m", "dropsde", "run", "scenarios/student_teacher.yaml", *flags]
    started, peak = time.perf_counter(), 0
    # Python looks for the package in the working folder first.
    with psutil.Popen(command, cwd=checkout, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            with suppress(psutil.Error):
                own, *helpers = (each.memory_info() for each in [child, *child.children()])
                peak = max(peak, own.rss + sum(each.rss - each.shared for each in helpers))
                child.wait(0.05)
    if child.returncode:
        raise RuntimeError(f"the run in {checkout} ended with status {child.returncode}")
    return Cost(time.perf_counter() - started, peak / 1e6)


def checkouts(folder: Path) -> dict[str, Path]:
    """Copy both releases without their caches, so that each has a true first run."""
    now, then = folder / "now", folder / "then"
    for part in ("dropsde", "scenarios"):
        shutil.copytree(ROOT / part, now / part, ignore=shutil.ignore_patterns("__pycache__"))
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        print(f"Not compared, because this checkout lacks commit {COMMIT}.")
        return {"now": now}
    then.mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=then, check=True)
    return {"now": now, COMMIT: then}


def main() -> None:
    flags, rounds = (_SHORT.split(), 1) if is_quick(__doc__) else ([], 3)
    with tempfile.TemporaryDirectory() as folder:
        releases = checkouts(Path(folder))
        costs = {"first run": {name: job(each, flags) for name, each in releases.items()}}
        for stage, finished in (("warm", False), ("finished folder", True)):
            # They take turns, so that a slow spell hits both.
            turns = [
                {name: job(each, flags, finished) for name, each in releases.items()}
                for _ in range(rounds)
            ]
            costs[stage] = {name: min(turn[name] for turn in turns) for name in releases}
    for stage, by_release in costs.items():
        parts = [f"{k} {v.seconds:5.1f} s, {v.megabytes:4.0f} MB" for k, v in by_release.items()]
        if COMMIT in by_release:
            parts.append(f"ratio {by_release['now'].seconds / by_release[COMMIT].seconds:.2f}")
        print(f"{stage:<16}", " | ".join(parts))


if __name__ == "__main__":
    main()
