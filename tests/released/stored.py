"""Results folders and state dicts, as the releases stored them.

Run as a script with the code of a release, this file wrote the folder that is named after that
release's commit. Do not run it with later code: the point is that these files never change.
"""

import contextlib
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import dropsde

HERE = Path(__file__).parent
# Where the files lay then. The stored scenarios name it.
FOLDER = "/tmp/stored"
NETWORK = """from torch import nn


def build():
    hidden = nn.Linear(2, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.25)
    return nn.Sequential(*hidden, nn.Linear(6, 1))
"""
ROWS = np.array([[k / 8, k * k % 7, k % 3] for k in range(24)])
LAYERS = {
    "ou": {"gamma": 0.1, "sigma": 0.5},
    "telegraph": {"gamma": 0.2, "p": 0.4},
    "bernoulli": {"p": 0.4},
    "gaussian": {"sigma": 0.5},
}


def build():
    return nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Dropout(0.25), nn.Linear(6, 1))


def scenarios(steps=8):
    """Write the files that they read into the working folder, and return them by name."""
    Path("network.py").write_text(NETWORK)
    np.savetxt("table.csv", ROWS, "%g", ",")
    common = {
        "noise": {"kind": "telegraph", "p": 0.25, "gamma": 0.3},
        "dynamics": {"kind": "descent", "lr": 0.02, "steps": steps},
        "record": {"points": 2, "weights": True},
        "replicas": 2,
        "device": "cpu",
        "baselines": ["noiseless"],
        "analyses": [],
    }
    adam = common["dynamics"] | {"optimizer": "adam", "batch_size": 8}
    return {
        "student": common
        | {"model": {"kind": "student_teacher", "width": 4}, "sweep": {"noise.gamma": [0.1, 1]}},
        "module_file": common
        | {
            "model": {"kind": "module", "module": "network.py:build"},
            "data": {"kind": "table", "path": "table.csv"},
            "dynamics": adam,
        },
        "module_object": common
        | {
            "model": {"kind": "module", "module": build},
            "data": {"kind": "arrays", "x": ROWS[:, :2], "y": ROWS[:, 2]},
        },
    }


class Block(nn.Module):
    """It has a dropout layer, and a dropout that is a call of a function."""

    def __init__(self):
        super().__init__()
        self.scale, self.drop = nn.Parameter(torch.ones(12)), nn.Dropout(0.3)

    def forward(self, x):
        return nn.functional.dropout(self.drop(self.scale * x), 0.2, self.training)


def replaced(kind):
    block = Block()
    optimizer = torch.optim.SGD(block.parameters(), 0.1)
    dropsde.replace_dropout(block, kind, optimizer=optimizer, quiet=True, **LAYERS[kind])
    return block, optimizer


def outputs_of(module, optimizer=None, steps=5):
    outputs = []
    for _ in range(steps):
        outputs.append(module(torch.ones(2, 12)).detach())
        if optimizer:
            optimizer.step()
    return torch.stack(outputs)


def write_states(path):
    """Save each state dict after five steps, with the outputs of the five that followed."""
    torch.manual_seed(0)
    states = {}
    for kind, settings in LAYERS.items():
        outputs_of(layer := dropsde.NoiseLayer(kind, **settings))
        states[f"layer {kind}"] = {"model": copied(layer), "next": outputs_of(layer)}
        if hasattr(dropsde, "replace_dropout"):
            outputs_of(*(pair := replaced(kind)))
            saved = {"model": copied(pair[0]), "optimizer": pair[1].state_dict()}
            states[f"replaced {kind}"] = saved | {"next": outputs_of(*pair)}
    torch.save(states, path)


def copied(module):
    return {k: v.clone() if torch.is_tensor(v) else v for k, v in module.state_dict().items()}


def write_folders(release):
    """Save each folder, with the final losses of an unbroken run of twice the length."""
    for name, settings in scenarios().items():
        dropsde.run(settings, release / name, figures=False, quiet=True, allow_code=True)
        for unneeded in ("report.html", "cells/lock"):
            (release / name / unneeded).unlink(missing_ok=True)
    longer = {
        name: dropsde.run(settings, quiet=True, allow_code=True)["loss"].values[..., -1]
        for name, settings in scenarios(steps=16).items()
    }
    np.savez(release / "longer.npz", **longer)


if __name__ == "__main__":
    (release := HERE.absolute() / sys.argv[1]).mkdir()
    write_states(release / "states.pt")
    if hasattr(dropsde, "replace_dropout"):
        Path(FOLDER).mkdir()
        with contextlib.chdir(FOLDER):
            write_folders(release)
        shutil.rmtree(FOLDER)
