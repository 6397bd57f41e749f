"""Keeping BLAS on one thread while other threads do the work."""

from contextlib import AbstractContextManager
from functools import cache

from threadpoolctl import ThreadpoolController


def one_blas_thread() -> AbstractContextManager:
    return _thread_pools().limit(limits=1, user_api="blas")


@cache
def _thread_pools() -> ThreadpoolController:
    """Find the loaded libraries once, since the search is slow beside one path's work."""
    # scipy brings a BLAS of its own, and the search sees only what is loaded.
    import scipy.linalg  # noqa: F401

    return ThreadpoolController()
