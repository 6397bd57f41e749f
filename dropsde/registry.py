"""The tables in which generic code looks up the kinds of each part. `catalog` fills them.

Code is entered by a name such as "dropsde.models.sparse:objective", and is imported only when
`load` asks for it. So naming one kind never loads the libraries of another.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any


def load(name: str) -> Any:
    """Import and return the object that is named as "module:attribute"."""
    return resolve_name(name)


@dataclass(frozen=True)
class ModelKind:
    """Everything that belongs to one value of `model.kind`."""

    # The class that reads the scenario's `model` block.
    settings: str
    # The function (cell, replicas, sample) that builds the objective.
    objective: str
    # The fused engines, by the type of their device.
    kernels: Mapping[str, str] = field(default_factory=dict)
    # The function that makes the experiment which measures the rate of regularization.
    rate_experiment: str | None = None
    # The class of the theory that predicts a whole run.
    prediction: str | None = None
    # Keys of `FIGURES`. A figure that any model lists is drawn only for the models that list it.
    figures: tuple[str, ...] = ()


@dataclass(frozen=True)
class DataKind:
    """Everything that belongs to one value of `data.kind`."""

    # The class that reads the scenario's `data` block.
    settings: str
    # The function that reads the data set, given those settings.
    reader: str
    # The function (cell, replicas) that makes the training and test examples.
    sample: str


@dataclass(frozen=True)
class CriterionKind:
    """Everything that belongs to one value of `criterion.kind`."""

    # The subclass of `objectives.criteria.Loss` that computes it.
    loss: str
    # The class that reads the scenario's `criterion` block. The default takes no further keys.
    settings: str = "dropsde.scenario.criterion:Criterion"


@dataclass(frozen=True)
class BaselineKind:
    """A run that can go beside each cell, for comparison."""

    # The function that makes the baseline's job from a cell.
    job: str
    # The style of its lines, as matplotlib takes it.
    dashes: Any = "solid"
    # The baselines without which it cannot be read. A scenario that asks for it gets them too.
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class FigureKind:
    """One figure of the report."""

    # The function that draws it. Its docstring is the caption.
    draw: str
    # For a figure that moves: the functions that make its GIF, and its frames for the report.
    animation: str | None = None
    motion: str | None = None


class Registry(Mapping[str, Any]):
    """A table of parts that are a single class or function each. A look-up imports it."""

    def __init__(self) -> None:
        self.entries: dict[str, str] = {}

    def add(self, package: str, /, **entries: str) -> None:
        """Add entries that are written relative to a package or a module of dropsde."""
        self.entries |= {name: f"dropsde.{package}{entry}" for name, entry in entries.items()}

    def __getitem__(self, name: str) -> Any:
        return load(self.entries[name])

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


class SettingsClasses(Mapping[str, Any]):
    """A view of a table of records that gives each kind's class of settings."""

    def __init__(self, records: Mapping[str, ModelKind | DataKind | CriterionKind]) -> None:
        self.records = records

    def __getitem__(self, kind: str) -> Any:
        return load(self.records[kind].settings)

    def __contains__(self, kind: object) -> bool:
        return kind in self.records

    def __iter__(self) -> Iterator[str]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)


MODELS: dict[str, ModelKind] = {}
DATA: dict[str, DataKind] = {}
CRITERIA: dict[str, CriterionKind] = {}
BASELINES: dict[str, BaselineKind] = {}
# In the order of the report, by the name of the figure's file.
FIGURES: dict[str, FigureKind] = {}

# The class that reads each block of a scenario, by the block's `kind`.
MODEL_SETTINGS, DATA_SETTINGS = SettingsClasses(MODELS), SettingsClasses(DATA)
CRITERION_SETTINGS = SettingsClasses(CRITERIA)
NOISES, DYNAMICS = Registry(), Registry()
# By the word in a scenario that asks for them. Flows have methods, and descent has optimizers.
PLACES, METHODS, OPTIMIZERS, ENGINES, ANALYSES = (Registry() for _ in range(5))


def figures_for(model_kinds: Iterable[str]) -> dict[str, FigureKind]:
    """Return the figures that every model has and those of these models, in the report's order."""
    special = {name for model in MODELS.values() for name in model.figures}
    wanted = {name for kind in model_kinds for name in MODELS[kind].figures}
    return {name: figure for name, figure in FIGURES.items() if name not in special - wanted}
