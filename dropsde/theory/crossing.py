"""Where a ratio that rises from -1 to +1 with the noise's decay rate passes through 0.

All arrays are flat, and run from the slowest rate to the fastest.
"""

import math

import numpy as np

# Beyond this the ratio has saturated, and no longer says how far away its zero is.
_SATURATED = 0.95


def rise(rates: np.ndarray, values: np.ndarray) -> float:
    """Return the largest rate at which the values rise through 0, or NaN if they never do.

    For a single slow mode, artanh(value) is linear in log(rate), so that is what is interpolated.
    If both neighbours have saturated, the answer is NaN too.
    """
    known = np.isfinite(values)
    x, y = np.log(rates[known]), values[known]
    if not len(rises := np.flatnonzero((y[:-1] < 0) & (y[1:] >= 0))):
        return math.nan
    x, y = x[rises[-1] :][:2], y[rises[-1] :][:2]
    if (abs(y) > _SATURATED).all():
        return math.nan
    return math.exp(np.interp(0, np.arctanh(y.clip(-_SATURATED, _SATURATED)), x))


def slowest_possible(rates: np.ndarray, upper_ends: np.ndarray) -> float:
    """Return the lower end of the zero's interval, from the upper ends of the ratio's intervals.

    It is the largest rate at which the ratio is surely negative, or 0 if there is none.
    """
    if not np.isfinite(upper_ends).any():
        return math.nan
    if not (negative := np.flatnonzero(upper_ends < 0)).size:
        return 0.0
    return float(np.fmax(rise(rates, upper_ends), rates[negative[-1]]))


def fastest_possible(rates: np.ndarray, lower_ends: np.ndarray) -> float:
    """Return the upper end of that interval, by the same rule from the other side."""
    mirrored = slowest_possible(1 / rates[::-1], -lower_ends[::-1])
    return 1 / mirrored if mirrored else math.inf
