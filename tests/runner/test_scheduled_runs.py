"""Whole runs under schedules: reading them, their baselines, going on, theory and the answer."""

import numpy as np
import pytest
import torch

import dropsde
from dropsde.errors import ScenarioError
from dropsde.noise.laws import GaussianProcess
from dropsde.report.plan_text import describe_plan
from dropsde.results.cells import MemoryStore
from dropsde.results.tails import tail_start
from dropsde.runner.plan import Plan
from dropsde.scenario.loading import parse
from tests.helpers import BERNOULLI, DESCENT, FLOW, OU, assert_close, last, run, scenario, student

FALLING = {"schedule": [0.5, 0]}
TELEGRAPH = {"kind": "telegraph", "gamma": 1.0, "p": 0.2}
SLOW = {"kind": "flow", "dt": 0.05, "slow_duration": 1}
EVEN = {"points": 41, "spacing": "linear"}


def cell_of(**settings):
    (cell,) = scenario(**settings).cells.values()
    return cell


@pytest.mark.parametrize(
    ("settings", "key", "words"),
    [
        ({"noise": OU | {"sigma": FALLING | {"times": [2, 1]}}}, "noise.sigma.times", "Sort"),
        ({"noise": OU | {"sigma": FALLING | {"times": [2]}}}, "noise.sigma.times", "2 times"),
        ({"noise": OU | {"gamma": FALLING | {"shape": "log"}}}, "noise.gamma.shape", "above 0"),
        ({"noise": OU | {"gamma": {"schedule": [1, -1]}}}, "noise.gamma.schedule", "-1"),
        ({"noise": BERNOULLI | {"p": {"schedule": [1, 0]}}}, "noise.p.schedule", "less than 1"),
        ({"noise": BERNOULLI | {"p": {"shape": "step"}}}, "noise.p.schedule", "missing"),
        ({"dynamics": DESCENT | {"lr": {"schedule": [0, 0]}}}, "dynamics.lr.schedule", "above 0"),
        ({"dynamics": FLOW | {"rate": FALLING}}, "dynamics.rate", "number"),
        (
            {"noise": OU | {"sigma": FALLING | {"times": [0, 1]}}, "dynamics": SLOW},
            "dynamics.slow_duration",
            "falls to 0",
        ),
    ],
)
def test_a_bad_schedule_is_refused_with_its_key(settings, key, words):
    with pytest.raises(ScenarioError, match=words) as caught:
        scenario(**settings)
    assert caught.value.key == key


def test_a_layer_refuses_a_schedule_and_names_the_remedy():
    with pytest.raises(ScenarioError, match=r"set layer\.p"):
        dropsde.NoiseLayer("bernoulli", p=FALLING)
    with pytest.raises(ScenarioError, match=r"set layer\.gamma"):
        dropsde.replace_dropout(torch.nn.Sequential(torch.nn.Dropout()), "ou", gamma=FALLING)


def test_swept_schedules_have_labels_keep_their_own_keys_and_share_a_batch():
    stepped = FALLING | {"times": [0, 1], "shape": "step"}
    swept = scenario(
        noise={"kind": "ou", "gamma": 1}, sweep={"noise.sigma": [stepped, 0.5, FALLING]}
    )
    assert swept.axes[0].labels == ("0.5 to 0 (step, at 0, 1)", "0.5", "0.5 to 0")
    assert parse(swept.to_yaml(), "stored", {}).cells == swept.cells
    assert swept.cells[2,].noise.sigma.shape == "linear"
    assert [len(task.jobs) for task in Plan(swept).tasks(MemoryStore())] == [3]

    base = scenario(noise=OU | {"sigma": stepped})
    assert str(base.override({"noise.sigma": {"schedule": [1, 2]}}).noise.sigma) == "1 to 2"
    assert base.override({"noise.sigma.shape": "cosine"}).noise.sigma.times == (0, 1)
    assert base.override({"noise.sigma": 0.3}).noise.sigma == 0.3
    lone = scenario(sweep={"noise.sigma": FALLING})
    assert lone.axes[0].labels == ("0.5 to 0",)


