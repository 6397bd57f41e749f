"""Gaussian noise with a list of correlations: its taps, its paths, and what refuses it."""

import numpy as np
import pytest
import torch

import dropsde
from dropsde.engines.batch import Batch
from dropsde.engines.choice import choose
from dropsde.noise.moving_sum import taps_of
from tests.helpers import DESCENT, FLOW, advanced, assert_close, last, run, scenario, student

ANTICORRELATED = {"kind": "gaussian", "sigma": 0.5, "lags": [-0.5]}


def path_of(noise, counts):
    """Return the first site's eta as (step, value), drawn in blocks of these lengths."""
    cell = scenario(
        model=student(width=400), noise=noise, dynamics=DESCENT | {"steps": sum(counts)}
    )
    batch = Batch([cell], range(2))
    state = batch.start()
    blocks = [batch.take(state, count).eta[0][0, :, :count, 0, :400].clone() for count in counts]
    return torch.cat(blocks, 1).transpose(0, 1).flatten(1)


def test_the_taps_of_a_short_list():
    assert_close(taps_of((-0.4, 0.1)), [0.913915, -0.390879, 0.109419], 1e-6)
    assert_close(taps_of((-0.5,)), [0.5**0.5, -(0.5**0.5)], 1e-6)


@pytest.mark.parametrize(
    ("lags", "tolerance"),
    [
        ((0.5,), 1e-13),
        ((0.0, -0.5), 1e-13),
        (tuple(0.9 * 0.95 ** np.arange(1, 301)), 1e-13),
        # The second and third differences of fresh noise, whose spectra have zeros of high order.
        ((-2 / 3, 1 / 6), 1e-9),
        ((-0.75, 0.3, -0.05), 1e-9),
    ],
)
def test_the_taps_have_the_correlations_also_where_the_spectrum_touches_zero(lags, tolerance):
    taps = taps_of(lags)
    assert_close(np.correlate(taps, taps, "full")[len(lags) :], [1, *lags], tolerance)


def test_paths_have_the_listed_correlations_from_the_start_however_they_are_cut():
    noise = ANTICORRELATED | {"lags": [-0.4, 0.1]}
    path = path_of(noise, [200])
    assert torch.equal(path, path_of(noise, [1, 1, 98, 100]))
    measured = [float((path[k:] * path[: 200 - k]).mean()) / 0.25 for k in range(5)]
    np.testing.assert_allclose(measured, [1, -0.4, 0.1, 0, 0], atol=0.012)
    assert float(path[0].var()) / 0.25 == pytest.approx(1, abs=0.15)


def test_anticorrelated_noise_takes_back_each_kick():
    # The sum of the steps is the difference of two normals, and does not grow with their number.
    total = path_of(ANTICORRELATED, [200]).sum(0)
    assert float(total.var()) / 0.25 == pytest.approx(1, abs=0.15)


def test_a_schedule_scales_the_values_and_leaves_their_correlations():
    rising = path_of(ANTICORRELATED | {"sigma": {"schedule": [0, 0.5]}}, [10])
    assert_close(rising, path_of(ANTICORRELATED, [10]) * torch.arange(10).double()[:, None] / 10)


@pytest.mark.parametrize(
    ("model", "batch_size", "per"),
    [(student(), None, "auto"), ({"kind": "mlp", "width": 5, "samples": 12}, 5, "example")],
)
def test_the_kernels_take_the_torch_engines_steps(model, batch_size, per):
    dynamics = DESCENT | {"batch_size": batch_size}
    cell = scenario(model=model, noise=ANTICORRELATED | {"per": per}, dynamics=dynamics)
    assert choose(cell).engine == "fused"
    assert_close(advanced("fused", cell, (3, 7)).weights, advanced("torch", cell, (10,)).weights)


def test_a_sweep_over_lists_is_checked_stored_and_continued(tmp_path):
    settings = {"noise": ANTICORRELATED, "sweep": {"noise.lags": [[-0.5], [0.3, 0.2], []]}}
    half = DESCENT | {"steps": 20}
    whole = run(**settings, dynamics=DESCENT, baselines=["averaged"], analyses=["noise"])
    assert whole["analysis/noise"].attrs["status"] == "pass"
    assert whole["analysis/noise"].sizes["process"] == 3
    assert len(np.unique(last(whole["loss"])[:, 0])) == 3
    run(tmp_path, **settings, dynamics=half)
    continued = run(**settings, dynamics=half, start=tmp_path)
    assert_close(last(continued["loss"]), last(whole["loss"]))
    alone = run(noise=ANTICORRELATED, dynamics=DESCENT)
    assert_close(alone["loss"], whole["loss"][0])


@pytest.mark.parametrize(
    ("change", "dynamics", "message"),
    [
        ({"lags": [-0.6]}, DESCENT, r"no process .* reaches -0\.2\. Multiply them by 0\.8333"),
        ({"lags": [0.5, -0.5]}, DESCENT, "no process"),
        ({"lags": [1e300]}, DESCENT, "between -1 and 1"),
        ({"lags": ["x"]}, DESCENT, "needs a list of correlations"),
        ({"lags": [0] * 301}, DESCENT, "the limit is 300"),
        ({}, FLOW, "Use dynamics.kind: descent"),
        ({"kind": "ou", "gamma": 1}, DESCENT, ""),
    ],
)
def test_lags_that_cannot_be_run_are_refused(change, dynamics, message):
    with pytest.raises(dropsde.InputError, match=rf"noise\.lags: .*{message}"):
        scenario(noise=ANTICORRELATED | change, dynamics=dynamics)


def test_a_layer_and_the_whole_run_theory_decline_lags():
    with pytest.raises(dropsde.InputError, match="lags: a layer cannot draw"):
        dropsde.NoiseLayer("gaussian", sigma=0.5, lags=[-0.5])
    model = {"kind": "matrix_sensing", "width": 2, "target": {"matrix": [[1, 0], [0, 1]]}}
    results = run(model=model, noise=ANTICORRELATED, dynamics=DESCENT, baselines=["predicted"])
    assert "does not cover this noise.lags" in results["predicted"].attrs["declined"]
