"""Figures that hold the runs against theory.

The docstring of a figure's function is its caption. Outside its range a theory is drawn faintly,
and `gallery.rendered` then adds a sentence on that to the caption.
"""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator
from matplotlib.typing import ColorType

from dropsde.registry import BASELINES
from dropsde.report.figures.pages import FigureOptions, Page, at, constant_along
from dropsde.report.figures.painter import band, error_bars, open_points, outside_entry
from dropsde.report.figures.quantities import MAX_TIME_LINES, across_sweep, against_time, legend_of
from dropsde.report.figures.style import (
    FAINT,
    MUTED,
    OUTSIDE,
    fitting,
    legend_below,
    legend_entry,
    panels,
)
from dropsde.results.statistics import healthy, interval
from dropsde.results.tree import flagged, scenario_of, strength_axis

# The greys of a spectrum's histogram, and of its extent.
_HISTOGRAM, _EXTENT = "#d5d9e0", "#e5e7eb"
_DIAMOND: dict[str, Any] = {"marker": "D", "markersize": 3.2, "mfc": "white", "mew": 0.8}
_POINTS: dict[str, Any] = {"marker": "o", "linestyle": ""}


def prediction(page: Page) -> Figure | None:
    """The curves are theory, with no fitted number, and the points are the simulation with its 95%
    intervals: across the sweep above, and against time below."""
    if (theory := page.prediction) is None or not page.columns.axis:
        return None
    names = [name for name in page.headline if name in theory][: fitting(3, 1.35, beside=0.7)]
    figure, grid = panels(2, len(names), (2.9, 2.25))
    sweep = page.thinned(5, 200)
    middle = page.thinned(len(page.rows), MAX_TIME_LINES).middle_row()
    for name, above, below in zip(names, *grid, strict=True):
        across_sweep(above, sweep, name)
        above.set_title(page.over_the_tail.removesuffix(" of the run"))
        against_time([below], middle, name)
        below.set(xlabel=page.time_label, title=middle.rows.labels[0])
    for axes, facet in ((grid[0, -1], sweep.rows), (grid[1, -1], middle.columns)):
        if len(facet) > 1:
            entries = facet.legend_entries(marker="o")
            axes.legend(
                handles=entries, loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1.4
            )
    legend_below(figure, legend_of(page, None), page.title)
    return figure


@FigureOptions(after_analyses=True)
def crossover(page: Page) -> Figure | None:
    """The points show how much the noise raises the loss during the run, as a share of the vR that
    it adds at fixed weights, and any curves are theory. Below zero, the weights follow the noise.
    Grey shows the rates at which they can, and a diamond marks the measured crossover."""
    page = page.thinned(5, 20)
    analysis, axis = page.finding("crossover"), page.columns.axis
    if (
        analysis is None
        or not axis
        or axis.key != "noise.gamma"
        or not (axis.isolates_its_key and page.columns.numeric)
        or analysis["felt"].isnull().all()
    ):
        return None
    gammas = np.array(page.columns.values, float)
    positive = gammas > 0
    figure, ((axes,),) = panels(1, 1, (4.9, 3))
    entries: list[Artist] = []
    opacities = set()  # of the theory's curves
    for row, (label, colour) in enumerate(zip(page.rows.labels, page.rows.colours, strict=True)):
        setting = analysis.isel(page_row=row)
        if setting["felt"].isnull().all():
            continue
        # The rows stand a little apart, so that their bars do not overlap.
        offset = row - (len(page.rows) - 1) / 2
        felt = _estimate(setting, "felt").isel(page_column=positive)
        error_bars(axes, 1.07**offset * gammas[positive], felt, colour, joined=False)
        opacity = FAINT if _is_flagged(setting).any() else 1
        curve = analysis["curve_gamma"], setting["felt_curve"]
        axes.plot(*curve, color=colour, linewidth=1.1, alpha=opacity)
        if setting["felt_curve"].notnull().any():
            opacities.add(opacity)
        middle, low, high = (
            float(x.values.flat[0]) for x in _estimate(setting, "measured").values()
        )
        if low > 0 and high < np.inf:
            axes.plot([low, high], [-0.05 * offset] * 2, color=colour, linewidth=0.9)
            axes.plot(middle, -0.05 * offset, **_DIAMOND, color=colour)
        entries.append(legend_entry(label or "simulation", color=colour, **_POINTS))
    axes.axhline(0, color=MUTED, linewidth=0.6)

    # Show the whole bars, but for those so long that they would flatten the curve.
    means, lows, highs = _estimate(analysis, "felt").fillna(0).values()
    lowest = min(float(means.min()), max(float(lows.min()), -4))
    highest = max(float(means.max()), min(float(highs.max()), 4))
    axes.set(xscale="log", xlim=(gammas[positive].min() / 2, gammas.max() * 2))
    axes.set_ylim(min(-1.6, 1.05 * lowest), max(1.5, 1.05 * highest))
    axes.set(xlabel=r"$\gamma$", ylabel=r"felt $= (\mathbb{E}\,L(w, \eta) - L)\,/\,vR$")
    axes.xaxis.set_minor_locator(NullLocator())

    if analysis["measured"].notnull().any():
        entries.append(legend_entry("measured crossover", **_DIAMOND, color="black", linewidth=0.9))
    if 1 in opacities:
        entries.append(legend_entry("theory, no fit", color="black", linewidth=1.1))
    if FAINT in opacities:
        entries.append(legend_entry(OUTSIDE, color="black", linewidth=1.1, alpha=FAINT))
    if opacities:
        _draw_histogram(axes, analysis["spectrum"])
        entries.append(Patch(color=_HISTOGRAM, label="rate \N{MULTIPLICATION SIGN} curvature"))
    legend_below(figure, entries, page.title)
    return figure


