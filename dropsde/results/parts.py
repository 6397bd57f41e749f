"""How much of the noise's effect is its penalty's, and how much its jitter's.

Each is a paired difference of tail means from the baseline `noiseless`:

    effect = run - noiseless,    penalty = averaged - noiseless,    jitter = implicit - noiseless

The two parts add up to the effect only to first order in the noise's variance, so the `rest` is
measured too. `report/answer.py` puts the record into words.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import xarray as xr

from dropsde.results.effects import place_of
from dropsde.results.statistics import Estimate, quantile, student_ends

# The baselines that are needed: without noise, with its penalty, and with its jitter.
PART_BASELINES = "noiseless", "averaged", "implicit"
# The parts are said not to add up if the rest is clearly over this share of the larger one.
REST_TOLERANCE = 0.1
# Differences within so many rounding errors count as 0. The baselines may run on other engines.
_ROUNDING_ERRORS = 64
# Those of the effect, the rest, the two parts, their sum and difference, and their two shares.
_INTERVALS_PER_CELL = 8


class Larger(StrEnum):
    """Which part is larger in size. The paired intervals prove each of the first two."""

    PENALTY = "penalty"
    JITTER = "jitter"
    CANNOT_TELL = "cannot tell"


@dataclass(frozen=True)
class Split:
    """One cell's effect and its parts, over the `replicas` that all four runs have."""

    where: str
    effect: Estimate
    penalty: Estimate
    jitter: Estimate
    rest: Estimate
    # The penalty and the jitter over the effect, or None if the effect may be 0.
    shares: tuple[Estimate, Estimate] | None
    larger: Larger
    replicas: int

    @property
    def is_opposed(self) -> bool:
        """Whether the parts clearly have opposite signs."""
        are_clear = self.penalty.excludes_zero and self.jitter.excludes_zero
        return are_clear and self.penalty.mean * self.jitter.mean < 0

    @property
    def fails_to_add(self) -> bool:
        """Whether the rest is clearly beyond the tolerance."""
        allowed = REST_TOLERANCE * max(abs(self.penalty.mean), abs(self.jitter.mean))
        return self.rest.low > allowed or self.rest.high < -allowed


@dataclass(frozen=True)
class Parts:
    """The split of one quantity's effect, in the distinct cells in which the noise changes it."""

    quantity: str
    # The cells by their larger part, most frequent first, and the middle cell of each.
    counts: dict[Larger, int]
    examples: dict[Larger, Split]
    # The cells in which the parts work against each other, and in which they do not add up.
    opposed: int
    not_additive: int
    # The cells that are not split, and not in `counts`, because `implicit` diverged in a replica.
    diverged: int
    # Whether `averaged` samples the noise, and so keeps a little jitter.
    is_sampled: bool

    @property
    def cells(self) -> int:
        return sum(self.counts.values())


def parts_of(
    run: xr.DataArray, baselines: list[xr.DataArray], diverged: xr.DataArray, is_sampled: bool
) -> Parts | None:
    """Split a quantity's effect, or return None if the noise changes it nowhere.

    `run` and the values of the `PART_BASELINES` are (cell..., replica). `diverged` tells in which
    cells `implicit` lost a replica. Those are not split, because the replicas that are left are the
    ones with the least jitter. All intervals hold at once, by Bonferroni's rule.
    """
    table = np.stack([values.transpose(*run.dims).values for values in (run, *baselines)], -2)
    rounding = _ROUNDING_ERRORS * float(np.finfo(table.dtype).eps)
    changes, lost, seen = {}, 0, set[bytes]()
    for at in np.ndindex(run.shape[:-1]):
        values = table[at].astype(float)
        if values.tobytes() in seen:
            continue
        seen.add(values.tobytes())
        if diverged.values[at]:
            lost += 1
            continue
        values = values[:, np.isfinite(values).all(0)]
        change = values[[0, 2, 3]] - values[1]
        change[abs(change) <= rounding * abs(values[1])] = 0
        if change[0].any():
            changes[at] = change
    if not changes and not lost:
        return None

    comparisons = _INTERVALS_PER_CELL * len(changes)
    splits = [_split(place_of(run, at), change, comparisons) for at, change in changes.items()]
    by_larger: dict[Larger, list[Split]] = defaultdict(list)
    for split in splits:
        by_larger[split.larger].append(split)
    order = sorted(by_larger, key=lambda part: (part == Larger.CANNOT_TELL, -len(by_larger[part])))
    return Parts(
        quantity=str(run.name),
        counts={part: len(by_larger[part]) for part in order},
        examples={part: by_larger[part][(len(by_larger[part]) - 1) // 2] for part in order},
        opposed=sum(split.is_opposed for split in splits),
        not_additive=sum(split.fails_to_add for split in splits),
        diverged=lost,
        is_sampled=is_sampled,
    )


def _split(where: str, changes: np.ndarray, comparisons: int) -> Split:
    """Judge one cell's `changes`: the effect, the penalty and the jitter, as (3, replica)."""

    def estimate(sample: np.ndarray) -> Estimate:
        return Estimate(*student_ends(sample, comparisons))

    effect, penalty, jitter = changes
    # penalty^2 - jitter^2 is the product of these two, so its sign is known if both of theirs are.
    total, gap = estimate(penalty + jitter), estimate(penalty - jitter)
    larger = Larger.CANNOT_TELL
    if total.excludes_zero and gap.excludes_zero:
        larger = Larger.PENALTY if total.mean * gap.mean > 0 else Larger.JITTER
    shares = None
    if estimate(effect).excludes_zero:
        shares = share_of(penalty, effect, comparisons), share_of(jitter, effect, comparisons)
    rest = estimate(effect - penalty - jitter)
    return Split(
        where,
        estimate(effect),
        estimate(penalty),
        estimate(jitter),
        rest,
        shares,
        larger,
        len(effect),
    )


def share_of(part: np.ndarray, whole: np.ndarray, comparisons: int = 1) -> Estimate:
    """Return the ratio of two paired samples' means, with Fieller's interval.

    That holds each r for which Student's interval of part - r * whole holds 0. It is bounded only
    if the interval of `whole` excludes 0, as it must here.
    """
    count, means = len(whole), np.array([part.mean(), whole.mean()])
    errors = quantile(count - 1, comparisons) ** 2 * np.cov(part, whole) / count
    (constant, linear), (_, quadratic) = np.outer(means, means) - errors
    reach = math.sqrt(max(0.0, linear**2 - constant * quadratic))
    ends = (linear - reach) / quadratic, (linear + reach) / quadratic
    return Estimate(float(means[0] / means[1]), *map(float, ends))
