"""The mathematics of each criterion: a loss from outputs and targets, and what theory needs of it.

The keys by which a scenario chooses a criterion are in `scenario/criterion.py`.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dropsde.errors import ScenarioError
from dropsde.objectives.own_code import MatchPrecision, blamed_on, load_code
from dropsde.objectives.sample import Shape
from dropsde.scenario.criterion import Criterion, CrossEntropy


class Loss(ABC):
    """One criterion, for a sample of this shape. A subclass needs only `losses`.

    Outputs are (..., example, output). Targets have that shape too, or are class numbers.
    """

    def __init__(self, settings: Criterion, shape: Shape) -> None:
        self.settings, self.shape = settings, shape

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each example's loss, as (..., example)."""

    def stacked_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return `losses` for outputs that begin with the axes (cell, replica)."""
        return self.losses(outputs, targets)

    def curvatures(self, outputs: Tensor, directions: Tensor) -> Tensor | None:
        """Return half of each loss's second derivative along each column of `directions`.

        `directions` is (..., output, column), and the result is (..., example, column).
        Without a closed form the answer is None, and R is estimated.
        """
        return None

    def least_losses(self, targets: Tensor) -> Tensor | None:
        """Return each example's loss when it is fitted, or None if that is not known."""
        return None

    def has_minimum(self) -> bool:
        """Tell whether finite outputs can reach the least loss."""
        return True

    def fitted_targets(self, outputs: Tensor) -> Tensor:
        """Return the targets for which these outputs are the best."""
        return outputs

    def predictions(self, outputs: Tensor) -> Tensor:
        """Return what an ensemble averages of its members' outputs."""
        return outputs

    def outputs_for(self, predictions: Tensor) -> Tensor:
        """Return outputs that have these `predictions`."""
        return predictions


class SquaredLoss(Loss):
    """The squared error, summed over an example's outputs."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().sum(-1)

    def least_losses(self, targets: Tensor) -> Tensor:
        return targets.new_zeros(targets.shape[:-1])


class CrossEntropyLoss(Loss):
    """The cross-entropy of the outputs' softmax, against class numbers or probabilities."""

    settings: CrossEntropy

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logarithms, smoothing = outputs.log_softmax(-1), self.settings.smoothing
        if targets.is_floating_point():
            likelihood = (logarithms * targets).sum(-1)
        else:
            classes = targets.expand(outputs.shape[:-1])[..., None]
            likelihood = logarithms.gather(-1, classes).squeeze(-1)
        return -likelihood.lerp(logarithms.mean(-1), smoothing) if smoothing else -likelihood

    def curvatures(self, outputs: Tensor, directions: Tensor) -> Tensor:
        """Return half of each direction's variance under the predicted classes."""
        chances, directions = outputs.double().softmax(-1), directions.double()
        return (chances @ directions.square() - (chances @ directions).square()) / 2

    def least_losses(self, targets: Tensor) -> Tensor:
        """Return the entropy of the smoothed targets."""
        uniform = targets.new_tensor(1 / targets.shape[-1])
        smoothed = targets.lerp(uniform, self.settings.smoothing)
        return -smoothed.xlogy(smoothed).sum(-1)

    def has_minimum(self) -> bool:
        """Tell whether the labels are soft. Only infinite outputs would fit hard ones."""
        return self.settings.smoothing > 0 or self.shape.classes is None

    def fitted_targets(self, outputs: Tensor) -> Tensor:
        smoothing = self.settings.smoothing
        return (outputs.softmax(-1) - smoothing / outputs.shape[-1]) / (1 - smoothing)

    def predictions(self, outputs: Tensor) -> Tensor:
        """Return the probabilities of the classes."""
        return outputs.softmax(-1)

    def outputs_for(self, predictions: Tensor) -> Tensor:
        return predictions.clamp_min(torch.finfo(predictions.dtype).tiny).log()


class OwnLoss(Loss):
    """A user's `loss(outputs, targets)`, which sees one path's batch as a plain loop would."""

    key = "criterion.loss"

    def __init__(self, settings: Criterion, shape: Shape) -> None:
        super().__init__(settings, shape)
        self._function = load_code(settings.code["loss"], self.key)
        self._can_be_mapped = True

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        shape, hint = self.shape, ""
        if shape.classes is not None:
            hint = "The targets are read as classes. If they are none, set classes: false."
        elif shape.targets is not None:
            targets = targets.reshape(len(targets), *shape.targets)
        with blamed_on(self.key, hint), MatchPrecision(outputs.dtype, outputs.device):
            losses = self._function(outputs, targets.clone())
        returned = tuple(losses.shape) if torch.is_tensor(losses) else type(losses).__name__
        if returned not in (targets.shape[:1], targets.shape):
            raise ScenarioError(
                f"gives {returned} for outputs of {tuple(outputs.shape)} and targets of "
                f"{tuple(targets.shape)}. Return one loss for each example, as torch's losses do "
                "with reduction='none'.",
                self.key,
            )
        return losses

    def stacked_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Map the user's function over the paths, or loop over them if `vmap` cannot run it."""
        paths = outputs.shape[:2]
        target_axes = len(self.shape.classes or ()) + targets.is_floating_point()
        targets = targets.expand(*paths, *targets.shape[-1 - target_axes :])
        by_path = outputs.flatten(0, 1), targets.flatten(0, 1)
        if self._can_be_mapped:
            try:
                return torch.vmap(self.losses)(*by_path).unflatten(0, paths)
            except ScenarioError:  # It branches on values, or reads one as a Python number.
                self._can_be_mapped = False
        return torch.stack(list(map(self.losses, *by_path))).unflatten(0, paths)
