"""A table whose columns can be found and read, whatever file it came from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd

from dropsde.data.sniffing import MISSING, kinds
from dropsde.errors import InputError, suggest
from dropsde.scenario.data import DelimitedData

# What a column holds is judged by so many rows at its top.
SAMPLE_ROWS = 200


class ColumnTable(ABC):
    """A table's columns, whose positions count from 0 here, and from 1 in a scenario."""

    # It only names the table in errors.
    path: Path
    # The columns' names, or an empty list if they have none.
    header: list[str]
    width: int
    # The relative rounding error of its numbers.
    rounding = 2.0**-52
    _settings: DelimitedData
    # A further remedy for a fault in the first row.
    _first_row_hint = ""

    @abstractmethod
    def column(self, position: int) -> list[str]:
        """Return a column's fields in the first rows, as text."""

    @abstractmethod
    def refuse(self, row: int, problem: str, position: int | None = None) -> NoReturn:
        """Raise an error at a row, which first shows the field at `position`, if any."""

    @abstractmethod
    def _values(self, numbers: list[int], texts: list[int]) -> tuple[pd.DataFrame, str]:
        """Return these columns and the decimal mark. A gap is NaN, and a non-number infinite."""

    def holds_names(self, position: int) -> bool:
        """Tell whether a column begins with words, and with no number among them."""
        letters = kinds(self.column(position))
        return "t" in letters and "n" not in letters

    def declared_names(self, position: int) -> tuple[str, ...]:
        """Return the values that the file itself lists for a column of categories, if it does."""
        return ()

    def position(self, column: int | str, key: str) -> int:
        """Find a column by its name, or by its number from 1, as the scenario's `key` gives it."""
        exact = [k for k, name in enumerate(self.header) if name == str(column)]
        if isinstance(column, int) and 1 <= column <= self.width:
            if exact in ([], [column - 1]):
                return column - 1
            problem = f"{column} is both a position and another column's name."
            raise InputError(f"{self.path}: {problem} Give {key} a name, in quotation marks.")
        alike = [
            k
            for k, name in enumerate(self.header)
            if name and simplified(name) == simplified(column)
        ]
        if len(matches := exact or alike) == 1:
            return matches[0]
        problem = "two columns are called" if matches else "there is no column"
        remedy = f"Give a number up to {self.width}."
        remedy = suggest(column, self.header) if self.header and not matches else remedy
        raise InputError(f"{self.path}: {problem} '{column}' for {key}. {remedy[:200]}")

    def name(self, position: int) -> str:
        """Return a column's name for messages, which is "column 3" if the header has none."""
        return (self.header and self.header[position]) or f"column {position + 1}"

    def reference(self, position: int) -> int | str:
        """Return what finds a column again: its name if no other has it, or else its number."""
        name = self.header[position] if self.header else ""
        return name if name and self.header.count(name) == 1 else position + 1

    def read(
        self, numbers: list[int], texts: list[int], absent: tuple[str, ...], hint: str = ""
    ) -> tuple[pd.DataFrame, int]:
        """Return the columns at these positions, and how many rows were dropped for a missing
        value.

        The columns in `numbers` become floats. Those in `texts` become categories, in which the
        words in `absent` are missing values. `hint` is added to an error about a value.
        """
        frame, mark = self._values(numbers, texts)
        for position in texts:
            codes, typed = pd.factorize(frame[position])
            names = typed.astype(str).str.strip()
            is_absent = names.isin(absent) & ~names.isin(self.declared_names(position))
            frame[position] = pd.Categorical(names.where(~is_absent)).take(codes, allow_fill=True)
        gaps = frame.isna()
        faults = {f", which is not a number like 3{mark}5. Correct it.": np.isinf(frame[numbers])}
        if self._settings.missing == "refuse":
            faults[". Fill it in, or set data.missing to drop."] = gaps
        for problem, where in faults.items():
            if (rows := where.any(axis=1)).any():
                position = where.loc[rows.idxmax()].idxmax()
                if rows.iloc[0]:
                    hint += self._first_row_hint
                self.refuse(rows.idxmax(), problem + hint, position)
        if (dropped := gaps.any(axis=1)).all():
            raise InputError(f"{self.path}: every row has a missing value. Fill them in.{hint}")
        frame = frame[~dropped] if dropped.any() else frame
        # A last row of totals is no example. In one short column, though, a value may equal the
        # sum of the others by chance.
        values = frame[numbers].to_numpy()
        if len(values) > (3 if len(numbers) > 1 else 9) and values[-1].any():
            with np.errstate(over="ignore", invalid="ignore"):
                rounding = 1e-12 * abs(values[:-1]).max(0)
                if np.isclose(values[-1], values[:-1].sum(0), atol=rounding).all():
                    self.refuse(frame.index[-1], "this row is the total of those above. Remove it.")
        return frame, int(dropped.sum())

    def _field_in_words(self, position: int, field: str) -> str:
        """Begin a sentence on one field, as in "weight is 'heavy'"."""
        field = field.strip()[:40]
        return f"{self.name(position)} is {repr(field) if field else 'empty'}"


