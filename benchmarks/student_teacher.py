"""The product's run loop beside torchsde, diffrax and a JAX scan, on the same sweep."""

from dataclasses import replace
from functools import partial

import numpy as np

import dropsde
from benchmarks import student_peers as peers
from benchmarks.measure import (
    best_seconds,
    device_per_core,
    is_quick,
    print_floor,
    print_times,
    run_loop,
)
from dropsde.objectives.base import build_objective
from dropsde.simd.polynomial import coefficients
from dropsde.theory.relu_field import angle_over_sine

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
    times = {
        name: time / (steps if name == "dropsde" else peer_steps) / paths * 1e6
        for name, time in times.items()
    }
    shape = "dim {dim}, width {width}".format(**scenario["model"])
    print_times(f"{shape}, {paths} paths: us per step of one path", times)
    return times["dropsde"]


def multiplications(dim: int, width: int) -> int:
    """Count those that a step needs for its gradient. Sums, roots, ranks and noise count as free.

    In the plane, a row has a polynomial for its angle, and a unit has 24 products besides. In
    space, a pair of rows has a cosine and a polynomial, and pulls on each of the two.
    """
    rows, degree = width + 3, len(coefficients(angle_over_sine, 0, 1, 32)) - 1
    if dim == 2:
        return rows * degree + width * 24
    pairs = width * (width - 1) // 2 + 3 * width
    return pairs * (dim + degree) + width * (rows - 1) * dim


def main() -> None:
    quick, cores = is_quick(__doc__), device_per_core()
    makers = {"torchsde": peers.with_torchsde}
    for name, make in {"diffrax": peers.with_diffrax, "JAX scan": peers.with_jax_scan}.items():
        for form in peers.FORMS:
            makers[f"{name}, {form}, jit"] = partial(make, devices=1, form=form)
            makers[f"{name}, {form}, pmap"] = partial(make, devices=cores, form=form)

    for dim, width, steps, peer_steps in ((2, 50, 20_000, 1000), (16, 64, 2000, 200)):
        steps, peer_steps = (20, 5) if quick else (steps, peer_steps)
        own = compare(makers, sweep(dim, width, steps), peer_steps)
        print_floor(multiplications(dim, width), own / 1e6)


if __name__ == "__main__":
    main()
