"""Recording the measurements of a batch, snapshot by snapshot."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dropsde.engines.batch import Batch, State
from dropsde.engines.devices import free_bytes
from dropsde.errors import ScenarioError
from dropsde.objectives.measurements import measurements_of, values_for_requests
from dropsde.objectives.model import Tensors
from dropsde.objectives.optional import working_values
from dropsde.objectives.sites import Eta
from dropsde.objectives.snapshot import Snapshot
from dropsde.results.cells import Arrays
from dropsde.runtime.transfers import on_host
from dropsde.scenario.measurements import Measurement

# A loss this many times both its start and 1 is a blow-up that has merely not overflowed yet.
BLOW_UP = 1e4
# The limits of a block of snapshots on a GPU: their number, the memory that it takes to measure
# them, and the share of the run's steps for which a batch that has diverged may go unnoticed.
_BLOCK_SNAPSHOTS, _BLOCK_BYTES, _BLOCK_SHARE_OF_RUN = 64, 2**30, 0.25


class _Moment(NamedTuple):
    """What is measured of a state. Each tensor is (cell, replica, ...)."""

    weights: Tensor
    eta: Eta
    buffers: Tensors
    draws: Eta

    def copied(self) -> "_Moment":
        return _Moment.joined([self])

    @property
    def layout(self) -> list[torch.Size | None]:
        """Equal for moments that can be joined."""
        return [None if values is None else values.shape for values in self.eta]

    @staticmethod
    def joined(moments: Sequence["_Moment"]) -> "_Moment":
        """Return new tensors, in which each later moment's cells follow those of the one before."""
        weights, eta, buffers, draws = zip(*moments, strict=True)
        return _Moment(
            torch.cat(weights),
            _joined_noise(eta),
            {name: torch.cat([tensors[name] for tensors in buffers]) for name in buffers[0]},
            _joined_noise(draws),
        )


def _joined_noise(moments: Sequence[Eta]) -> Eta:
    return [None if site[0] is None else torch.cat(site) for site in zip(*moments, strict=True)]


class Recording:
    """The measurements of a batch so far.

    `arrays` are (cell, replica, snapshot, ...), and `diverged` is (cell, replica). A path is NaN
    from where it diverges. An experiment gives its own `measurements`, which must include the loss
    and are kept in float64.

    On a GPU, copies of the states wait there until they make a block. That is measured in one pass,
    as if its snapshots were further cells, and only then does the host wait for the results.
    """

    def __init__(self, batch: Batch, measurements: Mapping[str, Measurement] | None = None) -> None:
        self._batch = batch
        self._dtype = torch.float64 if measurements else batch.replicas.dtype
        self._measurements = measurements or measurements_of(batch.measured)[0]
        self._arrays: Arrays = {"diverged": np.zeros(batch.shape, bool)}
        # The snapshots that are not measured yet, by their indices.
        self._waiting: dict[int, _Moment] = {}
        self._block_length, self._times = _block_length(batch), batch.timeline.times

    @property
    def arrays(self) -> Arrays:
        self._measure_waiting()
        return self._arrays

    @arrays.setter
    def arrays(self, arrays: Arrays) -> None:
        self._arrays, self._waiting = arrays, {}

    @property
    def all_diverged(self) -> bool:
        """Whether every path had diverged by the last snapshot that has been measured."""
        return bool(self._arrays["diverged"].all())

    @torch.no_grad()
    def add(self, index: int, state: State) -> None:
        """Record a state as the snapshot with this index."""
        eta, draws = self._batch.noise_at(state), self._batch.fresh_draws(state)
        moment = _Moment(state.weights, eta, state.buffers, draws)
        if self._waiting and moment.layout != next(iter(self._waiting.values())).layout:
            self._measure_waiting()
        timeline, first = self._batch.timeline, min(self._waiting, default=index)
        is_last = len(self._waiting) + 1 >= self._block_length or (
            timeline.snapshots[index] - timeline.snapshots[first]
            >= _BLOCK_SHARE_OF_RUN * timeline.steps
        )
        self._waiting[index] = moment if is_last else moment.copied()
        if is_last:
            self._measure_waiting()

    @torch.no_grad()
    def _measure_waiting(self) -> None:
        """Measure the snapshots that wait, and note which paths have diverged."""
        if not self._waiting:
            return
        indices, moments = list(self._waiting), list(self._waiting.values())
        self._waiting = {}
        snapshot, is_finite = self._snapshot_of(
            _Moment.joined(moments) if len(moments) > 1 else moments[0]
        )
        shape, arrays = (len(indices), *self._batch.shape), self._arrays
        loss, finite = (
            values.reshape(shape)
            for values in on_host([snapshot.training["loss"], is_finite], self._dtype)
        )
        start = arrays["loss"][:, :, 0] if indices[0] else loss[0]
        is_sound = (finite > 0) & (loss / BLOW_UP <= np.maximum(start, 1)) & np.isfinite(loss)
        healthy = np.logical_and.accumulate(is_sound) & ~arrays["diverged"]
        arrays["diverged"] = ~healthy[-1]
        snapshot.healthy = healthy.reshape(-1, shape[2])
        # Only a user's code reads the time, and its blocks have one snapshot.
        snapshot.time = self._times[indices[0]]
        for name, values in self._measure(snapshot, evolving=True).items():
            extents = values.shape[2:]
            if name not in arrays:
                whole = (*shape[1:], len(self._batch.timeline.snapshots), *extents)
                arrays[name] = np.full(whole, np.nan, values.dtype)
            by_snapshot = values.reshape(*shape, *extents)
            for index, paths, measured in zip(indices, healthy, by_snapshot, strict=True):
                arrays[name][paths, index] = measured[paths]

    @torch.no_grad()
    def finish(self, state: State) -> Arrays:
        """Return all arrays, with the measurements that are taken only at the end.

        Those are (cell, replica, ...), and NaN for a diverged path.
        """
        diverged = self.arrays["diverged"]
        snapshot = Snapshot(self._batch.measured, state.weights, (), state.buffers)
        final = {
            name: np.where(diverged.T, np.nan, values.T).T
            for name, values in self._measure(snapshot, evolving=False).items()
        }
        return self.arrays | final

    def _snapshot_of(self, moment: _Moment) -> tuple[Snapshot, Tensor]:
        """Return a moment ready for measuring, and which paths are finite, as (cell, replica)."""
        weights, finite = moment.weights, moment.weights.sum(-1).isfinite()
        if not (finite.is_cpu and finite.all()):
            # Decompositions raise on NaN, which would take the healthy paths down as well.
            weights = torch.where(finite[..., None], weights, 0)
        objective = self._batch.measured
        return Snapshot(objective, weights, moment.eta, moment.buffers, draws=moment.draws), finite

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
                self._arrays.setdefault("fault", np.full(self._batch.shape, str(error)))
                continue
            if values is not None:
                measured[name] = values
        return dict(zip(measured, on_host(list(measured.values()), self._dtype), strict=True))


def _block_length(batch: Batch) -> int:
    """Return how many snapshots of a batch are measured at once.

    A user's code sees each at its time, since it may depend on more than the state.
    """
    replicas = batch.replicas
    if replicas.device.type != "cuda" or batch.cell.code:
        return 1
    noise = sum(sampler.masks * sampler.width for sampler in batch.samplers)
    per_path = working_values(batch.measured) + values_for_requests(batch.measured) + 2 * noise
    values = math.prod(batch.shape) * per_path
    room = min(_BLOCK_BYTES, free_bytes(str(replicas.device)) // 4)
    return max(1, min(_BLOCK_SNAPSHOTS, room // (values * replicas.dtype.itemsize)))
