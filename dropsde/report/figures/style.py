"""The look that all figures share: fonts, colours, panels and legends.

A figure has its natural size, or else a width that the user gives for print. Users' names in
scripts that the figures' own fonts lack, such as Chinese, are set in any installed font that has
them.
"""

import math
import re
import threading
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import cbook, font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import NullFormatter, NullLocator
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from dropsde.errors import InputError
from dropsde.wording import label_text

RC: dict[Any, Any] = {
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "mathtext.fontset": "stix",
    "font.size": 10,
    "axes.titlesize": 10,
    # A fixed height spares matplotlib a search that doubles the drawing time.
    "axes.titley": 1.0,
    "figure.titlesize": 11,
    "figure.labelsize": 10,
    "xtick.labelsize": 8.5,
    "ytick.labelsize": 8.5,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "xtick.minor.width": 0.4,
    "ytick.minor.width": 0.4,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "savefig.dpi": 200,
    # Journals refuse Type 3 fonts.
    "pdf.fonttype": 42,
}
# A figure with a given width is printed at that size, beside captions of about 9 points.
_IN_A_COLUMN = dict.fromkeys(["font.size", "axes.titlesize", "figure.titlesize"], 8.0)
_IN_A_COLUMN |= dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], 7.0)
INK, ACCENT, MUTED = "#14213d", "#d1342f", "#6b7280"
# Outside its range, a theory is drawn with this opacity, and has this entry in the legend.
FAINT, OUTSIDE = 0.25, "outside the theory's range"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_CATEGORICAL = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
# For further runs on one Axes: the names of some of matplotlib's scales.
_FURTHER_SCALES = ["YlOrRd", "RdPu", "Greys", "Blues", "Greens"]
MIN_WIDTH, MAX_WIDTH = 2, 20
# The parts of a word in a label: an escaped sign, a whole formula, or a letter.
_UNBREAKABLE = r"\\.|\$[^$]*\$|[^ ]"
# The inches that a figure needs beside its panels.
_MARGIN = 0.45
# This font has every letter, and draws each as a box.
_OF_BOXES = "Last Resort"
_width: ContextVar[float | None] = ContextVar("width", default=None)
# matplotlib's settings and its reader of formulas are shared by all threads.
_drawing = threading.RLock()


@contextmanager
def styled(width: float | None = None) -> Iterator[None]:
    """Within this, figures have the project's look, and are `width` inches wide if it is given.

    The look starts from matplotlib's own defaults, so that a user's matplotlibrc has no say.
    """
    if width is not None and not MIN_WIDTH <= width <= MAX_WIDTH:
        raise InputError(f"A figure's width is in inches, from {MIN_WIDTH} to {MAX_WIDTH}.")
    settings: Any = RC | _IN_A_COLUMN if width else RC
    with _drawing, matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(settings)
        token = _width.set(width)
        try:
            yield
        finally:
            _width.reset(token)


class StyledFigure(Figure):
    """A figure that keeps its look when its user shows or saves it later."""

    def __init__(self, width: float, height: float) -> None:
        self._print_width = _width.get()
        super().__init__((self._print_width or width, height), layout="constrained")

    def own_style(self) -> AbstractContextManager[None]:
        """Within this, what is added to the figure has its look."""
        return styled(self._print_width)

    def fix_layout(self) -> None:
        """Compute the layout once and keep it. matplotlib would redo it for each saved file."""
        with styled(self._print_width):
            # On the PNG's canvas and at its resolution, so that each label is measured once.
            self.set_dpi(RC["savefig.dpi"])
            FigureCanvasAgg(self)
            if layout := self.get_layout_engine():
                layout.execute(self)
            self.set_layout_engine(None)
        for axis in (axis for axes in self.axes for axis in (axes.xaxis, axes.yaxis)):
            if not axis.get_label_text():
                # Otherwise each drawing measures the ticks twice more, to place an empty label.
                axis.set_label_coords(0, 0)

    def draw(self, renderer: Any) -> None:
        with styled(self._print_width):
            super().draw(renderer)

    def get_tightbbox(self, *arguments: Any, **options: Any) -> Any:
        with styled(self._print_width):
            return super().get_tightbbox(*arguments, **options)

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with styled(self._print_width):
            super().savefig(*arguments, **options)


def colours(count: int, ordered: bool) -> list[ColorType]:
    """Return colours for so many lines: a scale if they are `ordered` or many, else a palette."""
    if count == 1 or (not ordered and count <= len(_CATEGORICAL)):
        return list(_CATEGORICAL[:count])
    return list(matplotlib.colormaps["viridis"](np.linspace(0.03, 0.85, count)))


