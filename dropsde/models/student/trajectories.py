"""The grid of weight trajectories, with the baselines beside it."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure
from matplotlib.quiver import Quiver
from matplotlib.ticker import MaxNLocator

from dropsde.models.student.settings import StudentTeacher
from dropsde.report.pages import Page, at, constant_along
from dropsde.report.style import ACCENT, INK, MUTED, key, legend_below, panels
from dropsde.scenario import Cell

MAX_ROWS, MAX_COLUMNS, MAX_UNITS = 5, 6, 200
_TRAIL, _NEGATIVE = "#7f9cbd", "#e69f00"


@dataclass(frozen=True)
class Panel:
    """One replica's units in a plane, in the scale beta * w in which they match the teacher."""

    title: str
    paths: np.ndarray  # (snapshot, unit, 2)
    times: np.ndarray
    teacher: np.ndarray  # (teacher, 2)
    negative: np.ndarray  # (unit)
    note: str


@dataclass(frozen=True)
class Drawn:
    panel: Panel
    trails: LineCollection
    dots: PathCollection
    arrows: Quiver


def trajectories(page: Page) -> Figure | None:
    """One replica's units, scaled by beta. The baselines, on grey, start from the same weights."""
    return draw_grid(page)[0] if has_trajectories(page) else None


def has_trajectories(page: Page) -> bool:
    students = all(isinstance(cell.model, StudentTeacher) for cell in page.cells)
    return students and "weights" in page.results.data_vars


def draw_grid(page: Page) -> tuple[Figure, list[Drawn]]:
    page = page.thinned(MAX_ROWS, MAX_COLUMNS)
    layout, row_labels = _layout(page)
    rows, columns = (max(place[axis] for place in layout) + 1 for axis in (0, 1))
    side = 1.45 if columns > 4 else 2.1
    figure, grid = panels(rows, columns, (side, side + 0.05))
    frames = {place: _frame([panel]) for place, panel in layout.items()}
    reaches = [reach for _, reach in frames.values()]
    # One frame makes panels comparable, unless it would shrink some of them to a speck.
    if shared := max(reaches) < 3 * min(reaches):
        frames = dict.fromkeys(layout, _frame(list(layout.values())))
    drawn = []
    for place, axes in np.ndenumerate(grid):
        if place not in layout:
            axes.remove()
            continue
        drawn.append(_draw(axes, layout[place], *frames[place]))
        if shared:
            lowest = (place[0] + 1, place[1]) not in layout
            axes.tick_params(labelbottom=lowest, labelleft=place[1] == 0)
        if place[1] >= len(page.columns) or place[0] >= len(page.rows):
            axes.set_facecolor("#f4f5f7")
        if place[1] == 0:
            axes.set_ylabel(row_labels[place[0]])

    planar = page.results.sizes["dim"] <= 2
    handles = [
        key(r"final $\beta w_i$" + ("" if planar else ", projected"), color=INK, marker="o", ls=""),
        key("path", color=_TRAIL),
        key("teacher", color=ACCENT, marker=">"),
    ]
    if any(panel.negative.any() for panel in layout.values()):
        handles.insert(1, key("negative unit", color=_NEGATIVE, marker="o", ls=""))
    legend_below(figure, handles, page.title)
    return figure, drawn


def _layout(page: Page) -> tuple[dict[tuple[int, int], Panel], list[str]]:
    """A baseline is one more column where it is the same across a row, and else one more row."""
    rows, columns = len(page.rows), len(page.columns)
    runs, row_labels = page.runs, page.rows.labels
    titles = (
        page.columns.labels
        if page.columns.axis
        else ["with noise" if page.cell(0, 0).noise.variance else ""]
    )
    layout = {
        (row, column): _panel(
            at(runs, row, column), page.cell(row, column), titles[column] * (row == 0)
        )
        for row, column in np.ndindex(rows, columns)
    }
    next_column = columns
    for name, baseline in page.baselines.items():
        if "weights" not in baseline:
            continue
        same_across = constant_along(baseline["loss"], "page_column")
        if not same_across and constant_along(baseline["loss"], "page_row"):
            for column in range(columns):
                layout[len(row_labels), column] = _panel(
                    at(baseline, 0, column), page.cell(0, column), ""
                )
            row_labels.append(name)
            continue
        title = name if same_across else f"{name}, {titles[-1]}"
        for row in range(rows):
            layout[row, next_column] = _panel(
                at(baseline, row, -1), page.cell(row, -1), title * (row == 0)
            )
        next_column += 1
    return layout, row_labels


