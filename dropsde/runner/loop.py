"""The one loop: advance, record, checkpoint, report."""

from bisect import bisect_right
from collections.abc import Callable
from time import perf_counter

from dropsde.engines.base import Engine
from dropsde.engines.batch import State
from dropsde.engines.torch_engine import GRAPH_STEPS
from dropsde.results.cells import Arrays
from dropsde.runner.checkpoint import Checkpoint
from dropsde.runner.recording import Recording

# Ctrl-C should be felt at once.
_SECONDS_PER_CALL = 0.1


class Paused(BaseException):
    """A `report` raises this to stop its batch at a fresh checkpoint."""


def simulate(
    engine: Engine,
    state: State,
    recording: Recording,
    checkpoint: Checkpoint | None = None,
    report: Callable[[float], None] = lambda share: None,
) -> Arrays:
    """Move `state` to the end of the engine's batch. `report` gets the share that is done."""
    timeline = engine.batch.timeline
    if not (checkpoint and checkpoint.restore(state, recording)):
        recording.add(0, state)
    # Steps that come in shorter calls are not replayed, and so would stay slow enough to keep the
    # calls short.
    stride = unit = GRAPH_STEPS if getattr(engine, "uses_graphs", False) else 1
    while (done := state.step - timeline.first_step) < timeline.steps:
        if recording.all_diverged:
            break
        snapshot = bisect_right(timeline.snapshots, done)
        count = min(stride, timeline.snapshots[snapshot] - done)
        started = perf_counter()
        engine.advance(state, count)
        affordable = _SECONDS_PER_CALL * count / max(perf_counter() - started, 1e-6)
        stride = unit * max(1, min(int(affordable), 8 * stride, engine.longest_block) // unit)
        if done + count == timeline.snapshots[snapshot]:
            recording.add(snapshot, state)
        if checkpoint and checkpoint.is_due:
            checkpoint = _saved(checkpoint, engine, state, recording)
        try:
            report((done + count) / timeline.steps)
        except Paused:
            if checkpoint:
                _saved(checkpoint, engine, state, recording)
            raise
    return recording.finish(state)


def _saved(
    checkpoint: Checkpoint, engine: Engine, state: State, recording: Recording
) -> Checkpoint | None:
    """Save the batch and return the checkpoint, unless a module has state that it would lack."""
    if engine.batch.model.hidden_state():
        return None
    checkpoint.save(state, recording)
    return checkpoint
