"""Reading labelled images: the IDX files of MNIST and Fashion-MNIST, and CIFAR-10's batches."""

import gzip
import io
import lzma
import math
import pickletools
import re
import struct
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from dropsde.data.download import Remote, fetch
from dropsde.data.source import DataSet, existing, find_in, refuse_if_huge, until_changed
from dropsde.errors import InputError
from dropsde.scenario.data import Cifar, Idx

CLASSES = 10


@dataclass(frozen=True, eq=False)
class ImageSet(DataSet):
    """Images, as bytes of (image, channel, row, column), and their class numbers, (image,)."""

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray

    def describe(self) -> str:
        channels, height, width = self.train_images.shape[1:]
        return (
            f"Read {len(self.train_images):,} training and {len(self.test_images):,} test images "
            f"of {height} x {width} {'grey' if channels == 1 else 'colour'} pixels, "
            f"with labels from {self.train_labels.min()} to {self.train_labels.max()}."
        )


def _checked_labels(labels: np.ndarray, source: object) -> np.ndarray:
    """Return labels as int64, or raise an error unless they are class numbers."""
    if not len(labels) or labels.min() < 0 or labels.max() >= CLASSES:
        raise InputError(
            f"{source} does not hold labels from 0 to {CLASSES - 1}. Get the file again."
        )
    return labels.astype(np.int64)


