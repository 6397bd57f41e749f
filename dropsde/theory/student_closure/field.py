"""The population gradient and loss of one student, compiled in float64.

With t_ij the angle between the rows w_i and w_j of student and teacher, and a_j their gains,

    field_i = sum_j a_j ((pi - t_ij) w_j + |w_j| sin t_ij w_i / |w_i|) / pi.

The gradient of L at row i is a_i field_i, and L = sum_i a_i w_i . field_i / 2.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from dropsde.simd.kernel import inline, kernel
from dropsde.simd.polynomial import polynomial
from dropsde.simd.vector import LANES, absolute, full, load, padded, sqrt, store, where
from dropsde.theory.relu_kernel import angle_over_sine

_angle_over_sine = polynomial(angle_over_sine, 0, 1)


class Network(NamedTuple):
    """One thread's working memory. Its rows are the student's, the teacher's, then zero padding."""

    rows: np.ndarray  # (dim, row)
    gains: np.ndarray  # (row)
    field: np.ndarray  # (dim, row)
    directions: np.ndarray  # (dim, row)
    norms: np.ndarray  # (row)
    angles: np.ndarray  # (row)
    order: np.ndarray  # The rows without the padding, by their angles at the last evaluation.

    @classmethod
    def allocate(cls, width: int, teacher: np.ndarray) -> Self:
        """Fill in the teacher, and leave the first `width` rows and gains to the caller."""
        count, dim = width + len(teacher), teacher.shape[1]
        rows, field, directions = np.zeros((3, dim, padded(count)))
        gains, norms, angles = np.zeros((3, padded(count)))
        rows[:, width:count], gains[width:count] = teacher.T, -1 / len(teacher)
        return cls(rows, gains, field, directions, norms, angles, np.arange(count))


def population_loss(weights: np.ndarray, gain: float, teacher: np.ndarray) -> np.ndarray:
    """Return L for weights (..., unit, dim) whose units all have the same gain."""
    width, dim = weights.shape[-2:]
    network, losses = Network.allocate(width, teacher), np.empty(weights.shape[:-2])
    network.gains[:width] = gain
    _fill_losses(np.ascontiguousarray(weights).reshape(-1, width, dim), network, losses.reshape(-1))
    return np.maximum(losses, 0)


@kernel
def _fill_losses(weights: Any, network: Network, losses: Any) -> None:
    for student in range(losses.size):
        for unit in range(weights.shape[1]):
            for axis in range(weights.shape[2]):
                network.rows[axis, unit] = weights[student, unit, axis]
        update_field(network)
        loss = 0.0
        for axis in range(weights.shape[2]):
            for row in range(network.order.size):
                loss += network.gains[row] * network.rows[axis, row] * network.field[axis, row]
        losses[student] = loss / 2


@kernel
def update_field(network: Network) -> None:
    """Compute `norms`, `directions` and `field` from `rows` and `gains`."""
    rows = network.rows
    for i in range(0, network.gains.size, LANES):
        square = full(rows, 0)
        for axis in range(len(rows)):
            square += load(rows, (axis, i)) * load(rows, (axis, i))
        norm = sqrt(square)
        inverse = where(norm > 0, 1 / norm, 0)
        store(network.norms, i, norm)
        for axis in range(len(rows)):
            store(network.directions, (axis, i), load(rows, (axis, i)) * inverse)
    if len(rows) == 2:
        _planar_field(network)
    else:
        _pairwise_field(network)


@inline
def acute_angle(sine: Any, cosine: Any) -> Any:
    """Return arcsin(sine), lane by lane, given also the cosine up to its sign."""
    return sine * _angle_over_sine(absolute(cosine))


@inline
def _pairwise_field(network: Network) -> None:
    rows, gains, field, directions, norms, _, order = network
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
            whole = load(field, (axis, i)) + radial * load(directions, (axis, i))
            store(field, (axis, i), whole * (1 / math.pi))


@inline
def _planar_field(network: Network) -> None:
    """Sum the field in linear time, from running sums over the rows in the order of their angles.

    As in `relu_kernel`, each row is folded into the right half-plane, where angles do not wrap.
    """
    rows, gains, field, directions, _, angles, order = network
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
    # The balances and the moments sum the rows at smaller angles, minus those at larger ones.
    balance_x, balance_y = -sum_x, -sum_y
    for rank in range(order.size):
        row = order[rank]
        side = -1.0 if rows[0, row] < 0 else 1.0 if network.norms[row] > 0 else 0.0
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
def _sort_by_insertion(order: Any, angles: Any) -> None:
    """Sort the rows by angle, in linear time if a step has swapped few of them.

    Ties go by the row's number, so that the result does not depend on the earlier order.
    """
    for rank in range(1, order.size):
        row, place = order[rank], rank
        while place > 0:
            other = order[place - 1]
            if angles[other] < angles[row] or (angles[other] == angles[row] and other < row):
                break
            order[place] = other
            place -= 1
        order[place] = row
