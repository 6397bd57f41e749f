"""Measurements against time, with bands over the replicas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from dropsde.registry import DASHES
from dropsde.report.pages import Page, at, constant_along
from dropsde.report.style import key, legend_below, log_y_if_wide, panels
from dropsde.results.statistics import healthy, interval
from dropsde.results.tree import own_scalars

MAX_PANELS, MAX_LINES = 4, 7


def time_course(page: Page) -> Figure:
    """Means over the replicas against time, with 95% bands."""
    names = dict.fromkeys(["loss", "regularizer", page.headline[0]])
    return curves(page, list(names))


def own_measurements(page: Page) -> Figure | None:
    """Your own measurements against time, as means over the replicas with 95% bands."""
    # The first is in the time course already.
    names = own_scalars(page.results)[1 : MAX_PANELS + 1]
    return curves(page, names) if names else None


def curves(page: Page, names: Sequence[str]) -> Figure:
    """A panel for each variable and each of the page's rows; a colour for each column."""
    page = page.thinned(MAX_PANELS, MAX_LINES)
    runs, baselines = page.runs, page.baselines
    if len(page.rows) == 1:
        figure, grid = panels(1, len(names), sharex=True)
        grid = grid.T
    else:
        figure, grid = panels(len(names), len(page.rows), (2.6, 1.9), sharex=True, sharey="row")
    logarithmic = all(cell.record.spacing == "log" for cell in page.cells)
    for name, line in zip(names, grid, strict=True):
        estimates = interval(healthy(runs, name))
        for row, axes in enumerate(line):
            for column, colour in enumerate(page.columns.colours):
                band(axes, at(estimates, row, column), colour, logarithmic)
            for baseline_name, baseline in baselines.items():
                if name in baseline:
                    mean = healthy(baseline, name).isel(page_row=row).mean("replica")
                    _baseline(axes, mean, page, DASHES[baseline_name], logarithmic)
        line[0].set_ylabel(runs[name].attrs["long_name"])
        if page.cells[0].model.is_logarithmic(name):
            log_y_if_wide(line[0], estimates["mean"])
            # A baseline that falls to rounding error would flatten everything else.
            if line[0].get_yscale() == "log":
                floor = float(estimates["mean"].where(estimates["mean"] > 0).min()) / 300
                line[0].set_ylim(bottom=max(line[0].get_ylim()[0], floor))
                line[0].yaxis.set_minor_locator(NullLocator())

    for axes, label in zip(grid[0], page.rows.labels, strict=True):
        axes.set_title(label)
    for axes in grid.flat if len(page.rows) == 1 else grid[-1]:
        axes.set_xlabel(page.time_label)
    if logarithmic:
        grid[0, 0].set_xscale("log")
        grid[0, 0].xaxis.set_minor_locator(NullLocator())
    labelled = zip(page.columns.labels, page.columns.colours, strict=True)
    handles = [key(label or "simulation", color=colour) for label, colour in labelled]
    handles += [key(name, color="black", linestyle=DASHES[name], linewidth=1) for name in baselines]
    legend_below(figure, handles, page.title)
    return figure


def cell_panels(page: Page, label: str) -> tuple[Page, Figure, np.ndarray, bool]:
    """An empty panel against time for each cell of a thinned page, and whether that is log time."""
    page = page.thinned(MAX_PANELS, 5)
    figure, grid = panels(len(page.rows), len(page.columns), (2.1, 1.9), sharex=True, sharey="row")
    logarithmic = all(cell.record.spacing == "log" for cell in page.cells)
    if logarithmic:
        grid[0, 0].set_xscale("log")
        grid[0, 0].xaxis.set_minor_locator(NullLocator())
    for top, bottom, title in zip(grid[0], grid[-1], page.columns.labels, strict=True):
        top.set_title(title)
        bottom.set_xlabel(page.time_label)
    for axes, title in zip(grid[:, 0], page.rows.labels, strict=True):
        axes.set_ylabel(f"{title}\n{label}".strip())
    return page, figure, grid, logarithmic


def band(axes: Axes, estimate: xr.Dataset, colour: Any, skip_start: bool = False) -> None:
    time, mean, low, high = (
        estimate[part].values[int(skip_start) :] for part in ("time", "mean", "low", "high")
    )
    axes.plot(time, mean, color=colour, marker="o" if np.isfinite(mean).sum() < 3 else "")
    axes.fill_between(time, low, high, color=colour, alpha=0.18, linewidth=0)


def _baseline(axes: Axes, mean: xr.DataArray, page: Page, dashes: Any, skip_start: bool) -> None:
    """In black where one line serves every column."""
    shared = constant_along(mean, "page_column")
    for column, colour in enumerate(["black"] if shared else page.columns.colours):
        line = mean.isel(page_column=column, snapshot=slice(int(skip_start), None))
        thin = 0.7 if dashes == "solid" else 1
        axes.plot(
            line["time"],
            line,
            color="black" if dashes == "solid" else colour,
            linestyle=dashes,
            linewidth=thin,
        )
