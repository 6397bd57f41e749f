"""Figures of what theory predicts at each gamma: the whole run, and the crossover."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from dropsde.report.curves import MAX_LINES, against_time, legend_of
from dropsde.report.finals import across_sweep, error_bars
from dropsde.report.pages import Page, Shown, estimate
from dropsde.report.style import FAINT, MUTED, OUTSIDE, fitting, key, legend_below, panels

_SPECTRUM = "#d5d9e0"
_CROSSOVER = "measured_low", "measured_high", "measured"
_DIAMOND: dict[str, Any] = {"marker": "D", "markersize": 3.2, "mfc": "white", "mew": 0.8}


def prediction(page: Page) -> Figure | None:
    """The curves are theory, with no fitted number, and the points are the simulation with its 95%
    intervals: across the sweep above, and against time below. Open points and faint curves lie
    outside the theory's range."""
    if (theory := page.prediction) is None or not page.columns.axis:
        return None
    names = [name for name in page.headline if name in theory][: fitting(3, 1.35, beside=0.7)]
    figure, grid = panels(2, len(names), (2.9, 2.25))
    lines = page.thinned(5, 200)
    middle = page.thinned(len(page.rows), MAX_LINES).middle_row()
    for name, above, below in zip(names, *grid, strict=True):
        across_sweep(above, lines, name)
        above.set_title(page.over_the_tail.removesuffix(" of the run"))
        against_time([below], middle, name)
        below.set(xlabel=page.time_label, title=middle.rows.labels[0])
    for axes, side in ((grid[0, -1], lines.rows), (grid[1, -1], middle.columns)):
        if len(side) > 1:
            coloured = zip(side.labels, side.colours, strict=True)
            handles = [key(label, color=colour, marker="o") for label, colour in coloured]
            axes.legend(
                handles=handles, loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1.4
            )
    legend_below(figure, legend_of(page, None), page.title)
    return figure


@Shown(after_analyses=True)
def crossover(page: Page) -> Figure | None:
    """The points show how much the noise raises the loss during the run, as a share of the vR that
    it adds at fixed weights. Below zero, the weights follow the noise. Grey shows the rates at
    which they can."""
    page = page.thinned(5, 20)
    found, axis = page.finding("crossover"), page.columns.axis
    if found is None or not axis or axis.key != "noise.gamma" or found["felt"].isnull().all():
        return None
    gammas = np.array(page.columns.values, float)
    shown = gammas > 0
    figure, ((axes,),) = panels(1, 1, (4.9, 3))
    handles: list[Artist] = []
    outside = found.get("flagged", xr.DataArray(0)) == 1
    for row, (label, colour) in enumerate(zip(page.rows.labels, page.rows.colours, strict=True)):
        own = found.isel(page_row=row)
        if own["felt"].isnull().all():
            continue
        beside = 1.07 ** (row - (len(page.rows) - 1) / 2)
        points = estimate(own, "felt").isel(page_column=shown)
        error_bars(axes, beside * gammas[shown], points, colour, joined=False)
        opacity = FAINT if outside.isel(page_row=row, missing_dims="ignore").any() else 1
        curve = found["curve_gamma"], own["felt_curve"]
        axes.plot(*curve, color=colour, linewidth=1.1, alpha=opacity)
        low, high, middle = (float(own[name].values.flat[0]) for name in _CROSSOVER)
        if low > 0 and high < np.inf:
            height = 0.05 * ((len(page.rows) - 1) / 2 - row)
            axes.plot([low, high], [height] * 2, color=colour, linewidth=0.9)
            axes.plot(middle, height, **_DIAMOND, color=colour)
        handles.append(key(label or "simulation", color=colour, marker="o", linestyle=""))
    axes.axhline(0, color=MUTED, linewidth=0.6)
    lowest, highest = (float(found["felt"].fillna(0).quantile(k)) for k in (0, 1))
    # The whole bars, but for those so long that they would flatten the curve.
    lowest = min(lowest, float(found["felt_low"].fillna(0).min().clip(min=-4)))
    highest = max(highest, float(found["felt_high"].fillna(0).max().clip(max=4)))
    axes.set(xscale="log", xlim=(gammas[shown].min() / 2, gammas.max() * 2))
    axes.set_ylim(min(-1.6, 1.05 * lowest), max(1.5, 1.05 * highest))
    if found["measured"].notnull().any():
        handles.append(key("measured crossover", **_DIAMOND, color="black", linewidth=0.9))
    axes.set(xlabel=r"$\gamma$", ylabel=r"felt $= (\mathbb{E}\,L(w, \eta) - L)\,/\,vR$")
    axes.xaxis.set_minor_locator(NullLocator())
    if found["felt_curve"].notnull().any():
        shares = _mean_spectrum(found)
        place = {"transform": axes.get_xaxis_transform(), "zorder": 0, "linewidth": 0}
        heights = 0.16 * shares / shares.max()
        axes.fill_between(shares["spectrum_rate"], heights, step="mid", color=_SPECTRUM, **place)
        if not outside.all():
            handles.append(key("theory, no fit", color="black", linewidth=1.1))
        if outside.any():
            handles.append(key(OUTSIDE, color="black", linewidth=1.1, alpha=FAINT))
        handles.append(Patch(color=_SPECTRUM, label="rate \N{MULTIPLICATION SIGN} curvature"))
    legend_below(figure, handles, page.title)
    return figure


def _mean_spectrum(found: xr.Dataset) -> xr.DataArray:
    shares = found["spectrum"].fillna(0)
    return shares.mean([dim for dim in shares.dims if dim != "spectrum_rate"])
