"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for two cards."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from dropsde.engines import choice
from dropsde.engines.batch import Batch
from dropsde.engines.devices import noise_kernel_fault
from dropsde.models.student import fused_triton
from dropsde.models.student.fused_triton import MAX_DIM, MAX_PLANAR_WIDTH, MAX_WIDTH, FusedTriton
from tests.engines.pretend import pretend_gpu
from tests.helpers import (
    DESCENT,
    FLOW,
    NOISES,
    OU,
    advanced,
    assert_close,
    next_noise,
    scenario,
    student,
)
from tests.models.test_student_teacher import awkward

triton = pytest.importorskip("triton")
advance_kernel = pytest.importorskip("dropsde.models.student.triton_kernel").advance_kernel
triton_paths = pytest.importorskip("dropsde.noise.triton_paths")
fill_kernel = triton_paths.fill_kernel

POINTERS = {torch.float32: "fp32", torch.float64: "fp64", torch.int64: "i64"}
SHARED_BYTES_ON_ANY_CARD = 48 * 1024
HEUN = FLOW | {"method": "heun"}
CELLS = [
    *({"noise": noise, "seed": 2**40 + 1} for noise in NOISES),
    {"model": student(width=70, mirrored=True), "dynamics": HEUN, "precision": "float32"},
    {"model": awkward(2), "dynamics": DESCENT | {"decay": {"factor": 0.5, "every": 2}}},
    {"model": awkward(3), "dynamics": HEUN},
    {"model": student(width=18, dim=17, teacher={"units": 2}), "precision": "float32"},
]


def assert_follows_the_torch_engine(settings, device):
    cell = scenario(**settings)
    batch = Batch([cell, cell], range(2), device, [0, 0.3])
    batch.processes[0].device_kernel = triton_paths.fill_paths
    engine, state = FusedTriton(batch), batch.start()
    for count in (1, 2):
        engine.advance(state, count)
    tolerance = 1e-11 if cell.precision == "float64" else 2e-5
    for row, variance in enumerate((0, 0.3)):
        expected = advanced("torch", cell, [3], [variance])
        assert_close(state.weights[row], expected.weights[0], tolerance)
        assert_close(next_noise(batch, state)[row], expected.noise[0], tolerance)


def assert_noise_follows_the_cpu_on_the_torch_engine(settings):
    cell, launches = scenario(**settings), []
    expected = advanced("torch", cell, [3])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "dropsde.engines.batch.noise_kernel",
            lambda device: lambda *given: launches.append(triton_paths.fill_paths(*given)),
        )
        found = advanced("torch", cell, [3])
    # For each site, one launch draws the start and one the whole block.
    assert len(launches) == 2 * len(found.eta) > 0
    for name, tensor in found.tensors().items():
        assert_close(tensor, expected.tensors()[name])


def in_the_interpreter():
    for settings in CELLS:
        assert_follows_the_torch_engine(settings, "cpu")
    assert_noise_follows_the_cpu_on_the_torch_engine(
        {"model": student(width=70), "noise": OU | {"at": ["units", "weights"]}}
    )
    assert noise_kernel_fault("cpu") is None
    assert FusedTriton.fails_on(scenario(), "cpu") is None


def test_the_kernels_follow_the_torch_engine_in_the_interpreter():
    # Triton chooses the interpreter as it is imported, so this takes a process of its own.
    code = "from tests.engines.test_triton import in_the_interpreter; in_the_interpreter()"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


class Launches(list):
    """Stands in for a kernel. It notes each launch's grid and arguments, and the current device."""

    device = None

    def __getitem__(self, grid):
        return lambda *given, **named: self.append((grid, given, named, self.device))

    @contextmanager
    def device_of(self, tensor):
        self.device = tensor.device
        yield
        self.device = None


@pytest.fixture
def launches(monkeypatch):
    noted = Launches()
    monkeypatch.setattr(torch.cuda, "device_of", noted.device_of)
    monkeypatch.setattr("dropsde.models.student.triton_kernel.advance_kernel", noted)
    monkeypatch.setattr(triton_paths, "fill_kernel", noted)
    monkeypatch.setattr("dropsde.engines.batch.noise_kernel", lambda _: triton_paths.fill_paths)
    return noted


def one_step(**settings):
    batch = Batch([scenario(**settings)], [0], "meta")
    FusedTriton(batch).advance(batch.start(), 1)


def test_each_kernel_is_launched_on_its_tensors_device(launches):
    one_step()
    assert [device.type for *_, device in launches.copy()] == ["meta"] * 3


