"""The engines that run the student on its fused kernels: one for the CPU and one for the GPU."""

from functools import cache
from importlib.util import find_spec
from typing import cast

import numpy as np
import torch
from torch import Tensor

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State
from dropsde.engines.compiled import LoopKernel
from dropsde.engines.devices import trial
from dropsde.engines.torch_engine import TorchEngine
from dropsde.models.student import kernel
from dropsde.models.student.kernel_gradients import Scratch
from dropsde.models.student.model import Student
from dropsde.models.student.settings import StudentTeacher
from dropsde.runtime.transfers import on_device
from dropsde.scenario import Cell, support
from dropsde.simd.kernel import aligned
from dropsde.simd.polynomial import coefficients
from dropsde.simd.vector import WIDE, padded
from dropsde.theory.relu_field import angle_over_sine

# The settings that both the CPU's kernel and the GPU's implement.
POPULATION = (
    support.PLAIN_STEPS,
    support.STEP_SCHEDULE,
    support.ON_UNITS,
    support.WINDOW,
    "dynamics.method=heun model.kind model.width model.dim model.beta model.teacher.*",
    "model.init.* model.mirrored",
)
# One program takes all pairs of a path's units, which for more would leave most of the GPU idle.
MAX_PLANAR_WIDTH, MAX_WIDTH, MAX_DIM = 256, 128, 64
_PARITY_STEPS = 8


class FusedStudent(LoopKernel):
    """The engine that runs the student on the CPU, on the population or on a sample."""

    implements = (
        *POPULATION,
        support.MINIBATCHES,
        support.ONLINE,
        "model.samples dynamics.max_norm",
    )

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        model = cast(Student, batch.model)
        teacher, width, dim = model.teacher.numpy(), model.width, model.settings.dim
        count = width + len(teacher)
        self._shape, rows = (dim, count), padded(count, WIDE)
        readout, teacher_gains = aligned((2, rows), teacher.dtype)
        readout[:width], teacher_gains[width:count] = model.gains.numpy(), -1 / len(teacher)

        # The kernel holds the weights as (dim, row), and the teacher's rows among them.
        positions = np.arange(dim * rows).reshape(dim, rows).T
        self.slots = positions[:width].ravel()
        self.template = np.zeros(positions.size, teacher.dtype)
        self.template[positions[width:count]] = teacher
        self.problem = kernel.PopulationProblem(dim, width, count, readout, teacher_gains)
        self.kernel = kernel.advance_in_the_plane if dim == 2 else kernel.advance_in_space
        if sample := batch.objective.sample:
            inputs, labels = sample.train.inputs.numpy(), sample.train.targets[..., 0].numpy()
            self.problem = kernel.SampleProblem(self.problem, inputs, labels)
            self.kernel = kernel.advance_on_samples

    def workspace(self) -> Scratch:
        return Scratch.allocate(*self._shape, self.template.dtype)


class FusedTriton(Engine):
    """The engine that runs the student on a GPU, on the population, with one program for each
    path.
    """

    implements = POPULATION
    is_fused = True

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        from dropsde.models.student.triton_kernel import advance_kernel

        self._kernel, model = advance_kernel, cast(Student, batch.model)
        bits = 8 * batch.replicas.dtype.itemsize
        self._series = batch.replicas.tensor(coefficients(angle_over_sine, 0, 1, bits))
        fields, rows = model.settings.dim + 4, model.width + len(model.teacher)
        self._ahead = self._series.new_empty((*batch.shape, model.size))
        self._sources = self._series.new_empty((*batch.shape, fields, rows))

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        model = cast(StudentTeacher, cell.model)
        if not find_spec("triton"):
            return "Triton is not installed"
        widest = MAX_PLANAR_WIDTH if model.dim == 2 else MAX_WIDTH
        if max(model.width, model.teacher.width) > widest or model.dim > MAX_DIM:
            return f"the GPU kernel takes widths up to {widest} and dimensions up to {MAX_DIM}"
        if reason := super().declines(cell):
            return reason
        return cls.fails_on(cell, cell.device) if cell.device.startswith("cuda") else None

    @classmethod
    def fails_on(cls, cell: Cell, device: str) -> str | None:
        """Say why the kernel cannot be trusted with this cell on the device, or return None."""
        # A mild step and a plain noise. The kernel only reads eta, and so is the same for any.
        noise = {"kind": "ou", "gamma": 0.5} if cell.noise.correlated else {"kind": "gaussian"}
        model = cast(StudentTeacher, cell.model)
        dynamics = {"kind": "flow", "dt": 0.05, "duration": 1, "rate": model.width / model.scale**2}
        return _parity_fault(
            Cell.model_validate(
                {
                    "model": model,
                    "noise": noise | {"sigma": 0.5},
                    "dynamics": dynamics | {"method": "heun" if cell.uses_heun else "euler"},
                    "precision": cell.precision,
                }
            ),
            device,
        )

    def advance_block(self, state: State, count: int) -> None:
        model, (cells, replicas) = cast(Student, self.batch.model), self.batch.shape
        settings, block = model.settings, self.batch.take(state, count)
        shrinkages = block.variances * (settings.scale / model.width) ** 2
        device, dtype = state.weights.device, state.weights.dtype
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device_of(state.weights):
            self._kernel[cells * replicas,](
                state.weights,
                self._ahead,
                self._sources,
                model.teacher,
                model.gains,
                block.eta[0],
                on_device(block.step_sizes, device, dtype).contiguous(),
                on_device(shrinkages, device, dtype).contiguous(),
                self._series,
                replicas=replicas,
                steps=count,
                stored_steps=block.eta[0].shape[2],
                lookahead=block.lookahead,
                stages=1 + self.batch.cell.uses_heun,
                width=model.width,
                dim=settings.dim,
                teachers=len(model.teacher),
                eta_stride=block.eta[0].shape[-1],
                degree=len(self._series) - 1,
                **tiling(settings.dim),
                enable_fp_fusion=True,
            )


def tiling(dim: int) -> dict[str, int]:
    """Return the kernel's tiles and warps. With the precision, they are all that it compiles in."""
    # Unless it is offered all registers, the assembler spills a few to fit more programs.
    common = {"source_tile": 16, "maxnreg": 255}
    if dim == 2:
        return common | {"row_tile": 64, "dim_tile": 2, "num_warps": 2}
    # Triton's matrix product needs sides of at least 16.
    dim_tile = max(16, 1 << (dim - 1).bit_length())
    return common | {"row_tile": 16, "dim_tile": dim_tile, "num_warps": 4}


@cache
def _parity_fault(cell: Cell, device: str) -> str | None:
    """Say why the kernel cannot be trusted on this device, from a few steps beside the CPU's."""

    def end(engine: type[Engine], where: str) -> Tensor:
        batch = Batch([cell], range(2), where, [0.25])
        state = batch.start()
        engine(batch).advance(state, _PARITY_STEPS)
        return torch.cat([tensor.flatten() for tensor in state.tensors().values()])

    return trial("the GPU kernel", lambda: end(FusedTriton, device), end(TorchEngine, "cpu"))
