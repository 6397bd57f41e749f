"""Heun's method for a flow. It has order 2 where the noise is smooth."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dropsde.engines.optimizers.base import Gradient, Optimizer

if TYPE_CHECKING:
    from torch import Tensor


class Heun(Optimizer):
    """Step along the mean of the gradients at the start and at the end of an Euler step."""

    takes = ("weight_decay",)

    def step(
        self, weights: Tensor, state: dict[str, Tensor], gradient: Gradient, step_size: Tensor
    ) -> None:
        first = self.with_decay(gradient(weights), weights)
        ahead = weights - step_size * first
        second = self.with_decay(gradient(ahead, at_end=True), ahead)
        weights.addcmul_(step_size, first + second, value=-0.5)
