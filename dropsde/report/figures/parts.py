"""The figure that splits the noise's effect into those of its penalty and of its jitter."""

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from dropsde.report.figures.pages import Page
from dropsde.report.figures.painter import error_bars
from dropsde.report.figures.style import (
    FAINT,
    MUTED,
    OUTSIDE,
    colours,
    legend_below,
    legend_entry,
    panels,
)
from dropsde.results.headline import Headline
from dropsde.results.parts import PART_BASELINES
from dropsde.results.statistics import student_interval
from dropsde.results.tails import tail_mean
from dropsde.results.tree import flagged

_LABELS = "whole effect", "penalty (averaged)", "jitter (implicit)"
_SUM = {"color": MUTED, "marker": "x", "linestyle": "", "markersize": 5, "mew": 0.8}


def parts(page: Page) -> Figure | None:
    """The points are paired changes from training without noise, with their 95% intervals: under
    the noise, under its penalty alone, and under its jitter alone. A cross is the sum of the two
    parts. Any lines are the slow flow's prediction. The jitter has no point where it diverged."""
    if not page.columns.axis or not page.baselines.keys() >= set(PART_BASELINES):
        return None
    if not (records := Headline(page.results).parts):
        return None
    page, name = page.thinned(3, 20), records[0].quantity

    def change(group: xr.Dataset) -> xr.DataArray:
        without = page.baselines["noiseless"]
        return tail_mean(group, name, page.tail_start) - tail_mean(without, name, page.tail_start)

    implicit = page.baselines["implicit"]
    jitter = change(implicit).where(~implicit["diverged"].any("replica"))
    measured = change(page.runs), change(page.baselines["averaged"]), jitter
    predicted: tuple[xr.DataArray, ...] = ()
    if all(name in page.baselines.get(role, ()) for role in ("limit", "katzenberger")):
        # Katzenberger's flow is the penalty's part of `limit` at any gamma, flagged or not.
        whole, penalty = (change(page.baselines[role]) for role in ("limit", "katzenberger"))
        predicted = whole, penalty, whole - penalty
        outside = flagged(page.baselines["limit"]).broadcast_like(whole.mean("replica"))

    size = (4.6, 2.8) if len(page.rows) == 1 else (2.6, 2.4)
    figure, (grid,) = panels(1, len(page.rows), size)
    palette = colours(len(_LABELS), ordered=False)
    for row, axes in enumerate(grid):
        x = page.columns.as_x_axis(axes)
        axes.axhline(0, color=MUTED, linewidth=0.6)
        for values, colour in zip(measured, palette, strict=True):
            estimate = student_interval(values.isel(page_row=row))
            error_bars(axes, x, estimate, colour, joined=page.columns.numeric and not predicted)
        axes.plot(x, (measured[1] + jitter).isel(page_row=row).mean("replica"), **_SUM)
        for values, colour in zip(predicted, palette, strict=False):
            line = values.isel(page_row=row).mean("replica").values
            within = np.where(outside.isel(page_row=row), np.nan, line)
            is_curve = page.columns.numeric and np.isfinite(line).sum() > 1
            for heights, opacity in (line, FAINT), (within, 1):
                style = {"color": colour, "alpha": opacity, "linewidth": 0.9, "markersize": 20}
                axes.plot(x, heights, "-" if is_curve else "_", zorder=1, **style)
        axes.set_title(page.rows.labels[row])
    grid[0].set_ylabel(f"change in {page.runs[name].attrs['long_name']}")

    entries: list[Artist] = [
        legend_entry(label, color=colour, marker="o", linestyle="")
        for label, colour in zip(_LABELS, palette, strict=True)
    ]
    entries.append(legend_entry("sum of the parts", **_SUM))
    if predicted:
        entries.append(legend_entry("theory, no fit", color="black", linewidth=0.9))
        if outside.any():
            entries.append(legend_entry(OUTSIDE, color="black", linewidth=0.9, alpha=FAINT))
    legend_below(figure, entries, page.title)
    return figure
