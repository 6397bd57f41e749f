"""Any sweep as pages of rows x columns, which is the shape that every figure draws."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from dropsde.errors import InputError
from dropsde.report.figures.style import as_text, colours
from dropsde.results.statistics import healthy, spread_over
from dropsde.results.tails import tail_mean, tail_start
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
# Selecting copies, so a page that is not thinned goes without these.
_BULKY, _MAX_CELLS_WITH_WEIGHTS = ("weights", "eta", "position", "parameters", "u", "v"), 32
_SYMBOLS = {"gamma": r"$\gamma$", "sigma": r"$\sigma$", "beta": r"$\beta$", "p": "$p$"}


@dataclass(frozen=True)
class Facet:
    """The rows or the columns of a page: some positions along an axis, or no axis at all."""

    axis: Axis | None = None
    positions: tuple[int, ...] = (0,)

    @classmethod
    def along(cls, axis: Axis, results: xr.DataTree) -> Self:
        """By label, since the results may be a selection from the sweep, in any order."""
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
        if self.axis and (parts := self.axis.key.split("."))[0] == "extra_noise" and len(parts) > 2:
            return f"{_SYMBOLS.get(parts[2], parts[2])} of {parts[1]}"
        return _SYMBOLS.get(self.axis.name, self.axis.name) if self.axis else ""

    @property
    def labels(self) -> list[str]:
        prefix = f"{self.symbol} = " if self.axis and self.axis.key != "cases" else ""
        return [prefix + as_text(value) for value in self.values]

    @property
    def colours(self) -> list[Any]:
        return colours(len(self), ordered=self.numeric and len(self) > 3)

    def thinned(self, most: int) -> Self:
        return replace(self, positions=tuple(spread_over(self.positions, most)))

    def as_x_axis(self, axes: Axes) -> np.ndarray:
        """Set up the x axis for these values, and return where each stands."""
        axes.set_xlabel(self.symbol if self.axis and self.axis.key != "cases" else "")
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
    results: xr.DataTree
    rows: Facet
    columns: Facet
    rest: tuple[Facet, ...]
    # Which axes lost values to thinning, in words.
    left_out: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        varied = [side for side in self.rest if side.axis and len(side.axis.labels) > 1]
        return ",  ".join([*(side.labels[0] for side in varied), *self.left_out])

    @cached_property
    def runs(self) -> xr.Dataset:
        return self.select(self.results.to_dataset())

    @cached_property
    def baselines(self) -> dict[str, xr.Dataset]:
        return {name: self.select(each) for name, each in baselines_of(self.results).items()}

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

    def tail_mean(self, group: xr.Dataset, name: str) -> xr.DataArray:
        """Return each path's headline value, in this page's runs or one of its baselines."""
        return tail_mean(group, name, self.tail_start)

    def mean(self, name: str, values: xr.DataArray | None = None) -> xr.Dataset:
        """Return a variable's mean over the replicas at each snapshot, or that of its `values`."""
        return mean_of(self.results, name, healthy(self.runs, name) if values is None else values)

    def is_logarithmic(self, name: str) -> bool:
        return measurement_of(self.results, name).log_scale

    @property
    def headline(self) -> list[str]:
        return headline_of(self.results)

    @property
    def has_log_time(self) -> bool:
        """Whether time gets a logarithmic axis, which it cannot if it begins at another's end."""
        return all(cell.record.spacing == "log" and not cell.start for cell in self.cells)

    @property
    def time_label(self) -> str:
        names = {cell.dynamics.time_name for cell in self.cells}
        return names.pop() if len(names) == 1 else "time"

    @property
    def cells(self) -> list[Cell]:
        return [self.cell(*at) for at in np.ndindex(len(self.rows), len(self.columns))]

    def cell(self, row: int, column: int) -> Cell:
        scenario = scenario_of(self.results)
        chosen = {side.axis: side.positions[0] for side in self.rest}
        chosen |= {self.rows.axis: self.rows.positions[row]}
        chosen |= {self.columns.axis: self.columns.positions[column]}
        return scenario.cells[tuple(chosen[axis] for axis in scenario.axes)]

    def finding(self, name: str) -> xr.Dataset | None:
        found = findings_of(self.results).get(name)
        return self.select(found) if found is not None and found.data_vars else None

    def select(self, data: xr.Dataset) -> xr.Dataset:
        """This page's part of `data`, with the dimensions `page_row` and `page_column`."""
        if len(self.rows) * len(self.columns) > _MAX_CELLS_WITH_WEIGHTS:
            data = data.drop_vars([name for name in _BULKY if name in data])
        single = {side.axis.name: side.values[0] for side in self.rest if side.axis}
        data = data.sel({name: label for name, label in single.items() if name in data.dims})
        sides = {"page_row": self.rows, "page_column": self.columns}
        picks = {
            side.axis.name: xr.DataArray(side.values, dims=dim)
            for dim, side in sides.items()
            if side.axis
        }
        return selected(data, picks).expand_dims([dim for dim in sides if not sides[dim].axis])

    def transposed(self) -> Self:
        return replace(self, rows=self.columns, columns=self.rows)

    def middle_row(self) -> Self:
        """Return the page of the middle row, among those that have any noise."""
        rows = enumerate(self.rows.positions)
        noisy = [own for row, own in rows if self.cell(row, -1).noise.variance]
        middle = (noisy or self.rows.positions)[(len(noisy or self.rows) - 1) // 2]
        return replace(self, rows=replace(self.rows, positions=(middle,)))

    def thinned(self, rows: int, columns: int) -> Self:
        sides = (self.rows, rows), (self.columns, columns)
        left_out = tuple(
            f"{most} of {len(side)} " + (f"values of {side.symbol}" if side.numeric else "cases")
            for side, most in sides
            if len(side) > most
        )
        thin = {"rows": self.rows.thinned(rows), "columns": self.columns.thinned(columns)}
        return replace(self, **thin, left_out=left_out) if left_out else self  # type: ignore[arg-type]


def pages_of(results: xr.DataTree) -> list[Page]:
    """gamma, or else another noise setting, runs across. Axes beyond two make pages."""
    sides = [Facet.along(axis, results) for axis in scenario_of(results).axes]
    varied = [side for side in sides if len(side) > 1]
    varied.sort(key=_claim_to_run_across)
    columns, rows = [*varied, Facet(), Facet()][:2]
    others = [side for side in sides if side not in (rows, columns)]
    choices = list(itertools.product(*([Facet(s.axis, (k,)) for k in s.positions] for s in others)))
    return [Page(results, rows, columns, rest) for rest in spread_over(choices, MAX_PAGES)]


def _claim_to_run_across(side: Facet) -> tuple[bool, bool, bool, int]:
    key = side.axis.key if side.axis else ""
    return key != "noise.gamma", not side.numeric, not key.startswith("noise."), -len(side)


@dataclass(frozen=True)
class FigureOptions:
    """A decorator that says when a figure can be drawn, and whether the report needs it."""

    after_analyses: bool = False
    # A figure of the whole run is drawn for the first page only.
    once: bool = False
    # One that would only repeat another is drawn on request alone.
    when: Callable[[Page], object] = lambda page: True

    def __call__(self, draw: Draw) -> Draw:
        vars(draw)["shown"] = self
        return draw


def estimate(found: xr.Dataset, name: str) -> xr.Dataset:
    """Return one of an analysis's estimates as `mean`, `low` and `high`."""
    return xr.Dataset(
        {"mean": found[name], "low": found[f"{name}_low"], "high": found[f"{name}_high"]}
    )


def at(data: Any, row: int, column: int) -> Any:
    return data.isel(page_row=row, page_column=column, missing_dims="ignore")


def constant_along(data: xr.DataArray, dim: str) -> bool:
    return data.variable.broadcast_equals(data.variable.isel({dim: 0}))
