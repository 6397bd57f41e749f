"""On a GPU, each kind of setting gives the CPU's results, and users' code runs as it does there."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import dropsde
from dropsde.engines import graphs
from dropsde.engines.choice import choose
from tests.helpers import BERNOULLI, DESCENT, FLOW, NOISES, OU, assert_close, run, scenario, student
from tests.models.test_factorization import COMPLETION, SENSING
from tests.models.test_modules import DATA, Attention, Convolution, Net, SpareHead

pytestmark = pytest.mark.cuda

TELEGRAPH, GAUSSIAN = NOISES[4], NOISES[2]
# Epochs of three batches, of which the last is short.
STEPS = DESCENT | {"lr": 0.01, "batch_size": 5}
MLP = {"kind": "mlp", "width": 4, "samples": 14}
ONLINE = {"kind": "mlp", "width": 4, "teacher": {"units": 2}}


def network(model=None, noise=TELEGRAPH, dynamics=None, **settings):
    dynamics = STEPS | (dynamics or {})
    return {"model": model or MLP, "noise": noise, "dynamics": dynamics, **settings}


def module(source=Net, noise=TELEGRAPH, dynamics=None, **settings):
    return network({"kind": "module", "module": source}, noise, dynamics, data=DATA, **settings)


def absolute_error(outputs, targets):
    return (outputs - targets).abs().sum(-1)


def slope(weights, path):
    leaves = {name: tensor.requires_grad_() for name, tensor in weights.items()}
    gradients = torch.autograd.grad(path.loss(leaves), list(leaves.values()))
    return path.time + sum(gradient.square().sum() for gradient in gradients)


KEYS = {
    "module with batch norm": module(Convolution),
    "module with attention": module(Attention, BERNOULLI, {"steps": 6}),
    "module with an unused layer": module(SpareHead, dynamics={"optimizer": "adam"}),
    "clip": network(dynamics={"clip": 0.1}),
    "custom criterion": network(criterion={"kind": "custom", "loss": absolute_error}),
    "window": {"noise": OU | {"from": 0.3, "until": 1.2}},
    "wide factors": {"model": COMPLETION | {"width": 33}},
    "draws": network(dynamics={"draws": 2}),
    "implicit": network(baselines=["implicit", "averaged"]),
    "gradient noise": network(extra_noise={"push": GAUSSIAN | {"at": "gradient"}}),
    "lags": network(noise=GAUSSIAN | {"at": "gradient", "lags": [-0.5]}),
    "lags on the student": {"noise": GAUSSIAN | {"lags": [0.3, 0.1]}, "dynamics": DESCENT},
    "schedule of p": network(noise=TELEGRAPH | {"p": {"schedule": [0.4, 0]}}),
    "schedule of fresh p": network(noise=BERNOULLI | {"p": {"schedule": [0.1, 0.4]}}),
    "schedules of sigma and gamma": {
        "noise": OU | {"sigma": {"schedule": [0.5, 0.1]}, "gamma": {"schedule": [0.1, 2]}},
        "dynamics": FLOW | {"method": "heun"},
        "baselines": ["averaged"],
    },
    "schedule of lr": network(dynamics={"lr": {"schedule": [0.05, 0], "shape": "cosine"}}),
    "rescale": network(noise=BERNOULLI | {"rescale": False}, sweep={"noise.p": [0.1, 0.4]}),
    "rescale in a module": module(noise=TELEGRAPH | {"rescale": False, "at": "first"}),
    "rescale in the student": {"noise": TELEGRAPH | {"rescale": False}, "baselines": ["averaged"]},
    "online student": network(student()),
    "online network": network(ONLINE),
    "online sensing": network(SENSING, BERNOULLI),
    "erf and readout": network(ONLINE | {"activation": "erf", "readout": 1, "init": {"std": 0.3}}),
    "curvature": network(record={"points": 3, "also": ["curvature"]}),
    "curvature of the student": {"record": {"points": 3, "also": ["curvature"]}},
    "measurements of a module": module(
        record={"points": 3, "also": ["curvature"], "measure": {"slope": slope}}
    ),
    "masked and sampled": network(
        MLP | {"activation": "tanh"}, record={"points": 3, "also": ["masked", "sampled"]}
    ),
    "measure": network(record={"points": 3, "measure": {"slope": slope}}),
}


def assert_same_on_both(settings):
    on_cpu, on_gpu = (run(**settings, device=device) for device in ("cpu", "cuda"))
    assert not on_gpu.attrs["problems"]
    for node in on_cpu.subtree:
        for name, expected in node.data_vars.items():
            if expected.dtype.kind == "f":
                actual = on_gpu[f"{node.path}/{name}".replace("//", "/")]
                np.testing.assert_allclose(actual, expected, 1e-6, 1e-7, err_msg=name)


@pytest.mark.parametrize("name", KEYS)
def test_a_setting_gives_the_cpus_results(name):
    assert_same_on_both({"record": {"points": 9, "spacing": "linear"}} | KEYS[name])


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_most_steps_of_stacked_modules_are_replayed(optimizer, monkeypatch):
    replayed, call = [], graphs.Graphs.call

    def counted(self, function, sizes, *tensors):
        replayed.extend(sizes)
        call(self, function, sizes, *tensors)

    monkeypatch.setattr(graphs.Graphs, "call", counted)
    dynamics = {"steps": 200, "batch_size": 3, "optimizer": optimizer}
    assert_same_on_both(module(Convolution, dynamics=dynamics, record={"points": 3}))
    # The step after each snapshot is checked against the path's own module.
    assert len(replayed) == 198


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.scale = torch.tensor([1.0, 2.0, 3.0, 4.0])

    def between(self, hidden):
        return hidden * self.scale


class Recurrent(Net):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 2, 2, batch_first=True, dropout=0.2).eval()

    def between(self, hidden):
        return self.lstm(hidden[..., None])[0].sum(-1)


class ReadingFlags(Net):
    def between(self, hidden):
        with torch.backends.cudnn.flags(enabled=False):
            return hidden * (1 + torch.backends.cuda.matmul.allow_tf32)


@pytest.mark.filterwarnings("ignore:.*(cuDNN|RNN module weights)")
@pytest.mark.parametrize("source", [Recurrent, ReadingFlags])
def test_code_that_meets_cudnn_runs_as_on_the_cpu(source):
    assert_same_on_both(module(source, dynamics={"steps": 4}))


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (module(Scaled), "model.module"),
        (
            module(record={"measure": {"spread": lambda w: w["first.weight"].numpy().std()}}),
            "record.measure.spread",
        ),
    ],
)
def test_auto_keeps_code_that_needs_the_cpu_there(settings, key):
    choice = choose(scenario(**settings, device="auto"))
    assert (choice.device, f"{key} fails there" in choice.reason) == ("cpu", True)
    assert choose(scenario(**module(), device="auto")).device == "cuda"


def test_a_builder_that_makes_its_layers_on_the_gpu_is_seeded():
    def build():
        return nn.Sequential(nn.Linear(4, 3, device="cuda"), nn.Dropout(), nn.Linear(3, 1))

    settings = module(build, dynamics={"steps": 2}, device="cuda")
    assert run(**settings)["loss"].equals(run(**settings)["loss"])


@pytest.mark.parametrize("kind", ["ou", "telegraph"])
def test_replaced_dropout_follows_the_cpu_and_never_waits(kind):
    on_cpu = nn.Sequential(nn.Linear(2, 9), nn.Dropout(0.3))
    on_gpu, inputs = copy.deepcopy(on_cpu).cuda(), torch.ones(3, 2)
    for model in (on_cpu, on_gpu):
        dropsde.replace_dropout(model, kind, gamma=0.7, seed=1, quiet=True)
    for _ in range(3):
        assert_close(on_gpu(inputs.cuda()).detach(), on_cpu(inputs).detach(), 1e-5)
        for model in (on_cpu, on_gpu):
            dropsde.advance_noise(model)
    assert on_gpu[1].noise_state.tolist() == on_cpu[1].noise_state.tolist()
    # A recording fails on any wait.
    inputs = inputs.cuda()
    graphs.capture(lambda: on_gpu(inputs), inputs.device)


def test_noise_that_stands_still_on_a_gpu_is_still_refused():
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.3)).cuda()
    dropsde.advance_noise(dropsde.replace_dropout(model, "telegraph", gamma=1, quiet=True))

    def train_without_advancing():
        for _ in range(100):
            model(torch.ones(1, 2, device="cuda"))
            model[0].bias.data += 1

    with pytest.raises(dropsde.InputError, match="stood still"):
        train_without_advancing()
