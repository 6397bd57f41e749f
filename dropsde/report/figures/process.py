"""A second process, which draws figures while the first one computes.

This module is quick to import, so that the command line can start that process before torch loads.
"""

import gc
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

_POLL_SECONDS = 0.5
_running: ContextVar[Executor | None] = ContextVar("drawing process", default=None)


def has_spare_core() -> bool:
    """Tell whether a second process would have a core, and the user has not asked for one only."""
    return loky.cpu_count() > 1 and os.environ.get("OMP_NUM_THREADS") != "1"


@contextmanager
def drawing_process(wanted: bool) -> Iterator[Executor | None]:
    """Yield the process as an executor, or None if it is not wanted. Nested calls share one.

    It comes from loky, which neither forks beside threads nor runs the caller's script again, as
    multiprocessing would.
    """
    if not wanted or _running.get():
        yield _running.get() if wanted else None
        return
    process = loky.ProcessPoolExecutor(
        1, initializer=_end_with, initargs=(os.getpid(),), env={"OMP_NUM_THREADS": "1"}
    )
    token = _running.set(process)
    try:
        process.submit(_warm_up)
        yield process
    finally:
        _running.reset(token)
        process.shutdown(kill_workers=True)


def _end_with(parent_id: int) -> None:
    """End this process once its parent has gone, since a killed run cannot shut it down."""

    def wait_and_exit() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def _warm_up() -> None:
    """Load the libraries, the fonts and matplotlib's parser of formulas before they are needed."""
    # The simulation's threads wait for each other, so they come first. But a process that always
    # gave way would still be drawing long after them.
    if hasattr(os, "nice"):
        os.nice(3)
    # Imports make no garbage, so collecting meanwhile would only cost time.
    gc.disable()
    # If Dask is installed, xarray imports it only to learn that no array here is one of its own.
    sys.modules["dask"] = None  # type: ignore[assignment]
    from dropsde.report.figures.rehearsal import rehearse

    rehearse()
    gc.freeze()
    # A figure's many objects live until it is saved. So look for garbage rarely, but then soon
    # among the older objects too, since those hold the pixels.
    gc.set_threshold(50_000, 2, 2)
    gc.enable()
