"""Final values across the sweep: as lines with error bars, and as a map."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from scipy.interpolate import pchip_interpolate

from dropsde.registry import DASHES
from dropsde.report.curves import legend_of
from dropsde.report.pages import Page, Side, constant_along, flagged
from dropsde.report.style import as_text, legend_below, log_y_if_wide, marks, wrapped_panels
from dropsde.results.statistics import final, healthy, interval

MAX_LINES = 6
_MAX_ANNOTATED = 7


def final_values(page: Page, names: Sequence[str] = ()) -> Figure | None:
    """Values at the end of the run, with 95% intervals."""
    if not page.columns.axis:
        return None
    page = page.thinned(MAX_LINES, 200)
    names = names or page.headline[:4]
    figure, grid = wrapped_panels(len(names))
    for name, axes in zip(names, grid, strict=True):
        across_sweep(axes, page, name, final)
    legend_below(figure, legend_of(page, page.rows, marker="o"), page.title)
    return figure


def across_sweep(
    axes: Axes, page: Page, name: str, reduce: Callable[[xr.DataArray], xr.DataArray]
) -> None:
    """Draw a variable along the page's columns, with `reduce` making one number of each path."""
    x, theory, numeric = page.columns.as_x_axis(axes), page.prediction, page.columns.numeric
    estimates = interval(reduce(healthy(page.runs, name)))
    for row, colour in enumerate(page.rows.colours):
        places = x + (0 if numeric else 0.08 * (row - (len(page.rows) - 1) / 2))
        own = estimates.isel(page_row=row)
        error_bars(axes, places, own, colour, joined=numeric and theory is None)
        if theory is not None and name in theory:
            outside = flagged(theory).isel(page_row=row).values
            axes.plot(places[outside], own["mean"][outside], **marks(colour, True), zorder=4)
    for baseline_name, baseline in page.baselines.items():
        if name in baseline:
            mean = reduce(healthy(baseline, name)).mean("replica")
            _baseline(axes, x, mean, page, DASHES[baseline_name], baseline is theory)
    axes.set_ylabel(page.runs[name].attrs["long_name"])
    if page.cells[0].model.is_logarithmic(name):
        log_y_if_wide(axes, np.concatenate([line.get_ydata() for line in axes.lines]).astype(float))


def error_bars(axes: Axes, x: np.ndarray, estimate: xr.Dataset, colour: Any, joined: bool) -> None:
    mean, low, high = (estimate[part].values for part in ("mean", "low", "high"))
    if len(x) > 20:
        axes.plot(x, mean, color=colour)
        axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
        return
    axes.plot(x, mean, "o-" if joined else "o", color=colour)
    axes.vlines(x, low, high, color=colour, linewidth=0.9)


def _baseline(
    axes: Axes, x: np.ndarray, mean: xr.DataArray, page: Page, dashes: Any, leads: bool
) -> None:
    shared = constant_along(mean, "page_row") and not leads
    for row, colour in enumerate(["black"] if shared else page.rows.colours):
        y = mean.isel(page_row=row).values
        thickness = 1.2 if leads else 0.7 if dashes == "solid" else 1
        style = {"color": colour, "linestyle": dashes, "linewidth": thickness}
        if page.columns.numeric:
            axes.plot(*(_smoothed(axes, x, y) if leads else (x, y)), **style)
        else:
            gaps = np.full(len(x), np.nan)
            axes.plot(
                np.ravel([x - 0.35, x + 0.35, gaps], "F"), np.ravel([y, y, gaps], "F"), **style
            )


def _smoothed(axes: Axes, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join a prediction's values by a curve that does not overshoot them."""
    if len(x) < 3 or not (y > 0).all():
        return x, y
    scale = axes.xaxis.get_transform()
    along = scale.transform(x.astype(float))
    dense = np.linspace(along[0], along[-1], 100)
    return scale.inverted().transform(dense), np.exp(pchip_interpolate(along, np.log(y), dense))


def final_map(page: Page) -> Figure | None:
    """Mean final values over two axes of the sweep."""
    if not page.rows.axis:
        return None
    runs, names = page.runs, page.headline[:3]
    figure, grid = wrapped_panels(len(names), (3.2, 2.0))
    for name, axes in zip(names, grid, strict=True):
        mean = (
            final(healthy(runs, name)).mean("replica").transpose("page_row", "page_column").values
        )
        logarithmic = page.cells[0].model.is_logarithmic(name) and not (mean <= 0).any()
        norm = LogNorm() if logarithmic and np.isfinite(mean).any() else Normalize()
        mesh = axes.pcolormesh(mean, norm=norm, cmap="viridis")
        if max(mean.shape) <= _MAX_ANNOTATED:
            for (row, column), value in np.ndenumerate(mean):
                ink = "black" if np.isnan(value) or norm(value) > 0.55 else "white"
                axes.text(
                    column + 0.5,
                    row + 0.5,
                    _short(value),
                    ha="center",
                    va="center",
                    size=8.5,
                    color=ink,
                )
        else:
            figure.colorbar(mesh, ax=axes)
        _label_cells(axes.xaxis, page.columns)
        _label_cells(axes.yaxis, page.rows)
        axes.set_title(runs[name].attrs["long_name"])
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    legend_below(figure, [], page.title)
    return figure


def _label_cells(axis: Any, side: Side) -> None:
    shown = side.thinned(_MAX_ANNOTATED if len(side) <= _MAX_ANNOTATED else 5)
    centres = [side.positions.index(position) + 0.5 for position in shown.positions]
    axis.set_ticks(centres, [as_text(value) for value in shown.values])
    axis.set_label_text(side.symbol)


def _short(value: float) -> str:
    if np.isnan(value):
        return "\N{EN DASH}"
    if 0 < abs(value) < 0.005:
        return f"{value:.1e}".replace("e-0", "e\N{MINUS SIGN}")
    return f"{value:.3g}"
