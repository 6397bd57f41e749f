"""Measurements against time, with bands over the replicas."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize, to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from scipy.interpolate import pchip_interpolate

from dropsde.registry import BASELINES
from dropsde.report.answer import RAISED
from dropsde.report.figures.pages import Facet, FigureOptions, Page, at, constant_along
from dropsde.report.figures.style import (
    FAINT,
    OUTSIDE,
    as_text,
    fitting,
    legend_below,
    legend_entry,
    log_y_if_wide,
    marks,
    panels,
)
from dropsde.results.headline import NOISELESS, Headline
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


def legend_of(page: Page, side: Facet | None, marker: str = "") -> list[Any]:
    """Return the keys of one side's colours, and of the baselines."""
    theory = page.prediction
    style = {"marker": marker} if theory is None else {"marker": "o", "linestyle": ""}
    coloured = zip(side.labels, side.colours, strict=True) if side else [("", "black")]
    handles = [
        legend_entry(label or "simulation", color=colour, **style) for label, colour in coloured
    ]
    for name in page.baselines:
        handles.append(
            legend_entry(name, color="black", linestyle=BASELINES[name].dashes, linewidth=1)
        )
    if any(flagged(baseline).any() for baseline in page.baselines.values()):
        dots = {} if theory is None else marks("black", is_open=True) | {"mec": "black"}
        faint = {"linestyle": "solid", "color": to_rgba("black", FAINT)}
        handles.append(legend_entry(OUTSIDE, **dots | faint))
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


MAX_SWEEP_LINES = 6
_MAX_ANNOTATED, _MAX_CASES_ABREAST, _MAX_CASES = 7, 8, 60


@FigureOptions(once=True)
def headline(page: Page) -> Figure | None:
    """Each point is a mean over the replicas late in the run, and its bar is a 95% interval."""
    if not page.columns.axis or not (quantities := Headline(page.results).quantities):
        return None
    name = quantities[0].name
    page = page.thinned(MAX_SWEEP_LINES, 200 if page.columns.numeric else fitting(_MAX_CASES, 0.15))
    figure, ((axes,),) = panels(1, 1, (4.4, 2.3))
    x, numeric = page.columns.as_x_axis(axes), page.columns.numeric
    if page.columns.axis and page.columns.axis.key in RAISED:
        axes.set_xlabel(f"{page.columns.symbol}  ({RAISED[page.columns.axis.key]} to the right)")
    estimates, handles = page.mean(name, page.tail_mean(page.runs, name)), []
    for row, (label, colour) in enumerate(zip(page.rows.labels, page.rows.colours, strict=True)):
        error_bars(axes, _beside(x, page, row), estimates.isel(page_row=row), colour, numeric)
        handles.append(legend_entry(label or "with noise", color=colour, marker="o"))
    if name in (baseline := page.baselines.get(NOISELESS, xr.Dataset())):
        _baseline(axes, x, page, baseline, name, NOISELESS)
        handles.append(
            legend_entry(
                "no noise", color="black", linestyle=BASELINES[NOISELESS].dashes, linewidth=1
            )
        )
    _label_values(axes, page, name)
    legend_below(figure, handles if len(handles) > 1 else [], page.title)
    return figure


@FigureOptions(when=lambda page: page.prediction is None)
def final_values(page: Page, names: Sequence[str] = ()) -> Figure | None:
    """The headline quantities are shown across the sweep, with their 95% intervals."""
    if not page.columns.axis:
        return None
    page = page.thinned(MAX_SWEEP_LINES, 200 if page.columns.numeric else fitting(_MAX_CASES, 0.09))
    names = names or page.headline[:4]
    if page.columns.numeric or len(page.columns) <= _MAX_CASES_ABREAST:
        figure, (grid,) = panels(1, len(names))
    else:
        # Many cases need the whole width, and their names only once.
        size = max(6, 0.16 * len(page.columns)), 1.5 + 1 / len(names)
        figure, column = panels(len(names), 1, size, sharex=True)
        grid = column[:, 0]
    for name, axes in zip(names, grid, strict=True):
        across_sweep(axes, page, name)
    title = ",  ".join(filter(None, [page.over_the_tail, page.title]))
    legend_below(figure, legend_of(page, page.rows, marker="o"), title)
    return figure


def across_sweep(axes: Axes, page: Page, name: str) -> None:
    """Draw a variable's tail means along the page's columns."""
    x, theory, numeric = page.columns.as_x_axis(axes), page.prediction, page.columns.numeric
    estimates = page.mean(name, page.tail_mean(page.runs, name))
    for row, colour in enumerate(page.rows.colours):
        places = _beside(x, page, row)
        own = estimates.isel(page_row=row)
        error_bars(axes, places, own, colour, joined=numeric and theory is None)
        if theory is not None and name in theory:
            outside = flagged(theory).isel(page_row=row).values
            axes.plot(places[outside], own["mean"].values[outside], **marks(colour, True), zorder=4)
    for baseline_name, baseline in page.baselines.items():
        if name in baseline:
            _baseline(axes, x, page, baseline, name, baseline_name)
    _label_values(axes, page, name)


def _beside(x: np.ndarray, page: Page, row: int) -> np.ndarray:
    """Move a row's points aside where the axis holds names, so that their bars do not overlap."""
    return x + (0 if page.columns.numeric else 0.08 * (row - (len(page.rows) - 1) / 2))


def _label_values(axes: Axes, page: Page, name: str) -> None:
    axes.set_ylabel(page.runs[name].attrs["long_name"])
    if page.is_logarithmic(name):
        log_y_if_wide(axes, np.concatenate([line.get_ydata() for line in axes.lines]).astype(float))


