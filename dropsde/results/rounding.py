"""Numbers in words, with the digits that their errors support."""

import math
from typing import NamedTuple, Self

import numpy as np
import xarray as xr


class Estimate(NamedTuple):
    """A mean with the ends of its interval, which are NaN if it has none."""

    mean: float
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def at(cls, estimates: xr.Dataset, at: tuple[int, ...] = ()) -> Self:
        return cls(*(float(estimates[part].values[at]) for part in cls._fields))

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def value(self) -> str:
        return self._rounded(self.mean)

    @property
    def ends(self) -> str:
        return f"{self._rounded(self.low)} to {self._rounded(self.high)}"

    def __str__(self) -> str:
        """Write it as 0.81 (0.72 to 0.90)."""
        return f"{self.value} ({self.ends})" if self.low < self.high else self.value

    def times(self, factor: float, plus: float = 0) -> Self:
        mean, *ends = (factor * part + plus for part in self)
        return type(self)(mean, *sorted(ends))

    def beside(self, change: Self) -> str:
        """Write the value with the digits to show a paired change, which may be known better."""
        is_finer = change._error < self._error
        return (change.times(1, plus=self.mean - change.mean) if is_finer else self).value

    def as_percent(self) -> str:
        own = self.times(100)
        ends = own.ends.replace(" to", "% to")
        return f"{own.value}% ({ends}%)" if self.low < self.high else f"{own.value}%"

    @property
    def _error(self) -> float:
        return min(self.mean - self.low, self.high - self.mean)

    def _rounded(self, number: float) -> str:
        """Keep the error's first digit, and its second too if the first is below 3."""
        if not math.isfinite(number):
            return "-" if math.isnan(number) else f"{number}".replace("inf", "infinity")
        if abs(number) < 1e-9 * self._error < math.inf:  # Nothing but rounding is left of it.
            return "0"
        if not 1e-6 * abs(number) < self._error < math.inf or not number:
            return f"{number:.3g}"
        magnitude = math.floor(math.log10(abs(number)))
        digits = 1 + magnitude - math.floor(math.log10(self._error / 3))
        # The far ends of a lopsided interval keep their size, and need no more digits.
        if self.low > 0 and self.high > 3 * self.low:
            digits = 2 if number == self.mean else max(1, min(2, digits))
        if digits < 1:
            return f"{number:.1g}" if -5 < magnitude < 0 or magnitude < -4 else f"{number:.0f}"
        if not -5 < magnitude < 6:
            return f"{number:.{digits - 1}e}"
        places = digits - 1 - magnitude
        return f"{round(number, places):.{max(0, places)}f}"


def label_text(value: object) -> str:
    """Write a swept value as its user would have typed it."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 cell" and "2 cells"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def capitalised(text: str) -> str:
    """Begin with a capital, and unlike `str.capitalize` leave the other letters as they are."""
    return text[:1].upper() + text[1:]


def listed(words: list[str], most: int = 3) -> str:
    """Join words as in "a, b and c", and count those beyond the first few."""
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
