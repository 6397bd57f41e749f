"""The figures that every model has: its quantities against time, across the sweep, and as a map.

The docstring of a figure's function is its caption.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from dropsde.registry import BASELINES
from dropsde.report.answer import RAISED
from dropsde.report.figures.pages import Facet, FigureOptions, Page, constant_along
from dropsde.report.figures.painter import Painter, Series, log_time
from dropsde.report.figures.style import (
    as_text,
    drawn_heights,
    fitting,
    legend_below,
    legend_entry,
    log_y_if_wide,
    panels,
)
from dropsde.results.headline import NOISELESS, Headline
from dropsde.results.tails import tail_mean
from dropsde.results.tree import own_scalars

MAX_PANELS, MAX_TIME_LINES, MAX_SWEEP_LINES = 4, 7, 6
# The most cells along a map's side that get their number written in them.
_MAX_ANNOTATED = 7
# The most cases in a panel that stands beside others, and in any panel.
_MAX_CASES_ABREAST, _MAX_CASES = 8, 60


@FigureOptions(once=True)
def headline(page: Page) -> Figure | None:
    """Each point is a mean over the replicas late in the run, and its bar is a 95% interval."""
    if not page.columns.axis or not (quantities := Headline(page.results).quantities):
        return None
    name, key = quantities[0].name, page.columns.axis.key
    columns = 200 if page.columns.numeric else fitting(_MAX_CASES, 0.15)
    page = page.thinned(MAX_SWEEP_LINES, columns)
    figure, ((axes,),) = panels(1, 1, (4.4, 2.3))
    noiseless = {
        r: group for r, group in page.baselines.items() if r == NOISELESS and name in group
    }
    across_sweep(axes, page, name, replace(Painter.of(page, page.columns), baselines=noiseless))
    if key in RAISED:
        axes.set_xlabel(f"{axes.get_xlabel()}  ({RAISED[key]} to the right)")
    entries = page.rows.legend_entries("with noise", marker="o")
    if noiseless:
        dashes = BASELINES[NOISELESS].dashes
        entries.append(legend_entry("no noise", color="black", linestyle=dashes, linewidth=1))
    legend_below(figure, entries if len(entries) > 1 else [], page.title)
    return figure


def time_course(page: Page) -> Figure:
    """The course of training is shown as means over the replicas, with their 95% intervals."""
    names = dict.fromkeys(["loss", "regularizer", page.headline[0]])
    # Under label noise, for one, R never changes.
    changing = [name for name in names if not constant_along(page.runs[name], "snapshot")]
    return curves(page, changing or ["loss"])


def own_measurements(page: Page) -> Figure | None:
    """What you asked to measure is shown as means over the replicas, with their 95% intervals."""
    # The first is in the time course already.
    names = own_scalars(page.results)[1 : MAX_PANELS + 1]
    return curves(page, names) if names else None


@FigureOptions(when=lambda page: page.prediction is None)
def final_values(page: Page, names: Sequence[str] = ()) -> Figure | None:
    """The headline quantities are shown across the sweep, with their 95% intervals."""
    if not page.columns.axis:
        return None
    columns = 200 if page.columns.numeric else fitting(_MAX_CASES, 0.09)
    page = page.thinned(MAX_SWEEP_LINES, columns)
    names = names or page.headline[:4]
    if page.columns.numeric or len(page.columns) <= _MAX_CASES_ABREAST:
        figure, grid = panels(1, len(names))
    else:
        # Many cases need the whole width, and their names only once.
        size = max(6, 0.16 * len(page.columns)), 1.5 + 1 / len(names)
        figure, grid = panels(len(names), 1, size, sharex=True)
    for name, axes in zip(names, grid.flat, strict=True):
        across_sweep(axes, page, name)
    legend_below(figure, legend_of(page, page.rows, marker="o"), _title_of_means(page))
    return figure


@FigureOptions(when=lambda page: len(page.rows) > 2)
def final_map(page: Page) -> Figure | None:
    """The headline quantities are shown as a map over two axes of the sweep."""
    if not page.rows.axis:
        return None
    names = page.headline[:3]
    if fitting(3, 2.4) < len(names):
        figure, grid = panels(len(names), 1, (4, 1.7))
    else:
        figure, grid = panels(1, len(names), (3.5, 1.6))
    for name, axes in zip(names, grid.flat, strict=True):
        _draw_map(figure, axes, page, name)
    legend_below(figure, [], _title_of_means(page))
    return figure


def curves(page: Page, names: Sequence[str]) -> Figure:
    """Draw variables against time: a panel for each of them and each row, a colour per column."""
    page = page.thinned(fitting(MAX_PANELS, 0.85), MAX_TIME_LINES)
    if len(page.rows) == 1:
        figure, grid = panels(1, len(names), sharex=True)
        grid = grid.T
    else:
        figure, grid = panels(len(names), len(page.rows), (2.6, 1.9), sharex=True, sharey="row")
    for name, panels_of_variable in zip(names, grid, strict=True):
        against_time(panels_of_variable, page, name)
    for axes, label in zip(grid[0], page.rows.labels, strict=True):
        axes.set_title(label)
    for axes in grid.flat if len(page.rows) == 1 else grid[-1]:
        axes.set_xlabel(page.time_label)
    legend_below(figure, legend_of(page, page.columns), page.title)
    return figure


def against_time(row_panels: Sequence[Axes], page: Page, name: str) -> None:
    """Draw a variable against time, on one panel for each of the page's rows. They share axes."""
    painter, means = Painter.of(page), []
    for row, axes in enumerate(row_panels):
        series = [
            Series({"page_row": row, "page_column": column}, colour)
            for column, colour in enumerate(page.columns.colours)
        ]
        means.append(painter.draw(axes, name, series))
    first = row_panels[0]
    first.set_ylabel(page.runs[name].attrs["long_name"])
    if page.has_log_time:
        log_time(first, page.runs["time"])
    if page.is_logarithmic(name):
        log_y_if_wide(first, means)
        first.yaxis.set_minor_locator(NullLocator())


