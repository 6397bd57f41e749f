"""The settings of a noise: which random process it is, and where and when it acts."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationError,
    ValidatorFunctionWrapHandler,
    create_model,
    field_validator,
    model_validator,
)

from dropsde.errors import ScenarioError
from dropsde.noise.laws import GaussianProcess, MaskProcess, ZeroProcess
from dropsde.noise.moving_sum import MAX_LAGS, MovingSumProcess, taps_of
from dropsde.noise.process import Process
from dropsde.registry import NOISES, PLACES
from dropsde.scenario.schedule import (
    CurveOf,
    Scheduled,
    number_or_schedule,
    peak_of,
    schedules_of,
)
from dropsde.scenario.settings import Family, Fraction, Named, NonNegative, Number, Positive
from dropsde.schedules import Mapped, Schedule, Times, Window

# The word for a module's own dropouts. With a colon and a path, it names some of them.
DROPOUT = "dropout"
# The word for the one place that lies outside the loss: eta is added to its gradient.
GRADIENT = "gradient"

_Sigma = Annotated[NonNegative, Field(le=1e6)]
_Gamma = Annotated[NonNegative | Scheduled, number_or_schedule(NonNegative)]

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
    rescale: bool = True
    """Whether a mask is divided by 1 - p. If not, it is 0 or 1, and measurements use 1 - p."""

    @property
    def strength(self) -> float | None:
        """The p or the sigma, at its peak. It is None where each dropout keeps its own."""
        strength = getattr(self, self.strength_key, 0.0)
        return None if strength is None else peak_of(strength)

    @staticmethod
    def variance_of(strength: Times) -> Times:
        """Return the variance that a value of the `strength_key` gives."""
        return strength**2

    @property
    def schedules(self) -> dict[str, Scheduled]:
        """The keys that have a schedule, with their schedules."""
        return schedules_of(self)

    def variances(self, curve_of: CurveOf) -> Schedule | None:
        """Return the variance as a function of time, or None unless the strength has a schedule."""
        scheduled = self.schedules.get(self.strength_key)
        return Mapped(self.variance_of, curve_of(scheduled)) if scheduled else None

    def process_along(self, curve_of: CurveOf) -> Process:
        """Return the process with its schedules, as `curve_of` lays them out on a run's clock."""
        if self.is_none or not self.schedules:
            return self.process
        gamma = self.schedules.get("gamma")
        decay_rates = curve_of(gamma) if gamma else None
        return replace(self.process, variances=self.variances(curve_of), decay_rates=decay_rates)

    @property
    def correlations(self) -> tuple[float, ...]:
        """The list C(1), C(2) and so on, if the noise was given one."""
        return ()

    @property
    def process_key(self) -> str:
        """The key that decides which class of process it is, for a message that declines it."""
        return "lags" if self.correlations else "kind"

    @property
    def process_label(self) -> str:
        """The kind, with any list of correlations. With the decay rate, it names the process."""
        listed = ", ".join(f"{value:g}" for value in self.correlations)
        return f"{self.kind}, lags {listed}" if listed else self.kind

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
        """The random process eta with the times at which it acts, at any schedule's peak."""
        process = self.make_process()
        return process if self.acts_throughout else replace(process, schedule=self.window)

    @property
    def variance(self) -> float:
        """The process's peak variance. Under a schedule, see `process_along`."""
        return self.make_process().peak_variance

    @property
    def mean_scale(self) -> float:
        """The mean of the factor that the noise applies, which is `mean_scale` * (1 + eta).

        It is 1, except for a mask of zeros and ones. That has the mean 1 - p, or 1 / (1 + v).
        """
        return 1.0 if self.rescale else 1 / (1 + self.variance)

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

    def as_penalty(self) -> "Noise":
        """Return no noise, but one that says when and how strongly this noise's penalty acts."""
        silent = self.at_its_mean("from", "until")
        if self.strength_key not in self.schedules:
            return silent
        return _Penalty(kind="none", source=self.refreshed(), **silent.where_and_when)

    def at_its_mean(self, *kept: str) -> "Noise":
        """Return `silenced`, except that a mask which is not rescaled leaves its mean behind."""
        silent = self.silenced(*kept)
        if self.mean_scale == 1:
            return silent
        return _MeanMask(**dict(silent) | {"rescale": False}, scale=self.mean_scale)

    def refreshed(self) -> "Noise":
        """Return the noise with the same values that is drawn afresh at each step."""
        process, scheduled = self.process, self.schedules.get(self.strength_key)
        if type(process) is MaskProcess:
            p = scheduled or process.drop_chance
            return Bernoulli(kind="bernoulli", p=p, **self.where_and_when)
        if type(process) in (GaussianProcess, MovingSumProcess):
            sigma = scheduled or self.variance**0.5
            return Gaussian(kind="gaussian", sigma=sigma, **self.where_and_when)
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
    def _process_can_follow_schedules(self) -> Self:
        for key in schedules_of(self):
            process = self.make_process()
            only_scales = key == self.strength_key and process.variance_only_scales
            if not only_scales and type(process) not in (GaussianProcess, MaskProcess):
                raise ScenarioError(f"takes no schedule in {self.kind} noise. Give a number.", key)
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
    displaces: ClassVar[dict[str, str]] = {"kind": "from until per rescale"}

    def make_process(self) -> Process:
        return ZeroProcess(0.0)


