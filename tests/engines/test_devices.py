import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dropsde
from dropsde.engines import choice, devices, graphs
from dropsde.engines.batch import Batch
from dropsde.engines.choice import choose
from dropsde.engines.torch_engine import TorchEngine
from dropsde.objectives.snapshot import Snapshot
from dropsde.registry import ANALYSES
from dropsde.runner import execute
from dropsde.runner.plan import Plan
from dropsde.runner.recording import Recording
from tests.engines.pretend import pretend_gpu
from tests.helpers import (
    BERNOULLI,
    DESCENT,
    FLOW,
    NOISES,
    OU,
    advanced,
    assert_close,
    run,
    scenario,
    student,
    write_idx,
)
from tests.models.test_factorization import COMPLETION, SENSING
from tests.models.test_networks import NETWORKS

MINIBATCH = {"noise": BERNOULLI, "dynamics": DESCENT | {"lr": 0.01, "batch_size": 4, "max_norm": 2}}
SETTINGS = {
    "student": {"dynamics": FLOW | {"method": "heun"}},
    "student in 3d": {"model": student(dim=3), "noise": NOISES[4]},
    "student on samples": {"model": student(samples=70)} | MINIBATCH,
    "sensing": {"model": SENSING},
    "sensing on samples": {"model": SENSING | {"samples": 8}} | MINIBATCH,
    "completion": {"model": COMPLETION | {"samples": 8}} | MINIBATCH,
    "ratings": {"model": {"kind": "matrix_completion", "width": 3}} | MINIBATCH,
    **{name: {"model": model} | MINIBATCH for name, model in NETWORKS.items()},
}

CLASSIFIER = {
    "model": {"kind": "mlp", "width": 3, "depth": 2, "samples": 8, "teacher": {"outputs": 3}},
    "criterion": {"kind": "cross_entropy", "smoothing": 0.1},
}
STEPS = DESCENT | {"lr": 0.01, "batch_size": 4, "weight_decay": 0.1}
RECIPES = {
    "adam, batch norm and label noise": CLASSIFIER
    | {
        "model": CLASSIFIER["model"] | {"batch_norm": True},
        "noise": NOISES[4] | {"at": "hidden", "per": "example"},
        "extra_noise": {"labels": OU | {"at": "labels"}},
        "dynamics": STEPS | {"optimizer": "adam", "warmup": 5},
    },
    "adamw and DropConnect": CLASSIFIER
    | {"noise": BERNOULLI | {"at": "weights"}, "dynamics": STEPS | {"optimizer": "adamw"}},
    "momentum and early noise on the inputs": CLASSIFIER
    | {
        "noise": OU | {"at": "inputs", "acts": "add", "until": 17},
        "dynamics": STEPS | {"momentum": 0.9, "nesterov": True},
    },
    "a frozen mask on a student's weights": {"noise": NOISES[4] | {"gamma": 0, "at": "weights"}},
}


@pytest.fixture(params=SETTINGS)
def settings(request, tmp_path):
    if request.param == "ratings":
        (tmp_path / "ratings.csv").write_text(
            "".join(f"{k % 4},{k % 5},{k % 3}\n" for k in range(20))
        )
        return SETTINGS["ratings"] | {"data": {"kind": "ratings", "path": tmp_path}}
    write_idx(tmp_path)
    images = request.param in ("cnn", "alexnet")
    return SETTINGS[request.param] | (
        {"data": {"kind": "mnist", "path": tmp_path}} if images else {}
    )


def test_steps_stay_on_the_device_and_never_read_from_it(settings):
    """Meta tensors have no values to read, and refuse to mix with tensors on the CPU."""
    assert advanced("torch", scenario(**settings), [2], [0.3], "meta").weights.is_meta


