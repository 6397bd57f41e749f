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
from dropsde.scenario.timeline import Timeline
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
    implements = IMPLEMENTS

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
        noise = job.cell.noise
        redraws = noise.decay_rate * Timeline.of(job.cell, None).duration
        is_mask = isinstance(noise.process, MaskProcess) and noise.variance > 0
        return first_doubt(
            {
                _SLOW_MASK: is_mask and redraws < _FEWEST_REDRAWS,
                _FEW_REDRAWS: noise.variance > _VARIANCE_PER_REDRAW * max(1, redraws),
            }
        )

    def predict(self, batch: Batch) -> Prediction:
        model, timeline, noise = cast(Student, batch.model), batch.timeline, batch.cell.noise
        start, teacher = model.units(model.initial_weights()).numpy(), model.teacher.numpy()
        variances, decay_rates = np.array(
            [[cell.noise.variance, cell.noise.decay_rate] for cell in batch.cells]
        ).T
        shared = {"beta": model.settings.scale, "variance": variances[:, None]}
        speeds = batch.speeds[:, None]
        if noise.correlated:
            predicted = student_closure.predict_student_flow(
                start,
                teacher,
                **shared,
                gamma=decay_rates[:, None],
                rate=speeds,
                times=timeline.times,
            )
        else:
            # A flow under fresh noise is descent with the step rate * dt.
            predicted = student_closure.predict_student_descent(
                start, teacher, **shared, lr=speeds * timeline.dt, steps=timeline.snapshots
            )
        variables = {
            name: getattr(predicted, name) for name in ("norm_spread", "regularizer", "loss")
        }
        return Prediction(variables, predicted.flags)
