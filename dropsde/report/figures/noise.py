"""Sample paths of the noise, and its autocorrelation against theory."""

import numpy as np
from matplotlib.figure import Figure

from dropsde.noise.laws import GaussianProcess
from dropsde.report.figures.pages import FigureOptions, Page
from dropsde.report.figures.style import StyledFigure, colours, legend_below, legend_entry
from dropsde.results.tree import findings_of, scenario_of


def _is_news(page: Page) -> bool:
    """Tell whether there are several kinds of noise to compare, or the generator is in doubt."""
    found = findings_of(page.results).get("noise")
    if found is None or "process_path" not in found:
        return False
    return found.attrs["status"] == "warn" or len(set(found["process_kind"].values.tolist())) > 1


@FigureOptions(after_analyses=True, once=True, when=_is_news)
def noise(page: Page) -> Figure | None:
    """Sample paths of the noise are on the left. On the right, the points are its measured
    autocorrelation, and the curves are the exact one."""
    found = findings_of(page.results).get("noise")
    if found is None or "process_path" not in found:
        return None
    count = found.sizes["process"]
    figure = StyledFigure(8.3, max(2.9, 0.62 * count + 1))
    grid = figure.add_gridspec(count, 2, width_ratios=(1.25, 1))
    correlation = figure.add_subplot(grid[:, 1])
    handles = []
    exact_processes = {
        (noise.kind, noise.decay_rate): noise.process
        for cell in scenario_of(page.results).cells.values()
        for noise in cell.noises.values()
    }
    for row, colour in enumerate(colours(count, ordered=count > 3)):
        process = found.isel(process=row)
        time, rate = process["path_time"].values, float(process["decay_rate"])
        axes = figure.add_subplot(grid[row, 0])
        kind = str(process["process_kind"].item())
        exact = exact_processes[kind, rate]
        is_continuous = exact.correlated and isinstance(exact, GaussianProcess)
        drawstyle = "default" if is_continuous else "steps-post"
        if np.isfinite(rate):
            axes.plot(
                time,
                process["process_path"][:, 1:],
                color=colour,
                linewidth=0.5,
                alpha=0.35,
                drawstyle=drawstyle,
            )
        axes.plot(
            time, process["process_path"][:, 0], color=colour, linewidth=0.7, drawstyle=drawstyle
        )
        half_height = max(
            2.5 * float(process["noise_variance"]) ** 0.5, float(abs(process["process_path"]).max())
        )
        axes.set(ylabel=r"$\eta$", xlim=(0, time[-1]), ylim=(-1.1 * half_height, 1.1 * half_height))
        last = row == count - 1
        axes.set_xlabel("time" if last else "")
        axes.tick_params(labelbottom=last or time[-1] != found["path_time"].values[row + 1, -1])

        lags = process["lag_time"].values[1:]
        smooth = np.geomspace(lags[0], float(found["lag_time"].max()), 200)
        correlation.plot(smooth, exact.correlation(smooth), color=colour, linewidth=0.9)
        measured, error = (
            process[name].values[1:] for name in ("autocorrelation", "standard_error")
        )
        correlation.errorbar(
            lags, measured, 1.96 * error, fmt="o", color=colour, markersize=2.5, elinewidth=0.6
        )
        name = {"ou": "OU", "telegraph": "telegraph"}.get(kind, kind.capitalize())
        handles.append(
            legend_entry(
                rf"{name}, $\gamma$ = {rate:.4g}" if np.isfinite(rate) else name, color=colour
            )
        )

    correlation.set(xscale="log", xlabel=r"lag $\tau$", ylabel="autocorrelation")
    correlation.minorticks_off()
    theory = legend_entry("exact", color="black", linewidth=0.9)
    correlation.legend(
        handles=[legend_entry("measured", color="black", marker="o", ls="", ms=2.5), theory],
        ncols=2,
        loc="lower center",
        bbox_to_anchor=(0.5, 0.98),
    )
    legend_below(figure, handles)
    return figure
