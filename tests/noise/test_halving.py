"""The step check halves the step on the run's own noise, which must keep its law."""

import math

import pytest
import torch

from dropsde.noise.halving import Bridged, HeldOver
from tests.helpers import BERNOULLI, NOISES
from tests.noise.test_process import process


def test_fresh_noise_is_held_over_both_halves():
    fresh = process(BERNOULLI, width=8)
    whole = fresh.block(None, 0, 4).clone()
    assert torch.equal(HeldOver(fresh, 2).block(None, 1, 5), whole[:, :, [0, 1, 1, 2, 2]])


@pytest.mark.parametrize("noise", NOISES[3:], ids=lambda noise: noise["kind"])
def test_a_bridge_passes_through_the_runs_noise_with_the_law_of_the_half_step(noise):
    coarse, normals = process(noise), process({"kind": "gaussian", "sigma": 1}, site=7)
    whole = coarse.block(coarse.draw(), 0, 2).clone()
    bridged = Bridged(coarse, normals)
    path = bridged.block(coarse.draw(), 0, 4)
    assert torch.equal(path[:, :, ::2], whole)
    lags = (torch.arange(5) - torch.arange(5)[:, None]).abs()
    expected = 0.25 * math.exp(-noise["gamma"] / 2) ** lags.double()
    assert (path[0, 0, :, 0].cov() - expected).abs().max() < 0.005
    # An odd number of half steps leaves the path where the next block takes it up.
    bridged.block(eta := coarse.draw(), 0, 3)
    assert torch.equal(bridged.block(eta, 3, 1), path[:, :, 3:])


def test_a_relative_mask_is_bridged_at_its_dropouts_own_p():
    """At a quarter of the variance of p = 0.5, the mask has p = 0.2, and eta is in halves."""
    coarse = process({"kind": "telegraph", "gamma": 1, "p": 0.5}, unit_variance=0.25)
    bridged = Bridged(coarse, process({"kind": "gaussian", "sigma": 1}, site=7))
    middle = bridged.block(coarse.draw(), 0, 2)[0, 0, 1, 0]
    assert middle.unique().tolist() == pytest.approx([-2, 0.5])
    assert (middle < 0).double().mean().item() == pytest.approx(0.2, abs=0.005)
