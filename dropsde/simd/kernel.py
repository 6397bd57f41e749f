"""Compiling kernels and spreading them over the cores.

Kernels release the GIL and run on ordinary threads. numba's own `parallel=True` would reset
torch's thread count, and kills a forked child that uses it.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numba
import numpy as np
import torch

# Without numba's runtime (`_nrt`) a kernel cannot allocate, and pays no atomic reference count
# for each array that it slices or passes on.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
_CACHE_LINE = 64


def inline(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel."""
    return numba.njit(function, forceinline=True, **_OPTIONS)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and keep the machine code on disk."""
    try:
        return numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:  # Neither the installation nor the user's cache is writable.
        return numba.njit(function, **_OPTIONS)


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array on cache lines of its own, so that no vector or thread straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 2 * _CACHE_LINE, np.uint8)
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
