"""The `record` block: when snapshots are taken, and what else is kept at them."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from dropsde.errors import ScenarioError
from dropsde.scenario.measurements import ON_REQUEST, Measurements, on_request
from dropsde.scenario.objects import Code
from dropsde.scenario.settings import Named, Settings, Whole, read_word


class Functions(Named):
    """A user's own measurements: code by name."""

    __pydantic_extra__: dict[str, Code]


class Record(Settings):
    """When a run is recorded, and what is kept beyond the model's own measurements."""

    measurements: ClassVar[Measurements] = on_request(ON_REQUEST)

    points: Annotated[Whole, Field(ge=2, le=10**6)] = 200
    """The largest number of snapshots, with the start and the end among them."""
    spacing: Literal["log", "linear"] = "log"
    """How the snapshots are spread over the run."""
    weights: bool | Literal["every"] = False
    """Whether to keep all the weights: at the end (true) or at each snapshot (every)."""
    also: tuple[Literal["curvature", "masked", "sampled"], ...] | None = None
    """Further measurements: the Hessian's curvature, and the test loss with the noise on."""
    measure: Functions | None = None
    """Your own measurements by name, each a function of the weights, and perhaps of the path."""

    @property
    def words(self) -> tuple[str, ...]:
        """The words of `also`."""
        return self.also or ()

    @property
    def functions(self) -> dict[str, str]:
        """The user's own measurements, by name."""
        return dict(self.measure or ())

    @field_validator("also", mode="before")
    @classmethod
    def _read_also(cls, words: object) -> object:
        """Read one word or a list, into one order, so that equal requests are equal settings."""
        words = [words] if isinstance(words, str) else [] if words is None else words
        if not isinstance(words, list | tuple):
            raise ScenarioError(f"needs a list from: {', '.join(ON_REQUEST)}.")
        asked = {read_word(word, tuple(ON_REQUEST)) for word in words}
        return tuple(word for word in ON_REQUEST if word in asked) or None

    @field_validator("weights", mode="wrap")
    @classmethod
    def _read_weights(cls, value: object, read: ValidatorFunctionWrapHandler) -> object:
        try:
            return read(value.lower() if isinstance(value, str) else value)
        except ValidationError:
            raise ScenarioError(f"needs true, false or every, not {value!r}.") from None
