"""Keeping a second run out of a results folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from dropsde.errors import InputError

_WAIT_REMEDY = "Wait for it, or choose another folder with --out."


@contextmanager
def locked(folder: Path, place: Path) -> Iterator[None]:
    """Hold `folder` for this run, by a file in `place`.

    The system's lock ends with its process. Some network file systems have none, and there the
    file's existence is the lock. A killed run leaves it behind, and only a later run on the same
    machine can see that its process has gone.
    """
    lock: BaseFileLock = FileLock(place / "lock", fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder}: another run is writing here. {_WAIT_REMEDY}") from None
    except OSError:
        lock = SoftFileLock(place / "lock.pid")
        try:
            # It takes one attempt to clear a dead process's file, and another to make its own.
            lock.acquire(timeout=0.3)
        except Timeout:
            remedy = f"{_WAIT_REMEDY} If that run was killed, delete {lock.lock_file}."
            raise InputError(f"{folder}: another run is writing here. {remedy}") from None
    try:
        yield
    finally:
        lock.release()
