"""Saving an unfinished batch, so that a killed run loses seconds and not hours."""

from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic

import numpy as np
import torch

from dropsde.engines.batch import State
from dropsde.files import read_arrays, write_arrays
from dropsde.results.cells import COMPUTED_BY, Arrays, CellStore, FolderStore, is_recording
from dropsde.runner.job import Task
from dropsde.runner.recording import Recording

# A batch is saved this often, unless that would take a larger share of its time than this.
INTERVAL_SECONDS = 10.0
MAX_SHARE_OF_TIME = 0.05
# All other arrays of a checkpoint are (cell, replica, ...).
_OF_THE_BATCH = "_keys", "_replicas", "_step", COMPUTED_BY


class Checkpoint:
    """The file in which one batch's state and recordings are saved while it runs.

    It holds nothing that is particular to an engine or a device, so any may go on from it.
    `placement` names the present ones, and is added to `computed_by`. `before_writing` is called
    before each save, and may raise to prevent it.
    """

    def __init__(
        self,
        path: Path,
        keys: Sequence[str],
        replicas: Sequence[int],
        placement: str = "",
        before_writing: Callable[[], None] = lambda: None,
    ) -> None:
        self._path, self._before_writing = path, before_writing
        self._members = _members(keys, replicas)
        self._due = monotonic() + INTERVAL_SECONDS
        self.computed_by = [placement]

    def restore(self, state: State, recording: Recording) -> bool:
        """Overwrite a fresh state and recording with the saved ones, and tell if there were any."""
        if (arrays := read_arrays(self._path)) is None:
            return False
        for name, tensor in state.tensors().items():
            tensor.copy_(torch.as_tensor(arrays[name]).view(tensor.shape))
        state.step = int(arrays["_step"])
        recording.arrays = {name: array for name, array in arrays.items() if is_recording(name)}
        earlier = map(str, arrays[COMPUTED_BY])
        self.computed_by = list(dict.fromkeys([*earlier, *self.computed_by]))
        return True

    @property
    def is_due(self) -> bool:
        return monotonic() >= self._due

    def save(self, state: State, recording: Recording) -> None:
        """Write the file, and set the time at which the next save is due."""
        started = monotonic()
        arrays = {name: tensor.cpu().numpy() for name, tensor in state.tensors().items()}
        arrays |= {"_step": np.array(state.step), COMPUTED_BY: np.array(self.computed_by)}
        self._before_writing()
        write_arrays(self._path, recording.arrays | arrays | self._members)
        cost = monotonic() - started
        self._due = started + max(INTERVAL_SECONDS, cost / MAX_SHARE_OF_TIME)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)


def divided(task: Task, parts: list[Task], store: CellStore) -> list[Task]:
    """Give each part of a batch its share of the batch's checkpoint, and return the parts."""
    if not isinstance(store, FolderStore) or parts == [task]:
        return parts
    path = store.checkpoint_path(task.keys, task.replicas)
    if arrays := read_arrays(path):
        rows = {job: row for row, job in enumerate(task.jobs)}
        columns = {replica: column for column, replica in enumerate(task.replicas)}
        for part in parts:
            paths = np.ix_([rows[job] for job in part.jobs], [columns[k] for k in part.replicas])
            share = {
                name: array if name in _OF_THE_BATCH else array[paths]
                for name, array in arrays.items()
            }
            members = _members(part.keys, part.replicas)
            write_arrays(store.checkpoint_path(part.keys, part.replicas), share | members)
        path.unlink(missing_ok=True)
    return parts


def saved_step(task: Task, store: CellStore) -> int | None:
    """Return the step from which a batch would go on, or None if it has no checkpoint."""
    if not isinstance(store, FolderStore):
        return None
    arrays = read_arrays(store.checkpoint_path(task.keys, task.replicas), "_step".__eq__)
    return int(arrays["_step"]) if arrays else None


def _members(keys: Sequence[str], replicas: Sequence[int]) -> Arrays:
    """Return the arrays that name a batch's paths, by which a later run forms it again."""
    return {"_keys": np.array(keys), "_replicas": np.array(replicas)}
