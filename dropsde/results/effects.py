"""What the numbers support, as one small record for each swept key and headline quantity.

A *line* is a row of cells that differ in one thing only: a swept key, having the noise or not, or
belonging to one of two runs. Each line has a `Trend`, and an `Effect` counts the lines by trend.
`report/answer.py` puts these records into words, and sees no other data.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xarray as xr

from dropsde.results.statistics import Estimate, student_ends, student_interval
from dropsde.scenario.sweep import Index
from dropsde.wording import label_text

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# A prediction is said to miss if it is clearly further off than this share.
THEORY_TOLERANCE = 0.1
# Two values count as equal if they differ by at most so many rounding errors.
_ROUNDING_ERRORS = 8

# Takes a quantity's values, and returns their mean over the replicas with a fitting interval.
Mean = Callable[[xr.DataArray], xr.Dataset]


class Trend(StrEnum):
    """How a quantity changes along a line. The paired intervals prove each of the first four."""

    FALLS = "falls"
    RISES = "rises"
    LEAST_INSIDE = "least inside"
    GREATEST_INSIDE = "greatest inside"
    CANNOT_TELL = "cannot tell"
    SAME = "same"
    TOO_FEW_VALUES = "too few values"

    @property
    def is_clear(self) -> bool:
        return self not in (Trend.SAME, Trend.CANNOT_TELL, Trend.TOO_FEW_VALUES)


@dataclass(frozen=True)
class ExampleLine:
    """The numbers of one line, which illustrate its trend.

    `labels` and `levels` are those of its two ends, with the turning point between them if it has
    one. The levels are means over the `replicas` that all of these cells have. `change` is paired:
    the last less the first, or the turning point less the nearer end. If the cells differ in the
    solver's step, it is taken `net_of_solver`: less the same change in the noiseless baseline.
    """

    where: str
    labels: tuple[str, ...]
    levels: tuple[Estimate, ...]
    change: Estimate
    replicas: int
    net_of_solver: bool = False


@dataclass(frozen=True)
class Effect:
    """What one cause does to one quantity: the number of lines with each trend, and examples."""

    # A swept key, the name of a baseline, or "run" in a comparison.
    cause: str
    quantity: str
    # The number of values that the cause takes.
    values: int
    # The other axes. There is one line for each combination of their values.
    across: tuple[str, ...]
    counts: dict[Trend, int]
    examples: dict[Trend, ExampleLine]
    # For values without an order, such as cases: the two that all lines compare.
    pair: tuple[str, str] | None = None
    # The lines that were judged without some of their cells, because those have no mean.
    incomplete: int = 0
    # The lines that only repeat another line's runs. They are not in `counts`.
    repeats: int = 0
    # The lines that count as "cannot tell" because the solver's step may explain their change.
    confounded: int = 0

    @property
    def lines(self) -> int:
        return sum(self.counts.values())

    @property
    def trends(self) -> list[Trend]:
        """The trends that occur: first the clear ones, and among those the most frequent."""
        order = list(Trend)
        return sorted(self.counts, key=lambda t: (not t.is_clear, -self.counts[t], order.index(t)))


@dataclass(frozen=True)
class TheoryAccuracy:
    """How far theory lies from the simulation in one quantity, in the cells within its range.

    A cell's gap is the prediction less the simulation, as a share of the simulation.
    """

    quantity: str
    cells: int
    # The cells whose gap has an interval that lies wholly beyond the tolerance.
    missed: int
    # The median size of the gaps.
    median: float
    # The largest gap among the misses, or among all cells if there is no miss, and its cell.
    widest: Estimate
    where: str
    # The cells that could not have missed, because one replica gives their gap no interval.
    untested: int = 0


class SolverSteps(NamedTuple):
    """What is needed to tell an effect of the noise from an effect of the solver's step.

    Fast noise makes a cell take sub-steps, which shrink the solver's error. So two cells that
    differ only in their noise can differ even where the noise does nothing.
    """

    # By cell: the number of sub-steps.
    substeps: xr.DataArray
    # By cell: a number that cells share if they differ in nothing but their noises.
    setup: xr.DataArray
    # By cell and replica: the quantity without noise, on each cell's own steps. NaN if not run.
    noiseless: xr.DataArray


class _Line(NamedTuple):
    at: Index  # the line's position on the other axes
    positions: np.ndarray  # along the axis, of the cells that have a mean
    values: np.ndarray  # (position, replica)


class _Judgement(NamedTuple):
    trend: Trend
    points: list[int]  # the cells that show the trend, as indices into the line
    change: Estimate
    net_of_solver: bool = False


def effect_along(
    values: xr.DataArray,
    mean: Mean,
    dim: str,
    cause: str,
    ordered: bool = True,
    steps: SolverSteps | None = None,
) -> Effect:
    """Find what moving along `dim` does to `values`, which have the dimensions (cell..., replica).

    If `ordered`, lines run in the order given. If not, all lines compare the same two values: those
    that lie furthest apart on some line.

    The paired intervals are widened by Bonferroni's rule to hold for all lines at once. So if `dim`
    does nothing, a rise or a fall is found in at most 5% of runs, and likewise a turn.

    Where `steps` shows that a line's cells differ in the solver's step, its trend counts only if
    it also holds after the noiseless baseline's change has been subtracted.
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
            lines = [_reduced_to(line, pair) for line in lines]
    possible_turns = sum(len(line.positions) - 2 for line in changing)
    if steps:
        order = {name: values[name].values for name in values.dims[:-1]}
        steps = SolverSteps(*(_arranged(part, order) for part in steps))

    by_trend: dict[Trend, list[tuple[_Line, _Judgement]]] = defaultdict(list)
    confounded = 0
    for line in lines:
        judgement = _judge(line, comparisons, possible_turns)
        if steps and judgement.trend.is_clear and _differs_in_step(line, steps):
            net = _judge_net_of_solver(line, steps, comparisons, possible_turns)
            if net.trend in (judgement.trend, Trend.SAME):
                judgement = net
            else:
                judgement = _judgement_of_ends(line, comparisons)._replace(trend=Trend.CANNOT_TELL)
                confounded += 1
        by_trend[judgement.trend].append((line, judgement))

    examples = {}
    for trend, members in by_trend.items():
        # The middle line, so that no example is picked for its size.
        line, (_, points, change, net_of_solver) = members[(len(members) - 1) // 2]
        shared = np.isfinite(line.values[points]).all(0) & bool(points)
        levels = [np.where(shared, line.values[point], np.nan) for point in points]
        examples[trend] = ExampleLine(
            place_of(values, line.at),
            tuple(labels[position] for position in line.positions[points]),
            tuple(Estimate.at(mean(xr.DataArray(level, dims="replica"))) for level in levels),
            change,
            int(shared.sum()),
            net_of_solver,
        )
    return Effect(
        cause,
        quantity=str(values.name),
        values=len(labels),
        across=tuple(str(other) for other in values.dims[:-2] if values.sizes[other] > 1),
        counts={trend: len(members) for trend, members in by_trend.items()},
        examples=examples,
        pair=(labels[pair[0]], labels[pair[1]]) if pair else None,
        incomplete=incomplete,
        repeats=math.prod(values.shape[:-2]) - len(lines),
        confounded=confounded,
    )


def accuracy_of(
    simulated: xr.DataArray, predicted: xr.DataArray, negligible: xr.DataArray, comparisons: int
) -> TheoryAccuracy | None:
    """Judge a prediction in the cells where it is not NaN, or return None if there are none.

    Both arrays have the dimensions (cell..., replica). Gaps are measured against `negligible`
    where the simulation is smaller, since two losses that have both all but vanished agree. The
    intervals hold for so many `comparisons` at once.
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
    return TheoryAccuracy(
        str(simulated.name),
        cells=int(judged.sum()),
        missed=int(missed.sum()),
        median=float(np.median(sizes[judged])),
        widest=Estimate.at(gaps, at),
        where=place_of(simulated, at),
        untested=int((judged & np.isnan(gaps["low"].values)).sum()),
    )


def place_of(values: xr.DataArray, at: Index) -> str:
    """Name a position on the leading axes by the settings that matter, as in "gamma=1, p=0.5".

    A case that lacks a swept key is one run, repeated along that key's axis. So an axis along
    which the values repeat is left out of the name.
    """
    settings = []
    for axis, position in enumerate(at):
        along = np.moveaxis(values.values, axis, len(at) - 1)[at[:axis] + at[axis + 1 :]]
        if not all(np.array_equal(other, along[0], equal_nan=True) for other in along[1:]):
            dim = values.dims[axis]
            settings.append(f"{dim}={label_text(values[dim].values.tolist()[position])}")
    return ", ".join(settings)


def as_json(records: Sequence["DataclassInstance"]) -> str:
    """Write records as a JSON list. An estimate is [mean, low, high], with null for NaN."""
    text = json.dumps([asdict(record) for record in records])
    return json.dumps(json.loads(text, parse_constant=lambda constant: None))


def _distinct_lines(values: xr.DataArray) -> list[_Line]:
    """Cut (other axes..., position, replica) into lines, and drop those that repeat another."""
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
    rounding = _ROUNDING_ERRORS * float(np.finfo(line.values.dtype).eps)
    return np.allclose(line.values, line.values[0], rounding, atol=0, equal_nan=True)


def _judge(line: _Line, comparisons: int, possible_turns: int) -> _Judgement:
    """Find a line's trend. The two counts say how many tests of each kind must hold at once."""
    last = len(line.positions) - 1
    if last < 1:
        return _Judgement(Trend.TOO_FEW_VALUES, [], Estimate(math.nan))
    if _is_trivial(line):
        return _Judgement(Trend.SAME, [0, last], Estimate(0))

    inner_means, turns = _paired_means(line)[1:last], []
    for trend, sign in ((Trend.LEAST_INSIDE, -1), (Trend.GREATEST_INSIDE, 1)) if last > 1 else ():
        point = 1 + int(np.argmax(sign * inner_means))
        changes = [_change(line, end, point, possible_turns) for end in (0, last)]
        if all(change.excludes_zero and sign * change.mean > 0 for change in changes):
            from_nearer_end = min(changes, key=lambda change: abs(change.mean))
            turns.append(_Judgement(trend, [0, point, last], from_nearer_end))
    if turns:
        return max(turns, key=lambda turn: abs(turn.change.mean))
    return _judgement_of_ends(line, comparisons)


def _judgement_of_ends(line: _Line, comparisons: int) -> _Judgement:
    """Judge a line by its first and its last cell alone."""
    last = len(line.positions) - 1
    change = _change(line, 0, last, comparisons)
    if not change.excludes_zero:
        return _Judgement(Trend.CANNOT_TELL, [0, last], change)
    return _Judgement(Trend.RISES if change.mean > 0 else Trend.FALLS, [0, last], change)


def _arranged(array: xr.DataArray, order: dict) -> xr.DataArray:
    """Put an array's axes, and the labels on each, in the given order."""
    positions = {
        dim: list(map(array[dim].values.tolist().index, labels.tolist()))
        for dim, labels in order.items()
    }
    return array.isel(positions).transpose(*order, ...)


def _differs_in_step(line: _Line, steps: SolverSteps) -> bool:
    """Tell whether a line's cells differ only in their noises, and take unequal steps for that."""
    substeps, setup = (part.values[line.at][line.positions] for part in steps[:2])
    return np.ptp(substeps) > 0 and np.ptp(setup) == 0


def _judge_net_of_solver(
    line: _Line, steps: SolverSteps, comparisons: int, possible_turns: int
) -> _Judgement:
    """Judge a line after subtracting what the steps alone do, which the baseline shows."""
    noiseless = steps.noiseless.values[line.at][line.positions]
    net = line._replace(values=line.values - (noiseless - noiseless[0]))
    if not np.isfinite(net.values).any(-1).all():
        return _Judgement(Trend.CANNOT_TELL, [], Estimate(math.nan))
    return _judge(net, comparisons, possible_turns)._replace(net_of_solver=True)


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


def _reduced_to(line: _Line, pair: tuple[int, int]) -> _Line:
    """Keep only the cells at these two positions, as far as the line has them."""
    kept = [index for position in pair for index in np.flatnonzero(line.positions == position)]
    return _Line(line.at, line.positions[kept], line.values[kept])