def across_sweep(axes: Axes, page: Page, name: str, painter: Painter | None = None) -> None:
    """Draw a variable's tail means along the page's columns, with a colour for each row."""
    spacing, middle = 0 if page.columns.numeric else 0.08, (len(page.rows) - 1) / 2
    series = [
        Series({"page_row": row}, colour, shift=spacing * (row - middle))
        for row, colour in enumerate(page.rows.colours)
    ]
    (painter or Painter.of(page, page.columns)).draw(axes, name, series)
    axes.set_ylabel(page.runs[name].attrs["long_name"])
    if page.is_logarithmic(name):
        log_y_if_wide(axes, drawn_heights(axes))


def legend_of(page: Page, coloured: Facet | None, marker: str = "") -> list[Line2D]:
    """Return the legend's entries for a facet's colours, or else for black, and the baselines."""
    style = {"marker": marker} if page.prediction is None else {"marker": "o", "linestyle": ""}
    if coloured:
        entries = coloured.legend_entries("simulation", **style)
    else:
        entries = [legend_entry("simulation", color="black", **style)]
    return entries + Painter.of(page).baseline_entries()


def cell_panels(page: Page, label: str) -> tuple[Page, Figure, np.ndarray, bool]:
    """Lay out an empty panel against time for each cell, with `label` on the y axis.

    Returns the page thinned to what fits, the figure, its axes as (row, column), and whether time
    is logarithmic.
    """
    page = page.thinned(MAX_PANELS, 5 if len(page.rows) == 1 else fitting(5, 0.85))
    figure, grid = panels(len(page.rows), len(page.columns), (2.1, 1.9), sharex=True, sharey="row")
    if page.has_log_time:
        log_time(grid[0, 0], page.runs["time"])
    for top, bottom, title in zip(grid[0], grid[-1], page.columns.labels, strict=True):
        top.set_title(title)
        bottom.set_xlabel(page.time_label)
    for axes, title in zip(grid[:, 0], page.rows.labels, strict=True):
        axes.set_ylabel(f"{title}\n{label}".strip())
    return page, figure, grid, page.has_log_time


def _title_of_means(page: Page) -> str:
    return ",  ".join(filter(None, [page.over_the_tail, page.title]))


def _draw_map(figure: Figure, axes: Axes, page: Page, name: str) -> None:
    """Colour each cell by a variable's tail mean, and write the numbers in if they fit."""
    tails = tail_mean(page.runs, name, page.tail_start)
    means = tails.mean("replica").transpose("page_row", "page_column").values
    finite = means[np.isfinite(means)]
    logarithmic = page.is_logarithmic(name) and finite.size and 0 < 10 * finite.min() < finite.max()
    norm, written = (LogNorm(), _scientific) if logarithmic else (Normalize(), _one_format(finite))
    mesh = axes.pcolormesh(means, norm=norm, cmap="viridis")
    if max(means.shape) <= _MAX_ANNOTATED:
        look = {"ha": "center", "va": "center", "size": rcParams["xtick.labelsize"] - 0.5}
        for (row, column), mean in np.ndenumerate(means):
            ink = "black" if np.isnan(mean) or norm(mean) > 0.55 else "white"
            label = written(mean) if np.isfinite(mean) else "\N{EN DASH}"
            axes.text(column + 0.5, row + 0.5, label, color=ink, in_layout=False, **look)
    bar = figure.colorbar(mesh, ax=axes, aspect=14, pad=0.02)
    bar.set_ticks(LogLocator(numticks=5) if logarithmic else MaxNLocator(4))
    bar.formatter = FuncFormatter(lambda value, _: written(value))
    bar.ax.yaxis.set_minor_locator(NullLocator())
    _label_cells(axes.xaxis, page.columns)
    _label_cells(axes.yaxis, page.rows)
    axes.set_title(page.runs[name].attrs["long_name"])
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def _label_cells(axis: Axis, facet: Facet) -> None:
    """Put a facet's values at the centres of a map's cells, or five of them if there are many."""
    labelled = facet if len(facet) <= _MAX_ANNOTATED else facet.thinned(5)
    centres = [facet.positions.index(position) + 0.5 for position in labelled.positions]
    axis.set_ticks(centres, [as_text(value) for value in labelled.values])
    axis.set_label_text(facet.symbol)


def _one_format(values: np.ndarray) -> Callable[[float], str]:
    """Return a function that writes each of these numbers with the digits to tell them apart."""
    size = float(abs(values).max(initial=0)) or 1
    if not 1e-3 <= size < 1e5:
        return _scientific
    scale = max(float(np.ptp(values)) if values.size else 0, size / 100)
    places = max(0, 1 - math.floor(math.log10(scale)))
    return lambda value: f"{value:.{places}f}".replace("-", "\N{MINUS SIGN}")


def _scientific(value: float) -> str:
    digits, power = f"{value:.1e}".split("e")
    return f"{digits}e{int(power)}".replace("-", "\N{MINUS SIGN}")
