"""Where and when noise acts, and the R and the average that belong to it."""

import numpy as np
import pytest
import torch
from torch import nn

import dropsde
from dropsde.engines.batch import Batch
from dropsde.engines.torch_engine import TorchEngine
from tests.helpers import (
    BERNOULLI,
    DESCENT,
    FLOW,
    NOISES,
    OU,
    advanced,
    assert_close,
    last,
    objective_and_weights,
    run,
    scenario,
    student,
)
from tests.models.test_factorization import COMPLETION

TELEGRAPH, GAUSSIAN = NOISES[4], NOISES[2]
TANH = {"kind": "mlp", "hidden": [2], "width": 2, "activation": "tanh", "samples": 5}
TANH |= {"teacher": {"dim": 3, "outputs": 2, "scale": 3}}
LINEAR = {"kind": "linear", "width": 3, "samples": 12}


def batch_of(**settings):
    return Batch([scenario(**settings)], range(2))


def test_each_place_is_disturbed_as_a_plain_formula_has_it():
    extra = {
        "in": OU | {"at": "inputs", "acts": "add", "per": "example"},
        "connect": TELEGRAPH | {"at": "weights"},
        "before": OU | {"at": "features.1"},
        "labels": OU | {"at": "labels"},
    }
    batch = batch_of(model=TANH | {"bias": True}, noise=OU | {"at": "hidden"}, extra_noise=extra)
    state = batch.start()
    state.weights += 0.1
    noise = batch.noise_at(state)
    lower, upper, on_inputs, *on_weights, before, on_labels = (each[0, 1] for each in noise)
    w1, b1, w2, b2, w3, b3 = batch.model.unpack(state.weights[0, 1]).values()
    w1, w2, w3 = (w * (1 + e.view_as(w)) for w, e in zip((w1, w2, w3), on_weights, strict=True))
    x, y = batch.objective.sample.train.take(slice(None), 1)
    hidden = (((x + on_inputs) @ w1.T + b1) * (1 + before)).tanh() * (1 + lower)
    outputs = ((hidden @ w2.T + b2).tanh() * (1 + upper)) @ w3.T + b3
    assert (on_labels.shape, on_inputs.shape, lower.shape) == ((5, 2), (5, 3), (1, 2))
    expected = (outputs - y - on_labels).square().sum(1).mean()
    assert_close(batch.objective.loss(state.weights, noise)[0, 1], expected)


def test_places_have_independent_noise_that_does_not_depend_on_the_others():
    model = {"kind": "mlp", "depth": 2, "width": 3000, "samples": 2, "teacher": {"dim": 1}}
    both = batch_of(model=model, noise=OU | {"at": "hidden"}, extra_noise={"more": OU})
    draws = torch.stack([each.draw().flatten() for each in both.samplers])
    assert_close(draws.corrcoef(), torch.eye(3), 0.05)
    assert torch.equal(batch_of(model=model).samplers[0].draw().flatten(), draws[1])


def test_a_glob_picks_the_outermost_submodules_and_check_lists_their_shapes(capsys):
    blocks = [nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2)]
    module = nn.Sequential(nn.Sequential(*blocks), nn.Linear(3, 1), nn.Dropout())
    data = {"kind": "arrays", "x": np.eye(3), "y": np.ones(3)}
    given = scenario(
        model={"kind": "module", "module": module}, data=data, noise=OU | {"at": "0.*"}
    )
    dropsde.check(given)
    printed = capsys.readouterr().out
    assert "noise is at 0.0, 0.1\n" in printed
    assert "the noise replaces its 1 dropout" in printed
    assert "0.1.0 (3)" in printed
    assert "weights:1.weight (1 x 3)" in printed


@pytest.mark.parametrize("criterion", ["squared", {"kind": "cross_entropy", "smoothing": 0.2}])
@pytest.mark.parametrize("at", ["units", "hidden", "inputs", "weights", "labels", "features.1"])
@pytest.mark.parametrize("acts", ["scale", "add"])
def test_r_is_half_the_trace_of_the_second_derivative_in_eta(at, acts, criterion):
    noise = GAUSSIAN | {"at": at, "acts": acts, "per": "batch"}
    objective, weights = objective_and_weights(model=TANH, noise=noise, criterion=criterion)
    widths = [site.place.width for site in objective.sites]
    hessian = torch.autograd.functional.hessian(
        lambda eta: objective.loss(weights, eta.view(1, 1, 1, -1).split(widths, -1)).sum(),
        torch.zeros(sum(widths)).double(),
    )
    np.testing.assert_allclose(objective.regularizer(weights), hessian.trace() / 2, 2e-3, 1e-9)


