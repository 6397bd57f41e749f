"""Gradient flow under OU noise, written as an SDE in the form that torchsde takes."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn.functional import pad

from dropsde.engines.batch import Batch, State
from dropsde.errors import InputError
from dropsde.objectives.base import Objective
from dropsde.objectives.curvature import twice_differentiable
from dropsde.objectives.sites import split_off_gradient_noise
from dropsde.runtime.torch_settings import plain_attention


class DropoutSDE:
    """The weights and their OU noise as one SDE, for `torchsde.sdeint`.

        dw = -rate grad L(w, eta) dt,    d eta = -gamma eta dt + sigma sqrt(2 gamma) dB

    The state is (path, parameters and then the noise at each place). `y0` holds each replica's
    initial weights and a stationary eta; `split` takes a state or a solution apart. Several copies
    of `y0`'s rows may be stacked, and autograd gives derivatives in the state. A general solver is
    only as good as its step: Euler inflates the variance of eta by 1 / (1 - gamma dt / 2).
    """

    noise_type = "additive"
    sde_type = "ito"
    _start: State

    def __init__(self, batch: Batch, speed: Tensor, decay: Tensor, scale: Tensor) -> None:
        """`speed`, `decay` and `scale` are per cell: rate, gamma and the factor of dB."""
        self._batch = batch
        self._widths = [sampler.width for sampler in batch.samplers]
        self._speed, self._decay, self._scale = (
            per_cell[:, None, None] for per_cell in (speed, decay, scale)
        )

    @classmethod
    def in_continuous_time(cls, batch: Batch, start: State) -> "DropoutSDE":
        """Return the SDE of a one-cell batch in the scenario's own time, beginning at `start`."""
        noise = batch.cell.noise
        scale = math.sqrt(2 * noise.decay_rate * noise.variance)
        sde = cls(batch, *batch.replicas.tensor([[batch.speeds[0]], [noise.decay_rate], [scale]]))
        sde._start = start
        return sde

    @property
    def y0(self) -> Tensor:
        """The initial state, as (replica, parameters and noise)."""
        return joined(self._start)

    def split(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flat weights and eta."""
        size = self._batch.model.size
        return y[..., :size], y[..., size:]

    def loss(self, y: Tensor) -> Tensor:
        """Return each path's loss with the noise off, for a state or a whole solution."""
        weights, _ = self.split(self._as_grid(y))
        objective = self._differentiable if _is_differentiated(y) else self._batch.objective
        return objective.loss(weights).reshape(y.shape[:-1]).to(y.dtype)

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        """Return the drift, in the shape of `y`."""
        batch, (weights, eta) = self._batch, self.split(self._as_grid(y))
        by_site, added = split_off_gradient_noise(
            batch.objective.sites, eta[:, :, None].split(self._widths, dim=-1)
        )
        if _is_differentiated(y):
            with plain_attention():
                total = self._differentiable.loss(weights, by_site).sum()
            (gradient,) = torch.autograd.grad(total, weights, create_graph=True)
        else:
            gradient = batch.objective.gradient(
                weights.detach(), [None if part is None else part.detach() for part in by_site]
            )
        gradient = batch.optimizer.with_decay(
            gradient if added is None else gradient + added, weights
        )
        return torch.cat([-self._speed * gradient, -self._decay * eta], dim=-1).reshape(y.shape)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        """Return the diffusion matrices, as (path, entry of the state, value of noise)."""
        scales = self._scale.expand(*self._as_grid(y).shape[:2], sum(self._widths))
        return pad(torch.diag_embed(scales.flatten(0, 1)), (0, 0, self._batch.model.size, 0))

    def g_prod(self, t: Tensor, y: Tensor, increment: Tensor) -> Tensor:
        """Return `g` times a Brownian increment, without building the matrices."""
        kicks = self._scale * increment.reshape(*self._as_grid(y).shape[:2], -1)
        return pad(kicks.flatten(0, 1), (self._batch.model.size, 0))

    def diagonal(self) -> Tensor:
        """Return the factor of dB for each entry of the batch's state, which is 0 for a weight."""
        scales = self._scale.expand(*self._batch.shape, sum(self._widths))
        return pad(scales.flatten(0, 1), (self._batch.model.size, 0))

    @cached_property
    def _differentiable(self) -> Objective:
        return twice_differentiable(self._batch.objective)

    def _as_grid(self, y: Tensor) -> Tensor:
        """View a state as (copy, replica, value). Replicas may differ in their data."""
        replicas, size = self._batch.replicas, self._batch.model.size
        values = size + sum(self._widths)
        if y.dim() < 2 or y.shape[-1] != values or y.shape[-2] % len(replicas) or not y.numel():
            raise InputError(
                f"This SDE cannot take a state of shape {tuple(y.shape)}. Give {size} weights and "
                f"then {values - size} values of noise in each row, and a row for each of the "
                f"{len(replicas)} replicas or several such sets, as in y0.repeat(k, 1)."
            )
        if (y.dtype, y.device) != (self._scale.dtype, self._scale.device):
            raise InputError(
                f"This SDE computes in {replicas.dtype} on {self._scale.device}, and the state is "
                f"{y.dtype} on {y.device}. Convert it with y.to(sde.y0), or change the scenario."
            )
        return y.reshape(-1, len(replicas), values)


def _is_differentiated(y: Tensor) -> bool:
    """Return whether autograd follows this state. Forward mode is refused."""
    if unpack_dual(y).tangent is not None:
        raise InputError("This SDE has no forward-mode derivatives. Use backward or autograd.grad.")
    return y.requires_grad and torch.is_grad_enabled()


def joined(state: State) -> Tensor:
    """Return a batch's state as the SDE has it: (cell x replica, parameters and noise)."""
    eta = (masks[:, :, 0] for masks in state.eta.values())
    return torch.cat([state.weights, *eta], dim=-1).flatten(0, 1)
