"""Timing and memory, the same way for the product and for its peers."""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping

import psutil
import torch

import dropsde
from benchmarks.peak import peak_rate
from dropsde.results.cells import MemoryStore
from dropsde.runner.execute import run_task
from dropsde.runner.plan import Plan
from dropsde.simd.vector import NATIVE


def options(description: str | None, parts: Collection[str] = ()) -> argparse.Namespace:
    """Read `quick`, and the `parts` to run, from the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a tiny run that only shows it works")
    if parts:
        parser.add_argument("--only", dest="parts", nargs="+", choices=parts, default=parts)
    given = parser.parse_args()
    threads, instructions = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    print(f"{threads} threads, torch with {instructions}, kernels with {NATIVE} lanes")
    return given


def is_quick(description: str | None) -> bool:
    return options(description).quick


def device_per_core() -> int:
    """Give JAX as many devices as share eight replicas evenly, and return their number."""
    import jax

    cores = math.gcd(8, os.cpu_count())
    jax.config.update("jax_num_cpu_devices", cores)
    return cores


def print_times(title: str, times: Mapping[str, float]) -> None:
    """List each time, and how many times the product's it is."""
    print(f"\n{title}")
    fastest = min((name for name in times if name != "dropsde"), key=times.get)
    for name, each in times.items():
        ratio = "" if name == "dropsde" else f"{each / times['dropsde']:8.2f} x"
        print(f"  {name:<32}{each:9.3f}{ratio}{'  (fastest peer)' * (name == fastest)}")


def print_floor(multiplications: float, own_seconds: float) -> None:
    """Compare a time with that of its multiplications alone, at the processor's peak rate."""
    floor = multiplications / peak_rate()
    print(
        f"  Floor at {peak_rate() / 1e9:.0f} billion multiplications a second: "
        f"{floor * 1e6:.3g} us; dropsde takes {own_seconds / floor:.1f} times that"
    )
    assert own_seconds > floor, "the floor counts more than the kernel does"


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def best_seconds(actions: Mapping[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """Each action's best time after a warm-up. They take turns, so a slow spell hits them all."""
    times = [{name: seconds(act) for name, act in actions.items()} for _ in range(rounds + 1)]
    return {name: min(each[name] for each in times[1:]) for name in actions}


def run_loop(scenario: dict):
    """All that a run does between its plan and its recordings: weights, noise, steps, measuring."""
    tasks = Plan(dropsde.Scenario(**scenario)).tasks(MemoryStore())
    return lambda: [run_task(task, MemoryStore()) for task in tasks]


def fresh_run(scenario: dict, out: str | None = None) -> tuple[float, float]:
    """The seconds and the peak megabytes of `dropsde.run` in a process of its own."""
    code = "import dropsde, json, sys; dropsde.run(*json.load(sys.stdin), quiet=True)"
    started = time.perf_counter()
    _, peak = fresh_process(code, [scenario, out])
    return time.perf_counter() - started, peak


def fresh_process(code: str, given: object) -> tuple[str, float]:
    """What the code prints and its peak megabytes, with `given` as JSON on its standard input."""
    pipes, peak = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, 0
    # Sampled, because the peak that the system reports starts from this process's own.
    with psutil.Popen([sys.executable, "-c", code], text=True, **pipes) as child:
        child.stdin.write(json.dumps(given))
        child.stdin.close()
        while child.poll() is None:
            peak = max(peak, child.memory_info().rss)
            time.sleep(0.005)
        printed = child.stdout.read()
    if child.returncode:
        raise RuntimeError(f"the process ended with status {child.returncode}")
    return printed, peak / 1e6
