"""Measurements against time, with bands over the replicas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from dropsde.registry import BASELINES
from dropsde.report.pages import Page, Side, at, constant_along
from dropsde.report.style import (
    FAINT,
    OUTSIDE,
    fitting,
    key,
    legend_below,
    log_y_if_wide,
    marks,
    panels,
)
from dropsde.results.statistics import healthy
from dropsde.results.tree import PREDICTED, flagged, own_scalars

MAX_PANELS, MAX_LINES = 4, 7
_DOTS = 25


def time_course(page: Page) -> Figure:
    """The course of training is shown as means over the replicas, with their 95% intervals."""
    names = dict.fromkeys(["loss", "regularizer", page.headline[0]])
    # Under label noise, for one, R never changes.
    changing = [name for name in names if not constant_along(page.runs[name], "snapshot")]
    return curves(page, changing or ["loss"])


def own_measurements(page: Page) -> Figure | None:
    """Your own measurements are shown as means over the replicas, with their 95% intervals."""
    # The first is in the time course already.
    names = own_scalars(page.results)[1 : MAX_PANELS + 1]
    return curves(page, names) if names else None


def curves(page: Page, names: Sequence[str]) -> Figure:
    """A panel for each variable and each of the page's rows; a colour for each column."""
    page = page.thinned(fitting(MAX_PANELS, 0.85), MAX_LINES)
    if len(page.rows) == 1:
        figure, grid = panels(1, len(names), sharex=True)
        grid = grid.T
    else:
        figure, grid = panels(len(names), len(page.rows), (2.6, 1.9), sharex=True, sharey="row")
    for name, line in zip(names, grid, strict=True):
        against_time(line, page, name)
    for axes, label in zip(grid[0], page.rows.labels, strict=True):
        axes.set_title(label)
    for axes in grid.flat if len(page.rows) == 1 else grid[-1]:
        axes.set_xlabel(page.time_label)
    legend_below(figure, legend_of(page, page.columns), page.title)
    return figure


def against_time(line: Sequence[Axes], page: Page, name: str) -> None:
    """Draw a variable on one panel for each of the page's rows."""
    logarithmic = page.has_log_time
    estimates, theory = page.mean(name), page.prediction
    for row, axes in enumerate(line):
        for column, colour in enumerate(page.columns.colours):
            dots = None
            if theory is not None and name in theory:
                dots = marks(colour, is_open=bool(at(flagged(theory), row, column)))
            band(axes, at(estimates, row, column), colour, logarithmic, dots)
        for baseline_name, baseline in page.baselines.items():
            if name in baseline:
                mean = healthy(baseline, name).isel(page_row=row).mean("replica")
                outside = flagged(baseline).isel(page_row=row).values
                _baseline(axes, mean, outside, page, baseline_name)
    first = line[0]
    first.set_ylabel(page.runs[name].attrs["long_name"])
    if logarithmic:
        log_time(first, page.runs["time"])
    if page.is_logarithmic(name):
        log_y_if_wide(first, estimates["mean"])
        first.yaxis.set_minor_locator(NullLocator())


def legend_of(page: Page, side: Side | None, marker: str = "") -> list[Any]:
    """Return the keys of one side's colours, and of the baselines."""
    theory = page.prediction
    style = {"marker": marker} if theory is None else {"marker": "o", "linestyle": ""}
    coloured = zip(side.labels, side.colours, strict=True) if side else [("", "black")]
    handles = [key(label or "simulation", color=colour, **style) for label, colour in coloured]
    for name in page.baselines:
        handles.append(key(name, color="black", linestyle=BASELINES[name].dashes, linewidth=1))
    if any(flagged(baseline).any() for baseline in page.baselines.values()):
        dots = {} if theory is None else marks("black", is_open=True) | {"mec": "black"}
        faint = {"linestyle": "solid", "color": to_rgba("black", FAINT)}
        handles.append(key(OUTSIDE, **dots | faint))
    return handles


def cell_panels(page: Page, label: str) -> tuple[Page, Figure, np.ndarray, bool]:
    """An empty panel against time for each cell of a thinned page, and whether that is log time."""
    page = page.thinned(MAX_PANELS, 5 if len(page.rows) == 1 else fitting(5, 0.85))
    figure, grid = panels(len(page.rows), len(page.columns), (2.1, 1.9), sharex=True, sharey="row")
    logarithmic = page.has_log_time
    if logarithmic:
        log_time(grid[0, 0], page.runs["time"])
    for top, bottom, title in zip(grid[0], grid[-1], page.columns.labels, strict=True):
        top.set_title(title)
        bottom.set_xlabel(page.time_label)
    for axes, title in zip(grid[:, 0], page.rows.labels, strict=True):
        axes.set_ylabel(f"{title}\n{label}".strip())
    return page, figure, grid, logarithmic


def log_time(axes: Axes, times: xr.DataArray) -> None:
    """Set the range from the snapshots, since paths that diverged at once leave nothing to draw."""
    first, last = float(times.where(times > 0).min()), float(times.max())
    margin = max(1.1, (last / first) ** 0.04)
    axes.set_xlim(first / margin, last * margin)
    axes.set_xscale("log")
    axes.xaxis.set_minor_locator(NullLocator())


def band(
    axes: Axes,
    estimate: xr.Dataset,
    colour: Any,
    skip_start: bool = False,
    dots: dict[str, Any] | None = None,
    **style: Any,
) -> None:
    """Draw a mean and its interval. With `dots`, the line is left to a prediction."""
    time, mean, low, high = (
        estimate[part].values[int(skip_start) :] for part in ("time", "mean", "low", "high")
    )
    if dots:
        spaced = np.log(time) if skip_start else time
        stages = np.linspace(np.nanmin(spaced), np.nanmax(spaced), _DOTS)
        shown = np.unique(np.nanargmin(abs(spaced[:, None] - stages), axis=0))
        axes.plot(time[shown], mean[shown], **dots, markersize=2.6, zorder=3)
        axes.vlines(time[shown], low[shown], high[shown], color=colour, linewidth=0.5, alpha=0.45)
    else:
        marker = "o" if np.isfinite(mean).sum() < 3 else ""
        axes.plot(time, mean, color=colour, marker=marker, **style)
        axes.fill_between(time, low, high, color=colour, alpha=0.18, linewidth=0)


def _baseline(axes: Axes, mean: xr.DataArray, outside: np.ndarray, page: Page, name: str) -> None:
    """Draw it in black where one line serves every column, unless it is the prediction.

    A theory is drawn faintly in the columns that lie `outside` its range.
    """
    dashes, leads, skip_start = BASELINES[name].dashes, name == PREDICTED, page.has_log_time
    shared = constant_along(mean, "page_column") and not leads
    plain = dashes == "solid" and not leads
    for column, colour in enumerate(["black"] if shared else page.columns.colours):
        line = mean.isel(page_column=column, snapshot=slice(int(skip_start), None))
        style: dict[str, Any] = {
            "color": "black" if plain else colour,
            "linewidth": 0.7 if plain else 1,
            "alpha": FAINT if (outside.all() if shared else outside[column]) else 1,
        }
        axes.plot(line["time"], line, linestyle=dashes, **style)
