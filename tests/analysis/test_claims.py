"""A verdict claims only what was measured, in whole sentences, and `check` tells the flags."""

import math
import shutil
from pathlib import Path

import pytest
import torch
import xarray as xr
from torch import nn

import dropsde
from dropsde.analysis.crossover import CURVE_GAMMAS, Crossover
from dropsde.analysis.decision import Decision
from dropsde.analysis.suite import experiments_for
from dropsde.registry import ANALYSES
from dropsde.report.overview import Overview
from dropsde.results.statistics import Estimate
from dropsde.results.verdicts import Mark, Verdict
from tests.analysis.test_slow_flow import THEORY
from tests.helpers import BERNOULLI, DESCENT, FLOW, OU, run, scenario, student
from tests.models.test_custom import DATA

NAN, INF = math.nan, math.inf
LINEAR = {"points": 21, "spacing": "linear"}


def flags_in_check(capsys, **settings):
    dropsde.check(scenario(**settings))
    listing = capsys.readouterr().out.partition("\nflagged")[2]
    return [line.strip() for line in listing.splitlines()]


def test_check_names_the_cells_that_each_theory_will_flag(capsys):
    settings = THEORY | {
        "baselines": ["noiseless", "predicted", "limit", "katzenberger"],
        "analyses": ["crossover", "rate"],
        "dynamics": FLOW | {"dt": 0.02, "duration": 8},
        "sweep": {"noise.gamma": [5, 10], "noise.sigma": [0.05, 0.5]},
    }
    strong = "in 2 of 4 cells (sigma=0.5): the noise's variance is above 0.1"
    assert flags_in_check(capsys, **settings) == [
        f"predicted, {strong}",
        f"limit, {strong}",
        "katzenberger, in 2 of 4 cells (sigma=0.05): the noise is not much faster than the weights",
        f"katzenberger, {strong}",
        f"the prediction of crossover, {strong}",
        f"the prediction of rate, {strong}",
    ]


def test_check_foretells_the_flags_that_a_students_rate_gets(capsys):
    cases = {"mild": {"noise.sigma": 0.1}, "slow": {"noise.sigma": 0.3, "noise.gamma": 0.01}}
    settings = {"model": student(width=12), "cases": cases, "analyses": ["rate"]}
    (line,) = flags_in_check(capsys, **settings)
    assert line.startswith("the prediction of rate, in 1 of 2 cells (case=slow): the noise is too")
    assert run(**settings)["analysis/rate/flagged"].values.tolist() == [0, 1]


def test_a_theory_that_is_declined_is_not_flagged_too(capsys):
    settings = {"baselines": ["predicted"], "analyses": ["crossover"]}
    assert not flags_in_check(capsys, **settings, dynamics=DESCENT | {"optimizer": "adam"})


def test_a_short_run_in_which_nothing_drifts_is_not_said_to_move():
    """The noise multiplies nothing, and the weight starts at its optimum."""
    model = {"kind": "custom", "width": 1, "init": [1.0]}
    model["loss"] = lambda w, eta: (w[0] - 1) ** 2 + 0 * eta[0]
    results = run(
        model=model,
        noise={"kind": "gaussian", "sigma": 1},
        dynamics=DESCENT,
        record=LINEAR,
        analyses=["settled"],
    )
    settled = results["analysis/settled"]
    assert settled["settled"].isnull()
    assert settled.attrs["mark"] == "cannot tell"
    assert "not settled" not in settled.attrs["verdict"]
    assert "Raise dynamics.steps" in settled.attrs["verdict"]
    assert Overview(results).trust.startswith("It is not known whether training has settled")


@pytest.mark.parametrize("noise", [BERNOULLI | {"p": 0.05}, OU | {"sigma": 0.1}], ids=str)
def test_no_analysis_draws_on_a_cell_that_diverged(noise):
    """The last weights are still finite, but so large that their R overflows."""
    results = run(
        noise=noise,
        dynamics=DESCENT | {"lr": 200, "steps": 12},
        record={"points": 2},
        precision="float32",
        analyses=list(ANALYSES),
    )
    assert results["diverged"].all()
    statuses = {name: group.attrs["status"] for name, group in results["analysis"].items()}
    assert statuses == {"regularizer": "pass", "noise": "pass", "rate": "note"}
    assert results["analysis/rate/measured"].isnull()
    assert results["analysis/regularizer/sampled"] == pytest.approx(1, abs=0.25)


def test_the_survivors_of_a_cell_that_mostly_diverged_give_no_estimate(monkeypatch):
    def with_two_lost(results, plan, store):
        results["diverged"].values[0, 1:] = True
        return experiments_for(results, plan, store)

    monkeypatch.setattr("dropsde.pipeline.experiments_for", with_two_lost)
    results = run(
        **THEORY,
        noise=OU | {"sigma": 0.05},
        sweep={"dynamics.dt": [0.05, 0.04]},
        replicas=3,
        analyses=["crossover", "long_run", "rate"],
    )
    names = "crossover/predicted rate/measured rate/miss_of_limit"
    for name in f"{names} long_run/optimum long_run/distance_to_limit".split():
        assert results[f"analysis/{name}"].notnull().values.tolist() == [False, True], name


