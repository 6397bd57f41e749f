"""The settings of a noise: which random process it is, and where and when it acts."""

import math
from dataclasses import replace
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
from dropsde.noise.laws import GaussianProcess, MaskProcess, ZeroProcess
from dropsde.noise.process import Process
from dropsde.registry import NOISES, PLACES
from dropsde.scenario.settings import Family, Fraction, Named, NonNegative, Positive
from dropsde.schedules import Window

# The word for a module's own dropouts. With a colon and a path, it names some of them.
DROPOUT = "dropout"
# The word for the one place that lies outside the loss: eta is added to its gradient.
GRADIENT = "gradient"

if TYPE_CHECKING:

    class _WithFrom(Family): ...

else:
    # A class body cannot name a field `from`.
    _FROM = Field(0.0, description="The time from which the noise acts.")
    _WithFrom = create_model("_WithFrom", __base__=Family, **{"from": (NonNegative, _FROM)})


class Noise(_WithFrom):
    """One noise of a scenario. A kind adds the keys of its process, and `make_process`."""

    kinds = NOISES
    # Whether this is the kind none, which only names a place at which R is measured.
    is_none: ClassVar[bool] = False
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
    def on_gradient(self) -> bool:
        """Whether eta is added to the gradient, and so leaves the loss as it is."""
        return GRADIENT in self.words

    def make_process(self) -> Process:
        """Return the process that this kind's own keys describe."""
        raise NotImplementedError

    @property
    def process(self) -> Process:
        """The random process eta, with the times at which it acts."""
        process = self.make_process()
        return process if self.acts_throughout else replace(process, schedule=self.window)

    @property
    def variance(self) -> float:
        """The process's peak variance. `process.variance(time)` gives that at one time."""
        return self.make_process().peak_variance

    @property
    def decay_rate(self) -> float:
        """The rate at which the process forgets, which is infinite for fresh noise."""
        return self.make_process().decay_rate

    @property
    def correlated(self) -> bool:
        """Whether the process has a memory."""
        return self.make_process().correlated

    @property
    def window(self) -> Window:
        """The keys `from` and `until`, as a schedule."""
        return Window(getattr(self, "from"), self.until or math.inf)

    @property
    def acts_throughout(self) -> bool:
        return self.window == Window()

    @property
    def where_and_when(self) -> dict[str, Any]:
        """The keys that say where and when the noise acts, as opposed to those of its process."""
        return {key: getattr(self, key) for key in Noise.model_fields if key != "kind"}

    def silenced(self, *kept: str) -> "Noise":
        """Return no noise, at the same place, so that R is still measured there.

        `kept` names further keys to carry over.
        """
        return NO_NOISE.model_copy(
            update={key: getattr(self, key) for key in ("at", "acts", "mask", "relative", *kept)}
        )

    def refreshed(self) -> "Noise":
        """Return the noise with the same values that is drawn afresh at each step."""
        process = self.process
        if type(process) is MaskProcess:
            return Bernoulli(kind="bernoulli", p=process.drop_chance, **self.where_and_when)
        if type(process) is GaussianProcess:
            return Gaussian(kind="gaussian", sigma=self.variance**0.5, **self.where_and_when)
        return _Refreshed(kind=self.kind, source=self, **self.where_and_when)

    @field_validator("at", mode="before")
    @classmethod
    def _read_places(cls, at: object) -> object:
        if at is None:
            return None
        names = at if isinstance(at, list | tuple) else [at]
        # The layers of a Sequential are named by numbers, but 1.10 would be read as 1.1.
        if not names or any(type(name) not in (str, int) for name in names):
            raise ScenarioError(
                f"needs a place or a list of places: {', '.join(PLACES)}, or the name of a "
                "submodule, in quotes if it looks like a number."
            )
        words = [str(name).lower() if str(name).lower() in PLACES else str(name) for name in names]
        return words[0] if len(words) == 1 else tuple(words)

    @model_validator(mode="after")
    def _fits_the_gradient(self) -> Self:
        if not self.on_gradient:
            return self
        if len(self.words) > 1:
            remedy = "Give it a noise of its own, in extra_noise."
            raise ScenarioError(f"the gradient cannot share a noise with a place. {remedy}", "at")
        if self.acts == "scale":
            raise ScenarioError("noise on the gradient is always added. Remove it.", "acts")
        if self.per == "example":
            raise ScenarioError("a batch has only one gradient. Use per: batch.", "per")
        return self

    @model_validator(mode="after")
    def _acts_for_some_time(self) -> Self:
        if self.window.start >= self.window.stop:
            raise ScenarioError("must come after `from`, or the noise never acts.", "until")
        return self


class NoNoise(Noise):
    """Training has no noise."""

    is_none = True
    # Switching a noise off by its kind drops the keys that only a noise which acts can use.
    displaces: ClassVar[dict[str, str]] = {"kind": "from until per"}

    def make_process(self) -> Process:
        return ZeroProcess(0.0)


class Bernoulli(Noise):
    """Standard dropout: a mask of zeros that is drawn afresh at each step."""

    strength_key = "p"

    p: Fraction | None = None
    """The chance that a unit is dropped. A module's dropouts keep their own if it is left out."""

    def make_process(self) -> Process:
        return MaskProcess(1.0 if self.p is None else self.p / (1 - self.p))


class Gaussian(Noise):
    """Gaussian noise that is drawn afresh at each step."""

    strength_key = "sigma"

    sigma: Annotated[NonNegative, Field(le=1e6)] | None = None
    """The standard deviation of eta. A module's dropouts keep their own if it is left out."""

    def make_process(self) -> Process:
        return GaussianProcess(1.0 if self.sigma is None else self.sigma**2)


class OrnsteinUhlenbeck(Gaussian):
    """Ornstein-Uhlenbeck noise: Gaussian, with a memory that lasts a time 1 / gamma."""

    gamma: NonNegative
    """The rate at which the noise forgets. At 0 it is frozen."""

    def make_process(self) -> Process:
        return replace(super().make_process(), decay_rate=self.gamma)


class Telegraph(Bernoulli):
    """A dropout mask with a memory, which lasts a time 1 / gamma."""

    gamma: NonNegative
    """The rate at which each unit's mask is redrawn. At 0 it is frozen."""

    def make_process(self) -> Process:
        return replace(super().make_process(), decay_rate=self.gamma)


class _Refreshed(Noise):
    """Another noise without its memory, for a law that has no fresh kind of its own."""

    source: SerializeAsAny[Noise]

    def make_process(self) -> Process:
        return replace(self.source.make_process(), decay_rate=math.inf)


AnyNoise = Annotated[SerializeAsAny[Noise], BeforeValidator(Noise.read)]
NO_NOISE = NoNoise(kind="none")


class ExtraNoise(Named):
    """The block `extra_noise`: further noises by their names."""

    block = Noise
    bare_kinds = ("none",)

    __pydantic_extra__: dict[str, AnyNoise]
