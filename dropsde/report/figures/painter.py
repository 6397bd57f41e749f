"""Drawing one variable with its baselines, against time or along a swept key.

Every figure of a recorded variable goes through `Painter`, so all of them show intervals, baselines
and a theory outside its range alike.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from matplotlib.typing import ColorType
from scipy.interpolate import pchip_interpolate

from dropsde.registry import BASELINES
from dropsde.report.figures.pages import Facet, Page
from dropsde.report.figures.style import FAINT, OUTSIDE, legend_entry, marks
from dropsde.results.paired import difference
from dropsde.results.statistics import healthy, student_interval
from dropsde.results.tails import tail_mean
from dropsde.results.tree import PREDICTED, flagged, mean_of

# A simulation that is drawn as points against time gets at most so many.
_POINTS_IN_TIME = 25
# Along a sweep of more values than this, a band takes the place of points with error bars.
_MAX_ERROR_BARS = 20


class Series(NamedTuple):
    """One coloured line of a panel."""

    # Its position on each dimension but the replicas and the one that runs across.
    at: Mapping[str, int]
    colour: ColorType
    # How far its points stand aside where the x axis holds names, so that bars do not overlap.
    shift: float = 0
    # Its name in a legend that matplotlib makes from the lines of the Axes.
    label: str | None = None


@dataclass(frozen=True)
class Painter:
    """Draws the variables of `runs` and `baselines`, which are selections from `results`."""

    results: xr.DataTree
    runs: xr.Dataset
    baselines: Mapping[str, xr.Dataset]
    # The swept values on the x axis, in the order that the selections have. None stands for time.
    across: Facet | None
    # Along a sweep, values are means over each run from this share of its length on.
    tail_start: float
    # Whether time has a logarithmic axis, on which the start at time 0 has no place.
    has_log_time: bool
    # Whether the `predicted` baseline takes the line, and leaves points for the simulation.
    prediction_leads: bool = True
    # A baseline that is subtracted from everything, replica by replica.
    minus: xr.Dataset | None = None
    # The colour of a baseline that is the same for all series.
    shared_colour: ColorType = "black"

    @classmethod
    def of(cls, page: Page, across: Facet | None = None) -> Self:
        """Return the painter of a page's cells."""
        return cls(
            page.results, page.runs, page.baselines, across, page.tail_start, page.has_log_time
        )

    def draw(self, axes: Axes, name: str, series: Sequence[Series], **style: Any) -> np.ndarray:
        """Draw a variable's means with their intervals, and then its baselines' means.

        `style` applies to the simulation's lines. Returns the simulation's means as (series, x),
        from which the caller can choose the scale of the y axis.
        """
        x = self.across.as_x_axis(axes) if self.across else None
        values, means = self.values(self.runs, name), []
        theory = self._leading_theory
        outside = flagged(theory) if theory is not None and name in theory else None
        for at, colour, shift, label in series:
            estimate = self.estimate(name, values.isel(at))
            means.append(estimate["mean"].values)
            is_outside = None if outside is None else outside.isel(at, missing_dims="ignore").values
            if x is None:
                points = None if is_outside is None else marks(colour, is_open=bool(is_outside))
                band(axes, estimate, colour, self.has_log_time, points, label=label, **style)
                continue
            joined = self._is_numeric and theory is None
            error_bars(axes, x + shift, estimate, colour, joined, label=label, **style)
            if is_outside is not None:
                open_points(axes, (x + shift)[is_outside], means[-1][is_outside], colour)
        for role, baseline in self.baselines.items():
            if name in baseline:
                self._draw_baseline(axes, role, name, series, x)
        return np.array(means)

    def values(self, group: xr.Dataset, name: str) -> xr.DataArray:
        """Return each healthy path's values at its snapshots, or its tail mean along a sweep."""

        def of(paths: xr.Dataset) -> xr.DataArray:
            return tail_mean(paths, name, self.tail_start) if self.across else healthy(paths, name)

        return of(group) if self.minus is None else difference(of(group), of(self.minus))

    def estimate(self, name: str, values: xr.DataArray) -> xr.Dataset:
        """Return the mean of some of a variable's `values` over the replicas, with its interval."""
        if self.minus is None:
            return mean_of(self.results, name, values)
        return student_interval(values)

    def baseline_entries(self) -> list[Line2D]:
        """Return the legend's entries for the baselines, and for a theory outside its range."""
        entries = [
            legend_entry(role, color=self.shared_colour, linestyle=BASELINES[role].dashes, lw=1)
            for role in self.baselines
        ]
        has_points = self._leading_theory is not None
        groups = [*self.baselines.values(), *([] if self.minus is None else [self.minus])]
        if any(flagged(group).any() for group in groups):
            entries.append(outside_entry(has_points))
        return entries

    @property
    def _is_numeric(self) -> bool:
        return bool(self.across and self.across.numeric)

    @property
    def _leading_theory(self) -> xr.Dataset | None:
        """The theory by whose range the simulation's points are filled or open, if there is one."""
        if self.minus is not None and flagged(self.minus).any():
            return self.minus
        return self.baselines.get(PREDICTED) if self.prediction_leads else None

    def _draw_baseline(
        self, axes: Axes, role: str, name: str, series: Sequence[Series], x: np.ndarray | None
    ) -> None:
        """Draw a baseline for each series, or once in black if it is the same for all of them."""
        baseline, dashes = self.baselines[role], BASELINES[role].dashes
        values, outside = self.values(baseline, name), flagged(baseline)
        means = [values.isel(line.at).mean("replica") for line in series]
        faint = [outside.isel(line.at, missing_dims="ignore").values for line in series]
        colours = [line.colour for line in series]
        leads = self.prediction_leads and role == PREDICTED
        if not leads and all(mean.variable.equals(means[0].variable) for mean in means):
            means, faint, colours = means[:1], [np.all(faint, axis=0)], [self.shared_colour]
        elif x is None and dashes == "solid" and role != PREDICTED:
            # In colour, a solid line would pass for the simulation.
            colours = ["black"] * len(series)
        width = 0.7 if dashes == "solid" else 1
        if leads:
            width = 1 if x is None else 1.2

        for mean, is_faint, colour in zip(means, faint, colours, strict=True):
            if x is None:
                shown = mean[int(self.has_log_time) :]
                along, heights = shown["time"].values, shown.values
            elif self._is_numeric:
                along, heights = _smoothed(axes, x, mean.values) if leads else (x, mean.values)
                # A stretch between two cells is faint if either of them is flagged.
                is_faint = np.interp(along, x, is_faint) > 1e-9
            else:
                along, heights = _levels(x, mean.values)
                is_faint = is_faint.repeat(3)
            style: dict[str, Any] = {"color": colour, "linestyle": dashes, "linewidth": width}
            if not is_faint.all():
                axes.plot(along, np.where(is_faint, np.nan, heights), **style)
            if is_faint.any():
                axes.plot(along, heights, alpha=FAINT, **style)


