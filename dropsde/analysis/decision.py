"""The one rule by which a verdict raises an alarm, says "ok", or cannot tell.

A verdict examines departures, which are 0 where all is as it should be. It raises an alarm if an
interval lies wholly beyond the `tolerance`. Those intervals hold all at once, so a sound run gets
a false alarm at most 5 times in 100, however many cells it has. Without an alarm it says "ok" only
if the run has the power to: each 95% interval must lie within the `resolution`.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeVar

import numpy as np
import xarray as xr

from dropsde.results.statistics import Estimate, quantile
from dropsde.results.verdicts import Mark, Verdict
from dropsde.scenario.sweep import Index

Ends = TypeVar("Ends", np.ndarray, xr.DataArray)


def lies_beyond(low: Ends, high: Ends, tolerance: float) -> Ends:
    """Tell which intervals lie wholly outside the range from -tolerance to +tolerance."""
    return (low > tolerance) | (high < -tolerance)


@dataclass(frozen=True)
class Decision:
    """Some departures, each with its standard `error` and degrees of `freedom`, and their limits.

    `mean` is NaN where nothing is judged, and `error` where one replica gives no error. Where
    `can_agree` is false, a departure may raise an alarm but never counts as "ok".
    """

    mean: xr.DataArray
    error: xr.DataArray
    freedom: xr.DataArray | float
    tolerance: float
    resolution: float
    can_agree: xr.DataArray | bool = True

    @classmethod
    def over_replicas(
        cls,
        departures: xr.DataArray,
        tolerance: float,
        resolution: float,
        certain: xr.DataArray | bool = False,
    ) -> Self:
        """Decide from each replica's departure. Where `certain`, a lone replica needs no error."""
        count = departures.count("replica")
        mean = departures.sum("replica") / count.where(count > 0)
        freedom = (count - 1).where(count > 1)
        error = (((departures - mean) ** 2).sum("replica") / freedom / count) ** 0.5
        error = error.where(~((count == 1) & certain), 0)
        return cls(mean, error, freedom.fillna(1), tolerance, resolution)

    @classmethod
    def exact(cls, departures: xr.DataArray, tolerance: float) -> Self:
        """Decide from departures that have no sampling error, and so can always be told."""
        return cls(departures, xr.zeros_like(departures), math.inf, tolerance, tolerance)

    def verdict(
        self, title: str, alarm_mark: Mark, *, alarm: str, ok: str, undecided: str = "Cannot tell."
    ) -> Verdict:
        """Return the verdict, with the one of the three texts that applies."""
        if self.alarm:
            return Verdict(alarm_mark, title, alarm)
        if not self.agrees:
            return Verdict(Mark.CANNOT_TELL, title, undecided)
        return Verdict(Mark.OK, title, ok)

    @cached_property
    def distinct(self) -> int:
        """The number of departures. Cells that repeat one run count once."""
        return len(np.unique(self.mean.values[self.mean.notnull().values]))

    @cached_property
    def beyond(self) -> xr.DataArray:
        """Where a departure raises an alarm."""
        half_width = self._half_width(self.distinct)
        return lies_beyond(self.mean - half_width, self.mean + half_width, self.tolerance)

    @cached_property
    def resolved(self) -> xr.DataArray:
        """Where a departure is known to be small."""
        return ~self.beyond & (self._far_end <= self.resolution) & self.can_agree

    @property
    def alarm(self) -> bool:
        return bool(self.beyond.any())

    @property
    def agrees(self) -> bool:
        """Whether every departure that is judged is known to be small."""
        return bool((self.resolved | self.mean.isnull()).all())

    @cached_property
    def worst(self) -> Index:
        """The index of the largest alarm, or else of the interval that reaches furthest."""
        size = abs(self.mean).where(self.beyond) if self.alarm else self._far_end
        # Departures without an interval come after all others, in the order of their size.
        size = size.fillna(-1 / (1 + abs(self.mean)))
        return tuple(map(int, np.unravel_index(np.nanargmax(size.values), size.shape)))

    @property
    def at_worst(self) -> Estimate:
        """The `worst` departure, with its own 95% interval."""
        mean, half_width = float(self.mean[self.worst]), float(self._half_width()[self.worst])
        return Estimate(mean, mean - half_width, mean + half_width)

    @property
    def _far_end(self) -> xr.DataArray:
        return abs(self.mean) + self._half_width()

    def _half_width(self, comparisons: int = 1) -> xr.DataArray:
        return self.error * xr.apply_ufunc(quantile, self.freedom, comparisons)
