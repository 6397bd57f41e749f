"""Two runs drawn over each other."""

from collections.abc import Sequence
from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from dropsde.report.figures.pages import pages_of
from dropsde.report.figures.painter import draw_variable
from dropsde.report.figures.style import as_text, legend_below, legend_entry, panels, styled
from dropsde.results.tree import selected, swept_dimensions
from dropsde.wording import tail_in_words

_LOOKS: list[dict[str, Any]] = [
    {"linestyle": "solid"},
    {"linestyle": (0, (3, 1.5)), "mfc": "white"},
]


def overlays(
    runs: dict[str, xr.DataTree], names: Sequence[str], start: float, width: float | None
) -> dict[str, Figure]:
    """Draw two runs against time, and along the main axis of their sweep if they share it.

    The tail means begin at the share `start` of each run.
    """
    first, second = runs.values()
    page = pages_of(first)[0]
    # Lines against time would hide each other, so a few cells stand for the sweep.
    few = page.thinned(len(page.rows), 4).middle_row()
    sides = few.rows, few.columns, *few.rest
    chosen = {side.axis.key: side.values for side in sides if side.axis}
    labels = [few.rows.labels[0], *(side.labels[0] for side in few.rest)]
    shared = swept_dimensions(first).keys() & swept_dimensions(second).keys()
    selections = {
        run: selected(
            tree,
            {
                dim: chosen[swept]
                for swept, dim in swept_dimensions(tree).items()
                if tree is first or swept in shared
            },
        )
        for run, tree in runs.items()
    }
    with styled(width):
        title = ",  ".join(filter(None, labels))
        figures = {"both_against_time": _overlay(selections, names, "time", start, title)}
        if page.columns.axis and (across := page.columns.axis.key) in shared:
            title = f"means over {tail_in_words(start)}"
            figures["both_across_the_sweep"] = _overlay(runs, names, across, start, title)
    return figures


def _overlay(
    runs: dict[str, xr.DataTree], names: Sequence[str], against: str, start: float, title: str
) -> Figure:
    figure, (grid,) = panels(1, len(names))
    handles: dict[str, Any] = {}
    for axes, name in zip(grid, names, strict=True):
        for tree, look in zip(runs.values(), _LOOKS, strict=True):
            axes.autoscale()
            keys = draw_variable(axes, tree, name, against, start, baselines=False, **look)
            handles |= {each.get_label(): each for each in keys if len(keys) > 1}
        axes.set_title("")
    marker = "" if against == "time" else "o"
    looks = zip(runs, _LOOKS, strict=True)
    keys = [legend_entry(as_text(run), color="black", marker=marker, **look) for run, look in looks]
    legend_below(figure, [*handles.values(), *keys], title)
    return figure
