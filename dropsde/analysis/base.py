"""What an analysis is, and the form in which it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dropsde.analysis.runs import FinishedRuns
from dropsde.results import NOISY
from dropsde.results.cells import Arrays
from dropsde.results.verdicts import Verdict
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.sweep import Axis, Index
from dropsde.scenario.timeline import Timeline

# For each cell, a reason that is worded to follow "because", or None.
Reasons = Mapping[Index, str | None]


@dataclass(frozen=True)
class Experiments:
    """What an analysis needs beyond the results.

    `jobs` are computed and stored like any run, under labels that the analysis chooses. `notes`
    hold, by cell, what is quick to read off an objective, which the judge may not build.
    """

    jobs: dict[Any, Job] = field(default_factory=dict)
    notes: dict[Index, Any] = field(default_factory=dict)


class Outcome(NamedTuple):
    """A finished experiment. Its `arrays` are (replica, ...), and `timeline` is that of its run."""

    job: Job
    timeline: Timeline
    arrays: Arrays


@dataclass(frozen=True)
class Outcomes:
    """The finished `Experiments`: each job's outcome under its label, and the notes unchanged."""

    by_label: dict[Any, Outcome] = field(default_factory=dict)
    notes: dict[Index, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Analysis:
    """One question about the runs, which is answered in two steps.

    `experiments` lists what must still be computed. `judge` then reads the results and those
    outcomes, and nothing else. It returns a `finding`, or None if the question does not arise.

    An analysis with a prediction also tells `dropsde check` what follows from the settings alone:
    `objections` are the reasons to decline a cell, and `doubts` those to flag it.
    """

    judge: Callable[[xr.DataTree, Outcomes], xr.Dataset | None]
    experiments: Callable[[FinishedRuns], Experiments] = lambda runs: Experiments()
    objections: Callable[[Plan], Reasons] = lambda plan: {}
    doubts: Callable[[Plan], Reasons] = lambda plan: {}


def for_each_run(reason: Callable[[Cell], str | None]) -> Callable[[Plan], Reasons]:
    """Turn a function of one cell into an analysis's `objections` or `doubts`."""
    return lambda plan: {at: reason(job.cell) for at, job in plan.jobs[NOISY].items()}


def finding(estimates: xr.Dataset, verdict: Verdict) -> xr.Dataset:
    """Return an analysis's group of the results: its estimates, with the verdict as attributes."""
    return estimates.drop_vars("time", errors="ignore").assign_attrs(verdict.as_attributes())


def where_least(values: xr.DataArray) -> Index:
    """Return the cell with the least value. At least one must be a number."""
    return tuple(map(int, np.unravel_index(np.nanargmin(values.values), values.shape)))


def at_cell(scenario: Scenario, at: Index) -> str:
    """Return words such as " at gamma=0.1", or none if the scenario has only one cell."""
    return f" at {scenario.name_of(at)}" if len(scenario.cells) > 1 else ""


def largest_variance(cell: Cell) -> float:
    """Return the variance of a cell's strongest noise."""
    return max(noise.variance for noise in cell.noises.values())


def of_cells(scenario: Scenario, setting: Callable[[Cell], float]) -> xr.DataArray:
    """Return `setting` of each cell, along the scenario's axes."""
    return per_cell(scenario, {at: setting(cell) for at, cell in scenario.cells.items()})


def per_cell(
    scenario: Scenario,
    values: Mapping[Index, Any],
    dims: tuple[str, ...] = (),
    without: Axis | None = None,
) -> xr.DataArray:
    """Lay `values` out as (*axes, *dims), with NaN for the cells that have none.

    `dims` names each value's own dimensions. The axis `without` is left out, of the indices too.
    """
    axes = [axis for axis in scenario.axes if axis != without]
    value_shape = np.shape(next(iter(values.values()))) if values else ()
    grid = np.full((*(len(axis.labels) for axis in axes), *value_shape), np.nan)
    for at, value in values.items():
        grid[at] = value
    labels = {axis.name: list(axis.labels) for axis in axes}
    return xr.DataArray(grid, labels, (*labels, *dims))