def test_the_corners_of_a_relu_do_not_disturb_r():
    """On the inputs of a piecewise linear network, R is the mean squared Jacobian."""
    model, noise = {"kind": "mlp", "width": 16, "samples": 60}, GAUSSIAN | {"at": "inputs"}
    objective, weights = objective_and_weights(model=model, noise=noise, replicas=8)
    below, above = objective.model.unpack(weights[0]).values()
    x = objective.sample.train.inputs
    expected = ((((x @ below.mT > 0) * above) @ below) * x).square().sum(-1).mean(-1)
    assert_close(objective.regularizer(weights)[0], expected)


def test_the_estimate_of_r_is_unbiased_where_it_is_not_exact():
    """On a linear model's inputs, R has the closed form of its units."""
    model = {"kind": "linear", "width": 200, "samples": 6000, "test_samples": 1}
    settings = {"model": model, "replicas": 8, "precision": "float32"}
    estimated, exact = (
        objective.regularizer(weights)
        for at in ("inputs", "units")
        for objective, weights in [objective_and_weights(**settings, noise=OU | {"at": at})]
    )
    assert 1e-4 < (estimated / exact - 1).abs().max() < 0.08
    assert float((estimated / exact).mean()) == pytest.approx(1, abs=0.02)


def test_where_the_identity_is_not_exact_averaged_descends_on_sampled_masks():
    """On a linear model's inputs both ways must reach the ridge solution."""
    dynamics = DESCENT | {"lr": 0.02, "steps": 600}
    results = run(
        model=LINEAR | {"teacher": {"scale": 4}},
        noise=TELEGRAPH | {"p": 0.5, "gamma": 1e-3},
        dynamics=dynamics,
        baselines=["averaged", "noiseless"],
        sweep={"noise.at": ["units", "inputs"]},
    )
    (exact, sampled), (plain, _) = (last(results[k]["position"]) for k in ("averaged", "noiseless"))
    assert 0 < np.linalg.norm(sampled - exact) < 0.1 * np.linalg.norm(plain - exact)
    assert results["averaged/noisy_loss"].equals(results["averaged/loss"])


def test_label_noise_averages_to_nothing_and_a_second_order_ratio_is_no_failure():
    results = run(
        model=TANH,
        dynamics=DESCENT,
        noise=BERNOULLI | {"p": 0.5},
        baselines=["noiseless", "averaged"],
        analyses=["regularizer"],
        sweep={"noise.at": ["labels", "hidden"]},
    )
    same = (results["averaged/position"] == results["noiseless/position"]).values
    assert (same[0].all(), same[1].all()) == (True, False)
    found = results["analysis/regularizer"]
    assert found.attrs["status"] == "note"
    assert found["sampled"].sel(at="labels") == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"engine": "torch"},
        {"noise": BERNOULLI, "model": COMPLETION | {"samples": 20}}
        | {"dynamics": DESCENT | {"batch_size": 6}},
    ],
)
def test_noise_acts_only_in_its_stretch_of_time(settings, tmp_path):
    """The same run in three pieces, of which only the middle one has any noise."""
    settings = {"noise": OU, "dynamics": FLOW | {"dt": 1 / 16, "duration": 2.5}} | settings
    whole, noise = scenario(**settings, baselines=["averaged"]), settings["noise"]
    key = whole.dynamics.length_key
    quarter = getattr(whole.dynamics, key) / 4
    window = {"noise.from": quarter, "noise.until": 3 * quarter}
    expected = dropsde.run(whole.override(window), quiet=True)
    weak = {"noise.p" if "p" in noise else "noise.sigma": 0}
    start = None
    for piece, (length, change) in enumerate([(1, weak), (2, {}), (1, weak)]):
        given = whole.override({f"dynamics.{key}": length * quarter, "start": start} | change)
        found = dropsde.run(given, start := tmp_path / str(piece), quiet=True, figures=False)
    assert_close(last(found["averaged/loss"]), last(expected["averaged/loss"]))
    assert last(expected["noisy_loss"]).equals(last(expected["loss"]))
    if "gamma" not in noise:
        assert_close(last(found["loss"]), last(expected["loss"]))
    assert (last(expected["loss"]) != last(run(**settings)["loss"])).all()


