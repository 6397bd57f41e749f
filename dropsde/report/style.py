"""The look that all figures share, sized for the full width of a printed page."""

import math
import re
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter, NullLocator

RC: dict[Any, Any] = {
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "mathtext.fontset": "stix",
    "font.size": 10,
    "axes.titlesize": 10,
    # A fixed height spares matplotlib a search that doubles the drawing time.
    "axes.titley": 1.0,
    "figure.titlesize": 11,
    "figure.labelsize": 10,
    "xtick.labelsize": 8.5,
    "ytick.labelsize": 8.5,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "xtick.minor.width": 0.4,
    "ytick.minor.width": 0.4,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "savefig.dpi": 200,
    # Journals refuse Type 3 fonts.
    "pdf.fonttype": 42,
}
INK, ACCENT, MUTED = "#14213d", "#d1342f", "#6b7280"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_CATEGORICAL = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]


def colours(count: int, ordered: bool) -> list[Any]:
    if count == 1 or (not ordered and count <= len(_CATEGORICAL)):
        return _CATEGORICAL[:count]
    return list(colormaps["viridis"](np.linspace(0.03, 0.85, count)))


def panels(
    rows: int, columns: int, size: tuple[float, float] = (2.6, 2.2), **sharing: Any
) -> tuple[Figure, np.ndarray]:
    """A grid of axes of about `size` inches each, with room for a legend beneath."""
    figsize = max(columns * size[0] + 0.5, 5), rows * size[1] + 0.7
    figure = Figure(figsize, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **sharing)


def wrapped_panels(count: int, size: tuple[float, float] = (2.6, 2.2)) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / 4)
    figure, grid = panels(rows, math.ceil(count / rows), size)
    for spare in grid.flat[count:]:
        spare.remove()
    return figure, list(grid.flat[:count])


def key(label: str, **style: Any) -> Line2D:
    return Line2D([], [], label=label, **style)


def marks(colour: Any, is_open: bool) -> dict[str, Any]:
    """Return the style of simulated points. Open ones lie outside a prediction's range."""
    fill = "white" if is_open else colour
    return {"color": colour, "marker": "o", "linestyle": "", "mfc": fill, "mew": 0.7}


def legend_below(figure: Figure, handles: list[Any], title: str = "") -> None:
    """Finish a figure: its legend in as few rows as fit, and its title if it has one."""
    if handles:
        lengths = [
            len(re.sub(r"\\[a-z]+", "x", each.get_label()).replace("$", "")) for each in handles
        ]
        inches = sum(0.5 + 0.058 * length for length in lengths)
        columns = math.ceil(len(handles) / math.ceil(inches / (0.95 * figure.get_figwidth())))
        figure.legend(handles=handles, loc="outside lower center", ncols=columns, columnspacing=1.2)
    if title:
        figure.suptitle(title)


def log_y_if_wide(axes: Axes, values: Any) -> None:
    """A logarithmic axis where the values are positive and span more than a decade."""
    positive = np.asarray(values)[np.asarray(values) > 0]
    if positive.size and positive.max() > 10 * positive.min():
        axes.set_yscale("log", nonpositive="clip")
        axes.yaxis.set_minor_formatter(NullFormatter())
        if positive.max() > 100 * positive.min():
            axes.yaxis.set_minor_locator(NullLocator())


def as_text(value: object) -> str:
    """Users' words as they typed them: a dollar sign must not start mathematics."""
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return (text if len(text) <= 40 else f"{text[:39]}…").replace("$", r"\$")
