"""Two runs drawn over each other."""

from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from dropsde.report.finals import OVER_THE_TAIL
from dropsde.report.pages import pages_of
from dropsde.report.style import key, legend_below, panels, styled
from dropsde.report.variable import draw_variable

_LOOKS: dict[str, dict[str, Any]] = {
    "first run": {"linestyle": "solid"},
    "second run": {"linestyle": (0, (3, 1.5)), "mfc": "white"},
}


def overlays(
    first: xr.DataTree, second: xr.DataTree, names: list[str], width: float | None
) -> dict[str, Figure]:
    """Draw both against time, and along the main axis of their sweep if they share it."""
    page = pages_of(first)[0]
    # Lines against time would hide each other, so a few cells stand for the sweep.
    few = page.thinned(len(page.rows), 4).middle_row()
    chosen = {
        side.axis.name: side.values for side in (few.rows, few.columns, *few.rest) if side.axis
    }
    labels = [few.rows.labels[0], *(side.labels[0] for side in few.rest)]
    with styled(width):
        trees = [
            each.sel({k: v for k, v in chosen.items() if k in each.dims})
            for each in (first, second)
        ]
        figures = {
            "both_against_time": _overlay(trees, names, "time", ",  ".join(filter(None, labels)))
        }
        if page.columns.axis and page.columns.axis.name in second.dims:
            across = page.columns.axis.name
            figures["both_across_the_sweep"] = _overlay(
                [first, second], names, across, OVER_THE_TAIL
            )
    return figures


def _overlay(trees: list[xr.DataTree], names: list[str], against: str, title: str) -> Figure:
    figure, (grid,) = panels(1, len(names))
    handles: dict[str, Any] = {}
    for axes, name in zip(grid, names, strict=True):
        for tree, look in zip(trees, _LOOKS.values(), strict=True):
            axes.autoscale()
            keys = draw_variable(axes, tree, name, against, baselines=False, **look)
            handles |= {each.get_label(): each for each in keys if len(keys) > 1}
        axes.set_title("")
    marker = "" if against == "time" else "o"
    runs = [key(label, color="black", marker=marker, **look) for label, look in _LOOKS.items()]
    legend_below(figure, [*handles.values(), *runs], title)
    return figure
