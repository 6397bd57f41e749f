"""Every figure that a set of results has."""

import io
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

import xarray as xr
from matplotlib.figure import Figure

from dropsde.errors import Failure, InputError, suggest
from dropsde.registry import FIGURES, figures_for, load
from dropsde.report.figures.pages import FigureOptions, Page, pages_of
from dropsde.report.figures.painter import draw_variable
from dropsde.report.figures.style import (
    StyledFigure,
    legend_below,
    missing_letters,
    panels,
    styled,
    without_glyph_warnings,
)
from dropsde.report.html.page import Rendered
from dropsde.results.netcdf import as_results
from dropsde.results.tails import tail_start
from dropsde.results.tree import scenario_of

WIDTHS = 2, 20


class Drawing(NamedTuple):
    """A figure function answers None if it has nothing to show. Its docstring is its caption."""

    kind: str
    draw: Callable[[Page], Figure | None]
    page: Page
    shown: FigureOptions


def plot(
    results: xr.DataTree | str | os.PathLike[str],
    only: str | Iterable[str] | None = None,
    width: float | None = None,
    against: str = "time",
) -> dict[str, Figure]:
    """Draw the figures of `results`, or of a results folder, by name. Nothing is written.

    `only` names the figures to draw. It may also name variables, which are drawn `against` time or
    a swept key. `width` is in inches, and lays the figures out for printing at that size.
    """
    tree = as_results(results)
    if width is not None and not WIDTHS[0] <= width <= WIDTHS[1]:
        raise InputError(f"A figure's width is in inches, from {WIDTHS[0]} to {WIDTHS[1]}.")
    drawings = drawings_of(tree)
    with styled(width):
        if only is None:
            return _drawn(drawings)
        figures: dict[str, Figure] = {}
        for name in [only] if isinstance(only, str) else only:
            found = _drawn({k: each for k, each in drawings.items() if name in (k, each.kind)})
            if name in tree.data_vars and (against != "time" or not found):
                found = {name: _of_variable(tree, name, against)}
            if not found:
                known = [*_drawn(drawings), *map(str, tree.data_vars)]
                raise InputError(f"These results have no figure '{name}'. {suggest(name, known)}")
            figures |= found
        return figures


def render(results: xr.DataTree, after_analyses: bool) -> dict[str, Rendered | Failure]:
    """Draw the report's figures that need the analyses, or else those that do not."""
    figures: dict[str, Rendered | Failure] = {}
    for name, (kind, draw, page, shown) in drawings_of(results).items():
        try:
            with styled():
                wanted = shown.after_analyses == after_analyses and shown.when(page)
                if wanted and (figure := draw(page)):
                    motion = load(moves)(page) if (moves := FIGURES[kind].motion) else None
                    still = rendered(figure, draw.__doc__ or "")
                    figures[name] = still._replace(motion=motion and motion.packed())
        except Exception as error:  # The report is worth having without one of its figures.
            figures[name] = Failure.of(error)
    return figures


def rendered(figure: Figure, caption: str) -> Rendered:
    """Return a figure in the form in which a page shows it."""
    return Rendered(files_of(figure), " ".join(caption.split()), missing_letters(figure))


def files_of(figure: Figure) -> dict[str, bytes]:
    """Return a figure as PNG and as PDF, by the ending of the file's name."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with styled(), without_glyph_warnings():
        cast(StyledFigure, figure).fix_layout()
        figure.savefig(png, format="png", pil_kwargs={"compress_level": 3})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {".png": png.getvalue(), ".pdf": pdf.getvalue()}


def animations_of(results: xr.DataTree) -> dict[str, bytes]:
    """Return a GIF, by its file's name, for each figure that has one."""
    with styled(), without_glyph_warnings():
        found = {
            f"{name}.gif": load(animate)(each.page)
            for name, each in drawings_of(results).items()
            if (animate := FIGURES[each.kind].animation)
        }
    return {name: gif for name, gif in found.items() if gif}


def drawings_of(results: xr.DataTree) -> dict[str, Drawing]:
    pages, drawings = pages_of(results), {}
    kinds = {cell.model.kind for cell in scenario_of(results).cells.values()}
    for kind, figure in figures_for(kinds).items():
        draw = load(figure.draw)
        shown = vars(draw).get("shown", FigureOptions())
        own = pages[:1] if shown.once else pages
        # Numbered, because a label could hold anything that a file name cannot.
        for number, page in enumerate(own, 1):
            name = f"{kind}_{number}" if len(own) > 1 else kind
            drawings[name] = Drawing(kind, draw, page, shown)
    return drawings


def _drawn(drawings: dict[str, Drawing]) -> dict[str, Figure]:
    figures = {name: each.draw(each.page) for name, each in drawings.items()}
    return {name: figure for name, figure in figures.items() if figure}


def _of_variable(results: xr.DataTree, name: str, against: str) -> Figure:
    figure, ((axes,),) = panels(1, 1, (4.6, 2.8))
    keys = draw_variable(axes, results, name, against, tail_start(results), baselines=True)
    legend_below(figure, keys)
    return figure
