"""The student on its CPU kernels."""

from typing import cast

import numpy as np

from dropsde.engines.batch import Batch
from dropsde.engines.compiled import LoopKernel
from dropsde.models.student import kernel
from dropsde.models.student.kernel_gradients import Scratch
from dropsde.models.student.model import Student
from dropsde.scenario import support
from dropsde.simd.kernel import aligned
from dropsde.simd.vector import WIDE, padded

POPULATION = (
    support.PLAIN_STEPS,
    support.STEP_SCHEDULE,
    support.ON_UNITS,
    support.WINDOW,
    "dynamics.method=heun model.kind model.width model.dim model.beta model.teacher.*",
    "model.init.* model.mirrored",
)


class FusedStudent(LoopKernel):
    implements = (*POPULATION, support.MINIBATCHES, "model.samples dynamics.max_norm")

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        model = cast(Student, batch.model)
        teacher, width, dim = model.teacher.numpy(), model.width, model.settings.dim
        count = width + len(teacher)
        self._shape, rows = (dim, count), padded(count, WIDE)
        readout, teacher_gains = aligned((2, rows), teacher.dtype)
        readout[:width], teacher_gains[width:count] = model.gains.numpy(), -1 / len(teacher)

        positions = np.arange(dim * rows).reshape(dim, rows).T
        self.slots = positions[:width].ravel()
        self.template = np.zeros(positions.size, teacher.dtype)
        self.template[positions[width:count]] = teacher
        self.problem = kernel.Problem(dim, width, count, readout, teacher_gains)
        self.kernel = kernel.advance_in_the_plane if dim == 2 else kernel.advance_in_space
        if sample := batch.objective.sample:
            inputs, labels = sample.train.inputs.numpy(), sample.train.targets[..., 0].numpy()
            self.problem = kernel.Sample(self.problem, inputs, labels)
            self.kernel = kernel.advance_on_samples

    def workspace(self) -> Scratch:
        return Scratch.allocate(*self._shape, self.template.dtype)
