"""The grid of weight trajectories, with the baselines beside it."""

from dataclasses import dataclass

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dropsde.models.student.panels import (
    MAX_COLUMNS,
    MAX_ROWS,
    Grid,
    Panel,
    has_trajectories,
    rim_of,
)
from dropsde.report.pages import Page
from dropsde.report.style import ACCENT, INK, fitting, key, legend_below, panels

_LEAST_INCHES = 0.65
_TRAIL, _NEGATIVE = "#7f9cbd", "#e69f00"


@dataclass(frozen=True)
class Drawn:
    panel: Panel
    trails: LineCollection
    dots: PathCollection


def trajectories(page: Page) -> Figure | None:
    """Each dot is where one of the student's units ends, in one replica and scaled by beta. The
    baselines, on grey, start from the same weights. The spread is that of these units' norms."""
    return draw_grid(page)[0] if has_trajectories(page) else None


def draw_grid(page: Page) -> tuple[Figure, list[Drawn]]:
    page = page.thinned(MAX_ROWS, MAX_COLUMNS)
    grid = Grid.of(page)
    if fitting(len(grid.columns), _LEAST_INCHES) < len(grid.columns) > len(grid.rows):
        grid = grid.transposed()
    side = 1.45 if len(grid.columns) > 4 else 2.1
    figure, all_axes = panels(len(grid.rows), len(grid.columns), (side, side + 0.05))
    wraps = len(grid.rows) == 1 and all_axes[0, -1].get_subplotspec().rowspan.start > 0
    planar = page.results.sizes["dim"] <= 2
    drawn = []
    for (row, column), axes in np.ndenumerate(all_axes):
        if (panel := grid.panels.get((row, column))) is None:
            axes.remove()
            continue
        drawn.append(_draw(axes, panel, *grid.frames[row, column]))
        lowest, leftmost = (row + 1, column) not in grid.panels, column == 0 or wraps
        if grid.shares_frame:
            axes.tick_params(labelbottom=lowest, labelleft=leftmost)
        across, up = (rf"$\beta w_{{i{k}}}$" if planar else f"direction {k}" for k in (1, 2))
        axes.set_xlabel(across if lowest else "", labelpad=1)
        axes.set_ylabel(f"{grid.rows[row]}\n{up}".strip() if leftmost else "", labelpad=1)
        axes.set_title(grid.columns[column] if row == 0 else "")

    handles = [
        key(r"final $\beta w_i$" + ("" if planar else ", projected"), color=INK, marker="o", ls=""),
        key("path", color=_TRAIL),
        key("direction of a teacher", color=ACCENT, marker=">", linewidth=0.6),
    ]
    if any(panel.negative.any() for panel in grid.panels.values()):
        handles.insert(1, key("negative unit", color=_NEGATIVE, marker="o", ls=""))
    legend_below(figure, handles, page.title)
    return figure, drawn


def _draw(axes: Axes, panel: Panel, middle: np.ndarray, reach: float) -> Drawn:
    # The rays run beneath the units, and their heads stand at the rim, clear of the clusters.
    rays = [[np.zeros(2), tip] for tip in rim_of(panel.teacher, middle, reach)]
    axes.add_collection(LineCollection(rays, color=ACCENT, linewidth=0.6, zorder=2.5), False)
    for _, tip in rays:
        head = 3, 0, np.degrees(np.arctan2(tip[1], tip[0])) - 90
        axes.plot(*tip, marker=head, color=ACCENT, markersize=4.5, mew=0, in_layout=False)
    trails = LineCollection(
        list(panel.paths.swapaxes(0, 1)), color=_TRAIL, linewidth=0.35, alpha=0.7
    )
    axes.add_collection(trails, autolim=False)
    ends = panel.paths[-1] if len(panel.paths) else np.full((len(panel.negative), 2), np.nan)
    fill = [_NEGATIVE if negative else INK for negative in panel.negative]
    size = 7 if rcParams["font.size"] < 9 else 11
    dots = axes.scatter(
        ends[:, 0], ends[:, 1], s=size, c=fill, edgecolors="white", linewidths=0.25, zorder=3
    )
    look = {"size": rcParams["xtick.labelsize"] - 0.5, "color": INK, "in_layout": False}
    axes.text(0.04, 0.04, panel.note, transform=axes.transAxes, **look)
    axes.set_facecolor("#f4f5f7" if panel.is_baseline else "white")
    axes.set_xlim(middle[0] - reach, middle[0] + reach)
    axes.set_ylim(middle[1] - reach, middle[1] + reach)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.set_box_aspect(1)
    axes.spines[:].set(visible=True, color="#9ca3af")
    axes.tick_params(length=2, color="#9ca3af")
    return Drawn(panel, trails, dots)
