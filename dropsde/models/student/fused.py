"""The student on its CPU kernel."""

from typing import cast

import numpy as np

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State
from dropsde.models.student.kernel import Problem, Sample, Steps, Workspace, advance_paths
from dropsde.models.student.kernel_gradients import capacity
from dropsde.models.student.model import Student
from dropsde.scenario import support
from dropsde.simd.kernel import share_out

POPULATION = (
    support.PLAIN_STEPS,
    support.STEP_SCHEDULE,
    support.ON_UNITS,
    support.WINDOW,
    "dynamics.method=heun model.kind model.width model.dim model.beta model.teacher.*",
    "model.init.* model.mirrored",
)


class FusedStudent(Engine):
    implements = (*POPULATION, support.MINIBATCHES, "model.samples dynamics.max_norm")
    is_fused = True

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self._model = model = cast(Student, batch.model)
        teacher = model.teacher.numpy()
        count = model.width + len(teacher)
        readout, teacher_gains = np.zeros((2, capacity(count)), teacher.dtype)
        readout[: model.width] = model.gains.numpy()
        teacher_gains[model.width : count] = -1 / len(teacher)
        heun, max_norm = batch.cell.uses_heun, batch.cell.max_norm or 0.0
        self._problem = Problem(teacher, readout, teacher_gains, batch.variances, heun, max_norm)

    def advance_block(self, state: State, count: int) -> None:
        block = self.batch.take(state, count)
        weights = self._model.units(state.weights).numpy()
        problem = self._problem._replace(variances=block.variances.astype(weights.dtype))
        steps, sample = Steps(block.eta[0].numpy(), block.lookahead, block.step_sizes), None
        if examples := self.batch.objective.sample:
            inputs, labels = examples.train.inputs.numpy(), examples.train.targets[..., 0].numpy()
            sample = Sample(inputs, labels, block.all_rows(), block.sizes)

        def advance_share(start: int, stop: int) -> None:
            work = Workspace.allocate(weights.shape[-1], problem.readout.size, weights.dtype)
            advance_paths(weights, problem, steps, sample, work, start, stop)

        share_out(advance_share, weights.shape[0] * weights.shape[1])
