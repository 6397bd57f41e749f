"""What the numbers support: a small record for each swept key and headline quantity.

Nothing here makes a sentence. `answer.py` puts the records into words, and sees nothing else.

A *line* is a row of cells that differ in one thing only: a swept key, having the noise or not, or
belonging to one of two runs. Each line has a `Shape`, and an `Effect` counts the lines by shape.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import xarray as xr

from dropsde.results.statistics import Estimate, student_ends, student_interval
from dropsde.scenario.sweep import Index
from dropsde.wording import label_text

# A prediction is said to miss if it is clearly further off than this share.
THEORY_TOLERANCE = 0.1
# Values that differ by fewer of their last bits are the same.
_ROUNDINGS = 8

# Takes a quantity's values, and returns their mean over the replicas with a fitting interval.
Mean = Callable[[xr.DataArray], xr.Dataset]


class Shape(StrEnum):
    """How a quantity runs along a line. The first four are clear in the paired intervals."""

    FALLS = "falls"
    RISES = "rises"
    LEAST_INSIDE = "least inside"
    GREATEST_INSIDE = "greatest inside"
    CANNOT_TELL = "cannot tell"
    SAME = "same"
    TOO_FEW_VALUES = "too few values"

    @property
    def is_clear(self) -> bool:
        return self not in (Shape.SAME, Shape.CANNOT_TELL, Shape.TOO_FEW_VALUES)


@dataclass(frozen=True)
class Example:
    """The line that stands for its shape.

    `labels` and `levels` are of its two ends, with the turning point between them if it has one.
    `change` is paired: the last less the first, or the turning point less the nearer end.
    The levels are means over the `replicas` that all of these cells have.
    """

    where: str
    labels: tuple[str, ...]
    levels: tuple[Estimate, ...]
    change: Estimate
    replicas: int


@dataclass(frozen=True)
class Effect:
    """What one thing does to one quantity. Lines that are only `repeats` of others do not count.

    `cause` is a swept key, or the name of a baseline. `across` names the axes along which the
    lines lie. `pair` has the two of the key's `values` that are compared, if these have no order.
    `incomplete` counts the lines that were judged without some cells, which have no mean.
    """

    cause: str
    quantity: str
    values: int
    across: tuple[str, ...]
    counts: dict[Shape, int]
    examples: dict[Shape, Example]
    pair: tuple[str, str] | None = None
    incomplete: int = 0
    repeats: int = 0

    @property
    def lines(self) -> int:
        return sum(self.counts.values())

    @property
    def shapes(self) -> list[Shape]:
        """The shapes that occur: first the clear ones, and among those the most frequent."""
        order = list(Shape)
        return sorted(self.counts, key=lambda s: (not s.is_clear, -self.counts[s], order.index(s)))


@dataclass(frozen=True)
class Accuracy:
    """How far theory lies from the simulation in one quantity, in the cells within its range.

    A gap is the prediction less the simulation, as a share of the simulation. `missed` counts the
    cells whose gap is clearly beyond the tolerance. `widest` is the largest of those gaps, or if
    there are none the largest of all, and `where` is its cell.
    """

    quantity: str
    cells: int
    missed: int
    median: float
    widest: Estimate
    where: str


class _Line(NamedTuple):
    at: Index  # on the other axes
    positions: np.ndarray  # along the axis, of the cells that have a mean
    values: np.ndarray  # (position, replica)


def effect_along(
    values: xr.DataArray, mean: Mean, dim: str, cause: str, ordered: bool = True
) -> Effect:
    """Find what moving along `dim` does to `values`, which have one entry for each path.

    If `ordered`, lines run in the order given. If not, all lines compare the same two values: those
    that lie furthest apart on some line.

    The paired intervals are widened by Bonferroni's rule to hold for all lines at once. So if `dim`
    does nothing, a rise or a fall is found in at most 5% of runs, and likewise a turn.
    """
    values = values.transpose(..., dim, "replica")
    labels = [label_text(label) for label in values[dim].values.tolist()]
    lines = _distinct_lines(values)
    changing = [line for line in lines if not _is_trivial(line)]
    comparisons, pair = len(changing), None
    incomplete = sum(1 < len(line.positions) < len(labels) for line in lines)
    if not ordered:
        comparisons = sum(math.comb(len(line.positions), 2) for line in changing)
        if pair := _widest_pair(changing, comparisons):
            lines = [_between(line, pair) for line in lines]
    interior = sum(len(line.positions) - 2 for line in changing)

    by_shape: dict[Shape, list[tuple[_Line, list[int], Estimate]]] = {}
    for line in lines:
        shape, points, change = _shape_of(line, comparisons, interior)
        by_shape.setdefault(shape, []).append((line, points, change))

    examples = {}
    for shape, members in by_shape.items():
        # The middle one, so that no example is picked for its size.
        line, points, change = members[(len(members) - 1) // 2]
        shared = np.isfinite(line.values[points]).all(0) & bool(points)
        levels = [np.where(shared, line.values[point], np.nan) for point in points]
        examples[shape] = Example(
            place_of(values, line.at),
            tuple(labels[position] for position in line.positions[points]),
            tuple(Estimate.at(mean(xr.DataArray(level, dims="replica"))) for level in levels),
            change,
            int(shared.sum()),
        )
    return Effect(
        cause,
        str(values.name),
        len(labels),
        tuple(str(other) for other in values.dims[:-2] if values.sizes[other] > 1),
        {shape: len(members) for shape, members in by_shape.items()},
        examples,
        (labels[pair[0]], labels[pair[1]]) if pair else None,
        incomplete,
        math.prod(values.shape[:-2]) - len(lines),
    )


def accuracy_of(
    simulated: xr.DataArray, predicted: xr.DataArray, negligible: xr.DataArray, comparisons: int
) -> Accuracy | None:
    """Judge a prediction in the cells where it is not NaN, or return None if there are none.

    Gaps are measured against `negligible` where the simulation is smaller, since two losses that
    have both all but vanished agree. The intervals hold for so many `comparisons` at once.
    """
    difference = (predicted - simulated).transpose(*simulated.dims)
    size = np.maximum(abs(simulated.where(difference.notnull()).mean("replica")), negligible)
    gaps = student_interval(difference / xr.where(size > 0, size, np.nan), comparisons)
    sizes = abs(gaps["mean"].values)
    if not (judged := np.isfinite(sizes)).any():
        return None
    missed = (gaps["low"].values > THEORY_TOLERANCE) | (gaps["high"].values < -THEORY_TOLERANCE)
    candidates = np.where(missed if missed.any() else judged, sizes, -1)
    at = tuple(map(int, np.unravel_index(candidates.argmax(), sizes.shape)))
    return Accuracy(
        str(simulated.name),
        int(judged.sum()),
        int(missed.sum()),
        float(np.median(sizes[judged])),
        Estimate.at(gaps, at),
        place_of(simulated, at),
    )


def place_of(values: xr.DataArray, at: Index) -> str:
    """Name a position on the leading axes by the settings that matter, as in "gamma=1, p=0.5".

    A case that lacks a swept key is one run, repeated along that key's axis. It is not named by it.
    """
    words = []
    for axis, position in enumerate(at):
        along = np.moveaxis(values.values, axis, len(at) - 1)[at[:axis] + at[axis + 1 :]]
        if not all(np.array_equal(other, along[0], equal_nan=True) for other in along[1:]):
            dim = values.dims[axis]
            words.append(f"{dim}={label_text(values[dim].values.tolist()[position])}")
    return ", ".join(words)


def as_json(records: Sequence[Effect] | Sequence[Accuracy]) -> str:
    """Write records as a JSON list. An estimate is [mean, low, high], with null for NaN."""
    text = json.dumps([asdict(record) for record in records])
    return json.dumps(json.loads(text, parse_constant=lambda constant: None))


def _distinct_lines(values: xr.DataArray) -> list[_Line]:
    lines = []
    seen: set[bytes] = set()
    for at in np.ndindex(values.shape[:-2]):
        cells = values.values[at]
        positions = np.flatnonzero(np.isfinite(cells).any(-1))
        # Lines without any value look alike, but are no repeats of each other.
        if not positions.size or cells.tobytes() not in seen:
            seen.add(cells.tobytes())
            lines.append(_Line(at, positions, cells[positions]))
    return lines


def _is_trivial(line: _Line) -> bool:
    """Tell whether a line has nothing to test: fewer than two cells, or the same run in all."""
    if len(line.positions) < 2:
        return True
    rounding = _ROUNDINGS * float(np.finfo(line.values.dtype).eps)
    return np.allclose(line.values, line.values[0], rounding, atol=0, equal_nan=True)


def _shape_of(line: _Line, comparisons: int, interior: int) -> tuple[Shape, list[int], Estimate]:
    """Return a line's shape, the cells that show it, and the change between them."""
    last = len(line.positions) - 1
    if last < 1:
        return Shape.TOO_FEW_VALUES, [], Estimate(math.nan)
    if _is_trivial(line):
        return Shape.SAME, [0, last], Estimate(0)

    means, turns = _paired_means(line)[1:last], []
    for shape, sign in ((Shape.LEAST_INSIDE, -1), (Shape.GREATEST_INSIDE, 1)) if last > 1 else ():
        point = 1 + int(np.argmax(sign * means))
        changes = [_change(line, end, point, interior) for end in (0, last)]
        if all(change.excludes_zero and sign * change.mean > 0 for change in changes):
            turns.append((shape, [0, point, last], min(changes, key=lambda c: abs(c.mean))))
    if turns:
        return max(turns, key=lambda turn: abs(turn[2].mean))
    change = _change(line, 0, last, comparisons)
    if not change.excludes_zero:
        return Shape.CANNOT_TELL, [0, last], change
    return Shape.RISES if change.mean > 0 else Shape.FALLS, [0, last], change


