"""Gradients of one ReLU student, with its units along the vector lanes.

`rows` is (dim, row): the student, the teacher, then zero padding. Each function overwrites
`gradient`, which has the same shape. `theory.relu_kernel` has the population formulas.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from dropsde.simd.kernel import aligned, inline
from dropsde.simd.polynomial import polynomial
from dropsde.simd.sorting import BLOCK, sort
from dropsde.simd.vector import (
    LANES,
    RECORD,
    WIDE,
    absolute,
    convert,
    full,
    full_wide,
    load,
    load_record,
    load_wide,
    padded,
    sqrt,
    store,
    total,
    transpose_records,
    where,
    zero_like,
)
from dropsde.theory.relu_kernel import angle_over_sine

_angle_over_sine = polynomial(angle_over_sine, 0, 1)


class Scratch(NamedTuple):
    """One thread's working memory."""

    gains: np.ndarray  # (row)
    directions: np.ndarray  # (dim, row)
    weighted: np.ndarray  # (dim, row)
    per_row: np.ndarray  # (2, row)
    pairs: np.ndarray  # (2, row x lane)
    terms: np.ndarray  # a record for each row
    # A key has a row's angle in its high bits, and in the low ones the number of its record.
    keys: np.ndarray
    records: np.ndarray  # (row): that number, or for padding the largest key
    record_bits: int  # all of the low ones
    resolution: float  # of the angle

    @classmethod
    def allocate(cls, dim: int, count: int, dtype: Any) -> Self:
        rows = padded(count, WIDE)
        shapes = (rows,), (dim, rows), (dim, rows), (2, rows), (2, rows * WIDE), (rows * RECORD,)
        # The order of two rows enters the gradient only through the square of their angle. So
        # half the digits of the weights are enough.
        key = np.iinfo(np.int32 if dtype == np.float32 and rows <= 2**16 else np.int64)
        keys = aligned((padded(rows, BLOCK) if rows > WIDE else WIDE,), key.dtype)
        squares = np.arange(rows, dtype=key.dtype).reshape(-1, RECORD, RECORD)
        records = squares.swapaxes(1, 2).flatten()
        keys[:] = records[count:] = key.max
        memory = [aligned(shape, dtype) for shape in shapes]
        record_bits = 2 ** (rows - 1).bit_length() - 1
        return cls._make([*memory, keys, records, record_bits, 0.99 * key.max])


@inline
def planar_gradient(rows: Any, gains: Any, count: int, gradient: Any, scratch: Scratch) -> None:
    """Linear in the rows once they are sorted by angle, from four prefix sums."""
    folded, terms, keys = scratch.directions, scratch.terms, scratch.keys
    angles, sides = scratch.per_row[0], scratch.per_row[1]
    for i in range(0, gains.size, WIDE):
        x, y = load_wide(rows, (0, i)), load_wide(rows, (1, i))
        # This grows with the folded angle, and is there sooner. A diverged row needs a key too.
        slant = where(x < 0, 0 - y, y) / (absolute(x) + absolute(y))
        key = convert(keys, where(absolute(slant) < 1.01, slant, 0) * scratch.resolution)
        record = load_wide(scratch.records, i)
        key = (key & ~scratch.record_bits) + record
        store(keys, i, where(record > scratch.record_bits, record, key))
    for i in range(0, gains.size, WIDE):
        x, y = load_wide(rows, (0, i)), load_wide(rows, (1, i))
        square = x * x + y * y
        side = where(square > 0, where(x < 0, -1, full_wide(rows, 1)), 0)
        inverse = side / sqrt(where(square > 0, square, 1))
        store(sides, i, side)
        store(folded, (0, i), x * inverse)
        store(folded, (1, i), y * inverse)
    # The loops are short and in this order so that the processor can overlap their long chains.
    sort(keys)
    linear_x = linear_y = full_wide(rows, 0)
    for i in range(0, gains.size, WIDE):
        angle = load_wide(folded, (1, i)) * _angle_over_sine(load_wide(folded, (0, i)))
        store(angles, i, angle)
        gain, side = load_wide(gains, i), load_wide(sides, i)
        x, y = gain * load_wide(rows, (0, i)), gain * load_wide(rows, (1, i))
        linear_x += x
        linear_y += y
        x, y = side * x, side * y
        for k, four in enumerate(transpose_records((x, y, angle * x, angle * y))):
            store(terms, i * RECORD + k * WIDE, four)

    # Each row's terms give way to the sums of those below it.
    running = zero_like(load_record(terms, 0))
    for rank in range(count):
        at = (keys[rank] & scratch.record_bits) * RECORD
        own = load_record(terms, at)
        store(terms, at, running)
        running += own
    whole = scratch.pairs[0]
    store(whole, 0, running)

    sum_x, sum_y = full_wide(rows, whole[0]), full_wide(rows, whole[1])
    constant_x = full_wide(rows, total(linear_x)) * (math.pi / 2)
    constant_y = full_wide(rows, total(linear_y)) * (math.pi / 2)
    for i in range(0, gains.size, WIDE):
        at = i * RECORD
        first, second = load_wide(terms, at), load_wide(terms, at + WIDE)
        third, fourth = load_wide(terms, at + 2 * WIDE), load_wide(terms, at + 3 * WIDE)
        below = transpose_records((first, second, third, fourth))
        balance_x, balance_y = 2 * below[0] - sum_x, 2 * below[1] - sum_y
        moment_x, moment_y = 2 * below[2] - whole[2], 2 * below[3] - whole[3]
        x, y, angle = load_wide(folded, (0, i)), load_wide(folded, (1, i)), load_wide(angles, i)
        radial = balance_x * y - balance_y * x
        along_x = sum_x * (math.pi / 2) - angle * balance_x + moment_x + radial * x
        along_y = sum_y * (math.pi / 2) - angle * balance_y + moment_y + radial * y
        side, scale = load_wide(sides, i), load_wide(gains, i) * (1 / math.pi)
        store(gradient, (0, i), scale * (constant_x + side * along_x))
        store(gradient, (1, i), scale * (constant_y + side * along_y))


@inline
def pairwise_gradient(
    rows: Any, gains: Any, width: int, count: int, gradient: Any, scratch: Scratch
) -> None:
    """Any dimension: two small matrix products around the angles, sixteen units at a time."""
    directions, weighted = scratch.directions, scratch.weighted
    pairs, sines = scratch.pairs[0], scratch.pairs[1]
    masses = scratch.per_row[0]
    dim = rows.shape[0]
    for i in range(0, gains.size, WIDE):
        square = full_wide(rows, 0)
        for axis in range(dim):
            square += load_wide(rows, (axis, i)) * load_wide(rows, (axis, i))
        norm, gain = sqrt(square), load_wide(gains, i)
        inverse = where(norm > 0, 1 / norm, 0)
        store(masses, i, gain * norm)
        for axis in range(dim):
            store(directions, (axis, i), load_wide(rows, (axis, i)) * inverse)
            store(weighted, (axis, i), load_wide(rows, (axis, i)) * gain)

    for i in range(0, width, WIDE):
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
