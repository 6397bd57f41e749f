"""What is recorded of a factorization U V'.

Each measurement returns (cell, replica) and then its named dimensions, or None if it does not
apply.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from dropsde.scenario.measurements import COMMON, NON_NEGATIVE, SHARE, Measurements, evenness

if TYPE_CHECKING:
    from torch import Tensor

    from dropsde.objectives.snapshot import Snapshot

MEASUREMENTS = Measurements(COMMON)
add = MEASUREMENTS.add


def _spectrum(snapshot: Snapshot) -> Tensor:
    """Return the singular values of U V' as (cell, replica, mode), largest first."""
    return snapshot.model.spectrum(snapshot.model.grams(snapshot.measured_weights))[
        ..., : snapshot.model.extents["mode"]
    ]


def _weighted(snapshot: Snapshot) -> tuple[Tensor, Tensor]:
    """Return the trace norm and each unit's share of R, both under the sampling frequencies."""
    left, right = grams = snapshot.model.grams(snapshot.measured_weights, weighted=True)
    return snapshot.model.spectrum(grams).sum(-1), (left * right).diagonal(dim1=-2, dim2=-1)


@add("left factor", "row", "unit")
def u(snapshot: Snapshot) -> Tensor | None:
    return snapshot.model.factors(snapshot.weights)[0] if "row" in snapshot.model.extents else None


@add("right factor", "column", "unit")
def v(snapshot: Snapshot) -> Tensor | None:
    return snapshot.model.factors(snapshot.weights)[1] if "row" in snapshot.model.extents else None


@add("singular values", "mode", limits=NON_NEGATIVE)
def singular_values(snapshot: Snapshot) -> Tensor:
    return snapshot.shared(_spectrum)


@add("target's singular values", "mode", evolves=False)
def target_singular_values(snapshot: Snapshot) -> Tensor | None:
    if not snapshot.model.settings.target:
        return None
    modes = snapshot.model.extents["mode"]
    return snapshot.for_all((snapshot.model.target[0].norm(dim=0).tolist() + [0.0] * modes)[:modes])


@add("population regularizer", limits=NON_NEGATIVE)
def population_regularizer(snapshot: Snapshot) -> Tensor:
    return snapshot.shared(_weighted)[1].sum(-1)


@add(r"induced regularizer $\Theta$", limits=NON_NEGATIVE)
def induced_regularizer(snapshot: Snapshot) -> Tensor:
    """Return the least population R that any factors with this product have."""
    return snapshot.shared(_weighted)[0].square() / snapshot.model.width


@add("trace norm", limits=NON_NEGATIVE)
def trace_norm(snapshot: Snapshot) -> Tensor:
    return snapshot.shared(_spectrum).sum(-1)


@add("weighted trace norm", limits=NON_NEGATIVE)
def weighted_trace_norm(snapshot: Snapshot) -> Tensor:
    return snapshot.shared(_weighted)[0]


@add("effective rank", limits=NON_NEGATIVE)
def effective_rank(snapshot: Snapshot) -> Tensor:
    """Return the exponential of the entropy of the singular values' shares."""
    shares = snapshot.shared(_spectrum) / snapshot.shared(_spectrum).sum(-1, keepdim=True)
    return (-shares.xlogy(shares)).sum(-1).exp()


@add("equalization of the columns", limits=SHARE)
def equalization(snapshot: Snapshot) -> Tensor:
    return evenness(snapshot.shared(_weighted)[1])


@add("training RMSE", limits=NON_NEGATIVE)
def rmse(snapshot: Snapshot) -> Tensor:
    return snapshot.training["loss"].sqrt()


@add(
    "test RMSE",
    meaning="the root mean square error on entries that training never saw",
    limits=NON_NEGATIVE,
)
def test_rmse(snapshot: Snapshot) -> Tensor | None:
    return snapshot.held_out["loss"].sqrt() if snapshot.held_out else None


@add("test minus training RMSE")
def rmse_gap(snapshot: Snapshot) -> Tensor | None:
    return (
        snapshot.held_out["loss"].sqrt() - snapshot.training["loss"].sqrt()
        if snapshot.held_out
        else None
    )


@add("recovery error", log_scale=True, limits=NON_NEGATIVE)
def recovery_error(snapshot: Snapshot) -> Tensor | None:
    """Return |U V' - M| / |M| in the Frobenius norm."""
    if not snapshot.model.settings.target:
        return None
    error = snapshot.model.squared_distance(
        *snapshot.model.factors(snapshot.measured_weights.double())
    )
    return error.sqrt() / snapshot.model.target[0].norm()


@add("largest row norm", limits=NON_NEGATIVE)
def largest_row_norm(snapshot: Snapshot) -> Tensor:
    return snapshot.model.table(snapshot.measured_weights).norm(dim=-1).amax(-1)


# Only completion samples single entries.
COMPLETION_MEASUREMENTS = Measurements(MEASUREMENTS)


@COMPLETION_MEASUREMENTS.add("least sampling probability", evolves=False)
def least_frequency(snapshot: Snapshot) -> Tensor:
    """Return the least probability p_a q_b with which an entry is sampled."""
    p, q = snapshot.model.frequencies
    return (p.amin((1, 2)) * q.amin((1, 2))).expand(snapshot.weights.shape[:2])
