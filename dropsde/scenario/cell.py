"""One point of a sweep: model x noise x dynamics."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from dropsde.errors import ScenarioError
from dropsde.scenario.data import Data
from dropsde.scenario.dynamics import Descent, Dynamics, Flow, Record
from dropsde.scenario.model import ModelSettings
from dropsde.scenario.noise import NO_NOISE, Noise
from dropsde.scenario.settings import Settings, Whole

MAX_STEPS = 10**12


class Cell(Settings):
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    model: Annotated[SerializeAsAny[ModelSettings], BeforeValidator(ModelSettings.read)]
    data: Annotated[SerializeAsAny[Data] | None, BeforeValidator(Data.read)] = None
    noise: Annotated[SerializeAsAny[Noise], BeforeValidator(Noise.read)] = NO_NOISE
    dynamics: Annotated[SerializeAsAny[Dynamics], BeforeValidator(Dynamics.read)]
    record: Record = Record()
    precision: Literal["float32", "float64"] = "float32"
    tf32: bool = False
    engine: Literal["auto", "fused", "torch", "torchsde"] = "auto"
    device: str = "auto"

    @property
    def batch_size(self) -> int | None:
        return self.dynamics.batch_size if isinstance(self.dynamics, Descent) else None

    @property
    def max_norm(self) -> float | None:
        return self.dynamics.max_norm if isinstance(self.dynamics, Descent) else None

    @property
    def is_plain_gradient_method(self) -> bool:
        """Whether every step is the same multiple of the gradient, as theory assumes."""
        descent = self.dynamics
        return not (
            isinstance(descent, Descent) and (descent.warmup or descent.decay or descent.max_norm)
        )

    @property
    def uses_heun(self) -> bool:
        return isinstance(self.dynamics, Flow) and self.dynamics.method == "heun"

    @property
    def is_ou_flow(self) -> bool:
        is_ou = self.noise.law == "gaussian" and self.noise.correlated
        return is_ou and isinstance(self.dynamics, Flow)

    @property
    def noise_per_example(self) -> bool:
        if self.noise.correlated or self.noise.law == "zero":
            return False
        if self.noise.per == "auto":
            return self.batch_size is not None
        return self.noise.per == "example"

    @property
    def slow_rate(self) -> float:
        """Slow time per unit of time."""
        return self.dynamics.speed * self.noise.variance

    def with_dynamics(self, **changes: object) -> Self:
        return self.model_copy(update={"dynamics": self.dynamics.model_copy(update=changes)})

    def in_real_time(self) -> Self:
        """The cell with its length spelled out, as its baselines need, whose noise is gone."""
        if self.dynamics.slow_duration is None:
            return self
        length = self.dynamics.slow_duration / self.slow_rate
        if isinstance(self.dynamics, Flow):
            return self.with_dynamics(slow_duration=None, duration=length)
        return self.with_dynamics(slow_duration=None, steps=max(1, round(length)))

    @field_validator("device", mode="before")
    @classmethod
    def _read_device(cls, device: object) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", str(device).lower()):
            raise ScenarioError(f"unknown value '{device}'. Choose from: auto, cpu, cuda, cuda:N.")
        return str(device).lower()

    @model_validator(mode="after")
    def _examples_exist_where_needed(self) -> Self:
        self.model.check_data(self.data)
        needs_examples = {
            "dynamics.batch_size": self.batch_size,
            "dynamics.epochs": isinstance(self.dynamics, Descent) and self.dynamics.epochs,
            "noise.per": self.noise_per_example,
        }
        for key, needed in needs_examples.items():
            if needed and not self.model.has_examples:
                remedy = "Set model.samples, or remove this key."
                raise ScenarioError(f"the population loss has no examples. {remedy}", key)
        return self

    @model_validator(mode="after")
    def _run_is_finite(self) -> Self:
        if (slow := self.dynamics.slow_duration) and self.slow_rate * MAX_STEPS < slow:
            problem = "slow time needs noise with a variance well above 0. Give the real length."
            raise ScenarioError(problem, "dynamics.slow_duration")
        if isinstance(flow := self.in_real_time().dynamics, Flow):
            rates = {"dynamics.dt": 1 / flow.dt}
            if self.noise.correlated:
                rates["noise.gamma"] = 2 * self.noise.decay_rate
            for key, steps_per_time in rates.items():
                if (flow.duration or 0) * steps_per_time > MAX_STEPS:
                    problem = f"this needs over {MAX_STEPS:.0e} steps. Shorten dynamics.duration."
                    raise ScenarioError(problem, key)
        return self