def test_a_mask_of_many_millions_fits_the_grid(launches):
    one_step(model=student(width=10**7))
    grid, *_ = launches.copy()[0]
    assert grid == (10**7 // 128,)


def as_compiled(kernel, launch, capability):
    """Return what Triton would compile for a launch on a card of that compute capability."""
    _, given, named, _ = launch
    values = dict(zip(kernel.arg_names, given, strict=False)) | named
    options = {name: values.pop(name) for name in values.keys() - set(kernel.arg_names)}
    kinds, constants, aligned = {}, {}, {}
    for position, parameter in enumerate(kernel.params):
        value = values[parameter.name]
        if parameter.is_constexpr:
            kinds[parameter.name], constants[parameter.name] = "constexpr", value
        elif torch.is_tensor(value):
            kinds[parameter.name] = f"*{POINTERS[value.dtype]}"
            aligned[position,] = [["tt.divisibility", 16]]
        else:
            # Otherwise Triton compiles anew for 1 and for multiples of 16.
            assert parameter.do_not_specialize, parameter.name
            kinds[parameter.name] = "i32"
    source = triton.compiler.ASTSource(kernel, kinds, constants, aligned)
    return source, triton.backends.compiler.GPUTarget("cuda", capability, 32), options


def assert_fits(kernel, launch, capability, folder, stack=0):
    compiled = triton.compile(*as_compiled(kernel, launch, capability))
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    program = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    # Registers that do not fit are spilled to the stack.
    assert int(re.search(r"STACK:(\d+)", subprocess.check_output(program, text=True))[1]) <= stack
    assert compiled.metadata.shared <= SHARED_BYTES_ON_ANY_CARD


@pytest.mark.parametrize("capability", [90, 86])
@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize(("width", "dim"), [(MAX_PLANAR_WIDTH, 2), (MAX_WIDTH, MAX_DIM)])
def test_at_its_limits_the_kernel_spills_nothing_and_fits_shared_memory(
    width, dim, precision, capability, launches, tmp_path
):
    model = student(width=width, dim=dim, teacher={"units": width})
    noise = OU if capability == 90 else NOISES[4]
    one_step(model=model, noise=noise, dynamics=HEUN, precision=precision)
    assert_fits(advance_kernel, launches.pop(), capability, tmp_path)
    if dim == 2:
        # CUDA's own sine keeps an array of 40 bytes there, for huge angles.
        assert_fits(fill_kernel, launches.pop(), capability, tmp_path, stack=40)


@pytest.mark.parametrize("dims", [(2, 2, 2), (3, 9, 16)])
def test_a_sweep_of_widths_teachers_and_methods_compiles_once(dims, launches):
    compiled = set()
    for dim, width, dynamics in zip(dims, (1, 50, 128), (FLOW, HEUN, DESCENT), strict=True):
        one_step(model=student(width=width, dim=dim, teacher={"units": width}), dynamics=dynamics)
        for kernel in (advance_kernel, fill_kernel):
            source, _, options = as_compiled(kernel, launches.pop(), 90)
            compiled.add((source.hash(), *sorted(options.items())))
    assert len(compiled) == 2


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "the GPU kernel differs from the CPU by"),
        ("broken", "the GPU kernel failed (RuntimeError: out of resource: shared memory)"),
        ("no batch", "the GPU kernel failed (OutOfMemoryError: CUDA out of memory)"),
    ],
)
def test_auto_falls_back_with_the_cause_when_the_trial_fails(fault, reason, monkeypatch):
    def advance(engine, state, count):
        if fault == "broken":
            raise RuntimeError("out of resource: shared memory")

    def batch(cells, replicas, device, *more):
        if fault == "no batch" and device == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return Batch(cells, replicas, device, *more)

    trial = FusedTriton.fails_on
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(FusedTriton, "fails_on", trial)
    monkeypatch.setattr(FusedTriton, "advance", advance)
    monkeypatch.setattr(fused_triton, "Batch", batch)
    monkeypatch.setattr(fused_triton, "_disparity", fused_triton._disparity.__wrapped__)
    for device, expected in (("auto", ("fused", "cpu")), ("cuda", ("torch", "cuda"))):
        chosen = choice.choose(scenario(device=device))
        assert (chosen.engine, chosen.device) == expected
        assert reason in chosen.reason


@pytest.mark.cuda
@pytest.mark.parametrize(
    "settings", [*CELLS, {"model": student(width=256)}, {"model": student(width=128, dim=16)}]
)
def test_the_kernels_follow_the_torch_engine_on_a_gpu(settings):
    assert_follows_the_torch_engine(settings, "cuda")
    assert choice.choose(scenario(**settings, device="cuda")).engine == "fused"
