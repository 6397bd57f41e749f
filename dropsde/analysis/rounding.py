"""Do a long run's updates fall below what float32 can add to its weights?"""

from dataclasses import dataclass, field
from typing import cast

import numpy as np

from dropsde.engines.choice import engine_of, probing_engine
from dropsde.results.cells import Arrays, CellStore, is_model_state
from dropsde.results.statistics import spread_over
from dropsde.runner.job import Job, Method, Simulate, Simulation, Task
from dropsde.runner.plan import Plan

MAX_JOBS = 8
# The share of the weights' norm that rounding may cost a whole run.
TOLERANCE = 0.01
_EPSILON = float(np.finfo(np.float32).eps)
_SHARE_OF_RUN, _FUSED_WORK, _TORCH_STEPS = 0.02, 2e7, 500


@dataclass(frozen=True)
class BesideFloat64(Method):
    """Go on from a run's last weights in both precisions, on one noise.

    `lost` is the distance between the two moves, scaled up to the whole run and relative to the
    weights' norm. Of twice `steps` steps only the later count, once stiff directions have relaxed.
    """

    name = "beside float64"
    most_replicas = 1

    steps: int
    weights: np.ndarray = field(compare=False)

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        ends = np.array([cast(BesideFloat64, job.method).weights for job in task.jobs])
        single, double = (self._move(task, ends, each) for each in ("float32", "float64"))
        size = np.linalg.norm(ends, axis=-1) * self.steps + 1e-300
        lost, speed = (np.linalg.norm(each, axis=-1) / size for each in (double - single, double))
        # Paths that move faster than this part by chance, and not because their updates vanish.
        return {"lost": np.where(speed < 10 * _EPSILON, lost * task.footprint.timeline.steps, 0)}

    def _move(self, task: Task, ends: np.ndarray, precision: str) -> np.ndarray:
        batch = task.batch(change=lambda cell: cell.but(precision=precision))
        state, engine = batch.start(), probing_engine(batch.cell)(batch)
        state.weights[:] = batch.replicas.tensor(ends)
        engine.advance(state, self.steps)
        relaxed = state.weights.clone()
        engine.advance(state, self.steps)
        return (state.weights - relaxed).double().cpu().numpy()


def rounding_experiments(plan: Plan, store: CellStore) -> list[Job]:
    """List them for runs and baselines that are long enough to lose more than the tolerance."""
    long_enough = [
        job
        for job, footprint in plan.footprints.items()
        if isinstance(job.method, Simulation)
        and job.cell.precision == "float32"
        and footprint.timeline.steps * _EPSILON / 2 > TOLERANCE
    ]
    found = []
    # The weakest drift is the first to vanish.
    for job in spread_over(sorted(long_enough, key=_drift_per_step), MAX_JOBS):
        footprint, state = plan.footprints[job], store.gathered(job.key, [0], is_model_state)
        if "_weights" in state and np.isfinite(state["_weights"]).all():
            work = footprint.parameters * (footprint.timeline.examples_per_step or 1)
            affordable = _FUSED_WORK / work if engine_of(job.cell).is_fused else _TORCH_STEPS
            steps = max(1, int(min(affordable, _SHARE_OF_RUN * footprint.timeline.steps)))
            found.append(job.by(BesideFloat64(steps, state["_weights"])))
    return found


def _drift_per_step(job: Job) -> float:
    step = getattr(job.cell.dynamics, "dt", 1) * job.cell.dynamics.drift_speed
    return step * (job.variance or job.cell.noise.variance or 1)
