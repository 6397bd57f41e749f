"""The sentences of the terminal and the report say what the records say."""

import json
import re

import numpy as np
import pytest
from scipy import stats

import dropsde
from dropsde.report.overview import Overview
from dropsde.report.terminal import closing_text
from tests.helpers import FLOW, OU, assert_close, run
from tests.results.made_up import made_up

GAMMAS = [10, 0.01, 1]
LINEAR = {"points": 21, "spacing": "linear"}


@pytest.fixture(scope="module")
def results():
    return run(
        replicas=8,
        sweep={"noise.gamma": GAMMAS},
        dynamics=FLOW | {"duration": 100},
        record=LINEAR,
        baselines=["noiseless"],
    )


def tail(values, first=11):
    return values.isel(snapshot=slice(first, None)).mean("snapshot")


def said(results):
    text = closing_text(Overview(results))
    assert max(map(len, text.splitlines())) <= 100
    return " ".join(text.split())


def scattered(means, replicas=8):
    means = np.asarray(means, float)
    return means[..., None] + np.random.default_rng(0).normal(0, 0.01, (*means.shape, replicas))


def test_the_change_along_a_sweep_is_the_paired_t_test_and_is_stored(results):
    spread = tail(results["norm_spread"])
    fast, slow = spread.sel(gamma=10), spread.sel(gamma=0.01)
    numbers = re.search(
        r"Faster noise \(higher gamma\) makes the units' weights more equal. The spread of norms "
        r"is (\S+) at gamma=0.01 and (\S+) at gamma=10: a change of (\S+) \((\S+) to (\S+)\)",
        said(results),
    )
    ends = stats.ttest_rel(fast, slow).confidence_interval()
    expected = list(map(float, [slow.mean(), fast.mean(), (fast - slow).mean(), *ends]))
    assert list(map(float, numbers.groups())) == pytest.approx(expected, abs=0.006)
    stored = json.loads(results.attrs["effects"])[0]
    assert (stored["cause"], stored["counts"]) == ("noise.gamma", {"falls": 1})
    assert stored["examples"]["falls"]["change"] == pytest.approx(expected[2:])


def test_the_summary_has_paired_differences_from_each_baseline(results):
    noisy, plain = tail(results["loss"]), tail(results["noiseless/loss"])
    table = dropsde.summary(results)
    assert_close(table["tail_loss_mean"], noisy.mean("replica"))
    ends = stats.ttest_rel(noisy, plain, axis=1).confidence_interval()
    assert_close(table[[f"tail_loss_minus_noiseless_{end}" for end in ("low", "high")]].T, ends)


def test_a_sentence_counts_every_shape():
    values = scattered(np.array([[3, 2, 1], [4, 2, 0], [1, 2, 3], [2, 0, 2], [1, 1, 1]]).T)
    values[:, 4] = values[0, 4]
    sweep = {"noise.gamma": [1, 2, 3], "noise.sigma": [1, 2, 3, 4, 5]}
    assert Overview(made_up(values, sweep=sweep)).lead[0] == (
        "Faster noise (higher gamma) makes the units' weights more equal at 2 of 5 values of "
        "sigma; at 1 other, it makes them less equal; at 1 other, a middle gamma makes them most "
        "equal; at the remaining one, it changes nothing."
    )


def test_levels_have_the_digits_to_show_a_change_that_pairing_resolves():
    luck = np.linspace(-30_000, 30_000, 8)
    values = 71_600 + luck + np.array([[0], [2]]) * (1000 + luck / 100)
    text = said(made_up(values, sweep={"noise.gamma": [1, 2]}))
    assert "is 71600 at gamma=1 and 73600 at gamma=2" in text


def test_one_replica_claims_no_effect():
    text = said(made_up(scattered([1, 2], replicas=1), sweep={"noise.gamma": [0.1, 10]}))
    assert text.startswith("This run cannot tell what faster noise")
    assert "With 1 replica, that may be chance" in text


def test_one_replica_cannot_clear_a_theory():
    values = scattered([1, 2], replicas=1)
    baselines = {"predicted": {"values": 1.4 * values}}
    text = said(made_up(values, baselines=baselines, sweep={"noise.gamma": [0.1, 10]}))
    assert "The widest gap is 40%" in text
    assert "this run cannot tell whether theory misses by over 10%" in text
    assert "No gap" not in text


