"""Laying the recordings of many jobs out along the scenario's axes."""

from typing import Any

import numpy as np
import xarray as xr

from dropsde.results.cells import CellStore
from dropsde.scenario import Scenario
from dropsde.scenario.grid import Index
from dropsde.scenario.model import Measurement


def assemble(
    scenario: Scenario,
    keys: dict[Index, str],
    times: dict[str, list[float]],
    store: CellStore,
    repeat_in_place: bool,
) -> xr.Dataset:
    """One group of the results. What is ragged or was not computed is NaN.

    With `repeat_in_place`, an axis along which all jobs are the same takes no memory, at the
    price of read-only arrays. A baseline is the same along most axes.
    """
    axes = [axis.name for axis in scenario.axes]
    grid = _on_grid(scenario, keys)
    stored = _without_repeats(grid) if repeat_in_place else grid
    snapshots = max(map(len, times.values()))
    measurements = measurements_of(scenario)
    dtype = np.result_type(*{cell.precision for cell in scenario.cells.values()})

    paths = (*stored.shape, scenario.replicas)
    arrays: dict[str, np.ndarray] = {"diverged": np.zeros(paths, bool)}
    for name in ("loss", "noisy_loss", "regularizer"):
        arrays[name] = np.full((*paths, snapshots), np.nan, dtype)
    for at, key in np.ndenumerate(stored):
        for piece in store.pieces(key):
            replicas = piece["replica"]
            wanted = replicas < scenario.replicas
            for name in piece.keys() & measurements.keys():
                values = piece[name][wanted]
                arrays[name] = _grown(arrays.get(name), paths, values.shape[1:], dtype)
                arrays[name][at][(replicas[wanted], *map(slice, values.shape[1:]))] = values

    dims = {
        name: ["snapshot"] * measurement.evolves + list(measurement.dims)
        for name, measurement in measurements.items()
        if name in arrays
    }
    extents = {"snapshot": snapshots}
    for name, own in dims.items():
        for dim, extent in zip(own, arrays[name].shape[len(paths) :], strict=True):
            extents[dim] = max(extent, extents.get(dim, 0))
    variables = {}
    for name, own in dims.items():
        array = _grown(arrays[name], paths, tuple(extents[dim] for dim in own), dtype)
        if stored.shape != grid.shape:
            array = np.broadcast_to(array, grid.shape + array.shape[grid.ndim :])
        variables[name] = xr.Variable([*axes, "replica", *own], array)

    variances = {at: cell.noise.variance for at, cell in scenario.cells.items()}
    variance = xr.Variable(axes, _on_grid(scenario, variances).astype(dtype))
    variables["penalty"] = variance * variables["regularizer"]
    for name, variable in variables.items():
        variable.attrs["long_name"] = measurements[name].label
    coordinates: dict[str, Any] = {axis.name: list(axis.labels) for axis in scenario.axes}
    coordinates["replica"] = np.arange(scenario.replicas)
    coordinates["time"] = _time(axes, grid, times, snapshots)
    return xr.Dataset(variables, coordinates)


def measurements_of(scenario: Scenario) -> dict[str, Measurement]:
    models = dict.fromkeys(type(cell.model) for cell in scenario.cells.values())
    return {name: each for model in models for name, each in model.measurements.items()}


def _on_grid(scenario: Scenario, values: dict[Index, Any]) -> np.ndarray:
    grid = np.empty([len(axis.labels) for axis in scenario.axes], object)
    for at, value in values.items():
        grid[at] = value
    return grid


def _without_repeats(grid: np.ndarray) -> np.ndarray:
    for axis in range(grid.ndim):
        first = grid.take([0], axis)
        grid = first if (grid == first).all() else grid
    return grid


def _grown(array: np.ndarray | None, paths: Index, needed: Index, dtype: np.dtype) -> np.ndarray:
    """`array` with room for `needed` after its leading `paths`."""
    if array is None:
        return np.full(paths + needed, np.nan, dtype)
    extra = [
        max(0, need - have) for need, have in zip(needed, array.shape[len(paths) :], strict=True)
    ]
    if not any(extra):
        return array
    return np.pad(array, [(0, more) for more in [0] * len(paths) + extra], constant_values=np.nan)


def _time(
    axes: list[str], grid: np.ndarray, times: dict[str, list[float]], count: int
) -> xr.Variable:
    """Along `snapshot`, and along only those axes on which the cells' times differ."""
    table = np.full((*grid.shape, count), np.nan)
    for at, key in np.ndenumerate(grid):
        table[at][: len(times[key])] = times[key]
    time = xr.Variable([*axes, "snapshot"], table)
    for axis in axes:
        first = time.isel({axis: 0})
        time = first if time.broadcast_equals(first) else time
    return time
