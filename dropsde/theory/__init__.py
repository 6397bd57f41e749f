"""Closed forms: pure functions. The names in `__all__` are public."""

from dropsde.theory.bounds import Bound, completion_bound
from dropsde.theory.factorization import equalized_factors, optimal_spectrum, shrinkage_optimum

__all__ = [
    "Bound",
    "completion_bound",
    "equalized_factors",
    "optimal_spectrum",
    "shrinkage_optimum",
]
