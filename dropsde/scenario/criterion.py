"""Criteria, which make a loss from outputs and targets. They use only the methods of tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from dropsde.registry import CRITERIA
from dropsde.scenario.objects import Code
from dropsde.scenario.settings import Family, Fraction

if TYPE_CHECKING:
    from torch import Tensor

# A target of this class counts neither in the loss nor in the accuracy, as in torch.
IGNORED = -100


class Criterion(Family):
    """Outputs are (..., example, output). Targets have that shape too, or are class numbers."""

    kinds = CRITERIA
    # Whether targets are classes or their probabilities, and not values to be matched.
    classifies: ClassVar[bool] = False
    # Whether the loss is the squared error, for which E L = L + vR can hold exactly.
    is_quadratic: ClassVar[bool] = False
    # Whether centred noise added to the targets leaves the mean gradient as it is.
    averages_label_noise: ClassVar[bool] = False

    @property
    def code(self) -> dict[str, str]:
        """The settings that name a user's code, by their keys."""
        return {}

    def takes_classes(self, look_like_classes: bool) -> bool:
        """Tell whether the targets are read as classes, given whether they look like them."""
        return self.classifies

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each example's loss."""
        raise NotImplementedError

    def curvatures(self, outputs: Tensor, directions: Tensor) -> Tensor | None:
        """Return half of each loss's second derivative along each column of `directions`.

        `directions` is (..., output, column), and the result is (..., example, column).
        Without a closed form the answer is None, and R is estimated.
        """
        return None

    def least_losses(self, targets: Tensor) -> Tensor | None:
        """Return each example's loss when it is fitted, or None if that is not known."""
        return None

    def has_minimum(self, hard_labels: bool) -> bool:
        return True

    def fitted_targets(self, outputs: Tensor) -> Tensor:
        """Return the targets for which these outputs are the best."""
        return outputs


class Squared(Criterion):
    is_quadratic = True
    averages_label_noise = True

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().sum(-1)

    def least_losses(self, targets: Tensor) -> Tensor:
        return targets.new_zeros(targets.shape[:-1])


class CrossEntropy(Criterion):
    """The loss of `torch.nn.CrossEntropyLoss`, whose `label_smoothing` is `smoothing`."""

    classifies = True
    averages_label_noise = True

    smoothing: Fraction = 0.0
    """The share of each target that is spread evenly over all classes."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logarithms = outputs.log_softmax(-1)
        if targets.is_floating_point():
            own = (logarithms * targets).sum(-1)
        else:
            own = logarithms.gather(-1, targets.expand(outputs.shape[:-1])[..., None]).squeeze(-1)
        return -own.lerp(logarithms.mean(-1), self.smoothing) if self.smoothing else -own

    def curvatures(self, outputs: Tensor, directions: Tensor) -> Tensor:
        """Along a direction, it is half that direction's variance under the predicted classes."""
        chances, directions = outputs.double().softmax(-1), directions.double()
        return (chances @ directions.square() - (chances @ directions).square()) / 2

    def least_losses(self, targets: Tensor) -> Tensor:
        """It is the entropy of the smoothed targets."""
        smoothed = targets.lerp(targets.new_tensor(1 / targets.shape[-1]), self.smoothing)
        return -smoothed.xlogy(smoothed).sum(-1)

    def has_minimum(self, hard_labels: bool) -> bool:
        return self.smoothing > 0 or not hard_labels

    def fitted_targets(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) - self.smoothing / outputs.shape[-1]) / (1 - self.smoothing)


class Custom(Criterion):
    """A user's own loss of outputs and targets. `objectives/own_code.py` calls it."""

    loss: Code
    """A function of the outputs and the targets that returns each example's loss."""
    classes: bool | None = None
    """Whether the targets are classes. Left out, names and integers from 0 are."""

    @property
    def code(self) -> dict[str, str]:
        return {"loss": self.loss}

    def takes_classes(self, look_like_classes: bool) -> bool:
        return look_like_classes if self.classes is None else self.classes


SQUARED = Squared(kind="squared")
