"""Gradients of one ReLU student, with its units along the vector lanes.

`rows` is (dim, row): the student, the teacher, then zero padding. Each function overwrites
`gradient`, which has the same shape. `theory.relu_kernel` has the population formulas.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from dropsde.simd.kernel import aligned, inline
from dropsde.simd.polynomial import polynomial
from dropsde.simd.vector import (
    LANES,
    RECORD,
    WIDE,
    absolute,
    convert,
    full,
    gather_records,
    load,
    load_double_wide,
    load_record,
    load_wide,
    padded,
    sqrt,
    store,
    store_records,
    total,
    where,
    zero_like,
)
from dropsde.theory.relu_kernel import angle_over_sine

# From this many rows on, sorting the angles beats counting the smaller ones.
_SORT_FROM = 450
_BIN_BITS = 10
_BINS = 2**_BIN_BITS
_angle_over_sine = polynomial(angle_over_sine, 0, 1)


def capacity(rows: int) -> int:
    """The padded number of rows."""
    return max(padded(rows), WIDE)


class Scratch(NamedTuple):
    """One thread's working memory."""

    gains: np.ndarray  # (row)
    directions: np.ndarray  # (dim, row)
    weighted: np.ndarray  # (dim, row)
    per_row: np.ndarray  # (2, row)
    pairs: np.ndarray  # (2, row x lane)
    terms: np.ndarray  # a record for each row
    sums: np.ndarray  # a record for each rank
    keys: np.ndarray  # (row): the angles as integers of half the size
    ranks: np.ndarray  # (row)
    order: np.ndarray  # (2, row)
    bins: np.ndarray

    @classmethod
    def allocate(cls, dim: int, rows: int, dtype: Any) -> Self:
        flat = (2, rows * WIDE), (rows * RECORD,), ((rows + 1) * RECORD,)
        keys = padded(rows, 4 * WIDE)
        return cls(
            aligned((rows,), dtype),
            *(aligned(shape, dtype) for shape in ((dim, rows), (dim, rows), (2, rows), *flat)),
            aligned((keys,), f"int{4 * np.dtype(dtype).itemsize}"),
            *(aligned(shape, np.int32) for shape in ((keys,), (2, rows), (_BINS,))),
        )


@inline
def planar_gradient(rows: Any, gains: Any, count: int, gradient: Any, scratch: Scratch) -> None:
    """Linear in the rows once they are ranked by angle, from four prefix sums."""
    folded, weighted, sums, ranks = (
        scratch.directions,
        scratch.weighted,
        scratch.sums,
        scratch.ranks,
    )
    angles, sides = scratch.per_row[0], scratch.per_row[1]
    linear_x = linear_y = full(rows, 0)
    for i in range(0, gains.size, LANES):
        x, y, gain = load(rows, (0, i)), load(rows, (1, i)), load(gains, i)
        norm = sqrt(x * x + y * y)
        side = where(norm > 0, where(x < 0, -1, full(rows, 1)), 0)
        inverse = side / where(norm > 0, norm, 1)
        store(sides, i, side)
        store(folded, (0, i), x * inverse)
        store(folded, (1, i), y * inverse)
        store(weighted, (0, i), side * gain * x)
        store(weighted, (1, i), side * gain * y)
        linear_x += gain * x
        linear_y += gain * y
    resolution = 0.6 * 2.0 ** (4 * rows.itemsize - 1)
    # A loop of its own: shorter chains let the processor overlap more vectors.
    for i in range(0, gains.size, LANES):
        angle = load(folded, (1, i)) * _angle_over_sine(load(folded, (0, i)))
        x, y = load(weighted, (0, i)), load(weighted, (1, i))
        store(angles, i, angle)
        store(scratch.keys, i, convert(scratch.keys, angle * resolution))
        store_records(scratch.terms, i, (x, y, angle * x, angle * y))

    if count < _SORT_FROM:
        _rank_by_counting(scratch.keys, count, ranks)
    else:
        _rank_by_sorting(angles, count, scratch)
    _sum_below_each_rank(scratch.terms, ranks, count, sums)

    whole = sums[count * RECORD :]
    sum_x, sum_y = full(rows, whole[0]), full(rows, whole[1])
    constant_x = full(rows, total(linear_x)) * (math.pi / 2)
    constant_y = full(rows, total(linear_y)) * (math.pi / 2)
    for i in range(0, gains.size, LANES):
        below = gather_records(sums, ranks, i)
        balance_x, balance_y = 2 * below[0] - sum_x, 2 * below[1] - sum_y
        moment_x, moment_y = 2 * below[2] - whole[2], 2 * below[3] - whole[3]
        x, y, angle = load(folded, (0, i)), load(folded, (1, i)), load(angles, i)
        radial = balance_x * y - balance_y * x
        along_x = sum_x * (math.pi / 2) - angle * balance_x + moment_x + radial * x
        along_y = sum_y * (math.pi / 2) - angle * balance_y + moment_y + radial * y
        side, scale = load(sides, i), load(gains, i) * (1 / math.pi)
        store(gradient, (0, i), scale * (constant_x + side * along_x))
        store(gradient, (1, i), scale * (constant_y + side * along_y))


