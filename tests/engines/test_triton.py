"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for two cards."""

from itertools import product

import pytest
import torch

from dropsde.engines import choice
from dropsde.engines.batch import Batch
from dropsde.engines.devices import noise_kernel_fault
from dropsde.models.student import fused
from dropsde.models.student.fused import MAX_DIM, FusedTriton
from dropsde.nn.state import NoiseParameters, NoiseState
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

resources = pytest.importorskip("benchmarks.gpu_resources")
triton_paths = pytest.importorskip("dropsde.noise.triton_paths")
triton_factors = pytest.importorskip("dropsde.nn.triton_factors")
triton = pytest.importorskip("triton")

SHARED_BYTES_ON_ANY_CARD = 48 * 1024
HEUN = FLOW | {"method": "heun"}
CELLS = [
    *({"noise": noise, "seed": 2**40 + 1} for noise in NOISES),
    {"model": student(width=70, mirrored=True), "dynamics": HEUN, "precision": "float32"},
    {"model": awkward(2), "dynamics": DESCENT | {"decay": {"factor": 0.5, "every": 2}}},
    {"noise": OU | {"sigma": {"schedule": [0.5, 0.1], "times": [0, 0.15]}}},
    {"model": awkward(3), "dynamics": HEUN},
    {"model": student(width=18, dim=17, teacher={"units": 2}), "precision": "float32"},
]


def assert_follows_the_torch_engine(settings, device):
    cell = scenario(**settings)
    batch = Batch([cell, cell], range(2), device, [0, 0.3])
    batch.samplers[0].device_kernel = triton_paths.fill_paths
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


def assert_a_layers_factors_follow_the_cpu():
    for gaussian, (seed, clock) in product((True, False), ((3, 0.37), (2**62 + 5, 1e6 + 0.1))):
        state, parameters = NoiseState(seed, 1, clock=clock), NoiseParameters(gaussian, 0.3, 1)
        factors = torch.empty(30, dtype=torch.float64)
        triton_factors.fill_factors(factors, state.tensor(), seed, parameters)
        assert_close(factors, 1 + state.eta(parameters, 30, torch.float64), 1e-12)


def in_the_interpreter():
    assert_a_layers_factors_follow_the_cpu()
    for settings in CELLS:
        assert_follows_the_torch_engine(settings, "cpu")
    assert_noise_follows_the_cpu_on_the_torch_engine(
        {"model": student(width=70), "noise": OU | {"at": ["units", "weights"]}}
    )
    scheduled = {"p": {"schedule": [0.1, 0.9], "times": [0, 0.1]}, "gamma": {"schedule": [9, 1]}}
    assert_noise_follows_the_cpu_on_the_torch_engine({"noise": NOISES[4] | scheduled})
    assert noise_kernel_fault("cpu") is None
    assert FusedTriton.fails_on(scenario(), "cpu") is None


def launches(**settings):
    return resources.launches_of(scenario(**settings))


def test_each_kernel_is_launched_on_its_tensors_device():
    assert [each.current_device for each in launches()] == [torch.device("meta")] * 3


def test_a_mask_of_many_millions_fits_the_grid():
    assert launches(model=student(width=10**7))[0].grid == (10**7 // 128,)


@pytest.mark.parametrize("capability", resources.CAPABILITIES)
@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("dim", [2, MAX_DIM])
def test_at_its_limits_the_kernel_spills_nothing_and_fits_shared_memory(dim, precision, capability):
    used = resources.launches_of(resources.widest(dim, precision))[-1].resources(capability)
    assert used.stack_bytes == 0
    assert used.shared_bytes <= SHARED_BYTES_ON_ANY_CARD


@pytest.mark.parametrize(
    ("noise", "precision", "capability"), [(OU, "float64", 90), (NOISES[4], "float32", 86)]
)
def test_the_noise_kernel_compiles_without_spills(noise, precision, capability):
    used = launches(noise=noise, precision=precision)[1].resources(capability)
    # CUDA's own sine keeps an array of 40 bytes there, for huge angles.
    assert used.stack_bytes <= 40


@pytest.mark.parametrize("name", ["gaussian_kernel", "mask_kernel"])
def test_a_layers_kernels_compile(name):
    types = {"factors": "*fp32", "state": "*i64", "seed": "i64", "strength_bits": "i64"}
    types |= {"size": "i32", "block": "constexpr"}
    source = triton.compiler.ASTSource(getattr(triton_factors, name), types, {"block": 32})
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    compiled = triton.compile(source, target, {"enable_fp_fusion": True})
    assert compiled.metadata.shared <= SHARED_BYTES_ON_ANY_CARD


@pytest.mark.parametrize("dims", [(2, 2, 2), (3, 9, 16)])
def test_a_sweep_of_widths_teachers_and_methods_compiles_once(dims):
    compiled = set()
    for dim, width, dynamics in zip(dims, (1, 50, 128), (FLOW, HEUN, DESCENT), strict=True):
        model = student(width=width, dim=dim, teacher={"units": width})
        for launch in launches(model=model, dynamics=dynamics)[1:]:
            source, options = launch.source()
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
    monkeypatch.setattr(fused, "Batch", batch)
    monkeypatch.setattr(fused, "_parity_fault", fused._parity_fault.__wrapped__)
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
