"""Means over replicas, with their intervals."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import xarray as xr
from scipy import special

from dropsde.scenario.measurements import UNBOUNDED, Limits

CONFIDENCE = 0.95
_RESAMPLES = 2000
# Resampled means stay within the range of the values, which for fewer is itself too narrow. For
# more, resampling takes much memory and gives the same. Both get Student's interval.
_RESAMPLED_COUNTS = range(6, 1001)
_VALUES_AT_ONCE = 2**22

Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)
# Takes samples as rows, and returns the lower and the upper ends of their means' intervals.
Ends = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Estimate(NamedTuple):
    """A mean with the ends of its interval, which are NaN if it has none."""

    mean: float
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def at(cls, estimates: xr.Dataset, at: tuple[int, ...] = ()) -> Self:
        return cls(*(float(estimates[part].values[at]) for part in cls._fields))

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def value(self) -> str:
        return self._rounded(self.mean)

    @property
    def ends(self) -> str:
        return f"{self._rounded(self.low)} to {self._rounded(self.high)}"

    def __str__(self) -> str:
        """Write it as 0.81 (0.72 to 0.90)."""
        return f"{self.value} ({self.ends})" if self.low < self.high else self.value

    def times(self, factor: float, plus: float = 0) -> Self:
        mean, *ends = (factor * part + plus for part in self)
        return type(self)(mean, *sorted(ends))

    def beside(self, change: Self) -> str:
        """Write the value with the digits to show a paired change, which may be known better."""
        is_finer = change._error < self._error
        return (change.times(1, plus=self.mean - change.mean) if is_finer else self).value

    def as_percent(self) -> str:
        own = self.times(100)
        ends = own.ends.replace(" to", "% to")
        return f"{own.value}% ({ends}%)" if self.low < self.high else f"{own.value}%"

    @property
    def _error(self) -> float:
        return min(self.mean - self.low, self.high - self.mean)

    def _rounded(self, number: float) -> str:
        """Keep the error's first digit, and its second too if the first is below 3."""
        if not math.isfinite(number):
            return "-" if math.isnan(number) else f"{number}".replace("inf", "infinity")
        if abs(number) < 1e-9 * self._error < math.inf:  # Nothing but rounding is left of it.
            return "0"
        if not 1e-6 * abs(number) < self._error < math.inf or not number:
            return f"{number:.3g}"
        magnitude = math.floor(math.log10(abs(number)))
        digits = 1 + magnitude - math.floor(math.log10(self._error / 3))
        # The far ends of a lopsided interval keep their size, and need no more digits.
        if self.low > 0 and self.high > 3 * self.low:
            digits = 2 if number == self.mean else max(1, min(2, digits))
        if digits < 1:
            return f"{number:.1g}" if -5 < magnitude < 0 or magnitude < -4 else f"{number:.0f}"
        if not -5 < magnitude < 6:
            return f"{number:.{digits - 1}e}"
        places = digits - 1 - magnitude
        return f"{round(number, places):.{max(0, places)}f}"


def healthy(runs: xr.Dataset, name: str) -> xr.DataArray:
    """Return a variable with diverged replicas blanked from their start.

    Where most replicas of a cell diverged, all are blanked. The rest are the lucky ones, and their
    mean would flatter the cell.
    """
    diverged = runs["diverged"]
    if not diverged.values.any():
        return runs[name]
    return runs[name].where(~(diverged | mostly_diverged(runs)))


def mostly_diverged(runs: xr.Dataset) -> xr.DataArray:
    """Tell in which cells more than half of the replicas diverged."""
    diverged = runs["diverged"]
    return diverged.mean("replica") > 0.5 if "replica" in diverged.dims else diverged


def final(values: Labelled) -> Labelled:
    """Return the values at each cell's own last snapshot."""
    return values.isel(snapshot=values["time"].count("snapshot") - 1)


