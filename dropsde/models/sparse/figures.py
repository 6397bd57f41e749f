"""The figure of the weights that sparse regression recovers."""

import numpy as np
from matplotlib.figure import Figure

from dropsde.report.figures import style
from dropsde.report.figures.pages import Page


def recovered_weights(page: Page) -> Figure:
    """The dots are each input's final weight in every replica, and the line is the true weight."""
    page = page.thinned(3, 4)
    figure, grid = style.panels(len(page.rows), len(page.columns), (3.4, 2.2), sharey=True)
    for (row, column), axes in np.ndenumerate(grid):
        settings = page.cell(row, column).model
        coefficients = page.runs["coefficients"].isel(page_row=row, page_column=column).values
        inputs = np.arange(1, coefficients.shape[1] + 1)
        axes.plot(inputs, coefficients.T, "o", color="#0072b2", markersize=2.5, alpha=0.6, mew=0)
        truth = inputs <= getattr(settings, "support", 0)
        axes.step(inputs, truth, where="mid", color=style.ACCENT, linewidth=0.9, zorder=1)
        title = ",  ".join(filter(None, [page.rows.labels[row], page.columns.labels[column]]))
        axes.set(title=title, xlabel="input $j$", ylabel="" if column else "final weight $v_j^2$")
    dots = style.legend_entry("simulation", color="#0072b2", marker="o", linestyle="")
    style.legend_below(
        figure, [dots, style.legend_entry("true weights", color=style.ACCENT)], page.title
    )
    return figure
