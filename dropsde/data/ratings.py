"""Ratings: every MovieLens layout, and a user's own table."""

import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NoReturn

import numpy as np
import pandas as pd

from dropsde.data.delimited import Delimited, simplified
from dropsde.data.download import Remote, fetch
from dropsde.data.source import DataSet, existing, find_in, refuse_if_huge, until_changed
from dropsde.errors import InputError
from dropsde.scenario.data import RatingColumns, Ratings

_CHECKSUMS = {
    "ml-latest-small": "sha256:696d65a3dfceac7c45750ad32df2c259311949efec81f0f144fdfb91ebc9e436",
    "ml-100k": "sha256:50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229",
    "ml-1m": "sha256:a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20",
    "ml-10m": "md5:ce571fd55effeba0271552578f2648bd",
}
MOVIELENS = {
    name: Remote(f"https://files.grouplens.org/datasets/movielens/{name}.zip", checksum)
    for name, checksum in _CHECKSUMS.items()
}
_FILE_NAMES = ("ratings.csv", "ratings.dat", "u.data")
_HEADINGS = {
    "user": {"user", "userid", "uid", "customer", "customerid", "row"},
    "item": {"item", "itemid", "iid", "movie", "movieid", "film", "product", "productid", "column"},
    "rating": {"rating", "ratings", "score", "stars", "value"},
}


@dataclass(frozen=True, eq=False)
class RatingTable(DataSet):
    """Users and items are numbered as they first appear, so their ids may be any text."""

    pairs: np.ndarray  # (rating, 2)
    values: np.ndarray
    shape: tuple[int, int]
    # The file's columns of users, items and ratings.
    names: tuple[str, ...] = field(default=tuple(_HEADINGS), compare=False)

    def describe(self) -> str:
        user, item, rating = self.names
        return (
            f"Read {len(self.values):,} ratings ({rating}) from {self.values.min():g} to "
            f"{self.values.max():g}, by {self.shape[0]:,} users ({user}) of {self.shape[1]:,} "
            f"items ({item})."
        )


def load_ratings(settings: Ratings) -> RatingTable:
    path = fetch(MOVIELENS[settings.name]) if settings.name else existing(settings.path or "")
    if path.is_dir():
        path = find_in(path, _FILE_NAMES) or _refuse_contents(path)
    return _read((path,), settings.columns, settings.decimal)


@until_changed
def _read(files: tuple[Path], columns: RatingColumns, decimal: str) -> RatingTable:
    def is_header(row: list[str]) -> bool:
        names = set(map(simplified, row))
        return sum(bool(names & _headings(columns, role)) for role in _HEADINGS) >= 2

    table = Delimited(*_contents(files[0]), fewest=3, is_header=is_header)
    positions = [_position(table, columns, role) for role in _HEADINGS]
    if len(set(positions)) < 3:
        raise InputError(f"{table.source}: one column is used twice. Check data.columns.")
    users, items, ratings = table.read(positions)
    pairs = np.empty((len(users), 2), np.int32)
    for side, ids in enumerate((users, items)):
        pairs[:, side] = pd.factorize(ids.cat.codes)[0]
    rows, others = (pairs.max(0) + 1).tolist()
    names = tuple(map(table.name, positions))
    return RatingTable(pairs, table.numbers([ratings], decimal)[0], (rows, others), names)


def _headings(columns: RatingColumns, role: str) -> set[str]:
    given = getattr(columns, role)
    return {simplified(given)} if isinstance(given, str) else _HEADINGS[role]


def _position(table: Delimited, columns: RatingColumns, role: str) -> int:
    key = f"data.columns.{role}"
    if (given := getattr(columns, role)) is not None:
        return table.position(given, key)
    if table.header is None:
        return list(_HEADINGS).index(role)
    matches = [name for name in table.header if simplified(name) in _HEADINGS[role]]
    if len(matches) != 1:
        problem = f"cannot tell the {role} column among {', '.join(table.header)}."
        raise InputError(f"{table.source}: {problem} Name it in {key}.")
    return table.position(matches[0], key)


def _contents(path: Path) -> tuple[bytes, str]:
    """The table's bytes and its name in messages. An archive is never unpacked to disk."""
    if path.suffix.lower() != ".zip":
        refuse_if_huge(path, path.stat().st_size)
        return path.read_bytes(), str(path)
    try:
        with zipfile.ZipFile(path) as archive:
            files = [
                each
                for each in archive.infolist()
                if not each.is_dir() and "__MACOSX" not in each.filename
            ]
            named = [
                each for each in files if PurePosixPath(each.filename).name.lower() in _FILE_NAMES
            ]
            member, *others = named or files or _refuse_contents(path)
            if others:
                _refuse_contents(path)
            refuse_if_huge(f"{path}: {member.filename}", member.file_size)
            with archive.open(member) as file:
                return file.read(member.file_size), f"{path}: {member.filename}"
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError, OSError):
        raise InputError(
            f"{path} is damaged, encrypted or unreadable. Get the file again."
        ) from None


def _refuse_contents(path: Path) -> NoReturn:
    problem = f"does not hold exactly one of {', '.join(_FILE_NAMES)}."
    raise InputError(f"{path} {problem} Point data.path at the file of ratings.")
