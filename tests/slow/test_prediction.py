"""The baseline `predicted` and the analysis `crossover`, as a run gives them."""

import numpy as np
import pytest
import torch
from torch import nn

import dropsde
from dropsde import theory
from dropsde.analysis import crossover
from dropsde.results.tails import time_average
from dropsde.runner.baselines.predicted import predicted as predicted_job
from dropsde.theory import crossing
from dropsde.theory.student_closure import gauss_newton_modes
from tests.analysis.test_slow_flow import LABEL_NOISE
from tests.helpers import (
    BERNOULLI,
    DESCENT,
    FLOW,
    NOISES,
    OU,
    assert_close,
    last,
    objective_and_weights,
    run,
    scenario,
    student,
    write_idx,
)
from tests.models.test_custom import DATA
from tests.models.test_factorization import COMPLETION, SENSING

LINEAR = {"points": 81, "spacing": "linear"}
WIDE = {"model": student(width=50), "precision": "float32"}


@pytest.mark.parametrize(
    "settings",
    [
        WIDE | {"dynamics": FLOW | {"duration": 100, "rate": 2}, "noise": OU | {"gamma": 0.5}},
        WIDE | {"dynamics": FLOW | {"duration": 200}, "noise": NOISES[4] | {"gamma": 0.25}},
        WIDE | {"dynamics": DESCENT | {"lr": 0.6, "steps": 500}, "noise": BERNOULLI},
        {"model": SENSING | {"samples": 60}, "dynamics": FLOW | {"dt": 0.02, "duration": 16}},
        {"model": COMPLETION | {"samples": 80}, "dynamics": DESCENT | {"lr": 0.1, "steps": 500}},
        {"model": COMPLETION, "dynamics": FLOW | {"duration": 40}},
    ],
    ids=["ou", "telegraph", "bernoulli", "sensing", "completion", "population"],
)
def test_the_prediction_follows_the_run_where_averaged_does_not(settings):
    settings = {"noise": OU | {"sigma": 0.15, "gamma": 0.5}} | settings
    results = run(**settings, replicas=24, record=LINEAR, baselines=["predicted", "averaged"])
    groups = results, results["predicted"], results["averaged"]
    # The factorization's theory is of first order in v, and less exact than the student's.
    of_r = 0.04 if "norm_spread" in results else 0.09
    for name, tolerance in (("regularizer", of_r), ("loss", 0.2)):
        found, predicted, averaged = (time_average(each[name]).mean() for each in groups)
        assert abs(predicted / found - 1) < min(tolerance, abs(averaged / found - 1))
    assert "noisy_loss" not in results["predicted"].data_vars


def test_cells_outside_the_range_are_flagged_and_marked(tmp_path):
    cases = {"mild": {}, "strong": {"noise.sigma": 1}, "mask": {"noise": NOISES[4]}}
    given = WIDE | {"noise": OU | {"sigma": 0.2}, "dynamics": FLOW | {"duration": 100}}
    run(tmp_path, **given, cases=cases, sweep={"noise.gamma": [0.01, 10]}, baselines=["predicted"])
    results = dropsde.open_results(tmp_path)
    predicted = results["predicted"]
    assert predicted["flagged"].mean("replica").values.tolist() == [[0, 1, 1], [0, 0, 0]]
    assert "(gamma=0.01, case=strong), because the run has too few" in predicted.attrs["flags"]

    lines = dropsde.plot(results)["prediction"].axes[0].lines
    ends, open_marks = last(results["norm_spread"]).mean("replica"), lines[1:6:2]
    assert [len(line.get_xdata()) for line in open_marks] == [0, 1, 1]
    assert_close(open_marks[1].get_ydata(), ends.sel(case="strong")[:1], 1e-6)
    assert_close(lines[6].get_ydata(), last(predicted["norm_spread"])[:, 0].mean("replica"), 1e-6)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model": student(samples=5)}, "does not cover this model.samples"),
        ({"model": student(mirrored=True)}, "does not cover this model.mirrored"),
        ({"model": student(width=201)}, "402 weights are too many"),
        ({"dynamics": DESCENT}, "needs a flow"),
        ({"dynamics": FLOW | {"weight_decay": 0.1}}, "does not cover this dynamics.weight_decay"),
        ({"noise": BERNOULLI, "dynamics": FLOW | {"method": "heun"}}, "and not Heun's"),
        ({"noise": OU | {"until": 1}}, "does not cover this noise.until"),
        ({"model": SENSING | {"target": {"shape": [30, 20], "rank": 1}}}, "600 matrix entries"),
        ({"model": {"kind": "linear", "samples": 3}}, "no theory predicts a whole run of linear"),
    ],
)
def test_check_says_beforehand_what_the_run_declines(settings, reason, capsys):
    dropsde.check(scenario(**settings, baselines=["predicted"]))
    assert reason in capsys.readouterr().out.partition("declined     predicted, in 1 of 1")[2]
    assert reason in run(**settings, baselines=["predicted"])["predicted"].attrs["declined"]


