"""Saving an unfinished batch, so that a killed run loses seconds and not hours."""

from collections.abc import Sequence
from pathlib import Path
from time import monotonic

import numpy as np
import torch

from dropsde.engines.batch import State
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

    def restore(self, state: State, recording: Recording) -> bool:
        """Overwrite a fresh state and recording with the saved ones, and tell if there were any."""
        if (arrays := read_arrays(self._path)) is None:
            return False
        for name, tensor in state.tensors().items():
            tensor.copy_(torch.as_tensor(arrays[name]).view(tensor.shape))
        state.step = int(arrays["_step"])
        recording.arrays = {name: each for name, each in arrays.items() if name[0] != "_"}
        return True

    def save_if_due(self, state: State, recording: Recording) -> None:
        if (started := monotonic()) < self._due:
            return
        position = {name: each.cpu().numpy() for name, each in state.tensors().items()}
        position["_step"] = np.array(state.step)
        write_arrays(self._path, recording.arrays | position | self._members)
        cost = monotonic() - started
        self._due = started + max(INTERVAL_SECONDS, cost / MAX_SHARE_OF_TIME)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
