"""The exponential and the hyperbolic tangent on vectors. Both pass NaN on."""

import math
from typing import Any

import numpy as np

from dropsde.simd.kernel import inline
from dropsde.simd.polynomial import polynomial
from dropsde.simd.vector import power_of_two, rounded, where

# log 2 in two parts, of which the first has so few digits that its multiples are exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.693359375, -2.1219444005469057e-4
_expm1_over_argument = polynomial(lambda x: np.expm1(x) / x, -0.35, 0.35)


@inline
def _split(x: Any) -> tuple[Any, Any]:
    """Return a power of two and a small number, such that exp(x) = power * (1 + small)."""
    doublings = rounded(x * (1 / math.log(2)))
    rest = x - doublings * _LOG_2_HIGH - doublings * _LOG_2_LOW
    return power_of_two(doublings), rest * _expm1_over_argument(rest)


@inline
def exp(x: Any) -> Any:
    """Return exp(x) for x up to 80. Below -60 it is 0, since subnormal numbers are slow."""
    power, small = _split(x)
    return where(x < -60, 0, power * small + power)


@inline
def tanh(x: Any) -> Any:
    """Return tanh(x), with its full relative precision near 0."""
    power, small = _split(where(x > 20, 40, where(x < -20, -40, x + x)))
    grown = power * small + (power - 1)
    return grown / (grown + 2)
