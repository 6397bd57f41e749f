"""The registers, spills and shared memory of the student's GPU kernel. This needs no GPU."""

import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import torch
import triton

import dropsde
from benchmarks.measure import is_quick
from dropsde.engines.batch import Batch
from dropsde.models.student import triton_kernel
from dropsde.models.student.fused import MAX_DIM, MAX_PLANAR_WIDTH, MAX_WIDTH, FusedTriton
from dropsde.noise import triton_paths

CAPABILITIES = 90, 86
_POINTERS = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int64: "*i64"}


class Resources(NamedTuple):
    registers: int  # of a thread
    stack_bytes: int  # of a thread: registers that do not fit are spilled here
    shared_bytes: int  # of a program


class Launch(NamedTuple):
    kernel: triton.JITFunction
    grid: tuple[int, ...]
    arguments: dict
    current_device: torch.device | None

    def source(self) -> tuple[triton.compiler.ASTSource, dict]:
        """Return what Triton would compile for this launch, and its options."""
        options = {k: each for k, each in self.arguments.items() if k not in self.kernel.arg_names}
        kinds, constants, aligned = {}, {}, {}
        for position, parameter in enumerate(self.kernel.params):
            value = self.arguments[parameter.name]
            if parameter.is_constexpr:
                kinds[parameter.name], constants[parameter.name] = "constexpr", value
            elif torch.is_tensor(value):
                kinds[parameter.name] = _POINTERS[value.dtype]
                aligned[position,] = [["tt.divisibility", 16]]
            else:
                # Otherwise Triton compiles anew for 1 and for multiples of 16.
                assert parameter.do_not_specialize, parameter.name
                kinds[parameter.name] = "i32"
        return triton.compiler.ASTSource(self.kernel, kinds, constants, aligned), options

    def resources(self, capability: int) -> Resources:
        source, options = self.source()
        target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        compiled = triton.compile(source, target, options)
        with TemporaryDirectory() as folder:
            (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
            program = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary]
            usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(program, text=True))
        return Resources(int(usage[1]), int(usage[2]), compiled.metadata.shared)


def launches_of(cell: dropsde.Scenario) -> list[Launch]:
    """Take a step without values, and list its launches: the first noise, a block, the steps."""
    launches, devices = [], [None]

    @contextmanager
    def device_of(tensor):
        devices.append(tensor.device)
        yield
        devices.pop()

    def note(kernel, *given, grid, warmup, **named):
        arguments = dict(zip(kernel.arg_names, given, strict=False)) | named
        launches.append(Launch(kernel, grid, arguments, devices[-1]))

    with (
        mock.patch.object(torch.cuda, "device_of", device_of),
        mock.patch.object(type(triton_kernel.advance_kernel), "run", note),
        mock.patch("dropsde.engines.batch.noise_kernel", return_value=triton_paths.fill_paths),
    ):
        batch = Batch([cell], [0], "meta")
        FusedTriton(batch).advance(batch.start(), 1)
    return launches


def widest(dim: int, precision: str) -> dropsde.Scenario:
    width = MAX_PLANAR_WIDTH if dim == 2 else MAX_WIDTH
    return dropsde.Scenario(
        model={"kind": "student_teacher", "width": width, "dim": dim, "teacher": {"units": width}},
        noise={"kind": "ou", "gamma": 1, "sigma": 0.5},
        dynamics={"kind": "flow", "method": "heun", "dt": 0.05, "duration": 1},
        precision=precision,
    )


def main() -> None:
    dims = (2,) if is_quick(__doc__) else (2, 16, 32, MAX_DIM)
    print(f"Triton {triton.__version__}: registers, spilled bytes and bytes of shared memory")
    for dim in dims:
        for precision in ("float32", "float64"):
            launch = launches_of(widest(dim, precision))[-1]
            found = (f"sm_{each}: {tuple(launch.resources(each))!s:<18}" for each in CAPABILITIES)
            print(f"  dim {dim:<4}{precision}  ", *found)


if __name__ == "__main__":
    main()