_IDX_STEMS = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
_IDX_SITES = {
    "fashion_mnist": "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist",
}
_IDX_MD5 = {
    "fashion_mnist": (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    "mnist": (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
}
IDX_REMOTES = {
    kind: [
        Remote(f"{site}/{stem}-ubyte.gz", f"md5:{md5}", kind)
        for stem, md5 in zip(_IDX_STEMS, _IDX_MD5[kind], strict=True)
    ]
    for kind, site in _IDX_SITES.items()
}
# The two sets have the same file names, so only the folder tells them apart.
_TORCHVISION_FOLDERS = {"fashion_mnist": "FashionMNIST", "mnist": "MNIST"}


def load_idx(settings: Idx) -> ImageSet:
    """Read the four IDX files of MNIST or Fashion-MNIST, from a folder or a download."""
    if settings.path is None:
        return _read_idx(tuple(map(fetch, IDX_REMOTES[settings.kind])))
    folder = existing(settings.path)
    # One of the four files, or its own folder, stands for the folder that holds them all.
    while folder.is_file() or re.match(r"(train|t10k).(images|labels).idx", folder.name):
        folder = folder.parent
    if (subfolder := folder / _TORCHVISION_FOLDERS[settings.kind]).is_dir():
        folder = subfolder
    files = tuple(_find_idx(folder, stem) for stem in _IDX_STEMS)
    for kind, name in _TORCHVISION_FOLDERS.items():
        if kind != settings.kind and files[0].parent.parts[-2:] == (name, "raw"):
            raise InputError(
                f"{files[0].parent} holds {kind}, not {settings.kind}. Change data.kind or "
                "data.path."
            )
    return _read_idx(files)


def _find_idx(folder: Path, stem: str) -> Path:
    """Find one of the four files, whose official name is `stem` and "-ubyte.gz"."""
    # Unpackers change the punctuation, and drop or keep the endings.
    part, contents, idx = stem.split("-")
    names = [
        f"{part}{dash}{contents}{ending}{packed}"
        for dash in "-_"
        for ending in (f"{dash}{idx}{dash}ubyte", f".{idx}{dash}ubyte", f"{dash}{idx}.ubyte", "")
        for packed in ("", ".gz")
    ]
    if not (path := find_in(folder, names)):
        raise InputError(f"{folder} has no {stem}-ubyte, gzipped or not. Check data.path.")
    return path


@until_changed
def _read_idx(files: tuple[Path, ...]) -> ImageSet:
    """Read the training images and labels and the test images and labels, in that order."""
    parts = []
    for images_file, labels_file in (files[:2], files[2:]):
        images, labels = (
            _idx_array(images_file, 3),
            _checked_labels(_idx_array(labels_file, 1), labels_file),
        )
        if len(images) != len(labels):
            problem = (
                f"has {len(images):,} images, but {labels_file.name} has {len(labels):,} labels."
            )
            raise InputError(f"{images_file} {problem} Get both again.")
        parts += [images[:, None], labels]
    if parts[0].shape[1:] != parts[2].shape[1:]:
        raise InputError(
            f"{files[2]} has images of another size than {files[0].name}. Get both again."
        )
    return ImageSet(*parts)


def _idx_array(path: Path, dimensions: int) -> np.ndarray:
    """Read one IDX file of bytes, gzipped or not, which must have so many dimensions."""
    try:
        with path.open("rb") as raw:
            # Browsers unpack a file and keep its name, so only the content tells.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions or not all(shape):
                contents = "labels" if dimensions == 1 else "images"
                raise InputError(
                    f"{path} is not an IDX file of {contents}. Check its name and ending."
                )
            refuse_if_huge(path, math.prod(shape))
            content = file.read(math.prod(shape) + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error):
        content = b""
    if not content or len(content) != math.prod(shape):
        raise InputError(f"{path} is truncated or damaged. Get the file again.")
    return np.frombuffer(bytearray(content), np.uint8).reshape(shape)


CIFAR_REMOTE = Remote(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
)
_CIFAR_BATCH = re.compile(r"(data_batch_\d|test_batch)(\.bin)?")
_CIFAR_SHAPE, _CIFAR_PIXELS = (3, 32, 32), 3072


def load_cifar(settings: Cifar) -> ImageSet:
    """Read CIFAR-10's binary or Python batches, from a folder, their archive or a download."""
    path = existing(settings.path) if settings.path else fetch(CIFAR_REMOTE)
    if path.is_file() and not _CIFAR_BATCH.fullmatch(path.name):
        return _read_cifar((path,))
    test = find_in(path if path.is_dir() else path.parent, ("test_batch.bin", "test_batch"))
    if not test:
        raise InputError(f"{path} has no test_batch.bin or test_batch. Check data.path.")
    beside = (file for file in test.parent.iterdir() if _CIFAR_BATCH.fullmatch(file.name))
    return _read_cifar(tuple(sorted(file for file in beside if file.suffix == test.suffix)))


@until_changed
def _read_cifar(files: tuple[Path, ...]) -> ImageSet:
    """Read the files of the batches, or the one archive that holds them."""
    if _CIFAR_BATCH.fullmatch(files[0].name):
        refuse_if_huge(files[0].parent, sum(file.stat().st_size for file in files))
        contents = {str(file): file.read_bytes() for file in files}
    else:
        contents = _batches_in_archive(files[0])
    parts: list[np.ndarray] = []
    for prefix in ("data_batch", "test_batch"):
        names = sorted(name for name in contents if Path(name).name.startswith(prefix))
        if not names:
            raise InputError(f"{files[0]} comes with no {prefix} file. Check data.path.")
        batches = [
            (_binary_batch if name.endswith(".bin") else _pickled_batch)(contents[name], name)
            for name in names
        ]
        parts += map(np.concatenate, zip(*batches, strict=True))
    return ImageSet(*parts)


def _batches_in_archive(path: Path) -> dict[str, bytes]:
    """Return the bytes of each batch in a tar archive, by a name for error messages."""
    contents, size = {}, 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                refuse_if_huge(path, size := size + member.size)
                name = PurePosixPath(member.name).name
                if (
                    member.isfile()
                    and _CIFAR_BATCH.fullmatch(name)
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


def _binary_batch(content: bytes, source: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and labels of a batch in which each image follows a byte with its label."""
    if len(content) % (1 + _CIFAR_PIXELS):
        raise InputError(f"{source} is truncated: it ends within an image. Get the file again.")
    records = np.frombuffer(content, np.uint8).reshape(-1, 1 + _CIFAR_PIXELS)
    return records[:, 1:].reshape(-1, *_CIFAR_SHAPE), _checked_labels(records[:, 0], source)


def _pickled_batch(content: bytes, source: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and labels of a pickled batch, without running any of its code.

    The pickle's instructions are only read as data. The pixels are its longest string, and the
    labels are the run of integers after the key `labels`.
    """
    pixels, labels, is_in_labels = b"", [], False
    last_boolean, is_fortran_order = False, False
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
                    pixels, is_fortran_order = text, last_boolean
                is_fortran_order |= text == b"F"
                is_in_labels = text == b"labels" or (
                    is_in_labels and text in (b"latin1", b"_codecs encode")
                )
            elif opcode.name in ("NEWTRUE", "NEWFALSE") or isinstance(argument, bool):
                last_boolean = opcode.name == "NEWTRUE" or argument is True
            elif is_in_labels and opcode.name in ("BININT1", "INT"):
                labels.append(argument)
    except (ValueError, DeprecationWarning):  # The second is of a bad escape, under -W error.
        labels = []
    if not labels or len(pixels) != len(labels) * _CIFAR_PIXELS:
        raise InputError(f"{source} is truncated, or is not a CIFAR-10 batch. Get the file again.")
    if is_fortran_order:
        remedy = "Save numpy.ascontiguousarray of them."
        raise InputError(f"{source} holds its pixels in Fortran order. {remedy}")
    return np.frombuffer(pixels, np.uint8).reshape(-1, *_CIFAR_SHAPE), _checked_labels(
        np.array(labels), source
    )
