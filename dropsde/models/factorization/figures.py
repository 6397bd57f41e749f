"""Figures of matrix sensing and completion. A figure's docstring is its caption in the report."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dropsde.models.factorization.settings import MatrixSensing
from dropsde.registry import BASELINES
from dropsde.report.figures.pages import FigureOptions, Page, at
from dropsde.report.figures.painter import band
from dropsde.report.figures.quantities import cell_panels, curves
from dropsde.report.figures.style import (
    MUTED,
    StyledFigure,
    add_fonts,
    colours,
    fitting,
    legend_below,
    legend_entry,
)
from dropsde.results.statistics import healthy
from dropsde.theory import optimal_spectrum

MAX_MODES = 6
# Table 1 of Arora, Bartlett, Mianjy and Srebro: test RMSE on MovieLens 10M, by width.
_PUBLISHED_COLUMNS = ("last", "best", 0.1, 0.2, 0.3, 0.4)
_PUBLISHED = {
    30: (0.8041, 0.7938, 0.7805, 0.785, 0.7991, 0.8186),
    70: (0.8315, 0.7897, 0.7899, 0.7771, 0.7763, 0.7833),
    110: (0.8431, 0.7873, 0.7988, 0.7813, 0.7742, 0.7743),
    150: (0.8472, 0.7858, 0.8042, 0.7852, 0.7756, 0.7722),
    190: (0.8473, 0.7844, 0.8069, 0.7879, 0.7772, 0.772),
}


def spectrum(page: Page) -> Figure | None:
    """The singular values of U V' are drawn against time, beside those of the target and of the
    optimum of L + vR."""
    if (
        not all(isinstance(cell.model, MatrixSensing) for cell in page.cells)
        or "singular_values" not in page.runs
    ):
        return None
    page, figure, grid, logarithmic = cell_panels(page, "singular values")
    runs = page.runs.isel(mode=slice(MAX_MODES))
    estimates = page.mean("singular_values", healthy(runs, "singular_values"))
    palette = colours(runs.sizes["mode"], ordered=False)
    optimum_style, target_style = _line_style("averaged", 0.8), _line_style("noiseless", 0.8, MUTED)
    for (row, column), axes in np.ndenumerate(grid):
        cell = page.cell(row, column)
        target = at(page.runs["target_singular_values"], row, column).max("replica").fillna(0)
        predicted = optimal_spectrum(target, cell.model.width, cell.noise.variance)
        for mode, colour in enumerate(palette):
            band(axes, at(estimates, row, column).isel(mode=mode), colour, logarithmic)
            if cell.noise.strength_key not in cell.noise.schedules:  # Else there is no one v.
                axes.axhline(predicted[mode], **optimum_style)
            axes.axhline(target.values[mode], **target_style)
    handles = [legend_entry(f"$s_{mode + 1}$", color=colour) for mode, colour in enumerate(palette)]
    handles.append(legend_entry("population optimum of $L + vR$", **optimum_style))
    handles.append(legend_entry("target", **target_style))
    legend_below(figure, handles, page.title)
    return figure


def induced_regularizer(page: Page) -> Figure | None:
    """R is drawn beside the least R that the same product can have, which is the squared weighted
    trace norm over the width."""
    if "induced_regularizer" not in page.runs:
        return None
    page, figure, grid, logarithmic = cell_panels(page, "regularizer")
    lines = {"regularizer": "$R$"}
    if any(cell.model.has_examples for cell in page.cells):
        lines["population_regularizer"] = "population $R$"
    lines["induced_regularizer"] = r"(weighted trace norm)$^2$ / width"
    if all(isinstance(cell.model, MatrixSensing) for cell in page.cells):
        lines["induced_regularizer"] = r"(trace norm)$^2$ / width"
    handles = []
    for (name, label), colour in zip(lines.items(), colours(len(lines), False), strict=True):
        estimates = page.mean(name)
        for place, axes in np.ndenumerate(grid):
            band(axes, at(estimates, *place), colour, logarithmic)
        handles.append(legend_entry(label, color=colour))
    if "noiseless" in page.baselines:
        mean = healthy(page.baselines["noiseless"], "regularizer").mean("replica")
        for place, axes in np.ndenumerate(grid):
            line = at(mean, *place)[int(logarithmic) :]
            axes.plot(line["time"], line, **_line_style("noiseless", 1))
        handles.append(legend_entry("$R$ without noise", **_line_style("noiseless", 1)))
    legend_below(figure, handles, page.title)
    return figure


def learning_curves(page: Page) -> Figure | None:
    """The training error, the test error and the gap between them are drawn against time."""
    return curves(page, ["rmse", "test_rmse", "rmse_gap"]) if "test_rmse" in page.runs else None


@FigureOptions(after_analyses=True)
def rmse_table(page: Page) -> Figure | None:
    """The final test RMSE stands beside that of plain SGD's last and best iterate. The best of each
    row is bold."""
    page = page.thinned(12, 7)
    finding = page.finding("early_stopping")
    if finding is None or not page.columns.axis or not page.columns.axis.key.startswith("noise."):
        return None
    columns = [
        ("last_iterate", 0),
        ("best_iterate", 0),
        *(("test_rmse", k) for k in range(len(page.columns))),
    ]
    lines = [("", ["no noise,\nlast", "no noise,\nbest", *page.columns.labels], -1)]
    for row, label in enumerate(page.rows.labels):
        mean, low, high = (
            np.array([float(at(finding[name + part], row, column)) for name, column in columns])
            for part in ("", "_low", "_high")
        )
        # In a column there is room for the errors only beneath the values.
        plus = " ± " if fitting(len(columns) + 1, 0.95) > len(columns) else "\n± "
        texts = [
            f"{value:.4f}" + (f"{plus}{error:.4f}" if np.isfinite(error) else "")
            for value, error in zip(mean, (high - low) / 2, strict=True)
        ]
        lines.append((label, texts, int(np.nan_to_num(mean, nan=np.inf).argmin())))
        if published := _published(page, row):
            lines.append(("published", published, -1))

    figure = StyledFigure(1.2 * (len(columns) + 1), 0.36 * len(lines) + 0.45)
    axes = figure.add_subplot(xlim=(-1.4, len(columns) - 0.5), ylim=(len(lines) - 0.45, -0.55))
    axes.set_axis_off()
    for y, (label, texts, best) in enumerate(lines):
        colour = MUTED if label == "published" else "black"
        axes.text(-1.35, y, label, va="center", color=colour)
        for x, text in enumerate(texts):
            axes.text(
                x,
                y,
                text,
                ha="center",
                va="center",
                color=colour,
                weight="bold" if x == best else "normal",
            )
    axes.hlines([-0.5, 0.5, len(lines) - 0.5], -1.4, len(columns), "black", linewidth=[1, 0.5, 1])
    axes.set_title(",  ".join(filter(None, ["Test RMSE, with half its 95% interval", page.title])))
    add_fonts(figure)
    return figure


def _line_style(baseline: str, width: float, colour: str = "black") -> dict[str, Any]:
    """Return matplotlib's keywords for a line with a baseline's dashes."""
    return {"color": colour, "linestyle": BASELINES[baseline].dashes, "linewidth": width}


def _published(page: Page, row: int) -> list[str]:
    """Return the paper's values for a row of the table, if the row repeats its experiment."""
    cell = page.cell(row, 0)
    source = str(getattr(cell.data, "name", None) or getattr(cell.data, "path", "")).lower()
    if (
        "ml-10m" not in source
        or cell.model.width not in _PUBLISHED
        or cell.noise.kind != "bernoulli"
    ):
        return []
    values = dict(zip(_PUBLISHED_COLUMNS, _PUBLISHED[cell.model.width], strict=True))
    return [
        f"{values[name]:.4f}" if name in values else ""
        for name in ("last", "best", *page.columns.values)
    ]
