"""The settings of the dynamics: how the weights move, by a flow or by descent, and for how long."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from dropsde.errors import ScenarioError
from dropsde.registry import DYNAMICS, METHODS, OPTIMIZERS
from dropsde.scenario.schedule import (
    CurveOf,
    Scheduled,
    number_or_schedule,
    peak_of,
    schedules_of,
)
from dropsde.scenario.settings import (
    Count,
    Family,
    Fraction,
    NonNegative,
    Positive,
    Settings,
    Whole,
    word_from,
)
from dropsde.schedules import CONSTANT, Constant, Product, Schedule, StepDecay, Warmup

# Past this gamma * dt the weights see each noise value held too long, and the run measures dt.
MAX_DECAY_PER_STEP = 0.5
MAX_STEPS = 10**12
MAX_DRAWS = 1024


class Dynamics(Family):
    """What flows and descent have in common. Other code asks these members, and not the kind."""

    kinds = DYNAMICS
    # Whether the steps only approximate a continuous time, so that their size is a solver's error.
    is_continuous: ClassVar[bool]
    # What the run's time is called on an axis.
    time_name: ClassVar[str]
    # The key that scales the gradient, and the key to lower when a run is unstable.
    speed_key: ClassVar[str]
    step_key: ClassVar[str]

    slow_duration: Positive | None = None
    """The length of the run in slow time, so that weaker noise runs longer."""
    weight_decay: NonNegative | None = None
    """This times the weights is added to the gradient, or under adamw taken from them."""
    draws: Annotated[Whole, Field(ge=1, le=MAX_DRAWS)] = 1
    """The gradient is the mean over so many independent copies of every noise."""

    if TYPE_CHECKING:
        # Each is a key of one kind, and a constant of the other.
        @property
        def batch_size(self) -> int | None: ...
        @property
        def epochs(self) -> int | None: ...
        @property
        def max_norm(self) -> float | None: ...
        @property
        def clip(self) -> float | None: ...
        @property
        def momentum(self) -> float: ...
        @property
        def nesterov(self) -> bool: ...

    @property
    def length_key(self) -> str:
        """The key that gives the run's length."""
        return next(key for key in self.alternatives if getattr(self, key) is not None)

    @property
    def speed(self) -> float:
        """The weights move by `speed * gradient` per unit of time. Of a schedule, the peak."""
        return peak_of(getattr(self, self.speed_key))

    @property
    def schedules(self) -> dict[str, Scheduled]:
        """The keys that have a schedule, with their schedules."""
        return schedules_of(self)

    def speeds(self, curve_of: CurveOf) -> Schedule:
        """Return the speed as a function of time, before any warm-up and decay."""
        scheduled = self.schedules.get(self.speed_key)
        return curve_of(scheduled) if scheduled else Constant(self.speed)

    @property
    def drift_speed(self) -> float:
        """The speed under a steady gradient, once any momentum has built up."""
        return self.speed / (1 - self.momentum)

    @property
    def step_scale(self) -> float:
        """A step subtracts the gradient times this, times the value of the `step_key`."""
        return 1.0

    @property
    def optimizer_class(self) -> Any:
        """The subclass of `engines.optimizers.Optimizer` that takes the steps."""
        raise NotImplementedError

    @property
    def uses_heun(self) -> bool:
        """Whether a step also takes the gradient at its end, as Heun's method does."""
        return False

    @property
    def keeps_moving(self) -> bool:
        """Whether minibatches or the optimizer keep the weights moving even at a minimum."""
        return False

    def with_length(self, length: float) -> Self:
        """Return these dynamics with a length in real time, in place of one in slow time."""
        raise NotImplementedError

    def steps_and_duration(self, examples: int | None) -> tuple[int, float]:
        """Return the run's steps, before any sub-steps, and its length in real time."""
        raise NotImplementedError

    def longest_step(self, decay_rate: float) -> float:
        """Return the time that a step takes at most, under noise that forgets at this rate."""
        return 1.0

    def substeps(self, decay_rate: float) -> int:
        """Return into how many pieces a step is cut, under noise that forgets at this rate."""
        return 1

    def examples_per_step(self, examples: int | None) -> int | None:
        """Return how many of the training set's `examples` a step sees."""
        return min(self.batch_size, examples) if examples and self.batch_size else examples

    def step_schedule(self, examples: int | None) -> Schedule:
        """Return the factor of the step size, as a function of the step."""
        return CONSTANT

    def refuse_endless_run(self, decay_rates: Mapping[str, float]) -> None:
        """Raise an error if the solver would need too many steps. The rates are by noise's key."""


