"""The product's run loop beside torchsde, diffrax and a JAX scan, on the same sweep."""

import math
import os
from dataclasses import replace

import jax
import numpy as np
import torch

import dropsde
from benchmarks import student_peers as peers
from benchmarks.measure import best_seconds, fresh_run, is_quick, run_loop
from dropsde.objectives.base import build_objective

GAMMAS, SIGMAS, DT = [1e-3, 1e-2, 0.1, 1, 10], [0.25, 0.5, 1], 0.05


def sweep(dim: int, width: int, steps: int, replicas: int = 8, device: str = "cpu") -> dict:
    return {
        "replicas": replicas,
        "model": {"kind": "student_teacher", "width": width, "dim": dim},
        "noise": {"kind": "ou"},
        "dynamics": {"kind": "flow", "dt": DT, "duration": steps * DT},
        # The peers keep only the end.
        "record": {"points": 2},
        "sweep": {"noise.gamma": GAMMAS, "noise.sigma": SIGMAS},
        "baselines": [],
        "analyses": [],
        "device": device,
    }


def same_work(scenario: dict, steps: int) -> peers.Work:
    settings = dropsde.Scenario(**scenario)
    cells = list(settings.cells.values())
    model = build_objective(cells[0], range(settings.replicas)).model
    gamma, sigma = np.array([(cell.noise.gamma, cell.noise.sigma) for cell in cells], np.float32).T
    weights = model.units(model.initial_weights()).numpy()
    return peers.Work(weights, model.teacher.numpy(), gamma, sigma, DT, steps)


def confirm_peers(makers: dict, scenario: dict) -> None:
    """With the noise off, every peer must land where the product does."""
    steps = 20
    quiet = scenario | {"noise": "none", "sweep": {}}
    quiet["dynamics"] = scenario["dynamics"] | {"duration": steps * DT}
    expected = dropsde.run(quiet, quiet=True)["weights"].isel(snapshot=-1).values
    work = same_work(scenario, steps)
    for name, make in makers.items():
        reached = make(replace(work, sigma=0 * work.sigma))()[0]
        assert np.quantile(abs(reached - expected), 0.99) < 1e-4, f"{name} solves another problem"


def compare(makers: dict, scenario: dict, peer_steps: int) -> float:
    """Print each one's time per step of one path, and return the product's in microseconds."""
    confirm_peers(makers, scenario)
    steps = round(scenario["dynamics"]["duration"] / DT)
    paths = scenario["replicas"] * len(dropsde.Scenario(**scenario).cells)
    work = same_work(scenario, peer_steps)
    times = best_seconds(
        {"dropsde": run_loop(scenario)} | {k: make(work) for k, make in makers.items()}
    )
    own = times.pop("dropsde") / steps / paths * 1e6
    model = scenario["model"]
    print(f"\ndim {model['dim']}, width {model['width']}, {paths} paths: us per step of one path")
    print(f"  {'dropsde':<24}{own:9.3f}")
    for name, time in times.items():
        each = time / peer_steps / paths * 1e6
        print(f"  {name:<24}{each:9.3f}{each / own:8.1f} x")
    return own


def arithmetic_floor(dim: int, width: int) -> float:
    """Microseconds for the algorithm's arithmetic at the rate of a large float32 matrix product.

    One operation is one lane of a multiply-add; an add, a comparison or a root counts as one.
    """
    rows = width + 3
    planar = 2 * rows * rows + 75 * rows  # ranking; folding, angles, sums and the step
    pairwise = width * rows * (2 * dim + 20)  # two products; the angle and its sine
    operations = planar if dim == 2 else pairwise
    operations += 2 * width + 70 * width / (len(GAMMAS) * len(SIGMAS))  # OU; shared normals
    matrix = torch.randn(1024, 1024).numpy()
    product = best_seconds({"": lambda: matrix @ matrix}, rounds=20)[""]
    return operations / (1024**3 / product) * 1e6


def main() -> None:
    quick = is_quick(__doc__)
    cores = math.gcd(8, os.cpu_count())
    jax.config.update("jax_num_cpu_devices", cores)
    makers = {"torchsde": peers.with_torchsde}
    for name, make in {"diffrax": peers.with_diffrax, "JAX scan": peers.with_jax_scan}.items():
        makers[f"{name}, jit"] = lambda work, make=make: make(work, 1)
        makers[f"{name}, pmap"] = lambda work, make=make: make(work, cores)

    for dim, width, steps, peer_steps in ((2, 50, 20_000, 1000), (16, 64, 2000, 200)):
        steps, peer_steps = (20, 5) if quick else (steps, peer_steps)
        own = compare(makers, sweep(dim, width, steps), peer_steps)
        floor = arithmetic_floor(dim, width)
        print(f"  {'arithmetic floor':<24}{floor:9.3f}; dropsde takes {own / floor:.1f} times that")

    print("\nPeak memory of a whole process, dim 2")
    for steps in (20,) if quick else (2000, 20_000, 200_000):
        print(f"  {steps:>9,} steps{fresh_run(sweep(2, 50, steps))[1]:8.0f} MB")


if __name__ == "__main__":
    main()
