"""The second process, which draws while the first computes. This file is quick to import."""

import gc
import io
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import loky
import psutil

_WATCH_SECONDS = 0.5
_open: ContextVar[Executor | None] = ContextVar("helper", default=None)


def has_spare_core() -> bool:
    return loky.cpu_count() > 1 and os.environ.get("OMP_NUM_THREADS") != "1"


@contextmanager
def drawing_helper(wanted: bool) -> Iterator[Executor | None]:
    """Start it, or go on with the one that a caller started. The earlier, the sooner it is ready.

    loky neither forks beside threads nor runs the caller's script again, as multiprocessing would.
    """
    if not wanted or _open.get():
        yield _open.get() if wanted else None
        return
    helper = loky.ProcessPoolExecutor(
        1, initializer=_end_with, initargs=(os.getpid(),), env={"OMP_NUM_THREADS": "1"}
    )
    token = _open.set(helper)
    try:
        helper.submit(_prepare)
        yield helper
    finally:
        _open.reset(token)
        helper.shutdown(kill_workers=True)


def _end_with(run: int) -> None:
    """End this process once the run's has gone. A killed run cannot ask for that."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(run)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_WATCH_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _prepare() -> None:
    """Load the libraries, the fonts and the reader of formulas."""
    # The simulation's threads wait for each other, so they come first. But a helper that always
    # gave way would still be drawing long after them.
    if hasattr(os, "nice"):
        os.nice(3)
    gc.disable()
    # If Dask is installed, xarray imports it only to learn that no array here is one of its own.
    sys.modules["dask"] = None  # type: ignore[assignment]
    from dropsde.report.figures import gallery

    with gallery.styled():
        figure = gallery.panels(1, 1)[0]
        figure.suptitle(r"$\gamma$")
        figure.savefig(io.BytesIO(), format="pdf")
    gc.freeze()
    gc.enable()
