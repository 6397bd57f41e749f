"""Any sweep as pages of rows and columns, which is the only shape that a figure has to draw.

One axis of the sweep runs across a page, and one runs down. Each combination of values of the other
axes makes a page of its own.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from matplotlib.typing import ColorType

from dropsde.errors import InputError
from dropsde.report.figures.style import as_text, colours, legend_entry
from dropsde.results.statistics import Labelled, healthy, spread_over
from dropsde.results.tails import tail_start
from dropsde.results.tree import (
    PREDICTED,
    baselines_of,
    findings_of,
    headline_of,
    mean_of,
    measurement_of,
    scenario_of,
    selected,
)
from dropsde.scenario import Cell
from dropsde.scenario.sweep import Axis
from dropsde.wording import tail_in_words

Draw = TypeVar("Draw", bound=Callable[..., Any])
MAX_PAGES = 6
# A selection is a copy, so a page of many cells goes without these large variables.
_BULKY, _MAX_CELLS_WITH_WEIGHTS = ("weights", "eta", "position", "parameters", "u", "v"), 32
_SYMBOLS = {"gamma": r"$\gamma$", "sigma": r"$\sigma$", "beta": r"$\beta$", "p": "$p$"}


@dataclass(frozen=True)
class Facet:
    """The rows or the columns of a page: some positions along one axis of the sweep.

    Where the sweep has no axis left, the facet has none, and a single row or column without a
    label.
    """

    axis: Axis | None = None
    positions: tuple[int, ...] = (0,)

    @classmethod
    def along(cls, axis: Axis, results: xr.DataTree) -> Self:
        """Return the facet of all values that the results have, with numbers in rising order.

        Values are matched by label, since the results may be a selection from the sweep.
        """
        if axis.name not in results.coords:
            raise InputError(f"The results lack their {axis.name} labels. Select with drop=False.")
        present = np.atleast_1d(results.coords[axis.name].values).tolist()
        if not isinstance(present[0], str):
            present.sort()
        return cls(axis, tuple(map(axis.labels.index, present)))

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def values(self) -> list[Any]:
        return [self.axis.labels[k] for k in self.positions] if self.axis else [""]

    @property
    def numeric(self) -> bool:
        return not isinstance(self.values[0], str | bool)

    @property
    def symbol(self) -> str:
        """The axis's name as a figure writes it, which may be TeX."""
        if self.axis and (parts := self.axis.key.split("."))[0] == "extra_noise" and len(parts) > 2:
            return f"{_SYMBOLS.get(parts[2], parts[2])} of {parts[1]}"
        return _SYMBOLS.get(self.axis.name, self.axis.name) if self.axis else ""

    @property
    def labels(self) -> list[str]:
        """Each value as a title, such as "p = 0.5", or a case's bare name."""
        prefix = f"{self.symbol} = " if self.axis and self.axis.key != "cases" else ""
        labels = [prefix + as_text(value) for value in self.values]
        for other in self._companions:
            labels = [f"{label}, {more}" for label, more in zip(labels, other.labels, strict=True)]
        return labels

    @property
    def _companions(self) -> list["Facet"]:
        """The same positions for each key that moves with the axis."""
        return [Facet(other, self.positions) for other in self.axis.companions] if self.axis else []

    @property
    def colours(self) -> list[ColorType]:
        return colours(len(self), ordered=self.numeric and len(self) > 3)

    def legend_entries(self, unnamed: str = "", **style: Any) -> list[Line2D]:
        """Return an entry in each value's colour. Without an axis, the one entry is `unnamed`."""
        pairs = zip(self.labels, self.colours, strict=True)
        return [legend_entry(label or unnamed, color=colour, **style) for label, colour in pairs]

    def thinned(self, most: int) -> Self:
        """Keep at `most` so many values, evenly spaced."""
        return replace(self, positions=tuple(spread_over(self.positions, most)))

    def as_x_axis(self, axes: Axes) -> np.ndarray:
        """Set up the x axis for these values, and return where each stands.

        Names stand at whole numbers. Numbers get a logarithmic axis if they are spread like one.
        """
        title = self.symbol if self.axis and self.axis.key != "cases" else ""
        if others := ", ".join(other.symbol for other in self._companions):
            title += f" (with {others})"
        axes.set_xlabel(title)
        x = np.array(self.values, float) if self.numeric else np.arange(len(self))
        labels = [as_text(value) for value in self.values]
        if not self.numeric:
            inches = axes.get_position().width * axes.figure.bbox.width / axes.figure.dpi
            axes.set_xticks(x, labels)
            if 0.06 * max(map(len, labels)) > inches / len(x):
                turned = {"rotation": 35 if inches / len(x) > 0.25 else 90, "ha": "right"}
                axes.set_xticks(x, labels, **turned, rotation_mode="anchor", va="center")  # type: ignore[arg-type]
            axes.set_xlim(-0.5, len(x) - 0.5)
        elif x.min() == 0 and len(x) > 2 and x.max() >= 30 * (least := np.sort(x)[1]):
            # Such as a frozen mask beside gammas that span decades.
            axes.set_xscale("symlog", linthresh=least, linscale=1.2)
            axes.xaxis.set_minor_locator(NullLocator())
            axes.set_xlim(-0.3 * least, 1.6 * x.max())
            ticks = np.array(self.thinned(5).values)
            axes.set_xticks(ticks, [as_text(tick) for tick in ticks.tolist()])
        elif x.min() > 0 and x.max() >= 4 * x.min() and np.ptp(np.diff(x)) >= x.min():
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
            if x.max() < 300 * x.min():
                ticks = np.array(self.thinned(6).values)
                # A label that would run into the next one is left out.
                room = np.diff(np.log(ticks), append=np.inf) / np.log(x.max() / x.min())
                ticks = ticks[room > 0.12]
                axes.set_xticks(ticks, [as_text(tick) for tick in ticks.tolist()])
        return x


