"""Filling the templates of the pages. A page works offline, and opens with the answer."""

import base64
import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import jinja2
from markupsafe import Markup, escape
from PIL import Image

from dropsde.errors import Failure
from dropsde.files import replacing
from dropsde.report.figures.rendered import RenderedFigure, on_missing_letters
from dropsde.report.glossary import FirstUses
from dropsde.report.html.tables import Table, tables_of
from dropsde.report.overview import Overview
from dropsde.results.folder import LOG_FILE, ResultsFolder
from dropsde.results.tree import scenario_of
from dropsde.scenario import Scenario
from dropsde.scenario.paths import without_folders

# A page shows a PNG smaller than its file by this factor, so that it stays sharp.
_PIXELS_PER_CSS_PIXEL = 1.7
# The figure beside the lead is the first of these that was drawn.
_LEADING = "headline", "time_course", "time_course_1"


def write_report(
    overview: Overview,
    folder: ResultsFolder,
    figures: Mapping[str, RenderedFigure] | None = None,
    crashes: Mapping[str, Failure] | None = None,
    tables: list[Table] | None = None,
) -> Path:
    """Write report.html, and return its path. The `tables` may have been made in advance.

    What went wrong with the figures is first added to the overview's verdicts, so that the terminal
    names it too.
    """
    figures = figures or {}
    overview.add_problems(
        f"The figure {name} could not be drawn: {failure.summary}. The traceback is in {LOG_FILE}."
        for name, failure in (crashes or {}).items()
    )
    overview.figure_warnings.extend(
        on_missing_letters(figure.missing for figure in figures.values())
    )
    scenario, attrs = scenario_of(overview.results), overview.results.attrs
    pictures = {name: embedded(name, figure) for name, figure in figures.items()}
    leading = next((pictures.pop(name) for name in _LEADING if name in pictures), None)
    page = template("report.html.jinja").render(
        name=name_of(folder.path),
        scenario=scenario,
        parts=_descriptions(scenario),
        attrs=attrs | {"scenario": without_folders(attrs["scenario"])},
        overview=overview,
        first_uses=FirstUses(overview.glossary),
        leading=leading,
        figures=list(pictures.values()),
        has_outdated=folder.figures.has_outdated,
        tables=tables or tables_of(overview),
    )
    with replacing(folder.report) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")
    return folder.report


def name_of(folder: Path) -> str:
    """Return a folder's own name as text. Old archives have names that are not UTF-8."""
    return os.fsencode(folder.resolve().name).decode("utf-8", "replace")


def template(name: str) -> jinja2.Template:
    """Load one of this package's templates. It escapes all text that it is given."""
    loader = jinja2.PackageLoader("dropsde.report.html", "")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters["typeset"] = _typeset
    return environment.get_template(name)


def embedded(name: str, figure: RenderedFigure) -> dict[str, object]:
    """Return what the templates' macro `picture` needs to hold a figure within the page."""
    with Image.open(io.BytesIO(figure.files[".png"])) as image:
        width, height = (round(side / _PIXELS_PER_CSS_PIXEL) for side in image.size)
    return {
        "name": name,
        "data": base64.b64encode(figure.files[".png"]).decode(),
        "width": width,
        "height": height,
        "caption": figure.caption,
        "motion": figure.motion and json.dumps(figure.motion),
    }


def _descriptions(scenario: Scenario) -> list[str]:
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
