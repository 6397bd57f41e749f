"""A cell: one point of a sweep, with a value for every setting."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dropsde.errors import ScenarioError
from dropsde.noise.laws import GaussianProcess, MaskProcess
from dropsde.scenario.criterion import SQUARED, Criterion
from dropsde.scenario.data import Data, FilePath, RowData
from dropsde.scenario.dynamics import MAX_STEPS, Dynamics
from dropsde.scenario.model import ModelSettings
from dropsde.scenario.noise import DROPOUT, NO_NOISE, AnyNoise, ExtraNoise, Noise
from dropsde.scenario.objects import file_of
from dropsde.scenario.record import Record
from dropsde.scenario.schedule import Scheduled
from dropsde.scenario.settings import Settings, Whole
from dropsde.scenario.slow_time import length_of_slow_time, low_share, slow_time

# float32 resolves a change of 6e-8 of a weight. The noise's drift is known only to its order of
# magnitude, and so needs a wider margin than the step size or the weight decay.
_LEAST_DRIFT, _LEAST_CHANGE = 1e-5, 1e-6


class Cell(Settings):
    """One model, criterion, noise and dynamics, and how their run is computed and recorded."""

    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    """The seed of every random number."""
    model: Annotated[SerializeAsAny[ModelSettings], BeforeValidator(ModelSettings.read)]
    """What is trained."""
    criterion: Annotated[SerializeAsAny[Criterion], BeforeValidator(Criterion.read)] = SQUARED
    """The loss of outputs and targets."""
    data: Annotated[SerializeAsAny[Data] | None, BeforeValidator(Data.read)] = None
    """The examples, for a model that does not make its own."""
    noise: AnyNoise = NO_NOISE
    """The noise that drives training."""
    extra_noise: ExtraNoise | None = None
    """Further noises, each under a name of your choice."""
    dynamics: Annotated[SerializeAsAny[Dynamics], BeforeValidator(Dynamics.read)]
    """How the weights move, and for how long."""
    start: FilePath | None = None
    """A results folder, from whose last state each path goes on."""
    record: Record = Record()
    """What is measured, and how often."""
    precision: Literal["auto", "float32", "float64"] = "auto"
    """The precision of the weights and the noise. auto is float32, unless that loses a drift."""
    tf32: bool = False
    """Whether a GPU may round matrix products to TensorFloat-32."""
    engine: Literal["auto", "fused", "torch", "torchsde"] = "auto"
    """What takes the steps. auto picks the fastest engine that implements the settings."""
    device: str = "auto"
    """Where to compute: auto, cpu, cuda or cuda:N."""

    @property
    def noises(self) -> dict[str, Noise]:
        """Every noise by its dotted key, with `noise` first."""
        extra = {f"extra_noise.{name}": noise for name, noise in self.extra_noise or ()}
        return {"noise": self.noise} | extra

    @property
    def has_one_noise(self) -> bool:
        """Whether `noise` is the only noise, and is the same throughout the run."""
        is_steady = self.noise.acts_throughout and not self.noise.schedules
        return self.extra_noise is None and is_steady

    @property
    def schedules(self) -> dict[str, Scheduled]:
        """Every schedule, by its dotted key."""
        blocks = {key: noise.schedules for key, noise in self.noises.items()}
        blocks["dynamics"] = self.dynamics.schedules
        return {f"{block}.{key}": blocks[block][key] for block in blocks for key in blocks[block]}

    @property
    def is_rescaled(self) -> bool:
        """Whether every noise has the mean 1 as a factor, unlike a mask of zeros and ones."""
        return all(noise.mean_scale == 1 for noise in self.noises.values())

    @property
    def batch_size(self) -> int | None:
        return self.dynamics.batch_size

    @property
    def is_online(self) -> bool:
        """Whether each step draws fresh examples from a teacher, which is online SGD."""
        return bool(self.batch_size) and self.data is None and self.model.can_draw_examples

    @property
    def max_norm(self) -> float | None:
        return self.dynamics.max_norm

    @property
    def clip(self) -> float | None:
        return self.dynamics.clip

    @property
    def uses_heun(self) -> bool:
        return self.dynamics.uses_heun

    @property
    def decay_rates(self) -> dict[str, float]:
        """The rates of the correlated noises that the steps have to resolve, by the noises' keys.

        A noise of variance 0 is left out: its gamma must not change the steps, or the result.
        """
        return {
            key: noise.decay_rate
            for key, noise in self.noises.items()
            if noise.correlated and noise.variance
        }

    @property
    def has_fresh_noise(self) -> bool:
        """Whether some noise of a variance above 0 is drawn afresh at each step."""
        return any(noise.variance and not noise.correlated for noise in self.noises.values())

    @property
    def holds_fresh_noise(self) -> bool:
        """Whether a fresh value serves both stages of a Heun step, which no theory here covers."""
        return self.uses_heun and self.has_fresh_noise

    @property
    def mixes_memories(self) -> bool:
        """Whether a fresh noise acts beside a correlated one, whose sub-steps it must outlast."""
        return self.has_fresh_noise and bool(self.decay_rates)

    @property
    def lost_to_float32(self) -> str:
        """The change that each step makes and that float32 would round away, if there is one.

        Where there is one, `precision: auto` chooses float64.
        """
        dynamics, fastest = self.dynamics, max(self.decay_rates.values(), default=0.0)
        peak_step = dynamics.drift_speed * dynamics.longest_step(fastest)
        step = peak_step * self._low_share(NO_NOISE)
        if step < _LEAST_CHANGE:
            return f"steps of {step:.1g}"
        # While the weights keep moving, the rounding has no direction.
        if dynamics.keeps_moving:
            return ""
        if 0 < (decay := step * (dynamics.weight_decay or 0)) < _LEAST_CHANGE:
            return f"a weight decay of {decay:.1g} a step"
        variance = max(noise.variance * self._low_share(noise) for noise in self.noises.values())
        drift = peak_step * self.model.drift_scale * variance
        return f"a drift of about {drift:.1g} a step" if 0 < drift < _LEAST_DRIFT else ""

    def _low_share(self, noise: Noise) -> float:
        """Return the share of its peak to which schedules lower a noise's drift for long."""
        if not self.schedules:
            return 1.0
        length = self.in_real_time().dynamics.steps_and_duration(None)[1]
        if self.dynamics.epochs or self.start:
            # Where the run lies on the clock is not known yet.
            times = (time for key in self.schedules.values() for time in key.times or ())
            length = max([length, *times])
        return low_share(self.dynamics, noise, length)

    @property
    def is_ou_flow(self) -> bool:
        """Whether the weights and `noise` together follow an SDE that torchsde can integrate."""
        is_ou = type(self.noise.process) is GaussianProcess and self.noise.correlated
        return is_ou and self.dynamics.is_continuous

    @property
    def slow_rate(self) -> float:
        """Slow time per unit of time, while the speed and the variance are at their peaks."""
        return self.dynamics.drift_speed * self.noise.variance

    def mean_slow_rate(self, start: float, stop: float) -> float:
        """Return the slow time per unit of time, on average over a run from `start` to `stop`."""
        if not self.schedules:
            return self.slow_rate
        return slow_time(self.dynamics, self.noise, start, stop) / (stop - start)

    @property
    def code(self) -> dict[str, str]:
        """The user's code that running the cell would call, by the keys that name it."""
        blocks = {
            "model": self.model.code,
            "criterion": self.criterion.code,
            "record.measure": self.record.functions,
        }
        return {f"{block}.{key}": code for block in blocks for key, code in blocks[block].items()}

    @property
    def code_files(self) -> dict[str, Path]:
        """The files that hold some of that code, by the same keys."""
        return {key: file for key, code in self.code.items() if (file := file_of(code))}

    @property
    def idle_keys(self) -> dict[str, str]:
        """The keys that would change nothing in this cell, each with the reason and a remedy."""
        blocks = {"model": self.model.idle_keys(self.data, self.noises.values())}
        blocks["data"] = self.data.idle_keys if self.data else {}
        if all(noise.is_none for noise in self.noises.values()):
            blocks["dynamics"] = {"draws": "there is no noise to draw. Remove it."}
        for key, noise in self.noises.items():
            if noise.is_none:
                names = (
                    self._unused_without_noise(noise) if key == "noise" else [*noise.where_and_when]
                )
                blocks[key] = dict.fromkeys(names, f"{key} has the kind none. Remove it.")
        return {f"{block}.{key}": why for block in blocks for key, why in blocks[block].items()}

    def _unused_without_noise(self, noise: Noise) -> list[str]:
        """List the keys that change nothing in a `noise` of the kind none.

        Its place still counts, because R is measured there. A dropout can only scale.
        """
        places = {word.partition(":")[0] for word in noise.words} or {self.model.default_place}
        return ["from", "until", "per", "rescale", *(["acts"] if places == {DROPOUT} else [])]

    def per_example(self, noise: Noise) -> bool:
        """Return whether a noise on a layer's outputs has values of its own for each example."""
        if noise.is_none:
            return False
        if noise.per == "auto":
            at_dropouts = completed(noise, self.model).mask != "auto"
            return (self.batch_size is not None or at_dropouts) and not noise.correlated
        return noise.per == "example"

    def but(self, **changes: Any) -> Self:
        """Return a copy with some keys replaced. It is not validated again."""
        return self.model_copy(update=changes)

    def with_dynamics(self, **changes: object) -> Self:
        """Return a copy with some keys of `dynamics` replaced."""
        return self.but(dynamics=self.dynamics.model_copy(update=changes))

    def with_extra_noise(self, change: Callable[[str, Noise], Noise | None]) -> Self:
        """Return a copy with each extra noise replaced by `change(key, noise)`. None drops it."""
        if self.extra_noise is None:
            return self
        changed = {name: change(f"extra_noise.{name}", noise) for name, noise in self.extra_noise}
        kept = {name: noise for name, noise in changed.items() if noise}
        return self.but(extra_noise=ExtraNoise(**kept) if kept else None)

    def in_real_time(self) -> Self:
        """Return the cell with its length spelled out, since a baseline has no slow time."""
        if self.dynamics.slow_duration is None:
            return self
        return self.but(dynamics=self.dynamics.with_length(self._length_of_slow_time()))

    def _length_of_slow_time(self) -> float:
        """Return the real length of a run that is given in slow time."""
        assert self.dynamics.slow_duration
        if self.dynamics.schedules or self.noise.strength_key in self.noise.schedules:
            return length_of_slow_time(self.dynamics, self.noise)
        return self.dynamics.slow_duration / self.slow_rate

    @field_validator("device", mode="before")
    @classmethod
    def _read_device(cls, device: object) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", str(device).lower()):
            raise ScenarioError(f"unknown value '{device}'. Choose from: auto, cpu, cuda, cuda:N.")
        return str(device).lower()

    @field_validator("data")
    @classmethod
    def _complete_data(cls, data: Data | None, info: ValidationInfo) -> Data | None:
        if cls is Cell and isinstance(data, RowData) and "criterion" in info.data:
            criterion = info.data["criterion"]
            # A user's loss may depend on the targets' level, so they are shifted only on request.
            return data if criterion.code else data.completed(criterion.classifies)
        return data

    @field_validator("noise", "extra_noise")
    @classmethod
    def _complete_noises(cls, noises: Any, info: ValidationInfo) -> Any:
        # A scenario stays as it was typed, since an override may change what follows from it.
        if cls is not Cell or noises is None or "model" not in info.data:
            return noises
        if isinstance(noises, Noise):
            return completed(noises, info.data["model"])
        return ExtraNoise(**{name: completed(noise, info.data["model"]) for name, noise in noises})

    @model_validator(mode="after")
    def _noises_fit_the_model(self) -> Self:
        for key, noise in self.noises.items() if self.model.default_place != DROPOUT else ():
            if noise.strength is None:
                raise ScenarioError("is missing. Add it.", f"{key}.{noise.strength_key}")
            if noise.relative or noise.mask != "auto":
                name = "relative" if noise.relative else "mask"
                raise ScenarioError("is only for a module's dropouts. Remove it.", f"{key}.{name}")
        return self

    @model_validator(mode="after")
    def _only_steady_masks_are_not_rescaled(self) -> Self:
        for key, noise in self.noises.items():
            if noise.rescale or noise.is_none:
                continue
            if not isinstance(noise.process, MaskProcess):
                problem = f"{noise.kind} noise is no mask. Remove it, or use kind: bernoulli."
                raise ScenarioError(problem, f"{key}.rescale")
            if noise.strength_key in noise.schedules or not noise.acts_throughout:
                problem = "a mask of zeros and ones needs one p that holds throughout the run."
                remedy = "Remove it, or run each stage alone and join them with `start`."
                raise ScenarioError(f"{problem} {remedy}", f"{key}.rescale")
        return self

    @model_validator(mode="after")
    def _lags_have_steps(self) -> Self:
        for key, noise in self.noises.items() if self.dynamics.is_continuous else ():
            if noise.correlations:
                remedy = "Use dynamics.kind: descent, or the noise ou."
                raise ScenarioError(f"count steps, and a flow has none. {remedy}", f"{key}.lags")
        return self

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        self.model.check_data(self.data)
        if self.criterion != SQUARED and not self.model.takes_criterion:
            remedy = "Remove this key, or use a network such as mlp."
            raise ScenarioError(f"this {self.model.kind} has its own loss. {remedy}", "criterion")
        return self

    @model_validator(mode="after")
    def _has_the_examples_that_it_needs(self) -> Self:
        if self.is_online:
            if self.dynamics.epochs:
                remedy = "Give dynamics.steps, or set model.samples."
                raise ScenarioError(f"fresh examples have no epochs. {remedy}", "dynamics.epochs")
            return self
        if self.data is None:
            self.model.check_samples(bool(self.batch_size))
        needs_examples = {
            "dynamics.batch_size": self.batch_size,
            "dynamics.epochs": self.dynamics.epochs,
            **{f"{key}.per": self.per_example(noise) for key, noise in self.noises.items()},
        }
        for key, needed in needs_examples.items():
            if not needed or self.model.has_examples:
                continue
            if not self.model.can_draw_examples:
                problem = "this loss has no examples, and no teacher to draw them from. Remove it."
                raise ScenarioError(problem, key)
            remedy = "Set model.samples, or remove this key."
            raise ScenarioError(f"the population loss has no examples. {remedy}", key)
        return self

    @model_validator(mode="after")
    def _run_is_finite(self) -> Self:
        if (slow := self.dynamics.slow_duration) and self.slow_rate * MAX_STEPS < slow:
            problem = "slow time needs noise with a variance well above 0. Give the real length."
            raise ScenarioError(problem, "dynamics.slow_duration")
        if slow and self._length_of_slow_time() > MAX_STEPS:
            problem = "the schedule falls to 0 before so much slow time has passed."
            remedy = "Lower it, or give the real length."
            raise ScenarioError(f"{problem} {remedy}", "dynamics.slow_duration")
        self.in_real_time().dynamics.refuse_endless_run(self.decay_rates)
        return self

    @model_validator(mode="after")
    def _decide_precision(self) -> Self:
        if type(self) is not Cell or self.precision != "auto":
            return self
        return self.but(precision="float64" if self.lost_to_float32 else "float32")


def completed(noise: Noise, model: ModelSettings) -> Noise:
    """Return a noise with `mask` and `relative` spelled out, if it acts at a module's dropouts.

    Their defaults depend on the noise's other keys. Baselines make other noises from this one, and
    must keep both.
    """
    relative = noise.relative or noise.strength is None
    named = not noise.words or any(word.partition(":")[0] == DROPOUT for word in noise.words)
    scales = not noise.is_none and noise.acts != "add"
    if model.default_place != DROPOUT or not (relative or (named and scales)):
        return noise
    by_example = noise.per == "example" or (noise.per == "auto" and not noise.correlated)
    mask = ("entry" if by_example else "unit") if noise.mask == "auto" else noise.mask
    return noise.model_copy(update={"mask": mask, "relative": relative})
