"""Fonts for users' names in scripts that the figures' own fonts lack, such as Chinese."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from matplotlib import cbook, font_manager
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.text import Text

# It has every letter, and draws each as a box.
_OF_BOXES = "Last Resort"


def add_fonts(figure: Artist) -> None:
    """Give each label the installed fonts that it needs beyond its own."""
    for label in figure.findobj(Text):
        for letter in _lacking(label):
            if (family := _family_with(letter)) and family not in label.get_fontfamily():
                label.set_fontfamily([*label.get_fontfamily(), family])


def missing_letters(figure: Figure) -> str:
    """Return the letters that the figure shows as boxes."""
    letters = (letter for label in figure.findobj(Text) for letter in _lacking(label))
    return "".join(dict.fromkeys(letters))


@contextmanager
def without_glyph_warnings() -> Iterator[None]:
    """Silence matplotlib's warning for each missing letter, where they are reported together."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        warnings.filterwarnings("ignore", "Matplotlib currently does not support")
        yield


def _lacking(label: Text) -> list[str]:
    lacking = []
    for line in label.get_text().splitlines():
        # A line with a formula is set in the first font alone.
        families = label.get_fontfamily()[: 1 if cbook.is_math_text(line) else None]
        letters = [letter for letter in line if not letter.isascii() and letter.isprintable()]
        lacking += [letter for letter in letters if not any(_has(f, letter) for f in families)]
    return lacking


@cache
def _family_with(letter: str) -> str | None:
    families = sorted({font.name for font in font_manager.fontManager.ttflist})
    return next((f for f in families if not f.startswith(_OF_BOXES) and _has(f, letter)), None)


@cache
def _has(family: str, letter: str) -> bool:
    file = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return font_manager.get_font(file).get_char_index(ord(letter)) != 0
