"""What sends work to a GPU and keeps it busy, as far as a CPU can show."""

import numpy as np
import pytest
import torch

from dropsde.engines import choice
from dropsde.engines.graphs import Graphs, graph_length
from dropsde.models.student.fused import FusedTriton
from dropsde.objectives import datasets
from dropsde.objectives.base import build_objective
from dropsde.runner import recording
from dropsde.runner.plan import Plan
from dropsde.runtime.transfers import on_device
from tests.engines.pretend import pretend_gpu
from tests.helpers import BERNOULLI, DESCENT, OU, run, scenario, student, write_idx

MINIBATCHES = {"noise": BERNOULLI, "dynamics": DESCENT | {"batch_size": 100}}
ENTRIES = {"kind": "matrix_completion", "target": {"shape": [20, 30], "rank": 2}, "samples": 200}


@pytest.mark.parametrize("model", ["student", "completion", "cnn"])
def test_auto_sends_a_large_sweep_to_the_gpu_with_its_baselines(model, monkeypatch, tmp_path):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(FusedTriton, "declines", lambda cell: None)
    write_idx(tmp_path)
    images = {"model": {"kind": "cnn", "width": 8}, "data": {"kind": "mnist", "path": tmp_path}}
    settings = {
        "student": {"model": student(width=50), "noise": BERNOULLI},
        "completion": MINIBATCHES | {"model": ENTRIES | {"width": 30}},
        "cnn": MINIBATCHES | images,
    }[model] | {"device": "auto", "sweep": {"noise.p": [0.1, 0.2]}, "baselines": ["noiseless"]}
    for replicas, device in ((1, "cpu"), (200, "cuda")):
        plan = Plan(scenario(**settings, replicas=replicas))
        assert {job.cell.device for job in plan.footprints} == {device}
        assert f"a step of {2 * replicas} paths is" in plan.choices[0].reason


def test_the_plan_says_why_even_a_small_job_goes_to_the_gpu(monkeypatch):
    pretend_gpu(monkeypatch)
    chosen = choice.choose(scenario(device="auto", engine="torch"))
    assert chosen.device == "cuda"
    assert "on cuda at any size, because the CPU would not run it all fused" in chosen.reason


def test_auto_stays_on_the_cpu_if_a_users_code_fails_on_the_gpu(monkeypatch):
    def measure(weights):
        if torch.backends.cuda.matmul.fp32_precision == "ieee":
            raise TypeError("no NumPy here. Copy it first")
        return 0

    pretend_gpu(monkeypatch)
    monkeypatch.setattr("dropsde.engines.devices._set_older_flags", lambda *arguments: None)
    settings = {"device": "auto", "dynamics": DESCENT | {"optimizer": "adam"}}
    fails, works = ({"measure": {"size": function}} for function in (measure, len))
    assert choice.choose(scenario(**settings, record=works)).device == "cuda"
    chosen = choice.choose(scenario(**settings, record=fails))
    assert chosen.device == "cpu"
    assert "record.measure.size fails there (TypeError: no NumPy here)" in chosen.reason


@pytest.mark.parametrize(
    "settings",
    [
        {"noise": OU | {"from": 5, "until": 9}},
        {"model": {"kind": "mlp", "width": 3, "samples": 8, "batch_norm": True}},
        {"model": {"kind": "linear", "samples": 8}, "sweep": {"dynamics.lr": [0.01, 2]}},
    ],
    ids=["a noise that starts and stops", "buffers", "a cell that diverges"],
)
def test_snapshots_in_blocks_give_what_single_ones_do(settings, monkeypatch):
    settings = {"dynamics": DESCENT, "record": {"points": 21, "spacing": "linear"}} | settings
    singly = run(**settings)
    monkeypatch.setattr(recording, "_block_length", lambda batch: 4)
    in_blocks = run(**settings)
    assert singly["diverged"].any() == ("sweep" in settings)
    for name, expected in singly.data_vars.items():
        np.testing.assert_allclose(in_blocks[name], expected, 1e-9, 1e-12, err_msg=name)


@pytest.mark.parametrize(
    ("sizes", "length"),
    [([8] * 16, 16), ([8] * 15 + [3], 16), ([8] * 15, 4), ([8, 8, 8, 3, 8], 4), ([8, 3] * 8, 1)],
)
def test_only_a_graphs_last_minibatch_may_be_short(sizes, length):
    assert graph_length(sizes, 8) == length


def test_a_failed_recording_leaves_no_trace_and_the_steps_go_on(monkeypatch):
    def capture(function, device):
        function()
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr("dropsde.engines.graphs.capture", capture)
    graphs, total = Graphs(), torch.zeros(1)
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        graphs.call(lambda inputs: total.add_(*inputs), 1, [total], [torch.tensor([2.0])])
    graphs.call(lambda inputs: total.add_(*inputs), 1, [total], [torch.tensor([3.0])])
    assert total.item() == 5


def test_constant_step_sizes_are_sent_once_for_blocks_of_any_length():
    device = torch.device("meta")
    short, long, other = (
        on_device(np.outer([1, speed], np.ones(steps)), device)
        for speed, steps in ((2, 3), (2, 9), (3, 9))
    )
    assert long.shape == (2, 9)
    assert short._base is long._base is not other._base


def test_rows_that_are_split_for_a_few_replicas_at_a_time_keep_their_bits(monkeypatch):
    inputs = np.random.default_rng(0).normal(size=(300, 3))
    data = {"kind": "arrays", "x": inputs, "y": inputs[:, 0], "standardize": True}
    cell = scenario(model={"kind": "linear"}, data=data)
    together = build_objective(cell, range(3)).sample.parts
    monkeypatch.setattr(datasets, "_VALUES_AT_ONCE", 2 * inputs.size)
    for part, expected in zip(build_objective(cell, range(3)).sample.parts, together, strict=True):
        torch.testing.assert_close(vars(part), vars(expected), rtol=0, atol=0)
