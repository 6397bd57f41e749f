"""Figures of any variable that a user names: of one run, or of two runs drawn over each other."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import xarray as xr
from matplotlib import cbook
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator

from dropsde.errors import InputError, suggest
from dropsde.report.figures.pages import Facet, Page, pages_of
from dropsde.report.figures.painter import Painter, Series, log_time
from dropsde.report.figures.relation import Relation
from dropsde.report.figures.style import (
    MUTED,
    StyledFigure,
    add_fonts,
    as_text,
    colours,
    drawn_heights,
    fit_labels,
    legend_below,
    legend_entry,
    log_y_if_wide,
    panels,
    styled,
    unused_colours,
)
from dropsde.results.netcdf import as_results
from dropsde.results.paired import baseline_with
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


@dataclass(frozen=True)
class _Request:
    """What to draw of one run, and how. The first fields are the arguments of `plot_variable`."""

    name: str
    against: str
    minus: str | None = None
    baselines: bool = True
    label: str | None = None
    # matplotlib's keywords for the simulation's lines, by their full names.
    style: Mapping[str, Any] = field(default_factory=dict)
    # Whether the cells keep their usual colours, even if lines of the Axes have those already.
    repeats_colours: bool = False


def plot_variable(
    results: xr.DataTree | str | os.PathLike[str],
    name: str,
    against: str = "time",
    *,
    minus: str | None = None,
    ax: Axes | None = None,
    width: float | None = None,
    baselines: bool = True,
    label: str | None = None,
    **line_style: Any,
) -> Axes:
    """Draw a variable's mean over the replicas, with 95% intervals, and return the Axes.

    `against` is "time", or a swept key, along which the tail means of the summary are drawn. It may
    be another variable: then each cell is a point, and a lone cell is a path through time. `minus`
    names a baseline, which is subtracted from the variables replica by replica.

    Every other cell, and every entry of a variable that is not a single number, gets a line of its
    own. Pick fewer with `results.sel(...)`. `label` names the lines in the legend, and further
    keywords are those of matplotlib's `plot`.

    A given `ax` keeps its owner's style, and the new lines get colours that it does not have yet.
    Without one, `width` lays a new figure out for printing at so many inches.
    """
    try:
        style = cbook.normalize_kwargs(line_style, Line2D)
        Line2D([], [], **style)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"matplotlib's lines do not take these keywords: {error}") from None
    tree = as_results(results)
    if ax is None:
        with styled(width):
            ax = panels(1, 1, (4.6, 2.6))[1][0, 0]
    elif width is not None:
        raise InputError("`width` is for a new figure. Leave out either it or `ax`.")
    figure = ax.figure
    with figure.own_style() if isinstance(figure, StyledFigure) else nullcontext():
        earlier = _entries_so_far(ax)
        request = _Request(name, against, minus, baselines, label, style)
        entries = _without_repeats([*earlier, *_draw_variable(ax, tree, request, tail_start(tree))])
        if len(entries) > 5:
            ax.legend(handles=entries, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
        elif len(entries) > 1 or label:
            ax.legend(handles=entries, frameon=False)
        add_fonts(ax)
        if isinstance(figure, StyledFigure):
            fit_labels(figure)
        else:
            ax.title.set_wrap(True)
    return ax


def variable_figure(results: xr.DataTree, name: str, against: str, minus: str | None) -> Figure:
    """Return a whole figure of one variable with its baselines. Call it within `styled`."""
    figure, ((axes,),) = panels(1, 1, (4.6, 2.8))
    request = _Request(name, against, minus)
    legend_below(figure, _draw_variable(axes, results, request, tail_start(results)))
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
            request = _Request(name, against, baselines=False, style=style, repeats_colours=True)
            entries = _draw_variable(axes, tree, request, start)
            if len(entries) > 1:
                cells = {str(entry.get_label()): entry.get_color() for entry in entries}
                of_cells |= {
                    label: legend_entry(label, color=colour) for label, colour in cells.items()
                }
        axes.set_title("")
    marker = "" if against == "time" else "o"
    of_runs = [
        legend_entry(as_text(run), color="black", marker=marker, **style)
        for run, style in zip(runs, _RUN_STYLES, strict=True)
    ]
    legend_below(figure, [*of_cells.values(), *of_runs], title)
    return figure


def _draw_variable(
    axes: Axes, results: xr.DataTree, request: _Request, start: float
) -> list[Line2D]:
    """Draw a variable, and return the entries of its legend.

    Along a swept key, the values are means over the run from the share `start` on.
    """
    runs, page = results.to_dataset(), pages_of(results)[0]
    facets = {axis.name: Facet.along(axis, results) for axis in scenario_of(results).axes}
    names, across = _variables_and_axis(request, runs, facets, page)
    # A key that moves with another lies on that one's dimension.
    leaders = {key: axis for axis in scenario_of(results).axes for key in axis.coordinates}
    along = Facet(leaders[across.axis], across.positions) if across and across.axis else Facet()
    dim = along.axis.name if along.axis else "snapshot"
    sizes = {str(d): size for name in names for d, size in runs[name].sizes.items()}
    sizes = {d: size for d, size in sizes.items() if d not in (dim, "replica", "snapshot")}
    lines = [dict(zip(sizes, at, strict=True)) for at in np.ndindex(*sizes.values())]
    series = _series(axes, runs, spread_over(lines, MAX_LINES), facets, request)
    style = {key: value for key, value in request.style.items() if key != "color"}

    def in_order(group: xr.Dataset) -> xr.Dataset:
        """Return what the painter reads of a group, in the order of the swept values."""
        group = group[[needed for needed in {*names, "diverged", "flagged"} if needed in group]]
        if across is None:
            return group
        return selected(group, {dim: along.values}) if dim in group.dims else group.expand_dims(dim)

    groups = {
        role: in_order(group)
        for role, group in (baselines_of(results) if request.baselines else {}).items()
        if role != request.minus and all(name in group for name in names)
    }
    # Where runs share the Axes, a baseline's colour tells whose it is.
    is_one_of_several = len(series) == 1 and (request.label or _has_data(axes))
    painter = Painter(
        results,
        in_order(runs),
        groups,
        across,
        start,
        page.has_log_time,
        prediction_leads=False,
        minus=in_order(baseline_with(results, request.minus, names)) if request.minus else None,
        shared_colour=series[0].colour if is_one_of_several else "black",
    )
    # The entries of points along a sweep show their marker too.
    look = {"marker": "o"} if across and len(names) == 1 else {}
    entries = [
        legend_entry(line.label or "simulation", color=line.colour, **look | style)
        for line in series
    ]
    if len(names) == 1:
        _draw_along(axes, page, painter, request, series, style)
        entries += painter.baseline_entries()
    else:
        entries += _draw_relation(axes, page, painter, request, series, style)
    axes.set_ylabel(_axis_label(runs[request.name], request.minus))
    if request.minus:
        axes.axhline(0, color=MUTED, linewidth=0.6, zorder=0)
    if across and (title := _title_of_means(runs, names, start)):
        axes.set_title(title)
    if len(lines) > len(series):
        entries.append(legend_entry(f"{len(series)} of {len(lines)} lines", color="none"))
    return entries


def _draw_along(
    axes: Axes,
    page: Page,
    painter: Painter,
    request: _Request,
    series: Sequence[Series],
    style: Mapping[str, Any],
) -> None:
    """Draw a variable against time or a swept key, and widen the Axes to hold earlier runs too."""
    is_shared = _has_data(axes)
    earlier_x, earlier_heights = axes.get_xlim(), drawn_heights(axes) if is_shared else np.empty(0)
    if is_shared:
        _refuse_other_names(axes, painter.across)
        if axes.get_yscale() == "log":  # Its limits were set for the earlier runs alone.
            axes.autoscale(axis="y")
    means = painter.draw(axes, request.name, series, **style)
    if painter.across is None:
        axes.set_xlabel(page.time_label)
        if page.has_log_time:
            log_time(axes, painter.runs["time"])
    if is_shared and not axes.get_autoscalex_on():
        left, right = axes.get_xlim()
        can_show = earlier_x[0] > 0 or axes.get_xscale() != "log"
        axes.set_xlim(min(left, earlier_x[0]) if can_show else left, max(right, earlier_x[1]))
    if measurement_of(page.results, request.name).log_scale and not request.minus:
        # A baseline's loss may fall by many decades, and the scale should suit the simulation.
        log_y_if_wide(axes, np.append(means, earlier_heights))


def _draw_relation(
    axes: Axes,
    page: Page,
    painter: Painter,
    request: _Request,
    series: Sequence[Series],
    style: Mapping[str, Any],
) -> list[Line2D]:
    """Draw a variable against another, and return the legend's entries other than the series'."""
    if painter.across:
        labels = painter.across.labels
    else:
        times = painter.runs["time"].values.ravel().tolist()
        labels = [f"{page.time_label} {as_text(time)}" for time in times]
    relation = Relation(painter, request.against, request.name, labels)
    axes.autoscale()
    means = relation.draw(axes, series, **style)
    axes.set_xlabel(_axis_label(painter.runs[request.against], request.minus, " "))
    if not request.minus:
        x = means[..., 0][means[..., 0] > 0]
        is_wide = x.size and x.max() > 10 * x.min()
        if is_wide and measurement_of(page.results, request.against).log_scale:
            axes.set_xscale("log")
        if measurement_of(page.results, request.name).log_scale:
            log_y_if_wide(axes, drawn_heights(axes))
    return relation.legend_entries(means, has_shapes="marker" not in style)


def _variables_and_axis(
    request: _Request, runs: xr.Dataset, facets: dict[str, Facet], page: Page
) -> tuple[list[str], Facet | None]:
    """Return the one or two variables to draw, and the swept values that a line runs through.

    The latter is None for time. A user names an axis by its own name or by its whole key.
    """
    name, against = request.name, request.against
    if name not in runs.data_vars:
        raise InputError(f"The results have no variable '{name}'. {suggest(name, map(str, runs))}")
    swept = dict(facets)
    for facet in facets.values():
        for key in facet.axis.coordinates if facet.axis else ():
            positions = facet.positions
            if not isinstance(key.labels[0], str):
                positions = tuple(sorted(positions, key=key.labels.__getitem__))
            swept |= dict.fromkeys([key.name, key.key], Facet(key, positions))
    if against in swept:
        return [name], swept[against]
    if against != "time" and against not in runs.data_vars:
        known = ["time", *swept, *map(str, runs)]
        raise InputError(
            f"'{against}' is not swept here, nor a variable. {suggest(against, known)}"
        )
    names = [name] if against == "time" else [name, against]
    if against != "time" and page.columns.axis:
        return names, page.columns
    for final in names:
        if "snapshot" not in runs[final].dims:
            raise InputError(f"{final} has one value for each path. Draw it across a sweep.")
    return names, None


def _series(
    axes: Axes,
    runs: xr.Dataset,
    lines: Sequence[Mapping[str, int]],
    facets: dict[str, Facet],
    request: _Request,
) -> list[Series]:
    """Give each line its colour and its label."""
    count, ordered = len(lines), len(lines) > 3
    if "color" in request.style:
        palette = [request.style["color"]] * count
    elif request.repeats_colours:
        palette = colours(count, ordered)
    else:
        palette = unused_colours(count, ordered, [line.get_color() for line in axes.lines])
    labels = [", ".join(filter(None, [request.label, _label(runs, at, facets)])) for at in lines]
    return [
        Series(at, colour, label=label or None)
        for at, colour, label in zip(lines, palette, labels, strict=True)
    ]


def _label(runs: xr.Dataset, at: Mapping[str, int], facets: dict[str, Facet]) -> str:
    """Name one line by its position on each dimension that has several."""
    settings = []
    for dim, position in at.items():
        if runs.sizes[dim] > 1:
            label = as_text(runs[dim].values.tolist()[position])
            symbol = facets[dim].symbol if dim in facets else dim.replace("_", " ")
            settings.append(label if dim == "case" else f"{symbol} = {label}")
    return ", ".join(settings)


def _title_of_means(runs: xr.Dataset, names: Sequence[str], start: float) -> str:
    """Say of which part of the run these variables' values along a sweep are."""
    evolving = [name for name in names if "snapshot" in runs[name].dims]
    # Such a variable was measured afterwards, from the final weights.
    at_end = [name for name in evolving if runs[name].count("snapshot").max() == 1]
    if at_end == evolving:
        return "at the end of the run" if at_end else ""
    over_the_tail = f"means over {tail_in_words(start)}"
    return f"{over_the_tail}; {as_text(at_end[0])} at its end" if at_end else over_the_tail


