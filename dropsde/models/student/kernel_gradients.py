"""The population gradient of one ReLU student, with its units along the vector lanes.

For rows y_j with gains a_j, the loss is L = E (sum_j a_j relu(y_j . x))^2 under standard Gaussian
inputs x. The teacher is just more rows, with negative gains. With t_ij the angle between two rows,
the gradient in row i is

    (a_i / pi) sum_j a_j ((pi - t_ij) y_j + |y_j| sin t_ij y_i / |y_i|).

`rows` and `gradient` are (dim, padded row), and `gains` is (padded row). The padding is rows of
zeros, up to a whole number of wide vectors.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from dropsde.simd.kernel import aligned, inline
from dropsde.simd.polynomial import polynomial
from dropsde.simd.sorting import BLOCK, sort
from dropsde.simd.vector import (
    NATIVE,
    RECORD,
    WIDE,
    absolute,
    convert,
    full_native,
    full_wide,
    load_native,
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
from dropsde.theory.relu_field import acute_angle, angle_over_sine

_angle_over_sine = polynomial(angle_over_sine, 0, 1)


class Scratch(NamedTuple):
    """One thread's working memory for the gradients below. Every axis of rows is padded.

    A record is the four numbers of one row that `planar_gradient` sums. `transpose_records` does
    not leave the records in the order of their rows, so `records` says where each one lies.
    """

    gains: np.ndarray  # (row), for the caller to fill
    directions: np.ndarray  # (dim, row)
    weighted: np.ndarray  # (dim, row): gain * row
    per_row: np.ndarray  # (2, row): two numbers for each row, as the function at work needs them
    pairs: np.ndarray  # (2, row x lane): two numbers for each row's pairs with sixteen others
    terms: np.ndarray  # (row x 4): the records
    keys: np.ndarray  # (row): for sorting, the angle in the high bits and `records` in the low ones
    records: np.ndarray  # (row): the number of the row's record, or for padding the largest key
    record_bits: int  # the mask of those low bits
    resolution: float  # the factor that turns a number in [-2, 2] into a key

    @classmethod
    def allocate(cls, dim: int, count: int, dtype: Any) -> Self:
        """Make room for `count` rows of `dim` coordinates."""
        rows = padded(count, WIDE)
        shapes = (rows,), (dim, rows), (dim, rows), (2, rows), (2, rows * WIDE), (rows * RECORD,)
        # The order of two rows enters the gradient only through the square of their angle. So
        # half the digits of the weights are enough.
        key = np.iinfo(np.int32 if dtype == np.float32 and rows <= 2**16 else np.int64)
        keys = aligned((padded(rows, BLOCK) if rows > WIDE else WIDE,), key.dtype)
        squares = np.arange(rows, dtype=key.dtype).reshape(-1, RECORD, NATIVE // RECORD)
        records = squares.swapaxes(1, 2).flatten()
        # The running sums take two rows at a time, so one row of padding may be sorted too.
        keys[:] = records[padded(count, 2) :] = key.max
        memory = [aligned(shape, dtype) for shape in shapes]
        record_bits = 2 ** (rows - 1).bit_length() - 1
        return cls._make([*memory, keys, records, record_bits, 0.49 * key.max])


@inline
def planar_gradient(
    rows: np.ndarray, gains: np.ndarray, count: int, gradient: np.ndarray, scratch: Scratch
) -> None:
    """Overwrite `count` rows of `gradient` (2, padded row) in the plane, with no loop over pairs.

    relu(z) = (z + |z|) / 2, and |z| depends only on a row's line. So each row is folded into the
    right half-plane by its side s_i = +-1. There it has the direction e_i and the angle t_i, and
    t_ij is |t_i - t_j|, with no wrapping around. With p_j = s_j a_j y_j, the gradient in row i is

        (a_i / pi) [pi / 2 sum_j a_j y_j + s_i (pi / 2 sum_j p_j - t_i B_i + M_i + (B_i x e_i) e_i)]

    Here x is the cross product. The balance B_i sums p_j over the rows at smaller angles, minus
    the others, and the moment M_i does the same with t_j p_j. Once the rows are sorted by angle,
    both follow from running sums. A zero row has the side 0.
    """
    folded, terms, keys = scratch.directions, scratch.terms, scratch.keys
    angles, sides = scratch.per_row[0], scratch.per_row[1]
    # The loops are short and in this order so that the processor can overlap their long chains.
    for i in range(0, count, NATIVE):
        x, y = load_native(rows, (0, i)), load_native(rows, (1, i))
        square = x * x + y * y
        side = where(square > 0, where(x < 0, -1, full_native(rows, 1)), 0)
        inverse = where(square > 0, side / sqrt(square), 0)
        store(sides, i, side)
        store(folded, (0, i), x * inverse)
        store(folded, (1, i), y * inverse)
    for i in range(0, count, NATIVE):
        # The slant sorts as the folded angle does, and is quicker to compute. NaN is sorted as 0.
        slant = load_native(folded, (1, i)) * (2 - load_native(folded, (0, i)))
        key = convert(keys, where(absolute(slant) < 2.02, slant, 0) * scratch.resolution)
        record = load_native(scratch.records, i)
        key = (key & ~scratch.record_bits) + record
        store(keys, i, where(record > scratch.record_bits, record, key))
    sort(keys)
    # From here on, a key is only the start of its row's record.
    for i in range(0, count, NATIVE):
        store(keys, i, (load_native(keys, i) & scratch.record_bits) * RECORD)

    # Sum a_j y_j, and write each row's record, which is p_j and t_j p_j.
    linear_x = linear_y = full_native(rows, 0)
    for i in range(0, count, NATIVE):
        angle = load_native(folded, (1, i)) * _angle_over_sine(load_native(folded, (0, i)))
        store(angles, i, angle)
        gain, side = load_native(gains, i), load_native(sides, i)
        x, y = gain * load_native(rows, (0, i)), gain * load_native(rows, (1, i))
        linear_x += x
        linear_y += y
        x, y = side * x, side * y
        for k, records in enumerate(transpose_records((x, y, angle * x, angle * y))):
            store(terms, i * RECORD + k * NATIVE, records)

    # Replace each record by the sum of those at smaller angles, less the sum of the lower half.
    # Going outwards from the middle makes two chains of additions, which run side by side.
    upward = downward = zero_like(load_record(terms, 0))
    half = (count + 1) // 2
    for k in range(half):
        upper, lower = keys[np.uint64(half + k)], keys[np.uint64(half - 1 - k)]
        term = load_record(terms, upper)
        store(terms, upper, upward)
        upward += term
        downward -= load_record(terms, lower)
        store(terms, lower, downward)
    # A record less the mean of the two ends is half the balance and half the moment.
    ends = scratch.pairs[0]
    store(ends, 0, (upward + downward) * 0.5)
    store(ends, RECORD, (upward - downward) * (math.pi / 4))

    # Everything in the formula's brackets is halved.
    middle_x, middle_y = full_native(rows, ends[0]), full_native(rows, ends[1])
    shift_x = full_native(rows, ends[RECORD] - ends[2])
    shift_y = full_native(rows, ends[RECORD + 1] - ends[3])
    constant_x = full_native(rows, total(linear_x)) * (math.pi / 4)
    constant_y = full_native(rows, total(linear_y)) * (math.pi / 4)
    for i in range(0, count, NATIVE):
        start = i * RECORD
        first, second = load_native(terms, start), load_native(terms, start + NATIVE)
        third = load_native(terms, start + 2 * NATIVE)
        below = transpose_records((first, second, third, load_native(terms, start + 3 * NATIVE)))
        balance_x, balance_y = below[0] - middle_x, below[1] - middle_y
        x, y = load_native(folded, (0, i)), load_native(folded, (1, i))
        radial, angle = balance_x * y - balance_y * x, load_native(angles, i)
        along_x = below[2] + shift_x - angle * balance_x + radial * x
        along_y = below[3] + shift_y - angle * balance_y + radial * y
        side, scale = load_native(sides, i), load_native(gains, i) * (2 / math.pi)
        store(gradient, (0, i), scale * (constant_x + side * along_x))
        store(gradient, (1, i), scale * (constant_y + side * along_y))


@inline
def pairwise_gradient(
    rows: np.ndarray,
    gains: np.ndarray,
    width: int,
    count: int,
    gradient: np.ndarray,
    scratch: Scratch,
) -> None:
    """Overwrite the first `width` rows of `gradient` (dim, padded row), in any dimension.

    This is the module's formula as it stands, for sixteen rows i at a time. One matrix product
    gives their cosines with all `count` rows j, and a second sums (pi - t_ij) a_j y_j.
    """
    directions, weighted = scratch.directions, scratch.weighted
    pairs, sines = scratch.pairs[0], scratch.pairs[1]
    masses = scratch.per_row[0]  # a_j |y_j|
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
        _fill_cosines(directions, i, count, pairs)
        radial = zero_like(load_wide(pairs, 0))
        for j in range(count):
            cosine = load_wide(pairs, j * WIDE)
            sine = sqrt(absolute(1 - cosine * cosine))
            store(sines, j * WIDE, sine)
            radial += sine * masses[j]
        # Turn each cosine into pi - t_ij. In the loop above, the roots would stall the polynomial.
        for j in range(count):
            cosine = load_wide(pairs, j * WIDE)
            acute = acute_angle(load_wide(sines, j * WIDE), cosine)
            store(pairs, j * WIDE, where(cosine < 0, acute, math.pi - acute))
        _sum_over_pairs(pairs, weighted, count, gradient, i)
        scale = load_wide(gains, i) * (1 / math.pi)
        for axis in range(dim):
            pull = load_wide(gradient, (axis, i)) + radial * load_wide(directions, (axis, i))
            store(gradient, (axis, i), scale * pull)


@inline
def _fill_cosines(directions: np.ndarray, i: int, count: int, pairs: np.ndarray) -> None:
    """Fill `pairs` (row x lane) with each row's cosines with the sixteen rows from `i` on.

    Four rows are summed at once, which is as many as the multiply-add units need to stay busy.
    """
    for j in range(0, count, 4):
        s0 = s1 = s2 = s3 = zero_like(load_wide(pairs, 0))
        for axis in range(directions.shape[0]):
            sixteen, others = load_wide(directions, (axis, i)), directions[axis, j:]
            s0, s1 = s0 + sixteen * others[0], s1 + sixteen * others[1]
            s2, s3 = s2 + sixteen * others[2], s3 + sixteen * others[3]
        for k, cosine in enumerate((s0, s1, s2, s3)):
            store(pairs, (j + k) * WIDE, cosine)


@inline
def _sum_over_pairs(
    pairs: np.ndarray, weighted: np.ndarray, count: int, gradient: np.ndarray, i: int
) -> None:
    """Set gradient[:, i : i + 16] = weighted @ pairs, four axes at a time for the same reason."""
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
