"""The `model` block: what the settings of every model have in common."""

from collections.abc import Iterable
from typing import ClassVar

from dropsde.errors import ScenarioError
from dropsde.registry import MODEL_SETTINGS
from dropsde.scenario.data import Data
from dropsde.scenario.measurements import COMMON, Measurements
from dropsde.scenario.noise import Noise
from dropsde.scenario.settings import Count, Family


class ModelSettings(Family):
    """The base of each model's settings. A subclass adds its keys, and overrides what differs.

    Scenarios and stored results read these classes, so they should load no torch.
    """

    kinds = MODEL_SETTINGS
    measurements: ClassVar[Measurements] = COMMON
    # The scalar measurements that the closing table and the figures show, most telling first.
    headline: ClassVar[tuple[str, ...]] = ("loss", "test_loss", "regularizer")
    # The variable that follows the weights through time.
    path_variable: ClassVar[str] = "position"
    # The variable that has all the weights at each snapshot, if one does without being asked to.
    weights_variable: ClassVar[str | None] = None
    # Where a noise acts if it names no place.
    default_place: ClassVar[str] = "units"
    # Whether whole-number inputs always reach the model as integers.
    keeps_integers: ClassVar[bool] = False

    width: Count
    """The number of units."""

    @property
    def has_examples(self) -> bool:
        """Whether the loss is a mean over finitely many examples."""
        return True

    @property
    def can_draw_examples(self) -> bool:
        """Whether it has a teacher and no training set, so that minibatches can be fresh."""
        return False

    @property
    def drift_scale(self) -> float:
        """The order of magnitude of R's gradient, relative to the weights."""
        return 1.0

    @property
    def takes_criterion(self) -> bool:
        """Whether the model can be trained with any criterion, and not just its own loss."""
        return False

    @property
    def code(self) -> dict[str, str]:
        """The settings that name a user's code, by their keys."""
        return {}

    @property
    def recorded(self) -> Measurements:
        """The measurements of this very model, among those of its kind."""
        return self.measurements

    @property
    def result_names(self) -> set[str]:
        """The names of the model's variables and of their dimensions."""
        return {
            name
            for key, measurement in self.measurements.items()
            for name in (key, *measurement.dims)
        }

    def idle_keys(self, data: Data | None, noises: Iterable[Noise]) -> dict[str, str]:
        """Return the model's keys that would change nothing, each with its reason and remedy."""
        return {}

    def check_limits(self) -> None:
        """Raise a `ScenarioError` if the model is too large to be run, though it can be read."""

    def check_samples(self, has_batch_size: bool) -> None:
        """Raise a `ScenarioError` unless it can be trained with neither data nor fresh examples."""

    def check_data(self, data: Data | None) -> None:
        """Raise a `ScenarioError` unless the model can be trained with `data`."""
        if data:
            raise ScenarioError(f"this {self.kind} makes its own examples. Remove it.", "data")
