"""The population gradient and loss of a sum of ReLU units, compiled in float64.

With t_ij the angle between the rows w_i and w_j of student and teacher, and a_j their gains,

    field_i = sum_j a_j ((pi - t_ij) w_j + |w_j| sin t_ij w_i / |w_i|) / pi.

The gradient of L at row i is a_i field_i, and L = sum_i a_i w_i . field_i / 2. The student's moment
closure takes both from here, and so does `relu_kernel` for plain arrays in the plane. The student's
fused kernel has a version for wide vectors, which takes seconds longer to compile.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from dropsde.simd.kernel import inline, kernel
from dropsde.simd.polynomial import polynomial
from dropsde.simd.vector import LANES, absolute, full, load, padded, sqrt, store, where


def angle_over_sine(cosine: np.ndarray) -> np.ndarray:
    """Return t / sin t from cos t. Unlike acos it is smooth at 1, so a polynomial can fit it."""
    return 1 / np.sinc(np.arccos(cosine) / np.pi)


_angle_over_sine = polynomial(angle_over_sine, 0, 1)


class ReluSum(NamedTuple):
    """A sum of ReLU units, with room for what `update_field` computes from it.

    Each thread needs its own. The rows are the student's, the teacher's, and then zero padding.
    """

    rows: np.ndarray  # (dim, row)
    gains: np.ndarray  # (row)
    field: np.ndarray  # (dim, row)
    directions: np.ndarray  # (dim, row)
    norms: np.ndarray  # (row)
    angles: np.ndarray  # (row)
    order: np.ndarray  # (row without padding): the rows' numbers, by their last known angles

    @classmethod
    def allocate(cls, width: int, teacher: np.ndarray) -> Self:
        """Fill in the teacher (teachers, dim), and leave the first `width` rows and gains to the
        caller.
        """
        count, dim = width + len(teacher), teacher.shape[1]
        rows, field, directions = np.zeros((3, dim, padded(count)))
        gains, norms, angles = np.zeros((3, padded(count)))
        rows[:, width:count], gains[width:count] = teacher.T, -1 / max(1, len(teacher))
        return cls(rows, gains, field, directions, norms, angles, np.arange(count))


def population_loss(weights: np.ndarray, gain: float, teacher: np.ndarray) -> np.ndarray:
    """Return L (...) for weights (..., unit, dim) whose units all have the same gain."""
    *paths, width, dim = weights.shape
    rows = np.ascontiguousarray(weights).reshape(-1, width, dim)
    relu_sum, losses = ReluSum.allocate(width, teacher), np.empty(len(rows))
    relu_sum.gains[:width] = gain
    none = np.empty((len(rows), 0))
    _evaluate(rows, none, none.astype(np.intp), relu_sum, losses, np.empty((len(rows), 0, dim)))
    return np.maximum(losses, 0).reshape(paths)


def planar_fields(rows: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return the field (..., row, 2) of rows (..., row, 2) that have the gains (..., row)."""
    count = rows.shape[-2]
    points = np.ascontiguousarray(rows, np.float64).reshape(-1, count, 2)
    gains = np.ascontiguousarray(gains, np.float64).reshape(-1, count)
    x, y, fields = points[..., 0], points[..., 1], np.empty_like(points)
    # The paths are unrelated, so one path's order is no start for the next one's insertion sort.
    orders = np.arctan2(np.where(x < 0, -y, y), np.abs(x)).argsort()
    relu_sum = ReluSum.allocate(count, np.empty((0, 2)))
    _evaluate(points, gains, orders, relu_sum, np.empty(len(points)), fields)
    return fields.reshape(rows.shape)


@kernel
def _evaluate(
    rows: np.ndarray,
    gains: np.ndarray,
    orders: np.ndarray,
    relu_sum: ReluSum,
    losses: np.ndarray,
    fields: np.ndarray,
) -> None:
    """Copy each path's `rows` (path, row, dim) into `relu_sum`, and store its loss and its field.

    `gains` and `orders` are (path, row), and `fields` is (path, row, dim). If they have no rows,
    the gains and the order stay as they are, and no field is stored.
    """
    for path in range(losses.size):
        for row in range(rows.shape[1]):
            for axis in range(rows.shape[2]):
                relu_sum.rows[axis, row] = rows[path, row, axis]
        for row in range(gains.shape[1]):
            relu_sum.gains[row], relu_sum.order[row] = gains[path, row], orders[path, row]
        update_field(relu_sum)
        loss = 0.0
        for axis in range(rows.shape[2]):
            for row in range(relu_sum.order.size):
                loss += relu_sum.gains[row] * relu_sum.rows[axis, row] * relu_sum.field[axis, row]
            for row in range(fields.shape[1]):
                fields[path, row, axis] = relu_sum.field[axis, row]
        losses[path] = loss / 2


