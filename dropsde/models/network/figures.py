"""Figures of networks. A figure's docstring is its caption in the report."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.interpolate import CubicSpline

from dropsde.models.network.settings import MLP
from dropsde.registry import BASELINES
from dropsde.report.figures.pages import Page, at
from dropsde.report.figures.painter import band
from dropsde.report.figures.quantities import cell_panels, final_values
from dropsde.report.figures.style import legend_below, legend_entry, log_y_if_wide, marks, panels
from dropsde.results.statistics import Estimate, final, healthy
from dropsde.results.tree import flagged

# The best keep rate is fitted to so many neighbouring values. Its interval has so many resamples.
_FITTED_POINTS, _RESAMPLES = 7, 1000


def capacity(page: Page) -> Figure | None:
    """The losses, their gap and the expression in Lemma 1 of Arora et al. are drawn against the
    width. The lemma is known to fail."""
    if page.rows.axis and page.rows.axis.key == "model.width":
        page = page.transposed()
    over_width = page.columns.axis and page.columns.axis.key == "model.width"
    if not over_width or not {"gap", "rademacher_as_stated"} <= page.runs.keys():
        return None
    return final_values(page, ["loss", "test_loss", "gap", "rademacher_as_stated"])


def path_norm(page: Page) -> Figure | None:
    """R is drawn beside half the squared path norm, which is its mean under symmetric, isotropic
    inputs."""
    models = [cell.model for cell in page.cells]
    two_layers = all(
        isinstance(model, MLP)
        and (model.samples or model.can_draw_examples)
        and model.activation == "relu"
        and len(model.hidden_widths) == 1
        and not (model.bias or model.batch_norm)
        for model in models
    )
    plain = all(cell.criterion.is_quadratic and not cell.noise.at for cell in page.cells)
    if not (two_layers and plain) or "path_norm" not in page.runs:
        return None
    page, figure, grid, logarithmic = cell_panels(page, "regularizer")
    estimates = page.mean("regularizer")
    predicted = (healthy(page.runs, "path_norm") ** 2 / 2).mean("replica")
    dashed: dict[str, Any] = {
        "color": "black",
        "linestyle": BASELINES["averaged"].dashes,
        "linewidth": 1,
    }
    for place, axes in np.ndenumerate(grid):
        band(axes, at(estimates, *place), "#0072b2", logarithmic)
        line = at(predicted, *place)[int(logarithmic) :]
        axes.plot(line["time"], line, **dashed)
    # This fixes the limits that a row shares, so all its panels must be drawn first.
    for axes in grid[:, 0]:
        log_y_if_wide(axes, predicted)
    handles = [
        legend_entry("$R$ on the training set", color="#0072b2"),
        legend_entry("(path norm)$^2$ / 2", **dashed),
    ]
    legend_below(figure, handles, page.title)
    return figure


def keep_rate(page: Page) -> Figure | None:
    """The population's loss at the end of online SGD is drawn against the chance that a unit is
    kept. The best keep rate is the minimum of a cubic through the seven values around the lowest,
    and its 95% interval comes from resampling the replicas."""
    axis = page.columns.axis
    over_p = axis and axis.key == "noise.p" and page.columns.numeric
    if not (over_p and len(page.columns) >= _FITTED_POINTS):
        return None
    if not all(cell.is_online for cell in page.cells):
        return None
    page, rates = page.thinned(4, len(page.columns)), 1 - np.array(page.columns.values)
    figure, grid = panels(1, 1, (4.2, 2.7))
    axes, handles, losses = grid[0, 0], [], final(healthy(page.runs, "loss"))
    estimates, theory = page.mean("loss", losses), page.prediction
    for row, (label, colour) in enumerate(zip(page.rows.labels, page.rows.colours, strict=True)):
        prefix, line = f"{label}, " if label else "", estimates.isel(page_row=row)
        errors = line["mean"] - line["low"], line["high"] - line["mean"]
        axes.errorbar(rates, line["mean"], errors, **marks(colour, False))
        best = best_rate(rates, losses.isel(page_row=row).transpose(..., "replica").values)
        text = f"{prefix}simulation"
        if np.isfinite(best.mean):
            axes.axvspan(best.low, best.high, color=colour, alpha=0.15, linewidth=0)
            text += f": best at {best}"
        handles.append(legend_entry(text, **marks(colour, False)))
        if theory is None or flagged(theory).isel(page_row=row).any():
            continue
        curve = final(theory["loss"]).isel(page_row=row).mean("replica").values
        if not np.isfinite(curve).all():
            continue
        fine = np.linspace(rates.min(), rates.max(), 200)
        axes.plot(fine, CubicSpline(rates[::-1], curve[::-1])(fine), color=colour)
        text = f"{prefix}theory"
        if np.isfinite(predicted := best_rate(rates, curve[:, None]).mean):
            axes.axvline(predicted, color=colour, linestyle=":", linewidth=0.8)
            text += f": best at {predicted:.3f}"
        handles.append(legend_entry(text, color=colour))
    axes.set(xlabel="keep rate $1 - p$", ylabel="final loss $L$")
    legend_below(figure, handles, page.title)
    return figure


def best_rate(rates: np.ndarray, losses: np.ndarray) -> Estimate:
    """Return the rate at which the mean of `losses` (rate, replica) is least, with its interval.

    It is NaN if the least mean is at either end, or if no replica has all its values.
    """
    losses = losses[:, np.isfinite(losses).all(0)]
    replicas = losses.shape[1]
    if not replicas or (lowest := losses.mean(1).argmin()) in (0, len(rates) - 1):
        return Estimate(np.nan, np.nan, np.nan)
    near = np.argsort(abs(np.arange(len(rates)) - lowest), kind="stable")[:_FITTED_POINTS]
    # The first column weighs all replicas alike, and each other one is a resample.
    resamples = np.random.default_rng(0).multinomial(
        replicas, [1 / replicas] * replicas, _RESAMPLES
    )
    means = losses[near] @ np.vstack([np.ones(replicas), resamples]).T / replicas
    fine = np.linspace(rates[near].min(), rates[near].max(), 2001)
    best, *resampled = fine[(np.vander(fine, 4) @ np.polyfit(rates[near], means, 3)).argmin(0)]
    low, high = np.quantile(resampled, [0.025, 0.975]) if replicas > 1 else (np.nan, np.nan)
    return Estimate(float(best), float(low), float(high))
