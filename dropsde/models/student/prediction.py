"""The student's `predicted` baseline, and the range of settings in which it holds."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from dropsde.engines.batch import Batch
from dropsde.models.student.equalization import IMPLEMENTS
from dropsde.models.student.model import Student
from dropsde.models.student.settings import StudentTeacher
from dropsde.noise.laws import MaskProcess
from dropsde.runner.baselines.predicted import Predicted, Prediction
from dropsde.runner.baselines.theories import first_doubt
from dropsde.runner.job import Job
from dropsde.scenario import Cell, support
from dropsde.scenario.schedule import CurveOf
from dropsde.scenario.timeline import Timeline
from dropsde.schedules import CONSTANT, Constant, Product, Schedule
from dropsde.theory import student_closure

# With fewer correlation times in the run than this, the loss under telegraph noise was half off.
_FEWEST_REDRAWS = 10
_SLOW_MASK = "a mask is redrawn too rarely to be taken for OU noise"
# The largest variance for each correlation time in the run, of which at least one is counted.
_VARIANCE_PER_REDRAW = 0.07
_FEW_REDRAWS = "the run has too few correlation times for noise of this strength"


@dataclass(frozen=True)
class StudentClosure(Predicted):
    """Predicts a student's whole run from its initial weights, by `theory.student_closure`."""

    name = "student closure"
    implements = (*IMPLEMENTS, support.SCHEDULES)

    def objection(self, job: Job) -> str | None:
        cell, most = job.cell, student_closure.MAX_STUDENT_WEIGHTS
        if objection := super().objection(job):
            return objection
        if (size := cell.model.width * cast(StudentTeacher, cell.model).dim) > most:
            return f"{size:,} weights are too many; the limit is {most}"
        if cell.noise.correlated and not cell.dynamics.is_continuous:
            return "for correlated noise the theory needs a flow"
        return None

    def doubt(self, job: Job) -> str | None:
        noise, timeline = job.cell.noise, Timeline.of(job.cell, None)
        redraws = noise.decay_rate * timeline.duration
        if gammas := noise.process_along(timeline.in_time).decay_rates:
            redraws = gammas.integral(timeline.duration) - gammas.integral(0.0)
        is_mask = isinstance(noise.process, MaskProcess) and noise.variance > 0
        return first_doubt(
            {
                _SLOW_MASK: is_mask and redraws < _FEWEST_REDRAWS,
                _FEW_REDRAWS: noise.variance > _VARIANCE_PER_REDRAW * max(1, redraws),
            }
        )

    def predict(self, batch: Batch) -> Prediction:
        timeline, is_flow = batch.timeline, batch.cell.noise.correlated
        curve_of = timeline.in_time if is_flow else timeline.in_steps
        alike: dict[student_closure.Schedules | None, list[int]] = {}
        for position, cell in enumerate(batch.cells):
            alike.setdefault(_schedules_of(cell, curve_of), []).append(position)
        parts = [_predicted(batch, cells, schedules) for schedules, cells in alike.items()]
        order = np.concatenate(list(alike.values())).argsort()
        variables = {
            name: np.concatenate([getattr(part, name) for part in parts])[order]
            for name in ("norm_spread", "regularizer", "loss")
        }
        flags = {
            reason: np.concatenate([part.flags[reason] for part in parts])[order]
            for reason in parts[0].flags
        }
        return Prediction(variables, flags)


def _predicted(
    batch: Batch, positions: list[int], schedules: student_closure.Schedules | None
) -> student_closure.StudentPrediction:
    """Predict those cells of a batch that share their schedules, as (cell, replica, snapshot)."""
    model, timeline = cast(Student, batch.model), batch.timeline
    start, teacher = model.units(model.initial_weights()).numpy(), model.teacher.numpy()
    noises = [batch.cells[position].noise for position in positions]
    variances = np.array([[noise.variance] for noise in noises])
    beta, speeds = model.settings.scale, batch.speeds[positions, None]
    if batch.cell.noise.correlated:
        return student_closure.predict_student_flow(
            start,
            teacher,
            beta=beta,
            variance=variances,
            gamma=[[noise.decay_rate] for noise in noises],
            rate=speeds,
            times=timeline.times,
            schedules=schedules,
        )
    # A flow under fresh noise is descent with the step rate * dt.
    return student_closure.predict_student_descent(
        start,
        teacher,
        beta=beta,
        variance=variances,
        lr=speeds * timeline.dt,
        steps=timeline.snapshots,
        schedules=schedules,
    )


def _schedules_of(cell: Cell, curve_of: CurveOf) -> student_closure.Schedules | None:
    """Return a cell's schedules as shares of their peaks, or None if it has none."""

    def share_of(peak: float, schedule: Schedule | None) -> Schedule:
        return Product((schedule, Constant(1 / peak))) if schedule and peak else CONSTANT

    if not cell.schedules:
        return None
    process, dynamics = cell.noise.process_along(curve_of), cell.dynamics
    return student_closure.Schedules(
        variance=share_of(process.peak_variance, process.variances),
        gamma=share_of(process.decay_rate, process.decay_rates),
        lr=share_of(dynamics.speed, dynamics.speeds(curve_of)),
        corners=tuple(time for key in cell.schedules.values() for time in curve_of(key).times),
    )