def _panel(run: xr.Dataset, cell: Cell, title: str) -> Panel:
    model = cell.model
    assert isinstance(model, StudentTeacher)
    run = run.isel(replica=int(run["diverged"].values.argmin()), dim=slice(model.dim))
    recorded = np.isfinite(run["loss"].values)
    units = np.unique(np.linspace(0, model.width - 1, MAX_UNITS).astype(int))
    paths = model.scale * run["weights"].values[recorded][:, units]
    teacher = np.nan_to_num(run["teacher_weights"].values[: model.teacher.width])
    if run["diverged"] or not recorded.any():
        note, paths = "diverged" if run["diverged"] else "failed", paths[:1]
    else:
        note = f"spread {run['norm_spread'].values[recorded][-1]:.2f}"
    plane = _plane(teacher)
    times = run["time"].values[: len(paths)]
    return Panel(title, paths @ plane, times, teacher @ plane, units >= model.free_units, note)


def _plane(teacher: np.ndarray) -> np.ndarray:
    """(dim, 2): the plane itself, or the one that holds most of the teacher."""
    dim = teacher.shape[1]
    if not teacher[:, 2:].any():
        return np.eye(dim, 2)
    return np.linalg.svd(teacher)[2][:2].T


def _draw(axes: Axes, panel: Panel, middle: np.ndarray, reach: float) -> Drawn:
    for tip in panel.teacher:
        if tip.any():
            axes.axline((0, 0), tip, color=ACCENT, linewidth=0.4, alpha=0.3, zorder=1)
    origin = np.zeros(len(panel.teacher))
    arrows = axes.quiver(
        origin, origin, *panel.teacher.T, color=ACCENT, angles="xy", scale_units="xy", scale=1,
        width=0.008, headwidth=5, headlength=6, headaxislength=5, zorder=4,
    )  # fmt: skip
    trails = LineCollection(
        list(panel.paths.swapaxes(0, 1)), color=_TRAIL, linewidth=0.35, alpha=0.7
    )
    axes.add_collection(trails, autolim=False)
    ends = panel.paths[-1] if len(panel.paths) else np.full((len(panel.negative), 2), np.nan)
    fill = [_NEGATIVE if negative else INK for negative in panel.negative]
    dots = axes.scatter(
        ends[:, 0], ends[:, 1], s=8, c=fill, edgecolors="white", linewidths=0.25, zorder=3
    )
    note = axes.text(0.04, 0.04, panel.note, transform=axes.transAxes, size=8, color=MUTED)
    note.set_in_layout(False)
    axes.set_title(panel.title)
    axes.set_xlim(middle[0] - reach, middle[0] + reach)
    axes.set_ylim(middle[1] - reach, middle[1] + reach)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.set_box_aspect(1)
    axes.spines[:].set(visible=True, color="#9ca3af")
    axes.tick_params(length=2, color="#9ca3af")
    return Drawn(panel, trails, dots, arrows)


def _frame(shown: list[Panel]) -> tuple[np.ndarray, float]:
    """The middle and half the side of a square around the teachers and all but stray units."""
    points = [np.zeros((1, 2)), *(panel.teacher for panel in shown)]
    if paths := [panel.paths for panel in shown if len(panel.paths)]:
        for snapshot, strays in ((0, 0.1), (-1, 0.002)):
            units = np.concatenate([path[snapshot] for path in paths])
            points.append(np.quantile(units, [strays, 1 - strays], axis=0))
    low, high = np.concatenate(points).min(0), np.concatenate(points).max(0)
    return (low + high) / 2, 0.54 * ((high - low).max() or 1)
