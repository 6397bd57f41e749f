"""Means over replicas, with their 95% intervals.

Replicas are independent, so each function treats them as a plain sample. NaN stands for a replica
that has no value, and is left out.
"""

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
# The numbers of replicas that are bootstrapped. All others get Student's interval. With fewer, the
# bootstrap is too narrow, since a resampled mean never leaves the range of the values. With more,
# it takes much memory and gives the same.
_BOOTSTRAPPED_COUNTS = range(6, 1001)
# The most resampled means that are held in memory at once.
_VALUES_AT_ONCE = 2**22

Item = TypeVar("Item")
Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)
# Takes samples as (sample, replica), and returns the low and high ends of their means' intervals.
Ends = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Estimate(NamedTuple):
    """A mean with the ends of its interval, which are NaN if it has none.

    As text, it has only the digits that its interval supports.
    """

    mean: float
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def at(cls, estimates: xr.Dataset, at: tuple[int, ...] = ()) -> Self:
        """Pick one estimate from a dataset of `mean`, `low` and `high`."""
        return cls(*(float(estimates[part].values[at]) for part in cls._fields))

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def value(self) -> str:
        """The mean alone, rounded."""
        return self._rounded(self.mean)

    @property
    def ends(self) -> str:
        """The interval alone, as in "0.72 to 0.90"."""
        return f"{self._rounded(self.low)} to {self._rounded(self.high)}"

    def __str__(self) -> str:
        """Write it as 0.81 (0.72 to 0.90)."""
        return f"{self.value} ({self.ends})" if self.low < self.high else self.value

    def times(self, factor: float, plus: float = 0) -> Self:
        """Return the estimate of `factor` times this quantity, `plus` a constant."""
        mean, *ends = (factor * part + plus for part in self)
        return type(self)(mean, *sorted(ends))

    def beside(self, change: Self) -> str:
        """Write the mean with the digits to show a paired `change`, which may be known better."""
        # A level that all replicas share has no error from which to take its digits.
        is_exact = self._error <= 1e-6 * abs(self.mean) < change._error
        is_finer = is_exact or change._error < self._error
        return (change.times(1, plus=self.mean - change.mean) if is_finer else self).value

    def as_percent(self) -> str:
        """Write a share as in "20% (10% to 30%)"."""
        percent = self.times(100)
        ends = percent.ends.replace(" to", "% to")
        return f"{percent.value}% ({ends}%)" if self.low < self.high else f"{percent.value}%"

    @property
    def _error(self) -> float:
        return min(self.mean - self.low, self.high - self.mean)

    def _rounded(self, number: float) -> str:
        """Round a number to the error's first digit, or to its second if the first is below 3."""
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
    """Return a variable with NaN at every snapshot of the replicas that diverged.

    Where most replicas of a cell diverged, all of them become NaN. The rest are the lucky ones, and
    their mean would flatter the cell.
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
    """Return `mean`, `low` and `high` over the replicas, with the other dimensions of `values`.

    The interval is a bootstrap's. A `skewed` quantity is positive and may span decades, as a loss
    does. Its interval is made on the logarithm, and so stays above zero. An interval is cut off at
    the `limits` of the quantity, unless a value itself lies beyond them, as a user's own loss may.
    """

    def ends(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = _skewed(samples) if skewed else _bootstrap(samples)
        least, greatest = limits
        return (
            np.where(samples.min(-1) < least, low, np.maximum(low, least)),
            np.where(samples.max(-1) > greatest, high, np.minimum(high, greatest)),
        )

    return _over_replicas(values, ends)


def student_interval(values: xr.DataArray, comparisons: int = 1) -> xr.Dataset:
    """Return `mean`, `low` and `high` by Student's t, which suits paired differences.

    The intervals are widened so that a number of `comparisons` all hold at once in 95% of runs,
    however they depend on each other (Bonferroni's inequality).
    """
    return _over_replicas(values, partial(_student, comparisons=comparisons))


def student_ends(sample: np.ndarray, comparisons: int = 1) -> tuple[float, float, float]:
    """Return what `student_interval` gives, for one plain array (replica,). It is far quicker."""
    sample = sample[np.isfinite(sample)].astype(float)
    if len(sample) < 2:
        return float(sample[0]) if len(sample) else math.nan, math.nan, math.nan
    low, high = _student(sample, comparisons)
    return float(sample.mean()), float(low), float(high)


def named(**estimates: xr.Dataset) -> xr.Dataset:
    """Gather several estimates in one dataset, each as `name`, `name_low` and `name_high`."""
    parts = {"mean": "", "low": "_low", "high": "_high"}
    return xr.Dataset(
        {
            name + suffix: estimate[part].drop_vars("time", errors="ignore")
            for name, estimate in estimates.items()
            for part, suffix in parts.items()
        }
    )


def quantile(freedom: Any, comparisons: int = 1) -> Any:
    """Return an interval's half-width in standard errors, for so many degrees of `freedom`."""
    return -special.stdtrit(freedom, (1 - CONFIDENCE) / 2 / max(1, comparisons))


def _over_replicas(values: xr.DataArray, ends: Ends) -> xr.Dataset:
    """Average over the finite replicas, and get the interval's ends from the function `ends`.

    Entries with the same number of finite replicas are treated together, as one array.
    """
    values = values.transpose(..., "replica")
    columns = values.values.reshape(-1, values.shape[-1]).astype(float)
    valid = np.isfinite(columns)
    counts = valid.sum(-1)
    estimates = np.full((3, len(columns)), np.nan)
    for count in np.unique(counts[counts > 0]).tolist():
        with_this_count = np.flatnonzero(counts == count)
        for rows in np.array_split(
            with_this_count, math.ceil(len(with_this_count) * _RESAMPLES / _VALUES_AT_ONCE)
        ):
            samples = columns[rows][valid[rows]].reshape(-1, count)
            estimates[0, rows] = samples.mean(-1)
            if count > 1:
                estimates[1:, rows] = ends(samples)
    parts = zip(("mean", "low", "high"), estimates.reshape(3, *values.shape[:-1]), strict=True)
    labels = {name: coord for name, coord in values.coords.items() if "replica" not in coord.dims}
    return xr.Dataset({name: (values.dims[:-1], part) for name, part in parts}, labels)


def _student(samples: np.ndarray, comparisons: int = 1) -> tuple[np.ndarray, np.ndarray]:
    count, mean = samples.shape[-1], samples.mean(-1)
    half_width = quantile(count - 1, comparisons) * samples.std(-1, ddof=1) / math.sqrt(count)
    return mean - half_width, mean + half_width


def _bootstrap(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the bootstrap's percentile interval.

    Plain percentiles are too narrow for a handful of replicas. They are widened to the quantile
    of Student's t (Hesterberg's expanded interval).
    """
    count, mean = samples.shape[-1], samples.mean(-1)
    if count not in _BOOTSTRAPPED_COUNTS:
        return _student(samples)
    tail = int(_RESAMPLES * special.ndtr(-quantile(count - 1) * math.sqrt(count / (count - 1))))
    means = np.sort(samples @ _bootstrap_weights(count), axis=-1)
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
def _bootstrap_weights(count: int) -> np.ndarray:
    """Return the weight of each value in each resample, as (value, resample).

    They are seeded, so that the same results always give the same table.
    """
    draws = np.random.default_rng(count).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    return draws.T / count


def spread_over(items: Sequence[Item], most: int) -> list[Item]:
    """Pick at `most` so many of the items, evenly spaced, with the first and the last among them.

    This samples a sweep that is too large to check or to draw whole.
    """
    if not items:
        return []
    return [items[k] for k in np.unique(np.linspace(0, len(items) - 1, most).round().astype(int))]
