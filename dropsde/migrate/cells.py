"""The folder cells/ of format 1: reading it, and moving its cells to today's keys.

A run that starts from an old folder only reads it. A run into an old folder copies each cell and
checkpoint that it can use to its job's new key. The old cells stay until the new results.nc has
been saved, so the folder is whole at every moment, and a migration that is cut short is repeated.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dropsde.errors import InputError
from dropsde.files import Record, read_arrays, write_arrays
from dropsde.migrate.keys import KEY_LENGTH, JobLike, format_1_keys, is_format_1
from dropsde.migrate.results import upgraded_scenario
from dropsde.scenario import Scenario
from dropsde.scenario.loading import parse
from dropsde.scenario.noise import Noise
from dropsde.scenario.timeline import Timeline
from dropsde.version import NUMERICS_VERSION

# The names of the methods of the baselines that theory computes. The theories have changed since,
# so their cells are computed again, and a run that drops them loses nothing.
_THEORIES = {
    "katzenberger": ("katzenberger", "slow flow of katzenberger"),
    "limit": ("limit", "slow flow at any gamma"),
    "predicted": ("predicted",),
}
# What the note on a path's last state has gained since. None means that it is not known.
_LATER_NOTES: dict[str, object] = {"hidden": "", "constants": None, "seen": None, "seen_before": []}
_CODE_OR_OBJECT = re.compile(r"python-object-\w+|.+\.py:(\w+)", re.DOTALL)


def read_pieces(
    cells: Path, key: str, wanted: Callable[[str], bool]
) -> Iterator[dict[str, np.ndarray]]:
    """Yield the `wanted` arrays of each file that format 1 has for a key, in today's form.

    That format's keys held the engine and the device. So a key's folder may have a list of other
    keys, whose cells count for it.
    """
    listing = cells / key / "stand-ins.txt"
    text = listing.read_text("latin-1") if listing.exists() else ""
    for source in (key, *re.findall(f"[0-9a-f]{{{KEY_LENGTH}}}", text)):
        for path in _files_of(cells / source):
            if piece := read_arrays(path, wanted):
                yield _upgraded_piece(piece, source)


def read_claim(path: Path) -> Record:
    """Return the claim of an unfinished run of format 1, which had no checksum, or nothing."""
    with suppress(OSError, ValueError, RecursionError):
        claim = json.loads(path.read_bytes())
        is_texts = isinstance(claim, dict) and all(isinstance(text, str) for text in claim.values())
        if is_texts and claim.keys() == {"scenario", "cell_keys"}:
            text = claim["scenario"]
            # Both releases wrote out every default, and the first had no `criterion`.
            upgraded = upgraded_scenario(text, could_center="\ncriterion:" in text)
            return claim | {"scenario": upgraded, "as_written": text}
    return {}


def old_keys_in(cells: Path) -> set[str]:
    """Return the keys of format 1 that have a folder in `cells`."""
    return {path.name for path in cells.glob("[0-9a-f]" * KEY_LENGTH)}


class PlannedJob(NamedTuple):
    """A job of today's run, with what the plan knows about it."""

    job: JobLike
    # "noisy", or the name of a baseline.
    role: str
    # The noise of the cell that asks for it.
    noise: Noise
    # Each (engine, type of device) whose paths count for it, the preferred one first.
    placements: tuple[tuple[str, str], ...]


