"""The population loss of a sum of ReLU units under standard Gaussian inputs.

For rows y_j with gains a_j, the loss E (sum_j a_j relu(y_j . x))^2 is sum_i a_i y_i . pull_i and
its gradient is 2 a_i pull_i, where, with t_ij the angle between two rows,

    pull_i = sum_j a_j ((pi - t_ij) y_j + |y_j| sin t_ij y_i / |y_i|) / (2 pi).

The derivative is written out because autograd through acos gives NaN for parallel rows, and
training makes rows parallel. A zero row is at right angles to all others, as if relu'(0) were 1/2.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dropsde.simd.kernel import kernel

# Pairs of rows held at once, over all paths.
_PAIR_BUDGET = 2**21


def loss(rows: Tensor, gains: Tensor) -> Tensor:
    """`rows` is (..., row, dim) and `gains` is (..., row)."""
    return (gains * (rows * _pull(rows, gains)).sum(-1)).sum(-1)


def gradient(rows: Tensor, gains: Tensor) -> Tensor:
    return 2 * gains[..., None] * _pull(rows, gains)


def directions(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' norms (..., row, 1) and unit vectors. A zero row has the zero vector."""
    norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return norms, rows / norms.clamp_min(torch.finfo(rows.dtype).tiny)


def angle_over_sine(cosine: np.ndarray) -> np.ndarray:
    """t / sin t from cos t. The kernels approximate this, which unlike acos is smooth at 1."""
    return 1 / np.sinc(np.arccos(cosine) / np.pi)


def _pull(rows: Tensor, gains: Tensor) -> Tensor:
    pull = _pairwise_pull
    if rows.shape[-1] == 2:
        pull = _compiled_planar_pull if _is_array(rows) and _is_array(gains) else _planar_pull
    return pull(rows, gains[..., None]) / (2 * math.pi)


def _is_array(tensor: Tensor) -> bool:
    """A tensor is none if it lies on a GPU, or if autograd or `torch.vmap` follows it."""
    try:
        tensor.numpy()
    except (RuntimeError, TypeError):
        return False
    return True


def _pairwise_pull(rows: Tensor, gains: Tensor) -> Tensor:
    norms, units = directions(rows)
    weighted, masses = gains * rows, gains * norms
    parts = []
    for some in units.split(max(1, _PAIR_BUDGET // norms.numel()), dim=-2):
        cosines = (some @ units.mT).clamp_(-1, 1)
        sines = ((1 - cosines) * (1 + cosines)).sqrt_()
        parts.append(cosines.neg_().acos_() @ weighted + (sines @ masses) * some)
    return torch.cat(parts, dim=-2)


def _planar_pull(rows: Tensor, gains: Tensor) -> Tensor:
    """The same sum from prefix sums over the rows sorted by angle.

    relu(z) = (z + |z|) / 2, and |z| depends only on a row's line. So each row is folded into the
    right half-plane, where angles do not wrap around and t_ij is a plain difference.
    """
    # Coordinates go first: torch is slow along a last axis of length two.
    points, gains = rows.movedim(-1, 0).contiguous(), gains[..., 0]
    norms = points.square().sum(0).sqrt()
    side = torch.where(points[0] < 0, -1, 1) * (norms > 0)
    folded = points * (side / norms.clamp_min(1e-30))
    angles = torch.atan2(folded[1], folded[0].abs())
    weighted = points * (side * gains)
    terms = torch.cat([weighted, angles * weighted])

    order = angles.argsort(dim=-1).expand_as(terms)
    below = terms.scatter(-1, order, terms.gather(-1, order).cumsum(-1))
    sums = terms.sum(-1, keepdim=True)
    balance, moment = (2 * below - sums).split(2)

    linear = math.pi / 2 * (gains * points).sum(-1, keepdim=True)
    radial = balance[0] * folded[1] - balance[1] * folded[0]
    along = math.pi / 2 * sums[:2] - angles * balance + moment + radial * folded
    return (linear + side * along).movedim(0, -1)


def _compiled_planar_pull(rows: Tensor, gains: Tensor) -> Tensor:
    """The same again in one loop, where torch would spend its time on forty small operations."""
    points = rows.double().reshape(-1, *rows.shape[-2:]).contiguous().numpy()
    masses = gains.double().reshape(points.shape[:2]).contiguous().numpy()
    x, y = points[..., 0], points[..., 1]
    angles, pull = np.arctan2(np.where(x < 0, -y, y), np.abs(x)), np.empty_like(points)
    _sum_by_angle(points, masses, angles, angles.argsort(), pull)
    return torch.from_numpy(pull).view(rows.shape).to(rows.dtype)


@kernel
def _sum_by_angle(points: Any, gains: Any, angles: Any, order: Any, pull: Any) -> None:
    """Sum over all rows, and then over those below each. A point of the plane is complex."""
    for path in range(len(points)):
        linear = total = moment = 0j
        for i in range(points.shape[1]):
            weighted = gains[path, i] * complex(points[path, i, 0], points[path, i, 1])
            linear += weighted
            weighted *= -1 if points[path, i, 0] < 0 else 1
            total += weighted
            moment += angles[path, i] * weighted
        balance, moment = -total, -moment
        for i in order[path]:
            x, y, angle = points[path, i, 0], points[path, i, 1], angles[path, i]
            norm, side = math.sqrt(x * x + y * y), -1 if x < 0 else 1
            weighted = side * gains[path, i] * complex(x, y)
            balance += 2 * weighted
            moment += 2 * angle * weighted
            value = math.pi / 2 * linear
            if norm > 0:
                folded = complex(x, y) * (side / norm)
                radial = (balance.conjugate() * folded).imag
                value += side * (math.pi / 2 * total - angle * balance + moment + radial * folded)
            pull[path, i, 0], pull[path, i, 1] = value.real, value.imag
