"""What measuring costs: the curvature's memory and accuracy, and a snapshot on a wide table."""

import json
import time

import numpy as np
import torch

import dropsde
from benchmarks.measure import best_seconds, fresh_process, is_quick
from dropsde.engines.batch import Batch
from dropsde.engines.choice import engine_of, placed
from dropsde.objectives.base import build_objective
from dropsde.objectives.hessian import Hessian
from dropsde.runner.recording import Recording

DESCENT = {"kind": "descent", "lr": 1e-4, "steps": 100}


def cell_of(**settings):
    (cell,) = dropsde.Scenario(dynamics=DESCENT, device="cpu", **settings).cells.values()
    return placed(cell)


def network(width: int, replicas: int = 1, **keys):
    model = {"kind": "mlp", "width": width, "depth": 2, "samples": 256, "test_samples": 1} | keys
    return build_objective(cell_of(model=model, engine="torch"), range(replicas))


def time_one_path(width: int, with_curvature: bool) -> None:
    """Print the parameters, and the seconds of a gradient or of the curvature."""
    objective = network(width)
    weights, buffers = objective.init(1)
    objective.gradient(weights)
    started = time.perf_counter()
    Hessian(objective).curvature(weights, buffers) if with_curvature else objective.gradient(
        weights
    )
    print(json.dumps([objective.model.size, time.perf_counter() - started]))


def memory(widths: list[int]) -> None:
    print("\nThe curvature of one path of a ReLU network, on 256 examples in float32")
    code = "import json, sys; from benchmarks.measuring import time_one_path; "
    code += "time_one_path(*json.load(sys.stdin))"
    for width in widths:
        (short, plain), (long, peak) = (fresh_process(code, [width, on]) for on in (False, True))
        (size, gradient), (_, seconds) = json.loads(short), json.loads(long)
        print(
            f"  {size:>9,} parameters: {seconds:5.1f} s, as {seconds / gradient:.0f} gradients; "
            f"{peak - plain:.0f} MB more than a gradient, as {(peak - plain) / (4e-6 * size):.0f} "
            "copies of the weights"
        )


def accuracy(width: int, replicas: int) -> None:
    objective = network(width, replicas)
    (weights, buffers), size = objective.init(1), objective.model.size
    hessian = Hessian(objective)
    matrices = hessian.products(weights, torch.eye(size).expand(1, replicas, -1, -1), buffers)[0]
    exact = {
        "sharpness": torch.linalg.eigvalsh(matrices.double())[:, -1],
        "hessian_trace": matrices.diagonal(dim1=-2, dim2=-1).sum(-1),
    }
    print(f"\nEstimates against the dense Hessian: {size:,} parameters, {replicas} replicas")
    for name, estimates in hessian.curvature(weights, buffers).items():
        errors = estimates[0] / exact[name] - 1
        print(f"  {name:<14} relative error: mean {errors.mean():.1e}, sd {errors.std():.1e}")


def snapshot(rows: int, columns: int) -> None:
    x = np.random.default_rng(0).normal(size=(rows, columns))
    data, noise = {"kind": "arrays", "x": x, "y": x[:, 0]}, {"kind": "bernoulli", "p": 0.2}
    cell = cell_of(model={"kind": "linear"}, data=data, noise=noise)
    batch = Batch([cell] * 3, range(4))
    state, engine, recording = batch.start(), engine_of(cell)(batch), Recording(batch)
    times = best_seconds(
        {"steps": lambda: engine.advance(state, 4), "snapshot": lambda: recording.add(0, state)}
    )
    print(f"\nlinear on {rows:,} x {columns:,}, 3 cells x 4 replicas, engine {cell.engine}")
    print(f"  a snapshot costs {4 * times['snapshot'] / times['steps']:.1f} full-batch steps")


def main() -> None:
    quick = is_quick(__doc__)
    memory([30] if quick else [1000, 2000])
    accuracy(*((20, 2) if quick else (32, 16)))
    snapshot(*((40, 30) if quick else (1800, 1600)))


if __name__ == "__main__":
    main()
