"""The Hessian of a loss in the weights, known by its products with vectors.

A product is a difference of gradients. So it needs no second derivative, and it works for a
gradient that is written out and for a user's module alike. It should be taken in float64. Autograd
is used instead by `hessian.py`, whose recorded curvature must be exact beside a ReLU's corner too,
and by the slow flow (`theory/manifold`), which needs third derivatives.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dropsde.noise.stream import Purpose
from dropsde.objectives.base import Objective, build_objective, main_sites
from dropsde.objectives.formula import FormulaObjective
from dropsde.objectives.optional import fitted_by
from dropsde.objectives.regularizer import hadamard_row
from dropsde.theory.felt import felt_spectrum
from dropsde.theory.spectrum import largest_eigenvalue

Gradient = Callable[[Tensor], Tensor]
# Relative steps near the square root and the cube root of float64's precision, where a forward and
# a central difference are most accurate.
_FORWARD_STEP, CENTRAL_STEP = 1e-8, 1e-6
# The spectrum is measured on at most so many examples, with differences of this relative size.
_MOST_EXAMPLES, _NUDGE = 256, 1e-5


def hessian_product(
    gradient: Gradient,
    point: Tensor,
    directions: Tensor,
    step: Tensor | float,
    at_point: Tensor | None = None,
) -> Tensor:
    """Multiply `directions` by the Hessian at `point`. Both are (..., parameter).

    The product is the gradient's change over `step` times the direction. If `at_point`, the
    gradient at the point, is given, the difference is forward and costs one gradient. Otherwise
    it is central and costs two.
    """
    ahead = gradient(point + step * directions)
    if at_point is not None:
        return (ahead - at_point) / step
    return (ahead - gradient(point - step * directions)) / (2 * step)


def sharpness(gradient: Gradient, weights: Tensor, tolerance: float = 0.02) -> float:
    """Return the size of the Hessian's largest eigenvalue at one path's weights (1, 1, parameter).

    `tolerance` is relative. The result is NaN if the gradients are not finite.
    """
    at_weights, length = gradient(weights), _FORWARD_STEP * max(float(weights.norm()), 1e-3)

    def product(direction: np.ndarray) -> np.ndarray:
        step = length / (float(np.linalg.norm(direction)) or 1)
        along = weights.new_tensor(direction.ravel())
        return hessian_product(gradient, weights, along, step, at_weights).cpu().numpy().ravel()

    return largest_eigenvalue(product, weights.shape[-1], tolerance)


@torch.no_grad()
def noise_spectrum(
    objective: Objective, weights: Tensor, probes: int, steps: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the curvatures that the noise pushes on at one path's weights, and its share in each.

    This is `theory.felt_spectrum` with so many Lanczos `steps` from each of `probes` vectors of
    signs, which stand for eta. It needs the Gauss-Newton matrix, which is the Hessian where the
    targets are the model's own outputs. The result is None if the noise has no effect.
    """
    fitted, tensor = fitted_by(objective, weights, _MOST_EXAMPLES), objective.replicas.tensor
    copies, signs, first = weights.expand(probes, -1, -1), [], 0
    for site in main_sites(objective):
        width = site.place.width
        flips = objective.replicas.streams(Purpose.SIGNS, site.number)[0].signs(width)
        rows = [flips * hadamard_row(k, first, width) for k in range(probes)]
        signs.append(tensor(np.array(rows))[:, None, None])
        first += width
    at_rest, reach = fitted.gradient(weights), _NUDGE * float(weights.norm())

    def product(directions: np.ndarray) -> np.ndarray:
        along = tensor(directions)[:, None]
        products = hessian_product(fitted.gradient, weights, along, reach, at_rest)
        return products[:, 0].cpu().numpy()

    forces = (fitted.gradient(copies, [_NUDGE * eta for eta in signs]) - at_rest) / _NUDGE
    rises = sum(fitted.loss(copies, [k * 1e-3 * eta for eta in signs]) for k in (1, -1))
    regularizer = float((rises - 2 * fitted.loss(weights)).mean()) / 2e-6
    if not (regularizer > 0 and forces.isfinite().all()):
        return None
    return felt_spectrum(product, forces[:, 0].cpu().numpy(), regularizer, steps)


