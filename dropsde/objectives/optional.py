"""What only some objectives offer, each as a small protocol that a caller asks for.

An objective need not inherit from a `Protocol`: having its member is enough. The functions at the
end give the answer for any objective, where several callers would need the same default.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from dropsde.objectives.base import Objective
from dropsde.objectives.model import Tensors
from dropsde.theory import Bound


@runtime_checkable
class HasTestLoss(Protocol):
    def held_out(self, weights: Tensor, buffers: Tensors | None = None) -> Tensors:
        """Measure the `loss` (cell, replica) on what was not trained on. It may return nothing."""


@runtime_checkable
class HasOutputs(Protocol):
    def fitted_by(self, weights: Tensor, most_examples: int) -> Objective:
        """Return the objective whose targets are the outputs of one path's weights (1, 1, size).

        It has no residual there, so its Hessian is this objective's Gauss-Newton matrix.
        """


@runtime_checkable
class HasClosedOptimum(Protocol):
    def closed_form_optimum(
        self, weights: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Return the least L + vR, and the relative distance of each path's function from there.

        Both are (cell, replica). None means that these settings have no closed form.
        """


@runtime_checkable
class HasBounds(Protocol):
    def bounds(self, measured: dict[str, Any]) -> list[Bound]:
        """Return the generalization bounds that apply to one path's final measurements."""


@runtime_checkable
class NotSmooth(Protocol):
    # Why the loss lacks the three derivatives that the slow flow needs.
    roughness: str


@runtime_checkable
class EstimatesMemory(Protocol):
    @property
    def working_values(self) -> int:
        """Roughly how many numbers one path needs for a step or a measurement."""


@runtime_checkable
class EstimatesWork(Protocol):
    @property
    def step_operations(self) -> int:
        """Roughly how many arithmetic operations would take as long as one step of one path."""


# The next two are base classes, since an engine asks for them at every step and testing for a
# `Protocol` is slow.


class DescendsInPlace(ABC):
    """An objective that can take a plain step faster than by way of the whole gradient."""

    @abstractmethod
    def descend(self, weights: Tensor, step_size: Tensor, *arguments: Any) -> None:
        """Do what `descend_along_gradient` does."""


class RunsModules(ABC):
    """An objective that calls a torch module for each path, with whatever that module does.

    Unlike a formula, a module may keep state, draw random numbers and leave parameters unused.
    """

    @abstractmethod
    def at_step(self, step: int, is_repeat: bool) -> AbstractContextManager[None]:
        """Return a context in which a gradient is that of a step of training, and so has effects.

        `is_repeat` says that the same step has asked for a gradient before.
        """

    @abstractmethod
    def skipped(self, weights: Tensor) -> Tensor | None:
        """Return which tensors got no gradient in the last step, as (cell, replica, tensor)."""

    @abstractmethod
    def repeats_its_kernels(self, weights: Tensor) -> bool:
        """Tell whether the next steps run none of the user's Python, so a graph may take them."""

    @abstractmethod
    def hidden_state(self) -> str:
        """Name some state that the paths have built up and that no checkpoint can hold, if any."""

    @abstractmethod
    def frozen(self, replica: int) -> Tensors:
        """Return the parameters that are not trained, for the replica at that position."""

    @abstractmethod
    def constants(self) -> Tensors:
        """Return the tensors that the first replica's module holds as plain attributes."""

    @property
    @abstractmethod
    def impurity(self) -> str:
        """Why its training is more than autograd on a function of its tensors, if it is."""

    @property
    @abstractmethod
    def obstacle_to_autograd(self) -> str:
        """Why, in eval mode, it is no function of its tensors that autograd can follow, if so."""

    @property
    @abstractmethod
    def takes_lone_examples(self) -> bool:
        """Whether it can train on a batch of one example, which batch norm cannot."""

    @property
    @abstractmethod
    def remark(self) -> str:
        """What the plan should tell the user about how the module is run."""


class ShortcutError(Exception):
    """A faster way through an objective gave other numbers. Built again, it will not take it."""


def descend_along_gradient(
    objective: Objective, weights: Tensor, step_size: Tensor, *arguments: Any
) -> None:
    """Subtract `step_size` (cell, 1, 1) times `gradient(weights, *arguments)` in place."""
    weights.addcmul_(step_size, objective.gradient(weights, *arguments), value=-1)


def descend(objective: Objective, weights: Tensor, step_size: Tensor, *arguments: Any) -> None:
    """Take a plain step in place, in the fastest way that the objective offers."""
    if isinstance(objective, DescendsInPlace):
        objective.descend(weights, step_size, *arguments)
    else:
        descend_along_gradient(objective, weights, step_size, *arguments)


def at_step(objective: Objective, step: int, is_repeat: bool) -> AbstractContextManager[None]:
    """Return the context in which an engine asks for the gradient of a step of training."""
    if isinstance(objective, RunsModules):
        return objective.at_step(step, is_repeat)
    return nullcontext()


def hidden_state(objective: Objective) -> str:
    """Name some state of the paths that no checkpoint can hold, or return ""."""
    return objective.hidden_state() if isinstance(objective, RunsModules) else ""


def frozen_tensors(objective: Objective, replica: int) -> Tensors:
    """Return the parameters that are not trained, for the replica at that position."""
    return (
        objective.frozen(replica)
        if isinstance(objective, RunsModules)
        else objective.model.frozen_tensors
    )


def impurity_of(objective: Objective) -> str:
    """Say why theory cannot treat the loss as a function of the weights, or return ""."""
    if isinstance(objective, RunsModules) and objective.impurity:
        return f"the module is no function of its weights, since {objective.impurity}"
    return ""


def obstacle_to_autograd(objective: Objective) -> str:
    """Say why autograd cannot give the measured loss's derivatives in the weights, or return ""."""
    return objective.obstacle_to_autograd if isinstance(objective, RunsModules) else ""


def fitted_by(objective: Objective, weights: Tensor, most_examples: int) -> Objective:
    """Return the objective that these weights fit exactly. One without outputs stays as it is."""
    if isinstance(objective, HasOutputs):
        return objective.fitted_by(weights, most_examples)
    return objective


def step_operations(objective: Objective) -> int:
    """Estimate the work of one path's step: by default, six operations a weight and example."""
    if isinstance(objective, EstimatesWork):
        return objective.step_operations
    examples = objective.cell.dynamics.examples_per_step(objective.examples)
    return 6 * objective.model.size * (examples or 1)


def working_values(objective: Objective) -> int:
    """Estimate how many numbers one path needs for a step or a measurement."""
    if isinstance(objective, EstimatesMemory):
        return objective.working_values
    return 8 * objective.model.size
