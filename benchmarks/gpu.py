"""4,096 student-teacher paths of width 128 beside torchsde and a JAX scan, on one GPU.

With --quick it runs small, on the CPU if there is no GPU, and shows only that it works.
"""

import os
import sys

import jax
import torch

import dropsde
from benchmarks import student_peers as peers
from benchmarks.measure import is_quick
from benchmarks.student_teacher import compare, sweep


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

    scenario = sweep(2, 128, 20 if quick else 20_000, 2 if quick else 256, device)
    scenario["sweep"] = {"noise.gamma": [0.01, 0.1, 1, 10], "noise.sigma": [0.125, 0.25, 0.5, 1]}
    dropsde.check(scenario)
    makers = {
        "torchsde": lambda work: peers.with_torchsde(work, device),
        "JAX scan, jit": lambda work: peers.with_jax_scan(work, 1),
    }
    compare(makers, scenario, 5 if quick else 1000)


if __name__ == "__main__":
    main()
