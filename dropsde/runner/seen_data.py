"""What earlier runs trained on, so that a run that goes on from them never tests on that.

Each finished cell stores a short note on its data, after the notes of the runs that it went on
from. Hashes of the rows are too many to store with each cell, so a results folder has one file of
them for each data set in those notes. A new run checks its data against all of the notes.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np

from dropsde.data.columns import simplified
from dropsde.data.leaks import RoundedHashes, row_hashes
from dropsde.data.rows import Rows
from dropsde.data.source import load_data, until_changed
from dropsde.errors import InputError, ScenarioError
from dropsde.files import read_arrays, write_arrays
from dropsde.scenario import Cell
from dropsde.scenario.data import RowData, SplitData

# What `data_note` says about one run's data. It is empty for data that is not split.
DataNote = dict[str, Any]


@dataclass(frozen=True, eq=False)
class TrainedRows:
    """Hashes of the rows of one table that a run may have trained on."""

    exact: np.ndarray
    rounded: RoundedHashes

    @classmethod
    def of(cls, rows: Rows) -> Self:
        count = len(rows.inputs) - rows.given_test
        examples = rows.inputs_by_name[:count], rows.targets[:count]
        rounded = RoundedHashes.of(_inputs_to_round(rows)[:count], rows.targets[:count])
        return cls(np.unique(row_hashes(*examples)), rounded)

    def write(self, path: Path) -> None:
        rounded = {"columns": self.rounded.columns, "rounded": self.rounded.hashes}
        write_arrays(path, {"hashes": self.exact} | rounded)


@dataclass(frozen=True)
class DataHistory:
    """The data of a run and of all those that it went on from."""

    # The oldest run comes first.
    notes: tuple[DataNote, ...] = ()
    # By the data's checksum. A table is left out if its hashes have been lost.
    rows: Mapping[str, TrainedRows] = field(default_factory=dict)

    @classmethod
    def read(cls, notes: Iterable[DataNote], folder: Path, last_cell: Cell) -> Self:
        """Join the notes with their hashes in `folder`, a results folder's cells/.

        Lost hashes are computed again if the data of `last_cell`, the latest run's, is unchanged.
        """
        notes = tuple(filter(None, notes))
        rows = {}
        for checksum in {note["checksum"] for note in notes if "columns" in note}:
            if stored := _stored_rows(_rows_file(folder, checksum)):
                rows[checksum] = stored
                continue
            with suppress(InputError):
                if last_cell.data and (table := load_data(last_cell.data)).checksum == checksum:
                    rows[checksum] = TrainedRows.of(table)
        return cls(notes, rows)

    def check(self, cell: Cell) -> None:
        """Raise an error if the cell would test on trained rows, or misread the trained weights."""
        if not isinstance(cell.data, SplitData):
            return
        note, data = data_note(cell), load_data(cell.data)
        if isinstance(data, Rows):
            _refuse_other_meanings(self.notes, note)
        for age, earlier in enumerate(reversed(self.notes)):
            run = "a run before that one" if age else "that run"
            if earlier["checksum"] == note["checksum"]:
                _refuse_other_split(earlier, note, run)
            elif not isinstance(data, Rows):
                raise ScenarioError(
                    f"the data is not as it was in {run}, or is in another order, so its users, "
                    "items or characters would get the weights of others. Give the same data.",
                    "start",
                )
            elif "columns" in earlier and (note["held_out"] or data.given_test):
                _refuse_old_rows(self.rows.get(earlier["checksum"]), data, run)


def data_note(cell: Cell) -> DataNote:
    """Describe a cell's data and how it is split, in values that JSON can hold."""
    settings = cell.data
    if not isinstance(settings, SplitData):
        return {}
    data = load_data(settings)
    held_out = 0 if getattr(settings, "has_test_set", False) else settings.test_fraction
    note: DataNote = {"checksum": data.checksum, "seed": cell.seed, "held_out": held_out}
    if isinstance(data, Rows):
        # The arrays of an npz file have names only in the scenario.
        inputs, targets = (getattr(settings, key, None) or () for key in ("inputs", "target"))
        note["columns"] = list(map(str, data.input_names or inputs))
        note["targets"] = list(map(str, data.target_names or targets))
        note["classes"] = list(data.class_names)
        if data.name_columns:
            note["names"] = {str(place): list(names) for place, names in data.name_columns}
    if context := getattr(settings, "context", None):
        note["context"] = context
    return note


def store_rows(cells: Iterable[Cell], histories: Iterable[DataHistory], folder: Path) -> None:
    """Store the hashes of the rows that these cells, or the runs before them, may train on."""
    for settings in {cell.data for cell in cells if isinstance(cell.data, RowData)}:
        table = load_data(settings)
        if not _stored_rows(path := _rows_file(folder, table.checksum)):
            TrainedRows.of(table).write(path)
    inherited = {checksum: rows for past in histories for checksum, rows in past.rows.items()}
    for checksum, rows in inherited.items():
        if not _stored_rows(path := _rows_file(folder, checksum)):
            rows.write(path)


def _rows_file(folder: Path, checksum: str) -> Path:
    return folder / f"rows-{checksum[:16]}.npz"


def _stored_rows(path: Path) -> TrainedRows | None:
    """Return None if the file is missing or damaged."""
    return _read_rows((path,)) if path.is_file() else None


