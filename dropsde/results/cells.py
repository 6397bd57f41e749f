"""Where the finished paths of jobs are kept: in a results folder's cells/, or in memory.

A job's paths are saved under its key, in pieces. A piece holds the replicas that one batch
finished, as named arrays whose first axis runs over those replicas, and `replica` has their
numbers. Names that begin with an underscore hold a path's last state. The others are recordings.
"""

import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dropsde.files import checksum_of_json, read_arrays, write_arrays
from dropsde.migrate import cells as old_cells
from dropsde.migrate.keys import is_format_1

Arrays = dict[str, np.ndarray]
# Tells by its name whether an array is to be read.
Wanted = Callable[[str], bool]
# The number of hexadecimal digits in a job's key.
KEY_LENGTH = 20
# Analyses examine the last weights of at most so many replicas, where the results lack them.
EXAMINED_REPLICAS = 4
# The array that names the engines and devices that took a path's steps, as in "torch on cpu".
COMPUTED_BY = "_computed_by"


def is_recording(name: str) -> bool:
    """Tell a recording from a path's last state, whose names begin with an underscore."""
    return not name.startswith("_")


def is_model_state(name: str) -> bool:
    """Tell whether an array holds a path's last weights or one of its buffers."""
    return name.startswith(("_weights", "_buffer"))


class UnfinishedBatch(NamedTuple):
    """A batch that has a checkpoint: its jobs' keys, its replicas, and what has computed it."""

    keys: list[str]
    replicas: tuple[int, ...]
    computed_by: list[str]


class CellStore(ABC):
    """The finished paths of jobs, by key and replica."""

    @abstractmethod
    def save(self, key: str, replicas: Sequence[int], arrays: Arrays) -> None:
        """Keep `arrays`, whose first axis runs over `replicas`."""

    @abstractmethod
    def pieces(self, key: str, wanted: Wanted = is_recording) -> Iterator[Arrays]:
        """Yield what was saved under `key`, each piece with its `replica` numbers."""

    @abstractmethod
    def discard(self, key: str) -> None:
        """Remove a job's paths, and each checkpoint that has some of them."""

    def unfinished_batches(self) -> list[UnfinishedBatch]:
        """List the batches that have a checkpoint. Only a folder keeps any."""
        return []

    def finished(self, key: str) -> set[int]:
        """Return the numbers of a job's stored replicas."""
        pieces = self.pieces(key, lambda name: False)
        return {replica for piece in pieces for replica in piece["replica"].tolist()}

    def gathered(self, key: str, replicas: Iterable[int], wanted: Wanted = is_recording) -> Arrays:
        """Return the arrays that all these replicas have, each as (replica, ...) in that order."""
        asked = np.fromiter(replicas, int)
        parts: dict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        for piece in self.pieces(key, wanted):
            rows = np.isin(piece["replica"], asked)
            for name, array in piece.items() if rows.any() else ():
                parts[name].append((piece["replica"][rows], array[rows]))
        gathered = {}
        for name, pairs in parts.items():
            numbers, values = map(np.concatenate, zip(*pairs, strict=True))
            stored, first = np.unique(numbers, return_index=True)
            if np.isin(asked, stored).all():
                gathered[name] = values[first[np.searchsorted(stored, asked)]]
        return gathered


class MemoryStore(CellStore):
    """The store of a run without a results folder."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[Arrays]] = defaultdict(list)

    def save(self, key: str, replicas: Sequence[int], arrays: Arrays) -> None:
        # No run can start from memory, so only what the analyses read of the last state is kept.
        examined = np.array(replicas) < EXAMINED_REPLICAS
        states = {name: array[examined] for name, array in arrays.items() if is_model_state(name)}
        recordings = {name: array for name, array in arrays.items() if is_recording(name)}
        self._pieces[key].append(recordings | {"replica": np.array(replicas)})
        if states and examined.any():
            self._pieces[key].append(states | {"replica": np.array(replicas)[examined]})

    def pieces(self, key: str, wanted: Wanted = is_recording) -> Iterator[Arrays]:
        for piece in self._pieces[key]:
            yield {name: piece[name] for name in piece if name == "replica" or wanted(name)}

    def discard(self, key: str) -> None:
        self._pieces.pop(key, None)

    def copy_into(self, other: CellStore) -> None:
        """Save all pieces in another store, as a worker's are when they come back."""
        for key, pieces in self._pieces.items():
            for piece in pieces:
                other.save(key, piece["replica"].tolist(), piece)


class FolderStore(CellStore):
    """The store on disk. A piece is the file KEY/FIRST-LAST.npz, named after its replicas.

    The checkpoints of batches are in unfinished/.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.unfinished = self.folder / "unfinished"

    def save(self, key: str, replicas: Sequence[int], arrays: Arrays) -> None:
        path = self.folder / key / f"{replicas[0]}-{replicas[-1]}.npz"
        write_arrays(path, arrays | {"replica": np.array(replicas)})

    def pieces(self, key: str, wanted: Wanted = is_recording) -> Iterator[Arrays]:
        """Yield each replica once, even if several files have it. Damaged files are skipped."""
        seen: set[int] = set()
        for piece in self._read(key, lambda name: name == "replica" or wanted(name)):
            replicas = piece["replica"].tolist()
            is_new = np.array([replica not in seen for replica in replicas])
            seen.update(replicas)
            if is_new.all():
                yield piece
            elif is_new.any():
                yield {name: array[is_new] for name, array in piece.items()}

    def discard(self, key: str) -> None:
        for path, batch in self._checkpoints():
            if key in batch.keys:
                path.unlink()
        if key in self._keys():
            shutil.rmtree(self.folder / key)

    def keep_only(self, keys: Iterable[str]) -> None:
        """Remove the finished paths of all other jobs."""
        for key in self._keys().difference(keys):
            shutil.rmtree(self.folder / key, ignore_errors=True)

    def checkpoint_path(self, keys: Sequence[str], replicas: Sequence[int]) -> Path:
        """Return the file for the checkpoint of the batch of these jobs and replicas."""
        return self.unfinished / f"{checksum_of_json([keys, replicas])[:KEY_LENGTH]}.npz"

    def unfinished_batches(self) -> list[UnfinishedBatch]:
        return [batch for _, batch in self._checkpoints()]

    def _read(self, key: str, wanted: Wanted) -> Iterator[Arrays]:
        if is_format_1(key):
            return old_cells.read_pieces(self.folder, key, wanted)
        paths = sorted((self.folder / key).glob("[0-9]*.npz"))
        return filter(None, (read_arrays(path, wanted) for path in paths))

    def _checkpoints(self) -> Iterator[tuple[Path, UnfinishedBatch]]:
        names = "_keys", "_replicas", COMPUTED_BY
        for path in sorted(self.unfinished.glob("[0-9a-f]*.npz")):
            if arrays := read_arrays(path, names.__contains__):
                keys, replicas, computed_by = (
                    np.ravel(arrays.get(name, ())).tolist() for name in names
                )
                yield path, UnfinishedBatch(keys, tuple(replicas), computed_by)

    def _keys(self) -> set[str]:
        keys = {path.name for path in self.folder.glob("[0-9a-f]" * KEY_LENGTH)}
        return keys | old_cells.old_keys_in(self.folder)
