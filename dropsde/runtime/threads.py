"""Change a setting of the whole process while runs in several threads depend on it."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_LIMITING_BLAS = threading.Lock()


class SharedSetting:
    """A decorator that makes a context manager, which changes a global setting, safe for threads.

    If each thread saved and restored the setting, the first to leave would undo it for the others,
    and the last would restore a changed value. Here the first to enter makes the change, and the
    last to leave undoes it. A thread that needs other values waits until then.
    """

    def __init__(self, change: Callable[..., AbstractContextManager]) -> None:
        self._change, self._undo = change, ExitStack()
        self._turn = threading.Condition()
        self._holders = 0
        self._values: tuple[Hashable, ...] = ()

    @contextmanager
    def __call__(self, *values: Hashable) -> Iterator[None]:
        with self._turn:
            self._turn.wait_for(lambda: not self._holders or self._values == values)
            if not self._holders:
                self._undo.enter_context(self._change(*values))
            self._holders, self._values = self._holders + 1, values
        try:
            yield
        finally:
            with self._turn:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()
                    self._turn.notify_all()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS on one thread while other threads do the work.

    Only the thread that set the limit can lift it, so a second one leaves it alone.
    """
    with ExitStack() as undo:
        if _LIMITING_BLAS.acquire(blocking=False):
            undo.callback(_LIMITING_BLAS.release)
            undo.enter_context(_thread_pools().limit(limits=1))
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    """Find the loaded libraries once, since the search is slow beside one path's work."""
    # scipy brings a BLAS of its own, and the search sees only what is loaded.
    import scipy.linalg  # noqa: F401

    # Only BLAS, because leaving a limit resets every library that the controller knows.
    return ThreadpoolController().select(user_api="blas")
