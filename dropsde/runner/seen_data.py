"""What a run has trained on, so that a run which goes on from it never tests on that."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from dropsde.data.source import load_data
from dropsde.data.table import Rows
from dropsde.errors import InputError, ScenarioError
from dropsde.results.cells import read_arrays, write_arrays
from dropsde.scenario import Cell
from dropsde.scenario.data import RowData, SplitData

Seen = dict[str, Any]


def seen_by(cell: Cell) -> Seen:
    """Describe the data from which a cell draws its training rows, in values that JSON can hold."""
    if not isinstance(cell.data, SplitData):
        return {}
    data = load_data(cell.data)
    seen: Seen = {"checksum": data.checksum, "seed": cell.seed, "held_out": _held_out(cell)}
    return seen | {"columns": list(data.input_names)} if isinstance(data, Rows) else seen


def store_rows(cells: Iterable[Cell], folder: Path) -> None:
    """Keep a hash of each row that these cells may train on. They are too many for each cell."""
    for settings in {cell.data for cell in cells if isinstance(cell.data, RowData)}:
        rows = load_data(settings)
        if not read_arrays(path := _rows_file(folder, rows.checksum)):
            write_arrays(path, {"hashes": _trained_hashes(rows)})


def with_rows(seen: Seen, folder: Path, earlier: Cell) -> Seen:
    """Add those hashes, from the folder or else from the earlier data, if either is still there."""
    if "columns" not in seen:
        return seen
    if stored := read_arrays(_rows_file(folder, seen["checksum"])):
        return seen | {"rows": stored["hashes"]}
    with suppress(InputError):
        if earlier.data and (rows := load_data(earlier.data)).checksum == seen["checksum"]:
            return seen | {"rows": _trained_hashes(rows)}
    return seen


def refuse_to_mix_up(seen: Seen, cell: Cell) -> None:
    """Raise an error if the cell would test on trained rows, or give weights to the wrong ones."""
    if not (seen and isinstance(cell.data, SplitData)):
        return
    data, held_out = load_data(cell.data), _held_out(cell)
    if data.checksum == seen["checksum"]:
        if held_out and cell.seed != seen["seed"]:
            _refuse("another seed splits the data anew", f"Set seed: {seen['seed']}.")
        if held_out > seen["held_out"]:
            remedy = f"Set data.test_fraction to at most {seen['held_out']:g}."
            _refuse("that run held out fewer rows", remedy)
    elif not isinstance(data, Rows):
        raise ScenarioError(
            "the data is not as it was in that run, or is in another order, so its users, items or "
            "characters would get the weights of others. Give the same data.",
            "start",
        )
    elif sorted(names := seen.get("columns", [])) == sorted(data.input_names) and (
        names != list(data.input_names)
    ):
        remedy = f"List them in data.inputs as they were: {', '.join(names[:6])}."
        raise ScenarioError(f"the columns are in another order than in that run. {remedy}", "start")
    else:
        may_be_tested = _hashes(data)[0 if held_out else len(data.inputs) - data.given_test :]
        if "columns" in seen and "rows" not in seen and len(may_be_tested):
            problem = "that folder no longer says which rows it trained on, and the data differs."
            raise ScenarioError(f"{problem} Run its scenario into it again.", "start")
        if np.isin(may_be_tested, seen.get("rows", [])).any():
            remedy = "Give the data as it was, or a test set of new rows."
            _refuse("the data has changed, but still has rows of that run", remedy)


def _refuse(cause: str, remedy: str) -> NoReturn:
    raise ScenarioError(f"{cause}, so it would be tested on what it trained on. {remedy}", "start")


def _held_out(cell: Cell) -> float:
    """Return the share of the rows that is held out at random."""
    assert isinstance(cell.data, SplitData)
    return 0 if getattr(cell.data, "has_test_set", False) else cell.data.test_fraction


def _rows_file(folder: Path, checksum: str) -> Path:
    return folder / f"rows-{checksum[:16]}.npz"


def _trained_hashes(rows: Rows) -> np.ndarray:
    return np.unique(_hashes(rows)[: len(rows.inputs) - rows.given_test])


def _hashes(rows: Rows) -> np.ndarray:
    """Return a hash of each row's inputs and targets, as float32 would hold them."""
    hashes = np.zeros(len(rows.inputs), np.uint64)
    for first in range(0, len(hashes), 4096):
        span = slice(first, first + 4096)
        values = np.hstack([rows.inputs[span].reshape(len(hashes[span]), -1), rows.targets[span]])
        with np.errstate(over="ignore"):
            bits = (values.astype(np.float32) + np.float32(0)).view(np.uint32)
        factors = np.arange(1, bits.shape[1] + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
        mixed = (bits + factors) * 0xBF58476D1CE4E5B9
        hashes[span] = ((mixed ^ mixed >> 31) * 0x94D049BB133111EB).sum(1)
    return hashes