def _draw_histogram(axes: Axes, spectrum: xr.DataArray) -> None:
    """Draw the mean of the cells' spectra along the foot of the panel."""
    shares = spectrum.fillna(0).mean([dim for dim in spectrum.dims if dim != "spectrum_rate"])
    heights = 0.16 * shares / shares.max()
    place: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "zorder": 0, "linewidth": 0}
    axes.fill_between(shares["spectrum_rate"], heights, step="mid", color=_HISTOGRAM, **place)


@FigureOptions(after_analyses=True, when=lambda page: page.prediction is None)
def regularization_rate(page: Page) -> Figure | None:
    """The points are the measured rate and the line is its prediction, with the Hessian's spectrum
    on the gamma axis. For a student the rate comes from a separate experiment, which starts on the
    teacher's rays."""
    page = page.thinned(5, 20)
    analysis = page.finding("rate")
    if analysis is None or not page.columns.axis or analysis["measured"].isnull().all():
        return None
    figure, ((axes,),) = panels(1, 1, (4.6, 2.8))
    x = page.columns.as_x_axis(axes)
    entries: list[Artist] = []
    is_shared = constant_along(analysis["predicted"].round(6), "page_row")
    has_firm = has_faint = False
    for row, (label, colour) in enumerate(zip(page.rows.labels, page.rows.colours, strict=True)):
        setting = analysis.isel(page_row=row)
        if setting["measured"].isnull().all():
            continue
        error_bars(axes, x, _estimate(setting, "measured"), colour, joined=False)
        predicted = setting["predicted"].values
        outside = np.broadcast_to(_is_flagged(setting), x.shape)
        open_points(axes, x[outside], setting["measured"].values[outside], colour)
        _draw_rate(axes, x, predicted, outside, page, "black" if is_shared else colour)
        has_firm |= bool(np.isfinite(predicted[~outside]).any())
        has_faint |= bool(outside.any())
        entries.append(legend_entry(label or "simulation", color=colour, **_POINTS))
    if has_firm:
        entries.append(legend_entry("theory, no fit", color="black", linewidth=0.9))
    if has_faint:
        entries.append(outside_entry(has_points=True))

    # Rates are relative to that of fast noise, unless `limit` is the only slow flow that was run.
    if "miss_of_limit" not in analysis or "miss_of_katzenberger" in analysis:
        dashes = BASELINES["katzenberger"].dashes
        style: dict[str, Any] = {"color": MUTED, "linestyle": dashes, "linewidth": 0.9}
        axes.axhline(1, **style)
        entries.append(legend_entry(r"$\gamma \to \infty$", **style))
    if page.columns.axis.key == "noise.gamma" and page.columns.numeric and "curvatures" in analysis:
        rates = analysis["curvatures"].values
        rates = np.unique(rates[np.isfinite(rates)])
        axes.axvspan(rates[0], rates[-1], color=_EXTENT, linewidth=0, zorder=0)
        foot = axes.get_xaxis_transform()
        axes.vlines(rates, 0, 0.04, transform=foot, color=MUTED, linewidth=0.8)
        entries.append(Patch(color=_EXTENT, label="rate \N{MULTIPLICATION SIGN} Hessian spectrum"))
    # Error bars of runs too short to show a rate would dwarf the rest.
    top = 1.25 * float(np.nanmax([analysis["predicted"].max(), 1]))
    axes.set_ylim(max(axes.get_ylim()[0], -0.2), min(axes.get_ylim()[1], top))
    axes.set_ylabel(f"relative {analysis.attrs['quantity']}")
    legend_below(figure, entries, page.title)
    return figure


