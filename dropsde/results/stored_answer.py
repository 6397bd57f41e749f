"""The answer that a run printed, kept so that a finished folder gives it again at once.

It is stored with two checksums: of all that the run depended on, and of every file that it left.
If either differs, or if a checksum cannot cover what the run depends on, there is no stored answer,
and the run takes its usual course with all its checks. Nothing here loads NumPy or torch.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dropsde.files import checksum_of_json, read_record, write_record
from dropsde.results.lock import locked
from dropsde.scenario import Scenario
from dropsde.version import source_digest

_RECORD = Path("cells/answer.json")
_NOT_COVERED = _RECORD, Path("cells/lock"), Path("cells/lock.pid")


class StoredAnswer(NamedTuple):
    """What the same command prints on a finished folder, and whether the run had problems."""

    text: str
    has_problems: bool


def checksum_of_inputs(scenario: Scenario, folder: Path) -> str | None:
    """Return a checksum of the scenario, dropsde's code and the data files, for this folder.

    Return None if the run depends on more: on a user's code, which may read anything, on an earlier
    run, on a GPU that may be missing, or on data files that the scenario does not name one by one.
    """
    data_files: set[Path] = set()
    for cell in scenario.cells.values():
        if cell.code or cell.start or cell.device not in ("auto", "cpu"):
            return None
        if cell.data:
            if not cell.data.whole_source:
                return None
            data_files.update(map(Path, cell.data.whole_source))
    # The reader of the data says what is wrong with a file that cannot be read.
    with suppress(OSError):
        if all(path.is_file() for path in data_files):
            # Which files of a folder a run may replace depends on which of them it reads.
            place = str(folder.resolve()), scenario.was_read_from(folder / "scenario.yaml")
            data = [_checksum_of_file(path) for path in sorted(data_files)]
            return checksum_of_json([scenario.to_yaml(), source_digest(), data, place])
    return None


def store_answer(
    answer: StoredAnswer, folder: Path, names: list[str], inputs: str, has_figures: bool
) -> None:
    """Keep the answer of a locked folder, whose own files and folders have these `names`."""
    contents = {
        "inputs": inputs,
        "names": names,
        "files": _checksum_of_files(folder, names),
        "has_figures": has_figures,
        "answer": answer,
    }
    write_record(folder / _RECORD, {key: json.dumps(value) for key, value in contents.items()})


def stored_answer(scenario: Scenario, folder: Path, needs_figures: bool) -> StoredAnswer | None:
    """Return the folder's answer to the scenario, if it is certain that a run has nothing to do."""
    with suppress(OSError):
        record = read_record(folder / _RECORD)
        # Another version's record may have other entries, and it never has today's `inputs`.
        if not record or record.get("inputs") != json.dumps(checksum_of_inputs(scenario, folder)):
            return None
        stored = {key: json.loads(value) for key, value in record.items()}
        if needs_figures and not stored["has_figures"]:
            return None
        with locked(folder, folder / _RECORD.parent):
            if stored["files"] == _checksum_of_files(folder, stored["names"]):
                return StoredAnswer(*stored["answer"])
    return None


def _checksum_of_files(folder: Path, names: Iterable[str]) -> str:
    """Return one checksum of the named files, and of all files within the named folders."""
    paths = [folder / name for name in names]
    paths += [
        Path(parent, name)
        for path in paths
        for parent, _, files in os.walk(path, followlinks=True)
        for name in files
    ]
    checksums = {
        relative.as_posix(): _checksum_of_file(path) if path.is_file() else str(path.exists())
        for path in paths
        if (relative := path.relative_to(folder)) not in _NOT_COVERED
    }
    return checksum_of_json(checksums)


def _checksum_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