def _axis_label(variable: xr.DataArray, minus: str | None, gap: str = "\n") -> str:
    label = variable.attrs.get("long_name", variable.name)
    return f"{label},{gap}minus {minus}" if minus else label


def _has_data(axes: Axes) -> bool:
    """Tell whether an Axes has a line of data, and not only such as `axhline` draws."""
    return any(line.get_transform() == axes.transData for line in axes.lines)


def _refuse_other_names(axes: Axes, across: Facet | None) -> None:
    """Refuse to write other names under the points that an Axes has already."""
    if across and not across.numeric and isinstance(axes.xaxis.get_major_locator(), FixedLocator):
        shown = [tick.get_text() for tick in axes.get_xticklabels()]
        if shown != list(map(as_text, across.values)):
            problem = f"This Axes has {', '.join(shown)[:200]} on its x axis."
            raise InputError(f"{problem} Select the same in both results, in the same order.")


def _entries_so_far(axes: Axes) -> list[Line2D]:
    """Return the entries of an Axes' legend, and those of the labelled things that it lacks."""
    legend = axes.get_legend()
    entries = list(legend.legend_handles) if legend else []
    listed = {entry.get_label() for entry in entries if entry}
    handles, labels = axes.get_legend_handles_labels()
    entries += [
        handle for handle, label in zip(handles, labels, strict=True) if label not in listed
    ]
    return cast(list[Line2D], list(filter(None, entries)))


def _without_repeats(entries: Sequence[Line2D]) -> list[Line2D]:
    """Keep one of the entries that have the same label and colour."""

    def look(entry: Line2D) -> tuple[object, str]:
        return entry.get_label(), to_hex(entry.get_color()) if isinstance(entry, Line2D) else ""

    return list({look(entry): entry for entry in entries}.values())
