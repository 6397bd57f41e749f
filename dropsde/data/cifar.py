"""CIFAR-10: the binary or the Python batches, in a folder or in their archive."""

import io
import lzma
import pickletools
import re
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from dropsde.data.download import Remote, fetch
from dropsde.data.images import ImageSet, checked_labels
from dropsde.data.source import existing, find_in, refuse_if_huge, until_changed
from dropsde.errors import InputError
from dropsde.scenario.data import Cifar

REMOTE = Remote(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
)
_BATCH = re.compile(r"(data_batch_\d|test_batch)(\.bin)?")
_SHAPE, _PIXELS = (3, 32, 32), 3072


def load_cifar(settings: Cifar) -> ImageSet:
    path = existing(settings.path) if settings.path else fetch(REMOTE)
    if path.is_file() and not _BATCH.fullmatch(path.name):
        return _read((path,))
    test = find_in(path if path.is_dir() else path.parent, ("test_batch.bin", "test_batch"))
    if not test:
        raise InputError(f"{path} has no test_batch.bin or test_batch. Check data.path.")
    beside = (each for each in test.parent.iterdir() if _BATCH.fullmatch(each.name))
    return _read(tuple(sorted(each for each in beside if each.suffix == test.suffix)))


@until_changed
def _read(files: tuple[Path, ...]) -> ImageSet:
    if _BATCH.fullmatch(files[0].name):
        refuse_if_huge(files[0].parent, sum(file.stat().st_size for file in files))
        contents = {str(file): file.read_bytes() for file in files}
    else:
        contents = _unpacked(files[0])
    parts: list[np.ndarray] = []
    for prefix in ("data_batch", "test_batch"):
        names = sorted(name for name in contents if Path(name).name.startswith(prefix))
        if not names:
            raise InputError(f"{files[0]} comes with no {prefix} file. Check data.path.")
        batches = [
            (_binary if name.endswith(".bin") else _pickled)(contents[name], name) for name in names
        ]
        parts += map(np.concatenate, zip(*batches, strict=True))
    return ImageSet(*parts)


def _unpacked(path: Path) -> dict[str, bytes]:
    contents, size = {}, 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                refuse_if_huge(path, size := size + member.size)
                name = PurePosixPath(member.name).name
                if (
                    member.isfile()
                    and _BATCH.fullmatch(name)
                    and (file := archive.extractfile(member))
                ):
                    contents[f"{path}/{name}"] = file.read()
            # tarfile takes a damaged header for the end, and stops before gzip's checksum.
            stream: Any = archive.fileobj
            stream.seek(archive.offset)
            while rest := stream.read(2**20):
                refuse_if_huge(path, size := size + len(rest))
                if rest.strip(b"\0"):
                    raise tarfile.HeaderError
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError):
        raise InputError(f"{path} is not a whole CIFAR-10 archive. Get the file again.") from None
    return contents


def _binary(content: bytes, source: str) -> tuple[np.ndarray, np.ndarray]:
    if len(content) % (1 + _PIXELS):
        raise InputError(f"{source} is truncated: it ends within an image. Get the file again.")
    records = np.frombuffer(content, np.uint8).reshape(-1, 1 + _PIXELS)
    return records[:, 1:].reshape(-1, *_SHAPE), checked_labels(records[:, 0], source)


def _pickled(content: bytes, source: str) -> tuple[np.ndarray, np.ndarray]:
    """Reads the pickle's instructions as data, and carries none of them out.

    The pixels are its longest string, and the labels the run of integers after the key `labels`.
    """
    pixels, labels, collecting = b"", [], False
    flag, by_column = False, False
    try:
        for opcode, argument, _ in pickletools.genops(io.BytesIO(content)):
            if isinstance(argument, str | bytes | bytearray):
                text = (
                    argument.encode("latin-1", "replace")
                    if isinstance(argument, str)
                    else bytes(argument)
                )
                # NumPy notes Fortran order by a flag before the values, or by an F after them.
                if len(text) > len(pixels):
                    pixels, by_column = text, flag
                by_column |= text == b"F"
                collecting = text == b"labels" or (
                    collecting and text in (b"latin1", b"_codecs encode")
                )
            elif opcode.name in ("NEWTRUE", "NEWFALSE") or isinstance(argument, bool):
                flag = opcode.name == "NEWTRUE" or argument is True
            elif collecting and opcode.name in ("BININT1", "INT"):
                labels.append(argument)
    except (ValueError, DeprecationWarning):  # The second is of a bad escape, under -W error.
        labels = []
    if not labels or len(pixels) != len(labels) * _PIXELS:
        raise InputError(f"{source} is truncated, or is not a CIFAR-10 batch. Get the file again.")
    if by_column:
        remedy = "Save numpy.ascontiguousarray of them."
        raise InputError(f"{source} holds its pixels in Fortran order. {remedy}")
    return np.frombuffer(pixels, np.uint8).reshape(-1, *_SHAPE), checked_labels(
        np.array(labels), source
    )
