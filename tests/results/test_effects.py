"""Effects are planted in made-up results, and each record must agree with what was planted."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

import dropsde
from dropsde.results.effects import Trend
from dropsde.results.headline import Headline
from tests.results.made_up import made_up

GAMMAS, REPLICAS = [0.01, 0.1, 1, 10], 8
PLANTED = {
    Trend.FALLS: [3, 2, 1, 0],
    Trend.RISES: [0, 0, 1, 3],
    Trend.LEAST_INSIDE: [2, 0, 1, 2],
    Trend.GREATEST_INSIDE: [0, 2, 3, 1],
    Trend.CANNOT_TELL: [0, 0, 0, 0],
    Trend.SAME: [0, 0, 0, 0],
    Trend.TOO_FEW_VALUES: [0, 9, 0, 9],
}


def effect_of(results, cause):
    effects = Headline(results).effects
    return next(e for e in effects if (e.cause, e.quantity) == (cause, "norm_spread"))


def planted_line(trend, random):
    """Return (gamma, replica) values, and which of them diverged."""
    luck = random.normal(100, 10, REPLICAS)  # far larger than the effect, which only pairing shows
    values = luck + np.array(PLANTED[trend], float)[:, None]
    diverged = np.zeros(values.shape, bool)
    if trend == Trend.SAME:
        return values, diverged
    values += random.normal(0, 0.02, values.shape)
    lost = random.permutation(REPLICAS)
    if trend == Trend.TOO_FEW_VALUES:
        diverged[1:, lost[:5]] = True
    elif random.random() < 0.5:
        diverged[random.integers(4), lost[0]] = True
        values[random.integers(4), lost[1]] = random.choice([np.nan, np.inf])
    if trend == Trend.CANNOT_TELL:  # with no difference at all, so that no seed is unlucky
        whole = ~diverged.any(0) & np.isfinite(values).all(0)
        values[:, whole] -= values[:, whole].mean(1, keepdims=True) - luck[whole].mean()
    return np.where(diverged, 1e30, values), diverged


@pytest.mark.parametrize("seed", range(32))
def test_each_record_agrees_with_what_was_planted(seed):
    random = np.random.default_rng(seed)
    trends = [Trend(each) for each in random.choice(list(Trend), random.integers(2, 7))]
    lines = [planted_line(trend, random) for trend in trends]
    lines += [lines[0]] * random.integers(3)  # cells that repeat other cells' runs
    order = random.permutation(4)  # a sweep may be typed in any order
    values, diverged = (np.stack(part, 1)[order] for part in zip(*lines, strict=True))
    sweep = {"noise.gamma": [GAMMAS[k] for k in order], "noise.sigma": list(range(len(lines)))}

    effect = effect_of(made_up(values, diverged, sweep=sweep), "noise.gamma")

    assert effect.counts == Counter(trends)
    for trend in filter(lambda trend: trend.is_clear, trends):
        example, planted = effect.examples[trend], PLANTED[trend]
        sigma = int(float(example.where.removeprefix("sigma=")))
        assert trends[sigma] == trend
        points = [GAMMAS.index(float(label)) for label in example.labels]
        heights = [planted[point] for point in points]
        if len(points) == 3:
            assert heights[1] in (min(planted), max(planted))
            expected = min(heights[1] - heights[0], heights[1] - heights[2], key=abs)
        else:
            expected = heights[1] - heights[0]
        assert example.change.mean == pytest.approx(expected, abs=0.05)
        assert example.levels[1].mean - example.levels[0].mean == pytest.approx(
            heights[1] - heights[0], abs=0.05
        )
        own, lost = (part[points] for part in lines[sigma])
        assert example.replicas == (np.isfinite(own) & ~lost).all(0).sum()


def test_chance_is_rarely_taken_for_an_effect_however_many_lines_there_are():
    sweep = {"noise.gamma": GAMMAS, "noise.sigma": list(range(12))}
    results, random, alarms = (
        made_up(np.zeros((4, 12, 4)), sweep=sweep),
        np.random.default_rng(0),
        0,
    )
    for name in ("regularizer", "loss"):
        results[name].values[:] = np.nan
    for _ in range(40):
        results["norm_spread"].values[:] = random.normal(size=(4, 12, 4, 1))
        alarms += effect_of(results, "noise.gamma").trends[0].is_clear
    # Without widening, a run of twelve lines would have one in 46 of 100.
    assert alarms <= 5


def test_a_lone_line_has_the_interval_of_the_paired_t_test():
    values = np.random.default_rng(0).normal([[5], [2]], 1, (2, REPLICAS))
    effect = effect_of(made_up(values, sweep={"noise.gamma": [1, 2]}), "noise.gamma")
    expected = stats.ttest_rel(values[1], values[0]).confidence_interval()
    assert effect.examples[Trend.FALLS].change[1:] == pytest.approx(expected)


def test_one_replica_shows_no_effect():
    results = made_up(np.array([[5.0], [0], [9]]), sweep={"noise.gamma": [1, 2, 3]})
    assert effect_of(results, "noise.gamma").counts == {Trend.CANNOT_TELL: 1}


def test_all_lines_compare_the_same_two_cases_and_opposite_signs_are_counted():
    means = np.array([[0, 1, 9], [2, 9, 3], [5, 1, 2], [4, 4, 4]])
    values = means[..., None] + np.random.default_rng(0).normal(0, 0.01, (4, 3, REPLICAS))
    values[3] = values[3, 0]
    cases = {name: {"model.width": width} for width, name in enumerate("abc", 2)}
    effect = effect_of(made_up(values, sweep={"noise.gamma": GAMMAS}, cases=cases), "cases")
    assert effect.pair == ("c", "a")
    assert effect.counts == {Trend.FALLS: 2, Trend.RISES: 1, Trend.SAME: 1}


def test_the_noise_gets_no_credit_where_it_never_acts():
    without = np.random.default_rng(0).normal(10, 1, (3, REPLICAS))
    results = made_up(
        without + np.array([[-1], [1], [1]]),
        baselines={"noiseless": {"values": without}},
        sweep={"noise.from": [0, 0.5, 100]},
    )
    assert effect_of(results, "noiseless").counts == dict.fromkeys(["falls", "rises", "same"], 1)


@pytest.mark.parametrize(
    ("solver", "noise", "has_baseline", "trend"),
    [
        (1, 0, True, Trend.SAME),
        (1, 0, False, Trend.CANNOT_TELL),
        (1, 2, True, Trend.RISES),
        (1, 2, False, Trend.CANNOT_TELL),
        (3, -2, True, Trend.CANNOT_TELL),
    ],
)
def test_the_solvers_error_is_no_effect_of_gamma(solver, noise, has_baseline, trend):
    random = np.random.default_rng(0)
    # gamma 100 takes ten sub-steps, and is typed first.
    is_fast = np.array([[1], [0]])
    without = random.normal(100, 10, REPLICAS) + solver * is_fast * random.normal(1, 0.01, REPLICAS)
    values = without + noise * is_fast * random.normal(1, 0.01, REPLICAS)
    baselines = {"noiseless": {"values": without}} if has_baseline else {}
    results = made_up(values, baselines=baselines, sweep={"noise.gamma": [100, 1]})
    effect = effect_of(results, "noise.gamma")
    assert effect.counts == {trend: 1}
    assert effect.confounded == (trend == Trend.CANNOT_TELL)
    if trend.is_clear:
        assert effect.examples[trend].change.mean == pytest.approx(noise, abs=0.02)


def test_only_lines_whose_noise_changes_the_step_need_the_baseline():
    values = np.random.default_rng(0).normal([[[0], [1]], [[2], [3]]], 0.01, (2, 2, REPLICAS))
    results = made_up(values, sweep={"noise.gamma": [1, 100], "dynamics.dt": [0.001, 0.05]})
    assert effect_of(results, "noise.gamma").counts == {Trend.RISES: 1, Trend.CANNOT_TELL: 1}
    # The effect of the step itself is the solver's error.
    assert effect_of(results, "dynamics.dt").counts == {Trend.RISES: 2}


@pytest.mark.parametrize("seed", range(3))
def test_a_comparison_counts_what_was_planted(seed):
    random = np.random.default_rng(seed)
    signs, sweep = random.integers(-1, 2, (4, 3)), {"noise.gamma": GAMMAS, "noise.sigma": [1, 2, 3]}
    first = random.normal(100, 10, (4, 3, REPLICAS))
    second = first + signs[..., None] * random.normal(1, 0.02, first.shape)
    # The second run sweeps its keys in the other order.
    swapped = made_up(second.swapaxes(0, 1), sweep=dict(reversed(sweep.items())))
    effect = dropsde.compare(made_up(first, sweep=sweep), swapped).effects[0]
    trends = {-1: Trend.FALLS, 0: Trend.SAME, 1: Trend.RISES}
    assert effect.counts == Counter(trends[sign] for sign in signs.flat)


def test_every_predicted_quantity_is_judged_and_only_within_the_range():
    values = np.random.default_rng(0).normal(1, 0.001, (4, REPLICAS))
    off = np.array([[5], [1.38], [1.05], [1]])
    theory = {"values": 1.02 * values, "loss": off * values, "flagged": off == 5}
    results = made_up(values, baselines={"predicted": theory}, sweep={"noise.gamma": GAMMAS})
    spread, regularizer, loss = Headline(results).accuracies
    assert (spread.missed, regularizer.missed, spread.median) == (0, 0, pytest.approx(0.02))
    assert (loss.cells, loss.missed, loss.where) == (3, 1, "gamma=0.1")
    assert loss.widest.mean == pytest.approx(0.38)
