"""Memory that must not grow with the steps or the runs, and that `check` must foresee."""

import gc

import numpy as np
import psutil

import dropsde
from benchmarks.measure import fresh_run, is_quick
from dropsde.runner.plan import Plan

ALONE = {"replicas": 1, "baselines": [], "analyses": [], "device": "cpu"}


FACTORS = {"width": 8, "target": {"shape": [8, 6], "rank": 3}}
# Each kernel's model, and steps enough to fill several blocks of noise.
ON_KERNELS = {
    "student": ({"kind": "student_teacher", "width": 50}, 100_000),
    "sensing": ({"kind": "matrix_sensing"} | FACTORS, 100_000),
    "completion": ({"kind": "matrix_completion", "samples": 30} | FACTORS, 100_000),
    "network": ({"kind": "mlp", "width": 32, "samples": 32}, 50_000),
}


def on_kernel(model: dict, steps: int) -> dict:
    return ALONE | {
        "replicas": 8,
        "model": model,
        "noise": {"kind": "bernoulli", "p": 0.2},
        "dynamics": {"kind": "descent", "lr": 0.001, "steps": steps},
        "engine": "fused",
    }


def online(engine: str, steps: int) -> dict:
    """Online SGD. Its examples would take 6.4 MB for every 1,000 steps, if they were kept."""
    scenario = on_kernel({"kind": "mlp", "width": 8, "teacher": {"dim": 200}}, steps)
    dynamics = scenario["dynamics"] | {"batch_size": 1}
    return scenario | {"dynamics": dynamics, "engine": engine, "record": {"points": 5}}


def drop_connect(width: int, steps: int) -> dict:
    return ALONE | {
        "model": {"kind": "mlp", "depth": 2, "width": width, "samples": 8, "test_samples": 8},
        "noise": {"kind": "bernoulli", "p": 0.2, "at": "weights"},
        "dynamics": {"kind": "descent", "lr": 0.001, "steps": steps},
        "record": {"points": 2},
    }


def beside_the_plan(quick: bool) -> None:
    many = on_kernel(ON_KERNELS["student"][0], 20) | {"record": {"points": 5}}
    large = {
        "40,000 replicas": many | {"replicas": 40 if quick else 40_000},
        "a million weights": drop_connect(10 if quick else 1000, 10),
    }
    for name, scenario in large.items():
        planned = Plan(dropsde.Scenario(**scenario)).peak_bytes / 1e6
        print(f"  {name}: {fresh_run(scenario)[1]:.0f} MB, where `check` says {planned:.0f} MB")


def run_on_fresh_arrays(seed: int, rows: int) -> float:
    """Return the megabytes in use afterwards."""
    x = np.random.default_rng(seed).normal(size=(rows, 100))
    scenario = ALONE | {
        "model": {"kind": "linear"},
        "data": {"kind": "arrays", "x": x, "y": x[:, 0]},
        "dynamics": {"kind": "descent", "lr": 0.01, "steps": 1},
    }
    dropsde.run(scenario, quiet=True)
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def main() -> None:
    quick = is_quick(__doc__)
    for name, (model, steps) in list(ON_KERNELS.items())[: 1 if quick else None]:
        steps = 10 if quick else steps
        dropsde.run(on_kernel(model, 1), quiet=True)  # The compiler's memory is not the run's.
        short, long = (fresh_run(on_kernel(model, k * steps))[1] for k in (1, 10))
        print(f"  {name}: {short:.0f} MB for {steps:,} steps, {long:.0f} MB for ten times as many")
    for engine, steps in [("torch", 10)] if quick else [("fused", 20_000), ("torch", 2000)]:
        dropsde.run(online(engine, 1), quiet=True)
        short, long = (fresh_run(online(engine, k * steps))[1] for k in (1, 10))
        print(
            f"  Online SGD on {engine}: {short:.0f} MB for {steps:,} steps, "
            f"{long:.0f} MB for ten times as many"
        )
    for width, steps in [(10, 10)] if quick else [(10, 10), (1000, 10), (1000, 1000)]:
        _, peak = fresh_run(drop_connect(width, steps))
        print(f"  DropConnect on {width * (width + 11):,} weights, {steps} steps: {peak:.0f} MB")
    beside_the_plan(quick)
    runs, rows = (6, 100) if quick else (50, 20_000)
    used = [run_on_fresh_arrays(seed, rows) for seed in range(runs)]
    print(
        f"  Runs on fresh arrays of {rows * 800 / 1e6:g} MB: {used[4]:.0f} MB after 5, "
        f"{used[-1]:.0f} MB after {runs}"
    )


if __name__ == "__main__":
    main()
