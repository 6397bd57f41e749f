"""Short runs of every released model on every engine, with their numbers and job keys of then.

`python -m tests.released.runs` wrote `pinned.json` and `folder/` with the code of commit 2cfe619.
Do not run it with a later one: the point is that these numbers never change.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import dropsde
from tests.helpers import BERNOULLI, DESCENT, FLOW, NOISES, last, scenario, student, write_idx

HERE = Path(__file__).parent
HEUN = FLOW | {"method": "heun"}
RECIPE = DESCENT | {
    "steps": 12,
    "lr": 0.02,
    "batch_size": 5,
    "max_norm": 0.9,
    "warmup": 3,
    "decay": {"factor": 0.5, "every": 7},
}
MINIBATCH = {"noise": BERNOULLI, "dynamics": RECIPE}
SENSING = {"kind": "matrix_sensing", "width": 3, "target": {"shape": [5, 4], "rank": 2}}
COMPLETION = SENSING | {"kind": "matrix_completion", "sampling": {"skew": 1}}
MLP = {"kind": "mlp", "width": 4, "hidden": [5], "samples": 12, "test_samples": 9, "bias": True}
ALL = "fused", "torch", "torchsde"
OWN_CODE = """
from torch import nn

def features(width):
    return nn.Sequential(nn.Linear(2, width), nn.Tanh())

def loss(w, eta):
    return ((w[:2] * w[2:] * (1 + eta)).sum() - 1) ** 2
"""


def scenarios(folder):
    """Write the data files into the working folder, and return each run's scenario by name."""
    write_idx(folder)
    (folder / "ratings.csv").write_text("".join(f"{k % 4},{k % 5},{k % 3}\n" for k in range(20)))
    (folder / "table.csv").write_text("".join(f"{k},{k * k % 7},{k % 3}\n" for k in range(20)))
    (folder / "own.py").write_text(OWN_CODE)
    images, table = {"kind": "mnist", "path": folder}, {"kind": "table", "path": "table.csv"}
    # That release had no such keys. It centred no target, and took row numbers as an input.
    table |= {"center": False, "row_numbers": "keep"} if __name__ != "__main__" else {}
    x = np.arange(40).reshape(20, 2) % 7 - 3
    custom = {"kind": "custom", "width": 2}
    runs = {
        "student": (ALL, {}),
        "student in float32": (ALL, {"precision": "float32"}),
        "student in 3d": (ALL[:2], {"model": student(dim=3), "noise": NOISES[4], "dynamics": HEUN}),
        "student on samples": (ALL[:2], {"model": student(samples=12)} | MINIBATCH),
        "sensing": (ALL[1:], {"model": SENSING}),
        "sensing on samples": (ALL[1:2], {"model": SENSING | {"samples": 12}} | MINIBATCH),
        "completion": (ALL[1:], {"model": COMPLETION}),
        "completion on samples": (ALL, {"model": COMPLETION | {"samples": 12}}),
        "ratings": (
            ALL[:2],
            {
                "model": {"kind": "matrix_completion", "width": 3},
                "data": {"kind": "ratings", "path": "ratings.csv"},
                "precision": "float32",
            }
            | MINIBATCH,
        ),
        "linear": (ALL[1:], {"model": {"kind": "linear", "width": 4, "samples": 12}}),
        "mlp": (ALL[1:2], {"model": MLP} | MINIBATCH),
        "mlp on a table": (
            ALL[1:],
            {"model": {"kind": "mlp", "width": 3, "bias": True}, "data": table},
        ),
        "mlp on arrays": (
            ALL[1:2],
            {
                "model": {"kind": "mlp", "width": 3},
                "data": {"kind": "arrays", "x": x, "y": x[:, 0]},
            },
        ),
        "cnn": (ALL[1:2], {"model": {"kind": "cnn", "width": 32}, "data": images} | MINIBATCH),
        "alexnet": (
            ALL[1:2],
            {"model": {"kind": "alexnet", "width": 16}, "data": images, "replicas": 1}
            | MINIBATCH
            | {"dynamics": RECIPE | {"steps": 2}, "record": {"points": 2}},
        ),
        "features": (ALL[1:], {"model": custom | {"features": "own.py:features"}, "data": table}),
        "loss": (ALL[1:], {"model": custom | {"loss": "own.py:loss", "init": [1, 0.2, 0.9, 0.3]}}),
    }
    return {
        f"{name}, {engine}": scenario(
            **settings, engine=engine, baselines=["noiseless", "averaged"]
        )
        for name, (engines, settings) in runs.items()
        for engine in engines
    }


def fingerprint(given):
    """The job keys, and the sum of each variable's sizes at the end of each group's run."""
    results = dropsde.run(given, quiet=True, allow_code=True)
    sums = {
        f"{node.path.strip('/')}/{name}": float(
            np.abs((last(values) if "snapshot" in values.dims else values).values).sum(dtype=float)
        )
        for node in results.subtree
        for name, values in node.data_vars.items()
    }
    # The key of code in a file holds that file's path.
    return {
        "keys": "" if given.model.kind == "custom" else results.attrs["cell_keys"],
        "sums": sums,
    }


def stored_scenario():
    cases = {"student": {}, "sensing": {"model": SENSING, "dynamics": DESCENT, "noise": BERNOULLI}}
    return scenario(cases=cases, baselines=["averaged"], record={"points": 3})


if __name__ == "__main__":
    from contextlib import chdir

    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        pinned = {name: fingerprint(each) for name, each in scenarios(Path(scratch)).items()}
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in pinned.items())
    (HERE / "pinned.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    shutil.rmtree(HERE / "folder", ignore_errors=True)
    dropsde.run(stored_scenario(), HERE / "folder", figures=False, quiet=True)
    for name in ("report.html", "cells/lock"):
        (HERE / "folder" / name).unlink(missing_ok=True)
