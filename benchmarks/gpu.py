"""On one GPU: the student beside torchsde and a JAX scan, and what saves the torch engine launches.

With --quick it runs small, on the CPU if there is no GPU, and shows only that it works.
"""

import os
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch

import dropsde
from benchmarks import student_peers as peers
from benchmarks.cnn import write_images
from benchmarks.measure import best_seconds, is_quick
from benchmarks.student_teacher import compare, sweep
from dropsde.engines.devices import tf32_allowed
from dropsde.engines.graphs import GRAPH_STEPS
from dropsde.engines.torch_engine import TorchEngine
from dropsde.models.student.fused import MAX_DIM, MAX_PLANAR_WIDTH, MAX_WIDTH
from dropsde.results.cells import MemoryStore
from dropsde.runner.job import Task
from dropsde.runner.plan import Plan

# The dimension, the width and the replicas of 16 cells. The last two are the kernel's limits.
STUDENTS = (2, 128, 256), (2, MAX_PLANAR_WIDTH, 64), (MAX_DIM, MAX_WIDTH, 64)
# Whether the torch engine keeps its CUDA graphs, and its noise kernel.
VARIANTS = {
    "as it runs": (True, True),
    "no graphs": (False, True),
    "no noise kernel": (True, False),
}


def compare_student(dim: int, width: int, replicas: int, device: str, quick: bool) -> None:
    steps, peer_steps = (20, 5) if quick else (20_000, 1000) if dim == 2 else (2000, 200)
    scenario = sweep(dim, width, steps, 2 if quick else replicas, device)
    scenario["sweep"] = {"noise.gamma": [0.01, 0.1, 1, 10], "noise.sigma": [0.125, 0.25, 0.5, 1]}
    makers = {
        "torchsde": lambda work: peers.with_torchsde(work, device),
        "JAX scan, batched": lambda work: peers.with_jax_scan(work, 1, "batched"),
        "JAX scan, vmap": lambda work: peers.with_jax_scan(work, 1, "vmap"),
    }
    compare(makers, scenario, peer_steps)
    # A kernel that fails its trial is replaced, and the figure is then another engine's.
    print(f"  dropsde ran {Plan(dropsde.Scenario(**scenario)).choices[0]}")


def stepping(task: Task, steps: int, graphs: bool, noise_kernel: bool):
    """Return a function that takes a batch's steps, and waits until the device has done them."""
    engine = TorchEngine(task.batch())
    engine.uses_graphs &= graphs
    for process in () if noise_kernel else engine.batch.samplers:
        process.device_kernel = None

    state = engine.batch.start()

    def run() -> float:
        # It goes on from the last call, since a graph is recorded for one state.
        engine.advance(state, steps)
        return float(state.weights.sum())

    return run


def compare_launching(name: str, settings: dict, device: str, quick: bool) -> None:
    steps = 2 if quick else 32 * GRAPH_STEPS[0]
    scenario = dropsde.Scenario(
        replicas=1 if quick else 8,
        noise={"kind": "ou", "sigma": 0.5},
        dynamics={"kind": "descent", "lr": 0.01, "batch_size": 128, "steps": steps},
        sweep={"noise.gamma": [0.01, 0.1, 1, 10]},
        baselines=[],
        engine="torch",
        device=device,
        **settings,
    )
    task = Plan(scenario).tasks(MemoryStore())[0]
    with tf32_allowed(False, device):
        times = best_seconds({k: stepping(task, steps, *each) for k, each in VARIANTS.items()})
    paths = len(task.jobs) * len(task.replicas)
    print(f"\n{name} on the torch engine, {paths} paths: us per step of one path")
    for variant, time in times.items():
        print(
            f"  {variant:<24}{time / steps / paths * 1e6:9.1f}{time / times['as it runs']:8.1f} x"
        )


def main() -> None:
    # JAX would otherwise take most of the card's memory from the other two.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    quick = is_quick(__doc__)
    on_gpu = torch.cuda.is_available() and jax.default_backend() == "gpu"
    if not (on_gpu or quick):
        sys.exit("Both torch and JAX must see a GPU. With --quick, this runs small on the CPU.")
    device = "cuda" if on_gpu else "cpu"
    print(torch.cuda.get_device_name() if on_gpu else "No GPU: these are not GPU figures")
    jax.config.update("jax_default_matmul_precision", "highest")

    for student in STUDENTS[: 1 if quick else None]:
        compare_student(*student, device, quick)

    dense = {"model": {"kind": "mlp", "width": 32, "samples": 256}}
    compare_launching("A dense network of width 32", dense, device, quick)
    with tempfile.TemporaryDirectory() as folder:
        draw = np.random.default_rng(0).integers
        write_images(Path(folder), draw(0, 256, (1024, 28, 28), "u1"), draw(0, 10, 1024, "u1"))
        cnn = {"model": {"kind": "cnn", "width": 32}, "data": {"kind": "mnist", "path": folder}}
        compare_launching("The CNN of width 32", cnn, device, quick)


if __name__ == "__main__":
    main()
