"""What ten times the width, replicas, cells or steps costs, and the memory of 1,000 cells."""

import tempfile

from benchmarks.measure import best_seconds, fresh_run, is_quick, run_loop


def sweep(width: int = 50, replicas: int = 8, cells: int = 4, steps: int = 10_000) -> dict:
    return {
        "replicas": replicas,
        "model": {"kind": "student_teacher", "width": width},
        "noise": {"kind": "ou", "sigma": 0.5},
        "dynamics": {"kind": "flow", "dt": 0.05, "duration": 0.05 * steps},
        "record": {"points": 2},
        "sweep": {"noise.gamma": {"from": 0.01, "to": 10, "points": cells, "spacing": "log"}},
        "baselines": [],
        "device": "cpu",
        # Under auto, the widest student and the weakest noise would change to float64.
        "precision": "float32",
    }


def main() -> None:
    quick = is_quick(__doc__)
    steps = 10 if quick else 10_000
    for name, size in {"width": 500, "replicas": 8, "cells": 4, "steps": steps}.items():
        base = {"steps": steps // 10 if name == "width" else steps}
        runs = {factor: run_loop(sweep(**base | {name: factor * size})) for factor in (1, 10)}
        times = best_seconds(runs, rounds=1 if quick else 2)
        print(f"  {name} from {size:,} to {10 * size:,}: {times[10] / times[1]:.1f} times the time")

    gammas, sigmas = (2, 2) if quick else (40, 25)
    large = sweep(cells=gammas, steps=2 * steps) | {
        "record": {},
        "baselines": ["noiseless", "averaged"],
    }
    large["sweep"]["noise.sigma"] = {"from": 0.04, "to": 1, "points": sigmas}
    with tempfile.TemporaryDirectory() as folder:
        time, peak = fresh_run(large, folder)
    print(
        f"  {gammas * sigmas:,} cells with baselines, analyses and figures: {time:.0f} s, "
        f"{peak:.0f} MB"
    )


if __name__ == "__main__":
    main()
