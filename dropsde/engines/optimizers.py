"""Optimizers: the rules that turn gradients into steps, and what can be put around any of them.

Reading a scenario looks up which keys each optimizer takes, so this module must not load torch.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from dropsde.scenario.dynamics import Dynamics

# AdamW's weight decay where none is given, as in torch.
_ADAMW_DECAY = 0.01


class Gradient(Protocol):
    """The gradient of one step's objective, with that step's examples and noise."""

    def __call__(self, weights: Tensor, at_end: bool = False) -> Tensor:
        """Return a new tensor. With `at_end`, correlated noise is taken at the step's end."""

    def descend(self, weights: Tensor, step_size: Tensor) -> None:
        """Subtract `step_size` times the gradient in place, which can be faster."""


class Optimizer(ABC):
    """A rule for one step. Weights are (cell, replica, parameter), and step sizes (cell, 1, 1).

    `settings` is the scenario's `dynamics`. The step size already has the warm-up and the decay in
    it.
    """

    # The keys of `dynamics` that this optimizer reads. A scenario that sets another is refused.
    takes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @property
    def stability_edge(self) -> float:
        """The step size times curvature above which steps grow, or NaN if there is no such edge."""
        return 2.0

    @property
    def rests_without_gradient(self) -> bool:
        """Whether a weight whose gradient is 0 stays where it is."""
        return False

    def init(self, weights: Tensor) -> dict[str, Tensor]:
        """Return the state before the first step, as tensors of (cell, replica, ...)."""
        return {}

    @abstractmethod
    def step(
        self, weights: Tensor, state: dict[str, Tensor], gradient: Gradient, step_size: Tensor
    ) -> None:
        """Change `weights` and the tensors of `state` in place."""

    def with_decay(self, gradient: Tensor, weights: Tensor) -> Tensor:
        """Add the weight decay to a gradient, in place."""
        decay = self.settings.weight_decay
        return gradient.add_(weights, alpha=decay) if decay else gradient


class Euler(Optimizer):
    """Euler's method for a flow, which is plain gradient descent."""

    takes: ClassVar[tuple[str, ...]] = ("weight_decay",)

    @property
    def rests_without_gradient(self) -> bool:
        return not (self.settings.weight_decay or self.settings.momentum)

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


class Heun(Optimizer):
    """Heun's method for a flow, which has order 2 where the noise is smooth.

    It steps along the mean of the gradients at the start and at the end of an Euler step.
    """

    takes = ("weight_decay",)

    def step(
        self, weights: Tensor, state: dict[str, Tensor], gradient: Gradient, step_size: Tensor
    ) -> None:
        first = self.with_decay(gradient(weights), weights)
        ahead = weights - step_size * first
        second = self.with_decay(gradient(ahead, at_end=True), ahead)
        weights.addcmul_(step_size, first + second, value=-0.5)


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), as `torch.optim` has it."""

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
        import torch

        current = self._decay(gradient(weights), weights, step_size)
        (first, second), count = self.settings.betas, state["count"].add_(1)
        mean = state["mean"].lerp_(current, 1 - first)
        square = state["square"].mul_(second).addcmul_(current, current, value=1 - second)
        # The gradient's memory is used again, since a large model pays dearly for new tensors.
        scale = torch.sqrt(square, out=current)
        scale.div_(_filled(second, count).sqrt()).add_(self.settings.eps)
        direction = torch.div(mean, scale, out=scale)
        weights.addcmul_(step_size / _filled(first, count), direction, value=-1)

    def _decay(self, gradient: Tensor, weights: Tensor, step_size: Tensor) -> Tensor:
        """Apply the weight decay, and return the gradient that goes into the running means."""
        return self.with_decay(gradient, weights)


class AdamW(Adam):
    """AdamW (Loshchilov and Hutter, 2019), whose weight decay shrinks the weights directly."""

    def _decay(self, gradient: Tensor, weights: Tensor, step_size: Tensor) -> Tensor:
        decay = self.settings.weight_decay
        weights.mul_(1 - step_size * (_ADAMW_DECAY if decay is None else decay))
        return gradient


def _filled(beta: float, count: Tensor) -> Tensor:
    """Return 1 - beta^count, without the cancellation that float32 would suffer."""
    return -(count * (math.log(beta) if beta else -math.inf)).expm1()


class Wrapper(Optimizer):
    """An optimizer that lets another one take its steps."""

    def __init__(self, inner: Optimizer) -> None:
        super().__init__(inner.settings)
        self._inner = inner

    @property
    def stability_edge(self) -> float:
        return self._inner.stability_edge

    @property
    def rests_without_gradient(self) -> bool:
        return self._inner.rests_without_gradient

    def init(self, weights: Tensor) -> dict[str, Tensor]:
        return self._inner.init(weights)


class Clipped(Wrapper):
    """Shorten each path's gradient to the norm `clip`, as `clip_grad_norm_` of torch does."""

    def step(
        self, weights: Tensor, state: dict[str, Tensor], gradient: Gradient, step_size: Tensor
    ) -> None:
        current = gradient(weights)
        current *= (self.settings.clip / (current.norm(dim=-1, keepdim=True) + 1e-6)).clamp_max(1)
        self._inner.step(weights, state, _Computed(current, gradient), step_size)


