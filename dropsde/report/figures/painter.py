"""Any one variable on a given Axes, against time or against a swept key."""

import os
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from dropsde.errors import InputError, suggest
from dropsde.registry import BASELINES
from dropsde.report.figures.pages import Facet, pages_of
from dropsde.report.figures.quantities import band, error_bars, log_time
from dropsde.report.figures.style import (
    FAINT,
    OUTSIDE,
    add_fonts,
    as_text,
    colours,
    legend_entry,
    log_y_if_wide,
    panels,
    styled,
)
from dropsde.results.netcdf import as_results
from dropsde.results.statistics import healthy, spread_over
from dropsde.results.tails import tail_mean, tail_start
from dropsde.results.tree import (
    baselines_of,
    flagged,
    mean_of,
    measurement_of,
    scenario_of,
    selected,
)
from dropsde.wording import tail_in_words

MAX_LINES = 15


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
    handles = draw_variable(ax, tree, name, against, tail_start(tree), baselines)
    if len(handles) > 1:
        place: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
        ax.legend(handles=handles, frameon=False, **place if len(handles) > 5 else {})
    add_fonts(ax)
    return ax


def draw_variable(
    axes: Axes,
    results: xr.DataTree,
    name: str,
    against: str,
    start: float,
    baselines: bool,
    **style: Any,
) -> list[Any]:
    """Draw it with some `style` for its lines, and return the keys of a legend.

    Along a swept key, the values are means over the run from the share `start` on.
    """
    runs, page = results.to_dataset(), pages_of(results)[0]
    if name not in runs:
        raise InputError(f"The results have no variable '{name}'. {suggest(name, map(str, runs))}")
    sides = {each.name: Facet.along(each, results) for each in scenario_of(results).axes}
    across = None if against == "time" else _side_named(against, sides)
    if across is None and "snapshot" not in runs[name].dims:
        raise InputError(f"{name} has one value for each path. Draw it against a swept key.")
    along = across.axis.name if across and across.axis else "snapshot"

    def in_order(values: xr.DataArray) -> xr.DataArray:
        if across and along in values.dims:
            return selected(values, {along: across.values})
        return values.expand_dims(along)

    def values_of(group: xr.Dataset) -> xr.DataArray:
        if across is None:
            return healthy(group, name)
        return in_order(tail_mean(group, name, start))

    values, logarithmic = values_of(runs), measurement_of(results, name).log_scale
    sizes = {str(dim): size for dim, size in values.sizes.items() if dim not in (along, "replica")}
    every = [dict(zip(sizes, at, strict=True)) for at in np.ndindex(*sizes.values())]
    lines = spread_over(every, MAX_LINES)
    palette, handles = colours(len(lines), ordered=len(lines) > 3), []
    skip = int(across is None and page.has_log_time)
    x = across.as_x_axis(axes) if across else None
    for line, colour in zip(lines, palette, strict=True):
        estimates = mean_of(results, name, values.isel(line))
        if across and x is not None:
            error_bars(axes, x, estimates, colour, across.numeric, **style)
        else:
            band(axes, estimates, colour, bool(skip), **style)
        handles.append(legend_entry(_label(values, line, sides) or "simulation", color=colour))
    for role, baseline in baselines_of(results).items() if baselines else ():
        if name in baseline:
            means = [values_of(baseline).isel(line).mean("replica") for line in lines]
            shared = all(each.variable.equals(means[0].variable) for each in means)
            look = {"linestyle": BASELINES[role].dashes, "linewidth": 0.7}
            outside = in_order(flagged(baseline))
            for line, mean, colour in zip(
                lines, means, ["black"] if shared else palette, strict=False
            ):
                places = mean["time"].values if x is None else x
                is_faint = outside.isel(line, missing_dims="ignore").values
                firm = np.where(is_faint, np.nan, mean.values)
                axes.plot(places[skip:], firm[skip:], color=colour, **look)
                if is_faint.any():
                    axes.plot(places[skip:], mean.values[skip:], color=colour, alpha=FAINT, **look)
            handles.append(legend_entry(role, color="black", **look))
            if outside.any():
                handles.append(
                    legend_entry(f"{role}, {OUTSIDE}", color="black", alpha=FAINT, **look)
                )
    if len(every) > len(lines):
        handles.append(legend_entry(f"{len(lines)} of {len(every)} lines", linestyle=""))

    axes.set_ylabel(runs[name].attrs.get("long_name", name))
    if across is None:
        axes.set_xlabel(page.time_label)
    elif "snapshot" in runs[name].dims:
        axes.set_title(f"means over {tail_in_words(start)}")
    if skip:
        log_time(axes, runs["time"])
    if logarithmic:
        drawn = [np.asarray(each.get_ydata(), float) for each in axes.lines]
        log_y_if_wide(axes, values.mean("replica") if baselines else np.concatenate(drawn))
    return handles


def _side_named(against: str, sides: dict[str, Facet]) -> Facet:
    by_key = {side.axis.key: side for side in sides.values() if side.axis}
    if against not in sides | by_key:
        raise InputError(f"'{against}' is not swept here. {suggest(against, ['time', *sides])}")
    return (sides | by_key)[against]


def _label(values: xr.DataArray, line: dict[str, int], sides: dict[str, Facet]) -> str:
    words = []
    for dim, position in line.items():
        if values.sizes[dim] > 1:
            label = as_text(values[dim].values[position].item())
            symbol = sides[dim].symbol if dim in sides else dim.replace("_", " ")
            words.append(label if dim == "case" else f"{symbol} = {label}")
    return ", ".join(words)
