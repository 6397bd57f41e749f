"""A user's own module on the torch engine, beside the loop that they would write for it."""

import copy
from functools import partial

import numpy as np
import torch
from torch import nn

import dropsde
from benchmarks.measure import best_seconds, is_quick, print_times
from dropsde.engines.torch_engine import TorchEngine
from dropsde.results.cells import MemoryStore
from dropsde.runner.plan import Plan

RATES, EXAMPLES, BATCH, LR = [0.1, 0.2, 0.3, 0.5], 2048, 32, 0.01


def product(module: nn.Module, x: np.ndarray, y: np.ndarray, steps: int):
    """The steps alone, since the plain loop evaluates nothing."""
    scenario = dropsde.Scenario(
        replicas=1,
        model={"kind": "module", "module": module},
        data={"kind": "arrays", "x": x, "y": y, "test_fraction": 0},
        noise={"kind": "bernoulli", "at": "1"},
        dynamics={"kind": "descent", "lr": LR, "batch_size": BATCH, "steps": steps},
        sweep={"noise.p": RATES},
        baselines=[],
        device="cpu",
    )
    engines = [TorchEngine(task.batch()) for task in Plan(scenario).tasks(MemoryStore())]
    return lambda: [engine.advance(engine.batch.start(), steps) for engine in engines]


def plain_loop(module: nn.Sequential, x: np.ndarray, y: np.ndarray, steps: int) -> None:
    """With the data already in tensors, and no DataLoader."""
    inputs, targets = torch.from_numpy(x), torch.from_numpy(y)
    for p in RATES:
        network = copy.deepcopy(module).insert(2, nn.Dropout(p))
        optimizer = torch.optim.SGD(network.parameters(), LR)
        order = torch.cat([torch.randperm(EXAMPLES) for _ in range(-(-steps * BATCH // EXAMPLES))])
        for rows in order.split(BATCH)[:steps]:
            optimizer.zero_grad()
            nn.functional.mse_loss(network(inputs[rows]), targets[rows]).backward()
            optimizer.step()


def main() -> None:
    steps = 2 if is_quick(__doc__) else 512
    x = np.random.default_rng(0).normal(size=(EXAMPLES, 16)).astype(np.float32)
    y = np.tanh(x[:, :1])
    for width in (32, 256):
        hidden = nn.Linear(16, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        module = nn.Sequential(*hidden, nn.Linear(width, 1))
        loop = partial(plain_loop, module, x, y, steps)
        times = best_seconds({"dropsde": product(module, x, y, steps), "plain loop": loop})
        times = {name: time / steps / len(RATES) * 1e6 for name, time in times.items()}
        print_times(f"two hidden layers of {width}: us per step of one member", times)


if __name__ == "__main__":
    main()
