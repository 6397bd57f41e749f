"""The tables of a page, each with the CSV file of its numbers."""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr

from dropsde.report.overview import Overview
from dropsde.results.statistics import Estimate
from dropsde.results.summary import as_csv
from dropsde.results.tree import baselines_of, findings_of, headline_of, label_columns
from dropsde.wording import label_text

MAX_ROWS = 200
OUTSIDE = "outside its range"
# The variables of analyses that are truth values, stored as 0, 1 or NaN.
_YES_OR_NO = "holds", "settled", "applies", "flagged"
_ENDS = "_low", "_high"


class Table(NamedTuple):
    """A table as the templates' macro `grid` shows it."""

    title: str
    columns: list[str]
    # Each row begins with its label.
    rows: list[list[str]]
    # The number of further rows that only the CSV file has.
    omitted: int
    file_name: str
    # The CSV file itself, as a data URL.
    link: str
    # Which of the file's columns hold the table's numbers.
    note: str


def table_of(
    title: str,
    text: pd.DataFrame,
    labels: Sequence[str],
    numbers: pd.DataFrame,
    file_name: str,
    note: str = "",
) -> Table:
    """Show the first rows of `text`, whose columns `labels` name a row, and link to `numbers`.

    The link holds the file itself, so that it works wherever the page is sent.
    """
    entries = [name for name in text if name not in labels]
    rows = [
        [", ".join(row[name] for name in labels), *(row[name] for name in entries)]
        for row in text.head(MAX_ROWS).to_dict("records")
    ]
    columns = [", ".join(labels), *(name.replace("_", " ") for name in entries)]
    link = f"data:text/csv;base64,{base64.b64encode(as_csv(numbers).encode()).decode()}"
    return Table(title, columns, rows, len(numbers) - len(rows), file_name, link, note)


def tables_of(overview: Overview) -> list[Table]:
    """Return the headline values, their differences from the baselines, and each analysis."""
    results, numbers = overview.results, overview.summary
    axes = [str(dim) for dim in results.dataset["diverged"].dims if dim != "replica"]
    names = list(label_columns(results))
    tables = [_means(overview, numbers, names), *_differences(overview, numbers, names)]
    for name, estimates in findings_of(results).items():
        for number, (labels, frame) in enumerate(_frames(estimates, axes), 1):
            title = estimates.attrs["title"] + (", continued" if number > 1 else "")
            file_name = f"{name}_{number}.csv" if number > 1 else f"{name}.csv"
            note = f"They are the variables of analysis/{name} in results.nc."
            tables.append(table_of(title, _as_text(frame, labels), labels, frame, file_name, note))
    return tables


def _means(overview: Overview, numbers: pd.DataFrame, axes: list[str]) -> Table:
    """Tabulate the headline values. `numbers` is the summary, and `axes` its label columns."""
    stems = [f"tail_{quantity.name}" for quantity in overview.quantities]
    note = ""
    if stems:
        name = overview.quantities[0].name
        note = (
            f"In it and in summary.csv, they are the columns that begin with tail_, such as "
            f"tail_{name}_mean, _low and _high. In summary.csv, {name}_mean is another number: "
            "that of the last snapshot."
        )
    exact = numbers[[*axes, "tail_from", "replicas", "diverged", *_with_intervals(stems)]]
    title = f"Means over {overview.tail}"
    return table_of(title, overview.table(MAX_ROWS), axes, exact, "means.csv", note)


def _differences(overview: Overview, numbers: pd.DataFrame, axes: list[str]) -> list[Table]:
    """Tabulate the paired differences from each baseline, but not from a flagged theory."""
    tables, names = [], headline_of(overview.results)
    for role, baseline in baselines_of(overview.results).items():
        stems = {name: f"tail_{name}_minus_{role}" for name in names if name in baseline}
        if not stems:
            continue
        flags = [f"{role}_flagged"] if "flagged" in baseline else []
        exact = numbers[[*axes, *flags, *_with_intervals(list(stems.values()))]]
        first_rows = exact.head(MAX_ROWS)
        text = first_rows[axes].map(label_text)
        for name, stem in stems.items():
            text[name] = [
                str(Estimate(*row)) for row in first_rows[_with_intervals([stem])].to_numpy()
            ]
            if flags:
                text[name] = text[name].mask(first_rows[flags[0]] == 1, OUTSIDE)
        example = next(iter(stems.values()))
        note = f"In it and in summary.csv, they are columns such as {example}_mean, _low and _high."
        title = f"Paired differences from the {role} baseline"
        tables.append(table_of(title, text, axes, exact, f"minus_{role}.csv", note))
    return tables


def _with_intervals(stems: list[str]) -> list[str]:
    """Return the names of the summary's three columns for each estimate."""
    return [f"{stem}{part}" for stem in stems for part in ("_mean", *_ENDS)]


def _frames(estimates: xr.Dataset, axes: list[str]) -> list[tuple[list[str], pd.DataFrame]]:
    """Split an analysis into tables, each with the names of its label columns.

    Variables with the same dimensions share a table: by line of the sweep, by cell, and by bound or
    hypothesis. Those with other dimensions, such as curves, have none.
    """
    frames = []
    fewer = [[other for other in axes if other != axis] for axis in axes]
    for dims in (*fewer, axes, ["bound"], [*axes, "bound"], [*axes, "hypothesis"]):
        if names := [name for name, array in estimates.items() if set(array.dims) == set(dims)]:
            part = estimates[names].reset_coords(drop=True).expand_dims("only")
            frame = part.to_dataframe(dim_order=["only", *dims]).dropna(how="all").reset_index()
            frames.append((dims, frame.drop(columns="only")))
    return frames


def _as_text(frame: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    """Write each `x` with its `x_low` and `x_high` in one entry."""
    ends = {f"{name}{end}" for name in frame for end in _ENDS}
    rows = [
        {
            name: label_text(value) if name in labels else _entry(name, row)
            for name, value in row.items()
            if name not in ends
        }
        for row in frame.head(MAX_ROWS).to_dict("records")
    ]
    return pd.DataFrame(rows, columns=[name for name in frame if name not in ends])


def _entry(name: str, row: Mapping[str, Any]) -> str:
    """Write one value of an analysis's row, with its interval if the row has one."""
    value = row[name]
    if name in _YES_OR_NO:
        return "unknown" if math.isnan(value) else "yes" if value else "no"
    if name == "predicted" and row.get("flagged") == 1:
        return OUTSIDE
    if not isinstance(value, float):
        return str(value)
    return str(Estimate(value, *(row.get(f"{name}{end}", math.nan) for end in _ENDS)))
