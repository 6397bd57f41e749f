"""The grid of the student's weight trajectories: as a figure, a GIF and an interactive player."""

import io
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import xarray as xr
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from dropsde.models.student.settings import StudentTeacher
from dropsde.report.figures.pages import Page, at, constant_along
from dropsde.report.figures.rendered import Motion, Scene
from dropsde.report.figures.style import ACCENT, INK, fitting, legend_below, legend_entry, panels
from dropsde.results.statistics import spread_over
from dropsde.scenario import Cell

MAX_ROWS, MAX_COLUMNS, MAX_UNITS = 5, 6, 200
Position = tuple[int, int]  # a panel's row and column
Frame = tuple[np.ndarray, float]  # the middle of a square, and half its side
_LEAST_INCHES = 0.65
_TRAIL, _NEGATIVE = "#7f9cbd", "#e69f00"
MAX_FRAMES = 80
_DPI = 90
_FRAME_MILLISECONDS, _HOLD_MILLISECONDS = 80, 1500


@dataclass(frozen=True)
class Panel:
    """One replica's units in a plane, in the scale beta * w in which they match the teacher."""

    paths: np.ndarray  # (snapshot, unit, 2)
    times: np.ndarray  # (snapshot)
    teacher: np.ndarray  # (teacher, 2)
    negative: np.ndarray  # (unit): whether its output weight is negative
    note: str  # the text in the corner
    is_baseline: bool


@dataclass(frozen=True)
class PanelGrid:
    """The panels of a page by their positions, with the labels of the rows and columns."""

    panels: dict[Position, Panel]
    rows: list[str]
    columns: list[str]

    @classmethod
    def of(cls, page: Page) -> Self:
        """Lay out a page's runs, and its baselines beside them.

        A baseline gets one more row if it differs only between the columns, and else one more
        column.
        """
        height, width = len(page.rows), len(page.columns)
        lone = ["with noise" if page.cell(0, 0).noise.variance else ""]
        rows, columns = page.rows.labels, page.columns.labels if page.columns.axis else lone
        panels = {
            place: _panel(at(page.runs, *place), page.cell(*place), is_baseline=False)
            for place in np.ndindex(height, width)
        }
        for name, baseline in page.baselines.items():
            if "weights" not in baseline:
                continue
            same_across = constant_along(baseline["loss"], "page_column")
            if not same_across and constant_along(baseline["loss"], "page_row"):
                sources = {(len(rows), column): (0, column) for column in range(width)}
                rows.append(name)
            else:
                sources = {(row, len(columns)): (row, -1) for row in range(height)}
                columns.append(name if same_across else f"{name}, {columns[width - 1]}")
            for place, source in sources.items():
                panels[place] = _panel(at(baseline, *source), page.cell(*source), is_baseline=True)
        return cls(panels, rows, columns)

    def transposed(self) -> Self:
        swapped = {(column, row): panel for (row, column), panel in self.panels.items()}
        return type(self)(swapped, self.columns, self.rows)

    @cached_property
    def shares_frame(self) -> bool:
        """Whether all panels show the same square.

        That makes them comparable, unless it would shrink some of them to a speck.
        """
        reaches = [_frame([panel])[1] for panel in self.panels.values()]
        return max(reaches) < 3 * min(reaches)

    @cached_property
    def frames(self) -> dict[Position, Frame]:
        """The square of the plane that each panel shows."""
        if self.shares_frame:
            return dict.fromkeys(self.panels, _frame(list(self.panels.values())))
        return {place: _frame([panel]) for place, panel in self.panels.items()}


def has_trajectories(page: Page) -> bool:
    """Tell whether all of the page's cells are students whose weights were recorded."""
    students = all(isinstance(cell.model, StudentTeacher) for cell in page.cells)
    return students and "weights" in page.results.data_vars


def rim_of(teacher: np.ndarray, middle: np.ndarray, reach: float) -> np.ndarray:
    """Return the points at which the teacher's rays come near the edge of a frame."""
    rays = teacher[teacher.any(1)]
    room = (0.95 * reach + np.sign(rays) * middle) / abs(rays).clip(1e-12)
    return rays * room.min(1, keepdims=True)


def _panel(run: xr.Dataset, cell: Cell, is_baseline: bool) -> Panel:
    """Make the panel of one cell from its first replica that did not diverge."""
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
    return Panel(
        paths @ plane, times, teacher @ plane, units >= model.free_units, note, is_baseline
    )


def _plane(teacher: np.ndarray) -> np.ndarray:
    """Return a basis (dim, 2) of the first two coordinates, or of the plane nearest the teacher."""
    dim = teacher.shape[1]
    if not teacher[:, 2:].any():
        return np.eye(dim, 2)
    return np.linalg.svd(teacher)[2][:2].T


def _frame(framed: list[Panel]) -> Frame:
    """Return a square around the teachers and all but stray units."""
    points = [np.zeros((1, 2)), *(1.3 * panel.teacher for panel in framed)]
    if paths := [panel.paths for panel in framed if len(panel.paths)]:
        for snapshot, strays in ((0, 0.15), (-1, 0.004)):
            units = np.concatenate([path[snapshot] for path in paths])
            points.append(np.quantile(units, [strays, 1 - strays], axis=0))
    low, high = np.concatenate(points).min(0), np.concatenate(points).max(0)
    return (low + high) / 2, 0.55 * ((high - low).max() or 1)


