"""Finding things in a tree of results.

The root holds the noisy runs, whose variables have the dimensions (swept axes..., replica,
snapshot, ...). Each baseline is a child with the same dimensions, and each analysis is a group
under `analysis`. The scenario is stored as text, in an attribute of the root.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from dropsde.results.statistics import interval
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.loading import parse
from dropsde.scenario.measurements import Measurement, Measurements, on_request
from dropsde.scenario.sweep import Axis, Index

ANALYSIS = "analysis"
# The baseline that theory computes for each cell's own gamma and strength.
PREDICTED = "predicted"
# The attributes that list what `dropsde.measure` has added: words of `also`, and functions' names.
LATER_WORDS, LATER_FUNCTIONS = "measured_also", "measured_functions"
# A group cannot have the name of a swept key, so then it gets this ending.
_BESIDE_AN_AXIS = "_analysis"

Selectable = TypeVar("Selectable", xr.DataArray, xr.Dataset, xr.DataTree)


def scenario_of(results: xr.DataTree) -> Scenario:
    """Return the scenario that made these results. It is the whole one, even for a selection."""
    return _parsed(results.attrs["scenario"])


def swept_dimensions(results: xr.DataTree) -> dict[str, str]:
    """Return the name of each swept key's dimension, for those that a selection has left."""
    return {axis.key: axis.name for axis in scenario_of(results).axes if axis.name in results.dims}


def label_columns(results: xr.DataTree) -> dict[str, np.ndarray]:
    """Return the columns that name the rows of a table with one row for each cell.

    Each axis that a selection has left has one, and so has each key that moves with it.
    """
    cells = results.dataset["diverged"].isel(replica=0, drop=True)
    axes = {axis.name: axis for axis in scenario_of(results).axes}
    names = [coordinate.name for dim in cells.dims for coordinate in axes[str(dim)].coordinates]
    return {name: cells[name].variable.set_dims(dict(cells.sizes)).values.ravel() for name in names}


def selected(data: Selectable, labels: Mapping[str, Any]) -> Selectable:
    """Select by labels as `sel` does, which would take a list of booleans for a mask."""
    positions = {
        dim: xr.apply_ufunc(np.vectorize(data.indexes[dim].tolist().index), wanted)
        for dim, wanted in labels.items()
    }
    return data.isel(positions)


def cells_of(results: xr.DataTree) -> dict[Index, Cell]:
    """Return the cells by their position in `results`, which may be a selection from the sweep."""
    cells = scenario_of(results).cells
    return {at: cells[in_sweep] for at, in_sweep in positions_in_sweep(results).items()}


def positions_in_sweep(results: xr.DataTree) -> dict[Index, Index]:
    """Map each cell's position in `results` to that in the whole sweep."""
    scenario, diverged = scenario_of(results), results.dataset["diverged"]
    dims = [dim for dim in diverged.dims if dim != "replica"]
    positions = {
        axis.name: [axis.labels.index(label) for label in np.ravel(diverged[axis.name]).tolist()]
        for axis in scenario.axes
    }
    in_sweep = {}
    for at in np.ndindex(*(diverged.sizes[dim] for dim in dims)):
        along = dict(zip(dims, at, strict=True))
        in_sweep[at] = tuple(places[along.get(axis, 0)] for axis, places in positions.items())
    return in_sweep


def baselines_of(results: xr.DataTree) -> dict[str, xr.Dataset]:
    """Return the baselines by name, without those that were declined and so have no values."""
    groups = {
        name: node.to_dataset() for name, node in results.children.items() if name != ANALYSIS
    }
    return {name: group for name, group in groups.items() if group["loss"].notnull().any()}


def prediction_of(results: xr.DataTree) -> xr.Dataset | None:
    """Return the baseline that predicts each cell, if there is one."""
    return baselines_of(results).get(PREDICTED)


def flagged(prediction: xr.Dataset) -> xr.DataArray:
    """Tell which cells lie outside a theory's range, by at least half of their paths.

    A baseline that is simulated has no range, and so has no such cell.
    """
    if "flagged" not in prediction:
        return xr.zeros_like(prediction["diverged"].any("replica"))
    return prediction["flagged"].mean("replica") >= 0.5


def strength_axis(scenario: Scenario) -> Axis | None:
    """Return the axis that sweeps the noise's variance over at least two values above zero."""
    axes = (axis for axis in scenario.axes if axis.key in ("noise.sigma", "noise.p"))
    # Schedules are labelled by text, and have no order of strength.
    axes = (axis for axis in axes if not any(isinstance(label, str) for label in axis.labels))
    return next(
        (axis for axis in axes if axis.isolates_its_key and sum(map(bool, axis.labels)) > 1), None
    )


def findings_of(results: xr.DataTree) -> dict[str, xr.Dataset]:
    """Return what each analysis found, by its name. The attributes hold its verdict."""
    nodes = results.children[ANALYSIS].children if ANALYSIS in results.children else {}
    return {name.removesuffix(_BESIDE_AN_AXIS): node.to_dataset() for name, node in nodes.items()}


def add_finding(results: xr.DataTree, name: str, finding: xr.Dataset) -> None:
    """Store what an analysis found, as the group analysis/<name>."""
    group = name + _BESIDE_AN_AXIS if name in results.coords else name
    results[f"{ANALYSIS}/{group}"] = xr.DataTree(finding)


def measurement_of(results: xr.DataTree, name: str) -> Measurement:
    """Return a variable's declaration, or a plain one if it is a user's own."""
    if name in (requested := _requested(results)):
        return requested[name]
    models = (cell.model for cell in scenario_of(results).cells.values())
    known = (model.measurements[name] for model in models if name in model.measurements)
    return next(known, Measurement(name))


def mean_of(results: xr.DataTree, name: str, values: xr.DataArray) -> xr.Dataset:
    """Return the mean of a variable's `values` over the replicas, with a fitting interval."""
    measurement = measurement_of(results, name)
    return interval(values, measurement.log_scale, measurement.limits)


def headline_of(results: xr.DataTree) -> list[str]:
    """Name the scalar variables that tell most about these results, with those asked for first.

    R tells nothing about a noise on the gradient, since it is then 0 at any weights.
    """
    names = dict.fromkeys(
        name
        for cell in scenario_of(results).cells.values()
        for name in cell.model.headline
        if not (name == "regularizer" and cell.noise.on_gradient)
    )
    return own_scalars(results) + [name for name in names if name in results.data_vars]


def own_scalars(results: xr.DataTree) -> list[str]:
    """Return what the user asked to measure, where that is one number for a path and snapshot."""
    names = _requested(results)
    return [name for name in names if name in results and results[name].dims[-1] == "snapshot"]


def _requested(results: xr.DataTree) -> Measurements:
    """Return the user's own measurements and those of `also`, with any that were taken later."""
    records = dict.fromkeys(cell.record for cell in scenario_of(results).cells.values())
    functions = [name for record in records for name in record.functions]
    functions += results.attrs.get(LATER_FUNCTIONS, "").split()
    words = [word for record in records for word in record.words]
    words += results.attrs.get(LATER_WORDS, "").split()
    return Measurements({name: Measurement(name) for name in functions}, **on_request(words))


@lru_cache(maxsize=4)
def _parsed(text: str) -> Scenario:
    return parse(text, "the stored scenario", {})
