"""Tables of the kinds of each part. Generic code reads them, and `catalog` fills them."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Any


class Registry(Mapping[str, Any]):
    """Parts by name. An entry written as "module:attribute" is imported when it is first used,
    so that naming one kind never loads the libraries of another."""

    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}

    def add(self, package: str, /, **entries: str) -> None:
        """Add entries that are written relative to a package or a module of dropsde."""
        self.entries |= {name: f"dropsde.{package}{entry}" for name, entry in entries.items()}

    def __getitem__(self, name: str) -> Any:
        entry = self.entries[name]
        return resolve_name(entry) if isinstance(entry, str) else entry

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


# The class of each block of a scenario, by the block's `kind`.
MODELS, DATA, CRITERIA, NOISES, DYNAMICS = (Registry() for _ in range(5))
# By a model's kind: what builds its objective, probes its rate, and predicts its whole run.
OBJECTIVES, PROBES, PREDICTIONS = Registry(), Registry(), Registry()
# By a data set's kind: the function that reads it, and the one that makes examples of it.
READERS, SAMPLES = Registry(), Registry()
# By the word in a scenario that asks for them. Flows have methods, and descent has optimizers.
PLACES, METHODS, OPTIMIZERS, ENGINES, ANALYSES, BASELINES = (Registry() for _ in range(6))
# Fused engines by the type of their device, and then by a model's kind.
KERNELS = {"cpu": Registry(), "cuda": Registry()}
# Each baseline's line style, as matplotlib takes it.
DASHES: dict[str, Any] = {}
# Figures in the report's order, by the name of their file.
FIGURES = Registry()
# By a figure's name: what writes it as a GIF, and what gives its motion to the report's player.
ANIMATIONS, MOTIONS = Registry(), Registry()
# For a figure that only some kinds of model have: those kinds.
KINDS_SHOWN: dict[str, set[str]] = {}
