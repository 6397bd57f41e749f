"""The student-teacher model on its CPU kernel."""

import numpy as np

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, Block, State
from dropsde.engines.kernels.relu_gradients import capacity
from dropsde.engines.kernels.student_teacher import Problem, Sample, Steps, Workspace, advance_paths
from dropsde.models.student_teacher import StudentTeacherModel
from dropsde.simd.kernel import share_out


class FusedStudentTeacher(Engine):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        assert isinstance(batch.model, StudentTeacherModel)
        self._model = model = batch.model
        teacher = model.teacher.numpy()
        count = model.width + len(teacher)
        readout, teacher_gains = np.zeros((2, capacity(count)), teacher.dtype)
        readout[: model.width] = model.readout.numpy()
        teacher_gains[model.width : count] = -1 / len(teacher)
        variances = batch.variances.astype(teacher.dtype)
        heun, max_norm = batch.cell.uses_heun, batch.cell.max_norm or 0.0
        self._problem = Problem(teacher, readout, teacher_gains, variances, heun, max_norm)

    def advance(self, state: State, count: int) -> None:
        block = self.batch.take(state, count)
        steps = Steps(block.eta.numpy(), block.lookahead, block.step_sizes)
        sample = self._sample(block)
        weights = self._model.units(state.weights).numpy()

        def advance_share(start: int, stop: int) -> None:
            work = Workspace.allocate(weights.shape[-1], self._problem.readout.size, weights.dtype)
            advance_paths(weights, self._problem, steps, sample, work, start, stop)

        share_out(advance_share, weights.shape[0] * weights.shape[1])

    def _sample(self, block: Block) -> Sample | None:
        model = self._model
        if model.examples is None:
            return None
        return Sample(model.inputs.numpy(), model.labels.numpy(), block.all_rows(), block.sizes)
