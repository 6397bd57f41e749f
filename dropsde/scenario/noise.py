"""Noise settings. Every noise is a law and a persistence, and that is all the simulator reads."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from dropsde.errors import ScenarioError
from dropsde.scenario.settings import Family, NonNegative, Number, Positive

Law = Literal["zero", "gaussian", "two_point"]
DropProbability = Annotated[Number, Field(ge=0, lt=1)]


class Noise(Family):
    kinds: ClassVar[dict[str, str]] = {
        "none": "dropsde.scenario.noise:NoNoise",
        "bernoulli": "dropsde.scenario.noise:Bernoulli",
        "gaussian": "dropsde.scenario.noise:Gaussian",
        "ou": "dropsde.scenario.noise:OrnsteinUhlenbeck",
        "telegraph": "dropsde.scenario.noise:Telegraph",
    }
    law: ClassVar[Law]

    per: Literal["auto", "batch", "example"] = "auto"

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

    @model_validator(mode="after")
    def _examples_get_fresh_noise(self) -> Self:
        if self.correlated and self.per == "example":
            raise ScenarioError(
                "correlated noise follows the units through time, so it cannot be drawn per "
                "example. Use per: batch.",
                "per",
            )
        return self


class NoNoise(Noise):
    law = "zero"

    @property
    def variance(self) -> float:
        return 0.0


class Bernoulli(Noise):
    law = "two_point"

    p: DropProbability

    @property
    def variance(self) -> float:
        return self.p / (1 - self.p)


class Gaussian(Noise):
    law = "gaussian"

    sigma: Annotated[NonNegative, Field(le=1e6)]

    @property
    def variance(self) -> float:
        return self.sigma**2


class OrnsteinUhlenbeck(Gaussian):
    gamma: Positive

    @property
    def decay_rate(self) -> float:
        return self.gamma


class Telegraph(Bernoulli):
    gamma: Positive

    @property
    def decay_rate(self) -> float:
        return self.gamma


NO_NOISE = NoNoise(kind="none")
