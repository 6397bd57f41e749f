"""Finding things in a tree of results."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from dropsde.results.statistics import interval
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.loading import parse
from dropsde.scenario.measurements import Measurement
from dropsde.scenario.sweep import Axis, Index

ANALYSIS = "analysis"
# The baseline that theory computes for each cell's own gamma and strength.
PREDICTED = "predicted"
# A group cannot have the name of a swept key, so then it gets this ending.
_BESIDE_AN_AXIS = "_analysis"

Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset, xr.DataTree)


def scenario_of(results: xr.DataTree) -> Scenario:
    return _parsed(results.attrs["scenario"])


def swept_dimensions(results: xr.DataTree) -> dict[str, str]:
    """Return the name of each swept key's dimension, for those that a selection has left."""
    return {axis.key: axis.name for axis in scenario_of(results).axes if axis.name in results.dims}


def selected(data: Labelled, labels: Mapping[str, Any]) -> Labelled:
    """Select by labels as `sel` does, which would take a list of booleans for a mask."""
    positions = {
        dim: xr.apply_ufunc(np.vectorize(data.indexes[dim].tolist().index), wanted)
        for dim, wanted in labels.items()
    }
    return data.isel(positions)


def cells_of(results: xr.DataTree) -> dict[Index, Cell]:
    """Return the cells by their position in `results`, which may be a selection from the sweep."""
    scenario, diverged = scenario_of(results), results.dataset["diverged"]
    dims = [dim for dim in diverged.dims if dim != "replica"]
    positions = {
        axis.name: [axis.labels.index(label) for label in np.ravel(diverged[axis.name]).tolist()]
        for axis in scenario.axes
    }
    cells = {}
    for at in np.ndindex(*(diverged.sizes[dim] for dim in dims)):
        along = dict(zip(dims, at, strict=True))
        cells[at] = scenario.cells[tuple(v[along.get(k, 0)] for k, v in positions.items())]
    return cells


def baselines_of(results: xr.DataTree) -> dict[str, xr.Dataset]:
    """Those that have any values. One that was declined has none."""
    groups = {
        name: node.to_dataset() for name, node in results.children.items() if name != ANALYSIS
    }
    return {name: each for name, each in groups.items() if each["loss"].notnull().any()}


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
    """The axis that sweeps the noise's variance over at least two values above zero."""
    axes = (axis for axis in scenario.axes if axis.key in ("noise.sigma", "noise.p"))
    return next((axis for axis in axes if sum(map(bool, axis.labels)) > 1), None)


def findings_of(results: xr.DataTree) -> dict[str, xr.Dataset]:
    nodes = results.children[ANALYSIS].children if ANALYSIS in results.children else {}
    return {name.removesuffix(_BESIDE_AN_AXIS): node.to_dataset() for name, node in nodes.items()}


def add_finding(results: xr.DataTree, name: str, found: xr.Dataset) -> None:
    results[f"{ANALYSIS}/{name}{_BESIDE_AN_AXIS * (name in results.coords)}"] = xr.DataTree(found)


def measurement_of(results: xr.DataTree, name: str) -> Measurement:
    """Return what a variable's model says of it. Of a user's own it says nothing."""
    models = (cell.model for cell in scenario_of(results).cells.values())
    known = (model.measurements[name] for model in models if name in model.measurements)
    return next(known, Measurement(name))


def mean_of(results: xr.DataTree, name: str, values: xr.DataArray) -> xr.Dataset:
    """Return the mean of a variable's `values` over the replicas, with a fitting interval."""
    measurement = measurement_of(results, name)
    return interval(values, measurement.log_scale, measurement.limits)


def headline_of(results: xr.DataTree) -> list[str]:
    """The scalar variables that tell most about these results."""
    cells = scenario_of(results).cells.values()
    names = dict.fromkeys(name for cell in cells for name in cell.model.headline)
    return own_scalars(results) + [name for name in names if name in results.data_vars]


def own_scalars(results: xr.DataTree) -> list[str]:
    """Return the user's own measurements that are one number for each path and snapshot."""
    cells = scenario_of(results).cells.values()
    names = dict.fromkeys(name for cell in cells for name in cell.record.functions)
    return [name for name in names if name in results and results[name].dims[-1] == "snapshot"]


@lru_cache(maxsize=4)
def _parsed(text: str) -> Scenario:
    return parse(text, "the stored scenario", {})
