"""The general engine: any model, any noise, any device."""

import torch
from torch import Tensor

from dropsde.engines.base import Engine
from dropsde.engines.batch import State


class TorchEngine(Engine):
    """Euler (order 1) or Heun (order 2, where the noise is smooth), one tensor step at a time."""

    @torch.no_grad()
    def advance(self, state: State, count: int) -> None:
        model = self.batch.model
        block = self.batch.take(state, count)
        eta = block.eta[..., : model.width]
        step_sizes = model.tensor(block.step_sizes)[:, None, :, None]
        rows = (
            None if block.rows is None else torch.as_tensor(block.rows, device=model.device).long()
        )
        for step, size in enumerate(block.sizes.tolist()):
            masks = eta[..., : max(size, 1), :]
            self.step(
                state.weights,
                masks[:, :, step],
                masks[:, :, step + block.lookahead],
                step_sizes[:, :, step],
                None if rows is None else rows[:, step, :size],
            )

    def step(
        self, weights: Tensor, eta: Tensor, next_eta: Tensor, step_size: Tensor, rows: Tensor | None
    ) -> None:
        batch, model = self.batch, self.batch.model
        if batch.cell.uses_heun:
            slope = model.gradient(weights, eta, rows, batch.variance)
            slope += model.gradient(weights - step_size * slope, next_eta, rows, batch.variance)
            weights.addcmul_(step_size, slope, value=-0.5)
        else:
            model.descend(weights, step_size, eta, rows, batch.variance)
        if limit := batch.cell.max_norm:
            for vectors in model.constrained(weights):
                vectors *= limit / vectors.norm(dim=-1, keepdim=True).clamp_min(limit)
