"""Each test is one way in which a plain use of torchsde goes wrong."""

import math
import pickle

import pytest
import torch
import torchsde
from torch.autograd import forward_ad

import dropsde
from dropsde.engines.batch import Batch
from dropsde.engines.sde import DropoutSDE
from dropsde.engines.torchsde_engine import TorchsdeEngine
from dropsde.scenario.timeline import Timeline
from tests.helpers import FLOW, OU, advanced, assert_close, last, run, scenario, student
from tests.test_contract import MODELS


@pytest.fixture
def drift_calls(monkeypatch):
    calls, drift = [], DropoutSDE.f
    monkeypatch.setattr(DropoutSDE, "f", lambda sde, t, y: calls.append((t, y)) or drift(sde, t, y))
    return calls


@pytest.mark.parametrize("decay", [0.1, 1, 2.5, 100])
def test_the_noise_keeps_its_variance_at_any_step(decay, monkeypatch):
    monkeypatch.setattr("dropsde.scenario.dynamics.MAX_DECAY_PER_STEP", math.inf)
    cell = scenario(model=student(width=20_000, samples=1), noise=OU | {"gamma": decay / 0.05})
    assert Timeline.of(cell, 1).substeps == 1
    assert float(advanced("torchsde", cell).noise.var()) == pytest.approx(0.25, rel=0.025)


def test_twenty_thousand_steps_do_not_overflow_the_stack(monkeypatch):
    monkeypatch.setattr(DropoutSDE, "f", lambda sde, t, y: torch.ones_like(y))
    cell = scenario()
    moved = advanced("torchsde", cell, [20_000]).weights - advanced("torchsde", cell, []).weights
    assert_close(moved, 20_000)


@pytest.mark.parametrize("duration", [1, 10])
def test_a_step_of_a_tenth_takes_ten_steps_per_unit_time_and_one_probe(duration, drift_calls):
    cell = scenario(dynamics=FLOW | {"dt": 0.1, "duration": duration})
    advanced("torchsde", cell, [Timeline.of(cell, None).steps])
    assert len(drift_calls) == 10 * duration + 1


def test_the_path_does_not_depend_on_the_horizon_or_the_batch():
    settings = {"engine": "torchsde", "record": {"points": 5, "spacing": "linear"}}
    short = run(**settings)
    long = run(**settings, replicas=3, dynamics=FLOW | {"duration": 4})
    assert_close(long["weights"].isel(snapshot=2, replica=[0, 1]), last(short["weights"]), 1e-13)


def test_the_scenarios_seed_decides_and_torchs_generator_is_left_alone():
    torch.manual_seed(1)
    before = torch.get_rng_state()
    first = advanced("torchsde", scenario()).noise
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(2)
    assert torch.equal(advanced("torchsde", scenario()).noise, first)
    assert not torch.equal(advanced("torchsde", scenario(seed=1)).noise, first)


def test_a_pickled_state_resumes_bit_for_bit():
    cell = scenario()
    state = pickle.loads(pickle.dumps(advanced("torchsde", cell, [10])))
    TorchsdeEngine(Batch([cell], range(2))).advance(state, 20)
    assert torch.equal(state.weights, advanced("torchsde", cell).weights)


def test_float32_time_does_not_stall_late_in_a_run(drift_calls):
    batch = Batch(
        [scenario(precision="float32", dynamics=FLOW | {"dt": 1e-3, "duration": 1e5})], [0]
    )
    state = batch.start()
    state.step = 40_000_000
    TorchsdeEngine(batch).advance(state, 3)
    assert [float(t) for t, _ in drift_calls[1:]] == [0, 1, 2]


def test_snapshots_are_never_interpolated():
    settings = {"dynamics": FLOW | {"dt": 0.3}, "record": {"points": 4, "spacing": "linear"}}
    assert_close(run(engine="torchsde", **settings)["eta"], run(engine="fused", **settings)["eta"])


def test_times_stay_on_the_cpu_and_no_graph_grows(drift_calls):
    advanced("torchsde", scenario(model=student(samples=5)))
    assert all(
        t.is_cpu and t.dtype == torch.float64 and not y.requires_grad for t, y in drift_calls
    )


@pytest.mark.parametrize("method", ["euler", "srk"])
def test_the_public_sde_works_with_a_users_own_solver(method):
    sde = dropsde.sde(scenario(noise=OU | {"sigma": 0}))
    end = torchsde.sdeint(sde, sde.y0, torch.tensor([0.0, 2.0]).double(), dt=2**-6, method=method)[
        -1
    ]
    expected = last(run(noise="none", dynamics=FLOW | {"method": "heun", "dt": 0.01}))
    assert_close(sde.split(end)[0].view(2, 10, 2), expected["weights"], 2e-3)
    assert_close(sde.loss(end), expected["loss"], 1e-3)