def _paired_means(line: _Line) -> np.ndarray:
    """Return each cell's mean less that of the fullest cell, over the replicas that both have.

    Plain means would rank a cell by the luck of the replicas that it has left.
    """
    fullest = line.values[np.isfinite(line.values).sum(1).argmax()]
    return np.ma.masked_invalid(line.values - fullest).mean(1).filled(0)


def _change(line: _Line, start: int, end: int, comparisons: int) -> Estimate:
    return Estimate(*student_ends(line.values[end] - line.values[start], comparisons))


def _widest_pair(lines: list[_Line], comparisons: int) -> tuple[int, int] | None:
    """Return the positions of the greatest and least cell on the line with the widest clear gap."""
    candidates = []
    for line in lines:
        order = np.argsort(_paired_means(line), kind="stable")
        gap = _change(line, order[0], order[-1], comparisons)
        pair = int(line.positions[order[-1]]), int(line.positions[order[0]])
        candidates.append((gap.excludes_zero, np.nan_to_num(gap.mean), pair))
    return max(candidates)[-1] if candidates else None


def _between(line: _Line, pair: tuple[int, int]) -> _Line:
    """Reduce a line to those of two positions that it has."""
    kept = [index for position in pair for index in np.flatnonzero(line.positions == position)]
    return _Line(line.at, line.positions[kept], line.values[kept])