def band(
    axes: Axes,
    estimate: xr.Dataset,
    colour: ColorType,
    skip_start: bool = False,
    points: dict[str, Any] | None = None,
    **style: Any,
) -> None:
    """Draw an estimate's `mean` against its `time`, and shade its interval from `low` to `high`.

    With the style of some `points`, draw a few evenly spaced points with error bars in its place.
    `skip_start` leaves out the first snapshot, for a logarithmic time axis.
    """
    time, mean, low, high = (
        estimate[part].values[int(skip_start) :] for part in ("time", "mean", "low", "high")
    )
    if np.isfinite(mean).any():
        # A variable that was measured afterwards has values only where weights were stored.
        time, mean, low, high = (part[np.isfinite(mean)] for part in (time, mean, low, high))
    if points:
        position = np.log(time) if skip_start else time
        targets = np.linspace(np.nanmin(position), np.nanmax(position), _POINTS_IN_TIME)
        kept = np.unique(np.nanargmin(abs(position[:, None] - targets), axis=0))
        style = points | {"markersize": 2.6, "zorder": 3} | style
        axes.plot(time[kept], mean[kept], **style)
        axes.vlines(time[kept], low[kept], high[kept], color=colour, linewidth=0.5, alpha=0.45)
    else:
        style.setdefault("marker", "o" if np.isfinite(mean).sum() < 3 else "")
        axes.plot(time, mean, color=colour, **style)
        axes.fill_between(time, low, high, color=colour, alpha=0.18, linewidth=0)


def error_bars(
    axes: Axes, x: np.ndarray, estimate: xr.Dataset, colour: ColorType, joined: bool, **style: Any
) -> None:
    """Draw an estimate's `mean` as points at `x`, with bars from `low` to `high`."""
    mean, low, high = (estimate[part].values for part in ("mean", "low", "high"))
    if joined and len(x) > _MAX_ERROR_BARS:
        axes.plot(x, mean, color=colour, **style)
        axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
        return
    if not joined:
        style["linestyle"] = ""
    style.setdefault("marker", "o")
    axes.plot(x, mean, color=colour, **style)
    axes.vlines(x, low, high, color=colour, linewidth=0.9)


def open_points(axes: Axes, x: np.ndarray, y: np.ndarray, colour: ColorType) -> None:
    """Draw open points over the simulated ones that lie outside a prediction's range."""
    axes.plot(x, y, **marks(colour, is_open=True), zorder=4)


def outside_entry(has_points: bool) -> Line2D:
    """Return the legend's entry for a theory outside its range: a faint line, and an open point."""
    point = marks("black", is_open=True) | {"mec": "black"} if has_points else {}
    return legend_entry(OUTSIDE, **point | {"linestyle": "solid", "color": to_rgba("black", FAINT)})


def log_time(axes: Axes, times: xr.DataArray) -> None:
    """Make the x axis logarithmic, over the range of these snapshots.

    The range is set outright, since paths that diverged at once leave nothing to scale to.
    """
    first, last = float(times.where(times > 0).min()), float(times.max())
    margin = max(1.1, (last / first) ** 0.04)
    axes.set_xlim(first / margin, last * margin)
    axes.set_xscale("log")
    axes.xaxis.set_minor_locator(NullLocator())


def _smoothed(axes: Axes, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join a prediction's values by a curve that does not overshoot them."""
    if len(x) < 3 or not (y > 0).all():
        return x, y
    scale = axes.xaxis.get_transform()
    along = scale.transform(x.astype(float))
    dense = np.linspace(along[0], along[-1], 100)
    return scale.inverted().transform(dense), np.exp(pchip_interpolate(along, np.log(y), dense))


def _levels(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one broken line with a short level at each x, in three vertices: two and a gap."""
    gaps = np.full(len(x), np.nan)
    return np.ravel([x - 0.35, x + 0.35, gaps], "F"), np.ravel([y, y, gaps], "F")
