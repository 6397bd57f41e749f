"""Drawing one variable against another: a point for each cell, or else a path through time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from dropsde.registry import BASELINES
from dropsde.report.figures.painter import Painter, Series
from dropsde.report.figures.style import FAINT, legend_entry
from dropsde.results.statistics import spread_over
from dropsde.results.tree import flagged

# Points lie where their values put them, so labels beside them would collide. Shapes tell them
# apart instead.
_SHAPES = "os^Dv<>PX*hp"
# So many points of a longer line get a shape.
_SHAPES_ON_A_LINE = 5
_BASELINE_SHAPES = dict(zip(BASELINES, "x+1234|_", strict=False))


@dataclass(frozen=True)
class Relation:
    """Two variables of a painter's results, whose points follow its swept values or else time."""

    painter: Painter
    x: str
    y: str
    # What each point along a line stands for, such as "gamma = 1".
    labels: Sequence[str]

    @property
    def _is_joined(self) -> bool:
        return self.painter.across is None or self.painter.across.numeric

    @property
    def _marked(self) -> dict[int, str]:
        """The shape of each point that has one, by its position along a line."""
        count = len(self.labels)
        is_long = self._is_joined and count > (8 if self.painter.across else _SHAPES_ON_A_LINE)
        positions = spread_over(range(count), _SHAPES_ON_A_LINE if is_long else len(_SHAPES))
        return dict(zip(positions, _SHAPES, strict=False))

    def draw(self, axes: Axes, series: Sequence[Series], **style: Any) -> np.ndarray:
        """Draw the means with bars in both directions, and then the baselines' means.

        Returns the simulation's means as (series, point, 2), with x before y.
        """
        painter, means = self.painter, []
        both = [(name, painter.values(painter.runs, name)) for name in (self.x, self.y)]
        outside = None if painter.minus is None else flagged(painter.minus)
        dots: dict[str, Any] = {} if "marker" in style else {"marker": "o", "markersize": 2}
        line_style = style if self._is_joined else dots | style | {"linestyle": ""}
        for line in series:
            x, y = (painter.estimate(name, _at(values, line)) for name, values in both)
            (x_mean, x_low, x_high), (y_mean, y_low, y_high) = (
                [np.ravel(estimate[part]) for part in ("mean", "low", "high")]
                for estimate in (x, y)
            )
            means.append(np.stack([x_mean, y_mean], -1))
            axes.plot(x_mean, y_mean, color=line.colour, label=line.label, **line_style)
            barred = list(self._marked) if self._is_joined else slice(None)
            bars: dict[str, Any] = {"color": line.colour, "linewidth": 0.7, "alpha": 0.6}
            axes.hlines(y_mean[barred], x_low[barred], x_high[barred], **bars)
            axes.vlines(x_mean[barred], y_low[barred], y_high[barred], **bars)
            is_open = np.broadcast_to(
                False if outside is None else _at(outside, line), x_mean.shape
            )
            for point, shape in self._marked.items() if "marker" not in style else ():
                fill = "white" if is_open[point] else style.get("markerfacecolor", line.colour)
                size = style.get("markersize", 4.5)
                look = {"color": line.colour, "mfc": fill, "markersize": size, "linestyle": ""}
                axes.plot(x_mean[point], y_mean[point], marker=shape, zorder=3, **look)
        for role in painter.baselines:
            self._draw_baseline(axes, role, series)
        return np.array(means)

    def legend_entries(self, means: np.ndarray, has_shapes: bool) -> list[Line2D]:
        """Return the entries for the shapes of the drawn `means`, and those for the baselines."""
        is_drawn = np.isfinite(means).all(-1).any(0)
        look: dict[str, Any] = {"color": "dimgray", "linestyle": "", "markersize": 4.5}
        entries = [
            legend_entry(self.labels[point], marker=shape, **look)
            for point, shape in self._marked.items()
            if has_shapes and len(self.labels) > 1 and is_drawn[point]
        ]
        for entry in self.painter.baseline_entries():
            entry.set_marker(_BASELINE_SHAPES.get(str(entry.get_label()), entry.get_marker()))
            entries.append(entry)
        return entries

    def _draw_baseline(self, axes: Axes, role: str, series: Sequence[Series]) -> None:
        """Draw a baseline for each series, or once if it is the same for all of them."""
        baseline = self.painter.baselines[role]
        means = [self.painter.values(baseline, name).mean("replica") for name in (self.x, self.y)]
        paths = [np.array([np.ravel(_at(mean, line)) for mean in means]) for line in series]
        is_shared = all(np.array_equal(path, paths[0], equal_nan=True) for path in paths)
        for line, path in zip(series, paths[:1] if is_shared else paths, strict=False):
            style: dict[str, Any] = {
                "color": self.painter.shared_colour if is_shared else line.colour,
                "linestyle": BASELINES[role].dashes if self._is_joined else "",
                "linewidth": 0.8,
                "marker": _BASELINE_SHAPES.get(role, "x"),
                "markevery": list(self._marked),
                "markersize": 5,
            }
            is_faint = np.broadcast_to(_at(flagged(baseline), line), path[0].shape)
            axes.plot(*np.where(is_faint, np.nan, path), **style)
            if is_faint.any():
                axes.plot(*path, alpha=FAINT, **style)


def _at(values: xr.DataArray, line: Series) -> xr.DataArray:
    """Pick one line's values. One of the two variables may lack a dimension of the other."""
    return values.isel(line.at, missing_dims="ignore")
