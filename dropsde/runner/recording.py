"""Recording the measurements of a batch, snapshot by snapshot."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from dropsde.engines.batch import Batch, State
from dropsde.errors import ScenarioError
from dropsde.objectives.measurements import Snapshot, measurements_of
from dropsde.results.cells import Arrays
from dropsde.scenario.measurements import Measurement

# A loss this many times both its start and 1 is a blow-up that has merely not overflowed yet.
BLOW_UP = 1e4


class Recording:
    """The measurements of a batch so far.

    `arrays` are (cell, replica, snapshot, ...), and `diverged` is (cell, replica). A path is NaN
    from where it diverges. An experiment gives its own `measurements`, which must include the loss
    and are kept in float64.
    """

    def __init__(self, batch: Batch, measurements: Mapping[str, Measurement] | None = None) -> None:
        self._batch = batch
        self._dtype = torch.float64 if measurements else batch.replicas.dtype
        self._measurements = measurements or measurements_of(batch.objective)[0]
        self.arrays: Arrays = {"diverged": np.zeros(batch.shape, bool)}

    @property
    def all_diverged(self) -> bool:
        return bool(self.arrays["diverged"].all())

    @torch.no_grad()
    def add(self, index: int, state: State) -> None:
        """Measure a state as the snapshot with this index, and note which paths have diverged."""
        snapshot, finite = self._snapshot_of(state)
        loss = self._to_host(snapshot.training["loss"])
        start = self.arrays["loss"][:, :, 0] if index else loss
        diverged = self.arrays["diverged"]
        diverged |= ~(finite & (loss / BLOW_UP <= np.maximum(start, 1)) & np.isfinite(loss))
        snapshot.healthy = ~diverged
        for name, values in self._measure(snapshot, evolving=True).items():
            if name not in self.arrays:
                shape = (*self._batch.shape, len(self._batch.timeline.snapshots), *values.shape[2:])
                self.arrays[name] = np.full(shape, np.nan, values.dtype)
            self.arrays[name][snapshot.healthy, index] = values[snapshot.healthy]

    @torch.no_grad()
    def finish(self, state: State) -> Arrays:
        """Return all arrays, with the measurements that are taken only at the end.

        Those are (cell, replica, ...), and NaN for a diverged path.
        """
        diverged = self.arrays["diverged"]
        snapshot = Snapshot(self._batch.objective, state.weights, (), state.buffers)
        final = {
            name: np.where(diverged.T, np.nan, values.T).T
            for name, values in self._measure(snapshot, evolving=False).items()
        }
        return self.arrays | final

    def _snapshot_of(self, state: State) -> tuple[Snapshot, np.ndarray]:
        """Return the state ready for measuring, and which paths are finite, as (cell, replica)."""
        weights, finite = state.weights, state.weights.sum(-1).isfinite()
        if not finite.all():
            # Decompositions raise on NaN, which would take the healthy paths down as well.
            weights = torch.where(finite[..., None], weights, 0)
        snapshot = Snapshot(
            self._batch.objective, weights, self._batch.noise_at(state), state.buffers
        )
        return snapshot, finite.cpu().numpy()

    def _measure(self, snapshot: Snapshot, evolving: bool) -> Arrays:
        """Take either the measurements that evolve, or those of the end."""
        measured = {}
        for name, measurement in self._measurements.items():
            try:
                values = measurement.compute(snapshot) if measurement.evolves == evolving else None
            except ScenarioError as error:
                if not error.key.startswith("record."):
                    raise
                # The run is worth more than one of its measurements.
                self.arrays.setdefault("fault", np.full(self._batch.shape, str(error)))
                continue
            if values is not None:
                measured[name] = self._to_host(values)
        return measured

    def _to_host(self, values: Tensor) -> np.ndarray:
        return values.to("cpu", self._dtype).numpy()
