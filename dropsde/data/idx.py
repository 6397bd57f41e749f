"""MNIST and Fashion-MNIST: four IDX files, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from dropsde.data.download import Remote, fetch
from dropsde.data.images import ImageSet, checked_labels
from dropsde.data.source import existing, find_in, refuse_if_huge, until_changed
from dropsde.errors import InputError
from dropsde.scenario.data import Idx

_STEMS = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
_SITES = {
    "fashion_mnist": "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist",
}
_MD5 = {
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
REMOTES = {
    kind: [
        Remote(f"{site}/{stem}-ubyte.gz", f"md5:{md5}", kind)
        for stem, md5 in zip(_STEMS, _MD5[kind], strict=True)
    ]
    for kind, site in _SITES.items()
}
# The two sets have the same file names, so only the folder tells them apart.
_TORCHVISION_FOLDERS = {"fashion_mnist": "FashionMNIST", "mnist": "MNIST"}


def load_idx(settings: Idx) -> ImageSet:
    if settings.path is None:
        return _read(tuple(map(fetch, REMOTES[settings.kind])))
    folder = existing(settings.path)
    # One of the four files, or its own folder, stands for the folder that holds them all.
    while folder.is_file() or re.match(r"(train|t10k).(images|labels).idx", folder.name):
        folder = folder.parent
    if (own := folder / _TORCHVISION_FOLDERS[settings.kind]).is_dir():
        folder = own
    files = tuple(_find(folder, stem) for stem in _STEMS)
    for kind, name in _TORCHVISION_FOLDERS.items():
        if kind != settings.kind and files[0].parent.parts[-2:] == (name, "raw"):
            raise InputError(
                f"{files[0].parent} holds {kind}, not {settings.kind}. Change data.kind or "
                "data.path."
            )
    return _read(files)


def _find(folder: Path, stem: str) -> Path:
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
def _read(files: tuple[Path, ...]) -> ImageSet:
    parts = []
    for images_file, labels_file in (files[:2], files[2:]):
        images, labels = _array(images_file, 3), checked_labels(_array(labels_file, 1), labels_file)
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


def _array(path: Path, dimensions: int) -> np.ndarray:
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
