"""report.html: one page that works offline, and opens with the answer."""

import base64
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape
from PIL import Image

from dropsde.errors import Failure
from dropsde.files import replacing
from dropsde.report.glossary import terms_in
from dropsde.report.html.tables import tables_of
from dropsde.report.overview import Overview
from dropsde.results.folder import LOG_FILE, ResultsFolder
from dropsde.results.tree import scenario_of
from dropsde.results.verdicts import Mark, Verdict
from dropsde.scenario import Scenario
from dropsde.scenario.paths import without_folders

_PIXELS_PER_CSS_PIXEL = 1.7
# The figure beside the lead is the first of these that was drawn.
_LEADING = "headline", "time_course", "time_course_1"
_SHOWN_LETTERS = 10


class Rendered(NamedTuple):
    """A figure as its files, by the ending of their names. `missing` letters show as boxes."""

    files: dict[str, bytes]
    caption: str
    missing: str = ""
    motion: dict[str, Any] | None = None


class FirstUses:
    """Hands out the meaning of each term once, for the first text of a page that uses it."""

    def __init__(self, glossary: Mapping[str, str]) -> None:
        self._unused = dict(glossary)

    def __call__(self, *texts: str) -> dict[str, str]:
        terms = terms_in(" ".join(texts), self._unused)
        # A meaning may need another term, which is then explained with it.
        for term in terms:
            del self._unused[term]
        return terms | (self(*terms.values()) if terms else {})


def write_report(
    overview: Overview,
    folder: ResultsFolder,
    figures: Mapping[str, Rendered] | None = None,
    crashes: Mapping[str, Failure] | None = None,
) -> Path:
    """Write the page. What went wrong with the figures is added to the overview's verdicts."""
    figures = figures or {}
    overview.add_problems(
        f"The figure {name} could not be drawn: {failure.summary}. The traceback is in {LOG_FILE}."
        for name, failure in (crashes or {}).items()
    )
    overview.figure_warnings.extend(on_letters(figure.missing for figure in figures.values()))
    scenario, attrs = scenario_of(overview.results), overview.results.attrs
    pictures = {name: embedded(name, figure) for name, figure in figures.items()}
    leading = next((pictures.pop(name) for name in _LEADING if name in pictures), None)
    page = template("report.html.jinja").render(
        name=name_of(folder.path),
        scenario=scenario,
        parts=_parts(scenario),
        attrs=attrs | {"scenario": without_folders(attrs["scenario"])},
        overview=overview,
        first_uses=FirstUses(overview.glossary),
        leading=leading,
        figures=list(pictures.values()),
        has_outdated=folder.figures.has_outdated,
        tables=tables_of(overview),
    )
    with replacing(folder.report) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")
    return folder.report


def on_letters(missing: Iterable[str]) -> list[Verdict]:
    """Return a warning if figures lack a font for any letters, of which each text has some."""
    if not (letters := "".join(dict.fromkeys("".join(missing)))):
        return []
    text = (
        f"No font that matplotlib knows can draw the letters {letters[:_SHOWN_LETTERS]} there, so "
        "they show as boxes. Install one and clear matplotlib's cache, or choose other names."
    )
    return [Verdict(Mark.WARNING, "Figures", text)]


def name_of(folder: Path) -> str:
    """Return a folder's own name as text. Old archives have names that are not UTF-8."""
    return os.fsencode(folder.resolve().name).decode("utf-8", "replace")


def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("dropsde.report.html", "")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters["typeset"] = _typeset
    return environment.get_template(name)


def embedded(name: str, figure: Rendered) -> dict[str, object]:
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