@dataclass(frozen=True)
class DrawnPanel:
    """A panel with the artists that an animation moves: the units' trails and their dots."""

    panel: Panel
    trails: LineCollection
    dots: PathCollection


def trajectories(page: Page) -> Figure | None:
    """Each dot is where one of the student's units ends, in one replica and scaled by beta. The
    baselines, on grey, start from the same weights. The spread is that of these units' norms."""
    return draw_grid(page)[0] if has_trajectories(page) else None


def draw_grid(page: Page) -> tuple[Figure, list[DrawnPanel]]:
    """Draw the whole grid at the final time, and return the figure with its panels' artists."""
    page = page.thinned(MAX_ROWS, MAX_COLUMNS)
    grid = PanelGrid.of(page)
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
        legend_entry(
            r"final $\beta w_i$" + ("" if planar else ", projected"), color=INK, marker="o", ls=""
        ),
        legend_entry("path", color=_TRAIL),
        legend_entry("direction of a teacher", color=ACCENT, marker=">", linewidth=0.6),
    ]
    if any(panel.negative.any() for panel in grid.panels.values()):
        handles.insert(1, legend_entry("negative unit", color=_NEGATIVE, marker="o", ls=""))
    legend_below(figure, handles, page.title)
    return figure, drawn


def _draw(axes: Axes, panel: Panel, middle: np.ndarray, reach: float) -> DrawnPanel:
    """Draw one panel, in the square around `middle` whose side is twice `reach`."""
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
    text_style = {"size": rcParams["xtick.labelsize"] - 0.5, "color": INK, "in_layout": False}
    axes.text(0.04, 0.04, panel.note, transform=axes.transAxes, **text_style)
    axes.set_facecolor("#f4f5f7" if panel.is_baseline else "white")
    axes.set_xlim(middle[0] - reach, middle[0] + reach)
    axes.set_ylim(middle[1] - reach, middle[1] + reach)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.set_box_aspect(1)
    axes.spines[:].set(visible=True, color="#9ca3af")
    axes.tick_params(length=2, color="#9ca3af")
    return DrawnPanel(panel, trails, dots)


def motion(page: Page) -> Motion | None:
    """Return the page's units at some of their snapshots, or None if the page has no student."""
    if not has_trajectories(page):
        return None
    grid, scenes = PanelGrid.of(page.thinned(MAX_ROWS, MAX_COLUMNS)), []
    for (row, column), panel in grid.panels.items():
        middle, reach = grid.frames[row, column]
        snapshots = spread_over(range(len(panel.paths)), MAX_FRAMES)
        rays = np.vstack([np.zeros(2), rim_of(panel.teacher, middle, reach)])
        points, rays = ((array - middle) / reach for array in (panel.paths[snapshots], rays))
        titles = grid.rows[row], grid.columns[column]
        scenes.append(
            Scene(row, column, titles, panel.times[snapshots], points, rays, panel.is_baseline)
        )
    return Motion(page.time_label, scenes)


def animation(page: Page) -> bytes | None:
    """Return the page's GIF, or None if the page has no student.

    Frames follow the snapshots, so log spacing gives the early motion its share.
    """
    if not has_trajectories(page):
        return None
    figure, drawn = draw_grid(page)
    figure.set_dpi(_DPI)
    canvas = FigureCanvasAgg(figure)
    for artists in drawn:
        artists.trails.set_animated(True)
        artists.dots.set_animated(True)
    # The final spread is not yet true, so its place serves as each panel's own clock.
    clocks = [axes.texts[0] for axes in figure.axes]
    for clock in clocks:
        clock.set_animated(True)
    for label in figure.legends[0].texts:
        label.set_text(label.get_text().removeprefix("final "))
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)

    longest = max((artists.panel.times for artists in drawn), key=len)
    frames = []
    for share in np.linspace(0, 1, min(MAX_FRAMES, max(len(longest), 2))):
        canvas.restore_region(background)
        for artists, clock in zip(drawn, clocks, strict=True):
            if len(paths := artists.panel.paths):
                so_far = paths[: round(share * (len(paths) - 1)) + 1]
                if len(paths) > 1:  # A path that diverged keeps its note.
                    clock.set_text(f"{page.time_label} {artists.panel.times[len(so_far) - 1]:.5g}")
                artists.trails.set_segments(list(so_far.swapaxes(0, 1)))
                artists.dots.set_offsets(so_far[-1])
                figure.draw_artist(artists.trails)
                figure.draw_artist(artists.dots)
            figure.draw_artist(clock)
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))

    # By coverage, not frequency, or the teacher's few red pixels would lose their colour.
    palette = frames[-1].quantize(128, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [_FRAME_MILLISECONDS] * len(rest) + [_HOLD_MILLISECONDS]
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return gif.getvalue()
