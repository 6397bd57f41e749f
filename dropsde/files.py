"""Writing files so that a reader or a crash never meets half of one, and noticing later damage."""

import hashlib
import json
import lzma
import secrets
import signal
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_UNFINISHED = ".writing-"
CHECKSUM_LENGTH = 32
Record = dict[str, str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to, and rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{_UNFINISHED}{secrets.token_hex(4)}-{path.name}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the end, for libraries whose callbacks would lose them."""
    is_main = threading.current_thread() is threading.main_thread()
    handled = [each for each in (signal.SIGINT, signal.SIGTERM) if callable(signal.getsignal(each))]
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)

    before = {each: signal.signal(each, note) for each in handled if is_main}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
        for number in received[:1]:
            signal.raise_signal(number)


def remove_leftovers(folder: Path) -> None:
    """Remove what a killed process was writing."""
    for path in folder.glob(f"{_UNFINISHED}*"):
        path.unlink(missing_ok=True)


def checksum_of(pieces: Iterable[bytes]) -> str:
    """Return a checksum of bytes, in `CHECKSUM_LENGTH` hexadecimal digits."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:CHECKSUM_LENGTH]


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


def write_record(path: Path, record: Record) -> None:
    with replacing(path) as temporary:
        sealed = record | {"checksum": _checksum(record)}
        temporary.write_text(json.dumps(sealed, indent=1), encoding="utf-8")


def read_record(path: Path) -> Record:
    """Return what was written, or nothing if the file is missing or damaged."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and all(isinstance(text, str) for text in record.values()):
            # Format 1 wrote just these two, with no checksum.
            is_older = record.keys() == {"scenario", "cell_keys"}
            if is_older or record.pop("checksum", None) == _checksum(record):
                return record
    return {}


def _checksum(record: Record) -> str:
    return checksum_of([json.dumps(record, sort_keys=True).encode()])
