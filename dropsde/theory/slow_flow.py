"""The drift along the zero-loss manifold under small noise, at any gamma and any step size.

docs/theory.md derives it. Every tensor has the leading axes (cell, replica).
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]
# From H's eigenvalues and b in its eigenbasis, to z and S in the same basis.
Response = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_NEWTON_STEPS = 4


def flow_response(rate: Tensor, gamma: Tensor) -> Response:
    """`rate` and `gamma` are (cell, 1, 1, 1)."""

    def respond(curvatures: Tensor, forces: Tensor) -> tuple[Tensor, Tensor]:
        following = -rate * forces / (gamma + rate * curvatures)
        source = forces @ following.mT
        return following, -(source + source.mT) / (curvatures + curvatures.mT)

    return respond


def descent_response(step: Tensor, persistence: Tensor) -> Response:
    def respond(curvatures: Tensor, forces: Tensor) -> tuple[Tensor, Tensor]:
        kept = 1 - step * curvatures
        following = -step * persistence * forces / (1 - persistence * kept)
        carried = (kept * following) @ forces.mT
        source = step**2 * forces @ forces.mT - step * (carried + carried.mT)
        return following, source / (1 - kept * kept.mT)

    return respond


def derivatives(loss: Loss, weights: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """H (parameter, parameter) and b (parameter, unit) at eta = 0, differentiable in `weights`.

    The weights are copied once per parameter along the cell axis, which any model can take.
    """
    cells, replicas, size = weights.shape
    with torch.enable_grad():
        tracked = weights if weights.requires_grad else weights.detach().requires_grad_()
        copies = tracked.repeat(size, 1, 1)
        eta = weights.new_zeros((size * cells, replicas, 1, width), requires_grad=True)
        (slopes,) = torch.autograd.grad(loss(copies, eta).sum(), copies, create_graph=True)
        own = slopes.reshape(size, cells, replicas, size).diagonal(dim1=0, dim2=3).sum()
        rows = torch.autograd.grad(
            own, (copies, eta), create_graph=weights.requires_grad, materialize_grads=True
        )
    hessian, forces = (each.reshape(size, cells, replicas, -1).permute(1, 2, 0, 3) for each in rows)
    return hessian, forces


@dataclass(frozen=True)
class Manifold:
    """`across` marks the eigenvalues of H, in rising order, that are not zero on the manifold."""

    loss: Loss
    gradient: Callable[[Tensor], Tensor]
    regularizer: Callable[[Tensor], Tensor]
    width: int
    across: Tensor

    def retract(self, weights: Tensor) -> Tensor:
        """Newton's method across the manifold."""
        curvatures, basis = self._eigenpairs(derivatives(self.loss, weights, self.width)[0])
        for _ in range(_NEWTON_STEPS):
            weights = (
                weights
                - (basis @ (basis.mT @ self.gradient(weights)[..., None] / curvatures))[..., 0]
            )
        return weights

    def drift(self, weights: Tensor, response: Response | None) -> Tensor:
        """dw/ds. Without a response, it is Katzenberger's -P grad R."""
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            hessian, forces = derivatives(
                self.loss, weights if response else weights.detach(), self.width
            )
            curvatures, basis = self._eigenpairs(hessian.detach())
            potential = self.regularizer(weights).sum()
            if response:
                following, spread = response(curvatures, basis.mT @ forces.detach())
                potential = potential + (basis @ following * forces).sum()
                potential = potential + (basis @ spread @ basis.mT * hessian).sum() / 2
            slope = torch.autograd.grad(potential, weights)[0][..., None]
        return (basis @ (basis.mT @ slope) - slope)[..., 0]

    def _eigenpairs(self, hessian: Tensor) -> tuple[Tensor, Tensor]:
        """Eigenvalues as a column and eigenvectors, with those along the manifold zeroed."""
        values, vectors = torch.linalg.eigh(hessian.nan_to_num(0, 0, 0))
        # Any positive stand-in will do: it only ever divides a zero.
        harmless = values[..., -1:].clamp_min(1e-100) / 2
        return torch.where(self.across, values, harmless)[..., None], vectors * self.across[
            ..., None, :
        ]
