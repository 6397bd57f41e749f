"""The experiment of the step check: a run's first steps again, each cut in two."""

from dataclasses import dataclass, replace
from typing import Any, cast

from dropsde.engines.batch import Batch
from dropsde.engines.choice import probing_engine
from dropsde.noise.halving import Bridged, HeldOver
from dropsde.noise.process import NoiseProcess
from dropsde.noise.stream import SITES
from dropsde.results.cells import Arrays
from dropsde.runner.job import Method, Simulate, Task
from dropsde.runner.recording import Recording
from dropsde.scenario.measurements import COMMON
from dropsde.scenario.noise import Gaussian

QUANTITIES = ("loss", "regularizer")
_STANDARD = cast(Gaussian, Gaussian.read({"kind": "gaussian", "sigma": 1}))


@dataclass(frozen=True)
class CutSteps(Method):
    """Take a run's steps up to the last of `stops`, each in one or two `pieces`, on its noise."""

    name = "cut steps on the run's noise"
    most_replicas = 8

    stops: tuple[int, ...]
    pieces: int

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        batch = coarse = self._batch(task, 1)
        state = task.start(coarse)
        if self.pieces == 2:
            batch = self._batch(task, 2)
            batch.processes[:] = [_halved(coarse, k) for k in range(len(coarse.processes))]
            state.step = batch.timeline.first_step
        recording = Recording(batch, {name: COMMON[name] for name in QUANTITIES})
        return simulate(probing_engine(batch.cell)(batch), state, recording)

    def _batch(self, task: Task, pieces: int) -> Batch:
        whole, steps = task.footprint.timeline, self.stops[-1]
        timeline = replace(
            whole,
            steps=pieces * steps,
            duration=steps * whole.dt,
            snapshots=(0, *(pieces * stop for stop in self.stops)),
            first_step=pieces * whole.first_step,
        )
        return task.batch(timeline=timeline)


def _halved(coarse: Batch, number: int) -> Any:
    process = coarse.processes[number]
    if not process.correlated:
        return HeldOver(process, 2)
    # The last site numbers are free, so these normals are independent of every noise.
    address = process.width, process.masks, SITES - 1 - number
    normals = NoiseProcess([_STANDARD], 1, coarse.replicas, *address)
    return Bridged(process, normals, coarse.timeline.dt)
