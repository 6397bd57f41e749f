"""Figures that hold the runs against theory."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from dropsde.registry import BASELINES
from dropsde.report.curves import band
from dropsde.report.finals import error_bars
from dropsde.report.pages import Page, Shown, at, constant_along, estimate
from dropsde.report.style import FAINT, MUTED, OUTSIDE, key, legend_below, marks, panels
from dropsde.results.statistics import healthy, interval
from dropsde.results.tree import flagged, scenario_of, strength_axis

_SPECTRUM = "#e5e7eb"


@Shown(after_analyses=True, when=lambda page: page.prediction is None)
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
    # Results of earlier releases have no flags.
    outside = (found.get("flagged", 0) == 1) & found["measured"].notnull()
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
        handles.append(key(label or "simulation", color=colour, marker="o", linestyle=""))
    if (found["measured"].notnull() & ~outside).any():
        handles.append(key("theory, no fit", color="black", linewidth=0.9))
    if outside.any():
        faint = {"linestyle": "solid", "color": to_rgba("black", FAINT), "mec": "black"}
        handles.append(key(OUTSIDE, **marks("black", is_open=True) | faint))
    if "miss_of_limit" not in found or "miss_of_katzenberger" in found:
        axes.axhline(1, color=MUTED, linestyle=BASELINES["katzenberger"].dashes, linewidth=0.9)
        handles.append(
            key(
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


@Shown(after_analyses=True)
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
        key(label or "simulation", color=colour, marker="o", linestyle="")
        for label, colour in labelled
    ]
    handles += [
        key(name, color="black", linestyle=BASELINES[name].dashes, linewidth=0.9)
        for name in theories
    ]
    if any(cells.any() for cells in outside.values()):
        handles.append(key(OUTSIDE, color="black", linewidth=0.9, alpha=FAINT))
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


@Shown(after_analyses=True, when=_tests_the_limit)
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
    legend_below(figure, [key(label, color=colour) for label, colour in labelled], page.title)
    return figure


@Shown(after_analyses=True)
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
        handles.append(key(label or "simulation", color=colour, marker="o", linestyle=""))
    axes.set_ylabel("$L + vR$")
    legend_below(figure, [*handles, key("optimum", color="black", linewidth=0.8)], page.title)
    return figure


@Shown(after_analyses=True)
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
        [key(label, color=colour, marker="o") for label, colour in labelled if label],
        page.title,
    )
    return figure