@inline
def _rank_by_counting(keys: Any, count: int, ranks: Any) -> None:
    """Quadratic, but two instructions for 32 pairs and no branch to mispredict.

    The order of two rows enters the gradient only through the square of their angle. So keys with
    half the digits of the weights are enough.
    """
    for i in range(0, keys.size, 4 * WIDE):
        first, second = load_double_wide(keys, i), load_double_wide(keys, i + 2 * WIDE)
        first_rank = second_rank = zero_like(first)
        for other in keys[:count]:
            first_rank += convert(keys, first > other)
            second_rank += convert(keys, second > other)
        store(ranks, i, convert(ranks, first_rank))
        store(ranks, i + 2 * WIDE, convert(ranks, second_rank))


@inline
def _rank_by_sorting(angles: Any, count: int, scratch: Scratch) -> None:
    """A radix sort on 30 bits of the angle, which stays linear however the units cluster.

    Rows that it cannot tell apart are 4e-9 apart, and their order enters the gradient only
    through the square of that.
    """
    keys, starts = scratch.ranks, scratch.bins
    source, target = scratch.order[0], scratch.order[1]
    for row in range(count):
        keys[row] = (angles[row] + 2.0) * 2.0**28 if abs(angles[row]) < 2 else 0
        source[row] = row
    for shift in range(0, 3 * _BIN_BITS, _BIN_BITS):
        for digit in range(_BINS):
            starts[digit] = 0
        for row in range(count):
            starts[(keys[row] >> shift) & (_BINS - 1)] += 1
        placed = 0
        for digit in range(_BINS):
            placed, starts[digit] = placed + starts[digit], placed
        for row in source[:count]:
            digit = (keys[row] >> shift) & (_BINS - 1)
            target[starts[digit]] = row
            starts[digit] += 1
        source, target = target, source
    for rank in range(count):
        keys[source[rank]] = rank
    for row in range(count, keys.size):
        keys[row] = 0


@inline
def _sum_below_each_rank(terms: Any, ranks: Any, count: int, sums: Any) -> None:
    """Rows with equal angles share a rank. They exert nothing on each other, so any order holds."""
    running = zero_like(load_record(terms, 0))
    for rank in range(count + 1):
        store(sums, rank * RECORD, running)
    for row in range(count):
        above = (ranks[row] + 1) * RECORD
        store(sums, above, load_record(sums, above) + load_record(terms, row * RECORD))
    for rank in range(1, count + 1):
        running += load_record(sums, rank * RECORD)
        store(sums, rank * RECORD, running)


