"""Figures of any variable that a user names: of one run, or of two runs drawn over each other."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dropsde.errors import InputError, suggest
from dropsde.report.figures.pages import Facet, pages_of
from dropsde.report.figures.painter import Painter, Series, log_time
from dropsde.report.figures.style import (
    add_fonts,
    as_text,
    colours,
    drawn_heights,
    legend_below,
    legend_entry,
    log_y_if_wide,
    panels,
    styled,
)
from dropsde.results.netcdf import as_results
from dropsde.results.statistics import spread_over
from dropsde.results.tails import tail_start
from dropsde.results.tree import (
    baselines_of,
    measurement_of,
    scenario_of,
    selected,
    swept_dimensions,
)
from dropsde.wording import tail_in_words

MAX_LINES = 15
# The line styles of the first and the second run in a comparison.
_RUN_STYLES: list[dict[str, Any]] = [
    {"linestyle": "solid"},
    {"linestyle": (0, (3, 1.5)), "mfc": "white"},
]


def plot_variable(
    results: xr.DataTree | str | os.PathLike[str],
    name: str,
    against: str = "time",
    *,
    ax: Axes | None = None,
    baselines: bool = True,
) -> Axes:
    """Draw a variable's mean over the replicas, with 95% intervals, and return the Axes.

    `against` is "time", or a swept key, along which the tail means of the summary are drawn.
    Every other cell, and every entry of a variable that is not a single number, gets a line of its
    own. Pick fewer with `results.sel(...)`. A given `ax` keeps its owner's style.
    """
    if ax is None:
        with styled():
            ax = panels(1, 1, (4.6, 2.6))[1][0, 0]
            return plot_variable(results, name, against, ax=ax, baselines=baselines)
    tree = as_results(results)
    entries = _draw_variable(ax, tree, name, against, tail_start(tree), baselines)
    if len(entries) > 5:
        ax.legend(handles=entries, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    elif len(entries) > 1:
        ax.legend(handles=entries, frameon=False)
    add_fonts(ax)
    return ax


def variable_figure(results: xr.DataTree, name: str, against: str) -> Figure:
    """Return a whole figure of one variable with its baselines. Call it within `styled`."""
    figure, ((axes,),) = panels(1, 1, (4.6, 2.8))
    entries = _draw_variable(axes, results, name, against, tail_start(results), baselines=True)
    legend_below(figure, entries)
    return figure


def overlays(
    runs: dict[str, xr.DataTree], names: Sequence[str], start: float, width: float | None
) -> dict[str, Figure]:
    """Draw two runs against time, and along the main axis of their sweep if they share it.

    The tail means begin at the share `start` of each run.
    """
    first, second = runs.values()
    page = pages_of(first)[0]
    shared = swept_dimensions(first).keys() & swept_dimensions(second).keys()
    # Lines against time would hide each other, so a few cells stand for the sweep.
    few = page.thinned(len(page.rows), 4).middle_row()
    labels = {f.axis.key: f.values for f in (few.rows, few.columns, *few.rest) if f.axis}
    selections = {}
    for run, tree in runs.items():
        dims = swept_dimensions(tree)
        keys = dims if tree is first else shared
        selections[run] = selected(tree, {dims[key]: labels[key] for key in keys})
    with styled(width):
        title = ",  ".join(filter(None, [facet.labels[0] for facet in (few.rows, *few.rest)]))
        figures = {"both_against_time": _overlay(selections, names, "time", start, title)}
        if page.columns.axis and (across := page.columns.axis.key) in shared:
            title = f"means over {tail_in_words(start)}"
            figures["both_across_the_sweep"] = _overlay(runs, names, across, start, title)
    return figures


def _overlay(
    runs: dict[str, xr.DataTree], names: Sequence[str], against: str, start: float, title: str
) -> Figure:
    """Draw a panel for each variable. Colours tell cells apart, and line styles the two runs."""
    figure, (grid,) = panels(1, len(names))
    of_cells: dict[object, Line2D] = {}
    for axes, name in zip(grid, names, strict=True):
        for tree, style in zip(runs.values(), _RUN_STYLES, strict=True):
            axes.autoscale()
            entries = _draw_variable(axes, tree, name, against, start, baselines=False, **style)
            if len(entries) > 1:
                of_cells |= {entry.get_label(): entry for entry in entries}
        axes.set_title("")
    marker = "" if against == "time" else "o"
    of_runs = [
        legend_entry(as_text(run), color="black", marker=marker, **style)
        for run, style in zip(runs, _RUN_STYLES, strict=True)
    ]
    legend_below(figure, [*of_cells.values(), *of_runs], title)
    return figure


def _draw_variable(
    axes: Axes,
    results: xr.DataTree,
    name: str,
    against: str,
    start: float,
    baselines: bool,
    **style: Any,
) -> list[Line2D]:
    """Draw a variable with some `style` for its lines, and return the entries of its legend.

    Along a swept key, the values are means over the run from the share `start` on.
    """
    runs, page = results.to_dataset(), pages_of(results)[0]
    if name not in runs:
        raise InputError(f"The results have no variable '{name}'. {suggest(name, map(str, runs))}")
    variable = runs[name]
    facets = {axis.name: Facet.along(axis, results) for axis in scenario_of(results).axes}
    dim = "snapshot" if against == "time" else _swept_dimension(against, facets)
    across = facets.get(dim)
    if across is None and "snapshot" not in variable.dims:
        raise InputError(f"{name} has one value for each path. Draw it against a swept key.")

    def in_order(group: xr.Dataset) -> xr.Dataset:
        """Return what the painter reads of a group, in the order of the x axis."""
        group = group[[needed for needed in {name, "diverged", "flagged"} if needed in group]]
        if across is None:
            return group
        return (
            selected(group, {dim: across.values}) if dim in group.dims else group.expand_dims(dim)
        )

    groups = baselines_of(results) if baselines else {}
    groups = {role: in_order(group) for role, group in groups.items() if name in group}
    painter = Painter(
        results, in_order(runs), groups, across, start, page.has_log_time, prediction_leads=False
    )
    sizes = {str(d): n for d, n in variable.sizes.items() if d not in (dim, "replica", "snapshot")}
    lines = [dict(zip(sizes, at, strict=True)) for at in np.ndindex(*sizes.values())]
    kept = spread_over(lines, MAX_LINES)
    series = list(map(Series, kept, colours(len(kept), ordered=len(kept) > 3)))
    means = painter.draw(axes, name, series, **style)

    axes.set_ylabel(variable.attrs.get("long_name", name))
    if across is None:
        axes.set_xlabel(page.time_label)
        if page.has_log_time:
            log_time(axes, runs["time"])
    elif "snapshot" in variable.dims:
        axes.set_title(f"means over {tail_in_words(start)}")
    if measurement_of(results, name).log_scale:
        # A baseline's loss may fall by many decades, and the scale should suit the simulation.
        log_y_if_wide(axes, means if baselines else drawn_heights(axes))

    entries = [
        legend_entry(_label(variable, line.at, facets) or "simulation", color=line.colour)
        for line in series
    ]
    entries += painter.baseline_entries()
    if len(lines) > len(kept):
        entries.append(legend_entry(f"{len(kept)} of {len(lines)} lines", linestyle=""))
    return entries


def _swept_dimension(against: str, facets: dict[str, Facet]) -> str:
    """Return the dimension that a user named, by its own name or by its whole key."""
    dims = {facet.axis.key: dim for dim, facet in facets.items() if facet.axis}
    if against not in facets | dims:
        raise InputError(f"'{against}' is not swept here. {suggest(against, ['time', *facets])}")
    return dims.get(against, against)


def _label(variable: xr.DataArray, at: Mapping[str, int], facets: dict[str, Facet]) -> str:
    """Name one line by its position on each dimension that has several."""
    settings = []
    for dim, position in at.items():
        if variable.sizes[dim] > 1:
            label = as_text(variable[dim].values[position].item())
            symbol = facets[dim].symbol if dim in facets else dim.replace("_", " ")
            settings.append(label if dim == "case" else f"{symbol} = {label}")
    return ", ".join(settings)
