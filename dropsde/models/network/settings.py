"""Settings of the built-in networks."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from dropsde.errors import ScenarioError
from dropsde.models.network.measurements import MEASUREMENTS
from dropsde.scenario.data import Data, Images, Ratings
from dropsde.scenario.model import ModelSettings
from dropsde.scenario.noise import Noise
from dropsde.scenario.settings import (
    Count,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Settings,
    Whole,
)

MAX_DEPTH = 1000


class NetworkSettings(ModelSettings):
    """The base of the settings of all models that learn from data with any criterion."""

    measurements = MEASUREMENTS
    headline = ("test_loss", "test_accuracy", "loss", "regularizer")

    @property
    def takes_criterion(self) -> bool:
        return True

    def check_data(self, data: Data | None) -> None:
        if data is None or isinstance(data, Ratings):
            raise ScenarioError(
                f"{self.kind} needs images or a table. Add such a data block.", "data"
            )


class TeacherNetwork(Settings):
    """Two layers with the student's activation: unit rows, and output weights +-scale / units."""

    dim: Count | None = None
    """The number of inputs: by default 10, or a linear model's width."""
    units: Count = 3
    """The number of the teacher's hidden units."""
    outputs: Count = 1
    """The number of outputs."""
    scale: Positive = 1.0
    """The output weights are plus or minus scale / units."""
    inputs: Literal["gaussian", "sphere"] = "gaussian"
    """The law of the inputs. The sphere has the radius sqrt(dim)."""
    correlation: Fraction = 0.0
    """The correlation between any two inputs."""
    label_noise: NonNegative = 0.0
    """The standard deviation of a fixed error on each label."""


class DenseInit(Settings):
    """The initial weights of a dense network, in place of Xavier's uniform ones."""

    std: NonNegative
    """The standard deviation of the Gaussian initial weights. At 0, all start from zero."""


class Dense(NetworkSettings):
    """The settings that linear regression and the multilayer perceptron share."""

    bias: bool = False
    """Whether each layer adds a bias."""
    init: DenseInit | None = None
    """The initial weights. Left out, they have Xavier's uniform law."""
    teacher: TeacherNetwork | None = None
    """The two-layer network that labels the examples, in place of data."""
    samples: Count | None = None
    """The training examples that each replica draws from the teacher. Left out, they are fresh."""
    test_samples: Count = 2000
    """The test examples that each replica draws from the teacher."""

    @property
    def hidden_widths(self) -> tuple[int, ...]:
        """The widths of all hidden layers, from the inputs up."""
        return ()

    @property
    def nonlinearity(self) -> str:
        """The name of the activation, which for linear regression is `linear`."""
        return "linear"

    @property
    def frozen_readout(self) -> float | None:
        """The value of every output weight, or None if they are trained."""
        return None

    @property
    def can_draw_examples(self) -> bool:
        return self.samples is None and self.teacher is not None

    def idle_keys(self, data: Data | None, noises: Iterable[Noise]) -> dict[str, str]:
        if data:
            return {"test_samples": "the test set comes from the data. Remove it."}
        if self.teacher and (self.teacher.dim == 1 or (self.width == 1 and not self.hidden_widths)):
            return {"teacher.correlation": "there is only one input. Remove it."}
        return {}

    def check_data(self, data: Data | None) -> None:
        if data and (self.teacher or self.samples):
            raise ScenarioError("a teacher and samples replace the data. Keep one of them.", "data")
        if data:
            super().check_data(data)

    def check_samples(self, has_batch_size: bool) -> None:
        if self.samples:
            return
        if has_batch_size:
            problem = "is missing, and dynamics.batch_size without samples needs fresh examples."
            raise ScenarioError(f"{problem} Add a teacher, or data.", "model.teacher")
        remedy = "Give it to learn a teacher, or add data. For online SGD, set dynamics.batch_size."
        raise ScenarioError(f"is missing. {remedy}", "model.samples")


class Linear(Dense):
    """Regression with the noise on the inputs, so that the width is their number."""

    width: Count | None = None  # type: ignore[assignment]
    """The number of inputs, which may be left out."""

    @model_validator(mode="after")
    def _has_one_dimension(self) -> Self:
        if self.width and self.teacher and self.teacher.dim not in (None, self.width):
            raise ScenarioError(
                "is the number of inputs, but differs from teacher.dim. Remove one.", "width"
            )
        return self


class MLP(Dense):
    """A dense network with a linear readout."""

    displaces: ClassVar[dict[str, str]] = {"depth": "hidden", "hidden": "depth"}

    depth: Annotated[Whole, Field(ge=1, le=MAX_DEPTH)] | None = None
    """The number of hidden layers, all of the same width."""
    hidden: tuple[Count, ...] | None = None
    """The widths of the hidden layers below the top one, in place of depth."""
    activation: Literal["relu", "tanh", "gelu", "erf", "linear"] = "relu"
    """The function that each hidden unit applies. erf is erf(z / sqrt(2))."""
    readout: Number | None = None
    """Every output weight is frozen at this number. Left out, they are trained."""
    batch_norm: bool = False
    """Whether batch norm comes before each activation."""

    @property
    def hidden_widths(self) -> tuple[int, ...]:
        return (*(self.hidden or (self.width,) * ((self.depth or 1) - 1)), self.width)

    @property
    def nonlinearity(self) -> str:
        return self.activation

    @property
    def drift_scale(self) -> float:
        return 1 / self.width if self.readout is None else self.readout**2

    @property
    def frozen_readout(self) -> float | None:
        return self.readout

    def check_limits(self) -> None:
        if len(self.hidden or ()) >= MAX_DEPTH:
            problem = f"has too many values. Give at most {MAX_DEPTH - 1}."
            raise ScenarioError(problem, "model.hidden")

    @model_validator(mode="after")
    def _readout_passes_something(self) -> Self:
        if self.readout == 0:
            raise ScenarioError("at 0 no unit reaches the output. Give another number.", "readout")
        return self

    @model_validator(mode="after")
    def _has_one_depth(self) -> Self:
        if self.depth and self.hidden is not None:
            raise ScenarioError("give depth or hidden, not both.", "hidden")
        return self


class CNN(NetworkSettings):
    """A network of one convolution and one dense layer, with a linear readout."""

    batch_norm: bool = False
    """Whether batch norm comes before each activation."""

    def check_data(self, data: Data | None) -> None:
        if not isinstance(data, Images):
            remedy = "Add data: {kind: fashion_mnist}, or mnist or cifar10."
            raise ScenarioError(f"{self.kind} needs images. {remedy}", "data")


class AlexNet(CNN):
    """AlexNet takes the same keys as the small convolutional network."""
