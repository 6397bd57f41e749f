"""The population loss of a sum of ReLU units under standard Gaussian inputs.

For rows y_j with gains a_j, the loss E (sum_j a_j relu(y_j . x))^2 is sum_i a_i y_i . pull_i and
its gradient is 2 a_i pull_i, where, with t_ij the angle between two rows,

    pull_i = sum_j a_j ((pi - t_ij) y_j + |y_j| sin t_ij y_i / |y_i|) / (2 pi).

The derivative is written out because autograd through acos gives NaN for parallel rows, and
training makes rows parallel. A zero row is at right angles to all others, as if relu'(0) were 1/2.
"""

import math

import torch
from torch import Tensor

from dropsde.theory.relu_field import planar_fields

# The most pairs of rows to hold in memory at once, over all paths.
_PAIR_BUDGET = 2**21


def loss(rows: Tensor, gains: Tensor) -> Tensor:
    """Return the loss (...), for `rows` (..., row, dim) and `gains` (..., row)."""
    if rows.requires_grad:
        return _loss_for_autograd(rows, gains)
    return (gains * (rows * _pull(rows, gains)).sum(-1)).sum(-1)


def gradient(rows: Tensor, gains: Tensor) -> Tensor:
    """Return the loss's gradient in the rows, as (..., row, dim)."""
    return 2 * gains[..., None] * _pull(rows, gains)


def directions(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows' norms (..., row, 1) and unit vectors. A zero row has the zero vector."""
    norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return norms, rows / norms.clamp_min(torch.finfo(rows.dtype).tiny)


def _loss_for_autograd(rows: Tensor, gains: Tensor) -> Tensor:
    """Return the loss in a form that autograd can differentiate twice, for parallel rows too.

    A pair adds a_i a_j |y_i| |y_j| J / (2 pi), with J = sin t + (pi - t) cos t. Where the rows are
    parallel or opposite, J is pi cos t or 0 up to the third order in the angle.
    """
    norms, units = directions(rows)
    cosines, masses = units @ units.mT, gains[..., None] * norms
    is_oblique = cosines.abs() < 1 - 1e-12
    oblique = cosines.where(is_oblique, 0)
    overlaps = (1 - oblique.square()).sqrt() + oblique.neg().acos() * oblique
    overlaps = overlaps.where(is_oblique, math.pi * cosines.clamp_min(0))
    return (overlaps @ masses * masses).sum((-2, -1)) / (2 * math.pi)


def _pull(rows: Tensor, gains: Tensor) -> Tensor:
    """Return pull_i as (..., row, dim), by the quickest way that suits the tensors."""
    if rows.shape[-1] != 2:
        return _pairwise_pull(rows, gains[..., None]) / (2 * math.pi)
    if _is_array(rows) and _is_array(gains):
        # One compiled loop, where torch would spend its time on forty small operations.
        return torch.from_numpy(planar_fields(rows.numpy(), gains.numpy()) / 2).to(rows.dtype)
    return _planar_pull(rows, gains[..., None]) / (2 * math.pi)


def _is_array(tensor: Tensor) -> bool:
    """Tell whether NumPy can read it: not on a GPU, nor if autograd or `torch.vmap` follows it."""
    try:
        tensor.numpy()
    except (RuntimeError, TypeError):
        return False
    return True


def _pairwise_pull(rows: Tensor, gains: Tensor) -> Tensor:
    """Return 2 pi pull_i by summing over all pairs of rows. `gains` is (..., row, 1)."""
    norms, units = directions(rows)
    weighted, masses = gains * rows, gains * norms
    parts = []
    for block in units.split(max(1, _PAIR_BUDGET // norms.numel()), dim=-2):
        cosines = (block @ units.mT).clamp_(-1, 1)
        sines = ((1 - cosines) * (1 + cosines)).sqrt_()
        parts.append(cosines.neg_().acos_() @ weighted + (sines @ masses) * block)
    return torch.cat(parts, dim=-2)


def _planar_pull(rows: Tensor, gains: Tensor) -> Tensor:
    """Return the same in the plane, from running sums over the rows sorted by angle.

    `relu_field._planar_field` has the formula, and says what the balance and the moment are.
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
