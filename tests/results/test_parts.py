"""The split of the noise's effect into its parts, on planted values and on a run that diverges."""

import json

import numpy as np
import pytest
from scipy import stats

from dropsde.report.overview import Overview
from dropsde.results.headline import Headline
from dropsde.results.parts import Larger, share_of
from tests.engines.test_passes import LINEAR
from tests.helpers import BERNOULLI, DESCENT, run
from tests.results.made_up import made_up


def planted(effects, penalties, jitters, replicas=16, scatter=0.01, diverged=False):
    """Return results with these changes in each cell. Replicas differ far more in their level."""
    random = np.random.default_rng(0)
    level = 5 + random.normal(size=(1, replicas)).repeat(len(effects), 0)

    def changed(sizes):
        return level + np.array(sizes)[:, None] + scatter * random.normal(size=level.shape)

    baselines = {
        "noiseless": {"values": level},
        "averaged": {"values": changed(penalties)},
        "implicit": {"values": changed(jitters), "diverged": diverged},
    }
    sweep = {"noise.gamma": list(range(1, len(effects) + 1))}
    return made_up(changed(effects), baselines=baselines, sweep=sweep)


def test_planted_parts_are_found_and_worded():
    results = planted([-0.5, -0.8, 0.6, 0], [-1, -1, 0.1, -0.3], [0.5, 0.2, 0.3, 0.3])
    parts = Headline(results).parts[0]
    assert parts.counts == {Larger.PENALTY: 2, Larger.JITTER: 1, Larger.CANNOT_TELL: 1}
    assert (parts.opposed, parts.not_additive, parts.diverged) == (3, 1, 0)
    for share, exact in zip(parts.examples[Larger.PENALTY].shares, (2, -1), strict=True):
        assert exact - 0.1 < share.low < exact < share.high < exact + 0.1
    assert parts.examples[Larger.JITTER].rest.mean == pytest.approx(0.2, abs=0.02)
    assert parts.examples[Larger.CANNOT_TELL].shares is None
    text = Overview(results).paragraphs[-1]
    assert "the penalty's part is larger than the jitter's in 2 of 4 cells" in text
    assert "work against each other in 3 of 4 cells" in text
    assert "in 1 of 4 cells they miss the effect" in text
    assert "At gamma=1, the noise changes the spread of norms by -0.5" in text


def test_scatter_alone_and_one_replica_claim_nothing():
    for results in planted(*np.zeros((3, 20)), scatter=1), planted([-1], [-2], [0.5], replicas=1):
        parts = Headline(results).parts[0]
        assert list(parts.counts) == [Larger.CANNOT_TELL]
        assert not parts.opposed + parts.not_additive
        assert parts.examples[Larger.CANNOT_TELL].shares is None


def test_a_cell_in_which_implicit_lost_one_replica_is_not_split():
    diverged = np.arange(32).reshape(2, 16) == 3
    results = planted([-0.5, -0.8], [-1, -1], [0.5, 0.2], diverged=diverged)
    parts = Headline(results).parts[0]
    assert (parts.cells, parts.diverged) == (1, 1)
    assert parts.examples[Larger.PENALTY].where == "gamma=2"
    assert "is not split in 1 of 2 cells" in Overview(results).paragraphs[-1]


def test_a_share_at_either_end_of_its_interval_is_just_rejected():
    part, whole = np.random.default_rng(1).normal([[1], [-2]], 1, (2, 8))
    for end in share_of(part, whole)[1:]:
        assert stats.ttest_1samp(part - end * whole, 0).pvalue == pytest.approx(0.05)


def test_a_run_says_that_the_jitter_alone_diverged_and_stores_the_record():
    slow = {"kind": "telegraph", "p": 0.7, "gamma": 0.001}
    settings = LINEAR | {"dynamics": DESCENT | {"steps": 100, "lr": 0.02}}
    results = run(**settings, noise=slow, replicas=8, baselines=["averaged", "implicit"])
    assert results["implicit/diverged"].any()
    assert not results["diverged"].any()
    assert "Make the noise weaker or faster" in results.attrs["problems"]
    assert json.loads(results.attrs["parts"])[0]["diverged"] == 1
    assert "the implicit baseline diverged" in " ".join(Overview(results).paragraphs)


def test_the_answer_says_when_the_penalty_is_sampled():
    settings = {"noise": BERNOULLI, "dynamics": DESCENT, "baselines": ["averaged", "implicit"]}
    model = {"kind": "mlp", "width": 4, "samples": 8, "teacher": {"outputs": 2}}
    for criterion, is_sampled in ("squared", False), ("cross_entropy", True):
        paragraphs = Overview(run(**settings, model=model, criterion=criterion)).paragraphs
        assert ("is sampled" in " ".join(paragraphs)) == is_sampled