def unused_colours(count: int, ordered: bool, taken: Iterable[ColorType]) -> list[ColorType]:
    """Return `colours`, or others if the lines that a panel has already have `taken` some."""
    taken = set(map(to_hex, taken))
    palette = [*_CATEGORICAL[:-1], *matplotlib.color_sequences["tab20b"][::4]]
    free = [colour for colour in palette if to_hex(colour) not in taken]
    steps = np.linspace(0.95, 0.35, count)
    choices = [
        colours(count, ordered),
        *([free[:count]] if len(free) >= count and not ordered else []),
        *(list(matplotlib.colormaps[scale](steps)) for scale in _FURTHER_SCALES),
    ]
    return min(choices, key=lambda choice: len(taken.intersection(map(to_hex, choice))))


def fitting(most: int, inches: float, beside: float = 0) -> int:
    """Return how many panels of so many `inches` fit side by side, up to `most`.

    `beside` is further room to leave, in inches. Without a width for print, all of them fit.
    """
    width = _width.get()
    return max(1, min(most, int((width - _MARGIN - beside) / inches))) if width else most


def panels(
    rows: int, columns: int, size: tuple[float, float] = (2.6, 2.2), **sharing: Any
) -> tuple[Figure, np.ndarray]:
    """Return a grid of axes of about `size` inches each, with room for a legend beneath.

    A single row that is too long for the figure's width goes on in further rows.
    """
    count = rows * columns
    if rows == 1:
        lines = math.ceil(count / fitting(4, 1.35))
        across = math.ceil(count / lines)
    else:
        lines, across = rows, columns
    width, height = size
    if print_width := _width.get():
        # Labels keep their size, so a flat panel has to be squarer when it is narrow.
        height *= ((print_width - _MARGIN) / across / width) ** (0.75 if height < width else 1)
    figure = StyledFigure(max(across * width + _MARGIN, 5), lines * min(height, 3.2) + 0.7)
    grid = figure.subplots(lines, across, squeeze=False, **sharing)
    for spare in grid.flat[count:]:
        spare.remove()
    if rows == 1:
        for axes in grid.flat[:count]:
            axes.tick_params(labelbottom=True)
    return figure, grid.ravel()[:count].reshape(rows, columns)


def legend_entry(label: str, **style: Any) -> Line2D:
    """Return a line without data, which stands in a legend for all lines of its style."""
    return Line2D([], [], label=label, **style)


def marks(colour: ColorType, is_open: bool) -> dict[str, Any]:
    """Return the style of simulated points. Open ones lie outside a prediction's range."""
    fill = "white" if is_open else colour
    return {"color": colour, "marker": "o", "linestyle": "", "mfc": fill, "mew": 0.7}


def legend_below(figure: Figure, handles: Sequence[Artist], title: str = "") -> None:
    """Finish a figure: its legend in as few rows as fit, and its title if it has one."""
    if handles:
        lengths = [
            len(re.sub(r"\\[a-z]+", "x", str(handle.get_label())).replace("$", ""))
            for handle in handles
        ]
        # The widest label sets the width of a column.
        points = matplotlib.rcParams["legend.fontsize"]
        inches = [points * (3.6 + 0.45 * length) / 72 for length in lengths]
        room = 0.97 * figure.get_figwidth()
        columns = next(
            (
                count
                for count in range(len(handles), 1, -1)
                if sum(map(max, np.array_split(inches, count))) <= room
            ),
            1,
        )
        rows = math.ceil(len(handles) / columns)
        figure.set_figheight(figure.get_figheight() + (rows - 1) * 1.5 * points / 72)
        columns = math.ceil(len(handles) / rows)
        figure.legend(handles=handles, loc="outside lower center", ncols=columns, columnspacing=1)
    if title:
        figure.suptitle(title)
    add_fonts(figure)
    fit_labels(figure)


