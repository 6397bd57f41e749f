"""Smooth functions on vectors, as polynomials that are exact to the element type's rounding."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import intrinsic
from numpy.polynomial import chebyshev

_NODES = 32


def coefficients(function: Callable[[Any], Any], low: float, high: float, bits: int) -> np.ndarray:
    """Return a polynomial that equals `function` on [low, high], for floats of so many bits.

    The coefficients are in rising powers of the argument, mapped onto [-1, 1].
    """
    middle, radius = (high + low) / 2, (high - low) / 2
    series = chebyshev.chebinterpolate(lambda z: function(middle + radius * z), _NODES - 1)
    # The interpolation's own rounding leaves float64 coefficients of a few eps.
    negligible = 2e-15 if bits == 64 else 3e-8
    return chebyshev.cheb2poly(series[: np.argmax(np.abs(series) < negligible)])


def polynomial(function: Callable[[Any], Any], low: float, high: float) -> Any:
    """Return a vector version of `function` on [low, high].

    The math library's version would run lane by lane.
    """
    middle, radius = (high + low) / 2, (high - low) / 2

    def evaluate(typing: Any, vector: Any) -> Any:
        series = coefficients(function, low, high, vector.dtype.bitwidth)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def constant(number: Any) -> Any:
                return values[0].type([float(number)] * vector.lanes)

            def multiply_add(first: Any, second: Any, addend: Any) -> Any:
                product = builder.fmul(first, second, flags=("contract",))
                return builder.fadd(product, addend, flags=("contract",))

            # Estrin's scheme: its chain of dependent operations is far shorter than Horner's.
            power = multiply_add(values[0], constant(1 / radius), constant(-middle / radius))
            terms = [constant(coefficient) for coefficient in series]
            while len(terms) > 1:
                terms = [
                    multiply_add(terms[k + 1], power, terms[k]) if k + 1 < len(terms) else terms[k]
                    for k in range(0, len(terms), 2)
                ]
                power = builder.fmul(power, power)
            return terms[0]

        return vector(vector), generate

    return intrinsic(evaluate)