class Flow(Dynamics):
    """The weights follow the gradient flow of the noisy loss, in continuous time."""

    is_continuous = True
    time_name = "time"
    speed_key = "rate"
    step_key = "dt"
    alternatives = ("duration", "slow_duration")
    batch_size: ClassVar[None] = None
    epochs: ClassVar[None] = None
    max_norm: ClassVar[None] = None
    clip: ClassVar[None] = None
    momentum: ClassVar[float] = 0.0
    nesterov: ClassVar[bool] = False

    rate: Positive = 1.0
    """The factor of the gradient in dw/dt = -rate * grad L."""
    dt: Positive
    """The largest step of the solver. A cell with gamma * dt > 0.5 takes sub-steps."""
    duration: Positive | None = None
    """The length of the run."""
    method: Literal["euler", "heun"] = "euler"
    """The solver. Heun's takes two gradients a step, and is more exact."""

    @property
    def step_scale(self) -> float:
        return self.rate

    @property
    def optimizer_class(self) -> Any:
        return METHODS[self.method]

    @property
    def uses_heun(self) -> bool:
        return self.method == "heun"

    def with_length(self, length: float) -> Self:
        return self.model_copy(update={"slow_duration": None, "duration": length})

    def steps_and_duration(self, examples: int | None) -> tuple[int, float]:
        assert self.duration
        return _pieces(self.duration, self.dt), self.duration

    def longest_step(self, decay_rate: float) -> float:
        return min(self.dt, MAX_DECAY_PER_STEP / decay_rate) if decay_rate else self.dt

    def substeps(self, decay_rate: float) -> int:
        steps, duration = self.steps_and_duration(None)
        return _pieces(decay_rate * duration / steps, MAX_DECAY_PER_STEP)

    def refuse_endless_run(self, decay_rates: Mapping[str, float]) -> None:
        steps_per_time = {"dynamics.dt": 1 / self.dt} | {
            f"{key}.gamma": rate / MAX_DECAY_PER_STEP for key, rate in decay_rates.items()
        }
        for key, frequency in steps_per_time.items():
            if (self.duration or 0) * frequency > MAX_STEPS:
                problem = f"this needs over {MAX_STEPS:.0e} steps. Shorten dynamics.duration."
                raise ScenarioError(problem, key)


class Decay(Settings):
    factor: Annotated[Positive, Field(le=1)]
    """The step size is multiplied by this at each decay."""
    every: Count
    """The steps or epochs between two decays, in the unit of the run's length."""


class Descent(Dynamics):
    """The weights take an optimizer's steps on the noisy loss."""

    is_continuous = False
    time_name = "step"
    speed_key = "lr"
    step_key = "lr"
    alternatives = ("steps", "epochs", "slow_duration")

    lr: Annotated[Positive | Scheduled, number_or_schedule(Positive, NonNegative)]
    """The step size, or a schedule of it."""
    steps: Count | None = None
    """The length of the run in steps."""
    epochs: Count | None = None
    """The length of the run in passes over the training set."""
    batch_size: Count | None = None
    """The examples in each step. Left out, every step takes all of them."""
    warmup: Count | None = None
    """The step size rises linearly to lr over so many steps or epochs."""
    decay: Decay | None = None
    """A schedule that lowers the step size in stages."""
    max_norm: Positive | None = None
    """After each step, each unit's incoming weights are scaled down to at most this norm."""
    clip: Positive | None = None
    """Before each step, the whole gradient is scaled down to at most this norm."""
    optimizer: Annotated[str, word_from(OPTIMIZERS), WithJsonSchema({"enum": [*OPTIMIZERS]})] = (
        "sgd"
    )
    """The rule of each step, as in torch.optim."""
    momentum: Fraction = 0.0
    """The momentum of sgd."""
    nesterov: bool = False
    """Whether sgd uses Nesterov's momentum."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """The decay rates of Adam's two running means."""
    eps: Positive = 1e-8
    """The number that Adam adds to its denominator."""

    @property
    def optimizer_class(self) -> Any:
        return OPTIMIZERS[self.optimizer]

    @property
    def keeps_moving(self) -> bool:
        return self.batch_size is not None or self.optimizer != "sgd"

    def with_length(self, length: float) -> Self:
        return self.model_copy(update={"slow_duration": None, "steps": max(1, round(length))})

    def steps_and_duration(self, examples: int | None) -> tuple[int, float]:
        steps = (self.epochs or self.steps or 0) * self._steps_per_unit(examples)
        if steps > MAX_STEPS:
            problem = f"these are {steps:.1e} steps, and the limit is {MAX_STEPS:.0e}. Use fewer."
            raise ScenarioError(problem, f"dynamics.{self.length_key}")
        return steps, float(steps)

    def step_schedule(self, examples: int | None) -> Schedule:
        unit, factors = self._steps_per_unit(examples), list[Schedule]()
        if self.decay:
            factors.append(StepDecay(self.decay.factor, self.decay.every * unit))
        if self.warmup:
            factors.append(Warmup(self.warmup * unit))
        return Product(tuple(factors))

    def _steps_per_unit(self, examples: int | None) -> int:
        """Return the steps in one unit of the run's length, which is a step or an epoch."""
        if self.epochs and self.batch_size and examples:
            return math.ceil(examples / self.batch_size)
        return 1

    @model_validator(mode="after")
    def _weights_move(self) -> Self:
        if not self.speed:
            raise ScenarioError("needs a value above 0, or no step moves.", "lr.schedule")
        return self

    @model_validator(mode="after")
    def _optimizer_reads_every_key(self) -> Self:
        for key in dict.fromkeys(key for rule in OPTIMIZERS.values() for key in rule.takes):
            is_set = getattr(self, key) != Descent.model_fields[key].default
            if is_set and key not in OPTIMIZERS[self.optimizer].takes:
                takers = " or ".join(name for name in OPTIMIZERS if key in OPTIMIZERS[name].takes)
                remedy = f"Remove it, or use optimizer: {takers}."
                raise ScenarioError(f"is no setting of {self.optimizer}. {remedy}", key)
        if self.nesterov and not self.momentum:
            raise ScenarioError("needs momentum. Set dynamics.momentum, such as 0.9.", "nesterov")
        return self


def _pieces(length: float, longest: float) -> int:
    """Return the fewest equal pieces of `length` that are no longer than `longest`."""
    # Rounding must not add a piece: 0.07 / 0.01 is a hair above 7.
    return max(1, math.ceil(length / longest * (1 - 1e-14)))
