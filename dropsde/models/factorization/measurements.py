"""What is recorded of a factorization U V'.

Each measurement returns (cell, replica) and then its named dimensions, or None if it does not
apply.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from dropsde.scenario.measurements import COMMON, NON_NEGATIVE, SHARE, Measurements, evenness

if TYPE_CHECKING:
    from torch import Tensor

    from dropsde.objectives.measurements import Snapshot

MEASUREMENTS = Measurements(COMMON)
add = MEASUREMENTS.add


def _spectrum(at: Snapshot) -> Tensor:
    """Return the singular values of U V' as (cell, replica, mode), largest first."""
    return at.model.spectrum(at.model.grams(at.weights))[..., : at.model.extents["mode"]]


def _weighted(at: Snapshot) -> tuple[Tensor, Tensor]:
    """Return the trace norm and each unit's share of R, both under the sampling frequencies."""
    left, right = grams = at.model.grams(at.weights, weighted=True)
    return at.model.spectrum(grams).sum(-1), (left * right).diagonal(dim1=-2, dim2=-1)


@add("left factor", "row", "unit")
def u(at: Snapshot) -> Tensor | None:
    return at.model.factors(at.weights)[0] if "row" in at.model.extents else None


@add("right factor", "column", "unit")
def v(at: Snapshot) -> Tensor | None:
    return at.model.factors(at.weights)[1] if "row" in at.model.extents else None


@add("singular values", "mode", limits=NON_NEGATIVE)
def singular_values(at: Snapshot) -> Tensor:
    return at.shared(_spectrum)


@add("target's singular values", "mode", evolves=False)
def target_singular_values(at: Snapshot) -> Tensor | None:
    if not at.model.settings.target:
        return None
    modes = at.model.extents["mode"]
    return at.for_all((at.model.target[0].norm(dim=0).tolist() + [0.0] * modes)[:modes])


@add("population regularizer", limits=NON_NEGATIVE)
def population_regularizer(at: Snapshot) -> Tensor:
    return at.shared(_weighted)[1].sum(-1)


@add(r"induced regularizer $\Theta$", limits=NON_NEGATIVE)
def induced_regularizer(at: Snapshot) -> Tensor:
    """Return the least population R that any factors with this product have."""
    return at.shared(_weighted)[0].square() / at.model.width


@add("trace norm", limits=NON_NEGATIVE)
def trace_norm(at: Snapshot) -> Tensor:
    return at.shared(_spectrum).sum(-1)


@add("weighted trace norm", limits=NON_NEGATIVE)
def weighted_trace_norm(at: Snapshot) -> Tensor:
    return at.shared(_weighted)[0]


@add("effective rank", limits=NON_NEGATIVE)
def effective_rank(at: Snapshot) -> Tensor:
    """Return the exponential of the entropy of the singular values' shares."""
    shares = at.shared(_spectrum) / at.shared(_spectrum).sum(-1, keepdim=True)
    return (-shares.xlogy(shares)).sum(-1).exp()


@add("equalization of the columns", limits=SHARE)
def equalization(at: Snapshot) -> Tensor:
    return evenness(at.shared(_weighted)[1])


@add("training RMSE", limits=NON_NEGATIVE)
def rmse(at: Snapshot) -> Tensor:
    return at.training["loss"].sqrt()


@add(
    "test RMSE",
    meaning="the root mean square error on entries that training never saw",
    limits=NON_NEGATIVE,
)
def test_rmse(at: Snapshot) -> Tensor | None:
    return at.held_out["loss"].sqrt() if at.held_out else None


@add("test minus training RMSE")
def rmse_gap(at: Snapshot) -> Tensor | None:
    return at.held_out["loss"].sqrt() - at.training["loss"].sqrt() if at.held_out else None


@add("recovery error", log_scale=True, limits=NON_NEGATIVE)
def recovery_error(at: Snapshot) -> Tensor | None:
    """Return |U V' - M| / |M| in the Frobenius norm."""
    if not at.model.settings.target:
        return None
    error = at.model.squared_distance(*at.model.factors(at.weights.double()))
    return error.sqrt() / at.model.target[0].norm()


@add("largest row norm", limits=NON_NEGATIVE)
def largest_row_norm(at: Snapshot) -> Tensor:
    return at.model.table(at.weights).norm(dim=-1).amax(-1)


# Only completion samples single entries.
COMPLETION_MEASUREMENTS = Measurements(MEASUREMENTS)


@COMPLETION_MEASUREMENTS.add("least sampling probability", evolves=False)
def least_frequency(at: Snapshot) -> Tensor:
    """Return the least probability p_a q_b with which an entry is sampled."""
    p, q = at.model.frequencies
    return (p.amin((1, 2)) * q.amin((1, 2))).expand(at.weights.shape[:2])
