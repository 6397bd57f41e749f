"""The weights' paths in a plane, for any model that is too large to draw unit by unit."""

import numpy as np
from matplotlib.figure import Figure

from dropsde.registry import DASHES
from dropsde.report.pages import Page, constant_along
from dropsde.report.style import key, legend_below, panels


def principal_components(page: Page) -> Figure | None:
    """The first replica's weights on the two leading principal components of the paths shown."""
    page = page.thinned(4, 7)
    runs = page.runs
    if "position" not in runs or runs.sizes["coordinate"] < 2 or runs.sizes["snapshot"] < 3:
        return None
    # Models of different sizes share no space.
    if len({cell.model for cell in page.cells[: len(page.columns)]}) > 1:
        return None
    figure, (grid,) = panels(1, len(page.rows), (2.6, 2.4) if len(page.rows) > 1 else (4, 3))
    baselines = {name: each for name, each in page.baselines.items() if "position" in each}
    for row, axes in enumerate(grid):
        paths = []
        for name, group in {"": runs, **baselines}.items():
            position = group["position"].isel(page_row=row, replica=0)
            shared = bool(name) and constant_along(position, "page_column")
            for column, colour in enumerate(["black"] if shared else page.columns.colours):
                values = (
                    position.isel(page_column=column).dropna("snapshot", how="all").fillna(0).values
                )
                if len(values):
                    paths.append(
                        (
                            values,
                            {
                                "color": colour,
                                "linestyle": DASHES.get(name, "solid"),
                                "linewidth": 0.8 if name else 1.2,
                            },
                        )
                    )
        if not paths:
            continue
        points = np.concatenate([values for values, _ in paths])
        # No more points than it takes to find two directions.
        some = points[:: len(points) // 500 + 1] - points.mean(0)
        _, spread, directions = np.linalg.svd(some, full_matrices=False)
        shares = np.append(spread**2 / max((spread**2).sum(), 1e-30), 0)
        plane = directions[[0, min(1, len(directions) - 1)]].T
        for values, style in paths:
            axes.plot(*((values - points[0]) @ plane).T, marker="o", markevery=[-1], **style)
        axes.plot(0, 0, "k+")
        axes.set(
            title=page.rows.labels[row],
            xlabel=f"first component ({shares[0]:.0%})",
            ylabel=f"second component ({shares[1]:.0%})",
        )
    labelled = zip(page.columns.labels, page.columns.colours, strict=True)
    handles = [key(label or "simulation", color=colour) for label, colour in labelled]
    handles += [
        key(name, color="black", linestyle=DASHES[name], linewidth=0.8) for name in baselines
    ]
    legend_below(
        figure,
        [*handles, key("start", color="black", marker="+", linestyle="", markersize=6)],
        page.title,
    )
    return figure