def test_lanczos_gives_the_sum_over_all_modes():
    random = np.random.default_rng(0)
    jacobian, effects = random.normal(size=(5, 9)), random.normal(size=(3, 5))
    gammas, gauss_newton = np.array([0, 0.3, 4, 1e9]), 2 * jacobian.T @ jacobian
    spectrum = theory.felt_spectrum(
        lambda rows: rows @ gauss_newton, 2 * effects @ jacobian, np.square(effects).sum(1).mean()
    )
    curvatures, modes = np.linalg.eigh(2 * jacobian @ jacobian.T)
    shares = np.square(effects @ modes).sum(0) / np.square(effects).sum()
    expected = [1 - 2 * shares @ (2 * curvatures / (gamma + 2 * curvatures)) for gamma in gammas]
    assert_close(theory.felt_ratio(*spectrum, theory.FlowResponse(gammas, 2)), expected, 1e-8)


@pytest.mark.parametrize("nesterov", [False, True])
def test_the_following_under_momentum_is_that_of_the_full_moments(nesterov):
    response = theory.DescentResponse(0.1, np.array([0, 0.5, 0.99]), 0.8, nesterov)
    curvatures = np.array([0.2, 3.0])
    assert_close(response.following(curvatures), response.moments(curvatures, np.ones((2, 3)))[0])


def test_fitting_the_targets_makes_the_hessian_the_gauss_newton_matrix():
    objective, weights = objective_and_weights(model=student(width=6, dim=3))
    curvatures, modes = gauss_newton_modes(objective.model.units(weights[0, 0]).numpy(), 6**0.5)
    mode = torch.tensor(modes[..., -2]).flatten()
    product = objective.fitted_by(weights, 1).gradient(weights + 1e-5 * mode) / 1e-5
    assert_close(product[0, 0], curvatures[-2] * mode, 2e-3)


def found(**settings):
    return run(**{"record": LINEAR} | settings, analyses=["crossover"])["analysis/crossover"]


def test_the_students_crossover_is_near_its_reference_value():
    result = found(
        **WIDE,
        replicas=16,
        noise=OU | {"sigma": 0.25},
        dynamics=FLOW | {"duration": 1000},
        sweep={"noise.gamma": [3, 0.1, 0.3, 1, 0]},
    )
    assert result["predicted"] == pytest.approx(0.58, abs=0.02)
    assert result["measured_low"] < result["measured"] < result["measured_high"]
    assert result["measured_low"] < 0.58 < result["measured_high"] < 2 * result["measured_low"]


@pytest.mark.parametrize(
    "settings",
    [
        {"model": SENSING, "dynamics": FLOW | {"dt": 0.01, "duration": 20, "rate": 0.5}},
        {"model": {"kind": "linear", "samples": 30}, "dynamics": DESCENT | {"steps": 800}},
        {
            "model": {
                "kind": "module",
                "module": lambda: nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)),
            },
            "data": DATA | {"y": (DATA["y"] > 0).astype(int)},
            "criterion": {"kind": "cross_entropy", "smoothing": 0.3},
            "noise": OU | {"sigma": 0.1, "at": "1"},
            "dynamics": DESCENT | {"lr": 0.1, "steps": 400, "momentum": 0.5},
            "replicas": 4,
        },
    ],
    ids=["sensing", "linear", "module"],
)
def test_the_predicted_crossover_is_the_measured_one(settings):
    sweep = {"noise.gamma": [0.01, 0.1, 1, 10]}
    result = found(**{"noise": OU | {"sigma": 0.1}, "replicas": 16} | settings, sweep=sweep)
    assert 1 / 1.5 < result["predicted"] / result["measured"] < 1.5


def test_a_convolutional_network_gets_a_prediction_and_adam_only_a_measurement(tmp_path, capsys):
    write_idx(tmp_path)
    given = {"model": {"kind": "cnn", "width": 8}, "data": {"kind": "mnist", "path": tmp_path}}
    given |= {"record": {"points": 3}, "dynamics": DESCENT | {"lr": 0.01, "steps": 4}}
    assert 0 < found(**given)["predicted"] < 1
    given["dynamics"] |= {"optimizer": "adam", "lr": 1e-4}
    assert (
        "not predicted, because the theory does not cover this dynamics.optimizer"
        in found(**given).attrs["verdict"]
    )
    dropsde.check(scenario(**given, analyses=["crossover"]))
    assert "crossover, in 1 of 1 cells: the theory does not cover" in capsys.readouterr().out