@inline
def pairwise_gradient(
    rows: Any, gains: Any, width: int, count: int, gradient: Any, scratch: Scratch
) -> None:
    """Any dimension: two small matrix products around the angles, sixteen units at a time."""
    directions, weighted = scratch.directions, scratch.weighted
    pairs, sines = scratch.pairs[0], scratch.pairs[1]
    masses = scratch.per_row[0]
    dim = rows.shape[0]
    for i in range(0, gains.size, LANES):
        square = full(rows, 0)
        for axis in range(dim):
            square += load(rows, (axis, i)) * load(rows, (axis, i))
        norm, gain = sqrt(square), load(gains, i)
        inverse = where(norm > 0, 1 / norm, 0)
        store(masses, i, gain * norm)
        for axis in range(dim):
            store(directions, (axis, i), load(rows, (axis, i)) * inverse)
            store(weighted, (axis, i), load(rows, (axis, i)) * gain)

    for start in range(0, width, WIDE):
        i = min(start, gains.size - WIDE)
        _cosines(directions, i, count, pairs)
        radial = zero_like(load_wide(pairs, 0))
        for j in range(count):
            cosine = load_wide(pairs, j * WIDE)
            sine = sqrt(absolute(1 - cosine * cosine))
            store(sines, j * WIDE, sine)
            radial += sine * masses[j]
        # Apart from the roots, whose latency would stall the polynomial.
        for j in range(count):
            cosine = load_wide(pairs, j * WIDE)
            acute = load_wide(sines, j * WIDE) * _angle_over_sine(absolute(cosine))
            store(pairs, j * WIDE, where(cosine < 0, acute, math.pi - acute))
        _combine(pairs, weighted, count, gradient, i)
        scale = load_wide(gains, i) * (1 / math.pi)
        for axis in range(dim):
            pull = load_wide(gradient, (axis, i)) + radial * load_wide(directions, (axis, i))
            store(gradient, (axis, i), scale * pull)


@inline
def _cosines(directions: Any, i: int, count: int, pairs: Any) -> None:
    """Four wide sums at once, as many as the multiply-add units need to stay busy."""
    for j in range(0, count, 4):
        s0 = s1 = s2 = s3 = zero_like(load_wide(pairs, 0))
        for axis in range(directions.shape[0]):
            own, others = load_wide(directions, (axis, i)), directions[axis, j:]
            s0, s1 = s0 + own * others[0], s1 + own * others[1]
            s2, s3 = s2 + own * others[2], s3 + own * others[3]
        for k, cosine in enumerate((s0, s1, s2, s3)):
            store(pairs, (j + k) * WIDE, cosine)


@inline
def _combine(pairs: Any, weighted: Any, count: int, gradient: Any, i: int) -> None:
    """gradient[:, i] = weighted @ pairs, four axes at a time for the same reason."""
    last = weighted.shape[0] - 1
    for axis in range(0, last + 1, 4):
        axes = axis, min(axis + 1, last), min(axis + 2, last), min(axis + 3, last)
        s0 = s1 = s2 = s3 = zero_like(load_wide(pairs, 0))
        for j in range(count):
            angles = load_wide(pairs, j * WIDE)
            s0, s1 = s0 + angles * weighted[axes[0], j], s1 + angles * weighted[axes[1], j]
            s2, s3 = s2 + angles * weighted[axes[2], j], s3 + angles * weighted[axes[3], j]
        for k, pull in enumerate((s0, s1, s2, s3)):
            store(gradient, (axes[k], i), pull)


@inline
def sample_gradient(
    rows: Any, readout: Any, eta: Any, variance: float, sample: Any, gradient: Any, scratch: Scratch
) -> None:
    """The gradient of L + variance * R on `sample`: inputs, labels and the examples to use."""
    inputs, labels, examples = sample
    dim, outputs = rows.shape[0], scratch.per_row[0]
    for axis in range(dim):
        for i in range(0, eta.shape[1], LANES):
            store(gradient, (axis, i), full(rows, 0))
    for position, example in enumerate(examples):
        x, mask = inputs[example], eta[min(position, len(eta) - 1)]
        prediction = full(rows, 0)
        for i in range(0, mask.size, LANES):
            drive = full(rows, 0)
            for axis in range(dim):
                drive += load(rows, (axis, i)) * x[axis]
            output = where(drive < 0, 0, drive)
            store(outputs, i, output)
            prediction += output * load(readout, i) * (1 + load(mask, i))
        residual = total(prediction) - labels[example]
        for i in range(0, mask.size, LANES):
            output, weight = load(outputs, i), load(readout, i)
            error = (1 + load(mask, i)) * residual + weight * output * variance
            error = where(output > 0, weight * error * (2 / examples.size), 0)
            for axis in range(dim):
                store(gradient, (axis, i), load(gradient, (axis, i)) + error * x[axis])
