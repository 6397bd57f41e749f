"""Finished recordings by job and replica: on disk for resuming, or in memory."""

import shutil
import zipfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from dropsde.files import replacing

Arrays = dict[str, np.ndarray]
Wanted = Callable[[str], bool]
# Analyses examine the last weights of at most so many replicas, where the results lack them.
EXAMINED_REPLICAS = 4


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

    def has_checkpoint(self, key: str = "*") -> bool:
        return False

    def checkpointed(self) -> Iterator[tuple[list[str], tuple[int, ...]]]:
        """The jobs' keys and the replicas of each unfinished batch."""
        return iter(())

    def finished(self, key: str) -> set[int]:
        return {replica for piece in self.pieces(key) for replica in piece["replica"].tolist()}

    def gathered(self, key: str, replicas: Iterable[int], wanted: Wanted = is_recording) -> Arrays:
        """Return the arrays that all these replicas have, with the replicas on the first axis."""
        rows: dict[int, Arrays] = defaultdict(dict)
        for piece in self.pieces(key, lambda name: name == "replica" or wanted(name)):
            for row, replica in enumerate(piece["replica"].tolist()):
                rows[replica] |= {name: array[row] for name, array in piece.items()}
        chosen = [rows[replica] for replica in replicas]
        names = set.intersection(*map(set, chosen))
        return {name: np.stack([row[name] for row in chosen]) for name in names}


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
            yield {name: each for name, each in piece.items() if wanted(name)}

    def copy_into(self, other: CellStore) -> None:
        for key, pieces in self._pieces.items():
            for piece in pieces:
                other.save(key, piece["replica"].tolist(), piece)


class FolderStore(CellStore):
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.unfinished = self.folder / "unfinished"

    def save(self, key: str, replicas: Sequence[int], arrays: Arrays) -> None:
        path = self.folder / key / f"{replicas[0]}-{replicas[-1]}.npz"
        write_arrays(path, arrays | {"replica": np.array(replicas)})

    def pieces(self, key: str, wanted: Wanted = is_recording) -> Iterator[Arrays]:
        paths = sorted((self.folder / key).glob("[0-9]*.npz"))
        return filter(None, (read_arrays(path, wanted) for path in paths))

    def checkpoint_path(self, key: str) -> Path:
        return self.unfinished / f"{key}.npz"

    def has_checkpoint(self, key: str = "*") -> bool:
        return any(self.unfinished.glob(f"{key}.npz"))

    def checkpointed(self) -> Iterator[tuple[list[str], tuple[int, ...]]]:
        for arrays in filter(None, map(read_arrays, sorted(self.unfinished.glob("[0-9a-f]*.npz")))):
            yield arrays["_keys"].tolist(), tuple(arrays["_replicas"].tolist())

    def keep_only(self, keys: Iterable[str]) -> None:
        for key in {path.name for path in self.folder.glob("[0-9a-f]" * 16)} - set(keys):
            shutil.rmtree(self.folder / key, ignore_errors=True)


def write_arrays(path: Path, arrays: Arrays) -> None:
    with replacing(path) as temporary:
        np.savez(temporary, allow_pickle=False, **arrays)


def read_arrays(path: Path, wanted: Wanted = bool) -> Arrays | None:
    """Return None for a missing or damaged file, whose contents are then simply computed again."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files if wanted(name)}
    except (FileNotFoundError, EOFError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