def written_out(objective: Objective) -> FormulaObjective | None:
    """Return the objective in float64, if it is a formula whose derivative is written out.

    Autograd cannot be trusted on such a formula: on the student's it gives NaN for parallel rows.
    These formulas are smooth means over a population, so `hessian_product` gives about 8 digits.
    """
    if not isinstance(objective, FormulaObjective):
        return None
    if type(objective).derivative is FormulaObjective.derivative:
        return None
    replicas, cell = objective.replicas, objective.cell.but(precision="float64")
    return cast(FormulaObjective, build_objective(cell, replicas.numbers, str(replicas.device)))


def twice_differentiable(objective: Objective) -> Objective:
    """Return an objective whose loss autograd can differentiate twice.

    That is the objective itself, unless its derivative is `written_out`.
    """
    if (precise := written_out(objective)) is None:
        return objective
    changed: Any = copy.copy(objective)
    changed.value = partial(_value, precise)
    return changed


def _value(formula: FormulaObjective, weights: Tensor, eta: Tensor) -> Tensor:
    """Return the formula's value as a function of one point: the weights, followed by eta."""
    point = torch.cat([weights, eta[:, :, 0].expand(*weights.shape[:2], -1)], dim=-1)
    return _Value.apply(formula, point)


def _split(formula: FormulaObjective, point: Tensor) -> tuple[Tensor, Tensor]:
    """Return a point's weights and its eta (cell, replica, 1, unit), in float64."""
    size, point = formula.model.size, point.detach().double()
    return point[..., :size], point[:, :, None, size:]


def _gradient(formula: FormulaObjective, point: Tensor) -> Tensor:
    """Return the written-out gradient in the weights, followed by autograd's in eta."""
    weights, eta = _split(formula, point)
    with torch.enable_grad():
        leaf = eta.clone().requires_grad_()
        (by_eta,) = torch.autograd.grad(formula.value(weights, leaf).sum(), leaf)
    return torch.cat([formula.derivative(weights, eta, None), by_eta[:, :, 0]], dim=-1)


class _OfPoint(torch.autograd.Function):
    """A function of a formula and a point, which keeps both for its derivative."""

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        context.formula = inputs[0]
        context.save_for_backward(inputs[1])


class _Value(_OfPoint):
    """A formula's value, whose derivative is `_Gradient`."""

    @staticmethod
    def forward(formula: FormulaObjective, point: Tensor) -> Tensor:
        return formula.value(*_split(formula, point)).to(point.dtype)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[None, Tensor]:
        return None, outer[..., None] * _Gradient.apply(context.formula, *context.saved_tensors)


class _Gradient(_OfPoint):
    """A formula's gradient, whose derivative is `hessian_product`, as the Hessian is symmetric."""

    @staticmethod
    def forward(formula: FormulaObjective, point: Tensor) -> Tensor:
        return _gradient(formula, point).to(point.dtype)

    @staticmethod
    @once_differentiable
    def backward(context: Any, direction: Tensor) -> tuple[None, Tensor]:
        formula, (point,) = context.formula, context.saved_tensors
        weights, eta = _split(formula, point)
        along_weights, along_eta = _split(formula, direction)
        # Each path's step is small beside its largest weight, and beside its largest 1 + |eta|.
        largest = weights.abs().amax(-1)
        relative = torch.maximum(
            along_weights.abs().amax(-1) / largest.where(largest > 0, 1),
            along_eta.abs().amax((-2, -1)) / (1 + eta.abs().amax((-2, -1))),
        )
        step = (CENTRAL_STEP / relative.where(relative > 0, 1))[..., None]
        gradient = partial(_gradient, formula)
        return None, hessian_product(gradient, point.double(), direction.double(), step)
