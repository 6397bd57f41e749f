import pytest
import torch

from dropsde.engines import graphs
from dropsde.engines.batch import Batch
from dropsde.engines.torch_engine import TorchEngine
from dropsde.registry import ANALYSES
from dropsde.runner import execute
from tests.helpers import (
    BERNOULLI,
    DESCENT,
    FLOW,
    NOISES,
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


@pytest.mark.parametrize("name", ["student", "student on samples"])
def test_replaying_through_fixed_buffers_takes_the_same_steps(name, monkeypatch):
    replays = []
    monkeypatch.setattr(
        graphs,
        "capture",
        lambda function, device: function() or (lambda: replays.append(function())),
    )
    cell = scenario(**SETTINGS[name])
    engine = TorchEngine(Batch([cell], range(2)))
    engine.uses_graphs, state = True, engine.batch.start()
    engine.advance(state, 40)
    assert replays
    assert torch.equal(state.weights, advanced("torch", cell, [40]).weights)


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
    seen, simulate, convolutions = [], execute.simulate, torch.backends.cudnn.conv
    before = convolutions.fp32_precision
    monkeypatch.setattr(
        execute,
        "simulate",
        lambda *given: seen.append(convolutions.fp32_precision) or simulate(*given),
    )
    run(**settings)
    assert (seen, convolutions.fp32_precision) == ([precision], before)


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
