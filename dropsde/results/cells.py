"""Finished recordings by job and replica: on disk for resuming, or in memory."""

import logging
import re
import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from dropsde.errors import printable
from dropsde.files import is_whole_zip, replacing

Arrays = dict[str, np.ndarray]
Wanted = Callable[[str], bool]
# Analyses examine the last weights of at most so many replicas, where the results lack them.
EXAMINED_REPLICAS = 4
# The engines and devices that took a path's steps. Cells of earlier releases lack it.
COMPUTED_BY = "_computed_by"
_STAND_INS = "stand-ins.txt"
_log = logging.getLogger("dropsde")


def is_recording(name: str) -> bool:
    """Tell a recording from a path's last state, whose names begin with an underscore."""
    return not name.startswith("_")


def is_model_state(name: str) -> bool:
    return name.startswith(("_weights", "_buffer"))


class CellStore(ABC):
    @abstractmethod
    def save(self, key: str, replicas: Sequence[int], arrays: Arrays) -> None:
        """Keep `arrays`, whose first axis runs over `replicas`."""

    @abstractmethod
    def pieces(self, key: str, wanted: Wanted = is_recording) -> Iterator[Arrays]:
        """Yield what was saved under `key`, each piece with its `replica` numbers."""

    @abstractmethod
    def discard(self, key: str) -> None:
        """Remove a job's cells, those that stand in for them, and each checkpoint that has it."""

    def sourced_pieces(self, key: str, wanted: Wanted) -> Iterator[tuple[str, Arrays]]:
        """Yield the same pieces, each with the key under which it was saved."""
        return ((key, piece) for piece in self.pieces(key, wanted))

    def accept(self, stand_ins: Mapping[str, Iterable[str]]) -> None:
        """Let what is stored under other keys count for each of these keys, and nothing else."""
        return

    def has_checkpoint(self, key: str = "*") -> bool:
        return False

    def checkpointed(self) -> Iterator[tuple[list[str], tuple[int, ...]]]:
        """The jobs' keys and the replicas of each unfinished batch."""
        return iter(())

    def finished(self, key: str) -> set[int]:
        pieces = self.pieces(key, lambda name: False)
        return {replica for piece in pieces for replica in piece["replica"].tolist()}

    def gathered(self, key: str, replicas: Iterable[int], wanted: Wanted = is_recording) -> Arrays:
        """Return the arrays that all these replicas have, with the replicas on the first axis."""
        asked = np.fromiter(replicas, int)
        parts: dict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        for piece in self.pieces(key, wanted):
            rows = np.isin(piece["replica"], asked)
            for name, array in piece.items() if rows.any() else ():
                parts[name].append((piece["replica"][rows], array[rows]))
        gathered = {}
        for name, found in parts.items():
            numbers, values = map(np.concatenate, zip(*found, strict=True))
            held, first = np.unique(numbers, return_index=True)
            if np.isin(asked, held).all():
                gathered[name] = values[first[np.searchsorted(held, asked)]]
        return gathered


class MemoryStore(CellStore):
    def __init__(self) -> None:
        self._pieces: dict[str, list[Arrays]] = defaultdict(list)

    def save(self, key: str, replicas: Sequence[int], arrays: Arrays) -> None:
        # No run can start from memory, so only what the analyses read of the last state is kept.
        few = np.array(replicas) < EXAMINED_REPLICAS
        ends = {name: each[few] for name, each in arrays.items() if is_model_state(name)}
        recorded = {name: each for name, each in arrays.items() if is_recording(name)}
        self._pieces[key].append(recorded | {"replica": np.array(replicas)})
        if ends and few.any():
            self._pieces[key].append(ends | {"replica": np.array(replicas)[few]})

    def pieces(self, key: str, wanted: Wanted = is_recording) -> Iterator[Arrays]:
        for piece in self._pieces[key]:
            yield {name: each for name, each in piece.items() if name == "replica" or wanted(name)}

    def discard(self, key: str) -> None:
        self._pieces.pop(key, None)

    def copy_into(self, other: CellStore) -> None:
        for key, pieces in self._pieces.items():
            for piece in pieces:
                other.save(key, piece["replica"].tolist(), piece)


