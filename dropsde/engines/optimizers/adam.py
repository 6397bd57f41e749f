"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019), as `torch.optim` has them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from dropsde.engines.optimizers.base import Gradient, Optimizer

if TYPE_CHECKING:
    from torch import Tensor

_ADAMW_DECAY = 0.01


class Adam(Optimizer):
    takes = ("betas", "eps", "weight_decay")
    stability_edge = math.nan

    def init(self, weights: Tensor) -> dict[str, Tensor]:
        return {
            "count": weights.new_zeros((*weights.shape[:2], 1)),
            "mean": weights.new_zeros(weights.shape),
            "square": weights.new_zeros(weights.shape),
        }

    def step(
        self, weights: Tensor, state: dict[str, Tensor], gradient: Gradient, step_size: Tensor
    ) -> None:
        current = self._decay(gradient(weights), weights, step_size)
        (first, second), count = self.settings.betas, state["count"].add_(1)
        mean = state["mean"].lerp_(current, 1 - first)
        square = state["square"].mul_(second).addcmul_(current, current, value=1 - second)
        scale = square.sqrt().div_(_filled(second, count).sqrt()).add_(self.settings.eps)
        weights.addcmul_(step_size / _filled(first, count), mean / scale, value=-1)

    def _decay(self, gradient: Tensor, weights: Tensor, step_size: Tensor) -> Tensor:
        return self.with_decay(gradient, weights)


class AdamW(Adam):
    """Adam with a weight decay that shrinks the weights directly, apart from the gradient."""

    def _decay(self, gradient: Tensor, weights: Tensor, step_size: Tensor) -> Tensor:
        decay = self.settings.weight_decay
        weights.mul_(1 - step_size * (_ADAMW_DECAY if decay is None else decay))
        return gradient


def _filled(beta: float, count: Tensor) -> Tensor:
    """Return 1 - beta^count, without the cancellation that float32 would suffer."""
    return -(count * (math.log(beta) if beta else -math.inf)).expm1()