def test_a_cosine_schedule_follows_torchs_scheduler():
    x = torch.linspace(-1, 1, 12).double().view(6, 2)
    module, y = torch.nn.Linear(2, 1, bias=False).double(), x[:, :1].square() + x[:, 1:]
    results = run(
        model={"kind": "module", "module": module},
        data={"kind": "arrays", "x": x, "y": y, "test_fraction": 0},
        noise="none",
        dynamics=DESCENT | {"lr": {"schedule": [0.1, 0.01], "shape": "cosine"}, "momentum": 0.5},
    )
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40, eta_min=0.01)
    for _ in range(40):
        optimizer.zero_grad()
        (module(x) - y).square().mean().backward()
        optimizer.step()
        scheduler.step()
    assert_close(last(results["position"])[0, :2], module.weight[0].detach(), 1e-13)


def test_slow_time_is_the_integral_of_the_speed_times_the_variance():
    def duration(**settings):
        return cell_of(**settings).in_real_time().dynamics.steps_and_duration(None)[1]

    assert duration(noise=OU | {"sigma": FALLING}, dynamics=SLOW) == pytest.approx(12)
    late = {"schedule": [0, 0.5], "times": [0, 3], "shape": "step"}
    assert duration(noise=OU | {"sigma": late}, dynamics=SLOW) == pytest.approx(7)
    # The mean of p / (1 - p), for p from 0.5 to 0, is 2 log 2 - 1.
    expected = 1 / (2 * np.log(2) - 1)
    assert duration(noise=TELEGRAPH | {"p": FALLING}, dynamics=SLOW) == pytest.approx(expected)
    descent = {"kind": "descent", "lr": {"schedule": [0.1, 0]}, "slow_duration": 1}
    assert duration(dynamics=descent) == 80
    results = run(noise=OU | {"sigma": FALLING}, dynamics=SLOW, analyses=["settled"])
    assert float(results["analysis/settled/slow_times"]) == pytest.approx(1)


def test_sub_steps_and_the_precision_follow_a_schedule():
    fast = Plan(scenario(noise=OU | {"gamma": {"schedule": [1, 30, 1]}}))
    assert [footprint.timeline.substeps for footprint in fast.footprints.values()] == [3]

    def precision(sigma):
        dynamics = FLOW | {"duration": 1e6}
        return cell_of(noise=OU | {"sigma": sigma}, dynamics=dynamics, precision="auto").precision

    assert precision(FALLING) == "float32"
    assert precision({"schedule": [0.5, 0.01], "times": [0, 1]}) == "float64"


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_step_schedule_is_from_and_until_in_the_run_its_average_and_its_penalty(engine):
    sigma = {"schedule": [0, 0.5, 0], "times": [0, 0.35, 1.5], "shape": "step"}
    settings = {"baselines": ["averaged"], "record": EVEN, "engine": engine}
    scheduled = run(noise=OU | {"sigma": sigma}, **settings)
    switched = run(noise=OU | {"from": 0.35, "until": 1.5}, **settings)
    for name in ("loss", "noisy_loss", "penalty", "averaged/loss", "averaged/penalty"):
        assert_close(scheduled[name], switched[name])


def test_the_average_descends_on_the_present_penalty():
    target, p = np.array([1.0, -2.0]), np.linspace(0.5, 0, 41)
    results = run(
        model={"kind": "linear", "bias": False},
        data={"kind": "arrays", "x": np.eye(2), "y": target, "test_fraction": 0},
        noise=BERNOULLI | {"p": FALLING},
        dynamics=DESCENT,
        record=EVEN,
        baselines=["averaged"],
    )
    path, variance = results["averaged/position"].values[0, :, :2], p / (1 - p)
    gradients = path - target + variance[:, None] * path
    assert_close(path[1:], (path - 0.05 * gradients)[:-1])
    assert_close(results["penalty"], variance * results["regularizer"])


@pytest.mark.parametrize("noise", [OU, TELEGRAPH], ids=lambda noise: noise["kind"])
def test_two_halves_equal_the_whole_run(noise, tmp_path):
    key = "p" if "p" in noise else "sigma"

    def part(values, steps, out=None, **settings):
        schedule = {"schedule": values} | settings.pop("times", {})
        dynamics = DESCENT | {"steps": steps, "lr": schedule}
        changing = noise | {key: schedule, "gamma": schedule}
        return run(out, noise=changing, dynamics=dynamics, baselines=["averaged"], **settings)

    whole, on_the_clock = part([0.1, 0.3], 40), {"times": [0, 40]}
    part([0.1, 0.3], 20, tmp_path / "first", times=on_the_clock)
    second = part([0.1, 0.3], 20, start=tmp_path / "first", times=on_the_clock)
    assert last(second["loss"]).equals(last(whole["loss"]))
    # Without `times`, a schedule spans the run that it is written in.
    spanning = part([0.2, 0.3], 20, start=tmp_path / "first")
    for name in ("loss", "penalty", "averaged/loss"):
        assert_close(last(spanning[name]), last(whole[name]))


