"""What is recorded of a student.

Each measurement returns (cell, replica) and then its named dimensions, or None if it does not
apply.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from dropsde.scenario.measurements import (
    COMMON,
    NON_NEGATIVE,
    SHARE,
    Measurement,
    Measurements,
    dead_fraction,
)

if TYPE_CHECKING:
    from torch import Tensor

    from dropsde.objectives.snapshot import Snapshot

MEASUREMENTS = Measurements(
    COMMON, dead_fraction=Measurement("dead fraction", dead_fraction, limits=SHARE)
)
add = MEASUREMENTS.add
# The final weights are among `weights` already, so only `record.weights: every` adds this.
MEASUREMENTS["parameters"] = replace(
    COMMON["parameters"],
    compute=lambda snapshot: (
        snapshot.weights if snapshot.objective.cell.record.weights == "every" else None
    ),
)


def _against_teacher(snapshot: Snapshot) -> tuple[Tensor, Tensor, Tensor]:
    """Return each unit's norm, its cosine with the nearest teacher ray, and that ray's number."""
    norms, directions = snapshot.model.directions(snapshot.weights)
    return norms, *(directions @ snapshot.model.rays.mT).max(-1)


@add("student weights", "unit", "dim")
def weights(snapshot: Snapshot) -> Tensor:
    return snapshot.model.units(snapshot.weights)


@add("noise", "unit")
def eta(snapshot: Snapshot) -> Tensor | None:
    """Return the noise on the units in the step that starts here: the first example's, if
    several.
    """
    if not snapshot.scales_units:
        return None
    noise = snapshot.eta[0] if snapshot.eta else None
    return snapshot.for_all([0.0] * snapshot.model.width) if noise is None else noise[:, :, 0]


@add("teacher weights", "teacher", "dim", evolves=False)
def teacher_weights(snapshot: Snapshot) -> Tensor:
    return snapshot.for_all(snapshot.model.teacher)


@add(
    "spread of norms (std / mean)",
    meaning="the standard deviation of the units' norms over their mean, so 0 means that all "
    "units are equally long",
    when_low=("the units' weights", "equal"),
    limits=NON_NEGATIVE,
)
def norm_spread(snapshot: Snapshot) -> Tensor:
    norms = snapshot.shared(_against_teacher)[0]
    return norms.std(-1, correction=0) / norms.mean(-1)


@add("angle to the teacher (degrees)", limits=(0, 180))
def teacher_angle(snapshot: Snapshot) -> Tensor:
    """Return the mean angle between a unit and its nearest teacher ray.

    The mean is weighted by the norms, because the direction of a vanishing unit does not matter.
    """
    norms, cosines, _ = snapshot.shared(_against_teacher)
    return (norms * cosines.clamp(-1, 1).acos().rad2deg()).sum(-1) / norms.sum(-1)


@add("units per teacher", "teacher", limits=NON_NEGATIVE)
def units_per_teacher(snapshot: Snapshot) -> Tensor:
    """Count the non-zero units that are nearest to each of the teacher's rays."""
    norms, _, nearest = snapshot.shared(_against_teacher)
    counts = norms.new_zeros((*norms.shape[:-1], len(snapshot.model.teacher)))
    return counts.scatter_add_(-1, nearest, (norms > 0).double())


@add("relative displacement", log_scale=True, limits=NON_NEGATIVE)
def displacement(snapshot: Snapshot) -> Tensor:
    return (snapshot.weights - snapshot.model.start).norm(dim=-1) / snapshot.model.start.norm(
        dim=-1
    )


@add("sum of the units' root mean square outputs", evolves=False)
def amplitude_sum(snapshot: Snapshot) -> Tensor | None:
    """Return sum_i |a_i| |w_i| / sqrt(2), which the two-layer bound needs."""
    if not snapshot.has_training_set:
        return None
    norms = snapshot.model.units(snapshot.measured_weights).norm(dim=-1)
    return (norms * snapshot.model.gains.abs()).sum(-1) / 2**0.5


@add("norm of the whitened inputs", evolves=False)
def whitened_input_norm(snapshot: Snapshot) -> Tensor | None:
    """Return the training inputs' Frobenius norm. Standard Gaussian inputs are white already."""
    if not snapshot.has_training_set:
        return None
    return (
        snapshot.objective.sample.train.inputs.flatten(1)
        .norm(dim=1)
        .expand(snapshot.weights.shape[:2])
    )
