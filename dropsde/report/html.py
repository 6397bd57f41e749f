"""report.html: one page with no outside links, verdicts first."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import pandas as pd
import xarray as xr
from PIL import Image

from dropsde.files import replacing
from dropsde.results.folder import ResultsFolder
from dropsde.results.summary import summary
from dropsde.results.tree import findings_of, headline_of, scenario_of, verdicts_of

MAX_ROWS = 200
_PIXELS_PER_CSS_PIXEL = 1.7


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    omitted: int


def write_report(
    results: xr.DataTree, folder: ResultsFolder, figures: Sequence[tuple[Path, str]] = ()
) -> Path:
    """`figures` are PNG files with their captions."""
    scenario = scenario_of(results)
    axes = [axis.name for axis in scenario.axes]
    finals = summary(results).rename(columns=lambda name: name.removesuffix("_mean"))
    wanted = [name + end for name in headline_of(results) for end in ("", "_low", "_high")]
    tables = [_table("Final values", finals[[*axes, "replicas", *wanted]])]
    for found in findings_of(results).values():
        tables += [_table(found.attrs["title"], frame) for frame in _frames(found, axes)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dropsde.report", ""), autoescape=True
    )
    page = environment.get_template("report.html.jinja").render(
        name=folder.path.resolve().name,
        scenario=scenario,
        models=dict.fromkeys(cell.model.kind for cell in scenario.cells.values()),
        attrs=results.attrs,
        verdicts=verdicts_of(results),
        figures=[_embedded(path) | {"caption": caption} for path, caption in figures],
        tables=tables,
    )
    with replacing(folder.report) as temporary:
        temporary.write_text(page, encoding="utf-8")
    return folder.report


def _embedded(path: Path) -> dict[str, object]:
    with Image.open(path) as image:
        width = round(image.width / _PIXELS_PER_CSS_PIXEL)
    return {"name": path.stem, "data": base64.b64encode(path.read_bytes()).decode(), "width": width}


def _frames(found: xr.Dataset, axes: list[str]) -> list[pd.DataFrame]:
    """Tabulate estimates by row of the sweep, by cell, and by cell and bound or hypothesis."""
    frames = []
    fewer = [[other for other in axes if other != axis] for axis in axes]
    for dims in (*fewer, axes, [*axes, "bound"], [*axes, "hypothesis"]):
        if names := [name for name, each in found.data_vars.items() if set(each.dims) == set(dims)]:
            part = found[names].reset_coords(drop=True).expand_dims("only")
            frame = part.to_dataframe(dim_order=["only", *dims]).dropna(how="all")
            frames.append(frame.reset_index().drop(columns="only"))
    return frames


def _table(title: str, frame: pd.DataFrame) -> Table:
    names = [name for name in frame if not name.endswith(("_low", "_high"))]
    rows = [
        [_entry(name, row) for name in names] for row in frame.head(MAX_ROWS).to_dict("records")
    ]
    return Table(
        title, [name.replace("_", " ") for name in names], rows, max(0, len(frame) - MAX_ROWS)
    )


def _entry(name: str, row: dict) -> str:
    value = row[name]
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return "unknown" if name == "holds" else "\N{EN DASH}"
    if name in ("holds", "settled"):
        return "yes" if value else "no"
    low, high = (row.get(f"{name}_{end}", math.nan) for end in ("low", "high"))
    half_width = (high - low) / 2
    if math.isinf(high) or abs(low + high - 2 * value) > 0.6 * half_width > 1e-6 * abs(value):
        return f"{value:.4g} ({low:.2g} to {high:.2g})"
    return f"{value:.4g}" + ("" if math.isnan(half_width) else f" ± {half_width:.2g}")
