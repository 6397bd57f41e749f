"""The `model` block of a user's own model."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_serializer, model_validator

from dropsde.errors import ScenarioError
from dropsde.models.network.settings import NetworkSettings
from dropsde.scenario.data import Data
from dropsde.scenario.measurements import COMMON, ON_DATA, Measurement, Measurements
from dropsde.scenario.noise import Noise
from dropsde.scenario.objects import Code
from dropsde.scenario.settings import Named, Number


def _needs_hidden_state(at: Any) -> Any:
    """Measure whether each path's module needs more than its stored weights and buffers."""
    objective = at.objective
    return (
        objective.needs_hidden_state(at.weights, at.buffers)
        if objective.cell.record.weights
        else None
    )


# Stored with the weights, because they then are not all of a trained module.
_HIDDEN_STATE = {
    "needs_hidden_state": Measurement("needs hidden state", _needs_hidden_state, evolves=False)
}


class Custom(NetworkSettings):
    """A feature map, to which a readout is added, or else a plain loss."""

    alternatives = ("features", "loss")
    measurements = Measurements(NetworkSettings.measurements, **_HIDDEN_STATE)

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

    def idle_keys(self, data: Data | None, noises: Iterable[Noise]) -> dict[str, str]:
        return {"bias": "a plain loss has no readout. Remove it."} if self.loss else {}

    def check_data(self, data: Data | None) -> None:
        if (self.loss is None) != (self.init is None):
            raise ScenarioError(
                "a loss needs its initial weights here, and features take none.", "model.init"
            )
        if self.features:
            super().check_data(data)
        elif data:
            raise ScenarioError("a plain loss brings its own data. Remove it.", "data")


class Arguments(Named):
    """The keyword arguments of a builder. Here null is a value like any other."""

    takes_any_key = True

    @model_validator(mode="before")
    @classmethod
    def _leave_out_nulls(cls, block: object) -> object:
        return block

    @model_serializer
    def _with_nulls(self) -> Any:
        return dict(self)

    def __hash__(self) -> int:
        return hash(json.dumps(dict(self), sort_keys=True))


class Module(NetworkSettings):
    """A whole torch module, to which nothing is added. It has no units, and so no width."""

    measurements = Measurements(ON_DATA, **_HIDDEN_STATE)
    default_place = "dropout"
    keeps_integers = True

    width: ClassVar[None] = None  # type: ignore[misc]
    module: Code
    """A torch module, or a class or function that builds one."""
    arguments: Arguments | None = None
    """Keyword arguments for that class or function."""

    @property
    def code(self) -> dict[str, str]:
        return {"module": self.module}
