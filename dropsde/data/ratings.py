"""Reading ratings of items by users: MovieLens in any of its formats, or a user's own table."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from dropsde.data.columns import simplified
from dropsde.data.delimited import Delimited
from dropsde.data.download import Remote, fetch
from dropsde.data.source import DataSet, existing, find_in, read_text, until_changed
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
_FILE_NAMES = ("ratings.csv", "ratings.dat", "u.data", "ratings.csv.gz")
_ONE_PER_ROW = "Each row must hold one user, one item and one rating."
_HEADINGS = {
    "user": {"user", "userid", "uid", "customer", "customerid", "row"},
    "item": {"item", "itemid", "iid", "movie", "movieid", "film", "product", "productid", "column"},
    "rating": {"rating", "ratings", "score", "stars", "value"},
}


@dataclass(frozen=True, eq=False)
class RatingTable(DataSet):
    """The known entries of a matrix of users by items, whose size is `shape`.

    Users and items are numbered from 0 as they first appear, so their ids may be any text.
    """

    pairs: np.ndarray  # (rating, 2): the user and the item
    values: np.ndarray  # (rating,)
    shape: tuple[int, int]
    # The file's columns of users, items and ratings.
    names: tuple[str, ...] = field(default=tuple(_HEADINGS), compare=False)
    # The number of rows that were left out for a missing value.
    dropped: int = field(default=0, compare=False)
    # The number of rows that repeated an earlier row's user and item.
    merged: int = field(default=0, compare=False)

    def describe(self) -> str:
        user, item, rating = self.names
        dropped = f", and left out {self.dropped:,} with missing values" if self.dropped else ""
        merged = ""
        if self.merged:
            merged = f" Pairs that repeat, in {self.merged:,} more rows, have their mean rating."
        return (
            f"Read {len(self.values):,} ratings ({rating}) from {self.values.min():g} to "
            f"{self.values.max():g}, by {self.shape[0]:,} users ({user}) of {self.shape[1]:,} "
            f"items ({item}){dropped}.{merged}"
        )


def load_ratings(settings: Ratings) -> RatingTable:
    """Read ratings from a file, a MovieLens folder or zip, or a download."""
    path = fetch(MOVIELENS[settings.name]) if settings.name else existing(settings.path or "")
    if path.is_dir() and (path := find_in(path, _FILE_NAMES) or path).is_dir():
        problem = f"holds none of {', '.join(_FILE_NAMES)}."
        raise InputError(f"{path} {problem} Point data.path at the file of ratings.")
    # Cells that only split the rows differently share one reading.
    shared = {"test_fraction": 0, "train_limit": None, "center": False}
    return _read((path,), settings.model_copy(update=shared))


@until_changed
def _read(files: tuple[Path], settings: Ratings) -> RatingTable:
    """Read the one file, which has a user, an item and a rating in each row."""
    path, columns = files[0], settings.columns

    def is_header(row: list[str]) -> bool:
        names = set(map(simplified, row))
        return sum(bool(names & _headings(columns, role)) for role in _HEADINGS) >= 2

    table = Delimited(path, read_text(path, _FILE_NAMES), settings, 3, is_header)
    user, item, rating = positions = [_position(table, columns, role) for role in _HEADINGS]
    if len(set(positions)) < 3:
        raise InputError(f"{path}: one column is used twice. Check data.columns.")
    if not table.header and columns == RatingColumns() and _is_matrix(table.sample):
        raise InputError(f"{path} looks like a matrix. {_ONE_PER_ROW} Or set data.columns.")
    frame, dropped = table.read([rating], [user, item], ("",))
    pairs = np.stack([pd.factorize(frame[k].cat.codes)[0] for k in (user, item)], 1, dtype="i4")
    users, items = (pairs.max(0) + 1).tolist()
    values, names = np.array(frame[rating]), tuple(map(table.name, positions))
    if settings.header is None and values[0] == len(values) - 1 > values[1:].max(initial=5):
        problem = "this may count the ratings below. Pass it with data.skip, or set data.header."
        table.refuse(frame.index[0], problem)
    pairs, values = _one_for_each_pair(pairs, values, items)
    return RatingTable(pairs, values, (users, items), names, dropped, len(frame) - len(values))


def _one_for_each_pair(
    pairs: np.ndarray, values: np.ndarray, items: int
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the ratings of one user for one item, so that no entry is trained on and tested."""
    entries = pairs[:, 0].astype(np.int64) * items + pairs[:, 1]
    if np.diff(np.sort(entries)).all():
        return pairs, values
    numbers = pd.factorize(entries)[0]
    first_rows = np.unique(numbers, return_index=True)[1]
    return pairs[first_rows], np.bincount(numbers, values) / np.bincount(numbers)


def _headings(columns: RatingColumns, role: str) -> set[str]:
    """Return the simplified names that the column of the users, items or ratings may have."""
    column = getattr(columns, role)
    return {simplified(column)} if isinstance(column, str) else _HEADINGS[role]


def _position(table: Delimited, columns: RatingColumns, role: str) -> int:
    """Find the column of a `role`: as the scenario says, by the header, or by position."""
    key = f"data.columns.{role}"
    if (column := getattr(columns, role)) is not None:
        return table.position(column, key)
    if not table.header:
        return table.position(list(_HEADINGS).index(role) + 1, key)
    matches = [k for k, name in enumerate(table.header) if simplified(name) in _HEADINGS[role]]
    if len(matches) != 1:
        problem = f"cannot tell the {role} column among {', '.join(table.header)[:200]}."
        raise InputError(f"{table.path}: {problem} Name it in {key}. {_ONE_PER_ROW}")
    return matches[0]


def _is_matrix(rows: list[list[str]]) -> bool:
    """Tell whether rows without a header are those of a matrix, and not one rating each.

    They are if the second column holds fractions, which no item's id is, or if all the columns from
    there on hold similar values.
    """
    width = min([20, *map(len, rows)])
    texts = pd.DataFrame([[field.replace(",", ".") for field in row[1:width]] for row in rows])
    values = texts.apply(pd.to_numeric, errors="coerce").astype(float).clip(-1e99, 1e99)
    if values.empty or values[0].isna().all():
        return False
    alike = values.median().max() <= values.max().min() and values.count().gt(0).sum() > 2
    return bool(alike or (values[0] % 1 > 0).any())
