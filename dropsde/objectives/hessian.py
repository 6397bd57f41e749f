"""The largest eigenvalue and the trace of the Hessian of L, for all paths of a batch at once.

L is the recorded `loss`: the clean loss on the whole training set, in eval mode. Its Hessian is
used only through products with vectors. A small model takes one for each parameter, which gives
the whole matrix. A larger one takes a fixed number, and holds a few vectors at a time:

- The eigenvalue is that of Lanczos's tridiagonal matrix, which approaches it from below.
- The trace is Hutchinson's estimate, the sum of z' H z over vectors z of random signs. Each
  parameter is in exactly one of them, so the diagonal is summed exactly, and only the entries
  between parameters of the same vector add scatter. The estimate has no bias.

The vectors depend on the replica alone. So they add no scatter between snapshots, cells share
them, and the scatter that they cause is within the error bars over the replicas.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from dropsde.errors import Failure, ScenarioError
from dropsde.noise.stream import Purpose
from dropsde.objectives.base import Objective
from dropsde.objectives.curvature import CENTRAL_STEP, hessian_product, written_out
from dropsde.objectives.examples import ExampleObjective
from dropsde.objectives.model import Tensors
from dropsde.objectives.online import loss_formula
from dropsde.objectives.optional import obstacle_to_autograd, working_values
from dropsde.objectives.own_code import is_out_of_memory
from dropsde.objectives.pieces import Piece
from dropsde.objectives.sites import of_paths
from dropsde.runtime.torch_settings import plain_attention
from dropsde.scenario.measurements import EXACT_CURVATURE_UP_TO, LANCZOS_STEPS, TRACE_VECTORS

# Maps vectors (cell, replica, parameter) to their products with each path's Hessian.
Product = Callable[[Tensor], Tensor]


class Hessian:
    """The Hessian of one objective's loss, at any weights."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._size = objective, objective.model.size
        self._is_exact = self._size <= EXACT_CURVATURE_UP_TO

    @property
    def working_values(self) -> int:
        """Roughly how many numbers one path needs for `curvature`, beyond those for a step."""
        matrix_or_vectors = 6 * self._size**2 if self._is_exact else 28 * self._size
        return matrix_or_vectors + working_values(self._objective)

    def curvature(self, weights: Tensor, buffers: Tensors) -> Tensors:
        """Return the `sharpness` and the `hessian_trace`, each as (cell, replica)."""
        if self._is_exact:
            identity = torch.eye(self._size, dtype=weights.dtype, device=weights.device)
            matrix = self.products(weights, identity.expand(*weights.shape[:2], -1, -1), buffers)
            trace = matrix.diagonal(dim1=-2, dim2=-1).double().sum(-1)
            return {"sharpness": _largest_eigenvalue(matrix), "hessian_trace": trace}

        def product(vectors: Tensor) -> Tensor:
            return self.products(weights, vectors[:, :, None], buffers)[:, :, 0].to(weights.dtype)

        def spread_out(signs: Tensor) -> Tensor:
            return signs.to(weights.dtype).expand_as(weights)

        signs, groups = self._signs_and_groups
        vectors = (spread_out(signs * (groups == group)) for group in range(TRACE_VECTORS))
        trace = torch.cat([_dot(vector, product(vector)) for vector in vectors], -1).sum(-1)
        sharpness = _largest_eigenvalue(_lanczos_matrix(product, spread_out(signs)))
        return {"sharpness": sharpness, "hessian_trace": trace}

    def products(self, weights: Tensor, directions: Tensor, buffers: Tensors) -> Tensor:
        """Multiply `directions` (cell, replica, direction, parameter) by each path's Hessian.

        Autograd does it wherever it can, since a difference that straddles a ReLU's corner would
        be far off. No entry of a direction should be much larger than 1.
        """
        objective = self._objective
        if self._precise:
            point = weights.double()
            largest = point.abs().amax(-1, keepdim=True)
            step = CENTRAL_STEP * largest.where(largest > 0, 1)
            product = partial(hessian_product, self._precise.gradient, point, step=step)
            return torch.stack([product(along.double()) for along in directions.unbind(2)], 2)
        with torch.enable_grad(), plain_attention():
            if formula := loss_formula(objective):
                leaf = weights.detach().requires_grad_()
                return _second_derivatives(formula(leaf), [leaf], directions)
            assert isinstance(objective, ExampleObjective)

            def measure(piece: Piece) -> Tensors:
                names = objective.model.layout
                leaves = {name: piece.tensors[name].detach().requires_grad_() for name in names}
                piece = piece._replace(tensors=piece.tensors | leaves)
                loss = objective.mean_loss(piece, *objective.eval_outputs(piece))
                along = of_paths(directions, piece.paths)
                return {"products": _second_derivatives(loss, list(leaves.values()), along)}

            return objective.eval_pieces(weights, (), buffers).mean(measure)["products"]

    def check(self) -> None:
        """Raise a `ScenarioError` if autograd cannot differentiate a user's code twice."""
        objective, remedy = self._objective, "Remove curvature."
        if obstacle := obstacle_to_autograd(objective):
            problem = f"autograd cannot give this module's Hessian, since {obstacle}."
            raise ScenarioError(f"{problem} {remedy}", "record.also")
        if not (objective.cell.model.code or objective.cell.criterion.code):
            return
        weights, buffers = objective.init(1)
        try:
            self.products(weights, torch.ones_like(weights)[:, :, None], buffers)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = Failure.of(error).summary.partition(". ")[0][:100]
            problem = f"torch has no second derivative of your code ({cause})."
            raise ScenarioError(f"{problem} {remedy}", "record.also") from error

    @cached_property
    def _precise(self) -> Objective | None:
        return written_out(self._objective)

    @cached_property
    def _signs_and_groups(self) -> Tensor:
        """Each parameter's sign, and the number of its vector, as (2, replica, parameter)."""
        replicas, size = self._objective.replicas, self._size
        drawn = [
            (stream.signs(size), (stream.permutation(size, step=1) % TRACE_VECTORS).astype(np.int8))
            for stream in replicas.streams(Purpose.CURVATURE)
        ]
        return torch.as_tensor(np.stack(drawn, axis=1), device=replicas.device)