def test_the_public_sde_is_the_true_one_so_plain_euler_doubles_its_variance():
    sde = dropsde.sde(scenario(replicas=500, dynamics=FLOW | {"rate": 1e-6}))
    brownian = torchsde.BrownianInterval(0, 4, size=(500, 10), dtype=torch.float64, entropy=0)
    for dt in (1, 2**-3):
        end = torchsde.sdeint(sde, sde.y0, [0, 4], brownian, dt=dt, method="euler")[-1]
        assert float(sde.split(end)[1].var()) == pytest.approx(0.25 / (1 - dt / 2), rel=0.06)


def solved(sde, start):
    """Two Euler steps on a fixed Brownian path, and a number that depends on all of their end."""
    noise = len(start), sde.split(start)[1].shape[1]
    brownian = torchsde.BrownianInterval(0, 0.25, size=noise, dtype=start.dtype, entropy=5)
    end = torchsde.sdeint(sde, start, [0, 0.25], brownian, dt=0.125, method="euler")[-1]
    return (end * torch.arange(end.shape[1]).cos()).sum() + sde.loss(end).sum()


DIFFERENTIATED = {
    **{name: MODELS[name] for name in ("sensing", "completion", "mlp", "loss", "sparse")},
    "student": {"model": student(width=4), "dynamics": FLOW | {"weight_decay": 0.3}},
    "student on samples": MODELS["student on samples"],
    "parallel rows": {"model": student(width=4, dim=3, mirrored=True)},
    "rows on the axes": {"model": student(width=2, init={"weights": [[0, 1], [-1, 0]]})},
    "noise on the weights": {"model": student(width=3, dim=3), "noise": OU | {"at": "weights"}},
}


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_autograd_through_the_public_sde_gives_the_finite_difference(name):
    sde = dropsde.sde(scenario(**DIFFERENTIATED[name]))
    start = sde.y0.clone().requires_grad_()
    value = solved(sde, start)
    value.backward()
    assert_close(value.detach(), solved(sde, sde.y0))
    for frequency in (1, 2.3):
        direction = (frequency * torch.arange(start.numel()).double()).sin().view_as(start)
        ahead, behind = (solved(sde, sde.y0 + k * direction) for k in (1e-6, -1e-6))
        assert_close((start.grad * direction).sum(), (ahead - behind) / 2e-6, 1e-6)


def test_the_gradient_in_float32_is_that_of_float64_also_by_the_adjoint():
    gradients = []
    for precision, options in (("float64", {}), ("float32", {"adjoint_params": ()})):
        sde = dropsde.sde(scenario(noise=OU | {"sigma": 0}, precision=precision))
        start, solve = sde.y0.requires_grad_(), (torchsde.sdeint, torchsde.sdeint_adjoint)
        end = solve[bool(options)](sde, start, [0, 0.25], dt=2**-5, method="euler", **options)
        sde.split(end[-1])[0].square().sum().backward()
        gradients.append(start.grad)
    assert_close(*gradients, 2e-3)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_forward_mode_is_refused_and_not_wrong():
    sde = dropsde.sde(scenario(**MODELS["mlp"]))
    with forward_ad.dual_level(), pytest.raises(dropsde.InputError, match="forward-mode"):
        sde.f(0, forward_ad.make_dual(sde.y0, sde.y0))


def test_stacked_copies_of_the_state_each_follow_their_replicas_data():
    sde = dropsde.sde(scenario(**MODELS["mlp"]))
    states = [sde.y0, 0.5 * sde.y0, 2 * sde.y0]
    for method in (sde.f, sde.g, lambda t, y: sde.loss(y)):
        assert_close(method(0, torch.cat(states)), torch.cat([method(0, y) for y in states]))
    path = torchsde.sdeint(sde, torch.cat(states), [0, 0.125], dt=0.125, method="srk")
    assert_close(sde.loss(path)[1], sde.loss(path[1]))


@pytest.mark.parametrize(
    "change", [lambda y: y[:1], lambda y: y[:, :20], lambda y: y.T, lambda y: y.float()]
)
def test_a_state_that_does_not_fit_is_refused(change):
    sde = dropsde.sde(scenario())
    with pytest.raises(dropsde.InputError, match="This SDE"):
        torchsde.sdeint(sde, change(sde.y0), [0, 1], dt=0.5)
