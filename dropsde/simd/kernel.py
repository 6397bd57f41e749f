"""Compiling kernels and spreading them over the cores.

Kernels release the GIL and run on ordinary threads. numba's own `parallel=True` would reset
torch's thread count, and kills a forked child that uses it.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import register_jitable

from dropsde.simd.cache import SourceKeyedCache

# Without numba's runtime (`_nrt`) a kernel cannot allocate, and pays no atomic reference count
# for each array that it slices or passes on.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_CACHE_LINE = 64


def inline(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel. Python cannot call it."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def kernel(function: Callable[..., Any], owner: Callable[..., Any] | None = None) -> Any:
    """Compile a function that Python calls, and keep the machine code on disk.

    A function that was made around another one names that as its `owner`.
    """
    if owner:
        # The name becomes the symbol, and two cached kernels with one symbol could be mixed up.
        function.__qualname__ = f"{owner.__module__}.{owner.__name__}.{function.__name__}"
    compiled = numba.njit(function, **_OPTIONS)
    with suppress(RuntimeError):  # Neither the installation nor the user's cache is writable.
        compiled._cache = SourceKeyedCache(function, owner or function)
    return compiled


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return zeros on cache lines of their own, so that no vector or thread straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 2 * _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def share_out(work: Callable[[int, int], None], count: int) -> None:
    """Call `work(start, stop)` on equal shares of `range(count)`, one per torch thread."""
    threads = max(1, min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS, count))
    edges = [count * share // threads for share in range(threads + 1)]
    pool = _pool(os.getpid())
    others = [pool.submit(work, *edges[share : share + 2]) for share in range(1, threads)]
    try:
        work(*edges[:2])
    finally:
        wait(others)
    for other in others:
        other.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    # One per process, because a forked child inherits the pool but not its threads.
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="dropsde")