class FolderStore(CellStore):
    """A folder for each key. Its list of stand-ins is a file, so that every reader follows it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.unfinished = self.folder / "unfinished"

    def save(self, key: str, replicas: Sequence[int], arrays: Arrays) -> None:
        path = self.folder / key / f"{replicas[0]}-{replicas[-1]}.npz"
        write_arrays(path, arrays | {"replica": np.array(replicas)})

    def pieces(self, key: str, wanted: Wanted = is_recording) -> Iterator[Arrays]:
        return (piece for _, piece in self.sourced_pieces(key, wanted))

    def sourced_pieces(self, key: str, wanted: Wanted) -> Iterator[tuple[str, Arrays]]:
        """Each replica comes once, and from the key's own folder if it is there."""
        seen: set[int] = set()
        for source in (key, *self._stand_ins(key)):
            for path in sorted((self.folder / source).glob("[0-9]*.npz")):
                if piece := read_arrays(path, lambda name: name == "replica" or wanted(name)):
                    replicas = piece["replica"].tolist()
                    new = np.array([replica not in seen for replica in replicas])
                    seen.update(replicas)
                    if new.all():
                        yield source, piece
                    elif new.any():
                        yield source, {name: each[new] for name, each in piece.items()}

    def accept(self, stand_ins: Mapping[str, Iterable[str]]) -> None:
        stored = self._keys()
        for key, others in stand_ins.items():
            if not (present := [other for other in others if other in stored]):
                (self.folder / key / _STAND_INS).unlink(missing_ok=True)
            elif present != self._stand_ins(key):
                with replacing(self.folder / key / _STAND_INS) as temporary:
                    temporary.write_text("\n".join(present), encoding="ascii")

    def discard(self, key: str) -> None:
        sources = {key, *self._stand_ins(key)}
        for path in self.unfinished.glob("[0-9a-f]*.npz"):
            members = read_arrays(path, "_keys".__eq__)
            if members and sources.intersection(members["_keys"].tolist()):
                path.unlink()
        for source in sources & self._keys():
            shutil.rmtree(self.folder / source)

    def checkpoint_path(self, key: str) -> Path:
        return self.unfinished / f"{key}.npz"

    def has_checkpoint(self, key: str = "*") -> bool:
        return any(self.unfinished.glob(f"{key}.npz"))

    def checkpointed(self) -> Iterator[tuple[list[str], tuple[int, ...]]]:
        for arrays in filter(None, map(read_arrays, sorted(self.unfinished.glob("[0-9a-f]*.npz")))):
            yield arrays["_keys"].tolist(), tuple(arrays["_replicas"].tolist())

    def keep_only(self, keys: Iterable[str]) -> None:
        kept = {each for key in keys for each in (key, *self._stand_ins(key))}
        for key in self._keys() - kept:
            shutil.rmtree(self.folder / key, ignore_errors=True)

    def _keys(self) -> set[str]:
        return {path.name for path in self.folder.glob("[0-9a-f]" * 16)}

    def _stand_ins(self, key: str) -> list[str]:
        listed = self.folder / key / _STAND_INS
        return re.findall("[0-9a-f]{16}", listed.read_text("latin-1")) if listed.exists() else []


def write_arrays(path: Path, arrays: Arrays) -> None:
    with replacing(path) as temporary:
        np.savez(temporary, allow_pickle=False, **arrays)


def read_arrays(path: Path, wanted: Wanted = bool) -> Arrays | None:
    """Return None for a missing or damaged file, whose contents are then simply computed again."""
    try:
        status = path.stat()
        if not _is_whole(path, (status.st_ino, status.st_size, status.st_mtime_ns)):
            return None
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files if wanted(name)}
    except FileNotFoundError:
        return None


@lru_cache(maxsize=2**16)
def _is_whole(path: Path, version: tuple[int, ...]) -> bool:
    """Check all of a file, once for each version, so that all readers of its parts agree."""
    with path.open("rb") as file:
        if not (is_whole := is_whole_zip(file)):
            _log.warning("%s is damaged, and is not used.", printable(str(path)))
    return is_whole