class Transfers(TorchDispatchMode):
    """Notes the operations that involve values on the host, which a CUDA graph cannot record."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, given=(), named=None):
        tensors = filter(torch.is_tensor, tree_leaves((given, named)))
        if any(each.is_cpu and each.dim() for each in tensors):
            self.operations.append(operation)
        return operation(*given, **named or {})


@pytest.mark.parametrize("name", RECIPES)
def test_recipes_are_stepped_and_measured_on_the_device(name):
    batch = Batch([scenario(**RECIPES[name])] * 2, range(2), "meta")
    state = batch.start()
    TorchEngine(batch).advance(state, 1)
    at = Snapshot(batch.objective, state.weights, batch.noise_at(state), state.buffers)
    assert at.training["noisy_loss"].is_meta
    assert at.regularizer.is_meta
    assert all(each.is_meta for each in state.tensors().values())


@pytest.mark.parametrize("name", ["student", "student on samples", *RECIPES])
def test_replaying_through_fixed_buffers_takes_the_same_steps(name, monkeypatch):
    replays = []
    monkeypatch.setattr(
        graphs,
        "capture",
        lambda function, device: function() or (lambda: replays.append(function())),
    )
    cell = scenario(**(SETTINGS | RECIPES)[name])
    engine = TorchEngine(Batch([cell], range(2)))
    engine.uses_graphs, state = True, engine.batch.start()
    engine.advance(state, 35)
    assert replays
    for name, tensor in advanced("torch", cell, [35]).tensors().items():
        assert torch.equal(state.tensors()[name], tensor)


def assert_recordable(cell, monkeypatch):
    def capture(function, device):
        function()
        with transfers:
            function()
        return lambda: replays.append(device)

    transfers, replays = Transfers(), []
    monkeypatch.setattr(graphs, "capture", capture)
    engine = TorchEngine(Batch([cell], range(2), "meta"))
    engine.uses_graphs = True
    engine.advance(engine.batch.start(), 1)
    assert (len(replays), transfers.operations) == (1, [])


@pytest.mark.parametrize("name", RECIPES)
def test_a_recorded_step_of_a_recipe_takes_nothing_from_the_host(name, monkeypatch):
    assert_recordable(scenario(**RECIPES[name]), monkeypatch)


def test_a_recorded_step_of_a_model_takes_nothing_from_the_host(settings, monkeypatch):
    assert_recordable(scenario(**settings), monkeypatch)


def test_slow_steps_still_come_in_calls_that_a_graph_can_replay(monkeypatch):
    def advance(state, count):
        counts.append(count)
        state.step += count

    monkeypatch.setattr(execute, "_SECONDS_PER_CALL", 0)
    engine, counts = TorchEngine(Batch([scenario(record={"points": 2})], [0])), []
    engine.uses_graphs, engine.advance = True, advance
    execute.simulate(engine, engine.batch.start(), Recording(engine.batch))
    assert counts == [16, 16, 8]


def no_code_for_the_card(device):
    if device != "cpu":
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging, consider...")
    return torch.ones(2)


@pytest.mark.parametrize(
    ("free", "arithmetic", "cause"),
    [
        (
            2**33,
            no_code_for_the_card,
            r"\(RuntimeError: CUDA error: no kernel image is available\)",
        ),
        (2**33, lambda device: torch.ones(2) * len(device), "differs from the CPU by 3.3e-01"),
        (10**8, None, "only 100.0 MB of free memory"),
    ],
)
def test_auto_tries_a_gpu_and_falls_back_with_the_cause(free, arithmetic, cause, monkeypatch):
    pretend_gpu(monkeypatch, free)
    if arithmetic:
        monkeypatch.setattr(devices, "_arithmetic", arithmetic)
    settings = {"dynamics": DESCENT | {"optimizer": "adam"}}
    (chosen,) = Plan(scenario(**settings, device="auto")).choices
    assert re.match(rf"torch on cpu \(.*not on cuda, because .*{cause}", str(chosen))
    with pytest.raises(dropsde.InputError, match=f"device: .*{cause}.* Use device: cpu or auto"):
        run(**settings, device="cuda")
    monkeypatch.undo()
    pretend_gpu(monkeypatch)
    assert choose(scenario(**settings, device="auto")).device == "cuda"


def test_auto_keeps_a_path_that_is_too_large_for_the_gpu_on_the_cpu(monkeypatch):
    pretend_gpu(monkeypatch, free=10**9)
    model = {"kind": "mlp", "depth": 2, "width": 6000, "samples": 8}
    chosen = choose(scenario(model=model, dynamics=DESCENT | {"optimizer": "adam"}, device="auto"))
    assert chosen.device == "cpu"
    assert re.search("one path needs 1.7 GB and 1.0 GB is free", chosen.reason)


def test_a_noise_kernel_that_fails_its_trial_is_not_used_and_the_plan_says_so(monkeypatch):
    pytest.importorskip("triton")
    pretend_gpu(monkeypatch)
    trial = devices.noise_kernel_fault.__wrapped__
    for module in (devices, choice):
        monkeypatch.setattr(module, "noise_kernel_fault", lambda device: trial("cpu"))
    monkeypatch.setattr("dropsde.noise.triton_paths.fill_paths", lambda *given: None)
    assert devices.noise_kernel("cuda") is None
    assert "because the noise kernel differs" in choose(scenario(device="cuda")).reason
    monkeypatch.setattr(devices, "noise_kernel_fault", lambda device: None)
    assert devices.noise_kernel("cuda:1")
    assert devices.noise_kernel("cpu") is None


def test_a_batch_that_runs_out_of_memory_is_halved(monkeypatch):
    expected, simulate = run(replicas=3, sweep={"noise.gamma": [1, 2, 3]}), execute.simulate

    def with_room_for_two(engine, *rest):
        if engine.batch.shape[0] * engine.batch.shape[1] > 2:
            raise torch.OutOfMemoryError
        return simulate(engine, *rest)

    monkeypatch.setattr(execute, "simulate", with_room_for_two)
    assert run(replicas=3, sweep={"noise.gamma": [1, 2, 3]})["weights"].equals(expected["weights"])


@pytest.mark.parametrize(("settings", "precision"), [({}, "ieee"), ({"tf32": True}, "tf32")])
def test_tf32_is_off_unless_asked_for_and_the_callers_setting_returns(
    settings, precision, monkeypatch
):
    def precisions():
        flags = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
        return [flag.fp32_precision for flag in flags]

    seen, simulate, before = [], execute.simulate, precisions()
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(
        execute, "simulate", lambda *given: seen.append(precisions()) or simulate(*given)
    )
    run(**settings, device="cuda")
    assert (seen, precisions()) == ([[precision] * 3], before)


@pytest.mark.cuda
@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_gives_the_cpus_results_on_a_gpu(name):
    on_cpu, on_gpu = (run(**RECIPES[name], device=device) for device in ("cpu", "cuda"))
    for variable in ("loss", "noisy_loss", "regularizer"):
        assert_close(on_gpu[variable], on_cpu[variable], 1e-8)


@pytest.mark.cuda
def test_every_model_gives_the_cpus_results_on_a_gpu(settings):
    options = {
        "engine": "torch",
        "baselines": ["averaged"],
        "analyses": list(ANALYSES),
        "record": {"points": 2},
    }
    on_cpu, on_gpu = (run(**settings, **options, device=device) for device in ("cpu", "cuda"))
    assert not on_gpu.attrs["problems"]
    assert all(
        "Could not" not in each.attrs["verdict"] for each in on_gpu["analysis"].children.values()
    )
    for name in ("loss", "noisy_loss", "regularizer", "averaged/loss"):
        assert_close(on_gpu[name], on_cpu[name], 1e-8)


@pytest.mark.cuda
def test_torchsde_runs_on_a_gpu():
    assert_close(
        advanced("torchsde", scenario(), device="cuda").weights,
        advanced("torch", scenario()).weights,
    )


@pytest.mark.cuda
@pytest.mark.parametrize("noise", NOISES)
def test_one_seed_gives_the_same_noise_on_a_gpu(noise):
    cell = scenario(noise=noise, precision="float32")
    assert_close(advanced("torch", cell, device="cuda").noise, advanced("torch", cell).noise, 1e-4)
