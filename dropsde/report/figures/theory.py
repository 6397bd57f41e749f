"""Figures that hold the runs against theory."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from dropsde.registry import BASELINES
from dropsde.report.figures.pages import FigureOptions, Page, at, constant_along, estimate
from dropsde.report.figures.quantities import (
    MAX_LINES,
    across_sweep,
    against_time,
    band,
    error_bars,
    legend_of,
)
from dropsde.report.figures.style import (
    FAINT,
    MUTED,
    OUTSIDE,
    fitting,
    legend_below,
    legend_entry,
    marks,
    panels,
)
from dropsde.results.statistics import healthy, interval
from dropsde.results.tree import flagged, scenario_of, strength_axis

_SPECTRUM = "#e5e7eb"


@FigureOptions(after_analyses=True, when=lambda page: page.prediction is None)
def regularization_rate(page: Page) -> Figure | None:
    """The points are the measured rate and the line is its prediction, with the Hessian's spectrum
    on the gamma axis. For a student the rate comes from a separate experiment, which starts on the
    teacher's rays."""
    page = page.thinned(5, 20)
    found = page.finding("rate")
    if found is None or not page.columns.axis or found["measured"].isnull().all():
        return None
    figure, ((axes,),) = panels(1, 1, (4.6, 2.8))
    x = page.columns.as_x_axis(axes)
    handles: list[Artist] = []
    shared = constant_along(found["predicted"].round(6), "page_row")
    outside = (found["flagged"] == 1) & found["measured"].notnull()
    for row, (label, colour) in enumerate(zip(page.rows.labels, page.rows.colours, strict=True)):
        measured = estimate(found, "measured").isel(page_row=row)
        if measured["mean"].isnull().all():
            continue
        error_bars(axes, x, measured, colour, joined=False)
        is_outside = outside.isel(page_row=row).values
        open_marks = marks(colour, is_open=True)
        axes.plot(x[is_outside], measured["mean"].values[is_outside], **open_marks, zorder=4)
        predicted = found["predicted"].isel(page_row=row).values
        _rate_line(axes, x, predicted, is_outside, page, "black" if shared else colour)
        handles.append(legend_entry(label or "simulation", color=colour, marker="o", linestyle=""))
    if (found["measured"].notnull() & ~outside).any():
        handles.append(legend_entry("theory, no fit", color="black", linewidth=0.9))
    if outside.any():
        faint = {"linestyle": "solid", "color": to_rgba("black", FAINT), "mec": "black"}
        handles.append(legend_entry(OUTSIDE, **marks("black", is_open=True) | faint))
    if "miss_of_limit" not in found or "miss_of_katzenberger" in found:
        axes.axhline(1, color=MUTED, linestyle=BASELINES["katzenberger"].dashes, linewidth=0.9)
        handles.append(
            legend_entry(
                r"$\gamma \to \infty$",
                color=MUTED,
                linestyle=BASELINES["katzenberger"].dashes,
                linewidth=0.9,
            )
        )
    if page.columns.axis.key == "noise.gamma" and "curvatures" in found:
        rates = found["curvatures"].values
        rates = np.unique(rates[np.isfinite(rates)])
        axes.axvspan(rates[0], rates[-1], color=_SPECTRUM, linewidth=0, zorder=0)
        axes.vlines(
            rates, 0, 0.04, transform=axes.get_xaxis_transform(), color=MUTED, linewidth=0.8
        )
        handles.append(
            Patch(color=_SPECTRUM, label="rate \N{MULTIPLICATION SIGN} Hessian spectrum")
        )
    # Error bars of runs too short to show a rate would dwarf the rest.
    top = 1.25 * float(np.nanmax([found["predicted"].max(), 1]))
    axes.set_ylim(max(axes.get_ylim()[0], -0.2), min(axes.get_ylim()[1], top))
    axes.set_ylabel(f"relative {found.attrs['quantity']}")
    legend_below(figure, handles, page.title)
    return figure


