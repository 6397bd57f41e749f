"""The main job's student under schedules: theory follows them, and the best one ends at zero."""

import numpy as np
import pytest

from dropsde.results.tails import tail_mean
from tests.helpers import OU, last, run, student

MAIN_JOB = {
    "model": student(width=50, init={"std": 0.2}),
    "noise": OU,
    "dynamics": {"kind": "flow", "dt": 0.05, "duration": 200},
    "record": {"points": 101, "spacing": "linear"},
    "precision": "float32",
}


def switched(before, after, time):
    return {"schedule": [before, after], "times": [0, time], "shape": "step"}


def misses(results, name, summary):
    """Return theory's relative miss in each case."""
    predicted, measured = (
        summary(group.to_dataset(), name).mean("replica", skipna=False)
        for group in (results["predicted"], results)
    )
    return (predicted / measured - 1).to_series()


def final(runs, name):
    return last(runs[name]).drop_vars("time")


def test_theory_follows_a_schedule_as_well_as_a_constant():
    # With each case, the share by which theory's final spread was too high in a separate program.
    cases = {
        "constant": ({}, 0.07),
        "rising": ({"noise.sigma": {"schedule": [0, 0.8]}}, 0.05),
        "on": ({"noise.sigma": switched(0, 0.5, 100)}, 0.03),
        "faster": ({"noise.gamma": {"schedule": [0.03, 3], "shape": "log"}}, 0.06),
        "slower": ({"noise.gamma": {"schedule": [3, 0.03], "shape": "log"}}, 0.03),
        "falling": ({"noise.sigma": {"schedule": [0.8, 0]}}, 0.06),
        "off": ({"noise.sigma": switched(0.5, 0, 150)}, 0.06),
        "mask": ({"noise": {"kind": "telegraph", "gamma": 1, "p": {"schedule": [0.4, 0]}}}, 0.08),
    }
    overrides, expected = zip(*cases.values(), strict=True)
    results = run(
        **MAIN_JOB,
        replicas=48,
        baselines=["predicted"],
        cases=dict(zip(cases, overrides, strict=True)),
    )
    assert misses(results, "norm_spread", final).values == pytest.approx(expected, abs=0.035)
    assert abs(misses(results, "regularizer", tail_mean)).max() < 0.05
    # Where the noise has gone, theory gives no loss.
    of_loss = misses(results, "loss", tail_mean)
    assert list(of_loss.index[of_loss.isna()]) == ["falling", "off", "mask"]
    assert abs(of_loss).max() < 0.2


def test_theory_follows_schedules_of_fresh_noise_and_of_the_step_size():
    results = run(
        **MAIN_JOB | {"dynamics": {"kind": "descent", "lr": 0.2, "steps": 1000}},
        replicas=16,
        baselines=["predicted"],
        cases={
            "rising": {"noise": {"kind": "bernoulli", "p": {"schedule": [0, 0.3]}}},
            "annealed": {
                "noise": {"kind": "bernoulli", "p": 0.2},
                "dynamics.lr": {"schedule": [0.4, 0.04], "shape": "cosine"},
            },
        },
    )
    assert abs(misses(results, "norm_spread", final)).max() < 0.05
    assert abs(misses(results, "regularizer", tail_mean)).max() < 0.02
    assert (abs(misses(results, "loss", tail_mean)) < 0.15).all()


def test_it_pays_to_start_strong_and_end_at_zero():
    sigmas = [0.7, switched(0.7, 0, 180), {"schedule": [1.5, 0]}]
    results = run(**MAIN_JOB, replicas=48, sweep={"noise.sigma": sigmas})
    costs = (last(results["norm_spread"]) + 100 * last(results["loss"])).values
    # Those of a separate program, from other starts, with their 95% intervals.
    expected, their_errors = np.array([0.541, 0.402, 0.356]), np.array([0.057, 0.013, 0.010])
    errors = np.hypot(their_errors, 2 * costs.std(1, ddof=1) / 48**0.5)
    assert (abs(costs.mean(1) - expected) < 1.5 * errors).all()
    assert (np.diff(costs.mean(1)) < 0).all()
