"""The run loop of each small model beside the fastest of four JAX scans, on the same sweep."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np

import dropsde
from benchmarks.measure import (
    best_seconds,
    device_per_core,
    options,
    print_floor,
    print_times,
    run_loop,
)
from benchmarks.scan_peer import GENERATORS, Sweep, with_scan
from dropsde.engines.batch import Batch
from dropsde.engines.choice import engine_of
from dropsde.results.cells import MemoryStore
from dropsde.runner.plan import Plan

OU = {
    "replicas": 16,
    "noise": {"kind": "ou"},
    "sweep": {"noise.gamma": [0.01, 0.1, 1, 10], "noise.sigma": [0.125, 0.25, 0.5]},
}
MASKS = {
    "replicas": 8,
    "noise": {"kind": "bernoulli", "per": "example"},
    "sweep": {"noise.p": [0.1, 0.2, 0.3, 0.5]},
}
LABEL_NOISE = {
    "replicas": 8,
    "noise": {"kind": "gaussian", "at": "labels"},
    "sweep": {"noise.sigma": [0.125, 0.25, 0.5, 1]},
}
FACTORS = {"width": 8, "target": {"shape": [8, 6], "rank": 3}}


def population_sensing(w, eta, target):
    return (((w["u"] * (1 + eta)) @ w["v"].T - target) ** 2).sum()


def sampled_sensing(w, eta, x, y):
    return ((x @ ((w["u"] * (1 + eta)) @ w["v"].T).reshape(-1, 1) - y) ** 2).mean()


def population_completion(w, eta, target):
    return population_sensing(w, eta, target) / target.size


def network(w, eta, x, y):
    units = jax.nn.relu(x @ w["features.1.weight"].T) * (1 + eta)
    return ((units @ w["readout.weight"].T - y) ** 2).mean()


def linear(w, eta, x, y):
    return (((x * (1 + eta)) @ w["readout.weight"].T - y) ** 2).mean()


def sparse(w, eta, x, y):
    return ((x @ (w["v"] ** 2)[:, None] - y - eta) ** 2).mean()


def target(objective) -> dict:
    left, right = objective.model.target
    return {"target": (left @ right.T)[None]}


def examples(objective) -> dict:
    train = objective.sample.train
    return {"x": train.inputs.flatten(2), "y": train.targets}


@dataclass(frozen=True)
class Work:
    model: dict
    noise: dict
    loss: Callable
    constants: Callable
    steps: int
    peer_steps: int
    # In the matrix products of one path's step.
    multiplications: int

    def scenario(self, steps: int) -> dict:
        return self.noise | {
            "model": self.model,
            "dynamics": {"kind": "descent", "lr": 0.01, "steps": steps},
            # The peers keep only the end.
            "record": {"points": 2},
            "baselines": [],
            "analyses": [],
            "device": "cpu",
        }


WORK = {
    "sensing": Work(
        {"kind": "matrix_sensing"} | FACTORS,
        *(OU, population_sensing, target, 40_000, 4000, 3 * 8 * 6 * 8),
    ),
    "sampled-sensing": Work(
        {"kind": "matrix_sensing", "samples": 200} | FACTORS,
        *(OU, sampled_sensing, examples, 4000, 1000, (3 * 8 + 2 * 200) * 8 * 6),
    ),
    "network": Work(
        {"kind": "mlp", "width": 32, "samples": 200, "teacher": {"dim": 8}},
        *(MASKS, network, examples, 8000, 1000, 200 * 32 * (2 * 8 + 3)),
    ),
    "linear": Work(
        {"kind": "linear", "width": 32, "samples": 200},
        *(MASKS, linear, examples, 8000, 1000, 200 * 32 * 2),
    ),
    "population-completion": Work(
        {"kind": "matrix_completion"} | FACTORS,
        *(OU, population_completion, target, 40_000, 4000, 3 * 8 * 6 * 8),
    ),
    "sparse": Work(
        {"kind": "sparse_regression", "width": 100, "samples": 40, "init": 0.3},
        *(LABEL_NOISE, sparse, examples, 40_000, 4000, 2 * 40 * 100),
    ),
}


def batch_of(scenario: dict) -> Batch:
    (task,) = Plan(dropsde.Scenario(**scenario)).tasks(MemoryStore())
    return task.batch()


def confirm_peer(work: Work, sweep: Sweep, devices: int) -> None:
    """With the noise off, the scan must move the weights as the product does."""
    steps = 20
    batch = batch_of(work.scenario(steps) | {"noise": "none", "sweep": {}})
    state = batch.start()
    engine_of(batch.cell)(batch).advance(state, steps)
    quiet = replace(sweep, variance=0 * sweep.variance)
    reached = with_scan(quiet, steps, devices, GENERATORS[0])()
    for name, expected in batch.model.unpack(state.weights[0]).items():
        moved = np.linalg.norm(expected.numpy() - sweep.weights[name])
        missed = np.linalg.norm(expected.numpy() - reached[name][:, 0])
        assert missed < 1e-3 * moved, f"the scan solves another problem: {name} differs"


def compare(name: str, work: Work, cores: int, quick: bool) -> None:
    steps, peer_steps = (20, 5) if quick else (work.steps, work.peer_steps)
    scenario = work.scenario(steps)
    batch = batch_of(scenario)
    sweep, paths = Sweep.like(batch, work.loss, work.constants), np.prod(batch.shape)
    confirm_peer(work, sweep, cores)
    peers = {
        f"JAX scan, {how}, {generator}": with_scan(sweep, peer_steps, devices, generator)
        for how, devices in {"jit": 1, "pmap": cores}.items()
        for generator in GENERATORS[: 1 if quick else None]
    }
    times = best_seconds({"dropsde": run_loop(scenario)} | peers)
    times = {
        who: time / (steps if who == "dropsde" else peer_steps) / paths * 1e6
        for who, time in times.items()
    }
    print_times(f"{name}, {paths} paths, {batch.cell.engine}: us per step of one path", times)
    print_floor(work.multiplications, times["dropsde"] / 1e6)


def main() -> None:
    given, cores = options(__doc__, WORK), device_per_core()
    for name in given.parts:
        compare(name, WORK[name], cores, given.quick)


if __name__ == "__main__":
    main()
