"""What the drawing process does while it waits for results, so that it then draws them sooner.

This changes matplotlib for the whole process, and so must never run in a user's own.
"""

from functools import lru_cache
from typing import Any

from matplotlib.font_manager import FontProperties
from matplotlib.mathtext import MathTextParser

from dropsde.registry import FIGURES, load
from dropsde.report.figures import gallery, style


def rehearse() -> None:
    """Load the figures' code, and draw a throwaway figure with the usual fonts and tick labels."""
    _share_formulas()
    for kind in FIGURES.values():
        load(kind.draw)
    with style.styled():
        figure, grid = style.panels(1, 2)
        for axes, decades in zip(grid.flat, ((1e-6, 1), (1e-3, 1e3)), strict=True):
            axes.fill_between([0, 1], *decades)
            axes.set(yscale="log", ylim=decades, xlabel=r"$\gamma$", ylabel=r"loss $L$")
            axes.minorticks_off()
        style.legend_below(figure, [style.legend_entry("noiseless", marker="o")])
        gallery.files_of(figure)


def _share_formulas() -> None:
    """Typeset each formula once. matplotlib does so anew for each renderer, thrice a figure."""
    parse = MathTextParser.parse
    # The first parser of each kind does the work of all. Some give outlines, and others pixels.
    parsers: dict[str, MathTextParser] = {}

    @lru_cache(maxsize=1024)
    def typeset(kind: str, text: str, dpi: float, font: FontProperties, **options: Any) -> Any:
        return parse(parsers[kind], text, dpi, font, **options)

    def parse_once(parser: MathTextParser, text: str, dpi: float, font: Any, **options: Any) -> Any:
        parsers.setdefault(kind := repr(vars(parser)), parser)
        return typeset(kind, text, dpi, font.copy(), **options)

    MathTextParser.parse = parse_once  # type: ignore[assignment, method-assign]