def test_a_crossover_outside_the_sweep_is_bounded_and_not_made_up():
    dynamics = FLOW | {"duration": 200}
    result = found(**WIDE, replicas=8, dynamics=dynamics, sweep={"noise.gamma": [5, 10]})
    assert np.isnan(result["measured"])
    assert (result["measured_low"], result["measured_high"]) == (0, pytest.approx(5))
    assert "at gamma 5, so the crossover is lower, if there is one" in result.attrs["verdict"]


def test_one_mode_is_interpolated_exactly():
    gammas = np.array([0.1, 1, 10])
    assert crossing.rise(gammas, (gammas - 2) / (gammas + 2)) == pytest.approx(2)
    assert np.isnan(crossing.rise(gammas[::2], np.array([-0.99, 0.99])))


def test_a_crossover_that_cannot_be_measured_says_why():
    assert "the only noise" in found(noise=OU | {"until": 1}).attrs["verdict"]


def test_a_crossover_outside_its_range_is_flagged_and_not_quoted():
    result = found(**WIDE, sweep={"noise.sigma": [0.25, 1]}, dynamics=FLOW | {"duration": 60})
    assert result["flagged"].values.tolist() == [0, 1]
    assert result.attrs["verdict"].count("Of 2 settings, theory is outside its range in 1.") == 1
    assert f"puts the crossover at {float(result['predicted'][0]):.2g}." in result.attrs["verdict"]
    short = found(**WIDE, noise=OU | {"sigma": 0.25})
    assert short["flagged"] == 1
    assert "puts the crossover" not in short.attrs["verdict"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"noise": OU}, "variance is above 0.1"),
        ({"model": student(width=4), "noise": OU | {"sigma": 0.2}}, "so few units"),
        ({"noise": NOISES[4] | {"p": 0.01}}, "a mask"),
        ({"model": {"kind": "mlp", "width": 8, "samples": 4, "batch_norm": True}}, "batch norm"),
        ({"model": LABEL_NOISE["model"], "noise": OU | {"sigma": 0.01}}, "a plain loss"),
    ],
)
def test_the_settings_say_why_a_crossover_is_in_doubt(settings, reason):
    assert reason in crossover.doubt(scenario(**{"noise": OU | {"sigma": 0.1}} | settings))


def test_a_crossover_that_misses_within_its_range_is_reported(monkeypatch):
    def ten_times_too_stiff(curvatures, shares, response):
        return theory.felt_ratio(10 * curvatures, shares, response)

    monkeypatch.setattr(crossover, "felt_ratio", ten_times_too_stiff)
    settings = {"noise": OU | {"sigma": 0.25}, "dynamics": FLOW | {"duration": 200}}
    result = found(**WIDE, **settings, replicas=16, sweep={"noise.gamma": [0.1, 0.5, 2]})
    assert result.attrs["status"] == "differs"
    assert "Theory misses that, and puts the crossover at 5." in result.attrs["verdict"]


SENSING_OU = {"kind": "matrix_sensing", "width": 8, "init": {"std": 0.3}} | {
    "target": {"shape": [8, 6], "singular_values": [1.5, 1, 0.3]}
}


@pytest.mark.parametrize(
    ("noise", "dynamics", "reason"),
    [
        (OU | {"gamma": 2}, {}, "variance is above 0.1"),
        (OU | {"gamma": 0.002, "sigma": 0.2}, {}, "one that the weights can follow"),
        (NOISES[4] | {"gamma": 0.2, "p": 0.01}, {}, "a mask lasts long"),
        (BERNOULLI | {"p": 0.5}, {}, "steps of this size"),
        (BERNOULLI | {"p": 0.6}, {"lr": 0.001}, "variance is above 1"),
        (BERNOULLI, {"steps": 20}, "too short"),
    ],
)
def test_the_settings_say_why_a_factorizations_prediction_is_in_doubt(noise, dynamics, reason):
    dynamics = DESCENT | {"lr": 0.02, "steps": 200} | dynamics
    job = predicted_job(scenario(model=SENSING_OU, noise=noise, dynamics=dynamics))
    assert reason in job.method.doubt(job)


def test_a_factorizations_loss_is_predicted_under_fresh_masks_and_flagged_under_slow_ones():
    results = run(
        model=SENSING_OU,
        dynamics=DESCENT | {"lr": 0.02, "steps": 2000},
        noise={"kind": "telegraph", "p": 0.05},
        sweep={"noise.gamma": [0.02, 50]},
        replicas=12,
        record={"points": 201, "spacing": "linear"},
        baselines=["predicted"],
    )
    assert results["predicted/flagged"].mean("replica").values.tolist() == [1, 0]
    measured, predicted = (time_average(results[name]) for name in ("loss", "predicted/loss"))
    slow, fresh = predicted.mean("replica") / measured.mean("replica")
    assert fresh == pytest.approx(1, abs=0.1)
    assert slow < 0.8
