import numpy as np
import pytest
import torch

import dropsde
from dropsde.models.student.fused import FusedStudent
from dropsde.scenario.loading import BUNDLED_FOLDER
from tests.helpers import BERNOULLI, DESCENT, FLOW, assert_close, last, run, student


@pytest.mark.parametrize("model", [student(), student(dim=5), student(samples=7)])
def test_a_replica_is_unchanged_by_the_sweep_and_the_threads_around_it(model, monkeypatch):
    alone = run(model=model, precision="float32", replicas=2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 3)
    sweep = {"noise.gamma": [0.1, 1, 50], "noise.sigma": [1, 0.5], "dynamics.rate": [2, 1]}
    among = run(model=model, precision="float32", replicas=5, sweep=sweep)
    same = among["weights"].sel(gamma=1, sigma=0.5, rate=1, replica=[0, 1])
    assert np.array_equal(same, alone["weights"])


def test_the_main_scenario_agrees_with_the_reference_spreads():
    changes = {"noise.sigma": [0.25, 0.5], "record.points": 2, "analyses": [], "device": "cpu"}
    results = dropsde.run(
        dropsde.load(BUNDLED_FOLDER / "student_teacher.yaml", changes), quiet=True
    )
    spread = last(results["norm_spread"]).T
    reference = np.array([[0.76, 0.73, 0.64, 0.38, 0.27], [0.73, 0.66, 0.44, 0.19, 0.11]])
    # The reference is itself a mean over eight replicas.
    error = np.sqrt(2) * spread.std("replica", ddof=1) / np.sqrt(8)
    assert (abs(spread.mean("replica") - reference) < 2.5 * error).all()
    assert_close(last(results["noiseless/norm_spread"]).mean(), 0.78, 0.03)
    assert_close(
        last(results["averaged/norm_spread"]).mean(["gamma", "replica"]), [0.25, 0.06], 0.03
    )


def test_baselines_start_from_the_same_weights_and_fast_noise_follows_the_averaged_one():
    results = run(
        noise=BERNOULLI, dynamics=FLOW | {"dt": 1e-4}, baselines=["noiseless", "averaged"]
    )
    distance = {
        name: abs(results[name]["weights"] - results["weights"]) for name in results.children
    }
    assert all(each.isel(snapshot=0).max() == 0 for each in distance.values())
    assert distance["averaged"].max() < 0.25 * distance["noiseless"].max()
    assert_close(results["averaged/penalty"], 0.25 * results["averaged/regularizer"])


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_diverged_cell_is_flagged_with_a_step_that_works(engine):
    results = run(
        noise=BERNOULLI, dynamics=DESCENT, engine=engine, sweep={"dynamics.lr": [0.05, 50]}
    )
    assert results["diverged"].values.tolist() == [[False, False], [True, True]]
    assert np.isnan(last(results["loss"])[1]).all()
    problem = results.attrs["problems"]
    assert "lr=50: 2 of 2 replicas diverged" in problem
    hinted = float(problem.split("try ")[1].split()[0])
    assert not run(noise=BERNOULLI, dynamics=DESCENT | {"lr": hinted})["diverged"].any()


def test_a_failed_cell_is_named_and_the_others_are_kept(monkeypatch):
    advance = FusedStudent.advance

    def fail_when_narrow(engine, state, count):
        if engine.batch.model.width == 4:
            raise RuntimeError("no luck")
        advance(engine, state, count)

    monkeypatch.setattr(FusedStudent, "advance", fail_when_narrow)
    results = run(sweep={"model.width": [4, 6]})
    assert results.attrs["problems"] == "The run at width=4 failed: RuntimeError: no luck"
    assert results["loss"].notnull().all(["replica", "snapshot"]).values.tolist() == [False, True]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"model": student(width=10**11)}, "Reduce its width"),
        ({"model": student(width=10**5), "replicas": 10**6}, "Reduce record.points"),
    ],
)
def test_a_run_that_cannot_fit_in_memory_is_refused(settings, remedy):
    with pytest.raises(dropsde.InputError, match=remedy):
        run(**settings)


@pytest.mark.parametrize(
    "noise", [{"kind": "ou", "sigma": 0}, {"kind": "telegraph", "p": 0}], ids=["ou", "telegraph"]
)
def test_a_noise_of_variance_zero_gives_the_noiseless_numbers_at_any_gamma(noise):
    """At gamma = 100 a noise that acts takes ten sub-steps, which have a smaller solver error."""
    expected = run(noise="none")["loss"].values
    found = run(noise=noise, sweep={"noise.gamma": [0.1, 100]}, baselines=["noiseless"])
    for losses in (*found["loss"].values, *found["noiseless/loss"].values.reshape(-1, 2, 5)):
        assert (losses == expected).all()


def test_a_noise_of_variance_zero_takes_no_substeps_on_torchsde():
    found = run(noise={"kind": "ou", "sigma": 0, "gamma": 100}, engine="torchsde")
    assert found["loss"].values == pytest.approx(run(noise="none")["loss"].values, rel=1e-9)


@pytest.mark.parametrize(
    ("loss", "lr", "advice"),
    [
        (
            lambda w: 1.25 * w**2,
            3,
            "At the start, dynamics.lr is stable below about 0.8; try 0.2 in",
        ),
        (lambda w: w**2 / 2 - w**3 / 12 - 10 * w, 0.4, "not later. For dynamics.lr, try 0.1 in"),
    ],
    ids=["from the start", "later"],
)
def test_the_hint_for_a_diverged_run_names_a_limit_only_if_the_step_is_over_it(loss, lr, advice):
    model = {"kind": "custom", "width": 1, "init": [1], "loss": lambda w, eta: loss(w).sum()}
    dynamics = {"kind": "descent", "lr": lr, "steps": 40}
    assert advice in run(model=model, noise="none", dynamics=dynamics).attrs["problems"]