def error_bars(
    axes: Axes, x: np.ndarray, estimate: xr.Dataset, colour: Any, joined: bool, **style: Any
) -> None:
    mean, low, high = (estimate[part].values for part in ("mean", "low", "high"))
    if joined and len(x) > 20:
        axes.plot(x, mean, color=colour, **style)
        axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
        return
    if not joined:
        style["linestyle"] = ""
    axes.plot(x, mean, marker="o", color=colour, **style)
    axes.vlines(x, low, high, color=colour, linewidth=0.9)


def _baseline(
    axes: Axes, x: np.ndarray, page: Page, baseline: xr.Dataset, name: str, role: str
) -> None:
    """Draw a baseline's tail means. A theory is faint where it is outside its range."""
    mean, outside = page.tail_mean(baseline, name).mean("replica"), flagged(baseline)
    dashes, leads = BASELINES[role].dashes, role == PREDICTED
    shared = constant_along(mean, "page_row") and not leads
    for row, colour in enumerate(["black"] if shared else page.rows.colours):
        y, is_outside = (each.isel(page_row=row).values for each in (mean, outside))
        thickness = 1.2 if leads else 0.7 if dashes == "solid" else 1
        style = {"color": colour, "linestyle": dashes, "linewidth": thickness}
        if page.columns.numeric:
            along, heights = _smoothed(axes, x, y) if leads else (x, y)
            is_faint = np.interp(along, x, is_outside) > 1e-9
        else:
            gaps = np.full(len(x), np.nan)
            along, heights = np.ravel([x - 0.35, x + 0.35, gaps], "F"), np.ravel([y, y, gaps], "F")
            is_faint = is_outside.repeat(3)
        axes.plot(along, np.where(is_faint, np.nan, heights), **style)
        if is_faint.any():
            axes.plot(along, heights, alpha=FAINT, **style)


def _smoothed(axes: Axes, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join a prediction's values by a curve that does not overshoot them."""
    if len(x) < 3 or not (y > 0).all():
        return x, y
    scale = axes.xaxis.get_transform()
    along = scale.transform(x.astype(float))
    dense = np.linspace(along[0], along[-1], 100)
    return scale.inverted().transform(dense), np.exp(pchip_interpolate(along, np.log(y), dense))


@FigureOptions(when=lambda page: len(page.rows) > 2)
def final_map(page: Page) -> Figure | None:
    """The headline quantities are shown as a map over two axes of the sweep."""
    if not page.rows.axis:
        return None
    runs, names = page.runs, page.headline[:3]
    figure, grid = (
        panels(len(names), 1, (4, 1.7))
        if fitting(3, 2.4) < len(names)
        else panels(1, len(names), (3.5, 1.6))
    )
    for name, axes in zip(names, grid.flat, strict=True):
        tails = page.tail_mean(runs, name)
        mean = tails.mean("replica").transpose("page_row", "page_column").values
        known = mean[np.isfinite(mean)]
        logarithmic = (
            page.is_logarithmic(name) and known.size and 0 < 10 * known.min() < known.max()
        )
        norm, text = (LogNorm(), _scientific) if logarithmic else (Normalize(), _one_format(known))
        mesh = axes.pcolormesh(mean, norm=norm, cmap="viridis")
        for (row, column), value in (
            np.ndenumerate(mean) if max(mean.shape) <= _MAX_ANNOTATED else ()
        ):
            ink = "black" if np.isnan(value) or norm(value) > 0.55 else "white"
            look = {"ha": "center", "va": "center", "size": rcParams["xtick.labelsize"] - 0.5}
            label = text(value) if np.isfinite(value) else "\N{EN DASH}"
            axes.text(column + 0.5, row + 0.5, label, color=ink, in_layout=False, **look)
        bar = figure.colorbar(mesh, ax=axes, aspect=14, pad=0.02)
        bar.set_ticks(LogLocator(numticks=5) if logarithmic else MaxNLocator(4))
        bar.formatter = FuncFormatter(lambda value, _, text=text: text(value))
        bar.ax.yaxis.set_minor_locator(NullLocator())
        _label_cells(axes.xaxis, page.columns)
        _label_cells(axes.yaxis, page.rows)
        axes.set_title(runs[name].attrs["long_name"])
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    legend_below(figure, [], ",  ".join(filter(None, [page.over_the_tail, page.title])))
    return figure


def _label_cells(axis: Any, side: Facet) -> None:
    shown = side.thinned(_MAX_ANNOTATED if len(side) <= _MAX_ANNOTATED else 5)
    centres = [side.positions.index(position) + 0.5 for position in shown.positions]
    axis.set_ticks(centres, [as_text(value) for value in shown.values])
    axis.set_label_text(side.symbol)


def _one_format(values: np.ndarray) -> Callable[[float], str]:
    """Return a way to write all of a panel's numbers that tells them apart."""
    size = float(abs(values).max(initial=0)) or 1
    if not 1e-3 <= size < 1e5:
        return _scientific
    scale = max(float(np.ptp(values)) if values.size else 0, size / 100)
    places = max(0, 1 - math.floor(math.log10(scale)))
    return lambda value: f"{value:.{places}f}".replace("-", "\N{MINUS SIGN}")


def _scientific(value: float) -> str:
    digits, power = f"{value:.1e}".split("e")
    return f"{digits}e{int(power)}".replace("-", "\N{MINUS SIGN}")
