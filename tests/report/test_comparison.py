import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dropsde
from dropsde.report.overview import Overview
from tests.helpers import DESCENT, FLOW, OU, assert_close, command, run, student
from tests.results.made_up import made_up

SWEEP = {"noise.gamma": [0.1, 1]}


def tail(results):
    return results["regularizer"].isel(snapshot=slice(3, None)).mean("snapshot")


def linear_run(out=None, **settings):
    return run(out, **{"replicas": 6, "record": {"points": 5, "spacing": "linear"}} | settings)


def test_differences_are_paired_in_the_cells_and_replicas_that_both_runs_have():
    first = linear_run(sweep={"noise.gamma": [1, 5, 0.1]}, replicas=8)
    second = linear_run(sweep=SWEEP, noise=OU | {"sigma": 1})
    compared = dropsde.compare(first, second)
    assert set(compared.settings.index) == {"noise.sigma", "noise.gamma", "replicas"}
    shared = tail(first).sel(gamma=[0.1, 1], replica=range(6))
    ends = stats.ttest_rel(tail(second), shared, axis=1).confidence_interval()
    rows = compared.differences.query("quantity == 'regularizer'")
    assert_close(rows[["difference_low", "difference_high"]].T, ends)
    lines = compared.plot()["both_across_the_sweep"].axes[1].lines
    assert_close([line.get_ydata() for line in lines], [shared.mean("replica"), rows["second"]])


def test_a_run_does_not_differ_from_its_own_cell_in_a_sweep():
    compared = dropsde.compare(linear_run(sweep=SWEEP), linear_run())
    assert "The regularizer R is the same in both runs." in repr(compared)
    assert not compared.differences["difference"].any()


def test_sweeps_with_no_value_in_common_are_refused():
    with pytest.raises(dropsde.InputError, match="no cells match"):
        dropsde.compare(run(sweep=SWEEP), run(sweep={"noise.gamma": [2, 3]}))


def test_axes_are_matched_by_their_keys_and_not_by_their_short_names():
    values = np.random.default_rng(0).normal(size=(2, 4))
    keys = {"model": student(samples=8)}
    keys["extra_noise"] = {"labels": {"kind": "gaussian", "sigma": 1, "at": "labels"}}
    main, extra = {"noise.sigma": [2, 3]}, {"extra_noise.labels.sigma": [2, 3]}
    first = made_up(values, **keys, sweep=main)
    same = made_up(values[:, None], **keys, sweep=main | {"extra_noise.labels.sigma": [1]})
    compared = dropsde.compare(first, same)
    assert compared.settings.empty
    assert not compared.differences["difference"].any()
    assert "both_across_the_sweep" in compared.plot()
    crossed = dropsde.compare(first, made_up(values, **keys, sweep=extra)).differences
    assert len(crossed.groupby(["noise_sigma", "extra_noise_labels_sigma"])) == 4


def test_swept_booleans_are_labels_and_not_a_mask():
    values = np.arange(4.0).reshape(2, 2, 1) + np.zeros(3)
    sweep = {"dynamics.nesterov": [True, False], "noise.gamma": [1, 2]}
    results = made_up(values, dynamics=DESCENT | {"momentum": 0.5}, sweep=sweep)
    compared = dropsde.compare(results, results)
    rows = compared.differences.query("quantity == 'loss'").set_index(["nesterov", "gamma"])
    assert rows["first"].to_dict() == {(True, 1): 0, (True, 2): 1, (False, 1): 2, (False, 2): 3}
    assert len(compared.plot()) == 2
    drawn = dropsde.plot(results, "final_values")["final_values"].axes[0].lines
    assert_close([line.get_ydata() for line in drawn], [[2, 3], [0, 1]])
    across = dropsde.plot(results, "loss", against="nesterov")["loss"].axes[0].lines
    assert_close([line.get_ydata() for line in across], [[2, 0], [3, 1]])


def test_the_doubts_of_each_run_are_carried_over(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 4))
    doubtful = made_up(values, sweep=SWEEP)
    doubtful.attrs["problems"] = "A cell failed."
    compared = dropsde.compare(made_up(values, sweep=SWEEP), doubtful)
    assert "A cell failed." in repr(compared).partition("Of the second run")[2]
    page = compared.save(tmp_path).read_text(encoding="utf-8")
    assert "A cell failed." in page.partition("<h3>Of the second run</h3>")[2]


def test_each_runs_line_on_trust_is_that_of_its_own_report():
    values = np.random.default_rng(0).normal(size=(3, 6))
    diverged = np.arange(18).reshape(3, 6) == 17
    whole = made_up(values, diverged, sweep={"noise.gamma": [0.1, 1, 100]})
    text = " ".join(repr(dropsde.compare(whole, made_up(values[:2, :4], sweep=SWEEP))).split())
    assert f"Of the first run: {Overview(whole).trust}" in text
    assert "1 of 18 replicas diverged" in text
    assert "sub-steps" not in text


def test_a_comparison_says_when_the_solvers_steps_differ():
    values = np.random.default_rng(0).normal(size=4)
    compared = dropsde.compare(made_up(values), made_up(values, noise=OU | {"gamma": 100}))
    assert "The solver's sub-steps differ too" in " ".join(repr(compared).split())


def test_the_command_writes_a_page_and_leaves_both_folders_alone(here):
    linear_run("a")
    linear_run("b", dynamics=FLOW | {"rate": 2})
    before = {path: path.stat().st_mtime_ns for path in here.glob("[ab]/**/*")}
    for _ in range(2):
        done = command("compare", "a", "b")
        assert "dynamics.rate" in done.stdout
        assert "The loss L is lower in run b." in done.stdout
    assert "<img" in (here / "b-vs-a/comparison.html").read_text(encoding="utf-8")
    assert len(pd.read_csv(here / "b-vs-a/comparison.csv")) == 3
    assert before == {path: path.stat().st_mtime_ns for path in here.glob("[ab]/**/*")}
