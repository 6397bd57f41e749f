"""What the terminal says when a run ends: the answer, how far to trust it, and the values."""

import textwrap

from dropsde.results.glossary import terms_in
from dropsde.results.overview import Overview

MAX_ROWS, WIDTH = 40, 100


def closing_text(overview: Overview) -> str:
    trust = [overview.checks, *map(str, overview.doubts)]
    table = overview.table(MAX_ROWS)
    values = table.to_string(index=False, col_space=8) if len(table) else ""
    if (more := overview.results["diverged"].isel(replica=0).size - MAX_ROWS) > 0:
        values += f"\n... and {more} more cells"
    terms = terms_in(" ".join([*overview.answer, overview.method, *trust]))
    parts = [
        *map(wrapped, overview.answer),
        "\n".join(map(wrapped, filter(None, trust))),
        values,
        wrapped(overview.method),
        "\n".join(f"  {term:<10} {meaning}" for term, meaning in terms.items()),
    ]
    return "\n\n".join(filter(None, parts))


def wrapped(text: str) -> str:
    return textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False)
