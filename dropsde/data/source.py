"""What all readers share: finding a data set's files, unpacking them, and reading them once."""

import bz2
import gzip
import hashlib
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache, wraps
from pathlib import Path, PurePosixPath
from typing import Any

import charset_normalizer
import numpy as np

from dropsde.errors import InputError
from dropsde.registry import DATA, load
from dropsde.scenario.data import Data

MAX_FILE_BYTES = 2**32


@dataclass(frozen=True, eq=False)
class DataSet:
    """A data set's arrays as they were read, before any split into training and test examples."""

    @cached_property
    def checksum(self) -> str:
        """A SHA-256 of the parsed values, so that moving the file does not invalidate stored
        results.

        Fields with `compare=False` only describe the data, and are left out.
        """
        digest = hashlib.sha256()
        for field in fields(self):
            if field.compare:
                digest.update(np.ascontiguousarray(getattr(self, field.name)).data)
        return digest.hexdigest()

    def describe(self) -> str:
        """Say in one sentence what was read."""
        raise NotImplementedError


def load_data(settings: Data) -> Any:
    """Return the `DataSet` that a scenario's `data` block describes, by the reader of its kind."""
    return load(DATA[settings.kind].reader)(settings)


def until_changed(read: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `read(files, *options)`, so that it is called again only if a file has changed."""
    remembered = lru_cache(maxsize=4)(lambda stamps, *arguments: read(*arguments))

    @wraps(read)
    def read_if_changed(files: tuple[Path, ...], *options: Any) -> Any:
        stamps = tuple((status.st_mtime_ns, status.st_size) for status in map(Path.stat, files))
        return remembered(stamps, files, *options)

    return read_if_changed


def existing(path: str, key: str = "data.path") -> Path:
    """Return a path, or raise an error that names the scenario's `key` if nothing is there."""
    if not Path(path).exists():
        raise InputError(f"{path} does not exist. Check {key}.")
    return Path(path)


def find_in(folder: Path, names: Iterable[str]) -> Path | None:
    """Find the first of `names` in a folder or up to two levels below, in any letter case."""
    names = list(names)
    for pattern in ("*", "*/*", "*/*/*"):
        paths = [path for path in folder.glob(pattern) if path.name.lower() in names]
        paths = [path for path in paths if path.is_file()]
        if len(parents := sorted({str(path.parent) for path in paths})) > 1:
            problem = f"holds more than one data set: {' and '.join(parents[:2])}."
            raise InputError(f"{folder} {problem} Point data.path at one.")
        if paths:
            return min(paths, key=lambda path: names.index(path.name.lower()))
    return None


def refuse_if_huge(name: object, size: int) -> None:
    """Raise an error if the file `name` takes more than `MAX_FILE_BYTES` when it is unpacked."""
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name} is over 4 GiB unpacked, the limit for a data file. Use a subset.")


# What the standard library raises for a damaged archive.
DAMAGE = (OSError, EOFError, RuntimeError, ValueError, zipfile.error, zlib.error, lzma.LZMAError)
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_AS_CSV = "Save the table as CSV in UTF-8."
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# What files of other formats begin with.
_FORMATS = {
    rb"\xd0\xcf\x11\xe0|PK\x03\x04.*(\[Content_Types]|xl/|mimetype)": "a workbook or a document",
    rb"PAR1|ARROW1": "Feather, or Parquet that is not named .parquet",
    rb"\x89HDF|CDF[\x01\x02]|MATLAB \d": "HDF5, netCDF, or a MATLAB file that is not named .mat",
    rb"\x93NUMPY|PK\x03\x04.*\.npy": "a NumPy file that is not named .npy or .npz",
    rb"\x80[\x02-\x05]|PK\x03\x04.*\.pkl": "a pickle",
    rb"SQLite format": "a database",
    rb"%PDF": "a PDF document",
    rb"7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|.{257}ustar": "a 7z, RAR, Zstandard or tar archive",
    rb'\s*(\{\s*"|\[\s*[\[{])': "JSON",
    rb"(?i)\s*<(\?xml|!doctype|html)": "a web page or XML",
}


def read_text(path: Path, members: tuple[str, ...] = (), remedy: str = _AS_CSV) -> bytes:
    """Return a file's text as UTF-8 with Unix line ends, however it is packed and encoded.

    Of a zip with several files, the one whose name is in `members` is read. `remedy` ends the error
    for a file that is not text.
    """
    refuse_if_huge(path, path.stat().st_size)
    try:
        content = _unpacked(path, members, remedy)
    except InputError:
        raise
    except DAMAGE:
        raise InputError(f"{path} is damaged, encrypted or unreadable. Get it again.") from None
    _refuse_other_formats(path, content, remedy)
    # We want the encoding of a byte-order mark, or else the first that decodes the whole file. So
    # the library's test for plausible prose is off: it garbles or rejects rows of digits and signs.
    match = charset_normalizer.from_bytes(
        content,
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=100,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not text in a known encoding. {remedy}")
    text = str(match)
    return (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).encode()


def _unpacked(path: Path, members: tuple[str, ...], remedy: str) -> bytes:
    """Return a file's bytes, unpacked if its first bytes show gzip, bzip2, xz or zip."""
    with path.open("rb") as file:
        start = file.read(512)
    if opener := _OPENERS.get(start[:3]):
        # These formats do not state their size. Seeking measures it without keeping the content.
        limit = max(2**28, 100 * path.stat().st_size)
        with opener(path) as file:
            refuse_if_huge(path, size := file.seek(min(limit, 2**32) + 1))
            if size > limit:
                raise InputError(f"{path} unpacks to over 100 times its size. Unpack it first.")
            file.seek(0)
            return file.read()
    if not start.startswith(b"PK\3\4"):
        return path.read_bytes()
    _refuse_other_formats(path, start[: 30 + start[26]] if len(start) > 30 else b"", remedy)
    with zipfile.ZipFile(path) as archive:
        files = [name for name in archive.namelist() if not re.search("/$|__MACOSX", name)]
        files = [name for name in files if PurePosixPath(name).name.lower() in members] or files
        if len(files) != 1:
            raise InputError(f"{path} holds {len(files)} files. Unpack it, and set data.path.")
        refuse_if_huge(path, size := archive.getinfo(files[0]).file_size)
        with archive.open(files[0]) as member:
            return member.read(size)


def _refuse_other_formats(path: Path, content: bytes, remedy: str) -> None:
    """Name the format of a file that is not text, which helps more than a parser's error would."""
    for pattern, name in _FORMATS.items():
        if re.match(pattern, content[:512], re.DOTALL):
            raise InputError(f"{path} is {name}, not plain text. {remedy}")
