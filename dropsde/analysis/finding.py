"""What an analysis is, and the form that it answers in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dropsde.results.cells import Arrays, CellStore
from dropsde.results.tree import CANNOT_TELL, FINDING, NOT_JUDGED
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.sweep import Axis, Index

# Up to this variance, a theory of first order in it is held to its word.
SMALL_VARIANCE = 0.1


class Outcome(NamedTuple):
    """An experiment, and its stored arrays with the replicas on the first axis."""

    job: Job
    arrays: Arrays


Outcomes = dict[Any, Outcome]


@dataclass(frozen=True)
class Analysis:
    """`experiments` lists the jobs that it needs, under labels of its own. `judge` reads only the
    results and those jobs' outcomes, and answers None where the analysis does not apply."""

    judge: Callable[[xr.DataTree, Plan, Outcomes], xr.Dataset | None]
    experiments: Callable[[xr.DataTree, Plan, CellStore], dict[Any, Job]] = lambda *given: {}
    # Why its prediction for a cell will be declined, as far as that is known beforehand.
    objection: Callable[[Cell], str | None] = lambda cell: None


def finding(estimates: xr.Dataset, title: str, outcome: str, verdict: str) -> xr.Dataset:
    """Attach a verdict to its estimates.

    The outcome is "pass", "warn" if the numbers are in doubt, or "differs" if they are sound and a
    theory that applies does not describe them. The others have the status "note", and a `mark`.
    """
    estimates = estimates.drop_vars("time", errors="ignore")
    status = {"status": outcome}
    if outcome in (FINDING, CANNOT_TELL, NOT_JUDGED):
        status = {"status": "note", "mark": outcome}
    return estimates.assign_attrs(title=title, verdict=verdict, **status)


def where_least(values: xr.DataArray) -> Index:
    """Return the cell with the least value. At least one must be a number."""
    return tuple(map(int, np.unravel_index(np.nanargmin(values.values), values.shape)))


def place(scenario: Scenario, at: Index) -> str:
    """Return the words that point to a cell in a verdict, if there is more than one."""
    return f" at {scenario.name_of(at)}" if len(scenario.cells) > 1 else ""


def strongest(cell: Cell) -> float:
    """Return the largest variance among a cell's noises."""
    return max(noise.variance for noise in cell.noises.values())


def of_cells(scenario: Scenario, setting: Callable[[Cell], float]) -> xr.DataArray:
    return per_cell(scenario, {at: setting(cell) for at, cell in scenario.cells.items()})


def per_cell(
    scenario: Scenario,
    values: Mapping[Index, Any],
    dims: tuple[str, ...] = (),
    without: Axis | None = None,
) -> xr.DataArray:
    """Lay `values` out along the scenario's axes, with NaN for the cells that have none."""
    axes = [axis for axis in scenario.axes if axis != without]
    own = np.shape(next(iter(values.values()))) if values else ()
    grid = np.full((*(len(axis.labels) for axis in axes), *own), np.nan)
    for at, value in values.items():
        grid[at] = value
    labels = {axis.name: list(axis.labels) for axis in axes}
    return xr.DataArray(grid, labels, (*labels, *dims))
