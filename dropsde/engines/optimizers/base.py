"""The interface of an optimizer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Gradient(Protocol):
    """The gradient of one step's objective, with that step's examples and noise."""

    def __call__(self, weights: Tensor, at_end: bool = False) -> Tensor:
        """Return a new tensor. With `at_end`, correlated noise is taken at the step's end."""

    def descend(self, weights: Tensor, step_size: Tensor) -> None:
        """Subtract `step_size` times the gradient in place, which can be faster."""


class Optimizer(ABC):
    """A rule for one step. Weights are (cell, replica, parameter), and step sizes (cell, 1, 1).

    The step size already has the warm-up and the decay in it.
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
