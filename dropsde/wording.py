"""Small helpers for the sentences that analyses and reports write: counts, lists and labels."""

import re

import numpy as np


def label_text(value: object) -> str:
    """Write a swept value as its user would have typed it."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 cell" and "2 cells"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def capitalised(text: str) -> str:
    """Begin with a capital, and unlike `str.capitalize` leave the other letters as they are."""
    return text[:1].upper() + text[1:]


def listed(words: list[str], most: int = 3) -> str:
    """Join words as in "a, b and c". Of a long list, name only `most` and count the rest."""
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def in_words(label: str) -> str:
    """Turn a variable's label into running text, without its TeX and its remark in brackets."""
    return re.sub(r" \(.*\)$|[$\\{}]", "", label)


def tail_in_words(start: float) -> str:
    """Name the part of a run that begins at the share `start` of its length."""
    if start == 0.5:
        return "the last half of the run"
    return f"the last {100 * (1 - start):.3g}% of the run"
