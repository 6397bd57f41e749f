"""Settings of the transformer."""

from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import Field, model_validator

from dropsde.errors import ScenarioError
from dropsde.models.network.settings import NetworkSettings
from dropsde.scenario.data import Data, Text
from dropsde.scenario.measurements import ON_DATA
from dropsde.scenario.noise import DROPOUT, Noise
from dropsde.scenario.settings import Count, Fraction, Whole

MAX_WIDTH = 1024


class Transformer(NetworkSettings):
    """A causal transformer that predicts each next character of a text."""

    measurements = ON_DATA
    default_place = DROPOUT
    keeps_integers = True

    width: Annotated[Whole, Field(ge=1, le=MAX_WIDTH)]
    """The number of features at each position."""
    layers: Annotated[Whole, Field(ge=1, le=12)] = 2
    """The number of blocks."""
    heads: Count = 4
    """The number of attention heads in each block."""
    dropout: Fraction = 0.1
    """The p of its dropouts, for a noise that gives no p or sigma."""

    def idle_keys(self, data: Data | None, noises: Iterable[Noise]) -> dict[str, str]:
        if any(noise.relative for noise in noises):
            return {}
        remedy = "Remove it, or use a noise without p or sigma, such as noise: bernoulli."
        return {"dropout": f"no noise takes its strength from the dropouts. {remedy}"}

    def check_data(self, data: Data | None) -> None:
        if not isinstance(data, Text):
            remedy = "Add data: {kind: text, path: FILE}, or use kind: module."
            raise ScenarioError(f"{self.kind} needs a text. {remedy}", "data")

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.width % self.heads:
            raise ScenarioError(f"must divide the width of {self.width}. Change one.", "heads")
        return self
