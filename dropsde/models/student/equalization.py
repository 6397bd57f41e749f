"""The student's experiment for the `rate` analysis: how fast do the units' norms equalize?

Units that lie on one teacher ray form a cluster. The loss depends only on the sum of their norms,
so the noise alone moves the norms towards each other.
"""

from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from dropsde.analysis.rate import RateExperiment, Rates
from dropsde.engines.choice import engine_for_given_noise, engine_of
from dropsde.models.student.model import Student
from dropsde.models.student.settings import StudentTeacher
from dropsde.objectives.base import build_objective
from dropsde.results.cells import Arrays
from dropsde.runner.baselines.theories import MAX_VARIANCE, SLOW_NOISE, STRONG_NOISE, first_doubt
from dropsde.runner.job import Job, Simulate, Task
from dropsde.runner.recording import Recording
from dropsde.scenario import support
from dropsde.scenario.measurements import COMMON, Measurement
from dropsde.scenario.timeline import Timeline
from dropsde.theory.equalization import cluster_spectrum, descent_slowdown, flow_slowdown

# What the student's theory covers.
IMPLEMENTS = (
    support.GAUSSIAN_OR_MASK,
    support.PLAIN_STEPS,
    support.ON_UNITS,
    "dynamics.method=heun model.kind model.width model.dim model.beta model.teacher.* model.init.*",
)
# The number of snapshots to which the decay is fitted.
_POINTS = 20
# The largest dim * teachers, which is the size of the matrix that the prediction diagonalizes.
_MAX_CLUSTER_PARAMETERS = 500
# The longest experiment: in steps * weights on a fused kernel, and in steps on the torch engine.
_FUSED_WORK, _TORCH_STEPS = 4e8, 500
# The rate is missed by about twice the variance times the share of the noise that is followed.
_MAX_FOLLOWED_VARIANCE = 0.035
_NORMS = Measurement("norms", lambda snapshot: snapshot.model.directions(snapshot.weights)[0])


@dataclass(frozen=True)
class Equalization(RateExperiment):
    """Start on the teacher's rays with unequal norms, and fit the decay of the inequality.

    `steps` are the snapshots, and `rows` (unit, dim) is the start. `averaged_rate` is the averaged
    flow's decay per step, rate * v * (beta / n)^2 * dt, and `predicted` is the theory's rate
    relative to that. `curvatures` are the Hessian's eigenvalues, times the rate or the lr.
    """

    name = "equalization"

    steps: tuple[int, ...]
    averaged_rate: float
    rows: np.ndarray = field(compare=False)
    teachers: int = field(compare=False)
    predicted: float = field(compare=False)
    curvatures: np.ndarray = field(compare=False)

    def doubt(self, job: Job) -> str | None:
        variance = job.cell.noise.variance
        is_slow = variance * (1 - self.predicted) > _MAX_FOLLOWED_VARIANCE
        return first_doubt({STRONG_NOISE: variance > MAX_VARIANCE, SLOW_NOISE: is_slow})

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        """Simulate from `rows` and record the norms, unless the run is too short for a fit."""
        if len(self.steps) < 4:
            return {}
        whole, last = task.footprint.timeline, self.steps[-1]
        shorter = replace(whole, steps=last, duration=last * whole.dt, snapshots=self.steps)
        batch = task.batch(timeline=replace(shorter, first_step=0))
        state = batch.start()
        state.weights[:] = batch.replicas.tensor(self.rows).flatten()
        recording = Recording(batch, {"loss": COMMON["loss"], "norms": _NORMS})
        return simulate(engine_for_given_noise(batch.cell)(batch), state, recording)

    def rates(self, arrays: Arrays) -> Rates:
        """Fit the decay of the inequality's component along the initial one."""
        measured, e_foldings = np.full(len(arrays["replica"]), np.nan), 0.0
        if "norms" in arrays:
            start = _inequality(np.linalg.norm(self.rows, axis=1), self.teachers)
            remaining = _inequality(arrays["norms"][:, 1:], self.teachers) @ start / (start @ start)
            measured = _decay_rates(np.array(self.steps[1:]), remaining.T) / self.averaged_rate
            e_foldings = self.steps[-1] * self.averaged_rate * self.predicted
        return Rates(
            "norm-equalization rate",
            measured,
            self.predicted,
            e_foldings,
            self.curvatures,
        )


def equalization_job(job: Job, timeline: Timeline) -> Job | None:
    """Return the experiment's job for a run, or None if the theory does not cover the run.

    It starts at zero loss, and lasts one predicted e-folding time, or as long as the run.
    """
    cell, settings = job.cell, cast(StudentTeacher, job.cell.model)
    teachers, width = settings.teacher.width, settings.width
    if (
        support.unimplemented(cell, *IMPLEMENTS)
        or not (cell.noise.variance and cell.noise.decay_rate)
        or width < 2 * teachers
        or settings.dim * teachers > _MAX_CLUSTER_PARAMETERS
    ):
        return None
    teacher = cast(Student, build_objective(cell, [0]).model).teacher.double().numpy()
    lengths, clusters = np.linalg.norm(teacher, axis=1), np.arange(width) % teachers
    rays, counts, gain = teacher / lengths[:, None], np.bincount(clusters), settings.scale / width
    unequal = 1 + _inequality(np.linspace(-0.5, 0.5, width), teachers)
    norms = (lengths / teachers / counts / gain)[clusters] * unequal

    (curvatures, shares), speed = cluster_spectrum(rays, counts, gain), cell.dynamics.speed
    if cell.dynamics.is_continuous and cell.noise.correlated:
        predicted = flow_slowdown(curvatures, shares, speed, cell.noise.decay_rate)
    else:
        persistence = np.exp(-cell.noise.decay_rate * timeline.dt)
        predicted = descent_slowdown(curvatures, shares, speed * timeline.dt, persistence)
    averaged_rate = cell.slow_rate * gain**2 * timeline.dt
    affordable = _FUSED_WORK / (width * settings.dim) if engine_of(cell).is_fused else _TORCH_STEPS
    steps = np.linspace(
        0, min(timeline.steps, affordable, 1 / (averaged_rate * predicted)), _POINTS + 1
    )
    snapshots = tuple(np.unique(steps.round().astype(int)).tolist())
    rows = norms[:, None] * rays[clusters]
    return job.by(
        Equalization(snapshots, averaged_rate, rows, teachers, predicted, speed * curvatures)
    )


def _inequality(norms: np.ndarray, teachers: int) -> np.ndarray:
    """Return the norms less the mean of their cluster. Unit j lies on ray j mod `teachers`."""
    clusters = np.arange(norms.shape[-1]) % teachers
    members = np.eye(teachers)[clusters]
    return norms - (norms @ members / members.sum(0))[..., clusters]


def _decay_rates(steps: np.ndarray, remaining: np.ndarray) -> np.ndarray:
    """Fit an exponential decay to `remaining` (snapshot, replica), and return each replica's rate.

    One replica's values may be negative, so the logarithm is linearized about their mean. The mean
    of the rates is then the decay rate of the mean.
    """
    mean = remaining.mean(1, keepdims=True)
    if not (np.isfinite(mean) & (mean > 0)).all():
        return np.full(remaining.shape[1], np.nan)
    return -np.polyfit(steps, np.log(mean) + remaining / mean - 1, 1)[0]
