"""The max-norm constraint, around any optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dropsde.optimizers.base import Gradient, Optimizer

if TYPE_CHECKING:
    from torch import Tensor


class MaxNorm(Optimizer):
    """After each step, shorten every vector that is longer than `max_norm`.

    `vectors` gives views of the weights that have those vectors along their last axis.
    """

    def __init__(self, inner: Optimizer, vectors: Callable[[Tensor], list[Tensor]]) -> None:
        super().__init__(inner.settings)
        self._inner, self._vectors = inner, vectors

    @property
    def stability_edge(self) -> float:
        return self._inner.stability_edge

    def init(self, weights: Tensor) -> dict[str, Tensor]:
        return self._inner.init(weights)

    def step(
        self, weights: Tensor, state: dict[str, Tensor], gradient: Gradient, step_size: Tensor
    ) -> None:
        self._inner.step(weights, state, gradient, step_size)
        limit = self.settings.max_norm
        for vectors in self._vectors(weights):
            vectors *= limit / vectors.norm(dim=-1, keepdim=True).clamp_min(limit)
