"""Which figures a set of results has, and drawing them: for a user, or as a report's files."""

import io
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

import xarray as xr
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dropsde.errors import Failure, InputError, suggest
from dropsde.registry import FIGURES, figures_for, load
from dropsde.report.figures.pages import FigureOptions, Page, pages_of
from dropsde.report.figures.rendered import RenderedFigure
from dropsde.report.figures.style import (
    OUTSIDE,
    StyledFigure,
    missing_letters,
    styled,
    without_glyph_warnings,
)
from dropsde.report.figures.variable import variable_figure
from dropsde.results.netcdf import as_results
from dropsde.results.tree import scenario_of


class _Candidate(NamedTuple):
    """One kind of figure for one page. `draw` returns None if it has nothing to show there."""

    kind: str
    draw: Callable[[Page], Figure | None]
    page: Page
    options: FigureOptions


def plot(
    results: xr.DataTree | str | os.PathLike[str],
    only: str | Iterable[str] | None = None,
    width: float | None = None,
    against: str = "time",
    minus: str | None = None,
) -> dict[str, Figure]:
    """Draw the figures of `results`, or of a results folder, by name. Nothing is written.

    `only` names the figures to draw. It may also name variables, which are drawn `against` time, a
    swept key or another variable, and as paired differences from the baseline `minus` if that is
    given. `width` is in inches, and lays the figures out for printing at that size.
    """
    tree = as_results(results)
    if only is None and (against != "time" or minus):
        raise InputError("`against` and `minus` are for a variable. Name one in `only`.")
    candidates = _candidates(tree)
    with styled(width):
        if only is None:
            return _drawn(candidates)
        figures: dict[str, Figure] = {}
        for name in [only] if isinstance(only, str) else only:
            # A kind's name stands for the figures of all its pages.
            named = _drawn({k: c for k, c in candidates.items() if name in (k, c.kind)})
            if name in tree.data_vars and (against != "time" or minus or not named):
                named = {name: variable_figure(tree, name, against, minus)}
            elif named and minus:
                raise InputError(
                    f"{name} is a figure, and only a variable has a paired difference."
                )
            if not named:
                known = [*_drawn(candidates), *map(str, tree.data_vars)]
                raise InputError(f"These results have no figure '{name}'. {suggest(name, known)}")
            figures |= named
        return figures


def render(results: xr.DataTree, after_analyses: bool) -> dict[str, RenderedFigure | Failure]:
    """Draw the report's figures that need the analyses, or else those that do not."""
    figures: dict[str, RenderedFigure | Failure] = {}
    for name, (kind, draw, page, options) in _candidates(results).items():
        try:
            with styled():
                wanted = options.after_analyses == after_analyses and options.when(page)
                if wanted and (figure := draw(page)):
                    motion = load(mover)(page) if (mover := FIGURES[kind].motion) else None
                    still = rendered(figure, draw.__doc__ or "")
                    figures[name] = still._replace(motion=motion and motion.packed())
        except Exception as error:  # The report is worth having without one of its figures.
            figures[name] = Failure.of(error)
    return figures


def rendered(figure: Figure, caption: str) -> RenderedFigure:
    """Return a figure's files with its caption, which also explains any faint curves."""
    caption = " ".join(f"{caption} {_note_on_range(figure)}".split())
    return RenderedFigure(files_of(figure), caption, missing_letters(figure))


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
        gifs = {
            f"{name}.gif": load(animate)(candidate.page)
            for name, candidate in _candidates(results).items()
            if (animate := FIGURES[candidate.kind].animation)
        }
    return {name: gif for name, gif in gifs.items() if gif}


def _candidates(results: xr.DataTree) -> dict[str, _Candidate]:
    """List every figure that these results' models may have, by the name of its file."""
    all_pages, candidates = pages_of(results), {}
    models = {cell.model.kind for cell in scenario_of(results).cells.values()}
    for kind, figure in figures_for(models).items():
        draw = load(figure.draw)
        options = FigureOptions.of(draw)
        pages = all_pages[:1] if options.once else all_pages
        # Pages are numbered, because a label could hold anything that a file name cannot.
        for number, page in enumerate(pages, 1):
            name = f"{kind}_{number}" if len(pages) > 1 else kind
            candidates[name] = _Candidate(kind, draw, page, options)
    return candidates


def _drawn(candidates: dict[str, _Candidate]) -> dict[str, Figure]:
    figures = {name: candidate.draw(candidate.page) for name, candidate in candidates.items()}
    return {name: figure for name, figure in figures.items() if figure}


def _note_on_range(figure: Figure) -> str:
    """Return the sentence that goes with the legend's entry for a theory outside its range."""
    for legend in figure.legends:
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True):
            if text.get_text() == OUTSIDE:
                note = "Faint curves lie outside the theory's range, and are not what it predicts."
                if cast(Line2D, handle).get_marker() == "o":
                    note += " Open points are the simulation there."
                return note
    return ""
