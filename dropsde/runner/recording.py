"""The measurements of a batch, snapshot by snapshot."""

import numpy as np
import torch
from torch import Tensor

from dropsde.engines.batch import Batch, State

# A loss this many times both its start and 1 is a blow-up that has merely not overflowed yet.
BLOW_UP = 1e4


class Recording:
    """`arrays` are (cell, replica, snapshot, ...). A path is NaN from where it diverges."""

    def __init__(self, batch: Batch, arrays: dict[str, np.ndarray] | None = None) -> None:
        self._batch = batch
        self._dtype = np.dtype(batch.cell.precision)
        self.arrays = arrays or {"diverged": np.zeros(batch.shape, bool)}

    @property
    def all_diverged(self) -> bool:
        return bool(self.arrays["diverged"].all())

    @torch.no_grad()
    def add(self, snapshot: int, state: State) -> None:
        finite = state.weights.sum(-1).isfinite()
        weights = state.weights
        if not finite.all():
            # Decompositions raise on NaN, which would take the healthy paths down as well.
            weights = torch.where(finite[..., None], weights, 0)
        model = self._batch.model
        on_device = model.measure(weights, state.eta[:, :, None])
        if "coordinate" in model.extents:
            on_device["position"] = model.position(weights)
        measured = self._to_host(on_device)
        start = self.arrays["loss"][:, :, 0] if snapshot else measured["loss"]
        bounded = measured["loss"] / BLOW_UP <= np.maximum(start, 1)
        diverged = self.arrays["diverged"]
        diverged |= ~(finite.cpu().numpy() & bounded & np.isfinite(measured["loss"]))
        for name, values in measured.items():
            if name not in self.arrays:
                shape = (*self._batch.shape, len(self._batch.schedule.snapshots), *values.shape[2:])
                self.arrays[name] = np.full(shape, np.nan, self._dtype)
            self.arrays[name][~diverged, snapshot] = values[~diverged]

    @torch.no_grad()
    def finish(self, state: State) -> dict[str, np.ndarray]:
        return self.arrays | self._to_host(self._batch.model.measure_once(state.weights))

    def _to_host(self, measured: dict[str, Tensor]) -> dict[str, np.ndarray]:
        dtype = self._batch.model.dtype
        return {name: values.to("cpu", dtype).numpy() for name, values in measured.items()}
