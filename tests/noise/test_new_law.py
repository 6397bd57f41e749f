"""The noise that the architecture page adds: uniform values with a memory."""

import math
import sys

import numpy as np
import pytest
import torch

import dropsde
from dropsde.engines.batch import Batch
from dropsde.engines.choice import choose, engine_class
from dropsde.noise.laws import GaussianProcess
from tests.helpers import DESCENT, FLOW, OU, advanced, assert_close, run, scenario, student
from tests.noise.test_process import path_of
from tests.test_docs import extended  # noqa: F401

pytestmark = pytest.mark.usefixtures("extended")
UNIFORM = {"kind": "uniform", "sigma": 0.5, "gamma": 1.0}
EDGE = 0.5 * math.sqrt(3)
MLP = {"kind": "mlp", "width": 3, "samples": 8}


def assert_uniform(values, tolerance):
    quantiles = np.linspace(0, 1, 21)
    assert values.abs().max() <= EDGE
    assert_close(np.quantile(values.flatten(), quantiles), EDGE * (2 * quantiles - 1), tolerance)


@pytest.mark.parametrize("dt", [0.1, 2.5])
def test_it_is_exact_in_law_at_any_step(dt):
    path = path_of(UNIFORM, 6, dt=dt)
    assert_uniform(path[0], 0.01)
    assert_uniform(path[-1], 0.01)
    assert_close((path * path[0]).mean(1) / 0.25, np.exp(-dt * np.arange(6)), 0.014)


@pytest.mark.parametrize("engine", ["torch", "fused"])
def test_an_engine_trains_on_its_own_law(engine):
    """The steps are those of plain descent under the values that the engine was handed."""
    cell = scenario(model=student(width=200), noise=UNIFORM, dynamics=DESCENT)
    assert choose(cell).engine == "fused"
    batch = Batch([cell], range(2))
    state, stepper, seen = batch.start(), engine_class(engine, cell, "cpu")(batch), []
    expected = state.weights.clone()
    for _ in range(10):
        seen.append(batch.noise_at(state)[0].clone())
        expected -= 0.05 * batch.objective.gradient(expected, [seen[-1]])
        stepper.advance(state, 1)
    assert_close(state.weights, expected)
    assert_uniform(torch.stack(seen), 0.06)
    assert torch.equal(advanced(engine, cell, [10]).weights, state.weights)


def test_its_mean_loss_is_sampled_from_its_own_law():
    cell = scenario(model=MLP, noise=UNIFORM | {"at": "inputs"}, dynamics=DESCENT)
    fresh = cell.but(noise=cell.noise.refreshed())
    sampler = Batch([fresh], [0]).samplers[0]
    assert not sampler.correlated
    assert_uniform(sampler.draw(masks=5000), 0.03)
    results = run(model=MLP, noise=cell.noise, dynamics=DESCENT, baselines=["averaged"])
    assert results["averaged/loss"].notnull().all()


def noise_check():
    return run(noise=UNIFORM, analyses=["noise"])["analysis/noise"].attrs


def test_the_noise_check_passes_it():
    assert noise_check()["status"] == "pass"


@pytest.mark.parametrize("member", ["init", "advance"])
def test_the_noise_check_notices_a_wrong_law_with_the_right_moments(member, monkeypatch):
    def gaussian(process, *arguments):
        same_moments = GaussianProcess(process.peak_variance, process.decay_rate)
        return getattr(same_moments, member)(*arguments)

    process_type = sys.modules["dropsde.scenario.uniform"].UniformProcess
    monkeypatch.setattr(process_type, member, gaussian)
    if member == "init":
        # Or the redrawn values would be Gaussian too, and `init` would not be tested alone.
        monkeypatch.setattr(process_type, "advance", lambda _, eta, draws, dt: eta)
        found = run(noise=UNIFORM | {"gamma": 0}, analyses=["noise"])["analysis/noise"].attrs
    else:
        found = noise_check()
    assert found["status"] == "warn"
    assert "does not have its law" in found["verdict"]


@pytest.mark.parametrize(
    "settings",
    [
        {"baselines": ["predicted"]},
        {"baselines": ["limit"], "model": {"kind": "linear", "width": 3, "samples": 2}},
        {"analyses": ["crossover"]},
    ],
    ids=["predicted", "limit", "crossover"],
)
def test_theories_of_gaussian_noise_and_masks_decline_it(settings, capsys):
    for noise in (OU, UNIFORM):
        dropsde.check(scenario(noise=noise, **settings))
        plan = " ".join(capsys.readouterr().out.split())
        assert ("the theory does not cover this noise.kind" in plan) == (noise is UNIFORM)


def test_the_step_check_declines_it():
    found = run(noise=UNIFORM, analyses=["step"])["analysis/step"].attrs
    assert "uniform noise cannot be drawn on half steps" in found["verdict"]
    assert found["verdict"].startswith("Cannot tell")
    cases = {"uniform": {}, "ou": {"noise": OU}}
    mixed = run(noise=UNIFORM, analyses=["step"], cases=cases, dynamics=FLOW)["analysis/step"]
    assert "uniform noise cannot be drawn on half steps" in mixed.attrs["verdict"]
    assert mixed["share_of_run"].sel(case="ou") == 1


def test_torchsde_a_layer_and_a_kernel_that_draws_its_own_masks_decline_it():
    with pytest.raises(dropsde.InputError, match="only Euler flow under OU noise"):
        choose(scenario(noise=UNIFORM, engine="torchsde"))
    with pytest.raises(dropsde.InputError, match="a layer cannot draw uniform noise"):
        dropsde.NoiseLayer("uniform", sigma=0.5, gamma=1)
    cell = scenario(model=MLP, noise=UNIFORM, dynamics=DESCENT | {"batch_size": 4})
    assert choose(cell).engine == "fused"
    chosen = choose(cell.but(noise=cell.noise.refreshed()))
    assert chosen.engine == "torch"
    assert "cannot draw uniform noise for each example" in chosen.reason