def test_correlated_noise_is_off_outside_its_stretch_and_unchanged_within():
    record = {"points": 5, "spacing": "linear"}
    early, always = (run(noise=OU | each, record=record) for each in ({"until": 1}, {}))
    assert early["weights"][:, :3].equals(always["weights"][:, :3])
    assert early["eta"][:, :2].equals(always["eta"][:, :2])
    assert not early["eta"][:, 2:].any()
    assert (early["penalty"] > 0).all("replica").values.tolist() == [True] * 2 + [False] * 3


@pytest.mark.parametrize("noise", [OU, TELEGRAPH])
def test_gamma_zero_freezes_the_mask(noise):
    results = run(noise=noise | {"gamma": 0}, analyses=["noise", "settled", "rate", "step"])
    assert (results["eta"] == results["eta"].isel(snapshot=0)).all()
    assert results["eta"].std() > 0.2
    assert results["analysis/noise"].attrs["status"] == "pass"


@pytest.mark.parametrize("engine", ["torch", "fused"])
def test_fast_noise_for_each_example_is_standard_dropout(engine):
    settings = {"model": student(samples=11), "dynamics": DESCENT | {"batch_size": 4}}
    fast = scenario(**settings, noise=TELEGRAPH | {"gamma": 100, "per": "example"})
    fresh = scenario(**settings, noise=BERNOULLI)
    assert torch.equal(advanced(engine, fast).weights, advanced(engine, fresh).weights)


def test_each_position_of_the_batch_has_its_own_process():
    model, noise = student(width=2000, samples=3), OU | {"per": "example", "gamma": 0.5}
    batch = batch_of(model=model, noise=noise, dynamics=DESCENT)
    eta = batch.take(batch.start(), 1).eta[0][0, 0].flatten(0, 1)
    expected = np.kron([[1, np.exp(-0.5)], [np.exp(-0.5), 1]], np.eye(3))
    assert_close(eta.corrcoef(), expected, 0.06)


def test_frozen_label_noise_stays_with_its_example_through_the_shuffling():
    """With as many weights as examples, descent fits the disturbed labels exactly."""
    data = {"kind": "arrays", "x": np.eye(4), "y": np.zeros(4), "test_fraction": 0}
    given = {"model": {"kind": "linear"}, "data": data, "noise": OU | {"gamma": 0, "at": "labels"}}
    given["dynamics"] = DESCENT | {"lr": 0.4, "batch_size": 3, "steps": 200}
    results, batch = run(**given), batch_of(**given)
    assert_close(last(results["position"]), batch.noise_at(batch.start())[0][0, :, :, 0])
    assert last(results["noisy_loss"]).max() < 1e-20


def test_a_large_mask_is_drawn_one_step_at_a_time():
    model = {"kind": "mlp", "depth": 2, "width": 1100, "samples": 2, "test_samples": 1}
    batch = batch_of(model=model, noise=BERNOULLI | {"at": "weights"}, dynamics=DESCENT)
    TorchEngine(batch).advance(batch.start(), 3)
    assert sum(each._buffer.numel() for each in batch.samplers) < 1.01 * 2 * batch.model.size


def test_an_extra_noise_can_be_swept_and_at_zero_changes_nothing():
    settings = {"model": LINEAR, "dynamics": DESCENT}
    extra = {"labels": GAUSSIAN | {"at": "labels"}}
    sweep = {"extra_noise.labels.sigma": [0, 0.1], "noise": {"from": [0, 5]}}
    loss = run(**settings, extra_noise=extra, sweep=sweep)["loss"].sel({"from": 0}, drop=True)
    assert loss.sel(sigma=0, drop=True).equals(run(**settings)["loss"])
    assert (last(loss).diff("sigma") != 0).all()