@dataclass(frozen=True)
class Page:
    """One page of a sweep, which is what a figure's function gets.

    Its `runs`, `baselines` and findings have the dimensions `page_row` and `page_column` in place
    of the sweep's own.
    """

    results: xr.DataTree
    rows: Facet
    columns: Facet
    # The other axes, each held at one value.
    rest: tuple[Facet, ...]
    # For the title: which axes lost values to thinning, as in "6 of 30 values of p".
    left_out: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        """The values of the axes that are held fixed, and what thinning left out."""
        varied = [facet for facet in self.rest if facet.axis and len(facet.axis.labels) > 1]
        return ",  ".join([*(facet.labels[0] for facet in varied), *self.left_out])

    @cached_property
    def runs(self) -> xr.Dataset:
        return self.select(self.results.to_dataset())

    @cached_property
    def baselines(self) -> dict[str, xr.Dataset]:
        return {name: self.select(group) for name, group in baselines_of(self.results).items()}

    @property
    def prediction(self) -> xr.Dataset | None:
        """The baseline that predicts each cell, if there is one. It is drawn through the points."""
        return self.baselines.get(PREDICTED)

    @cached_property
    def tail_start(self) -> float:
        return tail_start(self.results)

    @property
    def over_the_tail(self) -> str:
        return f"means over {tail_in_words(self.tail_start)}"

    def mean(self, name: str, values: xr.DataArray | None = None) -> xr.Dataset:
        """Return a variable's mean over the replicas at each snapshot, or that of its `values`."""
        return mean_of(self.results, name, healthy(self.runs, name) if values is None else values)

    def is_logarithmic(self, name: str) -> bool:
        return measurement_of(self.results, name).log_scale

    @property
    def headline(self) -> list[str]:
        """The names of the variables that tell most about these results."""
        return headline_of(self.results)

    @property
    def has_log_time(self) -> bool:
        """Whether time gets a logarithmic axis. A run that continues another has none."""
        return all(cell.record.spacing == "log" and not cell.start for cell in self.cells)

    @property
    def time_label(self) -> str:
        names = {cell.dynamics.time_name for cell in self.cells}
        return names.pop() if len(names) == 1 else "time"

    @property
    def cells(self) -> list[Cell]:
        """The settings of all the page's cells, row by row."""
        return [self.cell(*at) for at in np.ndindex(len(self.rows), len(self.columns))]

    def cell(self, row: int, column: int) -> Cell:
        scenario = scenario_of(self.results)
        chosen = {facet.axis: facet.positions[0] for facet in self.rest}
        chosen |= {self.rows.axis: self.rows.positions[row]}
        chosen |= {self.columns.axis: self.columns.positions[column]}
        return scenario.cells[tuple(chosen[axis] for axis in scenario.axes)]

    def finding(self, name: str) -> xr.Dataset | None:
        """Return this page's part of an analysis, or None if that has no numbers."""
        analysis = findings_of(self.results).get(name)
        return self.select(analysis) if analysis is not None and analysis.data_vars else None

    def select(self, data: xr.Dataset) -> xr.Dataset:
        """Return this page's part of `data`, with the dimensions `page_row` and `page_column`."""
        if len(self.rows) * len(self.columns) > _MAX_CELLS_WITH_WEIGHTS:
            data = data.drop_vars([name for name in _BULKY if name in data])
        single = {facet.axis.name: facet.values[0] for facet in self.rest if facet.axis}
        data = data.sel({name: label for name, label in single.items() if name in data.dims})
        facets = {"page_row": self.rows, "page_column": self.columns}
        picks = {}
        for dim, facet in facets.items():
            if facet.axis and data.indexes[facet.axis.name].tolist() == facet.values:
                # Picking all values in their order would only copy the arrays.
                data = data.swap_dims({facet.axis.name: dim})
            elif facet.axis:
                picks[facet.axis.name] = xr.DataArray(facet.values, dims=dim)
        return selected(data, picks).expand_dims([dim for dim in facets if not facets[dim].axis])

    def transposed(self) -> Self:
        return replace(self, rows=self.columns, columns=self.rows)

    def middle_row(self) -> Self:
        """Return the page of the middle row, among those that have any noise."""
        rows = enumerate(self.rows.positions)
        noisy = [position for row, position in rows if self.cell(row, -1).noise.variance]
        middle = (noisy or self.rows.positions)[(len(noisy or self.rows) - 1) // 2]
        return replace(self, rows=replace(self.rows, positions=(middle,)))

    def thinned(self, rows: int, columns: int) -> Self:
        """Return the page with at most so many rows and columns, evenly spaced."""
        facets = (self.rows, rows), (self.columns, columns)
        left_out = tuple(
            f"{most} of {len(facet)} " + (f"values of {facet.symbol}" if facet.numeric else "cases")
            for facet, most in facets
            if len(facet) > most
        )
        thin = {"rows": self.rows.thinned(rows), "columns": self.columns.thinned(columns)}
        return replace(self, **thin, left_out=left_out) if left_out else self  # type: ignore[arg-type]


def pages_of(results: xr.DataTree) -> list[Page]:
    """Arrange a sweep as pages. If there would be too many, return some evenly spaced ones."""
    facets = [Facet.along(axis, results) for axis in scenario_of(results).axes]
    varied = [facet for facet in facets if len(facet) > 1]
    varied.sort(key=_order_of_axes)
    columns, rows = [*varied, Facet(), Facet()][:2]
    others = [facet for facet in facets if facet not in (rows, columns)]
    choices = list(itertools.product(*([Facet(f.axis, (k,)) for k in f.positions] for f in others)))
    return [Page(results, rows, columns, rest) for rest in spread_over(choices, MAX_PAGES)]


def _order_of_axes(facet: Facet) -> tuple[bool, bool, bool, int]:
    """Sort first what should run across: gamma, then numbers, a noise's keys, and long axes."""
    key = facet.axis.key if facet.axis else ""
    return key != "noise.gamma", not facet.numeric, not key.startswith("noise."), -len(facet)


@dataclass(frozen=True)
class FigureOptions:
    """A decorator for a figure's function, which says when the report draws it."""

    # It needs the analyses, and so cannot be drawn while they run.
    after_analyses: bool = False
    # A figure of the whole run is drawn for the first page only.
    once: bool = False
    # Whether the report wants it. One that would only repeat another is drawn on request alone.
    when: Callable[[Page], object] = lambda page: True

    def __call__(self, draw: Draw) -> Draw:
        vars(draw)["options"] = self
        return draw

    @classmethod
    def of(cls, draw: Callable[..., object]) -> Self:
        """Return the options of a figure's function, which need not be decorated."""
        return vars(draw).get("options", cls())


def at(data: Labelled, row: int, column: int) -> Labelled:
    """Return one cell of a page's data."""
    return data.isel(page_row=row, page_column=column, missing_dims="ignore")


def constant_along(data: xr.DataArray, dim: str) -> bool:
    """Tell whether the values are exactly the same at every position of a dimension."""
    return data.variable.broadcast_equals(data.variable.isel({dim: 0}))
