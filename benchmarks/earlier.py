"""The planar student's run loop beside that of an earlier commit, which COMMIT may name."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import best_seconds, is_quick, run_loop
from benchmarks.student_teacher import GAMMAS, SIGMAS, sweep

# The last commit before the kernels came to share one step loop.
COMMIT = os.environ.get("COMMIT", "21506df")
_RUN_ON_DEMAND = """
import json, sys
from benchmarks.measure import run_loop
run = run_loop(json.loads(sys.argv[1]))
for _ in sys.stdin:
    run()
    print(flush=True)
"""


@contextmanager
def run_loop_in(checkout: str, scenario: dict) -> Iterator[Callable[[], None]]:
    """Give `run_loop` of another checkout, which waits in a process of its own for its turn."""
    with subprocess.Popen(
        [sys.executable, "-c", _RUN_ON_DEMAND, json.dumps(scenario)],
        cwd=checkout,  # Python looks here first.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as other:

        def run() -> None:
            print(file=other.stdin, flush=True)
            if not other.stdout.readline():
                raise RuntimeError(f"the run of commit {COMMIT} failed")

        yield run


def main() -> None:
    steps = 20 if is_quick(__doc__) else 20_000
    scenario, root = sweep(2, 50, steps), Path(__file__).parents[1]
    archive = subprocess.run(["git", "archive", COMMIT], cwd=root, capture_output=True)
    if archive.returncode:
        print(f"  Not compared, because this checkout lacks commit {COMMIT}.")
        return
    with tempfile.TemporaryDirectory() as checkout:
        subprocess.run(["tar", "x"], input=archive.stdout, cwd=checkout, check=True)
        with run_loop_in(checkout, scenario) as earlier:
            times = best_seconds({"now": run_loop(scenario), "then": earlier}, rounds=5)
    paths = scenario["replicas"] * len(GAMMAS) * len(SIGMAS)
    now, then = (time / steps / paths * 1e6 for time in times.values())
    print(f"  {now:.3f} us per step of one path: {now / then:.2f} of the {then:.3f} at {COMMIT}")


if __name__ == "__main__":
    main()
