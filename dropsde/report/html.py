"""report.html: one page with no outside links, which opens with the answer."""

import base64
import io
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd
import xarray as xr
from markupsafe import Markup, escape
from PIL import Image

from dropsde.errors import Failure
from dropsde.files import replacing
from dropsde.results.folder import LOG_FILE, ResultsFolder
from dropsde.results.glossary import GLOSSARY, terms_in
from dropsde.results.overview import Overview
from dropsde.results.rounding import Estimate, label_text
from dropsde.results.statistics import named
from dropsde.results.summary import paired_differences
from dropsde.results.tree import findings_of, scenario_of
from dropsde.scenario import Scenario

MAX_ROWS = 200
_PIXELS_PER_CSS_PIXEL = 1.7


class Rendered(NamedTuple):
    files: dict[str, bytes]  # by the ending of their names
    caption: str
    motion: dict[str, Any] | None


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    omitted: int


def write_report(
    overview: Overview,
    folder: ResultsFolder,
    figures: Mapping[str, Rendered] | None = None,
    crashes: Mapping[str, Failure] | None = None,
) -> Path:
    results = overview.results
    scenario = scenario_of(results)
    axes = [axis.name for axis in scenario.axes]
    values = overview.table(MAX_ROWS)
    tables = [table_of("Means over the last half of the run", values, len(scenario.cells))]
    if paired := paired_differences(results):
        tables += [
            table_of("Paired differences from the baselines", *_frames(named(**paired), axes))
        ]
    for found in findings_of(results).values():
        for k, frame in enumerate(_frames(found, axes)):
            tables.append(table_of(found.attrs["title"] + ", continued" * (k > 0), frame))
    page = template("report.html.jinja").render(
        name=folder.path.resolve().name,
        scenario=scenario,
        parts=_parts(scenario),
        attrs=results.attrs,
        overview=overview,
        first_terms=terms_in(" ".join([*overview.answer, overview.method])),
        glossary=GLOSSARY,
        figures=[embedded(name, each) for name, each in (figures or {}).items()],
        crashes=crashes or {},
        has_outdated=folder.figures.has_outdated,
        log=LOG_FILE,
        tables=tables,
    )
    with replacing(folder.report) as temporary:
        temporary.write_text(page, encoding="utf-8")
    return folder.report


def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("dropsde.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters["typeset"] = _typeset
    return environment.get_template(name)


def embedded(name: str, figure: Rendered) -> dict[str, object]:
    with Image.open(io.BytesIO(figure.files[".png"])) as image:
        width = round(image.width / _PIXELS_PER_CSS_PIXEL)
    return {
        "name": name,
        "data": base64.b64encode(figure.files[".png"]).decode(),
        "width": width,
        "caption": figure.caption,
        "motion": figure.motion and json.dumps(figure.motion),
    }


def table_of(title: str, frame: pd.DataFrame, rows: int = 0) -> Table:
    """Write a frame's first rows as text, each `x` with its `x_low` and `x_high` in one entry."""
    names = [name for name in frame if not name.endswith(("_low", "_high"))]
    shown = [[_entry(k, row) for k in names] for row in frame.head(MAX_ROWS).to_dict("records")]
    columns = [name.replace("_", " ") for name in names]
    return Table(title, columns, shown, max(rows, len(frame)) - len(shown))


def _parts(scenario: Scenario) -> list[str]:
    """Say what each kind of model, noise and dynamics in the run is."""
    described = (
        (part.capitalize(), settings.kind, (type(settings).__doc__ or "").split("\n\n")[0])
        for part in ("model", "noise", "dynamics")
        for settings in (getattr(cell, part) for cell in scenario.cells.values())
    )
    return list(dict.fromkeys(f"{part} ({kind}). {text}" for part, kind, text in described))


def _typeset(text: str) -> Markup:
    """Give negative numbers a true minus sign, at which no line breaks."""
    return escape(re.sub(r"(?<![^\s(])-(?=\d)", "\N{MINUS SIGN}", text))


def _frames(found: xr.Dataset, axes: list[str]) -> list[pd.DataFrame]:
    """Tabulate estimates by row of the sweep, by cell, and by cell and bound or hypothesis."""
    frames = []
    fewer = [[other for other in axes if other != axis] for axis in axes]
    for dims in (*fewer, axes, [*axes, "bound"], [*axes, "hypothesis"]):
        if names := [name for name, each in found.data_vars.items() if set(each.dims) == set(dims)]:
            part = found[names].reset_coords(drop=True).expand_dims("only")
            frame = part.to_dataframe(dim_order=["only", *dims]).dropna(how="all").reset_index()
            frames.append(
                frame.drop(columns="only").assign(**{k: frame[k].map(label_text) for k in dims})
            )
    return frames


def _entry(name: str, row: dict) -> str:
    value = row[name]
    if not isinstance(value, float):
        return str(value)
    if name in ("holds", "settled", "applies"):
        return "unknown" if math.isnan(value) else "yes" if value else "no"
    return str(Estimate(value, *(row.get(f"{name}_{end}", math.nan) for end in ("low", "high"))))
