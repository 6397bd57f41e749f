"""Averages over the late part of a run."""

import math

import numpy as np
import xarray as xr

from dropsde.results.statistics import healthy, interval, quantile

_STRETCHES = 5


def time_average(values: xr.DataArray, start: float = 0.5, stop: float = 1.0) -> xr.DataArray:
    """Return each replica's mean between two fractions of its run.

    A snapshot stands for the time since the one before it, so that log spacing does not favour
    early times.
    """
    progress = _progress(values).clip(start, stop)
    spans = (progress - progress.shift(snapshot=1)).fillna(0)
    weighted = values.variable.where(spans > 0, 0) * (spans / spans.sum("snapshot"))
    labels = {name: each for name, each in values.coords.items() if name != "time"}
    return xr.DataArray(weighted.sum("snapshot", skipna=False), labels)


def tail_mean(runs: xr.Dataset, name: str) -> xr.DataArray:
    """Return the headline value of a variable: each healthy path's mean over its last half."""
    values = healthy(runs, name)
    return time_average(values) if "snapshot" in values.dims else values


def tail_interval(values: xr.DataArray, skewed: bool = False) -> xr.Dataset:
    """Return the mean over the last half of the run, with an interval.

    Replicas are independent however correlated each is in time, so the interval is that of their
    averages. A lone replica is cut into five stretches, whose means stand in for replicas.
    """
    estimates = interval(time_average(values), skewed)
    if values.sizes["replica"] > 1:
        return estimates
    edges = np.linspace(0.5, 1, _STRETCHES + 1)
    means = [
        time_average(values, *edges[k : k + 2]).isel(replica=0, drop=True)
        for k in range(_STRETCHES)
    ]
    scatter = xr.concat(means, "stretch").std("stretch", ddof=1, skipna=False)
    half_width = quantile(_STRETCHES - 1) * scatter / math.sqrt(_STRETCHES)
    half_width = half_width.where(snapshots_in_tail(values) >= _STRETCHES)
    return estimates.assign(low=estimates["mean"] - half_width, high=estimates["mean"] + half_width)


def snapshots_in_tail(values: xr.DataArray | xr.Dataset) -> xr.Variable:
    return (_progress(values) > 0.5).sum("snapshot")


def elapsed(values: xr.DataArray | xr.Dataset) -> xr.DataArray:
    """Return the time since the run's own start, which may be another run's end."""
    return values["time"] - values["time"].min("snapshot")


def _progress(values: xr.DataArray | xr.Dataset) -> xr.Variable:
    time = values["time"].variable
    since_start = time - time.min("snapshot")
    return since_start / since_start.max("snapshot")
