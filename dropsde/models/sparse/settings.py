"""Settings of sparse regression, and what is recorded of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from dropsde.errors import ScenarioError
from dropsde.scenario.measurements import COMMON, NON_NEGATIVE, Measurements
from dropsde.scenario.model import ModelSettings
from dropsde.scenario.settings import Count, Positive

if TYPE_CHECKING:
    from torch import Tensor

    from dropsde.objectives.snapshot import Snapshot

MEASUREMENTS = Measurements(COMMON)


@MEASUREMENTS.add("final $v_j^2$", "unit", evolves=False)
def coefficients(snapshot: Snapshot) -> Tensor:
    return snapshot.measured_weights.square()


@MEASUREMENTS.add("squared recovery error", log_scale=True, limits=NON_NEGATIVE)
def squared_recovery_error(snapshot: Snapshot) -> Tensor:
    """Return |v * v - the true weights|^2, which under Gaussian inputs is the test loss."""
    return snapshot.held_out["loss"]


class SparseRegression(ModelSettings):
    """`width` is the number of inputs, of which the first `support` have the true weight 1."""

    measurements = MEASUREMENTS
    headline = ("squared_recovery_error", "loss")

    support: Count = 5
    """So many inputs have the true weight 1, and the others 0."""
    samples: Count | None = None
    """The training examples of each replica. Left out, each step draws fresh ones."""
    init: Positive = 1.0
    """The initial value of every v_j."""

    @property
    def can_draw_examples(self) -> bool:
        return self.samples is None

    def check_samples(self, has_batch_size: bool) -> None:
        if self.samples is None:
            remedy = "Give it, or dynamics.batch_size for fresh examples at each step."
            raise ScenarioError(f"is missing. {remedy}", "model.samples")

    @model_validator(mode="after")
    def _support_fits(self) -> Self:
        if self.support > self.width:
            raise ScenarioError(f"cannot exceed the width, {self.width}. Lower it.", "support")
        return self
