"""Figures of networks. A figure's docstring is its caption in the report."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dropsde.models.network.settings import MLP
from dropsde.registry import BASELINES
from dropsde.report.figures.pages import Page, at
from dropsde.report.figures.painter import band
from dropsde.report.figures.quantities import cell_panels, final_values
from dropsde.report.figures.style import legend_below, legend_entry, log_y_if_wide
from dropsde.results.statistics import healthy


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
