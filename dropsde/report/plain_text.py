"""Paragraphs and tables as plain text that fits a terminal."""

import textwrap

import pandas as pd

WIDTH = 100
_LONGEST_ENTRY = 50


def wrapped(text: str, opening: str = "", margin: str = "  ") -> str:
    """Wrap a paragraph, whose first line follows `opening`, and whose others follow `margin`."""
    return textwrap.fill(
        text, WIDTH, initial_indent=opening, subsequent_indent=margin, break_on_hyphens=False
    )


def fitted(table: pd.DataFrame, least: int) -> str:
    """Print a table of text with as many of its columns as fit, but with at `least` so many."""
    table = table.map(
        lambda text: text if len(text) <= _LONGEST_ENTRY else f"{text[: _LONGEST_ENTRY - 3]}..."
    )
    for count in range(table.shape[1], least - 1, -1):
        if fits(text := in_columns(table.iloc[:, :count])):
            return text
    # Not even those fit side by side, so each row becomes a paragraph.
    rows = table.iloc[:, :least].to_dict("records")
    return "\n".join(wrapped("; ".join(f"{k}: {v}" for k, v in row.items())) for row in rows)


def in_columns(table: pd.DataFrame) -> str:
    columns = [[str(name), *entries] for name, entries in table.items()]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join(
        "".join(f"  {entry:<{width}}" for entry, width in zip(row, widths, strict=True)).rstrip()
        for row in zip(*columns, strict=True)
    )


def fits(text: str) -> bool:
    return all(len(line) <= WIDTH for line in text.splitlines())
