"""What the terminal says when a run ends: the answer, the values, and how far to trust them."""

from dropsde.report.overview import Overview
from dropsde.report.plain_text import fits, fitted, in_columns, wrapped
from dropsde.results.rounding import capitalised

MAX_ROWS = 20
# Of a larger sweep, the terminal does not try to lay out a grid.
_MAX_CELLS_IN_A_GRID = 100


def closing_text(overview: Overview) -> str:
    trust = [overview.trust, *map(str, overview.doubts)]
    parts = ["\n".join(map(wrapped, overview.paragraphs)), _values(overview)]
    return "\n\n".join(filter(None, [*parts, "\n".join(map(wrapped, trust))]))


def _values(overview: Overview) -> str:
    """Show the leading quantity as a grid over two axes, or else a row for each cell."""
    if not (overview.quantities and overview.headline.axes):
        return ""
    main, axes = overview.quantities[0], [axis.name for axis in overview.headline.axes]
    cells = main.estimates["mean"].size
    table = overview.table(_MAX_CELLS_IN_A_GRID)
    table = table[[*axes, *(quantity.name for quantity in overview.quantities)]]
    ending = f"over {overview.tail}"
    if overview.results.sizes["replica"] > 1:
        ending += ", with 95% intervals"
    if len(axes) == 2 and cells <= _MAX_CELLS_IN_A_GRID:
        for down, across in sorted([axes, axes[::-1]], key=lambda pair: -table[pair[0]].nunique()):
            grid = table.pivot(index=down, columns=across, values=main.name)
            grid = grid.loc[table[down].unique(), table[across].unique()].add_prefix(f"{across}=")
            if len(grid) <= MAX_ROWS and fits(text := in_columns(grid.reset_index())):
                return f"{wrapped(capitalised(f'{main.words} {ending}:'))}\n{text}"
    text = f"Means {ending}:\n{fitted(table.head(MAX_ROWS), least=len(axes) + 1)}"
    return f"{text}\n... and {cells - MAX_ROWS:,} more cells" if cells > MAX_ROWS else text
