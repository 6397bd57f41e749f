"""Noise settings. A noise has a law, which says how it moves, and a place where it acts."""

import math
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    create_model,
    field_validator,
    model_validator,
)

from dropsde.errors import ScenarioError
from dropsde.registry import NOISES, PLACES
from dropsde.scenario.settings import Family, Fraction, Named, NonNegative, Positive

Law = Literal["zero", "gaussian", "two_point"]
# The word for a module's own dropouts. With a colon and a path, it names some of them.
DROPOUT = "dropout"

if TYPE_CHECKING:

    class _WithFrom(Family): ...

else:
    # A class body cannot name a field `from`.
    _FROM = Field(0.0, description="The time from which the noise acts.")
    _WithFrom = create_model("_WithFrom", __base__=Family, **{"from": (NonNegative, _FROM)})


class Noise(_WithFrom):
    kinds = NOISES
    law: ClassVar[Law]
    # The key that sets the variance, if the noise has any.
    strength_key: ClassVar[str] = ""

    until: Positive | None = None
    """The time at which the noise stops."""
    at: str | tuple[str, ...] | None = None
    """The place where the noise acts, or a list of places."""
    acts: Literal["scale", "add"] | None = None
    """Whether the noise multiplies by 1 + eta, or adds eta."""
    per: Literal["auto", "batch", "example"] = "auto"
    """Whether a batch shares one mask, or each example has its own."""
    mask: Literal["auto", "unit", "entry"] = "auto"
    """Whether a module's dropout has a value for each feature, channel or head, or each entry."""
    relative: bool = False
    """Whether the variance is a multiple of each of a module's dropouts' own."""

    @property
    def strength(self) -> float | None:
        """The p or the sigma. It is None where each dropout is to keep its own variance."""
        return getattr(self, self.strength_key, 0.0)

    @property
    def words(self) -> tuple[str, ...]:
        """The places as they were named."""
        return self.at if isinstance(self.at, tuple) else (self.at,) if self.at else ()

    @property
    def variance(self) -> float:
        raise NotImplementedError

    @property
    def decay_rate(self) -> float:
        """The rate at which the autocorrelation decays: infinite for fresh noise."""
        return math.inf

    @property
    def correlated(self) -> bool:
        return math.isfinite(self.decay_rate)

    @property
    def window(self) -> tuple[float, float]:
        """The times between which the noise acts."""
        return getattr(self, "from"), self.until or math.inf

    @property
    def acts_throughout(self) -> bool:
        return self.window == (0, math.inf)

    @property
    def placement(self) -> dict[str, Any]:
        """The keys that say where and when the noise acts, as opposed to those of its law."""
        return {key: getattr(self, key) for key in Noise.model_fields if key != "kind"}

    def silenced(self, *kept: str) -> "Noise":
        """Return no noise, at the same place, so that R is still measured there."""
        return NO_NOISE.model_copy(
            update={key: getattr(self, key) for key in ("at", "acts", "mask", "relative", *kept)}
        )

    def refreshed(self) -> "Noise":
        """Return the noise with the same values that is drawn afresh at each step."""
        if self.law == "two_point":
            chance = self.variance / (1 + self.variance)
            return Bernoulli(kind="bernoulli", p=chance, **self.placement)
        return Gaussian(kind="gaussian", sigma=self.variance**0.5, **self.placement)

    @field_validator("at", mode="before")
    @classmethod
    def _read_places(cls, given: object) -> object:
        if given is None:
            return None
        names = given if isinstance(given, list | tuple) else [given]
        # The layers of a Sequential are named by numbers, but 1.10 would be read as 1.1.
        if not names or any(type(name) not in (str, int) for name in names):
            raise ScenarioError(
                f"needs a place or a list of places: {', '.join(PLACES)}, or the name of a "
                "submodule, in quotes if it looks like a number."
            )
        words = [str(name).lower() if str(name).lower() in PLACES else str(name) for name in names]
        return words[0] if len(words) == 1 else tuple(words)

    @model_validator(mode="after")
    def _acts_for_some_time(self) -> Self:
        if self.window[0] >= self.window[1]:
            raise ScenarioError("must come after `from`, or the noise never acts.", "until")
        return self


class NoNoise(Noise):
    """Training has no noise."""

    law = "zero"
    # Switching a noise off by its kind drops the keys that only a noise which acts can use.
    displaces: ClassVar[dict[str, str]] = {"kind": "from until per"}

    @property
    def variance(self) -> float:
        return 0.0


class Bernoulli(Noise):
    """Standard dropout: a mask of zeros that is drawn afresh at each step."""

    law = "two_point"
    strength_key = "p"

    p: Fraction | None = None
    """The chance that a unit is dropped. A module's dropouts keep their own if it is left out."""

    @property
    def variance(self) -> float:
        return 1.0 if self.p is None else self.p / (1 - self.p)


class Gaussian(Noise):
    """Gaussian noise that is drawn afresh at each step."""

    law = "gaussian"
    strength_key = "sigma"

    sigma: Annotated[NonNegative, Field(le=1e6)] | None = None
    """The standard deviation of eta. A module's dropouts keep their own if it is left out."""

    @property
    def variance(self) -> float:
        return 1.0 if self.sigma is None else self.sigma**2


class OrnsteinUhlenbeck(Gaussian):
    """Ornstein-Uhlenbeck noise: Gaussian, with a memory that lasts a time 1 / gamma."""

    gamma: NonNegative
    """The rate at which the noise forgets. At 0 it is frozen."""

    @property
    def decay_rate(self) -> float:
        return self.gamma


class Telegraph(Bernoulli):
    """A dropout mask with a memory, which lasts a time 1 / gamma."""

    gamma: NonNegative
    """The rate at which each unit's mask is redrawn. At 0 it is frozen."""

    @property
    def decay_rate(self) -> float:
        return self.gamma


AnyNoise = Annotated[SerializeAsAny[Noise], BeforeValidator(Noise.read)]
NO_NOISE = NoNoise(kind="none")


class ExtraNoise(Named):
    block = Noise
    bare_kinds = ("none",)

    __pydantic_extra__: dict[str, AnyNoise]
