"""Averages over the tail of a run, which is usually its last half.

One snapshot scatters with the noise. So headline values are tail means: each path's mean over the
tail, weighted by time. Parts of a run are given as shares of its length, since cells may differ in
length.
"""

import math

import numpy as np
import xarray as xr

from dropsde.results.statistics import healthy, interval, quantile
from dropsde.results.tree import cells_of, scenario_of
from dropsde.scenario import Cell
from dropsde.scenario.sweep import Index

# The share of a run after which its tail begins, unless a setting changes later than that.
HALF = 0.5
# A schedule that moves on gradually beyond this share of a run counts as if it stopped there.
_LATEST_GRADUAL = 0.9
# The number of stretches into which a lone replica's tail is cut, to get an interval.
_STRETCHES = 5


def time_average(values: xr.DataArray, start: float = HALF, stop: float = 1.0) -> xr.DataArray:
    """Return each path's mean between two shares of its run: (..., snapshot) becomes (...).

    A snapshot stands for the time since the one before it, so that log spacing does not favour
    early times. A path that was measured only at its end has that value as its tail mean.
    """
    shares = progress(values).clip(start, stop)
    spans = (shares - shares.shift(snapshot=1)).fillna(0)
    weighted = values.variable.where(spans > 0, 0) * (spans / spans.sum("snapshot"))
    labels = {name: coord for name, coord in values.coords.items() if name != "time"}
    means = weighted.sum("snapshot", skipna=False)
    if stop == 1 and means.isnull().any():
        at_end = values.variable.where(progress(values) == 1).sum("snapshot", min_count=1)
        means = means.where(values.variable.count("snapshot") > 1, at_end).transpose(*means.dims)
    return xr.DataArray(means, labels)


def tail_start(results: xr.DataTree) -> float:
    """Return the share of each run after which the headline values are averaged.

    That is a half, unless a noise is switched on or off later in some cell, or a schedule changes.
    A mean across the change would describe neither side of it, so all cells then use the last half
    of what follows the latest change. If a schedule moves until the end, that is the last 5%.
    """
    scenario, latest = scenario_of(results), HALF
    if all(_is_steady(cell) for cell in scenario.cells.values()):
        return HALF
    first, last = (end.values for end in run_ends(results.to_dataset()))
    for at, cell in cells_of(results).items():
        switches = [
            time for noise in cell.noises.values() if noise.variance for time in noise.window
        ]
        shares = [(time - first[at]) / (last[at] - first[at]) for time in switches]
        for _, begin, end in _scheduled_changes(cell, first[at], last[at]):
            shares.append(end if begin == end else min(end, _LATEST_GRADUAL))
        latest = max([latest, *(float(share) for share in shares if share < 1)])
    return (1 + latest) / 2 if latest > HALF else HALF


def still_changing(results: xr.DataTree) -> dict[Index, str]:
    """Return the cells in whose tail a schedule still moves, each with that schedule's key."""
    start, keys = tail_start(results), {}
    first, last = (end.values for end in run_ends(results.to_dataset()))
    for at, cell in cells_of(results).items():
        for key, _, end in _scheduled_changes(cell, first[at], last[at]):
            if end > start:
                keys[at] = key
    return keys


def _is_steady(cell: Cell) -> bool:
    return not cell.schedules and all(noise.acts_throughout for noise in cell.noises.values())


def _scheduled_changes(cell: Cell, first: float, last: float) -> list[tuple[str, float, float]]:
    """List the key, the start and the end of each change that begins before the run is over.

    Both are shares of the run from `first` to `last`. A noise of variance 0 is left out.
    """
    silent = tuple(f"{key}." for key, noise in cell.noises.items() if not noise.variance)
    return [
        (key, (begin - first) / (last - first), (end - first) / (last - first))
        for key, scheduled in cell.schedules.items()
        for begin, end in scheduled.over(first, last).changes
        if begin < last and not key.startswith(silent)
    ]


def run_ends(runs: xr.Dataset) -> tuple[xr.Variable, xr.Variable]:
    """Return the first and the last time of each cell."""
    cells = {dim: size for dim, size in runs["diverged"].sizes.items() if dim != "replica"}
    time = runs["time"].variable
    return time.min("snapshot").set_dims(cells), time.max("snapshot").set_dims(cells)


def tail_mean(runs: xr.Dataset, name: str, start: float = HALF) -> xr.DataArray:
    """Return the headline value of a variable: each healthy path's mean from `start` on."""
    values = healthy(runs, name)
    return time_average(values, start) if "snapshot" in values.dims else values


def tail_interval(values: xr.DataArray, skewed: bool = False) -> xr.Dataset:
    """Return `mean`, `low` and `high` of (..., replica, snapshot) over the run's last half.

    Replicas are independent however correlated each is in time, so the interval is that of their
    averages. A lone replica is cut into five stretches, whose means stand in for replicas.
    """
    estimates = interval(time_average(values), skewed)
    if values.sizes["replica"] > 1:
        return estimates
    edges = np.linspace(HALF, 1, _STRETCHES + 1)
    means = [
        time_average(values, *edges[k : k + 2]).isel(replica=0, drop=True)
        for k in range(_STRETCHES)
    ]
    scatter = xr.concat(means, "stretch").std("stretch", ddof=1, skipna=False)
    half_width = quantile(_STRETCHES - 1) * scatter / math.sqrt(_STRETCHES)
    half_width = half_width.where(snapshots_in_tail(values) >= _STRETCHES)
    return estimates.assign(low=estimates["mean"] - half_width, high=estimates["mean"] + half_width)


def snapshots_in_tail(values: xr.DataArray | xr.Dataset, start: float = HALF) -> xr.Variable:
    """Count each cell's snapshots after the share `start` of its run."""
    return (progress(values) > start).sum("snapshot")


def elapsed(values: xr.DataArray | xr.Dataset) -> xr.DataArray:
    """Return the time since the run's own start, which may be another run's end."""
    return values["time"] - values["time"].min("snapshot")


def progress(values: xr.DataArray | xr.Dataset) -> xr.Variable:
    """Return the share of its run that has passed at each snapshot."""
    time = values["time"].variable
    since_start = time - time.min("snapshot")
    return since_start / since_start.max("snapshot")
