"""Gradient flow under OU noise, written as an SDE in the form that torchsde takes."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from dropsde.engines.batch import Batch, State


class DropoutSDE:
    """dw = -rate grad L(w, eta) dt,  d eta = -gamma eta dt + sigma sqrt(2 gamma) dB.

    The state is (path, parameters and then the noise at each place). `y0` holds each replica's
    initial weights and a stationary eta; `split` takes a state or a solution apart. A general
    solver is only as good as its step: Euler inflates the variance of eta by
    1 / (1 - gamma dt / 2).
    """

    noise_type = "additive"
    sde_type = "ito"
    _start: State

    def __init__(self, batch: Batch, speed: Tensor, decay: Tensor, scale: Tensor) -> None:
        """`speed`, `decay` and `scale` are per cell: rate, gamma and the factor of dB."""
        self._batch = batch
        self._widths = [process.width for process in batch.processes]
        self._speed, self._decay, self._scale = (
            each.repeat_interleave(batch.shape[1])[:, None] for each in (speed, decay, scale)
        )

    @classmethod
    def in_continuous_time(cls, batch: Batch, start: State) -> "DropoutSDE":
        noise = batch.cell.noise
        scale = math.sqrt(2 * noise.decay_rate * noise.variance)
        sde = cls(batch, *batch.replicas.tensor([[batch.speeds[0]], [noise.decay_rate], [scale]]))
        sde._start = start
        return sde

    @property
    def y0(self) -> Tensor:
        return joined(self._start)

    def split(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flat weights and eta."""
        size = self._batch.model.size
        return y[..., :size], y[..., size:]

    def loss(self, y: Tensor) -> Tensor:
        """Return each path's loss with the noise off."""
        weights, _ = self.split(y.unflatten(0, self._batch.shape))
        return self._batch.objective.loss(weights).flatten().to(y.dtype)

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        batch = self._batch
        weights, eta = self.split(y.detach().unflatten(0, batch.shape))
        gradient = batch.objective.gradient(weights, eta[:, :, None].split(self._widths, dim=-1))
        gradient = batch.optimizer.with_decay(gradient, weights).flatten(0, 1)
        return torch.cat([-self._speed * gradient, -self._decay * eta.flatten(0, 1)], dim=-1)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        on_eta = torch.diag_embed(self._scale.expand(-1, sum(self._widths)))
        return pad(on_eta, (0, 0, self._batch.model.size, 0))

    def g_prod(self, t: Tensor, y: Tensor, increment: Tensor) -> Tensor:
        return pad(self._scale * increment, (self._batch.model.size, 0))


def joined(state: State) -> Tensor:
    """Return a state as the SDE has it."""
    eta = (each[:, :, 0] for each in state.eta.values())
    return torch.cat([state.weights, *eta], dim=-1).flatten(0, 1)
