"""Reading a data set once, and naming its contents."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache, wraps
from pathlib import Path
from typing import Any

import numpy as np

from dropsde.errors import InputError
from dropsde.registry import DATA, load
from dropsde.scenario.data import Data

MAX_FILE_BYTES = 2**32


@dataclass(frozen=True, eq=False)
class DataSet:
    """Arrays as read from disk, before any split."""

    @cached_property
    def checksum(self) -> str:
        """Of the values, so that moving or saving the file another way keeps stored cells valid."""
        digest = hashlib.sha256()
        for field in fields(self):
            if field.compare:
                digest.update(np.ascontiguousarray(getattr(self, field.name)).data)
        return digest.hexdigest()

    def describe(self) -> str:
        """Say in one sentence what was read."""
        raise NotImplementedError


def load_data(settings: Data) -> Any:
    return load(DATA[settings.kind].reader)(settings)


def until_changed(read: Callable[..., Any]) -> Callable[..., Any]:
    """Remember `read(files, *options)` for as long as the files stay as they are."""
    remembered = lru_cache(maxsize=4)(lambda stamps, *arguments: read(*arguments))

    @wraps(read)
    def read_if_changed(files: tuple[Path, ...], *options: Any) -> Any:
        stamps = tuple((status.st_mtime_ns, status.st_size) for status in map(Path.stat, files))
        return remembered(stamps, files, *options)

    return read_if_changed


def existing(path: str, key: str = "data.path") -> Path:
    if not Path(path).exists():
        raise InputError(f"{path} does not exist. Check {key}.")
    return Path(path)


def find_in(folder: Path, names: Iterable[str]) -> Path | None:
    """The first of `names` in the folder or up to two levels below it, in any letter case."""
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
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name} is over 4 GiB unpacked, the limit for a data file. Use a subset.")
