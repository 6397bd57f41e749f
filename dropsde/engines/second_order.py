"""Objectives whose loss autograd can differentiate twice, as a gradient through the drift needs."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dropsde.objectives.base import Objective, build_objective
from dropsde.objectives.formula import FormulaObjective

# Near the cube root of float64's precision, where a central difference is most accurate.
_NUDGE = 1e-6


def twice_differentiable(objective: Objective) -> Objective:
    """Return the objective itself, unless its formula has a derivative that is written out.

    Autograd cannot be trusted on such a formula: on the student's it gives NaN for parallel rows.
    These are means over a population and smooth, so differences in float64 give about 8 digits.
    """
    if not isinstance(objective, FormulaObjective):
        return objective
    if type(objective).derivative is FormulaObjective.derivative:
        return objective
    replicas, cell = objective.replicas, objective.cell.but(precision="float64")
    precise = build_objective(cell, replicas.numbers, str(replicas.device))
    changed: Any = copy.copy(objective)
    changed.value = partial(_Value.apply, precise)
    return changed


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, formula: FormulaObjective, weights: Tensor, eta: Tensor) -> Tensor:
        context.formula = formula
        context.save_for_backward(weights, eta)
        return formula.value(weights.double(), eta.double()).to(weights.dtype)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[None, Tensor, Tensor]:
        by_weights, by_eta = _Gradients.apply(context.formula, *context.saved_tensors)
        return None, outer[..., None] * by_weights, outer[..., None, None] * by_eta


class _Gradients(torch.autograd.Function):
    """The gradients in the weights and in eta."""

    @staticmethod
    def forward(
        context: Any, formula: FormulaObjective, weights: Tensor, eta: Tensor
    ) -> tuple[Tensor, ...]:
        context.formula = formula
        context.save_for_backward(weights, eta)
        return tuple(each.to(weights.dtype) for each in _gradients(formula, weights, eta))

    @staticmethod
    @once_differentiable
    def backward(context: Any, along_weights: Tensor, along_eta: Tensor) -> tuple[Any, ...]:
        """The Hessian is symmetric, so its product is the gradients' change along the vector."""
        weights, eta, along_weights, along_eta = (
            each.double() for each in (*context.saved_tensors, along_weights, along_eta)
        )
        sizes = weights.abs().amax(-1), 1 + eta.abs().amax((-2, -1))
        relative = torch.maximum(
            along_weights.abs().amax(-1) / sizes[0].where(sizes[0] > 0, 1),
            along_eta.abs().amax((-2, -1)) / sizes[1],
        )
        step = (_NUDGE / relative.where(relative > 0, 1))[..., None]
        ahead, behind = (
            _gradients(context.formula, weights + k * along_weights, eta + k[..., None] * along_eta)
            for k in (step, -step)
        )
        by_weights, by_eta = (a - b for a, b in zip(ahead, behind, strict=True))
        return None, by_weights / (2 * step), by_eta / (2 * step[..., None])


def _gradients(formula: FormulaObjective, weights: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
    weights, eta = weights.detach().double(), eta.detach().double()
    with torch.enable_grad():
        leaf = eta.clone().requires_grad_()
        (by_eta,) = torch.autograd.grad(formula.value(weights, leaf).sum(), leaf)
    return formula.derivative(weights, eta, None), by_eta
