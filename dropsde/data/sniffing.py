"""Finding a text table's separator and header in its first lines, where they are clear."""

import csv
import re
from collections.abc import Callable
from itertools import pairwise
from statistics import mode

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
    """Give a letter for each field: n for a number, t for text, and a dash if it is missing."""
    return "".join("-" if x in MISSING else "n" if _NUMBER.fullmatch(x) else "t" for x in row)


def split(lines: list[str], separator: str) -> dict[int, Row]:
    """Return the rows that are neither empty nor comments, by the index of their first line."""
    old, new = STAND_INS.get(separator, (separator, separator))
    plain, rows, line = [each.replace(old, new).strip(" \n") + "\n" for each in lines], {}, 0
    while line < len(plain):
        reader = csv.reader(plain[line:], delimiter=new, skipinitialspace=True, strict=True)
        try:
            rows[line], line = [x.strip() for x in next(reader)], line + reader.line_num
        except csv.Error:
            # A stray quotation mark must not swallow the lines below it.
            rows[line], line = [x.strip('" \n') for x in plain[line].split(new)], line + 1
    return {k: row for k, row in rows.items() if any(row) and not re.match(COMMENT, lines[k])}


def find_separator(lines: list[str], fewest: int, path: object) -> str:
    """Narrow down the separators that split most rows, and refuse unless one is left."""
    rows = {each: list(split(lines, each).values()) for each in ("::", *"\t;,| ")}
    # Titles stand at the top, so the lower half is the better witness.
    lower = {each: found[len(found) // 2 :] for each, found in rows.items() if found}
    widths = {each: mode(map(len, reversed(found))) for each, found in lower.items()}
    fields = {each: [x for row in lower[each] for x in row] for each in lower}
    letters = {each: kinds(fields[each]) for each in lower if widths[each] >= fewest}
    headed = [
        x for x in letters if any(len(y) == widths[x] and "n" not in kinds(y) for y in rows[x])
    ]
    commas = [kinds([x for x in fields[each] if "," in x]) for each in letters if each != ","]
    tabbed = [row for row in rows["\t"] if len(row) > 1]
    spaced = rows[" "][-len(tabbed) :]
    aligned = len({*map(len, tabbed)}) > 1 == len({*map(len, spaced)})
    tests: list[Callable[[str], object]] = [
        lambda each: "n" in letters[each],
        lambda each: "t" not in letters[each],
        # Commas may be decimal marks, tabs may only align columns, and spaces occur in values.
        lambda each: each != "," or all("t" in found for found in commas),
        lambda each: each != "\t" or not aligned or [[*filter(None, x)] for x in tabbed] != spaced,
        lambda each: each != " " or (headed == [" "] and lower[" "] != lower.get("\t")),
        lambda each: each != " " and each in headed,
    ]
    left = list(letters)
    for test in tests:
        left = list(filter(test, left)) or left
    if len(left) != 1:
        problem = f"may be separated by {' or '.join(map(repr, left))}"
        problem = problem if left else f"has no rows of at least {fewest} columns"
        raise InputError(f"{path} {problem}. Set data.separator, or data.skip to pass a title.")
    return left[0]


def find_header(
    lines: list[str], separator: str, given: DelimitedData, expected: Callable[[Row], bool]
) -> tuple[int, Row, bool | None]:
    """Return the line where the table starts, its row, and whether that is a header.

    None means that this is not clear. A row with the `expected` names is known among any titles.
    """
    rows = split(lines, separator) or {0: [""]}
    lower = list(rows.values())[len(rows) // 2 :]
    size = mode(map(len, reversed(lower)))
    width = max(len(kinds([x and "t" for x in y]).rstrip("-")) for y in lower if len(y) == size)
    full = [k for k, row in rows.items() if len(row) >= width and all(row[1:width])]
    numeric = next((k for k in full if "t" not in kinds(rows[k])), len(lines))
    named = [k for k in rows if k < numeric and expected(rows[k])]
    worded = [k for k in full[:1] if "n" not in kinds(rows[k])]
    # Two fields with a word among them are a title, such as "Year, 2024".
    data = [k for k, row in rows.items() if re.search("^n[n-]|n.{2}|.n.|.{2}n", kinds(row))]
    data = sorted({*data, *(k for k in full if "n" in kinds(rows[k]))})
    first = [*(named + worded + data if given.skip is None else []), *rows][0]
    row, below = rows[first], [row for k, row in rows.items() if k > first and len(row) >= width]
    verdict = first in named or _is_header(row, below)
    # R leaves its column of row names out of the header.
    above = first if verdict or given.skip is not None else first - 1
    ids = [row[0] for k, row in rows.items() if k > above]
    names, quoted = rows.get(above, []), lines[above].startswith('"')
    short = len(names) == width - 1 > 1 and all(names) and (quoted or "n" not in kinds(names))
    if short and len({x for x in ids if not re.fullmatch(r"-?\d+[.,]\d+", x)}) == len(ids):
        return above, ["", *names], quoted or separator == "\t" or None
    # numpy.savetxt writes its header as a comment.
    if verdict is False and first and (comment := re.match(COMMENT, lines[first - 1])):
        names = split([lines[first - 1][comment.end() :]], separator).get(0, [])
        if len(names) == width and "n" not in kinds(names):
            return first - 1, names, True
    return first, row if verdict is not False or given.header else [""] * width, verdict


def _is_header(row: Row, below: list[Row]) -> bool | None:
    over = list(zip(kinds(row), row, map(list, zip(*below, strict=False)), strict=False))
    names = [name for letter, name, _ in over if letter == "n"]
    odd = [_stands_out(name, column) for letter, name, column in over if letter == "n"]
    text = any(letter == "t" and {*kinds(column)} - {"-"} == {"n"} for letter, _, column in over)
    if "n" not in kinds(row):
        return "t" in kinds(row)
    # These are the names that pandas gives by default.
    if len(names) > 1 and names == list(map(str, range(len(names)))):
        return text or not row[0] or (len(names) > 2 and any(odd)) or None
    # Years and wavelengths rise, and either in even steps or above values of another kind.
    rising = len(names) > 1 and names == sorted({*names}, key=lambda name: (len(name), name))
    even = names and (len(names) > 3 or len(names[0]) == 4) and _even(row) and not _even(below[0])
    return None if text or (rising and (all(odd) or even)) else False


def _stands_out(name: str, column: Row) -> bool:
    """Tell whether a number is whole above fractions, or has more digits than any below it."""
    digits, *others = (len(re.split("[.,]", x.lstrip("-"))[0]) for x in (name, *column))
    whole = any(x.lstrip("-").isdigit() for x in column)
    return len(column) > 2 and (digits > max(others) or (name.isdigit() and not whole))


def _even(row: Row) -> bool:
    numbers = [float(x) for x in row if x.isdecimal()]
    return len(numbers) >= max(3, len(row) - 1) and len({b - a for a, b in pairwise(numbers)}) == 1
