"""How the weights move."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from dropsde.engines.optimizers.base import Optimizer
from dropsde.errors import ScenarioError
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

# Past this gamma * dt the weights see each noise value held too long, and the run measures dt.
MAX_DECAY_PER_STEP = 0.5
MAX_STEPS = 10**12


class Dynamics(Family):
    kinds = DYNAMICS
    # The key that scales the gradient, and the key to lower when a run is unstable.
    speed_key: ClassVar[str]
    step_key: ClassVar[str]

    slow_duration: Positive | None = None
    """The length of the run in slow time, so that weaker noise runs longer."""
    weight_decay: NonNegative | None = None
    """This times the weights is added to the gradient, or under adamw taken from them."""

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
    """The weights follow the gradient flow of the noisy loss, in continuous time."""

    speed_key = "rate"
    step_key = "dt"
    alternatives = ("duration", "slow_duration")

    rate: Positive = 1.0
    """The factor of the gradient in dw/dt = -rate * grad L."""
    dt: Positive
    """The largest step of the solver. A cell with gamma * dt > 0.5 takes sub-steps."""
    duration: Positive | None = None
    """The length of the run."""
    method: Literal["euler", "heun"] = "euler"
    """The solver. Heun's takes two gradients a step, and is more exact."""

    def make_optimizer(self) -> Optimizer:
        return METHODS[self.method](self)


class Decay(Settings):
    factor: Annotated[Positive, Field(le=1)]
    """The step size is multiplied by this at each decay."""
    every: Count
    """The steps or epochs between two decays, in the unit of the run's length."""


class Descent(Dynamics):
    """The weights take an optimizer's steps on the noisy loss."""

    speed_key = "lr"
    step_key = "lr"
    alternatives = ("steps", "epochs", "slow_duration")

    lr: Positive
    """The step size."""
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