class SparingUnused(Wrapper):
    """Leave alone the tensors that a step gave no gradient, and their state, as torch.optim does.

    `sizes` are those of the tensors. `skipped` tells, after a gradient at some weights, which
    tensors had none, as (cell, replica, tensor), or it returns None.
    """

    def __init__(
        self, inner: Optimizer, sizes: Sequence[int], skipped: Callable[[Tensor], Tensor | None]
    ) -> None:
        super().__init__(inner)
        self._sizes, self._skipped = list(sizes), skipped
        # A state's count of missed steps, if it is known to be 0. Asking would wait for a GPU.
        self._none_missed: Tensor | None = None

    def init(self, weights: Tensor) -> dict[str, Tensor]:
        state = self._inner.init(weights)
        if "count" in state:
            # torch counts each tensor's own steps, so those that it sat out are kept too.
            state["missed"] = weights.new_zeros((*weights.shape[:2], len(self._sizes)))
        return state

    def step(
        self, weights: Tensor, state: dict[str, Tensor], gradient: Gradient, step_size: Tensor
    ) -> None:
        computed = _Computed(gradient(weights), gradient)
        skipped, inner_state = self._skipped(weights), dict(state)
        missed = inner_state.pop("missed", None)
        spared = []
        if skipped is not None:
            where = self._by_parameter(skipped)
            moved = [weights, *(tensor for name, tensor in inner_state.items() if name != "count")]
            spared = [(tensor, tensor[where]) for tensor in moved]
        if missed is not None and missed is not self._none_missed and missed.any():
            inner_state["count"] = state["count"] - self._by_parameter(missed)
            state["count"] += 1
        else:
            self._none_missed = missed if skipped is None else None
        self._inner.step(weights, inner_state, computed, step_size)
        for tensor, values in spared:
            tensor[where] = values
        if missed is not None and skipped is not None:
            missed += skipped

    def _by_parameter(self, by_tensor: Tensor) -> Tensor:
        """Repeat each tensor's value of (cell, replica, tensor) for all of its parameters."""
        return by_tensor.repeat_interleave(by_tensor.long().new_tensor(self._sizes), dim=-1)


class MaxNorm(Wrapper):
    """After each step, shorten every vector that is longer than `max_norm`.

    `vectors` gives views of the weights that have those vectors along their last axis.
    """

    def __init__(self, inner: Optimizer, vectors: Callable[[Tensor], list[Tensor]]) -> None:
        super().__init__(inner)
        self._vectors = vectors

    def step(
        self, weights: Tensor, state: dict[str, Tensor], gradient: Gradient, step_size: Tensor
    ) -> None:
        self._inner.step(weights, state, gradient, step_size)
        limit = self.settings.max_norm
        for vectors in self._vectors(weights):
            vectors *= limit / vectors.norm(dim=-1, keepdim=True).clamp_min(limit)


@dataclass
class _Computed:
    """A step's gradient whose value at the step's start is known already."""

    at_start: Tensor
    gradient: Gradient

    def __call__(self, weights: Tensor, at_end: bool = False) -> Tensor:
        return self.gradient(weights, at_end) if at_end else self.at_start

    def descend(self, weights: Tensor, step_size: Tensor) -> None:
        weights.addcmul_(step_size, self.at_start, value=-1)


def make_optimizer(dynamics: Dynamics) -> Optimizer:
    """Return the optimizer that a scenario's dynamics ask for, without any wrapper."""
    return dynamics.optimizer_class(dynamics)
