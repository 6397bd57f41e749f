"""One point of a sweep: model x criterion x noise x dynamics."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from dropsde.errors import ScenarioError
from dropsde.registry import BASELINES
from dropsde.scenario.criterion import SQUARED, Criterion
from dropsde.scenario.data import Data, FilePath
from dropsde.scenario.dynamics import Descent, Dynamics, Flow
from dropsde.scenario.model import ModelSettings
from dropsde.scenario.noise import NO_NOISE, AnyNoise, ExtraNoise, Noise
from dropsde.scenario.objects import file_of
from dropsde.scenario.record import Record
from dropsde.scenario.settings import Settings, Whole

MAX_STEPS = 10**12
RESERVED_NAMES = {"case", "replica", "snapshot", "time"}
_STORED_BESIDE = "analysis", "declined", "fault", "flag"


class Cell(Settings):
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    model: Annotated[SerializeAsAny[ModelSettings], BeforeValidator(ModelSettings.read)]
    data: Annotated[SerializeAsAny[Data] | None, BeforeValidator(Data.read)] = None
    criterion: Annotated[SerializeAsAny[Criterion], BeforeValidator(Criterion.read)] = SQUARED
    noise: AnyNoise = NO_NOISE
    extra_noise: ExtraNoise | None = None
    dynamics: Annotated[SerializeAsAny[Dynamics], BeforeValidator(Dynamics.read)]
    start: FilePath | None = None
    record: Record = Record()
    precision: Literal["float32", "float64"] = "float32"
    tf32: bool = False
    engine: Literal["auto", "fused", "torch", "torchsde"] = "auto"
    device: str = "auto"

    @property
    def noises(self) -> dict[str, Noise]:
        """Every noise by its dotted key, with `noise` first."""
        extra = {f"extra_noise.{name}": noise for name, noise in self.extra_noise or ()}
        return {"noise": self.noise} | extra

    @property
    def has_one_noise(self) -> bool:
        """Whether `noise` is the only noise, and acts throughout the run."""
        return self.extra_noise is None and self.noise.acts_throughout

    @property
    def batch_size(self) -> int | None:
        return self.dynamics.batch_size if isinstance(self.dynamics, Descent) else None

    @property
    def max_norm(self) -> float | None:
        return self.dynamics.max_norm if isinstance(self.dynamics, Descent) else None

    @property
    def uses_heun(self) -> bool:
        return isinstance(self.dynamics, Flow) and self.dynamics.method == "heun"

    @property
    def holds_fresh_noise(self) -> bool:
        """Whether a fresh value serves both stages of a Heun step, which no theory here covers."""
        noises = self.noises.values()
        return self.uses_heun and any(each.variance and not each.correlated for each in noises)

    @property
    def is_ou_flow(self) -> bool:
        is_ou = self.noise.law == "gaussian" and self.noise.correlated
        return is_ou and isinstance(self.dynamics, Flow)

    @property
    def slow_rate(self) -> float:
        """Slow time per unit of time."""
        return self.dynamics.drift_speed * self.noise.variance

    @property
    def code_files(self) -> dict[str, Path]:
        """The user's files that running the cell would execute, by the keys that name them."""
        code = {f"model.{key}": each for key, each in self.model.code.items()}
        code |= {f"record.measure.{name}": each for name, each in self.record.functions.items()}
        return {key: file for key, each in code.items() if (file := file_of(each))}

    def per_example(self, noise: Noise) -> bool:
        """Whether a noise on a layer's outputs gives each example of a batch its own values."""
        if noise.law == "zero":
            return False
        if noise.per == "auto":
            return self.batch_size is not None and not noise.correlated
        return noise.per == "example"

    def but(self, **changes: Any) -> Self:
        """Return a copy with some keys replaced. It is not validated again."""
        return self.model_copy(update=changes)

    def with_dynamics(self, **changes: object) -> Self:
        return self.but(dynamics=self.dynamics.model_copy(update=changes))

    def with_extra_noise(self, change: Callable[[str, Noise], Noise | None]) -> Self:
        """Return a copy in which `change` of its key and itself replaces or drops each one."""
        if self.extra_noise is None:
            return self
        changed = {name: change(f"extra_noise.{name}", each) for name, each in self.extra_noise}
        kept = {name: noise for name, noise in changed.items() if noise}
        return self.but(extra_noise=ExtraNoise(**kept) if kept else None)

    def in_real_time(self) -> Self:
        """Return the cell with its length spelled out, since a baseline has no slow time."""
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
    def _parts_fit_together(self) -> Self:
        self.model.check_data(self.data)
        if self.criterion != SQUARED and not self.model.takes_criterion:
            remedy = "Remove this key, or use a network such as mlp."
            raise ScenarioError(f"this {self.model.kind} has its own loss. {remedy}", "criterion")
        needs_examples = {
            "dynamics.batch_size": self.batch_size,
            "dynamics.epochs": isinstance(self.dynamics, Descent) and self.dynamics.epochs,
            **{f"{key}.per": self.per_example(noise) for key, noise in self.noises.items()},
        }
        for key, needed in needs_examples.items():
            if needed and not self.model.has_examples:
                remedy = "Set model.samples, or remove this key."
                raise ScenarioError(f"the population loss has no examples. {remedy}", key)
        return self

    @model_validator(mode="after")
    def _measurements_have_free_names(self) -> Self:
        for name in self.record.functions:
            if name in {*self.model.result_names, *RESERVED_NAMES, *BASELINES, *_STORED_BESIDE}:
                problem = "the results already use this name. Choose another."
                raise ScenarioError(problem, f"record.measure.{name}")
        return self

    @model_validator(mode="after")
    def _run_is_finite(self) -> Self:
        if (slow := self.dynamics.slow_duration) and self.slow_rate * MAX_STEPS < slow:
            problem = "slow time needs noise with a variance well above 0. Give the real length."
            raise ScenarioError(problem, "dynamics.slow_duration")
        if isinstance(flow := self.in_real_time().dynamics, Flow):
            rates = {"dynamics.dt": 1 / flow.dt} | {
                f"{key}.gamma": 2 * noise.decay_rate
                for key, noise in self.noises.items()
                if noise.correlated
            }
            for key, steps_per_time in rates.items():
                if (flow.duration or 0) * steps_per_time > MAX_STEPS:
                    problem = f"this needs over {MAX_STEPS:.0e} steps. Shorten dynamics.duration."
                    raise ScenarioError(problem, key)
        return self
