"""Settings of the models that fit a matrix as U V', with the noise on the columns."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from dropsde.errors import ScenarioError
from dropsde.models.factorization.measurements import COMPLETION_MEASUREMENTS, MEASUREMENTS
from dropsde.scenario.data import Data, Ratings
from dropsde.scenario.model import ModelSettings
from dropsde.scenario.noise import Noise
from dropsde.scenario.settings import Count, Matrix, NonNegative, Positive, Settings

PositiveList = Annotated[tuple[Positive, ...], Field(min_length=1)]


class Target(Settings):
    """The matrix to fit: given entry by entry, or random with a given spectrum."""

    alternatives = ("matrix", "rank", "singular_values")
    displaces: ClassVar[dict[str, str]] = {"matrix": "shape"}

    matrix: Matrix | None = None
    """The matrix itself, row by row."""
    shape: tuple[Count, Count] | None = None
    """The numbers of rows and columns of a random matrix."""
    rank: Count | None = None
    """Its rank r, with singular values in the ratio r : ... : 2 : 1."""
    singular_values: PositiveList | None = None
    """Its singular values, in place of a rank."""

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of rows and columns, however the target is given."""
        return self.shape or (len(self.matrix or ()), len((self.matrix or [()])[0]))

    @model_validator(mode="after")
    def _shape_fits(self) -> Self:
        if (self.matrix is None) == (self.shape is None):
            raise ScenarioError("give a matrix, or a shape with rank or singular_values.", "shape")
        if (self.rank or len(self.singular_values or ())) > min(self.size):
            key = "rank" if self.rank else "singular_values"
            raise ScenarioError(f"this shape allows a rank of at most {min(self.size)}.", key)
        return self


class FactorInit(Settings):
    """The initial factors: random, or given entry by entry."""

    displaces: ClassVar[dict[str, str]] = {"std": "u v", "u": "std", "v": "std"}

    std: Positive | None = None
    """The standard deviation of the initial factors. By default it is sqrt(2 / rows)."""
    u: Matrix | None = None
    """The initial left factor, with a column for each unit."""
    v: Matrix | None = None
    """The initial right factor, with a column for each unit."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.u is None) != (self.v is None) or (self.u and self.std):
            raise ScenarioError("give std, or both u and v.")
        return self


class Sampling(Settings):
    """Weights of the rows and columns: given outright, or falling as position^-skew."""

    skew: Annotated[NonNegative, Field(le=10)] = 0.0
    """Rows and columns are drawn with weights that fall as position to the power -skew."""
    rows: PositiveList | None = None
    """The weights with which the rows are drawn."""
    columns: PositiveList | None = None
    """The weights with which the columns are drawn."""


class Factorization(ModelSettings):
    """The settings that sensing and completion share."""

    measurements = MEASUREMENTS

    target: Target | None = None
    """The matrix to fit, which is the same in all replicas."""
    init: FactorInit = FactorInit()
    """The initial factors."""
    samples: Count | None = None
    """The measurements or entries of each replica. Left out, the loss is the population's."""
    label_noise: NonNegative = 0.0
    """The standard deviation of a fixed error on each sample."""

    @property
    def has_examples(self) -> bool:
        return self.target is None or self.samples is not None

    @property
    def can_draw_examples(self) -> bool:
        return not self.has_examples

    def check_shape(self, shape: tuple[int, int]) -> None:
        """Raise a `ScenarioError` unless any given initial factors fit a matrix of this shape."""
        for key, factor, rows in zip("uv", (self.init.u, self.init.v), shape, strict=True):
            if factor and (len(factor), len(factor[0])) != (rows, self.width):
                problem = f"is {len(factor)} x {len(factor[0])}. Give {rows} rows of {self.width}"
                raise ScenarioError(f"{problem}, one column per unit.", f"model.init.{key}")

    def check_data(self, data: Data | None) -> None:
        if self.target:
            super().check_data(data)
            self.check_shape(self.target.size)
        elif self.label_noise:
            raise ScenarioError(
                "applies only to a synthetic target. Remove it.", "model.label_noise"
            )

    def check_samples(self, has_batch_size: bool) -> None:
        if self.label_noise and self.samples is None:
            problem = "only samples can be noisy. Set model.samples, or dynamics.batch_size."
            raise ScenarioError(problem, "model.label_noise")


class MatrixSensing(Factorization):
    """Two factors U and V fit a matrix from Gaussian measurements of it."""

    headline = ("regularizer", "induced_regularizer", "loss", "recovery_error")

    target: Target
    """The matrix to fit, which is the same in all replicas."""


class MatrixCompletion(Factorization):
    """Two factors U and V fit a matrix from some of its entries."""

    measurements = COMPLETION_MEASUREMENTS
    headline = ("test_rmse", "rmse", "regularizer", "induced_regularizer")

    sampling: Sampling = Sampling()
    """How often each row and each column is drawn."""

    def idle_keys(self, data: Data | None, noises: Iterable[Noise]) -> dict[str, str]:
        if self.sampling.rows and self.sampling.columns:
            return {"sampling.skew": "both rows and columns have their weights. Remove it."}
        return {}

    def check_data(self, data: Data | None) -> None:
        super().check_data(data)
        if self.target is None:
            if not isinstance(data, Ratings):
                remedy = "Add data: {kind: ratings, path: FILE}, or a synthetic model.target."
                raise ScenarioError(f"matrix_completion needs ratings. {remedy}", "data")
            if self.samples or self.sampling != Sampling():
                key = "model.samples" if self.samples else "model.sampling"
                raise ScenarioError("applies only to a synthetic target. Remove it.", key)
            return
        for key, count in zip(("rows", "columns"), self.target.size, strict=True):
            if (weights := getattr(self.sampling, key)) and len(weights) != count:
                problem = f"has {len(weights)} weights. Give {count}."
                raise ScenarioError(problem, f"model.sampling.{key}")
