"""Finding a text table's separator and header from its first lines.

These rules decide only what is clear. The rest is refused, with the key that would settle it.
"""

import csv
import re
from collections.abc import Callable
from itertools import pairwise
from statistics import mode
from typing import NoReturn

from dropsde.errors import InputError
from dropsde.scenario.data import DelimitedData

MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")
COMMENT = r"[#%]+(?=\s|$)|%%"
_NUMBER = re.compile(
    r"[-+\u2212]?(\d+([.,'\s]\d{3})*([.,]\d+|\.)?|[.,]\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE
)
# The parsers take a separator of one character, and a space stands for tabs too.
STAND_INS = {"::": ("::", "\x1f"), " ": ("\t", " ")}
Row = list[str]


def kinds(row: Row) -> str:
    """Return a letter for each field: n for a number, t for text, and a dash if it is missing."""
    return "".join(
        "-" if field in MISSING else "n" if _NUMBER.fullmatch(field) else "t" for field in row
    )


def split(lines: list[str], separator: str) -> dict[int, Row]:
    """Split lines into rows of fields, by the index of each row's first line.

    Empty rows and comments are left out.
    """
    old, new = STAND_INS.get(separator, (separator, separator))
    plain, rows, line = [text.replace(old, new).strip(" \n") + "\n" for text in lines], {}, 0
    while line < len(plain):
        reader = csv.reader(plain[line:], delimiter=new, skipinitialspace=True, strict=True)
        try:
            rows[line], line = [field.strip() for field in next(reader)], line + reader.line_num
        except csv.Error:
            # A stray quotation mark must not swallow the lines below it.
            rows[line], line = [field.strip('" \n') for field in plain[line].split(new)], line + 1
    return {k: row for k, row in rows.items() if any(row) and not re.match(COMMENT, lines[k])}


