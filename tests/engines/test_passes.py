"""Several draws, the implicit baseline and noise on the gradient, against loops and moments."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

import dropsde
from dropsde.engines.batch import Batch
from dropsde.engines.choice import choose
from dropsde.engines.passes import Passes
from dropsde.engines.torch_engine import TorchEngine
from dropsde.results.tree import headline_of
from dropsde.runner.plan import Plan
from tests.helpers import (
    BERNOULLI,
    DESCENT,
    NOISES,
    OU,
    advanced,
    assert_close,
    last,
    run,
    scenario,
)

# The loss is ((1 + eta) w - TARGET)' MOMENT ((1 + eta) w - TARGET), under masks with p = 0.2.
MOMENT, TARGET = np.array([[1, 0.5], [0.5, 1]]), np.array([1, -0.5])
# Two examples with that second moment.
X = math.sqrt(2) * np.linalg.cholesky(MOMENT).T
LINEAR = {
    "model": {"kind": "linear"},
    "data": {"kind": "arrays", "x": X, "y": X @ TARGET, "test_fraction": 0},
    "dynamics": DESCENT | {"lr": 0.1},
}
# The passes and rho, with the stationary mean of the weights and the loss of their jitter.
MOMENTS = [
    (Passes(), 0, [0.714286, -0.285714], 0.004173),
    (Passes(), 0.8, [0.736622, -0.301839], 0.016944),
    (Passes(2), 0, [0.714286, -0.285714], 0.002034),
    (Passes(2), 0.8, [0.723613, -0.292903], 0.007787),
    (Passes(jitter_only=True), 0, [1, -0.5], 0.014332),
    (Passes(jitter_only=True), 0.8, [1.105888, -0.575123], 0.139033),
]
MLP = {"kind": "mlp", "width": 5, "samples": 12}
PUSH = {"kind": "gaussian", "sigma": 0.3, "at": "gradient"}


def masks(rho):
    return {"kind": "telegraph", "p": 0.2, "gamma": -math.log(rho)} if rho else BERNOULLI


def second_moments(passes, rho):
    """Return E[(w, 1) (w, 1)'] after 4,096 steps, exactly, from the objective's own gradient.

    Given the state of all masks, a step is linear in (w, 1). That state is a Markov chain.
    """
    objective = Batch([scenario(**LINEAR, noise=BERNOULLI)], [0]).objective
    kept = np.array(list(itertools.product([0, 1], repeat=2 * passes.copies)))
    chances = np.where(kept, 0.8, 0.2)
    chain = (rho * (kept[:, None] == kept) + (1 - rho) * chances).prod(-1)
    eta = torch.tensor(kept / 0.8 - 1).view(len(kept), 1, -1, 2)

    def after_a_step(start):
        weights = torch.tensor(start, dtype=torch.float64).expand(len(kept), 1, 2).clone()
        gradient = passes.combine(
            lambda copy: objective.gradient(weights, [] if copy is None else [eta[:, :, [copy]]])
        )
        return np.pad((weights - 0.1 * gradient)[:, 0].numpy(), ((0, 0), (0, 1)), constant_values=1)

    offset = after_a_step([0, 0])
    steps = np.stack([after_a_step([1, 0]) - offset, after_a_step([0, 1]) - offset, offset], -1)
    both = np.einsum("st,sai,sbj->tabsij", chain, steps, steps).reshape(9 * len(kept), -1)
    start = np.kron(chances.prod(-1), np.eye(9)[-1])
    return (np.linalg.matrix_power(both, 4096) @ start).reshape(-1, 3, 3).sum(0)


@pytest.mark.parametrize(("passes", "rho", "mean", "jitter"), MOMENTS)
def test_the_exact_moments_of_a_linear_model(passes, rho, mean, jitter):
    moments = second_moments(passes, rho)
    covariance = moments[:2, :2] - np.outer(moments[2, :2], moments[2, :2])
    assert_close(moments[2, :2], mean, 1e-6)
    assert_close(np.trace(MOMENT @ covariance), jitter, 1e-6)


def test_the_jitter_alone_has_no_moments_under_slow_masks():
    assert second_moments(Passes(jitter_only=True), 0.99)[0, 0] > 1e6
    assert second_moments(Passes(), 0.99)[0, 0] < 1


# Under slower masks, the jitter alone has such heavy tails that a small sample misses its variance.
@pytest.mark.parametrize(
    ("passes", "rho"), [(Passes(2), 0.8), *((Passes(jitter_only=True), rho) for rho in (0, 0.5))]
)
def test_the_engine_reaches_the_exact_moments(passes, rho):
    moments = second_moments(passes, rho)
    mean = moments[2, :2]
    jitter = np.trace(MOMENT @ (moments[:2, :2] - np.outer(mean, mean)))
    batch = Batch([scenario(**LINEAR, noise=masks(rho))], range(1000), passes=passes)
    engine, state, samples = TorchEngine(batch), batch.start(), []
    for count in [60] + [5] * 20:
        engine.advance(state, count)
        samples.append(state.weights[0].numpy().copy())
    weights = np.concatenate(samples)
    assert_close(weights.mean(0), mean, 0.006)
    assert np.trace(MOMENT @ np.cov(weights.T)) == pytest.approx(jitter, rel=0.06)


@pytest.mark.parametrize("jitter_only", [False, True])
def test_a_plain_loop_with_batch_norm_clipping_adam_and_noise_on_the_gradient(jitter_only):
    torch.manual_seed(0)
    x, y = torch.randn(6, 2).double(), torch.randn(6, 1).double()
    module = nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 1)).double()
    cell = scenario(
        model={"kind": "module", "module": module},
        data={"kind": "arrays", "x": x, "y": y, "test_fraction": 0},
        noise=OU | {"at": "inputs"},
        extra_noise={"push": PUSH | {"lags": -0.5}},
        dynamics=DESCENT | {"optimizer": "adam", "clip": 0.5, "draws": 2},
    )
    batch = Batch([cell], [0], passes=Passes(2, jitter_only))
    state, on_inputs, on_gradient = batch.start(), *batch.take(batch.start(), 5).eta
    on_inputs, on_gradient = on_inputs[0, 0].clone(), on_gradient[0, 0].clone()
    TorchEngine(batch).advance(state, 5)

    parameters = list(module.parameters())
    optimizer = torch.optim.Adam(parameters, 0.05)
    factors = {None: 1, 0: 8**-0.5, 1: 8**-0.5, 2: -(8**-0.5), 3: -(8**-0.5)}
    for step in range(5):
        optimizer.zero_grad()
        module[1].momentum = 0.1
        for copy, factor in (factors if jitter_only else {0: 0.5, 1: 0.5}).items():
            loss = (module(x if copy is None else x * (1 + on_inputs[step, copy, :2])) - y).square()
            flat = nn.utils.parameters_to_vector(parameters)
            push = 0 if copy is None else flat @ on_gradient[step, copy, : len(flat)]
            (factor * (loss.mean() + push)).backward()
            module[1].momentum = 0
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
    assert_close(state.weights[0, 0], nn.utils.parameters_to_vector(parameters).detach(), 1e-8)
    assert_close(state.buffers["1.running_mean"][0, 0], module[1].running_mean, 1e-8)


@pytest.mark.parametrize("noise", NOISES[1:], ids=lambda noise: noise["kind"])
@pytest.mark.parametrize("per", ["batch", "example"])
def test_the_dense_kernel_takes_several_draws(noise, per):
    dynamics = DESCENT | {"draws": 3, "batch_size": 5}
    cell = scenario(model=MLP, noise=noise | {"per": per}, dynamics=dynamics)
    assert choose(cell).engine == "fused"
    assert_close(advanced("fused", cell, (2, 5)).weights, advanced("torch", cell, (7,)).weights)


def test_what_does_not_implement_draws_says_so():
    cell = scenario().override({"dynamics.draws": 2})
    assert "does not implement this dynamics.draws" in choose(cell).reason
    with pytest.raises(dropsde.InputError, match=r"dynamics\.draws"):
        dropsde.sde(cell)
    results = dropsde.run(cell.override({"baselines": ["predicted"]}), quiet=True, figures=False)
    assert "does not cover this dynamics.draws" in results["predicted"].attrs["declined"]


def test_a_sweep_over_draws_shares_the_first_copy_and_the_baselines_without_noise():
    settings = {"baselines": ["averaged", "implicit"], "sweep": {"dynamics.draws": [1, 3]}}
    jobs = Plan(scenario(**settings)).jobs
    counts = {role: len(set(by_cell.values())) for role, by_cell in jobs.items()}
    assert counts == {"noisy": 2, "noiseless": 1, "averaged": 1, "implicit": 2}
    one, three = run(**settings)["noisy_loss"]
    assert_close(one[:, 0], three[:, 0])
    assert abs(last(one) - last(three)).min() > 1e-6


def test_fresh_noise_on_the_gradient_is_langevin_dynamics():
    batch = Batch([scenario(**LINEAR, noise=PUSH)], range(1000))
    engine, state, samples = TorchEngine(batch), batch.start(), []
    for count in [100] + [10] * 10:
        engine.advance(state, count)
        samples.append(state.weights[0].numpy() - TARGET)
    curvatures, modes = np.linalg.eigh(2 * MOMENT)
    exact = 0.1 * 0.09 / (curvatures * (2 - 0.1 * curvatures))
    np.testing.assert_allclose(np.square(np.concatenate(samples) @ modes).mean(0), exact, 0.05)


def test_noise_on_the_gradient_has_no_penalty_and_passes_through_every_analysis():
    analyses = list(dropsde.registry.ANALYSES)
    results = run(
        noise=OU | {"at": "gradient"}, baselines=["averaged", "implicit"], analyses=analyses
    )
    assert not results["regularizer"].any()
    assert headline_of(results)[:2] == ["norm_spread", "loss"]
    assert results["noisy_loss"].equals(results["loss"])
    assert results["averaged/loss"].equals(results["noiseless/loss"])
    assert abs(last(results["loss"]) - last(results["noiseless/loss"])).min() > 1e-6
    assert not results.attrs["problems"]
    verdicts = [analysis.attrs["verdict"] for analysis in results["analysis"].children.values()]
    assert not [verdict for verdict in verdicts if verdict.startswith("Could not")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"noise": PUSH | {"acts": "scale"}}, r"noise\.acts: .* always added"),
        ({"noise": PUSH | {"per": "example"}, "model": MLP}, r"noise\.per: .* one gradient"),
        ({"noise": PUSH | {"at": ["units", "gradient"]}}, r"noise\.at: .* extra_noise"),
        ({"dynamics": DESCENT | {"draws": 0}}, r"dynamics\.draws"),
        ({"dynamics": DESCENT | {"draws": {"schedule": [1, 4]}}}, "Only p, sigma, gamma and lr"),
        ({"noise": PUSH | {"sigma": [1, 0]}}, r"noise\.sigma: .* sweep\. .* \{schedule: "),
        ({"dynamics": DESCENT | {"draws": 2}, "noise": "none"}, r"dynamics\.draws: does nothing"),
        ({"noise": BERNOULLI | {"rescale": False}, "baselines": ["implicit"]}, "rescale"),
    ],
)
def test_what_cannot_be_run_is_refused(settings, message):
    with pytest.raises(dropsde.InputError, match=message):
        dropsde.check(scenario(**settings))
