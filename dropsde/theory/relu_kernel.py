"""The population loss of a sum of ReLU units under standard Gaussian inputs.

For rows y_j with gains a_j, the loss E (sum_j a_j relu(y_j . x))^2 is sum_i a_i y_i . pull_i and
its gradient is 2 a_i pull_i, where, with t_ij the angle between two rows,

    pull_i = sum_j a_j ((pi - t_ij) y_j + |y_j| sin t_ij y_i / |y_i|) / (2 pi).

The derivative is written out because autograd through acos gives NaN for parallel rows, and
training makes rows parallel. A zero row is at right angles to all others, as if relu'(0) were 1/2.
"""

import math

import numpy as np
import torch
from torch import Tensor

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
    pull = _planar_pull if rows.shape[-1] == 2 else _pairwise_pull
    return pull(rows, gains[..., None]) / (2 * math.pi)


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
    below = torch.empty_like(terms).scatter_(-1, order, terms.gather(-1, order).cumsum(-1))
    sums = terms.sum(-1, keepdim=True)
    balance, moment = (2 * below - sums).split(2)

    linear = math.pi / 2 * (gains * points).sum(-1, keepdim=True)
    radial = balance[0] * folded[1] - balance[1] * folded[0]
    along = math.pi / 2 * sums[:2] - angles * balance + moment + radial * folded
    return (linear + side * along).movedim(0, -1)
