"""A user's own module in the runner, beside a torch.func ensemble and beside a plain loop."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

import dropsde
from benchmarks.measure import best_seconds, options, print_times
from dropsde.engines.torch_engine import TorchEngine
from dropsde.results.cells import MemoryStore
from dropsde.runner.plan import Plan

PATHS, EXAMPLES, BATCH, CLASSES, LR, P = 32, 1024, 32, 4, 0.01, 0.1
Builder = Callable[[], nn.Module]


def dense(width: int = 32) -> nn.Module:
    first, second = ([nn.Linear(size, width), nn.ReLU(), nn.Dropout(P)] for size in (16, width))
    return nn.Sequential(*first, *second, nn.Linear(width, CLASSES))


def transformer(width: int = 16, length: int = 8) -> nn.Module:
    block = nn.TransformerEncoderLayer(width, 2, 2 * width, P, batch_first=True)
    return nn.Sequential(block, nn.Flatten(), nn.Linear(length * width, CLASSES))


def convolution() -> nn.Module:
    features = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*features, nn.Dropout(P), nn.Linear(8 * 6 * 6, CLASSES))


# Each with the shape of one example.
SMALL = {
    "dense": (dense, (16,)),
    "transformer": (transformer, (8, 16)),
    "convolution": (convolution, (1, 8, 8)),
}
LARGE = {
    "large_dense": (lambda: dense(1024), (16,)),
    "large_transformer": (lambda: transformer(256, 32), (32, 256)),
}


def product(build: Builder, x: Tensor, y: Tensor, paths: int, steps: int, optimizer: str):
    """The steps of a long run, with their masks and batches. The peers evaluate nothing either."""
    dynamics = {"kind": "descent", "optimizer": optimizer, "lr": LR, "batch_size": BATCH}
    scenario = dropsde.Scenario(
        replicas=paths,
        model={"kind": "module", "module": build},
        data={"kind": "arrays", "x": x, "y": y, "test_fraction": 0},
        criterion="cross_entropy",
        noise="bernoulli",
        dynamics=dynamics | {"steps": 10_000},
        baselines=[],
        device="cpu",
    )
    engines = [TorchEngine(task.batch()) for task in Plan(scenario).tasks(MemoryStore())]
    runs = [(engine, engine.batch.start()) for engine in engines]
    return lambda: [engine.advance(state, steps) for engine, state in runs]


def ensemble(build: Builder, x: Tensor, y: Tensor, paths: int, steps: int):
    """Each member has its own weights, masks and batches, as each replica has."""
    members = [build() for _ in range(paths)]
    weights, buffers = stack_module_state(members)
    weights = {name: tensor.detach() for name, tensor in weights.items()}
    skeleton = copy.deepcopy(members[0]).to("meta")

    def loss(weights, buffers, inputs, targets):
        return cross_entropy(functional_call(skeleton, (weights, buffers), inputs), targets)

    gradient, tensors = vmap(grad(loss), randomness="different"), list(weights.values())

    def train() -> None:
        with sdpa_kernel(SDPBackend.MATH):
            for rows in torch.randint(EXAMPLES, (steps, paths, BATCH)):
                gradients = list(gradient(weights, buffers, x[rows], y[rows]).values())
                torch._foreach_add_(tensors, gradients, alpha=-LR)

    return train


def plain_loop(build: Builder, x: Tensor, y: Tensor, steps: int, optimizer: str):
    """With the data already in tensors, and no DataLoader."""
    network = build()
    stepper = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](
        network.parameters(), LR
    )

    def train() -> None:
        for rows in torch.randint(EXAMPLES, (steps, BATCH)):
            stepper.zero_grad()
            cross_entropy(network(x[rows]), y[rows]).backward()
            stepper.step()

    return train


def main() -> None:
    given = options(__doc__, [*SMALL, *LARGE])
    torch.manual_seed(0)
    for name in given.parts:
        build, shape = (SMALL | LARGE)[name]
        problem = build, torch.randn(EXAMPLES, *shape), torch.randint(CLASSES, (EXAMPLES,))
        steps, rounds = (1, 1) if given.quick else (64 if name in SMALL else 32, 7)
        if name in SMALL:
            peers = {"vmap(grad(...))": ensemble(*problem, PATHS, steps)}
            races = {f"{PATHS} paths": {"dropsde": product(*problem, PATHS, steps, "sgd")} | peers}
        else:
            races = {
                f"one path under {optimizer}": {
                    "dropsde": product(*problem, 1, steps, optimizer),
                    "plain loop": plain_loop(*problem, steps, optimizer),
                }
                for optimizer in ("sgd", "adam")
            }
        for title, actions in races.items():
            times = best_seconds(actions, rounds)
            print_times(
                f"{name}, {title}: ms a step", {k: t / steps * 1e3 for k, t in times.items()}
            )


if __name__ == "__main__":
    main()
