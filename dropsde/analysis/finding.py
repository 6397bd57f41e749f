"""The form that every analysis answers in."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import xarray as xr

from dropsde.scenario import Scenario
from dropsde.scenario.grid import Index

# "warn": the numbers are in doubt. "differs": they are fine, and theory does not describe them.
Status = Literal["pass", "warn", "differs", "note"]


def finding(estimates: xr.Dataset, title: str, status: Status, verdict: str) -> xr.Dataset:
    estimates = estimates.drop_vars("time", errors="ignore")
    return estimates.assign_attrs(title=title, status=status, verdict=verdict)


def named(**estimates: xr.Dataset) -> xr.Dataset:
    """Intervals side by side, as `name`, `name_low` and `name_high`."""
    parts = {"mean": "", "low": "_low", "high": "_high"}
    return xr.Dataset(
        {
            name + suffix: each[part].drop_vars("time", errors="ignore")
            for name, each in estimates.items()
            for part, suffix in parts.items()
        }
    )


def where_least(values: xr.DataArray) -> Index:
    """The cell with the least value. At least one must be a number."""
    return tuple(map(int, np.unravel_index(np.nanargmin(values.values), values.shape)))


def place(scenario: Scenario, at: Index) -> str:
    """The words that point to a cell in a verdict, if there is more than one."""
    return f" at {scenario.name_of(at)}" if len(scenario.cells) > 1 else ""


def per_cell(
    scenario: Scenario, values: Mapping[Index, Any], dims: tuple[str, ...] = ()
) -> xr.DataArray:
    """`values` along the scenario's axes, with NaN for the cells that have none."""
    own = np.shape(next(iter(values.values()))) if values else ()
    grid = np.full((*(len(axis.labels) for axis in scenario.axes), *own), np.nan)
    for at, value in values.items():
        grid[at] = value
    labels = {axis.name: list(axis.labels) for axis in scenario.axes}
    return xr.DataArray(grid, labels, (*labels, *dims))
