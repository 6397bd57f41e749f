"""How far `predicted` is from many simulated replicas, in the bundled jobs: see docs/theory.md."""

import numpy as np

import dropsde
from benchmarks.measure import is_quick
from dropsde.results.statistics import final, healthy
from dropsde.results.tails import time_average
from dropsde.scenario.loading import BUNDLED_FOLDER

MASKS = {"noise.gamma": [0.001, 0.01, 0.1, 1, 10], "noise.p": [0.1, 0.2, 0.5]}
STEPS = {"noise.p": [0.1, 0.3, 0.5], "dynamics.lr": [0.05, 0.2, 0.8]}
JOBS = {
    "Main job": ("student_teacher", 256, {}),
    "Dimension 5, width 30": ("student_teacher", 64, {"model.dim": 5, "model.width": 30}),
    "Telegraph flow": ("student_teacher", 64, {"sweep": MASKS, "noise": {"kind": "telegraph"}}),
    "Bernoulli descent": ("bernoulli_dropout", 128, {"sweep": STEPS}),
    "Sensing": ("sensing_ou", 64, {}),
}


def misses(results, baseline: str, name: str, reduce) -> np.ndarray:
    """Each cell's miss of the mean over replicas, in per cent."""
    groups = results.to_dataset(), results[baseline].to_dataset()
    if name not in groups[1]:
        return np.full(groups[0]["diverged"].shape[:-1], np.nan)
    found, predicted = (
        reduce(each[name].where(healthy(groups[0], name).notnull())) for each in groups
    )
    return 100 * abs(predicted.mean("replica") / found.mean("replica") - 1).values


def main() -> None:
    quick = is_quick(__doc__)
    print("median (worst) per cent: final spread, final R, tail loss")
    for title, (name, replicas, changes) in JOBS.items():
        scenario = dropsde.load(BUNDLED_FOLDER / f"{name}.yaml").override(
            {"sweep": {}} if "sweep" in changes else {}
        )
        changes = changes | {
            "baselines": ["predicted", "averaged"],
            "analyses": [],
            "replicas": replicas,
        }
        # Evenly spaced snapshots, so that the last half has enough of them.
        changes["record"] = {"points": 41, "spacing": "linear"}
        if quick:
            changes |= {"replicas": 1, f"dynamics.{scenario.dynamics.length_key}": 2}
        results = dropsde.run(scenario.override(changes), quiet=True)
        print(title)
        for baseline in ("predicted", "averaged"):
            row = [
                misses(results, baseline, *each)
                for each in (("norm_spread", final), ("regularizer", final), ("loss", time_average))
            ]
            cells = (f"{np.median(each):.1f} ({each.max():.0f})" for each in row)
            print(f"  {baseline:<10}", *(f"{text:>18}" for text in cells), flush=True)


if __name__ == "__main__":
    main()
