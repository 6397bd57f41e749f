"""Saving an unfinished batch, so that a killed run loses seconds and not hours."""

from collections.abc import Sequence
from pathlib import Path
from time import monotonic

import numpy as np

from dropsde.engines.batch import Batch, State
from dropsde.results.cells import read_arrays, write_arrays
from dropsde.runner.recording import Recording

INTERVAL_SECONDS = 10.0
MAX_SHARE_OF_TIME = 0.05


class Checkpoint:
    def __init__(self, path: Path, keys: Sequence[str], replicas: Sequence[int]) -> None:
        self._path = path
        # So that a later run can form the same batch, however it would cut its work.
        self._members = {"_keys": np.array(keys), "_replicas": np.array(replicas)}
        self._due = monotonic() + INTERVAL_SECONDS

    def restore(self, batch: Batch) -> tuple[State, Recording] | None:
        if (arrays := read_arrays(self._path)) is None:
            return None
        arrays = {name: each for name, each in arrays.items() if name not in self._members}
        weights, eta = (batch.model.tensor(arrays.pop(name)) for name in ("_weights", "_eta"))
        return State(weights, eta, int(arrays.pop("_step"))), Recording(batch, arrays)

    def save_if_due(self, state: State, recording: Recording) -> None:
        if (started := monotonic()) < self._due:
            return
        position = {
            "_weights": state.weights.cpu().numpy(),
            "_eta": state.eta.cpu().numpy(),
            "_step": np.array(state.step),
        }
        write_arrays(self._path, recording.arrays | position | self._members)
        cost = monotonic() - started
        self._due = started + max(INTERVAL_SECONDS, cost / MAX_SHARE_OF_TIME)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