def test_results_from_before_the_flags_get_them_as_they_are_opened(tmp_path):
    file = shutil.copy(Path(__file__).parents[1] / "results/format_1/results.nc", tmp_path)
    unflagged = xr.Dataset({"measured": 0.5, "predicted": 0.6})
    unflagged.to_netcdf(file, "a", group="analysis/crossover", engine="h5netcdf")
    results = dropsde.open_results(tmp_path)
    assert results["analysis/crossover/flagged"] == 0
    assert "flagged" not in results["analysis/noise"]


def curve(crossover):
    return (CURVE_GAMMAS - crossover) / (CURVE_GAMMAS + crossover)


@pytest.mark.parametrize(
    ("measured", "words"),
    [
        ((0.5, 0.3, 0.9), "the weights follow the noise below a gamma of 0.5 (0.3 to 0.9)"),
        ((0.5, NAN, NAN), "the weights follow the noise below a gamma of 0.5, with no interval"),
        ((NAN, 0.1, 10), "the weights stop following the noise between gamma 0.1 and 10"),
        ((NAN, 2, INF), "the weights follow the noise at gamma 2, so the crossover is higher"),
        ((NAN, 0, 2), "do not follow the noise at gamma 2, so the crossover is lower, if there"),
        ((0.5, 0, INF), "the run cannot tell below which gamma the weights follow the noise"),
        ((NAN, NAN, NAN), "the run cannot tell below which gamma the weights follow the noise"),
        ((NAN, 3, 0.1), "changes its sign more than once"),
    ],
)
def test_each_kind_of_measured_crossover_has_its_words(measured, words):
    assert words in Crossover(Estimate(*measured), curve(1)).measurement_in_words


@pytest.mark.parametrize(
    ("low", "predicted", "reasons", "sentence"),
    [
        (0.3, curve(1.3), (), "Theory puts the crossover at 1.3."),
        (0.3, curve(1.4), (), "Theory misses that, and puts the crossover at 1.4."),
        (0.3, curve(0.19), (), "Theory misses that, and puts the crossover at 0.19."),
        (3, curve(50), (), "Theory puts the crossover at 50."),
        (0.3, curve(50), (None, "of this"), "Theory is outside its range, because of this."),
        (0.3, curve(NAN), ("of that",), "The crossover is not predicted, because of that."),
        (0, curve(0), (), "Theory predicts that the weights follow this noise at no gamma."),
        (0.3, curve(0), (), "Theory misses that, and predicts that the weights follow this noise"),
        (0.3, curve(1e6), (), "Theory gives no crossover up to a gamma of 10000."),
    ],
)
def test_each_kind_of_predicted_crossover_has_its_sentence(low, predicted, reasons, sentence):
    crossover = Crossover(Estimate(0.5, low, 0.9), predicted, *reasons)
    assert crossover.theory_in_words.startswith(sentence)
    assert crossover.is_missed == ("misses" in sentence)


def test_without_a_sweep_of_gamma_the_crossover_asks_for_one():
    sweep = {"noise.sigma": [0.1, 1]}
    verdict = run(sweep=sweep, analyses=["crossover"])["analysis/crossover"].attrs["verdict"]
    assert verdict.startswith("At sigma=0.1, the ")
    assert verdict.endswith("its range in 2. Sweep noise.gamma to measure the crossover.")


class Jittery(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.readout = nn.Linear(3, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.readout(self.hidden(x + torch.randn_like(x) if self.training else x))


def test_the_crossover_of_a_module_with_other_randomness_is_measured_but_not_predicted():
    crossover = run(
        model={"kind": "module", "module": Jittery},
        data=DATA,
        noise=OU | {"sigma": 0.1, "at": "hidden"},
        dynamics=DESCENT | {"steps": 8},
        analyses=["crossover"],
    )["analysis/crossover"]
    assert crossover["felt"].notnull()
    assert crossover["felt_curve"].isnull().all()
    assert "not predicted, because the module is no function of" in crossover.attrs["verdict"]


@pytest.mark.parametrize(
    ("mean", "error", "mark"),
    [(0.3, 0.01, Mark.DIFFERS), (0.3, 0.2, Mark.CANNOT_TELL), (0.05, 0.2, Mark.OK)],
)
def test_one_ladder_picks_the_mark_and_the_text(mean, error, mark):
    decision = Decision(xr.DataArray([0, mean]), xr.DataArray([0, error]), INF, 0.1, 0.5)
    verdict = decision.verdict("T", Mark.DIFFERS, alarm="differs", undecided="cannot tell", ok="ok")
    assert (verdict.mark, verdict.text) == (mark, mark.value)


def test_marks_are_stored_as_the_manual_says_and_are_read_back():
    stored = {}
    for mark in set(Mark) - {Mark.PROBLEM, Mark.NOTE}:
        attrs = Verdict(mark, "Title", "Text.").as_attributes()
        assert Verdict.of(attrs) == Verdict(mark, "Title", "Text.")
        stored[mark.value] = attrs["status"], attrs.get("mark")
    notes = {mark: ("note", mark) for mark in ("finding", "cannot tell", "not judged")}
    statuses = {"ok": "pass", "warning": "warn", "differs": "differs", "error": "error"}
    assert stored == notes | {mark: (status, None) for mark, status in statuses.items()}