def find_separator(lines: list[str], fewest: int, path: object) -> str:
    """Return the separator that splits most lines into at least `fewest` fields.

    Where several do, a list of preferences narrows them down. It is an error unless one is left.
    """
    # Each of these dicts has an entry for each possible separator.
    rows = {sep: list(split(lines, sep).values()) for sep in ("::", *"\t;,| ")}
    # Titles stand at the top, so the lower half shows the table better.
    lower = {sep: rows[sep][len(rows[sep]) // 2 :] for sep in rows if rows[sep]}
    widths = {sep: mode(map(len, reversed(lower[sep]))) for sep in lower}
    fields = {sep: [field for row in lower[sep] for field in row] for sep in lower}
    letters = {sep: kinds(fields[sep]) for sep in lower if widths[sep] >= fewest}
    with_header = [
        sep
        for sep in letters
        if any(len(row) == widths[sep] and "n" not in kinds(row) for row in rows[sep])
    ]
    commas_may_be_decimal = any(
        "t" not in kinds([field for field in fields[sep] if "," in field])
        for sep in letters
        if sep != ","
    )
    tabbed = [row for row in rows["\t"] if len(row) > 1]
    spaced = rows[" "][-len(tabbed) :]
    tabs_only_align = (
        len({*map(len, tabbed)}) > 1 == len({*map(len, spaced)})
        and [[*filter(None, row)] for row in tabbed] == spaced
    )
    # Spaces occur within values, so they win only if they alone show a header.
    spaces_show_header = with_header == [" "] and lower[" "] != lower.get("\t")
    # A name may hold a number, as "size 10 box" does. Another separator then seems to find numbers.
    with_numbers = {sep: rows[sep] for sep in letters if "n" in letters[sep]}
    of_names = {
        sep: _separates_names(sep, lines, rows[sep], with_numbers)
        for sep in letters
        if sep not in (" ", *with_numbers)
    }
    if in_doubt := [sep for sep, verdict in of_names.items() if verdict is None]:
        _refuse_separators([*in_doubt, *with_numbers], fewest, path)
    preferences: list[Callable[[str], bool]] = [
        lambda sep: bool(of_names.get(sep)),
        lambda sep: "n" in letters[sep],
        lambda sep: "t" not in letters[sep],
        lambda sep: sep != "," or not commas_may_be_decimal,
        lambda sep: sep != "\t" or not tabs_only_align,
        lambda sep: sep != " " or spaces_show_header,
        lambda sep: sep != " " and sep in with_header,
    ]
    left = list(letters)
    for is_preferred in preferences:
        left = list(filter(is_preferred, left)) or left
    if len(left) != 1:
        _refuse_separators(left, fewest, path)
    return left[0]


def _separates_names(
    separator: str, lines: list[str], rows: list[Row], rivals: dict[str, list[Row]]
) -> bool | None:
    """Tell whether a separator that finds only names beats the `rivals`, which find numbers.

    It must give all rows one width. Then it wins if it stands beside quotation marks. If the rivals
    leave it within their texts, it wins unless one of them gives one width too. In that case the
    result is None, since rows such as `a 1 b,c` can be read in both ways.
    """

    def have_one_width(rows: list[Row]) -> bool:
        return len({*map(len, rows)}) == 1

    if not (rivals and have_one_width(rows)):
        return False
    has_whole_quotes = not any('"' in field for row in rows for field in row)
    if has_whole_quotes and any(f'"{separator}' in x or f'{separator}"' in x for x in lines):
        return True
    for last in (rival[-1] for rival in rivals.values()):
        texts = [field for field in last if kinds([field]) == "t"]
        # Splitting at spaces leaves no tabs.
        if not any(separator in text or separator == "\t" for text in texts):
            return False
    return None if any(map(have_one_width, rivals.values())) else True


def _refuse_separators(possible: list[str], fewest: int, path: object) -> NoReturn:
    problem = f"may be separated by {' or '.join(map(repr, possible))}"
    problem = problem if possible else f"has no rows of at least {fewest} columns"
    raise InputError(f"{path} {problem}. Set data.separator, or data.skip to pass a title.")


def find_header(
    lines: list[str], separator: str, settings: DelimitedData, expected: Callable[[Row], bool]
) -> tuple[int, Row, bool | None]:
    """Return the index of the table's first line, that line's fields, and whether it is a header.

    The last is None if it is not clear. `expected` tells whether a row has the names that the
    scenario asks for. Such a row is taken for the header, whatever titles stand above it.
    """
    rows = split(lines, separator) or {0: [""]}
    lower = list(rows.values())[len(rows) // 2 :]
    size = mode(map(len, reversed(lower)))
    # Empty fields at the end of every row are no columns.
    width = max(
        len(kinds([field and "t" for field in cells]).rstrip("-"))
        for cells in lower
        if len(cells) == size
    )
    # These are indices of lines.
    full_rows = [k for k, row in rows.items() if len(row) >= width and all(row[1:width])]
    first_numeric = next((k for k in full_rows if "t" not in kinds(rows[k])), len(lines))
    expected_rows = [k for k in rows if k < first_numeric and expected(rows[k])]
    word_rows = [k for k in full_rows[:1] if "n" not in kinds(rows[k])]
    # Two fields with a word among them are a title, such as "Year, 2024".
    data_rows = [k for k, row in rows.items() if re.search("^n[n-]|n.{2}|.n.|.{2}n", kinds(row))]
    data_rows = sorted({*data_rows, *(k for k in full_rows if "n" in kinds(rows[k]))})
    first = [*(expected_rows + word_rows + data_rows if settings.skip is None else []), *rows][0]
    row, below = rows[first], [row for k, row in rows.items() if k > first and len(row) >= width]
    is_header = first in expected_rows or _is_header(row, below)
    # R leaves its column of row names out of the header.
    above = first if is_header or settings.skip is not None else first - 1
    ids = [row[0] for k, row in rows.items() if k > above]
    names, quoted = rows.get(above, []), lines[above].startswith('"')
    lacks_one_name = (
        len(names) == width - 1 > 1 and all(names) and (quoted or "n" not in kinds(names))
    )
    if lacks_one_name and len(
        {field for field in ids if not re.fullmatch(r"-?\d+[.,]\d+", field)}
    ) == len(ids):
        return above, ["", *names], quoted or separator == "\t" or None
    # numpy.savetxt writes its header as a comment.
    if is_header is False and first and (comment := re.match(COMMENT, lines[first - 1])):
        names = split([lines[first - 1][comment.end() :]], separator).get(0, [])
        if len(names) == width and "n" not in kinds(names):
            return first - 1, names, True
    return first, row if is_header is not False or settings.header else [""] * width, is_header


def _is_header(row: Row, below: list[Row]) -> bool | None:
    """Tell whether a row names the columns of the rows below it, or return None if in doubt."""
    columns = list(zip(kinds(row), row, map(list, zip(*below, strict=False)), strict=False))
    numbers = [name for letter, name, _ in columns if letter == "n"]
    stand_out = [_stands_out(name, column) for letter, name, column in columns if letter == "n"]
    has_word_above_numbers = any(
        letter == "t" and {*kinds(column)} - {"-"} == {"n"} for letter, _, column in columns
    )
    if "n" not in kinds(row):
        if not below or any("n" in kinds(fields) for fields in below):
            return "t" in kinds(row)
        # In a table of nothing but names, a row of data shows by values that come again below it.
        recur = [name in column for letter, name, column in columns if letter == "t"]
        return not any(recur) if all(recur) or not any(recur) or sum(recur) > 2 else None
    # These are the names that pandas gives by default.
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):
        return has_word_above_numbers or not row[0] or (len(numbers) > 2 and any(stand_out)) or None
    # Years and wavelengths rise, and either in even steps or above values of another kind.
    rising = len(numbers) > 1 and numbers == sorted({*numbers}, key=lambda name: (len(name), name))
    even = (
        numbers
        and (len(numbers) > 3 or len(numbers[0]) == 4)
        and _even(row)
        and not _even(below[0])
    )
    return None if has_word_above_numbers or (rising and (all(stand_out) or even)) else False


def _stands_out(name: str, column: Row) -> bool:
    """Tell whether a number is whole above fractions, or has more digits than any below it."""
    digits, *others = (len(re.split("[.,]", field.lstrip("-"))[0]) for field in (name, *column))
    has_whole_numbers = any(field.lstrip("-").isdigit() for field in column)
    return len(column) > 2 and (digits > max(others) or (name.isdigit() and not has_whole_numbers))


def _even(row: Row) -> bool:
    """Tell whether a row holds whole numbers in equal steps, apart from at most one field."""
    numbers = [float(field) for field in row if field.isdecimal()]
    return len(numbers) >= max(3, len(row) - 1) and len({b - a for a, b in pairwise(numbers)}) == 1
