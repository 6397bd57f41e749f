"""A part of the noise check: does a noise with a schedule have the right moments along the run?

At several stages of the run, the sampler takes a few steps for many units. From one step to the
next, with the variances v and v' and the correlation rho, the exact mean square change is

    v + v' - 2 rho sqrt(v v')    where the variance only scales the values,
    v + v' - 2 rho min(v, v')    for a mask.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr

from dropsde.analysis.base import Outcome
from dropsde.analysis.decision import Decision
from dropsde.noise.process import Process
from dropsde.noise.sampler import NoiseSampler
from dropsde.noise.stream import Replicas
from dropsde.results.cells import Arrays
from dropsde.runner.job import Job, Method, Simulate, Task
from dropsde.scenario.timeline import Timeline

MOMENTS = ("variance", "mean square change over a step")
_STAGES, _STEPS, _UNITS = 8, 16, 4096
# A smaller moment is measured in units of this share of its largest value along the run.
_LEAST_SHARE = 0.05


@dataclass(frozen=True)
class ScheduledMoments(Method):
    """Measure the `MOMENTS` of one of a cell's noises at several stages of the run.

    It stores each one's `departure` from the exact value, relative to that, and the standard
    `error` of the departure. Both are (stage, moment).
    """

    name = "moments along a schedule"
    most_replicas = 1

    noise_key: str

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        by_job = np.array([self._measure(job, task.footprint.timeline) for job in task.jobs])
        return {"departure": by_job[:, None, 0], "error": by_job[:, None, 1]}

    def _measure(self, job: Job, timeline: Timeline) -> tuple[np.ndarray, np.ndarray]:
        process = job.cell.noises[self.noise_key].process_along(timeline.in_steps)
        replicas = Replicas(job.cell.seed, [0], torch.float64, torch.device("cpu"))
        sampler = NoiseSampler([process], timeline.dt, replicas, _UNITS)
        count = min(_STEPS, timeline.steps)
        starts = timeline.first_step + np.linspace(0, timeline.steps - count, _STAGES).astype(int)
        by_unit, exact_by_stage = [], []
        for start in starts.tolist():
            steps = np.arange(start, start + count + 1, dtype=float)
            state = sampler.draw(start) if process.correlated else None
            drawn = sampler.block(state, start, count + 1)[0, 0, : count + 1, 0].numpy()
            eta = process.amplitude(steps)[:, None] * drawn
            by_unit.append([(eta**2).mean(0), (np.diff(eta, axis=0) ** 2).mean(0)])
            exact_by_stage.append(_exact_moments(process, steps, timeline.dt))
        measured, exact = np.array(by_unit), np.array(exact_by_stage)
        error = measured.std(-1) / math.sqrt(_UNITS)
        if not process.variance_only_scales:
            # Rare flips of a mask may not occur at all, and then their scatter says nothing.
            error = np.maximum(error, (1 + process.peak_variance) * np.sqrt(exact / _UNITS / count))
        scale = np.maximum(exact, _LEAST_SHARE * exact.max(0))
        # A frozen noise does not change, and a schedule may miss the run.
        scale[scale < 1e-12 * process.peak_variance] = np.nan
        return (measured.mean(-1) - exact) / scale, error / scale


def decide(outcomes: list[Outcome], tolerance: float, resolution: float) -> Decision:
    """Decide on the departures, as (process, stage, moment). Imprecise ones are left out."""
    departure, error = (
        xr.DataArray(np.array([outcome.arrays[name][0] for outcome in outcomes]))
        for name in ("departure", "error")
    )
    return Decision(departure.where(error < resolution / 4), error, math.inf, tolerance, resolution)


def _exact_moments(process: Process, steps: np.ndarray, dt: float) -> list[float]:
    """Return the exact `MOMENTS`, on average over some consecutive steps."""
    variances = process.drawn_variance(steps) * process.amplitude(steps) ** 2
    before, after = variances[:-1], variances[1:]
    shared = np.sqrt(before * after) if process.variance_only_scales else np.minimum(before, after)
    rho = np.exp(-process.decay(steps[:-1], dt)) if process.decay_rates else process.correlation(dt)
    return [variances.mean(), max(0.0, (before + after - 2 * rho * shared).mean())]
