"""What the grid of trajectories shows, for its figure, its GIF and the report's player."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import xarray as xr

from dropsde.models.student.settings import StudentTeacher
from dropsde.report.pages import Page, at, constant_along
from dropsde.scenario import Cell

MAX_ROWS, MAX_COLUMNS, MAX_UNITS = 5, 6, 200
Place = tuple[int, int]
Frame = tuple[np.ndarray, float]  # the middle of a square, and half its side


@dataclass(frozen=True)
class Panel:
    """One replica's units in a plane, in the scale beta * w in which they match the teacher."""

    paths: np.ndarray  # (snapshot, unit, 2)
    times: np.ndarray
    teacher: np.ndarray  # (teacher, 2)
    negative: np.ndarray  # (unit)
    note: str
    is_baseline: bool


@dataclass(frozen=True)
class Grid:
    panels: dict[Place, Panel]
    rows: list[str]
    columns: list[str]

    @classmethod
    def of(cls, page: Page) -> Self:
        """Give a baseline one more column where it is the same across a row, and else a row."""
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
        """One frame makes panels comparable, unless it would shrink some of them to a speck."""
        reaches = [_frame([panel])[1] for panel in self.panels.values()]
        return max(reaches) < 3 * min(reaches)

    @cached_property
    def frames(self) -> dict[Place, Frame]:
        if self.shares_frame:
            return dict.fromkeys(self.panels, _frame(list(self.panels.values())))
        return {place: _frame([panel]) for place, panel in self.panels.items()}


def has_trajectories(page: Page) -> bool:
    students = all(isinstance(cell.model, StudentTeacher) for cell in page.cells)
    return students and "weights" in page.results.data_vars


def rim_of(teacher: np.ndarray, middle: np.ndarray, reach: float) -> np.ndarray:
    """Return the points at which the teacher's rays come near the edge of a frame."""
    rays = teacher[teacher.any(1)]
    room = (0.95 * reach + np.sign(rays) * middle) / abs(rays).clip(1e-12)
    return rays * room.min(1, keepdims=True)


def _panel(run: xr.Dataset, cell: Cell, is_baseline: bool) -> Panel:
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
    """Return (dim, 2): the plane itself, or the one that holds most of the teacher."""
    dim = teacher.shape[1]
    if not teacher[:, 2:].any():
        return np.eye(dim, 2)
    return np.linalg.svd(teacher)[2][:2].T


def _frame(shown: list[Panel]) -> Frame:
    """Return a square around the teachers and all but stray units."""
    points = [np.zeros((1, 2)), *(1.3 * panel.teacher for panel in shown)]
    if paths := [panel.paths for panel in shown if len(panel.paths)]:
        for snapshot, strays in ((0, 0.15), (-1, 0.004)):
            units = np.concatenate([path[snapshot] for path in paths])
            points.append(np.quantile(units, [strays, 1 - strays], axis=0))
    low, high = np.concatenate(points).min(0), np.concatenate(points).max(0)
    return (low + high) / 2, 0.55 * ((high - low).max() or 1)
