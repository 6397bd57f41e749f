"""A sweep of the Fashion-MNIST network beside a plain PyTorch loop, on generated images."""

import struct
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import dropsde
from benchmarks.measure import best_seconds, options, print_times
from dropsde.engines.choice import engine_of
from dropsde.results.cells import MemoryStore
from dropsde.runner.plan import Plan

RATES, BATCH, IMAGES = [0.125, 0.25, 0.5, 0.75], 256, 25_600


def write_images(folder: Path, pixels: np.ndarray, labels: np.ndarray) -> None:
    for part in ("train", "t10k"):
        for name, array in (("images-idx3", pixels), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{part}-{name}-ubyte").write_bytes(header + array.tobytes())


def product(folder: Path, width: int, steps: int):
    """The steps alone, since the plain loop evaluates nothing."""
    scenario = dropsde.Scenario(
        replicas=1,
        model={"kind": "cnn", "width": width},
        data={"kind": "fashion_mnist", "path": folder},
        noise={"kind": "bernoulli"},
        dynamics={"kind": "descent", "lr": 0.01, "batch_size": BATCH, "steps": steps},
        sweep={"noise.p": RATES},
        baselines=[],
        device="cpu",
    )
    batches = [task.batch() for task in Plan(scenario).tasks(MemoryStore())]
    engines = [engine_of(batch.cell)(batch) for batch in batches]
    return lambda: [engine.advance(engine.batch.start(), steps) for engine in engines]


def plain_loop(pixels: np.ndarray, labels: np.ndarray, width: int, steps: int, layout):
    """With the data already in memory as floats, and no DataLoader."""
    images = torch.tensor(pixels)[:, None] / 255
    targets = nn.functional.one_hot(torch.tensor(labels).long()).float()

    def run():
        for p in RATES:
            below = (
                nn.Conv2d(1, 16, 5, 2, 2),
                nn.ReLU(),
                nn.Flatten(),
                nn.Linear(3136, width),
                nn.ReLU(),
            )
            network = nn.Sequential(*below, nn.Dropout(p), nn.Linear(width, 10)).to(
                memory_format=layout
            )
            optimizer = torch.optim.SGD(network.parameters(), 0.01)
            for rows in torch.randperm(len(images))[: steps * BATCH].split(BATCH):
                optimizer.zero_grad()
                (network(images[rows]) - targets[rows]).square().sum(1).mean().backward()
                optimizer.step()

    return run


def main() -> None:
    given = options(__doc__, ["32", "128", "512", "1024"])
    steps = 1 if given.quick else 40
    random = np.random.default_rng(0)
    pixels, labels = (
        random.integers(0, 256, (IMAGES, 28, 28), np.uint8),
        random.integers(0, 10, IMAGES, np.uint8),
    )
    layouts = {"plain loop": torch.contiguous_format, "channels_last": torch.channels_last}
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder), pixels, labels)
        for width in map(int, given.parts):
            peers = {
                name: plain_loop(pixels, labels, width, steps, each)
                for name, each in layouts.items()
            }
            times = best_seconds({"dropsde": product(Path(folder), width, steps)} | peers, rounds=2)
            times = {name: time / steps / len(RATES) * 1e3 for name, time in times.items()}
            print_times(f"width {width}: ms per step of one member", times)


if __name__ == "__main__":
    main()
