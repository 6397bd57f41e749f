"""Text for a terminal: a run's closing answer, tables that fit its width, and progress bars."""

import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pandas as pd
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from dropsde.report.overview import Overview
from dropsde.wording import capitalised

WIDTH, MAX_ROWS = 100, 20
_LONGEST_ENTRY = 50
# For a larger sweep, the terminal does not try to lay out a grid.
_MAX_CELLS_IN_A_GRID = 100


def closing_text(overview: Overview) -> str:
    """Return what a run prints when it ends: the answer, the values, and how far to trust them."""
    answer = "\n".join(map(wrapped, overview.paragraphs))
    trust = "\n".join(map(wrapped, [overview.trust, *map(str, overview.doubts)]))
    return "\n\n".join(filter(None, [answer, _values(overview), trust]))


@contextmanager
def progress_bar(label: str, quiet: bool) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share of the work that is done.

    The bar shows only in a terminal or a notebook, so that log files stay plain.
    """
    in_notebook = Console().is_jupyter
    if quiet or not (in_notebook or sys.stderr.isatty()):
        yield lambda share: None
        return
    # A notebook shows a redrawn line as a terminal does, and needs no widget library for it.
    console = Console(
        stderr=not in_notebook, force_jupyter=False, force_terminal=in_notebook or None
    )
    columns = label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left"
    # The speed is that of the last 3 seconds. Over longer, compiling and the dense early snapshots
    # would inflate the time left.
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, speed_estimate_period=3
    ) as progress:
        bar = progress.add_task(label, total=1)
        yield lambda share: progress.update(bar, completed=share)


def wrapped(text: str, opening: str = "", margin: str = "  ") -> str:
    """Wrap a paragraph, whose first line follows `opening`, and whose others follow `margin`."""
    return textwrap.fill(
        text, WIDTH, initial_indent=opening, subsequent_indent=margin, break_on_hyphens=False
    )


def fitted(table: pd.DataFrame, least: int) -> str:
    """Lay out a table of text with as many of its columns as fit, but with at `least` so many."""
    table = table.map(
        lambda text: text if len(text) <= _LONGEST_ENTRY else f"{text[: _LONGEST_ENTRY - 3]}..."
    )
    for count in range(table.shape[1], least - 1, -1):
        if _fits(text := _in_columns(table.iloc[:, :count])):
            return text
    # Not even those fit side by side, so each row becomes a paragraph.
    rows = table.iloc[:, :least].to_dict("records")
    return "\n".join(wrapped("; ".join(f"{k}: {v}" for k, v in row.items())) for row in rows)


def _values(overview: Overview) -> str:
    """Show the leading quantity as a grid over two axes, or else a row for each cell."""
    if not (overview.quantities and overview.headline.axes):
        return ""
    leading, axes = overview.quantities[0], [axis.name for axis in overview.headline.axes]
    cells = leading.estimates["mean"].size
    table = overview.table(_MAX_CELLS_IN_A_GRID)
    labels = [other.name for axis in overview.headline.axes for other in axis.coordinates]
    table = table[[*labels, *(quantity.name for quantity in overview.quantities)]]
    ending = f"over {overview.tail}"
    if overview.results.sizes["replica"] > 1:
        ending += ", with 95% intervals"
    if len(axes) == len(labels) == 2 and cells <= _MAX_CELLS_IN_A_GRID:
        # The longer axis runs down, if that fits.
        for down, across in sorted([axes, axes[::-1]], key=lambda pair: -table[pair[0]].nunique()):
            grid = table.pivot(index=down, columns=across, values=leading.name)
            grid = grid.loc[table[down].unique(), table[across].unique()].add_prefix(f"{across}=")
            if len(grid) <= MAX_ROWS and _fits(text := _in_columns(grid.reset_index())):
                heading = capitalised(f"{overview.wording(leading.name).name} {ending}:")
                return f"{wrapped(heading)}\n{text}"
    text = f"Means {ending}:\n{fitted(table.head(MAX_ROWS), least=len(labels) + 1)}"
    return f"{text}\n... and {cells - MAX_ROWS:,} more cells" if cells > MAX_ROWS else text


def _in_columns(table: pd.DataFrame) -> str:
    columns = [[str(name), *entries] for name, entries in table.items()]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join(
        "".join(f"  {entry:<{width}}" for entry, width in zip(row, widths, strict=True)).rstrip()
        for row in zip(*columns, strict=True)
    )


def _fits(text: str) -> bool:
    return all(len(line) <= WIDTH for line in text.splitlines())
