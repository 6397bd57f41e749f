"""The figure of the noise check: sample paths, and their autocorrelation against theory."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

from dropsde.noise.laws import GaussianProcess
from dropsde.noise.process import Process
from dropsde.report.figures.pages import FigureOptions, Page
from dropsde.report.figures.style import StyledFigure, colours, legend_below, legend_entry
from dropsde.results.tree import findings_of, scenario_of
from dropsde.results.verdicts import Mark, Verdict

# A legend writes any other kind as a scenario does.
_SPELLINGS = {"ou": "OU", "bernoulli": "Bernoulli", "gaussian": "Gaussian"}


def _is_worth_showing(page: Page) -> bool:
    """Tell whether there are several kinds of noise to compare, or the generator is in doubt."""
    check = findings_of(page.results).get("noise")
    if check is None or "process_path" not in check:
        return False
    kinds = set(check["process_kind"].values.tolist())
    return len(kinds) > 1 or Verdict.of(check.attrs).mark == Mark.WARNING


@FigureOptions(after_analyses=True, once=True, when=_is_worth_showing)
def noise(page: Page) -> Figure | None:
    """Sample paths of the noise are on the left. On the right, the points are its measured
    autocorrelation, and the curves are the exact one."""
    check = findings_of(page.results).get("noise")
    if check is None or "process_path" not in check:
        return None
    count, ends = check.sizes["process"], check["path_time"].values[:, -1]
    figure = StyledFigure(8.3, max(2.9, 0.62 * count + 1))
    grid = figure.add_gridspec(count, 2, width_ratios=(1.25, 1))
    correlation, entries = figure.add_subplot(grid[:, 1]), []
    processes = {
        (settings.process_label, settings.decay_rate): settings.process
        for cell in scenario_of(page.results).cells.values()
        for settings in cell.noises.values()
    }
    for row, colour in enumerate(colours(count, ordered=count > 3)):
        sample, axes = check.isel(process=row), figure.add_subplot(grid[row, 0])
        kind = str(sample["process_kind"].item())
        process = processes[kind, float(sample["decay_rate"])]
        _draw_paths(axes, sample, process, colour)
        is_last = row == count - 1
        axes.set_xlabel("time" if is_last else "")
        axes.tick_params(labelbottom=is_last or ends[row] != ends[row + 1])
        _draw_autocorrelation(correlation, sample, process, float(check["lag_time"].max()), colour)
        entries.append(legend_entry(_label(kind, process), color=colour))

    correlation.set(xscale="log", xlabel=r"lag $\tau$", ylabel="autocorrelation")
    correlation.minorticks_off()
    measured = legend_entry("measured", color="black", marker="o", ls="", ms=2.5)
    exact = legend_entry("exact", color="black", linewidth=0.9)
    correlation.legend(
        handles=[measured, exact], ncols=2, loc="lower center", bbox_to_anchor=(0.5, 0.98)
    )
    legend_below(figure, entries)
    return figure


def _draw_paths(axes: Axes, sample: xr.Dataset, process: Process, colour: ColorType) -> None:
    """Draw one unit's noise, and faintly the other units' if the noise has a memory."""
    time, paths = sample["path_time"].values, sample["process_path"].values  # (step, unit)
    is_continuous = process.decay_rate < np.inf and isinstance(process, GaussianProcess)
    drawstyle = "default" if is_continuous else "steps-post"
    if process.correlated:
        axes.plot(time, paths[:, 1:], color=colour, linewidth=0.5, alpha=0.35, drawstyle=drawstyle)
    axes.plot(time, paths[:, 0], color=colour, linewidth=0.7, drawstyle=drawstyle)
    reach = 1.1 * max(2.5 * float(sample["noise_variance"]) ** 0.5, float(np.nanmax(abs(paths))))
    axes.set(ylabel=r"$\eta$", xlim=(0, time[-1]), ylim=(-reach, reach))


def _draw_autocorrelation(
    axes: Axes, sample: xr.Dataset, process: Process, longest_lag: float, colour: ColorType
) -> None:
    """Draw the exact curve and the measured points, without lag 0, which a log axis lacks."""
    lags, measured, error = (
        sample[name].values[1:] for name in ("lag_time", "autocorrelation", "standard_error")
    )
    dense = np.geomspace(lags[0], longest_lag, 200)
    axes.plot(dense, process.correlation(dense), color=colour, linewidth=0.9)
    axes.errorbar(
        lags, measured, 1.96 * error, fmt="o", color=colour, markersize=2.5, elinewidth=0.6
    )


def _label(kind: str, process: Process) -> str:
    name = ", ".join(_SPELLINGS.get(part, part) for part in kind.split(", "))
    return rf"{name}, $\gamma$ = {process.decay_rate:.4g}" if process.decay_rate < np.inf else name
