"""A whole experiment: the cells of a sweep, with their replicas, baselines and analyses."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationError, field_validator

from dropsde.errors import ScenarioError, printable, suggest
from dropsde.registry import ANALYSES, BASELINES
from dropsde.scenario import yaml_text
from dropsde.scenario.cell import Cell
from dropsde.scenario.objects import NamedObject, objects_in, plain
from dropsde.scenario.overrides import overridden
from dropsde.scenario.paths import absolute, map_paths, names_file, short_names
from dropsde.scenario.settings import Block, Whole, accepts, explained, leaves, merged, read_word
from dropsde.scenario.sweep import Axis, Index, Label, Sweep, as_text
from dropsde.scenario.yaml_text import KeyLocations

_BLOCKS = ("model", "data", "criterion", "noise", "extra_noise", "dynamics")


def _words(options: Collection[str]) -> BeforeValidator:
    """Return a validator for one word or a list of words from the options."""

    def read(words: object) -> object:
        words = [words] if isinstance(words, str) else words
        if not isinstance(words, list | tuple):
            raise ScenarioError(f"needs a list from: {', '.join(options)}. Write [] for none.")
        return tuple(dict.fromkeys(read_word(word, tuple(options)) for word in words))

    return BeforeValidator(read)


class Scenario(Cell):
    """A validated scenario. It takes the keys of a scenario file, with dicts for its blocks."""

    replicas: Annotated[Whole, Field(ge=1, le=10**6)] = 8
    """The independent repeats of each cell, from which the error bars come."""
    baselines: Annotated[tuple[str, ...], _words(BASELINES)] = ("noiseless", "averaged")
    """What is computed beside each run, from the same start."""
    analyses: Annotated[tuple[str, ...], _words(ANALYSES)] = tuple(ANALYSES)
    """The checks and findings to compute. By default, all that apply."""
    sweep: dict[str, tuple[Any, ...] | Block] = Field(default_factory=dict)
    """A list or a range of values for each dotted key. Each combination is a cell."""
    cases: dict[str, Block] = Field(default_factory=dict)
    """Named sets of overrides, which form one more axis of the sweep."""

    _axes: tuple[Axis, ...] = PrivateAttr()
    _cells: dict[Index, Cell] = PrivateAttr()
    # The blocks as they were typed, if only the cases or the sweep make them valid.
    _incomplete: Block = PrivateAttr()
    # What the cells were made from, by which a later change is noticed.
    _expanded_from: Block = PrivateAttr()
    _locations: KeyLocations = PrivateAttr(default_factory=KeyLocations)

    def __init__(self, /, **document: Any) -> None:
        document = map_paths(plain(document), absolute)
        with explained():
            self.refuse_unknown_keys(document)
            sweep = Sweep.of(document)
            axes, cells = sweep.expand(_cell_keys(document))
            base, incomplete = _with_swept_keys(document, sweep), {}
            try:
                Cell.model_validate(_cell_keys(base))
            except ValidationError:
                if not sweep.cases and not any("." not in key for key in sweep.sweep):
                    raise
                # Only the cases complete it. The first cell stands in, but is never written out.
                incomplete = {key: document.get(key) for key in _BLOCKS}
                first = next(iter(cells.values()))
                base |= {key: getattr(first, key) for key in _BLOCKS}
            super().__init__(**base | {"sweep": sweep.as_typed(), "cases": sweep.cases})
        self._axes = tuple(map(_labelled_by_name, axes))
        self._cells, self._incomplete = cells, incomplete
        self._expanded_from = self._document()

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The dimensions of the results: one for each swept key, and then one for the cases."""
        return self._axes

    @property
    def coordinates(self) -> tuple[Axis, ...]:
        """The axes, each followed by the keys that move with it."""
        return tuple(coordinate for axis in self.axes for coordinate in axis.coordinates)

    def labels_at(self, at: Index) -> dict[Axis, Label]:
        """Return a cell's label on each of the `coordinates`."""
        return {
            coordinate: coordinate.labels[position]
            for axis, position in zip(self.axes, at, strict=True)
            for coordinate in axis.coordinates
        }

    @property
    def cells(self) -> Mapping[Index, Cell]:
        """The settings at each position along the axes."""
        return self._cells

    def name_of(self, at: Index) -> str:
        """Return a cell's name for messages, such as "gamma=0.1, sigma=0.5"."""
        return ", ".join(
            f"{axis.name}={label:g}"
            if isinstance(label, float)
            else f"{axis.name}={as_text(label)}"
            for axis, label in self.labels_at(at).items()
        )

    def index_of(self, labels: Mapping[str, Any]) -> Index:
        """Find the cell with these labels. An axis of length 1 may be left out."""
        names = [axis.name for axis in self.axes]
        leaders = {other.name: axis.name for axis in self.axes for other in axis.companions}
        for name in labels.keys() & leaders.keys():
            raise ScenarioError(f"moves with {leaders[name]}. Name the cell by that alone.", name)
        for name in labels.keys() - set(names):
            raise ScenarioError(f"is not an axis. {suggest(name, names)}", name)
        at = []
        for axis in self.axes:
            label = labels.get(axis.name, axis.labels[0] if len(axis.labels) == 1 else None)
            position = axis.position_of(label)
            if position is None or (label is None and axis.name not in labels):
                raise ScenarioError(f"needs one of {', '.join(map(str, axis.labels))}.", axis.name)
            at.append(position)
        return tuple(at)

    def override(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with dotted keys set, as `--set` sets them."""
        changed = type(self)(**overridden(self._document(), changes))
        changed._locations = KeyLocations(files=self._locations.files)
        return changed

    def revalidated(self) -> Self:
        """Return itself, unless its cells are out of date.

        That follows from `model_copy`, an edit of `sweep`, or a change in what given code reads.
        """
        document = _map_objects(self._document(), NamedObject.up_to_date)
        if document == self._expanded_from:
            return self
        fresh = type(self)(**document)
        fresh._locations = KeyLocations(files=self._locations.files)
        return fresh

    def was_read_from(self, path: Path) -> bool:
        """Tell whether this scenario, or the one that it overrides, came from that file."""
        return path.exists() and any(
            file.exists() and path.samefile(file) for file in self._locations.files
        )

    def given_objects(self) -> list[NamedObject]:
        """Return the modules, functions and arrays that were given from Python."""
        return list(objects_in(self._document()))

    def locating_errors(self) -> AbstractContextManager[None]:
        """Within this, an error about a key gains the file and line that the key came from."""
        return self._locations.locating_errors()

    def to_yaml(self) -> str:
        """Return the scenario as text, with every default and range written out."""
        return yaml_text.write(_map_objects(self._document(), str))

    @field_validator("baselines")
    @classmethod
    def _add_needed_baselines(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        needed = (other for name in names for other in BASELINES[name].needs)
        return tuple(dict.fromkeys([*(other for other in needed if other not in names), *names]))

    def _document(self) -> Block:
        """Return the plain dicts from which this scenario can be built again."""
        # A null inside a case or a sweep is an override, and stays.
        grid = {"sweep": self.sweep, "cases": self.cases}
        document = self.model_dump(exclude_none=True, warnings=False) | self._incomplete | grid
        return plain({key: value for key, value in document.items() if value is not None})


def _map_objects(value: Any, change: Callable[[NamedObject], str]) -> Any:
    """Return nested lists and dicts with `change` applied to each Python object in them."""
    if isinstance(value, dict):
        return {key: _map_objects(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_objects(item, change) for item in value]
    return change(value) if isinstance(value, NamedObject) else value


def _labelled_by_name(axis: Axis) -> Axis:
    """Label a sweep over files by their names, since labels go into figures and tables."""
    names = short_names(str(label) for label in axis.labels if names_file(axis.key, label))
    labels = tuple(printable(names[label]) if label in names else label for label in axis.labels)
    return replace(axis, labels=labels, companions=tuple(map(_labelled_by_name, axis.companions)))


def _cell_keys(document: Block) -> Block:
    """Return a scenario's keys without those that belong to no single cell, such as `sweep`."""
    return {key: value for key, value in document.items() if key in Cell.model_fields}


def _with_swept_keys(document: Block, axes: Sweep) -> Block:
    """Fill in what only the sweep gives, so that nobody has to type it twice."""
    for key, values in axes.sweep.items():
        if "." in key and accepts(Cell, document, key) and key not in leaves(document):
            document = merged(Cell, document, {key: values[0]})
    return document
