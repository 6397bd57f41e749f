"""How far each theory is from simulation, within its range and outside: a table of docs/theory.md.

The ranges' limits were set on other draws than these.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import dropsde
from benchmarks import random_settings
from benchmarks.measure import options
from dropsde.results.statistics import healthy
from dropsde.results.tails import time_average
from dropsde.results.tree import baselines_of, flagged

SEED = 1


class Miss(NamedTuple):
    """How far one prediction is off, and the least miss that the simulation's interval allows."""

    quantity: str
    is_flagged: bool
    size: float
    least: float


def simulated(scenario: dict, replicas: int, points: int, **settings):
    record = {"points": points, "spacing": "linear"}
    settings = {"baselines": [], "analyses": [], "replicas": replicas, "record": record} | settings
    return dropsde.run(scenario | settings, quiet=True, figures=False)


def whole_run(scenario: dict, replicas: int) -> Iterator[Miss]:
    """Yield the per cent by which means over the last half, or an earlier eighth, are missed."""
    results = simulated(scenario, replicas, 81, baselines=["predicted"])
    runs, theory = results.to_dataset(), results["predicted"].to_dataset()

    def miss(name: str, start: float = 0.5, stop: float = 1) -> tuple[float, float]:
        measured, predicted = (
            time_average(values, start, stop) for values in (healthy(runs, name), theory[name])
        )
        predicted = predicted.where(measured.notnull())
        ratio = float(predicted.mean() / measured.mean())
        error = float((predicted - ratio * measured).std() / measured.mean()) / replicas**0.5
        return 100 * abs(ratio - 1), 100 * (abs(ratio - 1) - 2 * error)

    is_flagged = bool(flagged(theory))
    for name in "loss", "regularizer", "norm_spread":
        if name in theory:
            yield Miss(f"tail {name}", is_flagged, *miss(name))
    eighths = (miss("loss", k / 8, (k + 1) / 8) for k in range(4))
    yield Miss("earlier loss", is_flagged, *map(max, zip(*eighths, strict=True)))


def drift(scenario: dict, replicas: int) -> Iterator[Miss]:
    """Yield the length of the error in the mean displacement, in per cent of the predicted one."""
    theories = ["limit", "katzenberger"]
    results = simulated(
        scenario, replicas, 9, baselines=theories, analyses=["rate"], precision="float64"
    )
    for name, theory in baselines_of(results).items():
        if "limit" in baselines_of(results):
            rate = results["analysis/rate"]
            size, least = (100 * float(rate[f"miss_of_{name}{end}"]) for end in ("", "_low"))
            yield Miss(name, bool(flagged(theory)), size, least)


def equalization(scenario: dict, replicas: int) -> Iterator[Miss]:
    """Yield the per cent by which the predicted rate is off."""
    rate = simulated(scenario, replicas, 3, analyses=["rate"])["analysis/rate"]
    mean, low, high = (
        100 * float(rate[f"measured{end}"] / rate["predicted"] - 1) for end in ("", "_low", "_high")
    )
    yield Miss("rate", bool(rate["flagged"]), abs(mean), max(low, -high))


def crossover(scenario: dict, replicas: int) -> Iterator[Miss]:
    """Yield the factor between the predicted gamma and the measured one."""
    found = simulated(scenario, replicas, 81, analyses=["crossover"])["analysis/crossover"]
    mean, low, high = (
        float(found[f"measured{end}"] / found["predicted"]) for end in ("", "_low", "_high")
    )
    least = max(low, 1 / high, 1)
    # If the crossover lies outside the sweep, only the least factor is known.
    size = least if math.isnan(mean) else max(mean, 1 / mean)
    yield Miss("factor", bool(found["flagged"]), size, least)


# By the name of the function that draws a scenario: its measure, draws, replicas and tolerance.
PARTS = {
    "factorization": (whole_run, 60, 128, 10),
    "student": (whole_run, 24, 64, 10),
    "drift": (drift, 36, 128, 10),
    "equalization": (equalization, 16, 32, 10),
    "crossover": (crossover, 40, 24, 1.5),
}


def misses_of(part: str, draw: int, replicas: int) -> list[Miss]:
    scenario = getattr(random_settings, part)(np.random.default_rng([SEED, draw]))
    return list(PARTS[part][0](scenario | {"seed": draw}, replicas))


def print_rows(part: str, misses: list[Miss]) -> None:
    groups = defaultdict(list)
    for miss in misses:
        if math.isfinite(miss.size):
            groups[miss.quantity, miss.is_flagged].append(miss)
    for (quantity, is_flagged), group in sorted(groups.items()):
        sizes = [miss.size for miss in group]
        beyond = sum(miss.least > PARTS[part][-1] for miss in group)
        print(
            f"{part:<14}{quantity:<18}{'flagged' if is_flagged else 'in range':<10}{len(group):>6}"
            f"{np.median(sizes):>9.2f}{max(sizes):>10.2f}{beyond:>16}",
            flush=True,
        )


def main() -> None:
    chosen = options(__doc__, PARTS)
    print(f"{'':<42}{'draws':>6}{'median':>9}{'worst':>10}{'clearly beyond':>16}")
    for part in chosen.parts:
        draws, replicas = (1, 4) if chosen.quick else PARTS[part][1:3]
        print_rows(part, [miss for k in range(draws) for miss in misses_of(part, k, replicas)])


if __name__ == "__main__":
    main()
