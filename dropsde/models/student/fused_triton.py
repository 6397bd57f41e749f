"""The student-teacher model on its GPU kernel."""

from functools import cache
from importlib.util import find_spec
from typing import Any, cast

import torch

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State
from dropsde.engines.torch_engine import TorchEngine
from dropsde.models.student.fused import POPULATION
from dropsde.models.student.model import Student
from dropsde.models.student.settings import StudentTeacher
from dropsde.scenario import Cell
from dropsde.simd.polynomial import coefficients
from dropsde.simd.vector import padded
from dropsde.theory.relu_kernel import angle_over_sine

# All pairs of a path's units must fit in one multiprocessor's registers.
MAX_PLANAR_WIDTH, MAX_WIDTH, MAX_DIM = 256, 128, 64
_PARITY_STEPS = 8
_PARITY_TOLERANCE = {"float32": 1e-4, "float64": 1e-9}


class FusedTriton(Engine):
    implements = POPULATION
    is_fused = True

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        from dropsde.models.student.triton_kernel import advance_kernel
        from dropsde.noise.triton_paths import fill_paths

        self._kernel = advance_kernel
        batch.processes[0].device_kernel = fill_paths
        bits = 8 * batch.replicas.dtype.itemsize
        self._series = batch.replicas.tensor(coefficients(angle_over_sine, 0, 1, bits))
        self.constants = kernel_constants(batch.cell, len(self._series) - 1)

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        model = cast(StudentTeacher, cell.model)
        if not find_spec("triton"):
            return "Triton is not installed"
        widest = MAX_PLANAR_WIDTH if model.dim == 2 else MAX_WIDTH
        if max(model.width, model.teacher.width) > widest or model.dim > MAX_DIM:
            return f"the GPU kernel takes widths up to {widest} and dimensions up to {MAX_DIM}"
        return super().declines(cell)

    @classmethod
    def fails_on(cls, cell: Cell, device: str) -> str | None:
        # A mild step and noise of the same law: what is compiled is the same for the whole sweep.
        mild = {
            key: value
            for key, value in {"sigma": 0.5, "p": 0.2, "gamma": 0.5}.items()
            if hasattr(cell.noise, key)
        }
        model = cast(StudentTeacher, cell.model)
        dynamics = {"kind": "flow", "dt": 0.05, "duration": 1, "rate": model.width / model.scale**2}
        return _disparity(
            Cell.model_validate(
                {
                    "model": model,
                    "noise": cell.noise.model_copy(update=mild | {"from": 0.0, "until": None}),
                    "dynamics": dynamics | {"method": "heun" if cell.uses_heun else "euler"},
                    "precision": cell.precision,
                }
            ),
            device,
        )

    def advance_block(self, state: State, count: int) -> None:
        model, (cells, replicas) = cast(Student, self.batch.model), self.batch.shape
        gain = model.settings.scale / model.width
        with torch.cuda.device_of(state.weights):
            block = self.batch.take(state, count)
            tensors = (
                state.weights,
                model.teacher,
                model.gains,
                block.eta[0],
                model.replicas.tensor(block.step_sizes),
                model.replicas.tensor(block.variances * gain**2),
            )
            sizes = replicas, count, block.eta[0].shape[2], block.lookahead
            warps = 4 if self.constants["unit_block"] <= 128 and model.settings.dim == 2 else 8
            self._kernel[cells * replicas,](
                *tensors,
                self._series,
                *sizes,
                **self.constants,
                num_warps=warps,
                enable_fp_fusion=True,
            )


def kernel_constants(cell: Cell, degree: int) -> dict[str, Any]:
    model = cast(StudentTeacher, cell.model)

    def block(count: int) -> int:
        # Triton's matrix product needs sides of at least 16.
        return max(1 << (count - 1).bit_length(), 2 if model.dim == 2 else 16)

    sizes = {"unit": model.width, "dim": model.dim, "teacher": model.teacher.width}
    return {f"{name}_block": block(count) for name, count in sizes.items()} | {
        "width": model.width,
        "dim": model.dim,
        "teachers": model.teacher.width,
        "eta_stride": padded(model.width),
        "degree": degree,
        "heun": cell.uses_heun,
    }


@cache
def _disparity(cell: Cell, device: str) -> str | None:
    """Why the kernel cannot be trusted on this device, from a few steps beside the torch engine."""
    ends = []
    for engine in (TorchEngine, FusedTriton):
        batch = Batch([cell], range(2), device, [0.25])
        try:
            stepper, state = engine(batch), batch.start()
            stepper.advance(state, _PARITY_STEPS)
            ends.append(torch.cat([each.flatten() for each in state.tensors().values()]).cpu())
        except Exception as error:  # A missing compiler, an old card, a driver that does not fit.
            return f"the GPU kernel did not run ({type(error).__name__})"
    difference = float((ends[1] - ends[0]).norm() / ends[0].norm())
    if difference <= _PARITY_TOLERANCE[cell.precision]:
        return None
    return f"the GPU kernel differs from the torch engine by {difference:.1e}"
