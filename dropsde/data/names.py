"""Columns of names in a table: a target's become classes, and an input's columns of 0 and 1."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from dropsde.data.columns import ColumnTable
from dropsde.data.sniffing import kinds
from dropsde.errors import InputError
from dropsde.runtime.memory import refuse_over_half_the_memory

MAX_NAMES = 100
LEAVE_OUT = " To leave a column out, list the others in data.inputs."
# As names, amounts and dates would lose their size and order in silence. A few texts that begin
# with a number may well be names, such as "1st" or "20-29", unless they look like measurements.
_BEGINS_WITH_A_NUMBER = re.compile(r"[^\w]{0,3}\d")
_MEASUREMENT = re.compile(
    r"[-+(]?[$€£¥] ?-?\d[\d.,]*\)?|[-+\u2212]?\d[\d.,]* ?[%$€£¥]|[-+\u2212]?\d+[.,]\d+ ?\D{1,5}"
    r"|\d+ [^\W\d]{1,3}|\d{1,4}([-/.])\d\d?\1\d{1,4}.*|\d\d?:\d\d.*"
)
_MOST_NAMES_WITH_NUMBERS = 20


def numbered_classes(
    table: ColumnTable, frame: pd.DataFrame, position: int
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return a column of class names as their numbers, (example, 1), and the sorted names."""
    labels = frame[position].cat.remove_unused_categories().cat
    if not table.declared_names(position):
        _refuse_numbers(table, frame[position], position, "names of classes")
    return labels.codes.to_numpy(float)[:, None], tuple(labels.categories)


def names_in(table: ColumnTable, frame: pd.DataFrame, position: int) -> tuple[str, ...]:
    """Return the sorted names of an input column, each of which is to get a column of its own."""
    column = frame[position]
    names = table.declared_names(position)
    if not names:
        names = tuple(column.cat.remove_unused_categories().cat.categories)
        _refuse_numbers(table, column, position, "names")
        _refuse_amounts(table, column, position, names)
        _refuse_two_spellings(table, column, position, names)
    if len(names) > MAX_NAMES:
        raise InputError(
            f"{table.path}: {table.name(position)} has {len(names):,} different names, and at most "
            f"{MAX_NAMES} become columns of 0 and 1. Group the rare ones.{LEAVE_OUT}"
        )
    return names


def coded_inputs(
    table: ColumnTable,
    frame: pd.DataFrame,
    positions: Sequence[int],
    names: Mapping[int, tuple[str, ...]],
) -> np.ndarray:
    """Return these columns as (example, input), where each of a column's `names` takes an input.

    That input is 1 in the rows with this name, and 0 in all others.
    """
    if not names:
        return np.ascontiguousarray(frame[list(positions)].to_numpy())
    widths = [len(names[k]) if k in names else 1 for k in positions]
    subject = f"with its names as columns of 0 and 1, {table.path} needs"
    refuse_over_half_the_memory(8 * len(frame) * sum(widths), subject, LEAVE_OUT[1:], "data")
    inputs = np.zeros((len(frame), sum(widths)))
    for k, first in zip(positions, np.cumsum([0, *widths]), strict=False):
        if k not in names:
            inputs[:, first] = frame[k]
            continue
        codes = frame[k].cat.set_categories(list(names[k])).cat.codes.to_numpy(int)
        if codes.min() < 0:
            problem = ", which the training set lacks. Spell it as there, or remove its rows."
            table.refuse(frame.index[codes.argmin()], problem, k)
        inputs[np.arange(len(frame)), first + codes] = 1
    return inputs


def _refuse_numbers(table: ColumnTable, column: pd.Series, position: int, among: str) -> None:
    """Refuse a number among a column's words. It may be a column of numbers that begins badly."""
    names = list(column.cat.remove_unused_categories().cat.categories)
    if (stray := kinds(names).find("n")) >= 0:
        problem = f", a number among {among}. Use only names, or only numbers."
        table.refuse((column == names[stray]).idxmax(), problem, position)


def _refuse_two_spellings(
    table: ColumnTable, column: pd.Series, position: int, names: Sequence[str]
) -> None:
    """Refuse names that differ only in case, spaces, a final point or the form of their letters."""
    spellings: dict[str, str] = {}
    for name in names:
        plain = " ".join(unicodedata.normalize("NFKC", name).split()).removesuffix(".")
        # In short codes, such as the genotypes AA and Aa, the case has a meaning.
        other = spellings.setdefault(plain.casefold() if len(plain) > 2 else plain, name)
        if other != name:
            rarer, usual = sorted((name, other), key=lambda spelling: (column == spelling).sum())
            problem = f", and {usual[:40]!r} elsewhere. Spell them alike, or clearly apart."
            table.refuse((column == rarer).idxmax(), problem, position)


def _refuse_amounts(
    table: ColumnTable, column: pd.Series, position: int, names: Sequence[str]
) -> None:
    """Refuse a column that is text only because of a unit, a currency or the form of a date."""
    amounts = list(filter(_BEGINS_WITH_A_NUMBER.match, names))
    if len(amounts) <= _MOST_NAMES_WITH_NUMBERS:
        amounts = list(filter(_MEASUREMENT.fullmatch, names))
    if len(amounts) > len(names) / 2:
        problem = f", an amount or a date. Write it as a plain number.{LEAVE_OUT}"
        table.refuse(column.isin(amounts).idxmax(), problem, position)