def test_only_the_students_prediction_takes_a_schedule():
    sensing = {"kind": "matrix_sensing", "width": 3, "target": {"shape": [3, 3], "rank": 1}}
    theories = ["predicted", "limit", "katzenberger"]
    for changes, key in [
        ({"noise": OU | {"sigma": FALLING}}, "noise.sigma.schedule"),
        ({"dynamics": DESCENT | {"lr": {"schedule": [0.05, 0]}}}, "dynamics.lr.schedule"),
    ]:
        results = run(model=sensing, baselines=theories, **changes)
        assert all(key in results[name].attrs["declined"] for name in theories)
    with pytest.raises(ScenarioError, match=r"noise\.sigma\.schedule"):
        dropsde.sde(scenario(noise=OU | {"sigma": FALLING}))


@pytest.mark.parametrize("noise", [OU, {"kind": "gaussian"}], ids=lambda noise: noise["kind"])
def test_the_prediction_of_a_flat_schedule_is_that_of_the_constant(noise):
    sweep = {"noise.sigma": [{"schedule": [0.3, 0.3]}, 0.3, {"schedule": [0.3, 0]}]}
    predicted = run(noise=noise, sweep=sweep, baselines=["predicted"], record=EVEN)["predicted"]
    for name in ("norm_spread", "regularizer", "loss"):
        assert predicted[name].values[0] == pytest.approx(predicted[name].values[1], rel=0.03)
    # The variance is below 5% of its peak for the last 22% of the run.
    assert predicted["loss"][2, 0].isnull().values.tolist() == [False] * 32 + [True] * 9
    assert predicted["norm_spread"].notnull().all()


@pytest.mark.parametrize(
    ("schedule", "start"),
    [
        ({}, 0.95),
        ({"times": [0, 1]}, 0.5),
        ({"times": [0, 1.2]}, 0.8),
        ({"times": [0, 1.9], "shape": "step"}, 0.975),
        ({"shape": "step"}, 0.5),
    ],
)
def test_the_tail_begins_after_a_schedule_has_changed(schedule, start):
    assert tail_start(run(noise=OU | {"sigma": FALLING | schedule})) == pytest.approx(start)


def test_a_cell_whose_schedule_still_changes_is_not_called_settled():
    results = run(
        model=student(width=4),
        noise=OU | {"sigma": 0},
        dynamics={"kind": "descent", "lr": 1.0, "steps": 2000},
        record={"points": 101, "spacing": "linear"},
        # Its steps are too small to move anything at the end.
        cases={"steady": {}, "annealed": {"dynamics.lr": {"schedule": [1e-3, 0]}}},
        analyses=["settled"],
    )
    analysis = results["analysis/settled"]
    assert analysis["settled"].isnull().values.tolist() == [False, True]
    assert "dynamics.lr changes until the end at case=annealed" in analysis.attrs["verdict"]


def test_the_plan_names_a_value_that_no_step_takes():
    plan = Plan(scenario(noise=OU | {"sigma": FALLING | {"shape": "step"}}))
    assert "no step takes its last value" in " ".join(describe_plan(plan).split())


def test_the_noise_check_follows_a_schedule_and_catches_one_that_is_ignored(monkeypatch):
    gamma = {"schedule": [0.1, 9], "shape": "log"}
    noises = [OU | {"sigma": FALLING, "gamma": gamma}, TELEGRAPH | {"p": FALLING, "gamma": gamma}]
    for noise in noises:
        attrs = run(noise=noise, analyses=["noise"])["analysis/noise"].attrs
        assert attrs["status"] == "pass"
        assert "follows its schedule" in attrs["verdict"]

    def at_the_peak(self, steps, dt):
        return np.tile(self.coefficients(dt), (len(steps), 1))

    monkeypatch.setattr(GaussianProcess, "coefficients_into", at_the_peak)
    attrs = run(noise=noises[0], analyses=["noise"])["analysis/noise"].attrs
    assert "does not follow its schedule" in attrs["verdict"]
