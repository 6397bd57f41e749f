"""The places where a noise may act, and the words by which `noise.at` picks them.

Each word is a function here. It gets all the places that an objective offers, and returns those
that it means.
"""

import math
from dataclasses import dataclass
from typing import Literal

from dropsde.scenario.noise import DROPOUT, GRADIENT

UNITS, INPUTS, LABELS, READOUT = "units", "inputs", "labels", "readout"


@dataclass(frozen=True)
class Place:
    """A tensor at which a noise may act. `shape` is for one example of one path."""

    name: str
    shape: tuple[int, ...]
    role: Literal["hidden", "layer", "inputs", "weights", "labels", "dropout", "gradient"] = "layer"
    # Why no noise can act here, if none can.
    objection: str = ""
    # Of a module's own dropout: the shape of torch's mask, what a unit is there, and its own p.
    entries: tuple[int, ...] = ()
    unit: str = ""
    p: float = 0.0
    # Whether the number of entries depends on the batch's values, as for packed sequences.
    varies: bool = False
    # Whether the tensor has a part for each example, which a dropout on weights does not.
    has_examples: bool = True
    # Whether `shape` has been made that of the entries, in place of that of the units.
    by_entry: bool = False

    @property
    def width(self) -> int:
        """The number of values in one mask for this place."""
        return math.prod(self.shape)

    @property
    def is_shared(self) -> bool:
        """Whether all examples of a batch have the same tensor here, and so the same noise."""
        return self.role in ("weights", GRADIENT)

    def __str__(self) -> str:
        if self.unit:
            units = f"{self.width} {self.unit}{'s' * (self.width > 1)}"
            return f"{self.name} ({units}, p {self.p:g})"
        return f"{self.name} ({' x '.join(map(str, self.shape)) or 1})"


def of_weights(name: str) -> str:
    """Return the name of the place for the tensor of weights with this name."""
    return f"weights:{name}"


def of_dropout(path: str) -> str:
    """Return the name of the place for the dropout at this path in a module."""
    return f"{DROPOUT}:{path}"


def dropout(offered: list[Place]) -> list[Place]:
    """Pick all of a module's own dropouts."""
    return [place for place in offered if place.role == "dropout"]


def units(offered: list[Place]) -> list[Place]:
    """Pick the units that the last, linear map of the model reads."""
    return [place for place in offered if place.name == UNITS]


def hidden(offered: list[Place]) -> list[Place]:
    """Pick the activations of every hidden layer."""
    return [place for place in offered if place.role == "hidden"]


def inputs(offered: list[Place]) -> list[Place]:
    """Pick the model's inputs."""
    return [place for place in offered if place.role == "inputs"]


def weights(offered: list[Place]) -> list[Place]:
    """Pick the matrices and filters, as DropConnect does, or all weights if there are none."""
    tensors = [place for place in offered if place.role == "weights"]
    return [place for place in tensors if len(place.shape) > 1] or tensors


def gradient(offered: list[Place]) -> list[Place]:
    """Pick the gradient in all the weights, as the optimizer gets it."""
    return [place for place in offered if place.role == GRADIENT]


def labels(offered: list[Place]) -> list[Place]:
    """Pick the targets."""
    return [place for place in offered if place.role == "labels"]
