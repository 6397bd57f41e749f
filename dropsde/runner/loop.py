"""The one loop: advance, record, checkpoint, report."""

from bisect import bisect_right
from collections.abc import Callable
from time import perf_counter

import numpy as np

from dropsde.engines.base import Engine
from dropsde.engines.batch import State
from dropsde.runner.checkpoint import Checkpoint
from dropsde.runner.recording import Recording
from dropsde.simd.vector import padded

# A block of noise should stay in the processor's cache, and Ctrl-C should be felt at once.
_BLOCK_VALUES = {"cpu": 2**21, "cuda": 2**25}
_BLOCK_SECONDS = 0.1
_BLOCK_STEPS = 2**14


def simulate(
    engine: Engine,
    checkpoint: Checkpoint | None = None,
    report: Callable[[float], None] = lambda share: None,
) -> dict[str, np.ndarray]:
    """Run the engine's batch to its end. `report` gets the share of the steps that is done."""
    batch = engine.batch
    snapshots = batch.schedule.snapshots
    if checkpoint and (restored := checkpoint.restore(batch)):
        state, recording = restored
    else:
        state, recording = batch.start(), Recording(batch)
        recording.add(0, state)

    stride, longest = 1, _longest_block(engine)
    while state.step < batch.schedule.steps and not recording.all_diverged:
        snapshot = bisect_right(snapshots, state.step)
        count = min(stride, snapshots[snapshot] - state.step)
        started = perf_counter()
        engine.advance(state, count)
        steps_per_second = count / max(perf_counter() - started, 1e-6)
        stride = max(1, min(int(_BLOCK_SECONDS * steps_per_second), 8 * stride, longest))
        if state.step == snapshots[snapshot]:
            recording.add(snapshot, state)
        if checkpoint:
            checkpoint.save_if_due(state, recording)
        report(state.step / batch.schedule.steps)
    return recording.finish(state)


def advance_to(engine: Engine, state: State, step: int) -> None:
    """Advance without recording, for the short experiments that analyses make."""
    while state.step < step:
        engine.advance(state, max(1, min(_longest_block(engine), step - state.step)))


def _longest_block(engine: Engine) -> int:
    batch = engine.batch
    cells, replicas = batch.shape
    per_step = (
        cells * (1 if engine.draws_own_masks else batch.masks_per_step) * padded(batch.model.width)
    )
    per_step += batch.cell.batch_size or 0
    return min(_BLOCK_STEPS, _BLOCK_VALUES[batch.model.device.type] // (replicas * per_step))
