"""How the weights move."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from dropsde.errors import ScenarioError
from dropsde.optimizers.base import Optimizer
from dropsde.registry import DYNAMICS, METHODS, OPTIMIZERS
from dropsde.scenario.settings import (
    Count,
    Family,
    Fraction,
    NonNegative,
    Positive,
    Settings,
    word_from,
)


class Dynamics(Family):
    kinds = DYNAMICS
    # The key that scales the gradient, and the key to lower when a run is unstable.
    speed_key: ClassVar[str]
    step_key: ClassVar[str]

    slow_duration: Positive | None = None
    weight_decay: NonNegative | None = None

    @property
    def length_key(self) -> str:
        return next(key for key in self.alternatives if getattr(self, key) is not None)

    @property
    def speed(self) -> float:
        """The weights move by `speed * gradient` per unit of time."""
        return getattr(self, self.speed_key)

    @property
    def drift_speed(self) -> float:
        """The speed under a steady gradient, once any momentum has built up."""
        return self.speed

    def make_optimizer(self) -> Optimizer:
        raise NotImplementedError


class Flow(Dynamics):
    speed_key = "rate"
    step_key = "dt"
    alternatives = ("duration", "slow_duration")

    rate: Positive = 1.0
    dt: Positive
    duration: Positive | None = None
    method: Literal["euler", "heun"] = "euler"

    def make_optimizer(self) -> Optimizer:
        return METHODS[self.method](self)


class Decay(Settings):
    factor: Annotated[Positive, Field(le=1)]
    every: Count


class Descent(Dynamics):
    speed_key = "lr"
    step_key = "lr"
    alternatives = ("steps", "epochs", "slow_duration")

    lr: Positive
    steps: Count | None = None
    epochs: Count | None = None
    batch_size: Count | None = None
    warmup: Count | None = None
    decay: Decay | None = None
    max_norm: Positive | None = None
    optimizer: Annotated[str, word_from(OPTIMIZERS), WithJsonSchema({"enum": [*OPTIMIZERS]})] = (
        "sgd"
    )
    momentum: Fraction = 0.0
    nesterov: bool = False
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8

    @property
    def drift_speed(self) -> float:
        return self.lr / (1 - self.momentum)

    def make_optimizer(self) -> Optimizer:
        return OPTIMIZERS[self.optimizer](self)

    @model_validator(mode="after")
    def _optimizer_reads_every_key(self) -> Self:
        for key in dict.fromkeys(key for each in OPTIMIZERS.values() for key in each.takes):
            is_set = getattr(self, key) != Descent.model_fields[key].default
            if is_set and key not in OPTIMIZERS[self.optimizer].takes:
                takers = " or ".join(name for name in OPTIMIZERS if key in OPTIMIZERS[name].takes)
                remedy = f"Remove it, or use optimizer: {takers}."
                raise ScenarioError(f"is no setting of {self.optimizer}. {remedy}", key)
        if self.nesterov and not self.momentum:
            raise ScenarioError("needs momentum. Set dynamics.momentum, such as 0.9.", "nesterov")
        return self
