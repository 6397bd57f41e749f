"""The `predicted` baseline of a soft committee machine, and the settings in which it holds."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from dropsde.engines.batch import Batch
from dropsde.models.network.settings import MLP
from dropsde.models.network.teacher import Teacher
from dropsde.noise.laws import MaskProcess
from dropsde.runner.baselines.predicted import Predicted, Prediction
from dropsde.runner.baselines.theories import first_doubt
from dropsde.runner.job import Job
from dropsde.scenario import Cell, support
from dropsde.theory.committee import CommitteeMachine

# The equations hold a number for every four units of the student and the teacher.
MAX_UNITS = 16
_FEWEST_INPUTS_PER_EXAMPLE = 100
_FEW_INPUTS = f"there are under {_FEWEST_INPUTS_PER_EXAMPLE} inputs for each example of a batch"
_PLATEAU = "with several teacher units, chance decides when a run leaves its plateau"


@dataclass(frozen=True)
class CommitteeEquations(Predicted):
    """Predicts online SGD of a soft committee machine by `theory.committee`, and no other mlp."""

    implements = (
        support.MINIBATCHES,
        support.ONLINE,
        support.ON_UNITS,
        support.NOT_RESCALED,
        f"process={MaskProcess.name} dynamics.kind=descent dynamics.lr dynamics.steps",
        "dynamics.slow_duration dynamics.weight_decay=0.0 model.kind model.width model.depth=1",
        "model.activation=erf model.readout model.init.* model.test_samples model.teacher.dim",
        "model.teacher.units model.teacher.scale model.teacher.label_noise",
    )

    def objection(self, job: Job) -> str | None:
        cell, model = job.cell, cast(MLP, job.cell.model)
        if not (cell.is_online and model.activation == "erf" and model.readout):
            return Predicted().objection(job)
        if objection := super().objection(job):
            return objection
        if cell.noise.correlated:
            return "the theory is for masks that are fresh at each step"
        if (units := model.width + Teacher(cell).settings.units) > MAX_UNITS:
            return f"{units:,} units are too many, with the teacher's; the limit is {MAX_UNITS}"
        return None

    def doubt(self, job: Job) -> str | None:
        machine = machine_of(job.cell)
        return first_doubt(
            {
                _FEW_INPUTS: machine.inputs_per_example < _FEWEST_INPUTS_PER_EXAMPLE,
                _PLATEAU: len(machine.teacher_readout) > 1,
            }
        )

    def predict(self, batch: Batch) -> Prediction:
        model, steps = batch.model, batch.timeline.snapshots
        students = model.unpack(model.initial_weights())["features.1.weight"].numpy()
        teacher = Teacher(batch.cell).weights()[0]
        starts = [rows @ rows.T for rows in (np.vstack([rows, teacher]) for rows in students)]
        # Replicas that start from zero have one solution.
        distinct, of_replica = np.unique(starts, axis=0, return_inverse=True)
        losses, regularizers = [], []
        for machine in map(machine_of, batch.cells):
            grams = np.array([machine.grams(start, steps) for start in distinct])[
                of_replica.ravel()
            ]
            losses.append(machine.loss(grams))
            regularizers.append(machine.regularizer(grams))
        return Prediction({"loss": np.array(losses), "regularizer": np.array(regularizers)}, {})


def machine_of(cell: Cell) -> CommitteeMachine:
    """Return the settings of the equations for a cell that they cover."""
    model, teacher, noise = cast(MLP, cell.model), Teacher(cell), cell.noise
    assert model.readout
    assert cell.batch_size
    return CommitteeMachine(
        units=model.width,
        readout=model.readout,
        teacher_readout=tuple(teacher.weights()[1][:, 0]),
        label_variance=teacher.settings.label_noise**2,
        keep_rate=1 / (1 + noise.variance),
        kept_value=noise.mean_scale * (1 + noise.variance),
        lr=cell.dynamics.speed,
        inputs_per_example=teacher.dim / cell.batch_size,
    )
