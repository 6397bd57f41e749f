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

    from dropsde.objectives.snapshot import Snapshot

MEASUREMENTS = Measurements(
    ON_DATA,
    path_norm=Measurement(
        "path norm",
        lambda snapshot: snapshot.model.path_norm(snapshot.measured_tensors),
        limits=NON_NEGATIVE,
    ),
    co_adaptation=Measurement(
        "co-adaptation", lambda snapshot: evenness(snapshot.training["energies"]), limits=SHARE
    ),
    dead_fraction=Measurement("dead fraction", dead_fraction, limits=SHARE),
    norm_product=Measurement(
        "product of the layers' norms",
        lambda snapshot: snapshot.model.norm_product(snapshot.measured_tensors),
        evolves=False,
    ),
)
add = MEASUREMENTS.add


def _input_rank(snapshot: Snapshot) -> Tensor | None:
    """Return the rank of the training inputs, where the two-layer bound needs it."""
    rank = getattr(snapshot.objective, "rank_for_bound", None)
    return rank() if rank else None


@add(r"Lemma 1's $\sqrt{\mathrm{width}\,R\,/\,n}$", limits=NON_NEGATIVE)
def rademacher_as_stated(snapshot: Snapshot) -> Tensor | None:
    if not (snapshot.objective.cell.criterion.is_quadratic and snapshot.has_training_set):
        return None
    return (
        snapshot.model.width * snapshot.training["unit_regularizer"] / snapshot.objective.examples
    ).sqrt()


@add("largest label", evolves=False)
def largest_label(snapshot: Snapshot) -> Tensor | None:
    """Return the largest absolute target among the training and the test examples."""
    if not (snapshot.objective.cell.criterion.is_quadratic and snapshot.has_training_set):
        return None
    parts = [part.targets for part in snapshot.objective.sample.parts if part.targets.numel()]
    first, *others = (part.abs().amax((1, 2)) for part in parts)
    return (first.maximum(*others) if others else first).expand(snapshot.weights.shape[:2])


@add("sum of the units' root mean square outputs", evolves=False)
def amplitude_sum(snapshot: Snapshot) -> Tensor | None:
    return (
        None
        if snapshot.shared(_input_rank) is None
        else snapshot.training["energies"].sqrt().sum(-1)
    )


@add("norm of the whitened inputs", evolves=False)
def whitened_input_norm(snapshot: Snapshot) -> Tensor | None:
    """Return the root of sum_i x_i' C^+ x_i, where C is the training inputs' second moment.

    That sum is the number of examples times the rank of C.
    """
    if (rank := snapshot.shared(_input_rank)) is None:
        return None
    return (snapshot.objective.examples * rank).sqrt().expand(snapshot.weights.shape[:2])
