"""Writing files so that a reader or a crash never meets half of one, and noticing later damage.

A file is written under a temporary name and renamed when it is complete. Two kinds of file check
themselves when they are read: small JSON records, and npz files of arrays.
"""

import hashlib
import json
import logging
import lzma
import secrets
import signal
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import IO, TYPE_CHECKING

from dropsde.errors import printable

# NumPy is imported where arrays are handled, so that reading a record does not wait for it.
if TYPE_CHECKING:
    import numpy as np

Record = dict[str, str]
CHECKSUM_LENGTH = 32
_TEMPORARY_PREFIX = ".writing-"
_log = logging.getLogger("dropsde")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to, and rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{_TEMPORARY_PREFIX}{secrets.token_hex(4)}-{path.name}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Remove the temporary files that a killed process has left in a folder."""
    for path in folder.glob(f"{_TEMPORARY_PREFIX}*"):
        path.unlink(missing_ok=True)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay Ctrl-C and SIGTERM until the block ends.

    HDF5 calls back into Python to read and write, and would swallow an exception raised there.
    """
    is_main = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)

    handlers = {
        number: signal.signal(number, note)
        for number in signals
        if callable(signal.getsignal(number))
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def checksum_of(pieces: Iterable[bytes]) -> str:
    """Return a checksum of bytes, in `CHECKSUM_LENGTH` hexadecimal digits."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:CHECKSUM_LENGTH]


def checksum_of_json(value: object) -> str:
    """Return a checksum of plain lists and dicts, whatever the order of their keys."""
    return checksum_of([json.dumps(value, sort_keys=True).encode()])


def write_record(path: Path, record: Record) -> None:
    """Write a small dict of texts as JSON, with its checksum."""
    with replacing(path) as temporary:
        sealed = record | {"checksum": checksum_of_json(record)}
        temporary.write_text(json.dumps(sealed, indent=1), encoding="utf-8")


def read_record(path: Path) -> Record:
    """Return what `write_record` wrote, or an empty dict if the file is missing or damaged."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and record.pop("checksum", None) == checksum_of_json(record):
            return record
    return {}


def write_arrays(path: Path, arrays: Mapping[str, "np.ndarray"]) -> None:
    """Write named arrays as an npz file."""
    import numpy as np

    with replacing(path) as temporary:
        np.savez(temporary, allow_pickle=False, **arrays)


def read_arrays(path: Path, wanted: Callable[[str], bool] = bool) -> dict[str, "np.ndarray"] | None:
    """Return the arrays of an npz file whose names are `wanted`, by default all of them.

    A missing or damaged file gives None, so that its contents are simply computed again.
    """
    import numpy as np

    try:
        status = path.stat()
        if not _is_whole(path, (status.st_ino, status.st_size, status.st_mtime_ns)):
            return None
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files if wanted(name)}
    except FileNotFoundError:
        return None


@lru_cache(maxsize=2**16)
def _is_whole(path: Path, version: tuple[int, ...]) -> bool:
    """Check all of an npz file, once for each version, so that all readers of its parts agree."""
    with path.open("rb") as file:
        if not (is_whole := is_whole_zip(file)):
            _log.warning("%s is damaged, and is not used.", printable(str(path)))
    return is_whole


def is_whole_zip(file: IO[bytes]) -> bool:
    """Tell whether a zip, such as an npz file, has all its members and each has its checksum.

    NumPy notices damage only in an array that it reads to the end, and a damaged header can make it
    stop short. Damage to the zip's directory can hide a member altogether.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            # The record at the end counts the members, up to 65,535.
            file.seek(-12 - len(archive.comment), 2)
            count = int.from_bytes(file.read(2), "little")
            return count in (len(archive.infolist()), 0xFFFF) and archive.testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.error, zlib.error, lzma.LZMAError):
        return False
    finally:
        file.seek(0)
