"""Scheduled noise has the right law at every step, and every engine takes the same steps."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import quad

from dropsde.engines.batch import Batch
from dropsde.engines.choice import engine_class
from dropsde.noise.halving import Bridged
from dropsde.noise.laws import GaussianProcess
from dropsde.noise.sampler import NoiseSampler
from dropsde.schedules import Curve
from tests.helpers import DESCENT, FLOW, OU, advanced, assert_close, scenario, student

UNITS = 40_000
FALLING = {"schedule": [0.4, 0.1, 0]}


def wide_batch(noise, steps, **settings):
    dynamics = DESCENT | {"steps": steps}
    cell = scenario(model=student(width=UNITS // 2), noise=noise, dynamics=dynamics, **settings)
    return Batch([cell], range(2))


def drawn(noise, steps):
    """The eta that acts at each step, as (step, unit)."""
    batch = wide_batch(noise, steps)
    return batch.take(batch.start(), steps).eta[0][0, :, :, 0].transpose(0, 1).flatten(1).numpy()


@pytest.mark.parametrize("shape", ["linear", "step", "cosine", "log"])
def test_a_curve_passes_through_its_values_holds_its_ends_and_has_an_exact_integral(shape):
    curve = Curve((1.0, 3.0, 4.0, 6.0), (2.0, 8.0, 8.0, 0.5), shape)
    assert curve(np.array([0.0, 1, 3, 3.5, 6, 9])).tolist() == [2, 2, 8, 8, 0.5, 0.5]
    quarter = {"linear": 3.5, "step": 2, "cosine": 5 - 3 * 0.5**0.5, "log": 2 * 2**0.5}[shape]
    assert curve(1.5) == pytest.approx(quarter)
    for time in (0.2, 2.5, 3.7, 5.0, 7.0):
        assert curve.integral(time) == pytest.approx(quad(curve, 1, time, points=curve.times)[0])


@pytest.mark.parametrize(
    ("p", "if_dropped", "if_kept"), [([0.2, 0.5], 0.9, 0.4), ([0.5, 0.2], 0.36, 0.04)]
)
def test_a_mask_moves_to_its_new_p_with_the_fewest_changes(p, if_dropped, if_kept):
    noise = {"kind": "telegraph", "gamma": -math.log(0.8), "p": {"schedule": p}}
    before, after = drawn(noise, 1)
    assert (after[before < 0] < 0).mean() == pytest.approx(if_dropped, abs=0.012)
    assert (after[before >= 0] < 0).mean() == pytest.approx(if_kept, abs=0.012)
    assert np.unique(after).tolist() == pytest.approx([-1, p[1] / (1 - p[1])])
    # The thresholds themselves give these chances, to a word in 2^32.
    process = wide_batch(noise, 1).processes("noise")[0]
    ((drop_below, redraw_below, _, set_above, _),) = (
        process.coefficients_into(np.ones(1), 1) / 2**32
    )
    redrawn_as_dropped, carried, moved = drop_below + 0.5, 0.5 - redraw_below, 0.5 - set_above
    chances = (carried, moved) if p[1] > p[0] else (carried - moved, 0)
    assert redrawn_as_dropped + np.array(chances) == pytest.approx([if_dropped, if_kept], abs=1e-8)


@pytest.mark.parametrize("gamma", [0, -math.log(0.9), None], ids=["frozen", "slow", "fresh"])
def test_the_share_of_dropped_units_is_p_at_every_step(gamma):
    p = [0.1, 0.5, 0.5, 0, 0, 0.3]
    kind = {"kind": "bernoulli"} if gamma is None else {"kind": "telegraph", "gamma": gamma}
    eta = drawn(kind | {"p": {"schedule": p, "times": list(range(6)), "shape": "step"}}, 6)[:6]
    assert (eta < 0).mean(1) == pytest.approx(p, abs=0.008)
    assert eta.mean(1) == pytest.approx(0, abs=0.016)
    assert not eta[3:5].any()


def test_sigma_scales_the_same_path_without_a_lag():
    sigma = {"schedule": [0.8, 0, 0, 0.4], "times": [0, 2, 3, 4]}
    scheduled, unit = (drawn(OU | {"gamma": 0.1, "sigma": value}, 5) for value in (sigma, 1))
    assert_close(scheduled, np.array([0.8, 0.4, 0, 0, 0.4, 0.4])[:, None] * unit)


@pytest.mark.parametrize("kind", [{"kind": "ou", "sigma": 1}, {"kind": "telegraph", "p": 0.5}])
def test_the_correlation_decays_with_the_integral_of_gamma(kind):
    eta = drawn(kind | {"gamma": {"schedule": [0, 0.8]}}, 4)
    assert (eta**2).mean(1) == pytest.approx(1, abs=0.025)
    assert (eta[0] * eta).mean(1) == pytest.approx(np.exp(-0.1 * np.arange(5) ** 2), abs=0.025)


def test_a_relative_mask_follows_its_schedule_at_its_dropouts_own_p():
    noise = {"kind": "telegraph", "gamma": 0.2, "p": {"schedule": [0, 0.5]}}
    batch = wide_batch(noise, 1)
    sampler = NoiseSampler(batch.processes("noise"), 1, batch.replicas, UNITS, unit_variance=0.25)
    before, after = sampler.block(sampler.draw(), 0, 1)[0, 0, :, 0]
    assert not before.any()
    assert after.unique().tolist() == pytest.approx([-2, 0.5])
    assert (after < 0).double().mean().item() == pytest.approx(0.2, abs=0.008)


def test_half_steps_of_a_scheduled_mask_have_their_own_p():
    batch = wide_batch({"kind": "telegraph", "gamma": 0.3, "p": {"schedule": [0.1, 0.5, 0]}}, 2)
    normals = NoiseSampler([GaussianProcess(1.0)], 1, batch.replicas, UNITS // 2, site=7)
    (coarse,) = batch.samplers
    path = (
        Bridged(coarse, normals).block(coarse.draw(), 0, 4)[0, :, :, 0].transpose(0, 1).flatten(1)
    )
    p = np.array([0.1, 0.3, 0.5, 0.25, 0])
    assert (path < 0).double().mean(1).numpy() == pytest.approx(p, abs=0.008)
    # Two neighbours have the covariance rho times the smaller of their variances.
    expected = math.exp(-0.15) * np.minimum((p / (1 - p))[1:], (p / (1 - p))[:-1])
    assert (path[1:] * path[:-1]).mean(1).numpy() == pytest.approx(expected, abs=0.012)


SCHEDULED = [
    OU | {"sigma": FALLING, "gamma": {"schedule": [0.1, 3], "shape": "log"}},
    {"kind": "telegraph", "gamma": {"schedule": [2, 0]}, "p": {"schedule": [0.1, 0.4, 0]}},
    {"kind": "bernoulli", "p": FALLING | {"shape": "cosine"}},
    {"kind": "gaussian", "sigma": FALLING | {"shape": "step"}},
]


@pytest.mark.parametrize("noise", SCHEDULED, ids=lambda noise: noise["kind"])
def test_engines_agree_however_the_run_is_cut(noise, monkeypatch):
    cell = scenario(noise=noise, dynamics=DESCENT | {"lr": {"schedule": [0, 0.1, 0.02]}})
    fused = advanced("fused", cell, [30])
    assert torch.equal(advanced("fused", cell, [1, 12, 17]).weights, fused.weights)
    monkeypatch.setattr(NoiseSampler, "_fill_on_cpu", NoiseSampler._fill_with_tensors)
    general = advanced("torch", cell, [7, 23])
    assert_close(general.weights, fused.weights)
    assert_close(general.noise, fused.noise)


@pytest.mark.parametrize("noise", SCHEDULED, ids=lambda noise: noise["kind"])
def test_a_constant_cell_keeps_its_bits_beside_a_scheduled_one(noise):
    steady = {key: 0.3 if isinstance(value, dict) else value for key, value in noise.items()}
    flat = {key: {"schedule": [0.3, 0.3]} if steady[key] == 0.3 else steady[key] for key in noise}
    cells = [scenario(noise=block, precision="float32") for block in (steady, noise, flat)]
    alone, together = Batch(cells[:1], range(2)), Batch(cells, range(2))
    expected, eta = (batch.take(batch.start(), 40).eta[0][..., :10] for batch in (alone, together))
    assert torch.equal(eta[0], expected[0])
    assert_close(eta[2], expected[0], 1e-6)
    assert not torch.equal(eta[1], expected[0])


TARGET = {"width": 3, "target": {"shape": [4, 3], "rank": 2}}
KERNELS = {
    "sampled student": student(samples=8),
    "student in space": student(dim=3, teacher={"units": 2}),
    "sensing": {"kind": "matrix_sensing"} | TARGET,
    "sampled sensing": {"kind": "matrix_sensing", "samples": 8} | TARGET,
    "completion": {"kind": "matrix_completion", "samples": 8} | TARGET,
    "mlp": {"kind": "mlp", "width": 4, "samples": 8, "teacher": {"dim": 3}},
    "sparse": {"kind": "sparse_regression", "width": 6, "samples": 8},
}


@pytest.mark.parametrize("model", KERNELS)
def test_each_kernel_follows_a_scheduled_penalty(model):
    cell = scenario(model=KERNELS[model], noise=OU | {"sigma": FALLING}, dynamics=DESCENT)
    cell = cell.but(noise=cell.noise.as_penalty())
    fused = advanced("fused", cell, [11, 19], [0.16]).weights
    assert_close(fused, advanced("torch", cell, [30], [0.16]).weights)


@pytest.mark.parametrize("noise", SCHEDULED[2:], ids=lambda noise: noise["kind"])
@pytest.mark.parametrize("model", ["completion", "mlp"])
def test_a_kernel_that_draws_its_own_masks_follows_their_schedule(model, noise):
    cell = scenario(model=KERNELS[model], noise=noise, dynamics=DESCENT | {"batch_size": 4})
    assert engine_class("fused", cell, "cpu")(Batch([cell], range(2))).makes_masks
    assert_close(advanced("fused", cell, [11, 19]).weights, advanced("torch", cell, [30]).weights)


def test_fresh_noise_keeps_its_schedule_under_another_noises_sub_steps():
    fresh = {"kind": "bernoulli", "p": {"schedule": [0.5, 0], "times": [0, 0.1], "shape": "step"}}
    cell = scenario(noise=fresh, extra_noise={"fast": OU | {"gamma": 30}}, dynamics=FLOW)
    batch = Batch([cell], range(2))
    assert batch.timeline.substeps == 3
    acts = batch.take(batch.start(), 12).eta[0][0, 0, :, 0].any(-1)
    assert acts.tolist() == [True] * 6 + [False] * 6
