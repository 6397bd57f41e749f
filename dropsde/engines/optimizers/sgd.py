"""Steps along the gradient, without and with momentum."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from dropsde.engines.optimizers.base import Gradient, Optimizer

if TYPE_CHECKING:
    from torch import Tensor


class Euler(Optimizer):
    """Euler's method for a flow, which is plain gradient descent."""

    takes: ClassVar[tuple[str, ...]] = ("weight_decay",)

    @property
    def rests_without_gradient(self) -> bool:
        return not (self.settings.weight_decay or getattr(self.settings, "momentum", 0))

    def step(
        self, weights: Tensor, state: dict[str, Tensor], gradient: Gradient, step_size: Tensor
    ) -> None:
        if self.settings.weight_decay:
            weights.addcmul_(step_size, self.with_decay(gradient(weights), weights), value=-1)
        else:
            gradient.descend(weights, step_size)


class SGD(Euler):
    """The steps of `torch.optim.SGD`, with heavy-ball or Nesterov momentum."""

    takes = ("momentum", "nesterov", "weight_decay")

    @property
    def stability_edge(self) -> float:
        momentum = self.settings.momentum
        return 2 * (1 + momentum) / (1 + 2 * momentum * self.settings.nesterov)

    def init(self, weights: Tensor) -> dict[str, Tensor]:
        return {"velocity": weights.new_zeros(weights.shape)} if self.settings.momentum else {}

    def step(
        self, weights: Tensor, state: dict[str, Tensor], gradient: Gradient, step_size: Tensor
    ) -> None:
        if not (momentum := self.settings.momentum):
            super().step(weights, state, gradient, step_size)
            return
        current = self.with_decay(gradient(weights), weights)
        velocity = state["velocity"].mul_(momentum).add_(current)
        direction = current.add_(velocity, alpha=momentum) if self.settings.nesterov else velocity
        weights.addcmul_(step_size, direction, value=-1)
