"""Reading the columns of a text table with pandas, and naming the line of any fault."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd

from dropsde.data.columns import SAMPLE_ROWS, ColumnTable
from dropsde.data.sniffing import (
    COMMENT,
    MISSING,
    STAND_INS,
    Row,
    find_header,
    find_separator,
    split,
)
from dropsde.errors import InputError
from dropsde.scenario.data import DelimitedData

_SAMPLE_BYTES, _CHUNK_FIELDS = 2**17, 2**20
# Before 3.1, pandas counts a small decimal's leading zeros among the 17 digits that it reads,
# unless it is given this option. From 3.1 on, the option is deprecated.
_IS_EXACT = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
_ALL_DIGITS = {} if _IS_EXACT else {"float_precision": "round_trip"}


class Delimited(ColumnTable):
    """A text table whose separator and header have been found, and whose columns can be read.

    `text` is UTF-8, and `path` only names it in errors. The table must have at least `fewest`
    columns. `expected` tells whether a row is the header that the scenario asks for.
    """

    _first_row_hint = " If this line is not data, set data.skip."

    def __init__(
        self,
        path: Path,
        text: bytes,
        settings: DelimitedData,
        fewest: int,
        expected: Callable[[Row], bool],
    ) -> None:
        self.path, self._settings, file = path, settings, io.BytesIO(text)
        skipped, offset = sum(1 for _ in islice(file, settings.skip or 0)), file.tell()
        first_lines = [*islice(file, 4), *file.readlines(_SAMPLE_BYTES)][:SAMPLE_ROWS]
        lines = [line.decode() for line in first_lines] or [""]
        separator = settings.separator or find_separator(lines, fewest, path)
        first, names, is_header = find_header(lines, separator, settings, expected)
        if (header := is_header if settings.header is None else settings.header) is None:
            problem = f"line {skipped + first + 1}: this may be a header, a title or data."
            raise InputError(f"{path}, {problem} Set data.header to true or false, or data.skip.")
        rows = {k: row for k, row in split(lines, separator).items() if k >= first + header}
        if not rows:
            raise InputError(f"{path} has no rows of data. Check the file, and data.skip.")
        self.header = names if header else []
        self.width = max([k + 1 for k, name in enumerate(self.header) if name] or [len(names)])
        self.sample = [row for row in rows.values() if len(row) >= self.width]
        self._first_line, end = skipped + min(rows) + 1, len(text)
        # Empty lines at the end are left out, and so is the footer of numpy.savetxt.
        while re.match(
            f"$|{COMMENT}".encode(), text[(last := text.rfind(b"\n", 0, end)) + 1 : end]
        ):
            end = last
        self._body = text[offset + sum(map(len, first_lines[: min(rows)])) : end]
        old, self._separator = STAND_INS.get(separator, (separator, separator))
        if old != self._separator:
            self._body = self._body.replace(old.encode(), self._separator.encode())

    def column(self, position: int) -> list[str]:
        return [row[position] for row in self.sample]

    def refuse(self, row: int, problem: str, position: int | None = None) -> NoReturn:
        line, fields = next(islice(self._rows(), row, None), (self._first_line + row, []))
        if position is not None:
            field = "".join(fields[position : position + 1])
            problem = self._field_in_words(position, field) + problem
        raise InputError(f"{self.path}, line {line}: {problem}")

    def _values(self, numbers: list[int], texts: list[int]) -> tuple[pd.DataFrame, str]:
        mark = {"point": ".", "comma": ","}.get(self._settings.decimal) or self._find_mark(numbers)
        return self._parse(numbers, texts, mark), mark

    def _find_mark(self, positions: list[int]) -> str:
        """Take the decimal mark from the first value that can be read in one way only."""
        # Only beside semicolons is a point suspected of grouping thousands.
        suspects, doubt = ".," if self._separator == ";" else ",", None
        signs = '"' if self._separator == "," else suspects
        for number, (_, row) in enumerate(self._rows(strict=False)):
            if not number and not any(sign.encode() in self._body for sign in signs):
                break
            marked = "." in (joined := "".join(row)) or "," in joined
            for text in (row[k].strip() for k in positions if k < len(row)) if marked else ():
                if match := re.fullmatch(r"[-+\u2212]?([\d.,'\s]*)([.,])(\d+)([eE].*)?", text):
                    whole, mark, digits, exponent = match.groups()
                    if exponent or len(digits) != 3 or not re.fullmatch(r"[1-9]\d{,2}", whole):
                        return mark if mark not in whole else ".,".replace(mark, "")
                    doubt = doubt or (mark in suspects and (number, text)) or None
        if doubt:
            problem = f"'{doubt[1]}' may have a decimal mark or a thousands mark."
            self.refuse(doubt[0], f"{problem} Set data.decimal to point or comma.")
        return "."

    def _parse(self, numbers: list[int], texts: list[int], mark: str) -> pd.DataFrame:
        """Read the rows that are not empty. What is missing is NaN, and a non-number infinite."""
        parts, short, last = [], False, self.width - 1
        try:
            for chunk in pd.read_csv(
                io.BytesIO(self._body),
                sep=self._separator,
                names=range(self.width),
                usecols=sorted({*numbers, *texts, last}),
                index_col=False,
                dtype=dict.fromkeys(texts, object) or None,
                decimal=mark,
                **_ALL_DIGITS,
                na_values=[""] if texts else MISSING,
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
                chunksize=max(1024, _CHUNK_FIELDS // self.width),
            ):
                short |= chunk[last].hasnans
                unread = {k for k, dtype in chunk.dtypes.items() if dtype.kind not in "fiub"}
                for k in unread.intersection(numbers):
                    chunk[k] = _as_numbers(chunk[k], mark)
                numeric = chunk if numbers == chunk.columns.tolist() else chunk[numbers]
                values = pd.DataFrame(numeric.to_numpy(float), chunk.index, numbers, copy=False)
                parts.append(values.join(chunk[texts]) if texts else values)
        except (ValueError, OverflowError):
            self._filled_rows()
            raise InputError(f"{self.path} is not a table. Check data.separator.") from None
        frame = pd.concat(parts)
        # pandas pads and cuts rows in silence. If none is short, the count shows any that is long.
        if short or self._body.count(self._separator.encode()) != len(frame) * last:
            return frame[frame.index.isin(self._filled_rows())].copy()
        return frame

    def _filled_rows(self) -> list[int]:
        """List the rows that are not empty, and refuse one with too many or too few fields."""
        filled = []
        for number, (line, row) in enumerate(self._rows()):
            if any(map(str.strip, row)):
                count = len(row) - (self._separator == " " and not row[-1])
                if count < self.width or "".join(row[self.width :]).strip():
                    problem = f"line {line}: has {count} fields where the table has {self.width}."
                    remedy = "Mend the row, or set data.separator, data.header or data.skip."
                    raise InputError(f"{self.path}, {problem} {remedy}")
                filled.append(number)
        return filled

    def _rows(self, strict: bool = True) -> Iterator[tuple[int, Row]]:
        """Yield each row's line number and fields. This is slow, but pandas cannot tell lines."""
        text, line = io.TextIOWrapper(io.BytesIO(self._body), "utf-8"), self._first_line
        rows = csv.reader(text, delimiter=self._separator, skipinitialspace=True, strict=strict)
        try:
            for row in rows:
                yield line, row
                line = self._first_line + rows.line_num
        except csv.Error:
            problem = f"line {line}: a quotation mark is not closed at the end of its field."
            raise InputError(f"{self.path}, {problem} Close it.") from None


def _as_numbers(column: pd.Series, mark: str) -> np.ndarray:
    """Convert what pandas left as text: thousands marks, typeset minus signs, True and False."""
    codes, typed = pd.factorize(column)
    texts, other = typed.astype(str).str.strip(), "," if mark == "." else "."
    gaps, texts = texts.isin(MISSING), texts.str.replace("\N{MINUS SIGN}", "-")
    texts = texts.str.replace("(?<=[0-9])[ '\u2019\xa0\u202f](?=[0-9]{3}(?![0-9]))", "", regex=True)
    grouped = texts.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(\{other}\d{{3}})+(\{mark}\d*)?")
    texts = texts.where(grouped | ~texts.str.contains(other, regex=False), "")
    texts = texts.str.replace(other, "").str.replace(mark, ".").str.lower()
    texts = texts.where(texts != "true", "1").where(texts != "false", "0")
    is_number = texts.str.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?")
    values = np.array([*map(float, texts.where(is_number, "inf"))])
    values[gaps] = np.nan
    return np.append(values, np.nan)[codes]
