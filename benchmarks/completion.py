"""Minibatch matrix completion beside two PyTorch loops, and at the size of MovieLens 10M.

The ratings are generated with MovieLens' shapes and skew. Set RATINGS to a real file, such as
ml-latest-small's, to time that as well.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import dropsde
from benchmarks.measure import best_seconds, fresh_run, is_quick, run_loop, seconds
from dropsde.data.source import load_data
from dropsde.objectives.base import build_objective

RATES, BATCH, LR = [0.1, 0.2, 0.3, 0.4], 2000, 1.0


def generate(path: Path, count: int, users: int, items: int) -> Path:
    random = np.random.default_rng(0)
    ids = []
    for size, spread in ((users, 1.0), (items, 1.5)):
        popularity = random.lognormal(0, spread, size)
        ids.append(random.choice(size, count, p=popularity / popularity.sum()) + 1)
    stars, stamps = random.integers(1, 11, count) / 2, random.integers(8e8, 12e8, count)
    table = pd.DataFrame({"user": np.sort(ids[0]), "item": ids[1], "stars": stars, "stamp": stamps})
    path.write_text(table.to_csv(sep=":", header=False, index=False).replace(":", "::"))
    return path


def sweep(path: Path, width: int, steps: int) -> dict:
    return {
        "replicas": 2,
        "model": {"kind": "matrix_completion", "width": width},
        "data": {"kind": "ratings", "path": str(path)},
        "noise": {"kind": "bernoulli"},
        "dynamics": {"kind": "descent", "lr": LR, "steps": steps, "batch_size": BATCH},
        "record": {"points": 2},
        "sweep": {"noise.p": RATES},
        "baselines": [],
        "analyses": [],
        "device": "cpu",
    }


def by_autograd(u, v, users, items, labels, gains):
    u, v = u.detach().requires_grad_(), v.detach().requires_grad_()
    rows = (torch.nn.functional.embedding(*pair, sparse=True) for pair in ((users, u), (items, v)))
    ((next(rows) * next(rows) * gains).sum(1) - labels).square().mean().backward()
    with torch.no_grad():
        u.add_(u.grad, alpha=-LR)
        v.add_(v.grad, alpha=-LR)


def by_hand(u, v, users, items, labels, gains):
    left, right = u.index_select(0, users).mul_(gains), v.index_select(0, items)
    pull = (torch.linalg.vecdot(left, right) - labels).mul_(-2 * LR / len(labels))[:, None]
    u.index_add_(0, users, right.mul_(gains).mul_(pull))
    v.index_add_(0, items, left.mul_(pull))


def pytorch_loop(step, scenario: dict, steps: int, shared: bool):
    """One replica of the sweep. With `shared`, its cells share their random numbers, as ours do."""
    objective = build_objective(dropsde.Scenario(**scenario).cells[0,], [0])
    model, train = objective.model, objective.sample.train
    users, items = train.inputs[0].long().T.contiguous()
    items, labels = items - model.shape[0], train.targets[0, :, 0]
    cells = [[each.clone() for each in model.factors(model.initial_weights()[0])] for _ in RATES]
    epochs = -(-steps * BATCH // len(labels))
    order = torch.cat([torch.randperm(len(labels)) for _ in range(epochs)])

    def run():
        for rows in order[: steps * BATCH].split(BATCH):
            batch, gains = (users[rows], items[rows], labels[rows]), torch.empty(BATCH, model.width)
            for cell, p in enumerate(RATES):
                if cell == 0 or not shared:
                    uniforms = torch.rand(BATCH, model.width)
                step(*cells[cell], *batch, torch.ge(uniforms, p, out=gains).div_(1 - p))

    return run


def ratings_seen(scenario: dict) -> float:
    """An epoch's last batch is short, and counts as what it is."""
    examples = build_objective(dropsde.Scenario(**scenario).cells[0,], [0]).examples
    epochs, rest = divmod(scenario["dynamics"]["steps"], -(-examples // BATCH))
    return (epochs * examples + rest * BATCH) * len(RATES) * scenario["replicas"]


def compare(name: str, path: Path, steps: int) -> None:
    scenario, peer_steps = sweep(path, 70, steps), max(2, steps // 25)
    peers = {
        f"{step.__name__}, {'shared' if shared else 'own'} masks": pytorch_loop(
            step, scenario, peer_steps, shared
        )
        for step in (by_autograd, by_hand)
        for shared in (False, True)
    }
    times = best_seconds({"dropsde": run_loop(scenario)} | peers, rounds=2)
    own = ratings_seen(scenario) / times.pop("dropsde") / 1e6
    print(f"\n{name}, width 70: million ratings a second\n  {'dropsde':<28}{own:7.2f}")
    for peer, time in times.items():
        rate = peer_steps * BATCH * len(RATES) / time / 1e6
        print(f"  {peer:<28}{rate:7.2f}{own / rate:8.1f} x")


def at_scale(small: Path, large: Path, steps: int) -> None:
    data = dropsde.Scenario(**sweep(large, 190, steps)).data
    size, loading = large.stat().st_size / 1e6, seconds(lambda: load_data(data))
    print(f"\nThe large file, of {size:.0f} MB, loads in {loading:.1f} s")
    for name, path in (("1M", small), ("10M", large)):
        scenario = sweep(path, 190, steps) | {"replicas": 1}
        each = seconds(run_loop(scenario)) / ratings_seen(scenario)
        print(f"  width 190, {name}: {each * 1e9:.0f} ns a rating")
    scenario = sweep(large, 190, steps // 100 + 1) | {"baselines": ["noiseless"]}
    print(f"  peak memory of a run on 10M: {fresh_run(scenario)[1]:.0f} MB")


def main() -> None:
    shrink = 1000 if is_quick(__doc__) else 1
    if real := os.environ.get("RATINGS"):
        compare(Path(real).name, Path(real), 2300 // shrink)
    with tempfile.TemporaryDirectory() as folder:
        small = generate(Path(folder, "1m.dat"), 10**6 // shrink, 6040, 3706)
        compare("1M generated ratings", small, 2250 // shrink)
        large = generate(Path(folder, "10m.dat"), 10**7 // shrink, 72_000, 11_000)
        at_scale(small, large, 13_500 // shrink)


if __name__ == "__main__":
    main()
