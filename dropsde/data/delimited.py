"""Text tables as people save them: any common separator, titles, empty rows, decimal commas."""

import csv
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import numpy as np
import pandas as pd

from dropsde.errors import InputError, suggest

# In order of preference, where two split a file equally well.
_SEPARATORS = ("::", "\t", ";", ",", "|", " ")
_UNIT_SEPARATOR = "\x1f"
_SAMPLE_LINES, _SAMPLE_BYTES = 200, 2**22
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_MARKS = {"point": ".", "comma": ","}


class Delimited:
    """A table's layout, found from its first lines. `read` parses the columns that are wanted.

    `is_header` picks the header out from among title rows, where its names can be foreseen.
    """

    def __init__(
        self, content: bytes, source: str, fewest: int, is_header: Callable[[list[str]], bool]
    ) -> None:
        self.source = source
        lines = self._decoded(content[:_SAMPLE_BYTES])
        separator, sample, self.width = self._find_separator(lines, fewest)
        self._content = content
        if separator == "::":
            # pandas' fast parser takes one character only.
            self._content, separator = (
                content.replace(b"::", _UNIT_SEPARATOR.encode()),
                _UNIT_SEPARATOR,
            )
        self._separator = separator

        full = [(k, row) for k, row in enumerate(sample) if sum(map(bool, row)) >= fewest]
        lower = [row[: self.width] for _, row in full[len(full) // 2 :]]
        self.filled_width = max(k + 1 for row in lower for k, field in enumerate(row) if field)
        first, row = next(((k, row) for k, row in full if is_header(row)), None) or self._first_row(
            full
        )
        self.header = row if is_header(row) or not _has_number(row) else None
        self.width = len(self.header or ()) or self.width
        self.filled_width = len(self.header or ()) or self.filled_width
        self._skipped = first + bool(self.header)

    def position(self, column: int | str, key: str) -> int:
        """Where a column stands, given by its name or by its number from 1."""
        names = [simplified(name) for name in self.header or ()]
        if isinstance(column, str) and (matches := names.count(simplified(column))):
            if matches > 1:
                raise InputError(
                    f"{self.source}: two columns are called '{column}'. Give {key} a number."
                )
            return names.index(simplified(column))
        if isinstance(column, int) and 1 <= column <= self.width:
            return column - 1
        remedy = (
            suggest(column, self.header) if self.header else f"Give a number up to {self.width}."
        )
        raise InputError(f"{self.source}: there is no column '{column}' for {key}. {remedy}")

    def read(self, positions: Sequence[int]) -> list[pd.Series]:
        """The columns as categories of stripped text, indexed by row, without empty rows."""
        last = self.width - 1
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", pd.errors.DtypeWarning)
                warnings.simplefilter("error", pd.errors.ParserWarning)
                # One column more than there should be, to notice a row that has too many.
                frame = pd.read_csv(
                    io.BytesIO(self._content),
                    sep=self._separator,
                    names=range(self.width + 1),
                    index_col=False,
                    skiprows=self._skipped,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    # Not as categories, which pandas would turn into numbers: 007 into 7.
                    dtype=dict.fromkeys([*positions, self.width], object),
                    keep_default_na=False,
                    na_values=[""],
                    encoding="utf-8-sig",
                )
        except UnicodeDecodeError:
            self._refuse_encoding()
        except (pd.errors.ParserError, pd.errors.ParserWarning, TypeError):
            frame = self._read_slowly()
        for position in positions:
            frame[position] = _stripped(frame[position])
        frame = frame.dropna(how="all") if frame[positions[0]].hasnans else frame
        if frame[self.width].notna().any() or frame[last].hasnans:
            self._check_widths()
        if frame.empty:
            raise InputError(f"{self.source} has no rows of data. Check the file.")
        for position in positions:
            if frame[position].hasnans:
                self.refuse(
                    frame[position].isna().idxmax(),
                    f"{self.name(position)} is empty. Fill it in or remove the row.",
                )
        return [frame[position] for position in positions]

    def numbers(self, columns: Sequence[pd.Series], decimal: str) -> list[np.ndarray]:
        mark = _MARKS.get(decimal) or self._find_decimal_mark(columns)
        grouping = "," if mark == "." else "."
        grouped = rf"[-+]?[1-9]\d{{0,2}}(\{grouping}\d{{3}})+(\{mark}\d*)?"
        parsed = []
        for column in columns:
            texts = _numerals(column)
            texts = texts.where(~texts.str.fullmatch(grouped), texts.str.replace(grouping, ""))
            texts = texts.where(~texts.str.contains(grouping, regex=False), "").str.replace(
                mark, "."
            )
            values = np.asarray(pd.to_numeric(texts, errors="coerce"), float)[column.cat.codes]
            if not np.isfinite(values).all():
                row = column.index[np.isfinite(values).argmin()]
                problem = f"{self.name(column.name)} is '{column[row][:40]}', which is not a number"
                self.refuse(row, f"{problem} like 3{mark}5. Correct it or remove the row.")
            parsed.append(values)
        return parsed

    def name(self, position: int) -> str:
        return (
            self.header[position]
            if self.header and self.header[position]
            else f"column {position + 1}"
        )

    def refuse(self, row: int, problem: str) -> NoReturn:
        line, _ = next(itertools.islice(self._rows(), row, None))
        raise InputError(f"{self.source}, line {line}: {problem}")

    def _decoded(self, start: bytes) -> list[str]:
        lines = start.splitlines()[: -1 if len(start) == _SAMPLE_BYTES else None][:_SAMPLE_LINES]
        if b"\0" in start:
            self._refuse_encoding()
        try:
            return [line.decode("utf-8-sig") for line in lines]
        except UnicodeDecodeError:
            self._refuse_encoding()

    def _refuse_encoding(self) -> NoReturn:
        raise InputError(f"{self.source} is not UTF-8 text. Save it as CSV in UTF-8.") from None

    def _find_separator(self, lines: list[str], fewest: int) -> tuple[str, list[list[str]], int]:
        """The one that splits most rows, into the largest share of numbers."""
        candidates = []
        for separator in _SEPARATORS:
            single = _UNIT_SEPARATOR if separator == "::" else separator
            try:
                # Line by line, so that one stray quotation mark cannot swallow the rest.
                split = (
                    csv.reader(
                        [line.replace(separator, single)], delimiter=single, skipinitialspace=True
                    )
                    for line in lines
                )
                rows = [[field.strip() for field in next(row)] for row in split]
            except csv.Error:
                continue
            # Titles stand at the top, so the lower half is the better witness.
            filled = [row for row in rows if any(row)]
            widths = Counter(
                len(row) for row in filled[len(filled) // 2 :] if sum(map(bool, row)) >= fewest
            )
            if widths.total() > len(filled) / 4:
                fields = [field for row in filled[len(filled) // 2 :] for field in row if field]
                share = sum(map(_is_number, fields)) / len(fields)
                candidates.append((share, (separator, rows, widths.most_common(1)[0][0])))
        if candidates:
            return max(candidates, key=lambda candidate: candidate[0])[1]
        problem = f"has no rows of at least {fewest} columns."
        raise InputError(f"{self.source} {problem} Separate them by commas, semicolons or tabs.")

    def _first_row(self, rows: list[tuple[int, list[str]]]) -> tuple[int, list[str]]:
        """A header names every column but perhaps an index, and comes before any complete data."""
        width = self.filled_width
        complete = next(
            ((k, row) for k, row in rows if len(row) >= width and all(row[1:width])), None
        )
        if complete and not _has_number(complete[1]):
            return complete
        return next(((k, row) for k, row in rows if _has_number(row)), rows[0])

    def _find_decimal_mark(self, columns: Sequence[pd.Series]) -> str:
        """By the values that can be read one way only. 1,234 on its own can be read both ways."""
        votes, doubtful = Counter({".": 0, ",": 0}), None
        for column in columns:
            texts = _numerals(column)
            either = texts.str.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
            for mark in votes:
                votes[mark] += texts[~either].str.fullmatch(rf"[^{mark}]*\{mark}[\deE+-]+").sum()
            # Beside semicolons a point may group thousands, too.
            suspects = column.cat.categories[
                either & (texts.str.contains(",") | (self._separator == ";"))
            ]
            if len(suspects) and doubtful is None:
                doubtful = column.isin(suspects).idxmax(), column
        if doubtful and not votes.total():
            row, column = doubtful
            problem = f"'{column[row]}' may have a decimal mark or a thousands mark."
            self.refuse(row, f"{problem} Set data.decimal to point or comma.")
        return votes.most_common(1)[0][0]

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row below the header with its line. Slow, and only for naming a fault."""
        text = io.TextIOWrapper(io.BytesIO(self._content), "utf-8-sig", "replace", newline="")
        rows = csv.reader(text, delimiter=self._separator, skipinitialspace=True, strict=True)
        line = 0
        try:
            for number, row in enumerate(rows):
                if number >= self._skipped:
                    yield line + 1, row
                line = rows.line_num
        except csv.Error:
            raise InputError(
                f"{self.source}, line {line + 1}: a quotation mark is not closed. Close it."
            ) from None

    def _check_widths(self) -> None:
        """A field too many or too few would shift the others without a sound."""
        needed = len(self.header) - (not self.header[-1]) if self.header else self.width
        for line, row in self._rows():
            if "".join(row).strip() and (len(row) < needed or "".join(row[self.width :]).strip()):
                problem = f"has {len(row)} fields where the table has {self.width}."
                remedy = "Mend the row, and quote any value that holds the separator."
                raise InputError(f"{self.source}, line {line}: {problem} {remedy}")

    def _read_slowly(self) -> pd.DataFrame:
        """For what pandas refuses: a faulty row to name, or merely many trailing separators."""
        self._check_widths()
        rows = [[field or None for field in row[: self.width]] for _, row in self._rows()]
        return pd.DataFrame(rows).reindex(columns=range(self.width + 1))


def simplified(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def _numerals(column: pd.Series) -> pd.Index:
    """A column's distinct texts, with a typeset minus and spaces between thousands undone."""
    texts = column.cat.categories.astype(str).str.replace("\N{MINUS SIGN}", "-")
    return texts.str.replace("(?<=[0-9])[ '\xa0\u202f](?=[0-9]{3}(?![0-9]))", "", regex=True)


def _is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field))


def _has_number(row: list[str]) -> bool:
    return any(map(_is_number, row))


def _stripped(column: pd.Series) -> pd.Series:
    """As categories, so that each distinct text is handled once however many rows there are."""
    codes, typed = pd.factorize(column)
    texts = typed.astype(str).str.strip()
    merged, distinct = pd.factorize(texts.where(texts != ""))
    codes = np.append(merged, -1).astype(np.int32)[codes]
    return pd.Series(pd.Categorical.from_codes(codes, distinct), column.index)
