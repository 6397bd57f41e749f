"""A second process that shares the drawing, which takes longer than most runs."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from importlib import import_module

import xarray as xr
from loky import ProcessPoolExecutor

# The helper gets a copy of the results, with every baseline spelled out.
_MAX_BYTES = 2**27
# So that it does not outlive a run that was killed.
_IDLE_SECONDS = 60


@contextmanager
def helper_for(results: xr.DataTree, cores: int) -> Iterator[Executor | None]:
    """Start it early, so that it loads its libraries while the results are being saved.

    loky neither forks beside threads nor runs the caller's script again, as multiprocessing would.
    """
    if cores < 2 or results.nbytes > _MAX_BYTES:
        yield None
        return
    helper = ProcessPoolExecutor(
        1, timeout=_IDLE_SECONDS, initializer=import_module, initargs=["dropsde.report.gallery"]
    )
    try:
        helper.submit(int)
        yield helper
    finally:
        helper.shutdown(kill_workers=True)
