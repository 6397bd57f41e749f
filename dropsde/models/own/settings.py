"""Settings of a user's own model."""

from typing import Annotated, ClassVar

from pydantic import Field

from dropsde.errors import ScenarioError
from dropsde.measurements import COMMON, ON_DATA, Measurements
from dropsde.models.network.settings import Network
from dropsde.scenario.data import Data
from dropsde.scenario.objects import Code
from dropsde.scenario.settings import Number


class Custom(Network):
    """A feature map, to which a readout is added, or else a plain loss."""

    alternatives = ("features", "loss")

    features: Code | None = None
    """A feature map: a module, or a function of the width that builds one."""
    bias: bool = False
    """Whether the readout has a bias."""
    loss: Code | None = None
    """In place of features: a function of the flat weights and of eta."""
    init: Annotated[tuple[Number, ...], Field(min_length=1)] | None = None
    """The initial weights of a plain loss."""

    @property
    def has_examples(self) -> bool:
        return self.loss is None

    @property
    def takes_criterion(self) -> bool:
        return self.loss is None

    @property
    def code(self) -> dict[str, str]:
        return {"loss": self.loss} if self.loss else {"features": self.features or ""}

    @property
    def recorded(self) -> Measurements:
        return COMMON if self.loss else self.measurements

    def check_data(self, data: Data | None) -> None:
        if (self.loss is None) != (self.init is None):
            raise ScenarioError(
                "a loss needs its initial weights here, and features take none.", "model.init"
            )
        if self.features:
            super().check_data(data)
        elif data:
            raise ScenarioError("a plain loss brings its own data. Remove it.", "data")


class Module(Network):
    """A whole torch module, to which nothing is added. It has no units, and so no width."""

    measurements = ON_DATA
    default_place = "dropout"
    keeps_integers = True

    width: ClassVar[None] = None  # type: ignore[misc]
    module: Code
    """A torch module, or a class or function of no arguments that builds one."""

    @property
    def code(self) -> dict[str, str]:
        return {"module": self.module}