def _draw_rate(
    axes: Axes,
    x: np.ndarray,
    predicted: np.ndarray,
    outside: np.ndarray,
    page: Page,
    colour: ColorType,
) -> None:
    """Draw the predicted rate faintly, and again in full where it is within its range."""
    style: dict[str, Any] = {"color": colour, "linewidth": 0.9, "markersize": 20, "zorder": 1}
    for values, opacity in (predicted, FAINT), (np.where(outside, np.nan, predicted), 1):
        is_curve = page.columns.numeric and np.isfinite(values).sum() > 1
        axes.plot(x, values, "-" if is_curve else "_", alpha=opacity, **style)


@FigureOptions(after_analyses=True)
def slow_flow(page: Page) -> Figure | None:
    """The points show how far the weights have moved along the zero-loss manifold, and the lines
    what the slow flow predicts."""
    page = page.thinned(3, 7)
    analysis = page.finding("rate")
    if analysis is None or "progress" not in analysis:
        return None
    figure, (grid,) = panels(1, len(page.rows), (4.6, 2.8) if len(page.rows) == 1 else (2.6, 2.4))
    theories = [name for name in ("limit", "katzenberger") if f"progress_of_{name}" in analysis]
    outside = {name: flagged(page.baselines[name]) for name in theories}
    styles = {name: {"linestyle": BASELINES[name].dashes, "linewidth": 0.9} for name in theories}
    for row, axes in enumerate(grid):
        for column, colour in enumerate(page.columns.colours):
            cell = at(analysis, row, column)
            time = cell["stage_time"].values
            error_bars(axes, time, _estimate(cell, "progress"), colour, joined=False)
            for name in theories:
                # Katzenberger's flow is the same at every gamma, and faint lines would add up.
                if name == "katzenberger" and _is_drawn(analysis, outside[name], row, column):
                    continue
                axes.plot(
                    np.append(0, time),
                    np.append(0, cell[f"progress_of_{name}"]),
                    alpha=FAINT if at(outside[name], row, column) else 1,
                    color=colour if name == "limit" else "black",
                    **styles[name],
                )
        axes.set(xlabel=page.time_label, title=page.rows.labels[row])
    grid[0].set_ylabel("displacement along the manifold")
    entries = page.columns.legend_entries("simulation", **_POINTS)
    entries += [legend_entry(name, color="black", **styles[name]) for name in theories]
    if any(cells.any() for cells in outside.values()):
        entries.append(legend_entry(OUTSIDE, color="black", linewidth=0.9, alpha=FAINT))
    legend_below(figure, entries, page.title)
    return figure


def _is_drawn(analysis: xr.Dataset, outside: xr.DataArray, row: int, column: int) -> bool:
    """Tell whether an earlier column has drawn the same line of Katzenberger's flow."""
    lines = analysis["progress_of_katzenberger"]
    return any(
        at(outside, row, earlier) == at(outside, row, column)
        and np.allclose(at(lines, row, earlier), at(lines, row, column))
        for earlier in range(column)
    )


def _tests_the_limit(page: Page) -> bool:
    """Tell whether the limit of small noise applies to any of the page's cells."""
    analysis = page.finding("small_noise")
    if analysis is None:
        return False
    return bool((analysis.get("applies", analysis["gap"].notnull()) == 1).any())


