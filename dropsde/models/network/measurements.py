"""What is recorded of a network.

Each measurement returns (cell, replica), or None if it does not apply.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from dropsde.scenario.measurements import (
    NON_NEGATIVE,
    ON_DATA,
    SHARE,
    Measurement,
    Measurements,
    dead_fraction,
    evenness,
)

if TYPE_CHECKING:
    from torch import Tensor

    from dropsde.objectives.measurements import Snapshot

MEASUREMENTS = Measurements(
    ON_DATA,
    path_norm=Measurement(
        "path norm", lambda at: at.model.path_norm(at.weights), limits=NON_NEGATIVE
    ),
    co_adaptation=Measurement(
        "co-adaptation", lambda at: evenness(at.training["energies"]), limits=SHARE
    ),
    dead_fraction=Measurement("dead fraction", dead_fraction, limits=SHARE),
    norm_product=Measurement(
        "product of the layers' norms", lambda at: at.model.norm_product(at.weights), evolves=False
    ),
)
add = MEASUREMENTS.add


def _input_rank(at: Snapshot) -> Tensor | None:
    """Return the rank of the training inputs, where the two-layer bound needs it."""
    rank = getattr(at.objective, "rank_for_bound", None)
    return rank() if rank else None


@add(r"Lemma 1's $\sqrt{\mathrm{width}\,R\,/\,n}$", limits=NON_NEGATIVE)
def rademacher_as_stated(at: Snapshot) -> Tensor | None:
    if not at.objective.cell.criterion.is_quadratic:
        return None
    return (at.model.width * at.training["unit_regularizer"] / at.objective.examples).sqrt()


@add("largest label", evolves=False)
def largest_label(at: Snapshot) -> Tensor | None:
    """Return the largest absolute target among the training and the test examples."""
    if not at.objective.cell.criterion.is_quadratic:
        return None
    parts = [part.targets for part in at.objective.sample.parts if part.targets.numel()]
    first, *others = (part.abs().amax((1, 2)) for part in parts)
    return (first.maximum(*others) if others else first).expand(at.weights.shape[:2])


@add("sum of the units' root mean square outputs", evolves=False)
def amplitude_sum(at: Snapshot) -> Tensor | None:
    return None if at.shared(_input_rank) is None else at.training["energies"].sqrt().sum(-1)


@add("norm of the whitened inputs", evolves=False)
def whitened_input_norm(at: Snapshot) -> Tensor | None:
    """Return the root of sum_i x_i' C^+ x_i, where C is the training inputs' second moment.

    That sum is the number of examples times the rank of C.
    """
    if (rank := at.shared(_input_rank)) is None:
        return None
    return (at.objective.examples * rank).sqrt().expand(at.weights.shape[:2])
