"""A whole experiment: a grid of cells, with its replicas, baselines and analyses."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr

from dropsde.errors import ScenarioError
from dropsde.scenario import yaml_text
from dropsde.scenario.cell import Cell
from dropsde.scenario.explain import explained
from dropsde.scenario.grid import Axis, Grid, Index, is_range
from dropsde.scenario.origin import Origin
from dropsde.scenario.overrides import accepts, leaves, merged
from dropsde.scenario.settings import Block, Whole, read_word

BASELINES = ("noiseless", "averaged")
ANALYSES = ("early_stopping", "noise", "torchsde")


def _words(options: tuple[str, ...]) -> BeforeValidator:
    def read(words: object) -> object:
        words = [words] if isinstance(words, str) else words
        if not isinstance(words, list | tuple):
            raise ScenarioError(f"needs a list from: {', '.join(options)}. Write [] for none.")
        return tuple(dict.fromkeys(read_word(word, options) for word in words))

    return BeforeValidator(read)


class Scenario(Cell):
    """A validated scenario. It takes the keys of a scenario file, with dicts for its blocks."""

    replicas: Annotated[Whole, Field(ge=1, le=10**6)] = 8
    baselines: Annotated[tuple[str, ...], _words(BASELINES)] = ("noiseless", "averaged")
    analyses: Annotated[tuple[str, ...], _words(ANALYSES)] = ANALYSES
    sweep: dict[str, tuple[Any, ...]] = Field(default_factory=dict)
    cases: dict[str, Block] = Field(default_factory=dict)

    _axes: tuple[Axis, ...] = PrivateAttr()
    _cells: dict[Index, Cell] = PrivateAttr()
    _origin: Origin = PrivateAttr(default_factory=Origin)

    def __init__(self, /, **document: Any) -> None:
        document = plain(document)
        with explained():
            self.refuse_unknown_keys(document)
            grid = _grid(document)
            axes, cells = grid.expand(_cell_keys(document))
            super().__init__(**_completed(document, grid) | dict(grid))
        self._axes, self._cells = axes, cells

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self._axes

    @property
    def cells(self) -> Mapping[Index, Cell]:
        """The settings at each position along the axes."""
        return self._cells

    def name_of(self, at: Index) -> str:
        """A cell as it is named in messages: gamma=0.1, sigma=0.5."""
        labels = (axis.labels[position] for axis, position in zip(self.axes, at, strict=True))
        return ", ".join(
            f"{axis.name}={label:g}" if isinstance(label, float) else f"{axis.name}={label}"
            for axis, label in zip(self.axes, labels, strict=True)
        )

    def override(self, changes: Mapping[str, Any]) -> Self:
        """A copy with dotted keys set, as `--set` sets them."""
        return type(self)(**overridden(self.model_dump(exclude_none=True), changes))

    def locating_errors(self) -> AbstractContextManager[None]:
        """Within this, an error about a key gains the file and line that the key came from."""
        return self._origin.locating_errors()

    def to_yaml(self) -> str:
        """The scenario with every default and range written out."""
        document = self.model_dump(mode="json", exclude_none=True)
        # A null inside a case or a sweep is an override, and stays.
        return yaml_text.write(document | plain({"sweep": self.sweep, "cases": self.cases}))


def overridden(document: Block, changes: Mapping[str, Any]) -> Block:
    """`document` with `changes` applied over its base, its cases and its sweep."""
    document = plain(document)
    for key, value in plain(dict(changes)).items():
        with explained():
            document = _set(document, key, value)
    return document


def _set(document: Block, key: str, value: Any) -> Block:
    section, _, rest = key.partition(".")
    if key in Scenario.model_fields.keys() - Cell.model_fields.keys():
        return document | {key: value}
    grid = _grid(document)
    sweep, cases = dict(grid.sweep), dict(grid.cases)
    if section == "sweep":
        return document | {"sweep": sweep | {rest: value}}
    if section == "cases":
        name, _, inner = rest.partition(".")
        case = cases.get(name, {}) | {inner: value} if inner else value
        return document | {"cases": cases | {name: case}}

    for swept, leaf in ({key: value} if key in sweep else leaves({key: value})).items():
        if swept in sweep:
            if isinstance(leaf, list) or is_range(leaf):
                return document | {"sweep": sweep | {swept: leaf}}
            sweep[swept] = (leaf,)
    # A case may lack the key, as it may lack a swept one. If all do, validation says so.
    takers = [name for name in cases if accepts(Cell, merged(Cell, document, cases[name]), key)]
    for name in takers:
        if any(typed.partition(".")[0] == section for typed in cases[name]):
            cases[name] = {k: v for k, v in cases[name].items() if k != key} | {key: value}
    if accepts(Cell, document, key) or not (takers or key in sweep):
        document = merged(Scenario, document, {key: value})
    return document | {"sweep": sweep, "cases": cases}


def _grid(document: Block) -> Grid:
    blocks = {key: document.get(key) for key in Grid.model_fields}
    return Grid.model_validate({k: {} if block is None else block for k, block in blocks.items()})


def _cell_keys(document: Block) -> Block:
    return {key: value for key, value in document.items() if key in Cell.model_fields}


def _completed(document: Block, grid: Grid) -> Block:
    """Fill in what only the cases or the sweep give, so that nobody has to type it twice."""
    first, _ = grid.at(
        _cell_keys(document), next(iter(grid.cases), None), dict.fromkeys(grid.sweep, 0)
    )
    document = {key: first[key] for key in ("model", "dynamics") if key in first} | document
    if document["model"] == first["model"] and "data" in first:
        document = {"data": first["data"]} | document
    for key, values in grid.sweep.items():
        if "." in key and accepts(Cell, document, key) and key not in leaves(document):
            document = merged(Scenario, document, {key: values[0]})
    return document


def plain(value: Any, path: str = "") -> Any:
    """Plain lists and dicts, with every key in lower case except the names of cases."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [plain(item, path) for item in value]
    if hasattr(value, "model_dump"):
        value = value.model_dump(exclude_none=True)
    if not isinstance(value, Mapping):
        return value
    block: Block = {}
    for typed, item in value.items():
        key = (
            str(typed)
            if path == "cases." or str(typed).startswith("cases.")
            else str(typed).lower()
        )
        if key in block:
            raise ScenarioError("is given twice. Remove one.", path + key)
        block[key] = plain(item, f"{path}{key}.")
    return block
