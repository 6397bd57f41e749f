"""How the weights move, and when they are recorded."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from dropsde.scenario.settings import Count, Family, Positive, Settings, Whole


class Dynamics(Family):
    kinds: ClassVar[dict[str, str]] = {
        "flow": "dropsde.scenario.dynamics:Flow",
        "descent": "dropsde.scenario.dynamics:Descent",
    }
    # The key that scales the gradient, and the key to lower when a run is unstable.
    speed_key: ClassVar[str]
    step_key: ClassVar[str]

    slow_duration: Positive | None = None

    @property
    def length_key(self) -> str:
        return next(key for key in self.alternatives if getattr(self, key) is not None)

    @property
    def speed(self) -> float:
        """The weights move by `speed * gradient` per unit of time."""
        return getattr(self, self.speed_key)


class Flow(Dynamics):
    speed_key = "rate"
    step_key = "dt"
    alternatives = ("duration", "slow_duration")

    rate: Positive = 1.0
    dt: Positive
    duration: Positive | None = None
    method: Literal["euler", "heun"] = "euler"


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


class Record(Settings):
    points: Annotated[Whole, Field(ge=2, le=10**6)] = 200
    spacing: Literal["log", "linear"] = "log"
    weights: bool = False
