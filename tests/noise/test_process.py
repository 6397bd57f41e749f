import math

import numpy as np
import pytest
import torch

from dropsde.noise.laws import GaussianProcess
from dropsde.noise.sampler import NoiseSampler
from dropsde.noise.stream import Replicas
from dropsde.scenario.noise import Noise
from tests.helpers import NOISES, OU, assert_close

UNITS = 100_000


def process(noise, dt=1.0, dtype=torch.float64, width=UNITS, **more):
    replica = Replicas(0, [0], dtype, torch.device("cpu"))
    return NoiseSampler([Noise.read(noise).process], dt, replica, width, **more)


def path_of(noise, steps, **settings):
    generator = process(noise, **settings)
    return generator.block(generator.draw() if generator.correlated else None, 0, steps)[
        0, 0, :steps, 0
    ].double()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dt", [0.01, 0.1, 1, 2.5, 100])
@pytest.mark.parametrize("noise", NOISES[1:], ids=lambda noise: noise["kind"])
def test_mean_variance_and_autocorrelation_are_exact_at_any_step(noise, dt, dtype):
    path = path_of(noise, 12, dt=dt, dtype=dtype)
    rho = math.exp(-dt) if "gamma" in noise else 0
    assert_close(path.mean(1), 0, 0.007)
    assert_close(path.var(1) / 0.25, 1, 0.01)
    assert_close((path * path[0]).mean(1) / 0.25, [rho**lag for lag in range(12)], 0.014)


@pytest.mark.parametrize("noise", [NOISES[1], NOISES[4]])
def test_two_point_noise_drops_or_rescales(noise):
    assert path_of(noise, 3).unique().tolist() == [-1, 0.25]


def test_slow_ou_noise_still_decays_in_float32():
    """exp(-gamma) rounds to 1 here, so noise that is multiplied by it would never forget."""
    gamma, steps = 2e-8, 50_000
    generator = process({"kind": "ou", "gamma": gamma, "sigma": 1}, dtype=torch.float32, width=256)
    eta = torch.full((1, 1, 1, 256), 20.0)
    for step in range(0, steps, 1000):
        generator.block(eta, step, 1000)
    assert float(20 - eta.mean()) == pytest.approx(20 * gamma * steps, rel=0.4)


@pytest.mark.parametrize("noise", NOISES[1:], ids=lambda noise: noise["kind"])
def test_the_tensor_code_for_other_devices_gives_the_kernels_noise(noise, monkeypatch):
    expected = path_of(noise, 5, width=1100)
    monkeypatch.setattr(NoiseSampler, "_fill_on_cpu", NoiseSampler._fill_with_tensors)
    assert_close(path_of(noise, 5, width=1100), expected)


def test_masks_per_example_are_independent():
    generator = process(NOISES[1], width=20_000)
    masks = generator.block(None, 0, 1, masks=3)[0, 0, 0]
    assert_close(masks.corrcoef(), torch.eye(3), 0.03)


@pytest.mark.parametrize("unit_variance", [1, 0.25])
@pytest.mark.parametrize("noise", NOISES, ids=lambda noise: noise["kind"])
def test_the_kernel_draws_what_init_and_advance_define(noise, unit_variance, monkeypatch):
    settings = {"width": 1104, "unit_variance": unit_variance}
    expected = path_of(noise, 5, **settings)
    monkeypatch.setattr("dropsde.noise.sampler.COMPILED_PROCESSES", {})
    monkeypatch.setattr(NoiseSampler, "is_silent", False)
    assert_close(path_of(noise, 5, **settings), expected)


def test_a_subclass_of_a_compiled_process_is_drawn_by_its_own_rule():
    class Signs(GaussianProcess):
        def init(self, draws):
            return draws.normal().sign_()

    replica = Replicas(0, [0], torch.float32, torch.device("cpu"))
    assert NoiseSampler([Signs(1.0)], 1, replica, 50).draw().unique().tolist() == [-1, 1]
    assert Signs.name != GaussianProcess.name


@pytest.mark.parametrize("rate", [0, 1.5])
def test_the_transform_is_the_integral_or_the_sum_of_the_correlation(rate):
    ou, lags, steps = GaussianProcess(0.25, 0.7), np.linspace(0, 50, 50_001), np.arange(1, 500)
    integral = np.trapezoid(ou.correlation(lags) * np.exp(-rate * lags), lags)
    assert ou.transform(rate) == pytest.approx(integral, rel=1e-6)
    terms = 0.2 * ou.correlation(0.2 * steps) * np.exp(-rate * 0.2 * (steps - 1))
    assert ou.transform(rate, dt=0.2) == pytest.approx(terms.sum())
    assert GaussianProcess(0.25).transform(rate, dt=0.2) == 0


def test_from_and_until_are_the_schedule_of_the_variance():
    timed = Noise.read(OU | {"from": 1, "until": 3}).process
    assert timed.variance(np.arange(5.0)).tolist() == [0, 0.25, 0.25, 0, 0]
