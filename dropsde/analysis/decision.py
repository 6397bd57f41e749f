"""The one rule by which every verdict says "ok", raises an alarm, or cannot tell.

A verdict examines departures, which are 0 where all is as it should be. It raises an alarm if an
interval lies wholly beyond the `tolerance`. Those intervals hold all at once, so a sound run gets
a false alarm at most 5 times in 100, however many cells it has. Without an alarm it says "ok" only
if the run has the power to: each 95% interval must lie within the `resolution`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import xarray as xr

from dropsde.results.statistics import Estimate, quantile
from dropsde.scenario.sweep import Index


@dataclass(frozen=True)
class Decision:
    """`mean` is NaN where nothing is judged, and `error` where one replica gives no error."""

    mean: xr.DataArray
    error: xr.DataArray
    freedom: xr.DataArray | float
    tolerance: float
    resolution: float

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

    @cached_property
    def distinct(self) -> int:
        """The number of departures. Cells that repeat one run count once."""
        return len(np.unique(self.mean.values[self.mean.notnull().values]))

    @cached_property
    def beyond(self) -> xr.DataArray:
        return abs(self.mean) - self._half_width(self.distinct) > self.tolerance

    @cached_property
    def resolved(self) -> xr.DataArray:
        return ~self.beyond & (self._far_end <= self.resolution)

    @property
    def alarm(self) -> bool:
        return bool(self.beyond.any())

    @property
    def agrees(self) -> bool:
        return bool((self.resolved | self.mean.isnull()).all())

    @cached_property
    def worst(self) -> Index:
        """The place of the largest alarm, or else of the interval that reaches furthest."""
        size = abs(self.mean).where(self.beyond) if self.alarm else self._far_end
        size = size.fillna(-1 / (1 + abs(self.mean)))
        return tuple(map(int, np.unravel_index(np.nanargmax(size.values), size.shape)))

    @property
    def at_worst(self) -> Estimate:
        mean, half_width = (float(each[self.worst]) for each in (self.mean, self._half_width()))
        return Estimate(mean, mean - half_width, mean + half_width)

    @property
    def _far_end(self) -> xr.DataArray:
        return abs(self.mean) + self._half_width()

    def _half_width(self, comparisons: int = 1) -> xr.DataArray:
        return self.error * xr.apply_ufunc(quantile, self.freedom, comparisons)