def test_a_noise_too_weak_to_matter_gets_no_credit_for_its_sub_steps():
    settings = {"sweep": {"noise.gamma": [1, 100]}, "noise": OU | {"sigma": 1e-9}, "replicas": 8}
    overview = Overview(run(**settings))
    assert not any(effect.trends[0].is_clear for effect in overview.headline.effects)
    assert "the solver's sub-steps may explain" in " ".join(overview.explanations[0].further)
    effects = Overview(run(**settings, baselines=["noiseless"])).headline.effects
    for effect in effects:
        changes = [line.change.mean for trend, line in effect.examples.items() if trend.is_clear]
        assert all(abs(change) < 1e-8 for change in changes)


def test_the_terminal_says_when_the_tail_has_few_snapshots(results):
    late = run(noise=OU | {"from": 1.7}, record=LINEAR)
    assert "only 2 snapshots in the last 7.5% of the run; raise record.points" in said(late)
    assert "record.spacing" not in said(late)
    assert "raise record.points, or set record.spacing: linear." in said(run())
    assert "snapshot" not in said(results)


def test_a_case_is_not_named_by_a_key_that_it_lacks():
    values = scattered([[1, 5], [1, 5]])
    values[1, 1] = values[0, 1]
    cases = {"ou": {}, "fresh": {"noise": {"kind": "gaussian", "sigma": 1}}}
    baselines = {"noiseless": {"values": np.ones_like(values)}}
    text = said(made_up(values, baselines=baselines, cases=cases, sweep={"noise.gamma": [1, 2]}))
    assert "less equal in 1 of 3 distinct cells; in the remaining 2, the run cannot tell." in text
    assert "cannot tell. At case=fresh, the" in text


def test_a_cell_that_mostly_diverged_has_no_mean_and_other_losses_are_counted():
    values = scattered([2, 3, 0])
    values[0, :3] = np.nan
    diverged = np.arange(8) < np.array([[0], [4], [5]])
    results = made_up(values, diverged[:, ::-1], sweep={"noise.gamma": [1, 2, 3]})
    text = said(results)
    assert re.search(r"1 2\S+ \(.*?\) \[5 of 8\].* 2 [23]\S+ \(.*?\) \[4 of 8\].* 3 diverged", text)
    assert "Over all cells, 9 of 24 replicas diverged" in text
    assert "Some cells have no mean, and are left out." in text
    assert "There is no mean in 1 of 3 cells" in text
    assert "not always a number in 1 of 3 cells, which leaves 5 of 8 replicas" in text
    assert dropsde.summary(results)["tail_loss_mean"].isna().tolist() == [False, False, True]


def test_a_miss_of_the_prediction_is_a_doubt_and_a_flagged_number_is_not_quoted():
    values, off = scattered([1, 1, 1]), np.array([[1], [1.38], [7.77]])
    theory = {"values": values, "loss": off * values, "flagged": off > 7}
    results = made_up(values, baselines={"predicted": theory}, sweep={"noise.gamma": [1, 2, 3]})
    text = said(results)
    assert "misses the loss L by over 10% in 1 of the 2 cells within its range: it is 38" in text
    assert "1 found that theory differs" in text
    assert "677" not in text
    assert said(results.sel(gamma=[3])).count("Theory is not quoted") == 1


def test_all_cells_are_averaged_after_the_last_switch_of_any_noise():
    cases = {"early": {"noise.until": 0.5}, "late": {"noise.from": 1.2}}
    results = run(cases=cases, record=LINEAR, noise=OU, baselines=["noiseless"])
    table, expected = dropsde.summary(results), tail(results["loss"], first=17).mean("replica")
    assert_close(table["tail_from"], [1.6, 1.6])
    assert_close(table["tail_loss_mean"], expected)
    assert "over the last 20% of the run" in said(results)
    figure = dropsde.plot(results, only="loss", against="case")["loss"]
    assert_close(figure.axes[0].lines[0].get_ydata(), expected)


def test_long_names_and_large_sweeps_stay_within_the_terminal():
    cases = {f"{k} {'long name ' * 12}": {"noise.sigma": k} for k in range(9)}
    sweep = {"noise.gamma": [1, 2, 3], "dynamics.rate": [1, 2]}
    text = said(made_up(scattered(np.ones((3, 2, 9))), cases=cases, sweep=sweep))
    assert "... and 34 more cells" in text
