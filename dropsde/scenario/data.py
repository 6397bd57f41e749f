"""Where examples come from."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field, StrictInt

from dropsde.scenario.settings import Count, Family, Number, Settings

FilePath = Annotated[
    str, Field(min_length=1), AfterValidator(lambda path: str(Path(path).expanduser().absolute()))
]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
# A name from the header, or a position counted from 1.
Column = StrictInt | str


class Data(Family):
    kinds: ClassVar[dict[str, str]] = {
        "ratings": "dropsde.scenario.data:Ratings",
    }
    # The function that reads these settings' files, as "module:name".
    reader: ClassVar[str]

    path: FilePath | None = None
    train_limit: Count | None = None


class DelimitedData(Data):
    """One file of rows, from which each replica holds out its own random test set."""

    test_fraction: Fraction = 0.1
    decimal: Literal["auto", "point", "comma"] = "auto"

    def split_sizes(self, rows: int) -> tuple[int, int]:
        """The numbers of training and of test examples."""
        held_out = (
            min(rows - 1, max(1, round(self.test_fraction * rows))) if self.test_fraction else 0
        )
        return min(rows - held_out, self.train_limit or rows), held_out


class RatingColumns(Settings):
    user: Column | None = None
    item: Column | None = None
    rating: Column | None = None


class Ratings(DelimitedData):
    reader = "dropsde.data.ratings:load_ratings"
    alternatives = ("path", "name")

    name: Literal["ml-latest-small", "ml-100k", "ml-1m", "ml-10m"] | None = None
    columns: RatingColumns = RatingColumns()
    center: bool = True
