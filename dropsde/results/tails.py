"""Averages over the late part of a run."""

import math

import numpy as np
import xarray as xr
from scipy import special

from dropsde.results.statistics import CONFIDENCE, interval

_STRETCHES = 5


def time_average(values: xr.DataArray, start: float = 0.5, stop: float = 1.0) -> xr.DataArray:
    """Each replica's mean between two fractions of its run. A snapshot stands for the time since
    the one before it, so that log spacing does not favour early times."""
    progress = _progress(values)
    spans = (progress.clip(start, stop) - progress.shift(snapshot=1).clip(start, stop)).fillna(0)
    return (values.where(spans > 0, 0) * spans).sum("snapshot", skipna=False) / spans.sum(
        "snapshot"
    )


def tail_interval(values: xr.DataArray) -> xr.Dataset:
    """The mean over the last half of the run, with an interval that allows for autocorrelation.

    Replicas are independent however correlated each is in time, so their averages are resampled.
    A lone replica is cut into five stretches, whose means stand in for replicas.
    """
    estimates = interval(time_average(values))
    if values.sizes["replica"] > 1:
        return estimates
    edges = np.linspace(0.5, 1, _STRETCHES + 1)
    means = [
        time_average(values, *edges[k : k + 2]).isel(replica=0, drop=True)
        for k in range(_STRETCHES)
    ]
    student = special.stdtrit(_STRETCHES - 1, (1 + CONFIDENCE) / 2)
    half_width = (
        student
        * xr.concat(means, "stretch").std("stretch", ddof=1, skipna=False)
        / math.sqrt(_STRETCHES)
    )
    half_width = half_width.where(snapshots_in_tail(values) >= _STRETCHES)
    return estimates.assign(low=estimates["mean"] - half_width, high=estimates["mean"] + half_width)


def snapshots_in_tail(values: xr.DataArray) -> xr.DataArray:
    return (_progress(values) > 0.5).sum("snapshot")


def elapsed(values: xr.DataArray | xr.Dataset) -> xr.DataArray:
    """Return the time since the run's own start, which may be another run's end."""
    return values["time"] - values["time"].min("snapshot")


def _progress(values: xr.DataArray) -> xr.DataArray:
    return elapsed(values) / elapsed(values).max("snapshot")
