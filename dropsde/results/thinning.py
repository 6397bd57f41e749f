"""Sampling a sweep that is too large to check or to draw whole."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def spread_over(items: Sequence[T], most: int) -> list[T]:
    """At most `most` of the items, evenly spaced, with both ends among them."""
    if not items:
        return []
    return [items[k] for k in np.unique(np.linspace(0, len(items) - 1, most).round().astype(int))]
