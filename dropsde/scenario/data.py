"""Where examples come from."""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from dropsde.errors import ScenarioError
from dropsde.registry import DATA
from dropsde.scenario.objects import Array
from dropsde.scenario.settings import Count, Family, Fraction, Settings, Whole

FilePath = Annotated[
    str, Field(min_length=1), AfterValidator(lambda path: str(Path(path).expanduser().absolute()))
]
# A name from the header, or a position counted from 1.
Column = StrictInt | str
Columns = Annotated[
    tuple[Column, ...],
    Field(min_length=1),
    BeforeValidator(lambda given: [given] if isinstance(given, int | str) else given),
]
_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " ", "bar": "|"}


def _as_separator(given: str) -> str:
    separator = _SEPARATORS.get(given.lower(), given)
    if not re.fullmatch(r"::|[\t -~]", separator) or re.match(r'[\w".+-]', separator):
        raise ScenarioError("needs comma, semicolon, tab, space, bar, '::' or one other symbol.")
    return separator


Separator = Annotated[str, AfterValidator(_as_separator)]


class Data(Family):
    kinds = DATA
    # The keys that only say where a file is or how it is laid out. The checksum stands for them.
    layout_keys: ClassVar[tuple[str, ...]] = (
        "path",
        "name",
        "columns",
        "decimal",
        "separator",
        "header",
        "skip",
        "missing",
    )

    train_limit: Count | None = None


class SplitData(Data):
    """One set of rows, from which each replica holds out its own random test set."""

    test_fraction: Fraction = 0.1

    def split_sizes(self, rows: int) -> tuple[int, int]:
        """The numbers of training and of test examples."""
        held_out = (
            min(rows - 1, max(1, round(self.test_fraction * rows))) if self.test_fraction else 0
        )
        return min(rows - held_out, self.train_limit or rows), held_out


class DelimitedData(SplitData):
    decimal: Literal["auto", "point", "comma"] = "auto"
    # Left out, these three are found from the file's first lines.
    separator: Separator | None = None
    header: bool | None = None
    skip: Annotated[Whole, Field(ge=0, le=10**9)] | None = None
    missing: Literal["refuse", "drop"] = "refuse"


class RatingColumns(Settings):
    user: Column | None = None
    item: Column | None = None
    rating: Column | None = None


class Ratings(DelimitedData):
    alternatives = ("path", "name")

    path: FilePath | None = None
    name: Literal["ml-latest-small", "ml-100k", "ml-1m", "ml-10m"] | None = None
    columns: RatingColumns = RatingColumns()
    center: bool = True


class Table(DelimitedData):
    path: FilePath
    # Left out: the last column is the target, and all others are inputs.
    target: Columns | None = None
    inputs: Columns | None = None
    standardize: bool = True


class Arrays(SplitData):
    """From Python: `x` and `y` are arrays or tensors with a row per example."""

    x: Array
    y: Array
    standardize: bool = False


class Images(Data):
    path: FilePath | None = None
    test_limit: Count | None = None


class Idx(Images):
    """Images in the IDX files of MNIST and Fashion-MNIST."""


class Cifar(Images):
    """Images in the batches of CIFAR-10."""
