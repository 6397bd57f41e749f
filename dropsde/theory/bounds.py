"""Generalization bounds, each with how far it can be trusted. R is free of the variance."""

import math
from dataclasses import dataclass
from typing import Literal

Standing = Literal["valid", "up to constants", "as stated, known to fail"]


@dataclass(frozen=True)
class Bound:
    """`hypotheses` says which of them hold: None where that cannot be told."""

    name: str
    standing: Standing
    terms: dict[str, float]
    hypotheses: dict[str, bool | None]

    @property
    def value(self) -> float:
        """The sum of the terms, with any unknown constants taken as 1."""
        return sum(self.terms.values())


def completion_bound(
    *,
    regularizer: float,
    width: int,
    examples: int,
    shape: tuple[int, int],
    largest_row_norm: float,
    least_frequency: float,
    target_norm: float | None = None,
    delta: float = 0.05,
) -> Bound:
    """Theorem 1 of Arora, Bartlett, Mianjy and Srebro, with the constants that its proof gives.

    `least_frequency` is the least p_i q_j, and `target_norm` the target's spectral norm.
    """
    longer, scale = max(shape), 1 + largest_row_norm**2
    capacity = 2 * width * regularizer * longer * math.log(longer)
    needed_frequency = math.log(longer) / (examples * math.sqrt(math.prod(shape)))
    return Bound(
        "Theorem 1",
        "up to constants",
        {
            "complexity": scale * math.sqrt(capacity / examples),
            "confidence": scale**2 * _confidence(examples, delta),
        },
        {
            "the target's spectral norm is at most 1": None
            if target_norm is None
            else target_norm <= 1 + 1e-6,
            "every entry is sampled often enough": least_frequency >= needed_frequency,
        },
    )


def _confidence(examples: int, delta: float) -> float:
    return math.sqrt(math.log(2 / delta) / (2 * examples))
