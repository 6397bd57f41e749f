"""The `record` block: when snapshots are taken, and what else is kept at them."""

from typing import Annotated, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from dropsde.errors import ScenarioError
from dropsde.scenario.objects import Code
from dropsde.scenario.settings import Named, Settings, Whole


class Functions(Named):
    """A user's own measurements: code by name."""

    __pydantic_extra__: dict[str, Code]


class Record(Settings):
    """When a run is recorded, and what is kept beyond the model's own measurements."""

    points: Annotated[Whole, Field(ge=2, le=10**6)] = 200
    """The largest number of snapshots, with the start and the end among them."""
    spacing: Literal["log", "linear"] = "log"
    """How the snapshots are spread over the run."""
    weights: bool | Literal["every"] = False
    """Whether to keep all the weights: at the end (true) or at each snapshot (every)."""
    measure: Functions | None = None
    """Your own measurements by name, each a function of one path's weights."""

    @property
    def functions(self) -> dict[str, str]:
        """The user's own measurements, by name."""
        return dict(self.measure or ())

    @field_validator("weights", mode="wrap")
    @classmethod
    def _read_weights(cls, value: object, read: ValidatorFunctionWrapHandler) -> object:
        try:
            return read(value.lower() if isinstance(value, str) else value)
        except ValidationError:
            raise ScenarioError(f"needs true, false or every, not {value!r}.") from None
