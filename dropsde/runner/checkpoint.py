"""Saving an unfinished batch, so that a killed run loses seconds and not hours."""

from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic

import numpy as np
import torch

from dropsde.engines.batch import State
from dropsde.results.cells import (
    COMPUTED_BY,
    Arrays,
    CellStore,
    FolderStore,
    is_recording,
    read_arrays,
    write_arrays,
)
from dropsde.runner.job import Task, batch_key
from dropsde.runner.recording import Recording

INTERVAL_SECONDS = 10.0
MAX_SHARE_OF_TIME = 0.05
# All other arrays of a checkpoint are (cell, replica, ...).
_OF_THE_BATCH = "_keys", "_replicas", "_step", COMPUTED_BY


class Checkpoint:
    """It holds nothing that is particular to an engine or a device, so any may go on from it."""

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
        recording.arrays = {name: each for name, each in arrays.items() if is_recording(name)}
        earlier = map(str, arrays.get(COMPUTED_BY, ()))
        self.computed_by = list(dict.fromkeys([*earlier, *self.computed_by]))
        return True

    @property
    def is_due(self) -> bool:
        return monotonic() >= self._due

    def save(self, state: State, recording: Recording) -> None:
        started = monotonic()
        position = {name: each.cpu().numpy() for name, each in state.tensors().items()}
        position |= {"_step": np.array(state.step), COMPUTED_BY: np.array(self.computed_by)}
        self._before_writing()
        write_arrays(self._path, recording.arrays | position | self._members)
        cost = monotonic() - started
        self._due = started + max(INTERVAL_SECONDS, cost / MAX_SHARE_OF_TIME)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)


def divided(
    task: Task, parts: list[Task], store: CellStore, keys: Sequence[str] = (), begun_by: str = ""
) -> list[Task]:
    """Give each part of a batch its share of the batch's checkpoint, and return the parts.

    For a checkpoint of another engine or device, `keys` are the jobs' keys there, and `begun_by`
    names it.
    """
    if not isinstance(store, FolderStore):
        return parts
    path = store.checkpoint_path(batch_key(keys, task.replicas) if keys else task.key)
    if arrays := read_arrays(path):
        arrays.setdefault(COMPUTED_BY, np.array([begun_by or str(task.jobs[0].placement)]))
        rows = {job: row for row, job in enumerate(task.jobs)}
        columns = {replica: column for column, replica in enumerate(task.replicas)}
        for part in parts:
            paths = np.ix_([rows[job] for job in part.jobs], [columns[k] for k in part.replicas])
            share = {k: each if k in _OF_THE_BATCH else each[paths] for k, each in arrays.items()}
            members = _members([job.key for job in part.jobs], part.replicas)
            write_arrays(store.checkpoint_path(part.key), share | members)
        path.unlink(missing_ok=True)
    return parts


def saved_step(task: Task, store: CellStore) -> int | None:
    """Return the step from which a batch would go on, or None if it has no checkpoint."""
    if not isinstance(store, FolderStore):
        return None
    arrays = read_arrays(store.checkpoint_path(task.key), "_step".__eq__)
    return int(arrays["_step"]) if arrays else None


def _members(keys: Sequence[str], replicas: Sequence[int]) -> Arrays:
    """Name the batch's paths, so that a later run can form it again however it would cut them."""
    return {"_keys": np.array(keys), "_replicas": np.array(replicas)}
