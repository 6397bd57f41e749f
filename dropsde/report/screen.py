"""Plain text on standard output, and a progress bar only where someone is watching."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from dropsde.errors import printable


def show(text: str) -> None:
    """Print text that may hold users' names for things, in whatever encoding the output has."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def progress_bar(label: str, quiet: bool) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share of the work that is done."""
    # A notebook shows a redrawn line as a terminal does, and needs no widget library for it.
    in_notebook = Console().is_jupyter
    console = Console(
        stderr=not in_notebook, force_jupyter=False, force_terminal=in_notebook or None
    )
    watched = not quiet and (in_notebook or sys.stderr.isatty())
    if not watched:
        yield lambda share: None
        return
    columns = label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left"
    # A short memory, or compiling and the dense early snapshots would inflate the time left.
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, speed_estimate_period=3
    ) as progress:
        bar = progress.add_task(label, total=1)
        yield lambda share: progress.update(bar, completed=share)
