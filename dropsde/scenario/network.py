"""Settings of the networks, whose noise acts on the top hidden layer, and of a user's own model."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dropsde.errors import ScenarioError
from dropsde.scenario.data import Data, Images, Ratings
from dropsde.scenario.model import (
    BOUND_MEASUREMENTS,
    COMMON_MEASUREMENTS,
    Measurement,
    ModelSettings,
)
from dropsde.scenario.objects import is_object
from dropsde.scenario.settings import Count, NonNegative, Number, Positive, Settings, Whole


class Network(ModelSettings):
    measurements: ClassVar[dict[str, Measurement]] = (
        COMMON_MEASUREMENTS
        | BOUND_MEASUREMENTS
        | {
            "accuracy": Measurement("training accuracy"),
            "test_accuracy": Measurement("test accuracy"),
            "gap": Measurement("test minus training loss"),
            "rademacher_as_stated": Measurement(r"Lemma 1's $\sqrt{\mathrm{width}\,R\,/\,n}$"),
            "path_norm": Measurement("path norm"),
            "co_adaptation": Measurement("co-adaptation"),
            "dead_fraction": Measurement("dead fraction"),
            "norm_product": Measurement("product of the layers' norms", evolves=False),
            "largest_label": Measurement("largest label", evolves=False),
        }
    )
    headline = ("test_loss", "test_accuracy", "loss", "regularizer")

    def check_data(self, data: Data | None) -> None:
        if data is None or isinstance(data, Ratings):
            raise ScenarioError(
                f"{self.kind} needs images or a table. Add such a data block.", "data"
            )


class TeacherNetwork(Settings):
    """Two layers with the student's activation: unit rows, and output weights +-scale / units."""

    dim: Count | None = None
    units: Count = 3
    outputs: Count = 1
    scale: Positive = 1.0
    inputs: Literal["gaussian", "sphere"] = "gaussian"
    correlation: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    label_noise: NonNegative = 0.0


class Dense(Network):
    implementation = "dropsde.models.dense:DenseModel"

    bias: bool = False
    teacher: TeacherNetwork | None = None
    samples: Count | None = None
    test_samples: Count = 2000

    @property
    def hidden_widths(self) -> tuple[int, ...]:
        return ()

    @property
    def nonlinearity(self) -> str:
        return "linear"

    def check_data(self, data: Data | None) -> None:
        if data and (self.teacher or self.samples):
            raise ScenarioError("a teacher and samples replace the data. Keep one of them.", "data")
        if data:
            super().check_data(data)
        elif not self.samples:
            raise ScenarioError(
                "is missing. Give it to learn a teacher, or add data.", "model.samples"
            )


class Linear(Dense):
    """Regression with the noise on the inputs, so that the width is their number."""

    width: Count | None = None  # type: ignore[assignment]

    @model_validator(mode="after")
    def _has_one_dimension(self) -> Self:
        if self.width and self.teacher and self.teacher.dim not in (None, self.width):
            raise ScenarioError(
                "is the number of inputs, but differs from teacher.dim. Remove one.", "width"
            )
        return self


class MLP(Dense):
    displaces: ClassVar[dict[str, str]] = {"depth": "hidden", "hidden": "depth"}

    depth: Annotated[Whole, Field(ge=1, le=1000)] | None = None
    hidden: tuple[Count, ...] | None = None
    activation: Literal["relu", "tanh", "linear"] = "relu"

    @property
    def hidden_widths(self) -> tuple[int, ...]:
        return (*(self.hidden or (self.width,) * ((self.depth or 1) - 1)), self.width)

    @property
    def nonlinearity(self) -> str:
        return self.activation

    @model_validator(mode="after")
    def _has_one_depth(self) -> Self:
        if self.depth and self.hidden is not None:
            raise ScenarioError("give depth or hidden, not both.", "hidden")
        return self


class CNN(Network):
    implementation = "dropsde.models.convolutional:CNNModel"

    def check_data(self, data: Data | None) -> None:
        if not isinstance(data, Images):
            remedy = "Add data: {kind: fashion_mnist}, or mnist or cifar10."
            raise ScenarioError(f"{self.kind} needs images. {remedy}", "data")


class AlexNet(CNN):
    implementation = "dropsde.models.convolutional:AlexNetModel"


def _code_reference(reference: str) -> str:
    file, _, name = reference.rpartition(":")
    if is_object(reference):
        return reference
    if not (file.endswith(".py") and name.isidentifier()):
        raise ScenarioError("needs a Python file and a name in it, such as my_model.py:features.")
    return f"{Path(file).absolute()}:{name}"


Code = Annotated[str, AfterValidator(_code_reference)]


class Custom(Network):
    implementation = "dropsde.models.custom:build_custom"
    alternatives = ("features", "loss")

    features: Code | None = None
    bias: bool = False
    loss: Code | None = None
    init: Annotated[tuple[Number, ...], Field(min_length=1)] | None = None

    @property
    def has_examples(self) -> bool:
        return self.loss is None

    @property
    def code_file(self) -> Path | None:
        reference = self.features or self.loss or ""
        return None if is_object(reference) else Path(reference.rpartition(":")[0])

    def check_data(self, data: Data | None) -> None:
        if (self.loss is None) != (self.init is None):
            raise ScenarioError(
                "a loss needs its initial weights here, and features take none.", "model.init"
            )
        if self.features:
            super().check_data(data)
        elif data:
            raise ScenarioError("a plain loss brings its own data. Remove it.", "data")