class _MeanMask(NoNoise):
    """No noise, but the constant factor that is the mean of a mask of zeros and ones."""

    scale: float

    @property
    def mean_scale(self) -> float:
        return self.scale


class Bernoulli(Noise):
    """Standard dropout: a mask of zeros that is drawn afresh at each step."""

    strength_key = "p"

    p: Annotated[Fraction | Scheduled | None, number_or_schedule(Fraction | None, Fraction)] = None
    """The chance that a unit is dropped. A module's dropouts keep their own if it is left out."""

    @staticmethod
    def variance_of(strength: Times) -> Times:
        return strength / (1 - strength)

    def make_process(self) -> Process:
        return MaskProcess(1.0 if self.strength is None else self.variance_of(self.strength))


class _WithSigma(Noise):
    """What the Gaussian kinds have in common."""

    strength_key = "sigma"

    sigma: Annotated[_Sigma | Scheduled | None, number_or_schedule(_Sigma | None, _Sigma)] = None
    """The standard deviation of eta. A module's dropouts keep their own if it is left out."""

    def make_process(self) -> Process:
        return GaussianProcess(1.0 if self.strength is None else self.variance_of(self.strength))


class Gaussian(_WithSigma):
    """Gaussian noise that is drawn afresh at each step, unless it has `lags`."""

    lags: Number | tuple[Number, ...] | None = None
    """The correlations of values that lie 1, 2 and more steps apart. Later ones are 0."""

    @property
    def correlations(self) -> tuple[float, ...]:
        return (self.lags,) if isinstance(self.lags, int | float) else self.lags or ()

    def make_process(self) -> Process:
        fresh = super().make_process()
        if not self.correlations:
            return fresh
        return MovingSumProcess(**vars(fresh), lags=self.correlations)

    @field_validator("lags", mode="wrap")
    @classmethod
    def _read_lags(cls, typed: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Read a list of one as its number, so that a sweep over it has a numeric axis."""
        try:
            lags = validate(typed)
        except ValidationError:
            raise ScenarioError("needs a list of correlations, such as [-0.5].") from None
        return lags[0] if isinstance(lags, tuple) and len(lags) == 1 else lags

    @model_validator(mode="after")
    def _some_process_has_the_lags(self) -> Self:
        if (count := len(self.correlations)) > MAX_LAGS:
            remedy = "For a long memory, use the kind ou."
            raise ScenarioError(f"has {count:,} values; the limit is {MAX_LAGS}. {remedy}", "lags")
        if any(abs(value) > 1 for value in self.correlations):
            raise ScenarioError("are correlations, so each must lie between -1 and 1.", "lags")
        if self.correlations:
            taps_of(self.correlations)
        return self


class OrnsteinUhlenbeck(_WithSigma):
    """Ornstein-Uhlenbeck noise: Gaussian, with a memory that lasts a time 1 / gamma."""

    gamma: _Gamma
    """The rate at which the noise forgets. At 0 it is frozen."""

    def make_process(self) -> Process:
        return replace(super().make_process(), decay_rate=peak_of(self.gamma))


class Telegraph(Bernoulli):
    """A dropout mask with a memory, which lasts a time 1 / gamma."""

    gamma: _Gamma
    """The rate at which each unit's mask is redrawn. At 0 it is frozen."""

    def make_process(self) -> Process:
        return replace(super().make_process(), decay_rate=peak_of(self.gamma))


class _Derived(Noise):
    """A baseline's noise, which is made from a run's and follows the schedule of its strength."""

    source: SerializeAsAny[Noise]

    @property
    def schedules(self) -> dict[str, Scheduled]:
        schedules = self.source.schedules
        return {key: schedules[key] for key in schedules if key != "gamma"}

    def variances(self, curve_of: CurveOf) -> Schedule | None:
        return self.source.variances(curve_of)


class _Penalty(_Derived, NoNoise):
    """No noise, in a run that has another noise's penalty v(t) R in its loss."""


class _Refreshed(_Derived):
    """Another noise without its memory, for a law that has no fresh kind of its own."""

    def make_process(self) -> Process:
        return replace(self.source.make_process(), decay_rate=math.inf)


AnyNoise = Annotated[SerializeAsAny[Noise], BeforeValidator(Noise.read)]
NO_NOISE = NoNoise(kind="none")


class ExtraNoise(Named):
    """The block `extra_noise`: further noises by their names."""

    block = Noise
    bare_kinds = ("none",)

    __pydantic_extra__: dict[str, AnyNoise]