class TypedTable(ColumnTable):
    """A table whose file says which type each column has, so that nothing has to be guessed.

    The columns of `frame` that are named in `nominal` are categories by the file's own word.
    """

    def __init__(
        self,
        path: Path,
        frame: pd.DataFrame,
        settings: DelimitedData,
        has_header: bool = True,
        nominal: Collection[str] = (),
    ) -> None:
        if len(frame) < 1 or frame.shape[1] < 2:
            raise InputError(f"{path} needs rows with at least one input and a target. Check it.")
        self.path, self._settings, self.width = path, settings, frame.shape[1]
        self.header = [str(name).strip() for name in frame] if has_header else []
        self._nominal = {k for k, name in enumerate(frame) if name in nominal}
        self._frame = frame.set_axis(range(self.width), axis=1).reset_index(drop=True)
        self._types = list(frame.dtypes)
        if any(dtype.kind == "f" and dtype.itemsize < 8 for dtype in self._types):
            self.rounding = 2.0**-23

    def column(self, position: int) -> list[str]:
        return list(map(_as_field, self._frame[position].iloc[:SAMPLE_ROWS]))

    def holds_names(self, position: int) -> bool:
        return isinstance(self._types[position], pd.CategoricalDtype) and (
            position in self._nominal or super().holds_names(position)
        )

    def declared_names(self, position: int) -> tuple[str, ...]:
        if position not in self._nominal:
            return ()
        return tuple(sorted({str(name).strip() for name in self._types[position].categories}))

    def refuse(self, row: int, problem: str, position: int | None = None) -> NoReturn:
        if position is not None:
            problem = (
                self._field_in_words(position, _as_field(self._frame[position][row])) + problem
            )
        raise InputError(f"{self.path}, row {row + 1}: {problem}")

    def _values(self, numbers: list[int], texts: list[int]) -> tuple[pd.DataFrame, str]:
        frame = self._frame[numbers].copy()
        for k in numbers:
            if self._types[k].kind not in "biuf":
                frame[k] = np.fromiter(map(_as_number, frame[k]), float, len(frame))
        values = pd.DataFrame(frame.to_numpy(float, na_value=np.nan), columns=numbers, copy=False)
        return (values.join(self._frame[texts].astype(object)) if texts else values), "."


def simplified(name: object) -> str:
    """Return a column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", str(name).casefold())


def _as_field(value: object) -> str:
    """Write a value as a text table would hold it."""
    return "" if pd.isna(value) is True else str(value).strip()


def _as_number(value: object) -> float:
    """Convert a value of any type. A gap becomes NaN, and a non-number infinite."""
    field = _as_field(value).lower()
    try:
        return float({"true": 1, "false": 0}.get(field, field))
    except ValueError:
        return np.nan if _as_field(value) in MISSING else np.inf