@FigureOptions(after_analyses=True, when=_tests_the_limit)
def collapse(page: Page) -> Figure | None:
    """R is drawn against slow time, with a colour for each noise strength. Under weak noise the
    curves coincide."""
    strength = strength_axis(scenario_of(page.results))
    if page.finding("small_noise") is None or strength not in (page.rows.axis, page.columns.axis):
        return None
    page = (page if page.rows.axis == strength else page.transposed()).thinned(6, 4)
    size = (4.6, 2.8) if len(page.columns) == 1 else (2.2, 2.1)
    figure, (grid,) = panels(1, len(page.columns), size, sharey=True)
    estimates = interval(healthy(page.runs, "regularizer"))
    for column, axes in enumerate(grid):
        ends = []
        for row, colour in enumerate(page.rows.colours):
            if rate := page.cell(row, column).slow_rate:
                curve = at(estimates, row, column)
                band(axes, curve.assign_coords(time=curve["time"] * rate), colour)
                ends.append(float(curve["time"].max()) * rate)
        title = page.columns.labels[column]
        axes.set(xlim=(0, min(ends, default=1)), xlabel=r"slow time $s$", title=title)
    # The first 2% of the run hold the fast fall onto the manifold, which would flatten the rest.
    late = estimates.where(estimates["time"] >= 0.02 * estimates["time"].max("snapshot"))
    low = float(late["low"].fillna(late["mean"]).min())
    high = float(late["high"].fillna(late["mean"]).max())
    if high > low:
        grid[0].set_ylim(low - 0.05 * (high - low), high + 0.1 * (high - low))
    grid[0].set_ylabel("regularizer $R$")
    legend_below(figure, page.rows.legend_entries(), page.title)
    return figure


@FigureOptions(after_analyses=True)
def optimum(page: Page) -> Figure | None:
    """The points are L + vR over the last half of the run, and the line is its least value, in
    closed form if there is one."""
    page = page.thinned(5, 20)
    analysis, axis = page.finding("long_run"), page.columns.axis
    if analysis is None or "optimum" not in analysis or not axis or axis.key == "noise.gamma":
        return None
    figure, ((axes,),) = panels(1, 1, (4.6, 2.8))
    x = page.columns.as_x_axis(axes)
    for row, colour in enumerate(page.rows.colours):
        setting = analysis.isel(page_row=row)
        error_bars(axes, x, _estimate(setting, "tail_objective"), colour, joined=False)
        axes.plot(x, setting["optimum"], color=colour, linewidth=0.8)
    axes.set_ylabel("$L + vR$")
    entries = page.rows.legend_entries("simulation", **_POINTS)
    entries.append(legend_entry("optimum", color="black", linewidth=0.8))
    legend_below(figure, entries, page.title)
    return figure


@FigureOptions(after_analyses=True)
def bounds(page: Page) -> Figure | None:
    """The measured gap stands beside each bound, whose standing is in brackets."""
    page = page.thinned(5, 20)
    analysis = page.finding("bounds")
    if analysis is None or not page.columns.axis:
        return None
    by_title = {"measured gap\n(test minus training loss)": _estimate(analysis, "gap")}
    standings = analysis["standing"].values.reshape(-1, analysis.sizes["bound"])[0]
    for name, standing in zip(analysis["bound"].values, standings, strict=True):
        by_title[f"{name}\n({standing})"] = _estimate(analysis, "value").sel(bound=name)
    figure, (grid,) = panels(1, len(by_title), (2.3, 2.2))
    for axes, (title, values) in zip(grid, by_title.items(), strict=True):
        x = page.columns.as_x_axis(axes)
        for row, colour in enumerate(page.rows.colours):
            error_bars(axes, x, values.isel(page_row=row), colour, page.columns.numeric)
        axes.set_title(title)
    legend_below(figure, page.rows.legend_entries(marker="o") if page.rows.axis else [], page.title)
    return figure


def _estimate(analysis: xr.Dataset, name: str) -> xr.Dataset:
    """Return one of an analysis's estimates as `mean`, `low` and `high`."""
    parts = {"mean": name, "low": f"{name}_low", "high": f"{name}_high"}
    return xr.Dataset({part: analysis[variable] for part, variable in parts.items()})


def _is_flagged(analysis: xr.Dataset) -> np.ndarray:
    """Tell where an analysis's prediction lies outside its range. Without `flagged`, nowhere."""
    return np.asarray(analysis.get("flagged", 0) == 1)
