"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for an H100."""

import os
import subprocess
import sys

import pytest

from dropsde.engines import choice
from dropsde.engines.batch import Batch
from dropsde.models.student import fused_triton
from dropsde.models.student.fused_triton import FusedTriton, kernel_constants
from tests.helpers import (
    DESCENT,
    FLOW,
    NOISES,
    advanced,
    assert_close,
    next_noise,
    scenario,
    student,
)
from tests.models.test_student_teacher import awkward

triton = pytest.importorskip("triton")

HEUN = FLOW | {"method": "heun"}
CELLS = [
    *({"noise": noise, "seed": 2**40 + 1} for noise in NOISES),
    {"model": student(width=40, mirrored=True), "dynamics": HEUN, "precision": "float32"},
    {"model": awkward(2), "dynamics": DESCENT | {"decay": {"factor": 0.5, "every": 2}}},
    {"model": awkward(3), "dynamics": HEUN},
    {"model": student(dim=17, teacher={"units": 2}), "precision": "float32"},
]


def assert_follows_the_torch_engine(settings, device):
    cell = scenario(**settings)
    batch = Batch([cell, cell], range(2), device, [0, 0.3])
    engine, state = FusedTriton(batch), batch.start()
    for count in (1, 3):
        engine.advance(state, count)
    tolerance = 1e-11 if cell.precision == "float64" else 2e-5
    for row, variance in enumerate((0, 0.3)):
        expected = advanced("torch", cell, [4], [variance])
        assert_close(state.weights[row], expected.weights[0], tolerance)
        assert_close(next_noise(batch, state)[row], expected.noise[0], tolerance)


def test_the_kernels_follow_the_torch_engine_in_the_interpreter():
    # Triton chooses the interpreter as it is imported, so this takes a process of its own.
    code = (
        "from tests.engines.test_triton import *\n"
        "for settings in CELLS: assert_follows_the_torch_engine(settings, 'cpu')\n"
        "assert FusedTriton.fails_on(scenario(), 'cpu') is None"
    )
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


def compile_for_h100(kernel, pointers, constants):
    kinds = (
        dict.fromkeys(kernel.arg_names, "i32") | pointers | dict.fromkeys(constants, "constexpr")
    )
    source = triton.compiler.ASTSource(kernel, kinds, constants)
    return triton.compile(
        source, triton.backends.compiler.GPUTarget("cuda", 90, 32), {"enable_fp_fusion": True}
    ).asm["cubin"]


@pytest.mark.parametrize(
    ("dim", "width", "bits"), [(2, 128, 32), (2, 50, 64), (16, 32, 32), (3, 10, 64)]
)
def test_the_kernels_compile_for_sm_90(dim, width, bits):
    from dropsde.models.student.triton_kernel import advance_kernel
    from dropsde.noise.triton_paths import fill_kernel

    constants = kernel_constants(scenario(model=student(width=width, dim=dim)), degree=9)
    assert compile_for_h100(
        advance_kernel, dict.fromkeys(advance_kernel.arg_names[:7], f"*fp{bits}"), constants
    )
    pointers = {"path": f"*fp{bits}", "coefficients": "*fp64", "address": "*i64"}
    assert compile_for_h100(
        fill_kernel, pointers, {"gaussian": dim == 2, "correlated": bits == 32, "block": 128}
    )


@pytest.mark.parametrize("fault", ["wrong", "broken"])
def test_auto_falls_back_and_says_so_when_the_trial_fails(fault, monkeypatch):
    def advance(engine, state, count):
        if fault == "broken":
            raise RuntimeError

    trial = FusedTriton.fails_on
    monkeypatch.setattr(FusedTriton, "__init__", lambda engine, batch: None)
    monkeypatch.setattr(FusedTriton, "advance", advance)
    monkeypatch.setattr(FusedTriton, "fails_on", lambda cell, device: trial(cell, "cpu"))
    monkeypatch.setattr(choice, "_devices", lambda cell: ["cuda"])
    fused_triton._disparity.cache_clear()
    chosen = choice.choose(scenario())
    fused_triton._disparity.cache_clear()
    assert (chosen.engine, chosen.device) == ("torch", "cuda")
    assert {"wrong": "differs from the torch engine", "broken": "did not run"}[
        fault
    ] in chosen.reason


@pytest.mark.cuda
@pytest.mark.parametrize(
    "settings", [*CELLS, {"model": student(width=256)}, {"model": student(width=128, dim=16)}]
)
def test_the_kernels_follow_the_torch_engine_on_a_gpu(settings):
    assert_follows_the_torch_engine(settings, "cuda")
    assert choice.choose(scenario(**settings, device="cuda")).engine == "fused"
