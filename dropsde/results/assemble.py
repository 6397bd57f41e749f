"""Laying the recordings of many jobs out along the scenario's axes."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dropsde.results.cells import CellStore
from dropsde.scenario import Scenario
from dropsde.scenario.grid import Index
from dropsde.scenario.measurements import Measurement

# Text that a job may store for each of its paths.
NOTES = "declined", "fault", "flag"
# Beside the notes stand the numbers of the replicas that were read.
FOUND = "found"


class Layout(NamedTuple):
    """What all groups of the results share. `extents` has the longest of each dimension."""

    scenario: Scenario
    measurements: dict[str, Measurement]
    extents: dict[str, int]


def assemble(
    layout: Layout,
    keys: dict[Index, str],
    times: dict[str, list[float]],
    store: CellStore,
    repeat_in_place: bool,
) -> tuple[xr.Dataset, dict[str, dict[str, Counter[str]]]]:
    """Return one group of the results, and of each kind of note a count by the job's key.

    What is ragged or was not computed is NaN.
    With `repeat_in_place`, an axis along which all jobs are the same takes no memory, at the
    price of read-only arrays. A baseline is the same along most axes.
    """
    scenario, measurements, extents = layout
    axes = [axis.name for axis in scenario.axes]
    grid = _on_grid(scenario, keys)
    stored = _without_repeats(grid) if repeat_in_place else grid
    extents = extents | {"snapshot": max(map(len, times.values()))}
    dims = {name: ("snapshot",) * each.evolves + each.dims for name, each in measurements.items()}
    dtype = np.result_type(*{cell.precision for cell in scenario.cells.values()})
    paths = (*stored.shape, scenario.replicas)

    def blank(name: str) -> np.ndarray:
        return np.full((*paths, *(extents[dim] for dim in dims[name])), np.nan, dtype)

    arrays = {name: blank(name) for name in ("loss", "noisy_loss", "regularizer")}
    recorded: set[str] = set()
    arrays["diverged"] = np.zeros(paths, bool)
    notes: dict[str, dict[str, Counter[str]]] = {name: {} for name in NOTES}
    found: dict[str, Counter[str]] = {key: Counter() for key in stored.flat}
    for at, key in np.ndenumerate(stored):
        counts: dict[str, Counter[str]] = {name: Counter() for name in NOTES}
        for piece in store.pieces(key):
            wanted = piece["replica"] < scenario.replicas
            found[key] |= Counter(map(str, piece["replica"][wanted].tolist()))
            for name in piece.keys() & notes.keys():
                counts[name].update(piece[name][wanted].tolist())
                notes[name][key] = counts[name]
            recorded |= piece.keys()
            for name in piece.keys() & measurements.keys():
                if name not in arrays:
                    arrays[name] = blank(name)
                place: Any = (piece["replica"][wanted], *map(slice, piece[name].shape[1:]))
                arrays[name][at][place] = piece[name][wanted]

    # A theory has only the variables that it predicts.
    if "flagged" in recorded and "noisy_loss" not in recorded:
        del arrays["noisy_loss"]

    variables = {}
    for name in filter(arrays.__contains__, measurements):
        array = arrays[name]
        if stored.shape != grid.shape:
            array = np.broadcast_to(array, grid.shape + array.shape[grid.ndim :])
        variables[name] = xr.Variable([*axes, "replica", *dims[name]], array)

    variances = {at: cell.noise.variance for at, cell in scenario.cells.items()}
    variance = xr.Variable(axes, _on_grid(scenario, variances).astype(dtype))
    time = _time(axes, grid, times, extents["snapshot"])
    variables["penalty"] = variance * variables["regularizer"]
    if not all(cell.noise.acts_throughout for cell in scenario.cells.values()):
        first, last = (
            xr.Variable(
                axes,
                _on_grid(
                    scenario, {at: c.noise.window[k] for at, c in scenario.cells.items()}
                ).astype(float),
            )
            for k in (0, 1)
        )
        variables["penalty"] = variables["penalty"] * ((first <= time) & (time < last))
    for name, variable in variables.items():
        variable.attrs["long_name"] = measurements[name].label
    coordinates: dict[str, Any] = {axis.name: list(axis.labels) for axis in scenario.axes}
    coordinates["replica"] = np.arange(scenario.replicas)
    coordinates |= {
        dim: np.arange(extents[dim]) for name in arrays for dim in measurements[name].dims
    }
    coordinates["time"] = time
    return xr.Dataset(variables, coordinates), notes | {FOUND: found}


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
