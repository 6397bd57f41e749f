"""Printing text safely. This loads no library, so that a stored answer is shown at once."""

import sys

from dropsde.errors import printable


def show(text: str) -> None:
    """Print text that may hold users' names for things, in whatever encoding the output has."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