@kernel
def update_field(relu_sum: ReluSum) -> None:
    """Compute `norms`, `directions` and `field` from `rows` and `gains`."""
    rows = relu_sum.rows
    for i in range(0, relu_sum.gains.size, LANES):
        square = full(rows, 0)
        for axis in range(len(rows)):
            square += load(rows, (axis, i)) * load(rows, (axis, i))
        norm = sqrt(square)
        inverse = where(norm > 0, 1 / norm, 0)
        store(relu_sum.norms, i, norm)
        for axis in range(len(rows)):
            store(relu_sum.directions, (axis, i), load(rows, (axis, i)) * inverse)
    if len(rows) == 2:
        _planar_field(relu_sum)
    else:
        _pairwise_field(relu_sum)


@inline
def acute_angle(sine: Any, cosine: Any) -> Any:
    """Return arcsin(sine), lane by lane, given also the cosine up to its sign."""
    return sine * _angle_over_sine(absolute(cosine))


@inline
def _pairwise_field(relu_sum: ReluSum) -> None:
    """Sum the field over all pairs of rows, for eight rows i at a time."""
    rows, gains, field, directions, norms, _, order = relu_sum
    for i in range(0, gains.size, LANES):
        radial = full(rows, 0)
        for axis in range(len(rows)):
            store(field, (axis, i), radial)
        for j in range(order.size):
            cosine = full(rows, 0)
            for axis in range(len(rows)):
                cosine += load(directions, (axis, i)) * directions[axis, j]
            sine = sqrt(absolute(1 - cosine * cosine))
            acute = acute_angle(sine, cosine)
            overlap = where(cosine < 0, acute, math.pi - acute) * gains[j]
            radial += sine * (gains[j] * norms[j])
            for axis in range(len(rows)):
                store(field, (axis, i), load(field, (axis, i)) + overlap * rows[axis, j])
        for axis in range(len(rows)):
            summed = load(field, (axis, i)) + radial * load(directions, (axis, i))
            store(field, (axis, i), summed * (1 / math.pi))


@inline
def _planar_field(relu_sum: ReluSum) -> None:
    """Sum the field in linear time, from running sums over the rows in the order of their angles.

    relu(z) = (z + |z|) / 2, and |z| depends only on a row's line. So each row is folded into the
    right half-plane by its side s_i = +-1. There it has the direction e_i and the angle t_i, and
    t_ij is |t_i - t_j|, with no wrapping around. With p_j = s_j a_j w_j and the cross product x,

        field_i = sum_j a_j w_j / 2 + s_i [sum_j p_j / 2 + (M_i - t_i B_i + (B_i x e_i) e_i) / pi].

    The balance B_i sums p_j over the rows at smaller angles, minus those at larger ones. The moment
    M_i does the same with t_j p_j. A zero row has the side 0.
    """
    rows, gains, field, directions, _, angles, order = relu_sum
    for i in range(0, gains.size, LANES):
        x, y = load(directions, (0, i)), load(directions, (1, i))
        store(angles, i, acute_angle(where(x < 0, 0 - y, y), x))
    _sort_by_insertion(order, angles)

    linear_x = linear_y = sum_x = sum_y = moment_x = moment_y = 0.0
    for row in range(order.size):
        x, y = gains[row] * rows[0, row], gains[row] * rows[1, row]
        side = -1.0 if rows[0, row] < 0 else 1.0
        linear_x, linear_y = linear_x + x, linear_y + y
        sum_x, sum_y = sum_x + side * x, sum_y + side * y
        moment_x, moment_y = moment_x - side * x * angles[row], moment_y - side * y * angles[row]
    # At first every row counts as being at a larger angle. Each changes sign once it is passed.
    balance_x, balance_y = -sum_x, -sum_y
    for rank in range(order.size):
        row = order[rank]
        side = -1.0 if rows[0, row] < 0 else 1.0 if relu_sum.norms[row] > 0 else 0.0
        angle, x, y = angles[row], directions[0, row], directions[1, row]
        radial = balance_x * y - balance_y * x
        along_x = (moment_x - angle * balance_x + radial * x) * (1 / math.pi)
        along_y = (moment_y - angle * balance_y + radial * y) * (1 / math.pi)
        field[0, row] = linear_x / 2 + side * (sum_x / 2 + along_x)
        field[1, row] = linear_y / 2 + side * (sum_y / 2 + along_y)
        x, y = 2 * side * gains[row] * rows[0, row], 2 * side * gains[row] * rows[1, row]
        balance_x, balance_y = balance_x + x, balance_y + y
        moment_x, moment_y = moment_x + angle * x, moment_y + angle * y


@inline
def _sort_by_insertion(order: np.ndarray, angles: np.ndarray) -> None:
    """Sort the rows by angle, in linear time if a step has swapped few of them.

    Ties go by the row's number, so that the result does not depend on the earlier order. A NaN
    stays where it is.
    """
    for rank in range(1, order.size):
        row, place = order[rank], rank
        while place > 0:
            other = order[place - 1]
            if not (angles[other] > angles[row] or (angles[other] == angles[row] and other > row)):
                break
            order[place] = other
            place -= 1
        order[place] = row
