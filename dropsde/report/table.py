"""`table`: the estimates of a run as rounded text, for a paper."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dropsde.errors import InputError, suggest
from dropsde.results.netcdf import as_results
from dropsde.results.paired import baseline_with, difference
from dropsde.results.statistics import Estimate, student_interval
from dropsde.results.tails import tail_mean, tail_start
from dropsde.results.tree import flagged, mean_of
from dropsde.wording import label_text

# This follows an estimate that rests on a theory outside its range.
OUTSIDE_MARK = "*"
# A column is written with powers of ten if one of its estimates lies outside these sizes.
_LEAST_PLAIN, _GREATEST_PLAIN = 1e-4, 1e6
# All rows of a column get the same number of decimals, if that adds at most so many to any.
_MOST_ADDED_DECIMALS = 2
_NUMBER = r"(-?\d+(?:\.\d+)?)(?:e([-+]\d+))?"
_ESTIMATE = re.compile(rf"{_NUMBER}( \({_NUMBER} to {_NUMBER}\))?\*?")
# pdfLaTeX stops at these signs, unless they are written as commands.
_SYMBOLS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ∞≤≥≈"
_COMMANDS = """
    alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau
    upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega infty leq geq
    approx
""".split()  # noqa: SIM905
# Besides TeX's special characters: those that its default font prints as others, and those that
# the command which ends the row above would take for its options.
_IN_LATEX = str.maketrans(
    {sign: rf"\ensuremath{{\{name}}}" for sign, name in zip(_SYMBOLS, _COMMANDS, strict=True)}
    | {sign: rf"\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


class EstimateTable(pd.DataFrame):
    """A DataFrame of text, whose `to_latex` sets labels as text and estimates as mathematics."""

    @property
    def _constructor(self) -> type["EstimateTable"]:
        return EstimateTable

    def to_latex(self, buf: Any = None, *, escape: bool | None = None, **options: Any) -> Any:
        """Write a tabular for the package booktabs, with pandas' options.

        Under `escape=False`, the labels are taken to be LaTeX already.
        """

        def written(value: object) -> str:
            if isinstance(value, Real):
                return _cell_as_latex(value)
            return label_text(value) if escape is False else _as_latex(value)

        frame = pd.DataFrame(self).map(_cell_as_latex)
        frame = frame.rename(index=written, columns=written)
        for axis in (frame.index, frame.columns):
            axis.names = [name and written(name) for name in axis.names]
        if frame.index.nlevels == frame.columns.nlevels == 1 and not frame.columns.name:
            # pandas would give the name of the rows a line of its own.
            frame = frame.rename_axis(index=None, columns=frame.index.name)
        if options.get("columns") is not None:
            options["columns"] = list(map(written, options["columns"]))
        return frame.to_latex(buf, escape=False, **{"multirow": False} | options)


def table(
    results: xr.DataTree | str | os.PathLike[str],
    names: str | Iterable[str],
    minus: str | None = None,
) -> pd.DataFrame:
    """Return "mean (low to high)" for each cell, with a column for each variable in `names`.

    The values are means over the tail of the run, with 95% intervals, rounded to the digits that
    these support. A baseline's variable is named as in "noiseless/test_loss". `minus` names a
    baseline, which is subtracted replica by replica. If some replicas diverged, the column
    `replicas` counts those that every estimate of a row has.

        print(dropsde.table(results, ["loss", "test_loss"], minus="noiseless").to_latex())
    """
    tree = as_results(results)
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise InputError('Name at least one variable, as in table(results, ["loss"]).')
    if "replica" not in tree.dims:
        raise InputError("The results lack their replicas. Select them with a list, as in [0].")
    cells = tree.dataset["diverged"].isel(replica=0, drop=True)
    start, columns, counts = tail_start(tree), {}, []

    def by_cell(values: xr.DataArray) -> list[Any]:
        return values.variable.set_dims(dict(cells.sizes)).values.ravel().tolist()

    for column in names:
        role, _, name = column.rpartition("/")
        group = baseline_with(tree, role, [name]) if role else tree.to_dataset()
        values, outside = _one_value_per_path(group, name, start), flagged(group)
        if minus is None:
            estimates = mean_of(tree, name, values)
        else:
            baseline = baseline_with(tree, minus, [name])
            values = difference(values, tail_mean(baseline, name, start))
            estimates, outside = student_interval(values), outside | flagged(baseline)
        parts = (by_cell(estimates[part]) for part in Estimate._fields)
        texts = in_one_notation(list(map(Estimate, *parts)))
        pairs = zip(texts, by_cell(outside), strict=True)
        columns[column] = [
            text + OUTSIDE_MARK if is_outside else text for text, is_outside in pairs
        ]
        counts.append(by_cell(values.count("replica")))
    # An estimate without any replica is a dash, which says enough.
    fewest = np.ma.masked_equal(counts, 0).min(0).filled(0)
    if (fewest[fewest > 0] < tree.sizes["replica"]).any():
        columns["replicas"] = list(map(str, fewest))
    return EstimateTable(columns, _labels_of(cells))


def in_one_notation(estimates: Sequence[Estimate]) -> list[str]:
    """Write a column of estimates, either all in plain decimals or all with powers of ten."""
    sizes = [max((abs(x) for x in parts if math.isfinite(x)), default=0) for parts in estimates]
    decimals = {row: _decimals(estimates[row]) for row, size in enumerate(sizes) if size}
    is_plain = all(_LEAST_PLAIN <= sizes[row] < _GREATEST_PLAIN for row in decimals)
    finest = max([0, *decimals.values()])
    is_aligned = all(finest - max(0, count) <= _MOST_ADDED_DECIMALS for count in decimals.values())
    texts = []
    for row, estimate in enumerate(estimates):
        if is_plain:
            form = f"z.{finest if is_aligned else max(0, decimals.get(row, 0))}f"
        else:
            magnitude = math.floor(math.log10(abs(estimate.mean) or sizes[row] or 1))
            form = f"z.{max(1, magnitude + decimals.get(row, 0))}e" if sizes[row] else "z.0f"
        mean, low, high = (format(part, form) for part in estimate)
        if math.isnan(estimate.mean):
            texts.append("-")
        else:
            texts.append(f"{mean} ({low} to {high})" if _has_interval(estimate) else mean)
    return texts


def _has_interval(estimate: Estimate) -> bool:
    """Tell whether the replicas differ by more than rounding."""
    return estimate.high - estimate.low > 1e-6 * abs(estimate.mean)


def _decimals(estimate: Estimate) -> int:
    """Return the decimals that show the error's first digit, or its second if the first is below 3.

    Without an interval, they show three digits. A negative count stands for tens or hundreds.
    """
    if not _has_interval(estimate):
        return 2 - math.floor(math.log10(abs(estimate.mean)))
    sides = estimate.mean - estimate.low, estimate.high - estimate.mean
    decimals = -math.floor(math.log10(min(side for side in sides if side > 0) / 3))
    # An interval that just excludes zero should not seem to reach it.
    nearer_end = min(abs(estimate.low), abs(estimate.high))
    return decimals + (estimate.excludes_zero and not round(nearer_end, decimals))


def _one_value_per_path(group: xr.Dataset, name: str, start: float) -> xr.DataArray:
    """Return a variable's tail means as (cell..., replica), or raise an error if it has none."""
    if name not in group.data_vars:
        raise InputError(f"The results have no variable '{name}'. {suggest(name, map(str, group))}")
    values = tail_mean(group, name, start)
    if further := [dim for dim in values.dims if dim not in group["diverged"].dims]:
        raise InputError(
            f"{name} has a value for each {further[0]}. Pick one, as in "
            f"results.isel({further[0]}=0)."
        )
    return values


def _labels_of(cells: xr.DataArray) -> pd.Index:
    """Return each cell's swept values. A key that moves along another's axis is among them."""
    along = [name for name, coord in cells.coords.items() if coord.dims and name not in cells.dims]
    labels = {
        name: cells[name].variable.set_dims(dict(cells.sizes)).values.ravel()
        for name in (*cells.dims, *along)
    }
    if not labels:
        return pd.Index([""])
    index = pd.MultiIndex.from_arrays(list(labels.values()), names=list(labels))
    return index if index.nlevels > 1 else index.get_level_values(0)


def _as_latex(label: object) -> str:
    """Write a label so that LaTeX prints it as it is, on one line."""
    return " ".join(label_text(label).split()).translate(_IN_LATEX)


def _cell_as_latex(value: object) -> str:
    """Set an estimate's numbers with true minus signs and powers. Anything else stays text."""
    if not _ESTIMATE.fullmatch(text := label_text(value)):
        return _as_latex(text)

    def number(match: re.Match[str]) -> str:
        power = rf" \times 10^{{{int(match[2])}}}" if match[2] else ""
        return f"${match[1]}{power}$"

    return re.sub(_NUMBER, number, text)