def fit_labels(figure: Figure) -> None:
    """At a width for print, lay a figure out once, and break each title or label that overhangs."""
    if not _width.get():
        return
    with without_glyph_warnings():
        page = 0.98 * figure.bbox.width
        for title in figure.texts:
            _break_lines(title, page)
        for text in (text for legend in figure.legends for text in legend.get_texts()):
            _break_lines(text, page - 0.45 * figure.dpi)
        if layout := figure.get_layout_engine():
            layout.execute(figure)
        boxes = [axes.bbox for axes in figure.axes if axes.get_title()]
        for axes in figure.axes:
            box = axes.bbox
            # A title is centred on its panel, and may reach the figure's edge or half-way to the
            # middle of the next panel.
            middle = box.x0 + box.width / 2
            beside = [abs(other.x0 - box.x0) for other in boxes if abs(other.y1 - box.y1) < 1]
            to_edges = 2 * min(middle, page - middle)
            _break_lines(axes.title, min([to_edges, *(0.95 * gap for gap in beside if gap > 1)]))
            _break_lines(axes.xaxis.label, to_edges)
            if axes.yaxis.label.get_window_extent().height > 1.1 * box.height:
                axes.set_ylabel(re.sub(r" (\([^$]*\))$", r"\n\1", axes.get_ylabel()))
                _break_lines(axes.yaxis.label, 1.3 * box.height)


def _break_lines(text: Text, room: float) -> None:
    """Break a text into lines of at most `room` pixels, but never within a formula."""

    def is_too_long(line: str) -> bool:
        text.set_text(line)
        extent = text.get_window_extent()
        return (extent.height if text.get_rotation() == 90 else extent.width) > room

    whole = text.get_text()
    if not whole or not is_too_long(whole):
        return
    lines = []
    for paragraph in whole.split("\n"):
        lines.append("")
        for word in re.findall(rf" *(?:{_UNBREAKABLE})+", paragraph):
            # A word that is longer than a line is broken anywhere.
            for piece in re.findall(f" |{_UNBREAKABLE}", word) if is_too_long(word) else [word]:
                if lines[-1] and is_too_long(lines[-1] + piece):
                    lines.append("")
                lines[-1] = (lines[-1] + piece).lstrip()
    text.set_text("\n".join(lines))


def drawn_heights(axes: Axes) -> np.ndarray:
    """Return the y values of all lines that a panel has so far."""
    return np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])


def log_y_if_wide(axes: Axes, values: ArrayLike) -> None:
    """Use a logarithmic axis where the values are positive and span more than a decade.

    The wide intervals of a few replicas count too. They may leave the panel, so as not to flatten
    the values.
    """
    positive = np.asarray(values)[np.asarray(values) > 0]
    if positive.size and max(positive.max(), axes.get_ylim()[1] / 2) > 10 * positive.min():
        axes.set_yscale("log", nonpositive="clip")
        axes.yaxis.set_minor_formatter(NullFormatter())
        if positive.max() > 100 * positive.min():
            axes.yaxis.set_minor_locator(NullLocator())
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(bottom, positive.min() / 300), min(top, positive.max() * 10))


def as_text(value: object) -> str:
    """Write a user's label for matplotlib: short, and with no dollar sign starting a formula."""
    text = f"{value:.4g}" if isinstance(value, float) else label_text(value)
    text = "".join(" " if unicodedata.category(letter) == "Cc" else letter for letter in text)
    return (text if len(text) <= 40 else f"{text[:39]}…").replace("$", r"\$")


def add_fonts(figure: Artist) -> None:
    """Give each label the installed fonts that it needs beyond its own."""
    for label in figure.findobj(Text):
        for letter in _letters_without_font(label):
            if (family := _family_with(letter)) and family not in label.get_fontfamily():
                label.set_fontfamily([*label.get_fontfamily(), family])


def missing_letters(figure: Figure) -> str:
    """Return the letters that the figure shows as boxes."""
    letters = (letter for label in figure.findobj(Text) for letter in _letters_without_font(label))
    return "".join(dict.fromkeys(letters))


@contextmanager
def without_glyph_warnings() -> Iterator[None]:
    """Silence matplotlib's warning for each missing letter, where they are reported together."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        warnings.filterwarnings("ignore", "Matplotlib currently does not support")
        yield


def _letters_without_font(label: Text) -> list[str]:
    """Return the letters of a label that none of its fonts has."""
    lacking = []
    for line in label.get_text().splitlines():
        # A line with a formula is set in the first font alone.
        families = label.get_fontfamily()[: 1 if cbook.is_math_text(line) else None]
        letters = [letter for letter in line if not letter.isascii() and letter.isprintable()]
        lacking += [
            letter for letter in letters if not any(_has_letter(f, letter) for f in families)
        ]
    return lacking


@cache
def _family_with(letter: str) -> str | None:
    """Return the name of an installed font that has this letter, if any has."""
    families = sorted({font.name for font in font_manager.fontManager.ttflist})
    return next(
        (f for f in families if not f.startswith(_OF_BOXES) and _has_letter(f, letter)), None
    )


@cache
def _has_letter(family: str, letter: str) -> bool:
    file = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return font_manager.get_font(file).get_char_index(ord(letter)) != 0
