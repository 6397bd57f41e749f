"""The places where noise may act, and the words by which a scenario picks them.

A word's function gets all the places that an objective offers, and returns those that it means.
"""

import math
from dataclasses import dataclass
from typing import Literal

UNITS, INPUTS, LABELS = "units", "inputs", "labels"


@dataclass(frozen=True)
class Place:
    """One tensor of the forward pass. `shape` is its shape for one example of one path."""

    name: str
    shape: tuple[int, ...]
    role: Literal["hidden", "layer", "inputs", "weights", "labels"] = "layer"
    # Why no noise can act here, if none can.
    objection: str = ""

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.name} ({' x '.join(map(str, self.shape)) or 1})"


def of_weights(name: str) -> str:
    """Return the name of the place that a tensor of weights is."""
    return f"weights:{name}"


def units(offered: list[Place]) -> list[Place]:
    """Pick the units that the last, linear map of the model reads."""
    return [place for place in offered if place.name == UNITS]


def hidden(offered: list[Place]) -> list[Place]:
    """Pick the activations of every hidden layer."""
    return [place for place in offered if place.role == "hidden"]


def inputs(offered: list[Place]) -> list[Place]:
    return [place for place in offered if place.role == "inputs"]


def weights(offered: list[Place]) -> list[Place]:
    """Pick the matrices and filters, as DropConnect does, or all weights if there are none."""
    tensors = [place for place in offered if place.role == "weights"]
    return [place for place in tensors if len(place.shape) > 1] or tensors


def labels(offered: list[Place]) -> list[Place]:
    return [place for place in offered if place.role == "labels"]