def interval(values: xr.DataArray, skewed: bool = False, limits: Limits = UNBOUNDED) -> xr.Dataset:
    """Return `mean`, `low` and `high` over the replicas that are not NaN.

    A `skewed` quantity is positive and may span decades, as a loss does. Its interval stays above
    zero, so that it can be drawn on a logarithmic axis. An interval is cut off at the `limits` of
    the quantity, unless a value itself lies beyond them, as a user's own loss may.
    """

    def ends(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = _skewed(samples) if skewed else _resampled(samples)
        least, greatest = limits
        return (
            np.where(samples.min(-1) < least, low, np.maximum(low, least)),
            np.where(samples.max(-1) > greatest, high, np.minimum(high, greatest)),
        )

    return _over_replicas(values, ends)


def student_interval(values: xr.DataArray, comparisons: int = 1) -> xr.Dataset:
    """Return Student's interval, which suits paired differences.

    So many `comparisons` all hold at once in 95% of runs, however they depend on each other,
    by Bonferroni's inequality.
    """
    return _over_replicas(values, partial(_student, comparisons=comparisons))


def student_ends(sample: np.ndarray, comparisons: int = 1) -> tuple[float, float, float]:
    """Return the same mean and interval for one plain sample, which is far quicker."""
    sample = sample[np.isfinite(sample)].astype(float)
    if len(sample) < 2:
        return float(sample[0]) if len(sample) else math.nan, math.nan, math.nan
    low, high = _student(sample, comparisons)
    return float(sample.mean()), float(low), float(high)


def named(**estimates: xr.Dataset) -> xr.Dataset:
    """Put intervals side by side, as `name`, `name_low` and `name_high`."""
    parts = {"mean": "", "low": "_low", "high": "_high"}
    return xr.Dataset(
        {
            name + suffix: each[part].drop_vars("time", errors="ignore")
            for name, each in estimates.items()
            for part, suffix in parts.items()
        }
    )


def quantile(freedom: Any, comparisons: int = 1) -> Any:
    """Return the half-width of an interval in standard errors."""
    return -special.stdtrit(freedom, (1 - CONFIDENCE) / 2 / max(1, comparisons))


def _over_replicas(values: xr.DataArray, ends: Ends) -> xr.Dataset:
    values = values.transpose(..., "replica")
    columns = values.values.reshape(-1, values.shape[-1]).astype(float)
    valid = np.isfinite(columns)
    counts = valid.sum(-1)
    estimates = np.full((3, len(columns)), np.nan)
    for count in np.unique(counts[counts > 0]).tolist():
        chosen = np.flatnonzero(counts == count)
        for some in np.array_split(chosen, math.ceil(len(chosen) * _RESAMPLES / _VALUES_AT_ONCE)):
            samples = columns[some][valid[some]].reshape(-1, count)
            estimates[0, some] = samples.mean(-1)
            if count > 1:
                estimates[1:, some] = ends(samples)
    parts = zip(("mean", "low", "high"), estimates.reshape(3, *values.shape[:-1]), strict=True)
    labels = {name: each for name, each in values.coords.items() if "replica" not in each.dims}
    return xr.Dataset({name: (values.dims[:-1], part) for name, part in parts}, labels)


def _student(samples: np.ndarray, comparisons: int = 1) -> tuple[np.ndarray, np.ndarray]:
    count, mean = samples.shape[-1], samples.mean(-1)
    half_width = quantile(count - 1, comparisons) * samples.std(-1, ddof=1) / math.sqrt(count)
    return mean - half_width, mean + half_width


def _resampled(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the bootstrap's percentile interval.

    Plain percentiles are too narrow for a handful of replicas. They are widened to the quantile
    of Student's t (Hesterberg's expanded interval).
    """
    count, mean = samples.shape[-1], samples.mean(-1)
    if count not in _RESAMPLED_COUNTS:
        return _student(samples)
    tail = int(_RESAMPLES * special.ndtr(-quantile(count - 1) * math.sqrt(count / (count - 1))))
    means = np.sort(samples @ _resampling(count), axis=-1)
    return np.minimum(means[:, tail], mean), np.maximum(means[:, -1 - tail], mean)


def _skewed(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join two intervals of the mean's logarithm: the delta method's, and Cox's for a lognormal.

    A few replicas often lack the rare large value, and then the first alone ends too low.
    """
    low, high = _student(samples)
    positive = (samples >= 0).all(-1) & samples.any(-1)
    count, mean = samples.shape[-1], samples[positive].mean(-1)
    by_delta = high[positive] / mean - 1
    # How far below the mean a value lies hardly changes the mean, but would swell the variance.
    logarithms = np.log(np.maximum(samples[positive] / mean[:, None], 0.05))
    variance = logarithms.var(-1, ddof=1)
    middle = logarithms.mean(-1) + variance / 2
    by_cox = quantile(count - 1) * np.sqrt(variance / count + variance**2 / (2 * count - 2))
    low[positive] = mean * np.exp(np.minimum(-by_delta, middle - by_cox))
    high[positive] = mean * np.exp(np.maximum(by_delta, middle + by_cox))
    return low, high


@lru_cache(maxsize=4)
def _resampling(count: int) -> np.ndarray:
    """Return (value, resample) weights. They are fixed, so the same results give the same table."""
    draws = np.random.default_rng(count).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    return draws.T / count


T = TypeVar("T")


def spread_over(items: Sequence[T], most: int) -> list[T]:
    """At most `most` of the items, evenly spaced, with both ends among them."""
    if not items:
        return []
    return [items[k] for k in np.unique(np.linspace(0, len(items) - 1, most).round().astype(int))]
