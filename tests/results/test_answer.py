"""The sentences that open a report say what the stored numbers say."""

import re

import numpy as np
import pytest
from scipy import stats

import dropsde
from dropsde.results.glossary import GLOSSARY
from dropsde.results.overview import Overview
from dropsde.terminal.closing import closing_text
from tests.helpers import FLOW, assert_close, run

GAMMAS = [10, 0.01, 1]


@pytest.fixture(scope="module")
def results():
    return run(
        replicas=8,
        sweep={"noise.gamma": GAMMAS},
        dynamics=FLOW | {"duration": 100},
        record={"points": 21, "spacing": "linear"},
        baselines=["noiseless"],
    )


def tail(values):
    return values.isel(snapshot=slice(11, None)).mean("snapshot")


def test_the_change_along_a_sweep_is_the_paired_t_test_of_the_tail_means(results):
    spread = tail(results["norm_spread"])
    fast, slow = spread.sel(gamma=10), spread.sel(gamma=0.01)
    said = re.search(
        r"from 0.01 to 10 lowers the spread of norms from (\S+) to (\S+), "
        r"a change of (\S+) \((\S+) to (\S+)\)",
        Overview(results).answer[0],
    )
    ends = stats.ttest_rel(fast, slow).confidence_interval()
    expected = [slow.mean(), fast.mean(), (fast - slow).mean(), *ends]
    assert list(map(float, said.groups())) == pytest.approx(list(map(float, expected)), abs=0.006)


def test_the_summary_has_paired_differences_from_each_baseline(results):
    noisy, plain = tail(results["loss"]), tail(results["noiseless/loss"])
    table = dropsde.summary(results)
    assert_close(table["tail_loss_mean"], noisy.mean("replica"))
    ends = stats.ttest_rel(noisy, plain, axis=1).confidence_interval()
    assert_close(table[[f"tail_loss_minus_noiseless_{end}" for end in ("low", "high")]].T, ends)


def with_spread(results, by_gamma, scatter=0.01):
    changed = results.copy(deep=True)
    noise = np.random.default_rng(0).normal(0, scatter, (3, 8, 1))
    noise -= noise.mean(1, keepdims=True)
    changed["norm_spread"].values[:] = (
        np.array([by_gamma[k] for k in GAMMAS])[:, None, None] + noise
    )
    return Overview(changed).answer[0]


def test_chance_is_not_reported_as_an_effect_and_a_turn_is_not_missed(results):
    flat = with_spread(results, {0.01: 1, 1: 0.995, 10: 1.002})
    assert "no clear effect" in flat
    assert "turns" not in flat
    assert "is least at gamma=1" in with_spread(results, {0.01: 1, 1: 0.5, 10: 1})
    assert "raises the spread" in with_spread(results, {0.01: 1, 1: 2, 10: 3})


def test_levels_have_the_digits_to_show_a_change_that_pairing_resolves(results):
    changed = results.copy(deep=True)
    luck = np.linspace(-30_000, 30_000, 8)
    by_gamma = np.array([{0.01: 0, 1: 1, 10: 2}[k] for k in GAMMAS])[:, None]
    changed["norm_spread"].values[:] = (71_600 + luck + by_gamma * (1000 + luck / 100))[..., None]
    assert "from 71600 to 73600" in Overview(changed).answer[0]


def test_one_replica_claims_no_effect():
    text = closing_text(Overview(run(replicas=1, sweep={"noise.gamma": [0.1, 10]})))
    assert "may be chance" in " ".join(text.split())
    assert not re.search("lowers|raises", text)


def test_a_case_is_not_named_by_a_key_that_it_lacks():
    cases = {"weak": {"noise.sigma": 0.001}, "fresh": {"noise": {"kind": "gaussian", "sigma": 1}}}
    results = run(cases=cases, sweep={"noise.gamma": [0.1, 10]}, baselines=["noiseless"])
    assert " most at case=fresh:" in Overview(results).answer[-1]


def test_the_terminal_defines_the_words_that_it_uses(results):
    text = closing_text(Overview(results))
    assert all(GLOSSARY[term] in text for term in ("gamma", "L", "R", "replica"))
