"""What can be put around any optimizer: clipping, sparing unused weights, and the max-norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dropsde.engines.optimizers.base import Gradient, Optimizer

if TYPE_CHECKING:
    from torch import Tensor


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
            moved = [weights, *(each for name, each in inner_state.items() if name != "count")]
            spared = [(tensor, tensor[where]) for tensor in moved]
        if missed is not None and missed.any():
            inner_state["count"] = state["count"] - self._by_parameter(missed)
            state["count"] += 1
        self._inner.step(weights, inner_state, computed, step_size)
        for tensor, values in spared:
            tensor[where] = values
        if missed is not None and skipped is not None:
            missed += skipped

    def _by_parameter(self, by_tensor: Tensor) -> Tensor:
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
