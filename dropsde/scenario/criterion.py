"""The `criterion` block, which chooses the loss. Its mathematics is in `objectives/criteria.py`."""

from typing import ClassVar

from dropsde.registry import CRITERION_SETTINGS
from dropsde.scenario.objects import Code
from dropsde.scenario.settings import Family, Fraction

# A target of this class counts neither in the loss nor in the accuracy, as in torch.
IGNORED = -100


class Criterion(Family):
    """What the settings of every criterion have in common."""

    kinds = CRITERION_SETTINGS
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


class Squared(Criterion):
    """The squared error, summed over an example's outputs."""

    is_quadratic = True
    averages_label_noise = True


class CrossEntropy(Criterion):
    """The loss of `torch.nn.CrossEntropyLoss`, whose `label_smoothing` is `smoothing`."""

    classifies = True
    averages_label_noise = True

    smoothing: Fraction = 0.0
    """The share of each target that is spread evenly over all classes."""


class Custom(Criterion):
    """A user's own loss of outputs and targets."""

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