@until_changed
def _read_rows(files: tuple[Path]) -> TrainedRows | None:
    arrays = read_arrays(files[0]) or {}
    if "rounded" not in arrays:
        return None
    return TrainedRows(arrays["hashes"], RoundedHashes(arrays["columns"], arrays["rounded"]))


def _refuse_other_split(earlier: DataNote, note: DataNote, run: str) -> None:
    """Refuse to hold out other examples of the same data than an earlier run did."""
    if not note["held_out"]:
        return
    if note["seed"] != earlier["seed"]:
        _refuse_leak("another seed splits the data anew", f"Set seed: {earlier['seed']}.")
    if note["held_out"] > earlier["held_out"]:
        remedy = f"Set data.test_fraction to at most {earlier['held_out']:g}."
        _refuse_leak(f"{run} held out fewer rows", remedy)
    if earlier.get("context") not in (None, note.get("context")):
        remedy = f"Set data.context to {earlier['context']}."
        _refuse_leak("another context cuts the text anew", remedy)


def _refuse_old_rows(trained: TrainedRows | None, rows: Rows, run: str) -> None:
    """Refuse a changed table if rows that an earlier run trained on could be tested on."""
    if trained is None:
        problem = "that folder no longer says which rows were trained on, and the data differs."
        raise ScenarioError(f"{problem} Run its scenario into it again.", "start")
    if copies := _copies_of(trained, rows):
        remedy = "Give the data as it was, or a test set of new rows."
        _refuse_leak(f"the data has changed, but still has {copies} of {run}", remedy)


@lru_cache(maxsize=4)  # Each job of a plan asks.
def _copies_of(trained: TrainedRows, rows: Rows) -> str:
    """Say in what form trained rows occur among those that may be tested on, if they do."""
    first = len(rows.inputs) - rows.given_test if rows.given_test else 0
    examples = rows.inputs_by_name[first:], rows.targets[first:]
    if np.isin(row_hashes(*examples), trained.exact).any():
        return "rows"
    copies = trained.rounded.copies_among(_inputs_to_round(rows)[first:], rows.targets[first:])
    return "rounded rows" if len(copies) else ""


def _inputs_to_round(rows: Rows) -> np.ndarray:
    """Return the inputs in the form in which rounded copies are sought."""
    return rows.compact_inputs if rows.name_columns else rows.inputs_by_name


def _refuse_leak(cause: str, remedy: str) -> NoReturn:
    raise ScenarioError(f"{cause}, so it would be tested on what it trained on. {remedy}", "start")


def _refuse_other_meanings(history: Sequence[DataNote], note: DataNote) -> None:
    """Refuse a table whose columns or classes would get the weights that others were trained to.

    Weights belong to positions. What a position means is told by the latest run that named it.
    """
    tables = [earlier for earlier in history if "columns" in earlier]
    if not tables or tables[-1]["checksum"] == note["checksum"]:
        return

    def latest(key: str) -> list[str]:
        return next((earlier[key] for earlier in reversed(tables) if earlier.get(key)), [])

    for key, setting in {"columns": "data.inputs", "targets": "data.target"}.items():
        if moved := _moved_column(latest(key), note[key]):
            raise ScenarioError(
                f"the columns are in another order than in that run, so '{moved}' would get the "
                f"weights of another. List them in {setting} as they were: {_first(latest(key))}.",
                "start",
            )
    before, now = tables[-1].get("names", {}), note.get("names", {})
    for place in sorted(before.keys() & now.keys()):
        if [*map(str.casefold, before[place])] != [*map(str.casefold, now[place])]:
            raise ScenarioError(
                f"{note['columns'][int(place)]} has the names {_first(now[place])}, but in that "
                f"run it had {_first(before[place])}, so one could get the weights of another. "
                "Give it the same names, or code it as columns of 0 and 1 yourself.",
                "start",
            )
    if not (classes := note["classes"]) or "classes" not in tables[-1]:
        return
    # A class that is added or lost at the end of the order moves no other.
    pairs = zip(trained := latest("classes"), classes, strict=False)
    if not trained or any(old.casefold() != new.casefold() for old, new in pairs):
        before = f"had {_first(trained)}" if trained else "had numbers as targets"
        raise ScenarioError(
            f"the classes are {_first(classes)}, in this order, but that run {before}, so a class "
            "could get the outputs of another. Spell them as they were, or give each row the "
            "number of its output, from 0.",
            "start",
        )


def _moved_column(before: Sequence[str], now: Sequence[str]) -> str:
    """Return a name that both lists have at different positions, however it is spelled."""
    # Without a header, a column's name is its number, which says nothing about another file.
    is_numbered = all(name == f"column {name[7:]}" and name[7:].isdigit() for name in before)
    if is_numbered and sorted(before) != sorted(now):
        return ""
    for spelling in (str, str.casefold, simplified):
        old_names = list(map(spelling, before))
        known = set(old_names) - {""}
        for position, name in enumerate(now):
            if spelling(name) in known and old_names[position : position + 1] != [spelling(name)]:
                return name
    return ""


def _first(names: Sequence[str]) -> str:
    return ", ".join([*names[:6], "..."] if len(names) > 6 else names)