@dataclass
class CellMigration:
    """What becomes of a folder's cells of format 1 in one run. For a newer folder it is empty."""

    cells: Path
    # For each old key whose cells count for a job: that job's key, and what computed them.
    moves: dict[str, tuple[str, str]] = field(default_factory=dict)
    # All old keys that today's jobs take the place of, with or without their cells.
    replaced: set[str] = field(default_factory=set)

    @classmethod
    def find(
        cls,
        cells: Path,
        stored_runs: Iterable[Record],
        scenario: Scenario,
        jobs: Iterable[PlannedJob],
    ) -> "CellMigration":
        """Match today's jobs with old keys. This reads the jobs' data, and writes nothing.

        `stored_runs` have the `scenario` and the `cell_keys` of each run that the folder holds.
        """
        migration = cls(cells)
        old_runs = [run for run in stored_runs if any(map(is_format_1, run["cell_keys"].split()))]
        if NUMERICS_VERSION != 1 or not (old_runs or old_keys_in(cells)):
            return migration
        renamings = [{}, *filter(None, (_stored_names(scenario, run) for run in old_runs))]
        for planned in dict.fromkeys(jobs):
            for stored_names in renamings:
                migration._match(planned, stored_names)
        return migration

    def _match(self, planned: PlannedJob, stored_names: Mapping[str, str]) -> None:
        """Note the old keys whose place one job takes, and those whose cells it can use."""
        job, role, noise, placements = planned
        keys_of = partial(format_1_keys, job, placements, stored_names)
        if role in _THEORIES:
            for method in _THEORIES[role]:
                self.replaced.update(keys_of(method=method))
            return
        if not _takes_other_steps(job):
            for key, (engine, device) in keys_of().items():
                self.moves[key] = job.key, f"{engine} on {device}"
                self.replaced.add(key)
        if role == "noisy" and noise.correlated and not noise.variance:
            # Such a run is now the noiseless one. It was a job of its own for each gamma.
            for spelling in (noise, noise.model_copy(update={"per": "auto"})):
                self.replaced.update(keys_of(cell=job.cell.but(noise=spelling)))

    @contextmanager
    def copying(self, checkpoint_path: Callable[[list[str], list[int]], Path]) -> Iterator[None]:
        """Copy cells and checkpoints to today's keys, and take that back if the body raises.

        The body may still refuse the folder. `checkpoint_path` names the checkpoint of a batch,
        given its jobs' keys and its replicas.
        """
        written: list[Path] = []
        superseded: list[Path] = []
        try:
            for path, arrays in self._copies(checkpoint_path, superseded):
                write_arrays(path, arrays)
                written.append(path)
            yield
        except InputError:
            for path in written:
                path.unlink(missing_ok=True)
                with suppress(OSError):  # The folder has other files too.
                    path.parent.rmdir()
            raise
        for path in superseded:
            path.unlink(missing_ok=True)

    def remove_old_cells(self) -> None:
        """Remove the replaced cells. Call this only once results.nc no longer lists them."""
        for key in self.replaced & old_keys_in(self.cells):
            shutil.rmtree(self.cells / key, ignore_errors=True)

    def _copies(
        self, checkpoint_path: Callable[[list[str], list[int]], Path], superseded: list[Path]
    ) -> Iterator[tuple[Path, dict[str, np.ndarray]]]:
        """Yield each file that is still to be written, and list the old checkpoints."""
        for old_key, (key, computed_by) in self.moves.items():
            for path in _files_of(self.cells / old_key):
                target = self.cells / key / path.name
                if not read_arrays(target, "replica".__eq__) and (piece := read_arrays(path)):
                    # 2cfe619 noted the engine and the device only in the key.
                    default = np.full(len(piece["replica"]), computed_by.encode())
                    yield target, {"_computed_by": default} | _upgraded_piece(piece, old_key)
        for path in sorted(self.cells.glob("unfinished/[0-9a-f]*.npz")) if self.moves else ():
            members = read_arrays(path, ("_keys", "_replicas").__contains__)
            if not (members and self.moves.keys() >= set(members["_keys"].tolist())):
                continue
            keys, placements = zip(*(self.moves[old] for old in members["_keys"]), strict=True)
            target = checkpoint_path(list(keys), members["_replicas"].tolist())
            if not target.exists() and (arrays := read_arrays(path)):
                default = np.array(placements[:1])
                yield target, {"_computed_by": default} | arrays | {"_keys": np.array(keys)}
            superseded.append(path)


def _files_of(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]*.npz"))


def _upgraded_piece(piece: dict[str, np.ndarray], key: str) -> dict[str, np.ndarray]:
    """Complete the notes on the paths' last states.

    They keep the old key, because it is part of the key of each run that has started from them.
    """
    if "_end" not in piece:
        return piece
    notes = (_LATER_NOTES | json.loads(text) | {"first_key": key} for text in piece["_end"])
    return piece | {"_end": np.array([json.dumps(note).encode() for note in notes])}


def _takes_other_steps(job: JobLike) -> bool:
    """Tell whether sub-steps now give a job other numbers than format 1 has under its key.

    Back then a baseline took none, and a fresh noise was redrawn at each.
    """
    is_affected = job.substeps > 1 or job.cell.mixes_memories
    return is_affected and Timeline.of(job.cell, None, job.substeps).substeps > 1


def _stored_names(scenario: Scenario, stored_run: Record) -> dict[str, str]:
    """Pair each Python object and code file with the one under the same key of a stored run.

    Objects were named by other digests, and the key held the absolute path of a file, which may
    have moved. A wrong pair does no harm: the key also holds the contents of files and of data,
    and the runner replays cells of users' code before it trusts them.
    """
    try:
        stored = dict(_references(parse(stored_run["scenario"], "", {}).model_dump(warnings=False)))
    except InputError:
        return {}
    return {
        match[0]: stored[key][0]
        for key, match in _references(scenario.model_dump(warnings=False))
        if key in stored and stored[key][0] != match[0] and stored[key][1] == match[1]
    }


def _references(value: Any, key: str = "") -> Iterator[tuple[str, re.Match[str]]]:
    """Yield each name of an object or of code in nested lists and dicts, with its dotted key."""
    if isinstance(value, str) and (match := _CODE_OR_OBJECT.fullmatch(value)):
        yield key, match
    elif isinstance(value, Mapping | list | tuple):
        for part, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _references(item, f"{key}.{part}")
