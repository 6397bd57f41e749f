"""A second process that shares the drawing, which takes longer than most runs.

It is a program of its own, because forking is unsafe beside threads, and spawning would run the
caller's script again. Whoever first makes a figure's claim file draws it.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xarray as xr

# The helper gets a copy of the results, with every baseline spelled out.
_MAX_BYTES = 2**27


@dataclass(frozen=True)
class Helper:
    board: Path
    process: subprocess.Popen[bytes]

    def begin(self, results: xr.DataTree, figures: Path) -> None:
        assert self.process.stdin
        with (self.board / ".results").open("wb") as file:
            pickle.dump((results, figures), file)
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), b"\n")

    def drew(self, name: str) -> bool | None:
        """Whether a figure that it claimed had anything to show, or None if the helper failed."""
        return None if self.process.wait() else bool((self.board / name).read_bytes())


def claim(board: Path, name: str) -> bool:
    try:
        (board / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@contextmanager
def helper_for(results: xr.DataTree, cores: int) -> Iterator[Helper | None]:
    """Start it early: it loads its libraries while the results are being saved."""
    if cores < 2 or results.nbytes > _MAX_BYTES:
        yield None
        return
    with tempfile.TemporaryDirectory() as board:
        program = [sys.executable, "-m", __name__, board]
        with subprocess.Popen(program, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                yield Helper(Path(board), process)
            finally:
                process.kill()


if __name__ == "__main__":
    from dropsde.report.gallery import draw_from_the_end

    if sys.stdin.readline():
        own_board = Path(sys.argv[1])
        draw_from_the_end(own_board, *pickle.loads((own_board / ".results").read_bytes()))