def method_for(parameters: int) -> str:
    """Say how the curvature of a model of this size is measured, and at what cost."""
    if parameters <= EXACT_CURVATURE_UP_TO:
        method, products = "exact", parameters
    else:
        method = f"estimated by {LANCZOS_STEPS} Lanczos steps and {TRACE_VECTORS} random vectors"
        products = LANCZOS_STEPS + TRACE_VECTORS
    return f"{method}: {products} products with the whole loss's Hessian at each snapshot"


def _second_derivatives(loss: Tensor, leaves: Sequence[Tensor], directions: Tensor) -> Tensor:
    """Multiply `directions` (..., direction, parameter) by the Hessian of `loss` in the leaves."""

    def derivative(values: Tensor, outer: Tensor, create_graph: bool = False) -> Tensor:
        parts = torch.autograd.grad(
            values, leaves, outer, True, create_graph=create_graph, materialize_grads=True
        )
        return torch.cat([part.reshape(*directions.shape[:-2], -1) for part in parts], -1)

    gradient = derivative(loss, torch.ones_like(loss), create_graph=True)
    if not gradient.requires_grad:
        return torch.zeros_like(directions)
    return torch.stack([derivative(gradient, along) for along in directions.unbind(-2)], -2)


def _lanczos_matrix(product: Product, start: Tensor) -> Tensor:
    """Return the lower half of Lanczos's tridiagonal matrix, as (cell, replica, step, step).

    Earlier vectors are not kept. Their loss of orthogonality only repeats eigenvalues that have
    been found, and so leaves the largest one as it is.
    """
    diagonal, lengths = [], []
    residual, vector = start, torch.zeros_like(start)
    for _ in range(LANCZOS_STEPS):
        lengths.append(_dot(residual, residual).sqrt())
        length = lengths[-1].to(start.dtype)
        previous, vector = vector, residual / length.where(length > 0, 1)
        residual = product(vector).addcmul_(length, previous, value=-1)
        diagonal.append(_dot(residual, vector))
        residual.addcmul_(diagonal[-1].to(start.dtype), vector, value=-1)
    return torch.cat(diagonal, -1).diag_embed() + torch.cat(lengths[1:], -1).diag_embed(-1)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """Return each path's inner product, as (cell, replica, 1) in float64."""
    return (first * second).sum(-1, keepdim=True).double()


def _largest_eigenvalue(matrices: Tensor) -> Tensor:
    """Return that of each symmetric matrix, by its lower half. It is NaN if one is not finite."""
    eigenvalues = torch.linalg.eigvalsh(matrices.double().nan_to_num(0, 0, 0))
    return eigenvalues[..., -1].where(matrices.isfinite().flatten(-2).all(-1), torch.nan)