def _rate_line(
    axes: Axes, x: np.ndarray, predicted: np.ndarray, outside: np.ndarray, page: Page, colour: Any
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
    found = page.finding("rate")
    if found is None or "progress" not in found:
        return None
    figure, (grid,) = panels(1, len(page.rows), (4.6, 2.8) if len(page.rows) == 1 else (2.6, 2.4))
    theories = [name for name in ("limit", "katzenberger") if f"progress_of_{name}" in found]
    outside = {name: flagged(page.baselines[name]) for name in theories}
    for row, axes in enumerate(grid):
        for column, colour in enumerate(page.columns.colours):
            cell = at(found, row, column)
            time = cell["stage_time"].values
            error_bars(axes, time, estimate(cell, "progress"), colour, joined=False)
            for name in theories:
                # Katzenberger's flow is the same at every gamma, and faint lines would add up.
                if name == "katzenberger" and _repeats(found, outside[name], row, column):
                    continue
                line = np.append(0, time), np.append(0, cell[f"progress_of_{name}"])
                axes.plot(
                    *line,
                    alpha=FAINT if at(outside[name], row, column) else 1,
                    color=colour if name == "limit" else "black",
                    linestyle=BASELINES[name].dashes,
                    linewidth=0.9,
                )
        axes.set(xlabel=page.time_label, title=page.rows.labels[row])
    grid[0].set_ylabel("displacement along the manifold")
    labelled = zip(page.columns.labels, page.columns.colours, strict=True)
    handles = [
        legend_entry(label or "simulation", color=colour, marker="o", linestyle="")
        for label, colour in labelled
    ]
    handles += [
        legend_entry(name, color="black", linestyle=BASELINES[name].dashes, linewidth=0.9)
        for name in theories
    ]
    if any(cells.any() for cells in outside.values()):
        handles.append(legend_entry(OUTSIDE, color="black", linewidth=0.9, alpha=FAINT))
    legend_below(figure, handles, page.title)
    return figure


def _repeats(found: xr.Dataset, outside: xr.DataArray, row: int, column: int) -> bool:
    """Tell whether an earlier column has drawn the same line of Katzenberger's flow."""
    lines = found["progress_of_katzenberger"]
    return any(
        at(outside, row, earlier) == at(outside, row, column)
        and np.allclose(at(lines, row, earlier), at(lines, row, column))
        for earlier in range(column)
    )


def _tests_the_limit(page: Page) -> bool:
    found = page.finding("small_noise")
    return found is not None and bool((found.get("applies", found["gap"].notnull()) == 1).any())


@FigureOptions(after_analyses=True, when=_tests_the_limit)
def collapse(page: Page) -> Figure | None:
    """R is drawn against slow time, with a colour for each noise strength. Under weak noise the
    curves coincide."""
    strength = strength_axis(scenario_of(page.results))
    if page.finding("small_noise") is None or strength not in (page.rows.axis, page.columns.axis):
        return None
    page = (page if page.rows.axis == strength else page.transposed()).thinned(6, 4)
    wide = len(page.columns) == 1
    figure, (grid,) = panels(1, len(page.columns), (4.6, 2.8) if wide else (2.2, 2.1), sharey=True)
    estimates = interval(healthy(page.runs, "regularizer"))
    for column, axes in enumerate(grid):
        ends = []
        for row, colour in enumerate(page.rows.colours):
            if rate := page.cell(row, column).slow_rate:
                curve = at(estimates, row, column)
                band(axes, curve.assign_coords(time=curve["time"] * rate), colour)
                ends.append(float(curve["time"].max()) * rate)
        axes.set(
            xlim=(0, min(ends, default=1)),
            xlabel=r"slow time $s$",
            title=page.columns.labels[column],
        )
    late = estimates.where(estimates["time"] >= 0.02 * estimates["time"].max("snapshot"))
    low, high = (
        float(late[part].fillna(late["mean"]).quantile(k)) for k, part in enumerate(("low", "high"))
    )
    if high > low:
        grid[0].set_ylim(low - 0.05 * (high - low), high + 0.1 * (high - low))
    grid[0].set_ylabel("regularizer $R$")
    labelled = zip(page.rows.labels, page.rows.colours, strict=True)
    legend_below(
        figure, [legend_entry(label, color=colour) for label, colour in labelled], page.title
    )
    return figure


@FigureOptions(after_analyses=True)
def optimum(page: Page) -> Figure | None:
    """The points are L + vR over the last half of the run, and the line is its least value, in
    closed form if there is one."""
    page = page.thinned(5, 20)
    found = page.finding("long_run")
    if (
        found is None
        or "optimum" not in found
        or not page.columns.axis
        or page.columns.axis.key == "noise.gamma"
    ):
        return None
    figure, ((axes,),) = panels(1, 1, (4.6, 2.8))
    x, handles = page.columns.as_x_axis(axes), []
    for row, (label, colour) in enumerate(zip(page.rows.labels, page.rows.colours, strict=True)):
        error_bars(
            axes, x, estimate(found, "tail_objective").isel(page_row=row), colour, joined=False
        )
        axes.plot(x, found["optimum"].isel(page_row=row), color=colour, linewidth=0.8)
        handles.append(legend_entry(label or "simulation", color=colour, marker="o", linestyle=""))
    axes.set_ylabel("$L + vR$")
    legend_below(
        figure, [*handles, legend_entry("optimum", color="black", linewidth=0.8)], page.title
    )
    return figure


@FigureOptions(after_analyses=True)
def bounds(page: Page) -> Figure | None:
    """The measured gap stands beside each bound, whose standing is in brackets."""
    page = page.thinned(5, 20)
    found = page.finding("bounds")
    if found is None or not page.columns.axis:
        return None
    shown = {"measured gap\n(test minus training loss)": estimate(found, "gap")}
    for name, standing in zip(
        found["bound"].values,
        found["standing"].values.reshape(-1, found.sizes["bound"])[0],
        strict=True,
    ):
        shown[f"{name}\n({standing})"] = estimate(found, "value").sel(bound=name)
    figure, (grid,) = panels(1, len(shown), (2.3, 2.2))
    for axes, (title, values) in zip(grid, shown.items(), strict=True):
        x = page.columns.as_x_axis(axes)
        for row, colour in enumerate(page.rows.colours):
            error_bars(axes, x, values.isel(page_row=row), colour, page.columns.numeric)
        axes.set_title(title)
    labelled = zip(page.rows.labels, page.rows.colours, strict=True)
    legend_below(
        figure,
        [legend_entry(label, color=colour, marker="o") for label, colour in labelled if label],
        page.title,
    )
    return figure


_RATES = "#d5d9e0"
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
            handles = [legend_entry(label, color=colour, marker="o") for label, colour in coloured]
            axes.legend(
                handles=handles, loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1.4
            )
    legend_below(figure, legend_of(page, None), page.title)
    return figure


@FigureOptions(after_analyses=True)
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
    outside = found["flagged"] == 1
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
        handles.append(legend_entry(label or "simulation", color=colour, marker="o", linestyle=""))
    axes.axhline(0, color=MUTED, linewidth=0.6)
    lowest, highest = (float(found["felt"].fillna(0).quantile(k)) for k in (0, 1))
    # The whole bars, but for those so long that they would flatten the curve.
    lowest = min(lowest, float(found["felt_low"].fillna(0).min().clip(min=-4)))
    highest = max(highest, float(found["felt_high"].fillna(0).max().clip(max=4)))
    axes.set(xscale="log", xlim=(gammas[shown].min() / 2, gammas.max() * 2))
    axes.set_ylim(min(-1.6, 1.05 * lowest), max(1.5, 1.05 * highest))
    if found["measured"].notnull().any():
        handles.append(legend_entry("measured crossover", **_DIAMOND, color="black", linewidth=0.9))
    axes.set(xlabel=r"$\gamma$", ylabel=r"felt $= (\mathbb{E}\,L(w, \eta) - L)\,/\,vR$")
    axes.xaxis.set_minor_locator(NullLocator())
    if found["felt_curve"].notnull().any():
        shares = _mean_spectrum(found)
        place = {"transform": axes.get_xaxis_transform(), "zorder": 0, "linewidth": 0}
        heights = 0.16 * shares / shares.max()
        axes.fill_between(shares["spectrum_rate"], heights, step="mid", color=_RATES, **place)
        if not outside.all():
            handles.append(legend_entry("theory, no fit", color="black", linewidth=1.1))
        if outside.any():
            handles.append(legend_entry(OUTSIDE, color="black", linewidth=1.1, alpha=FAINT))
        handles.append(Patch(color=_RATES, label="rate \N{MULTIPLICATION SIGN} curvature"))
    legend_below(figure, handles, page.title)
    return figure


def _mean_spectrum(found: xr.Dataset) -> xr.DataArray:
    shares = found["spectrum"].fillna(0)
    return shares.mean([dim for dim in shares.dims if dim != "spectrum_rate"])
