import numpy as np
import pytest
import xarray as xr
from scipy import stats

from dropsde.analysis.decision import Decision
from dropsde.results.statistics import Estimate, interval, student_interval
from dropsde.results.tails import time_average

RANDOM = np.random.default_rng


def rows(values):
    return xr.DataArray(values, dims=("row", "replica"))


def coverage(estimates, truth):
    return float(((estimates["low"] < truth) & (truth < estimates["high"])).mean())


@pytest.mark.parametrize("replicas", [2, 3, 5, 8, 30])
def test_intervals_cover_a_known_mean_about_95_times_in_100(replicas):
    assert 0.92 < coverage(interval(rows(RANDOM(0).normal(3, 2, (2000, replicas)))), 3) < 0.98


@pytest.mark.parametrize("replicas", [2, 3, 5, 8, 30])
def test_a_skewed_interval_covers_too_and_stays_positive_around_its_mean(replicas):
    estimates = interval(rows(RANDOM(0).lognormal(0, 0.8, (2000, replicas))), skewed=True)
    assert coverage(estimates, np.exp(0.32)) > 0.93
    assert ((estimates["low"] > 0) & (estimates["low"] < estimates["mean"])).all()
    assert (estimates["mean"] < estimates["high"]).all()


def test_missing_replicas_are_skipped_and_one_value_has_no_interval():
    found = interval(rows([[1, 2, np.nan, 6], [np.nan, 4, np.nan, np.nan], [np.nan] * 4]))
    np.testing.assert_array_equal(found["mean"], [3, 4, np.nan])
    expected = stats.ttest_1samp([1, 2, 6], 0).confidence_interval()
    assert (found["low"][0], found["high"][0]) == pytest.approx(expected)
    assert found["low"][1:].isnull().all()


def test_an_interval_stays_within_the_limits_unless_a_value_does_not():
    values = rows([[0.1, 0.9, 1.0], [-0.1, 0.9, 1.0]])
    free, within = interval(values), interval(values, limits=(0, 1))
    assert within["high"].values.tolist() == [1, 1]
    assert within["low"].values.tolist() == [0, free["low"][1]]
    assert (free["low"] < 0).all()


def test_intervals_for_many_comparisons_hold_all_at_once():
    values = xr.DataArray(RANDOM(1).normal(size=(2000, 15, 8)), dims=("run", "cell", "replica"))
    found = student_interval(values, comparisons=15)
    assert 0.94 < ((found["low"] < 0) & (found["high"] > 0)).all("cell").mean() < 0.97


def test_a_tail_mean_weights_snapshots_by_the_time_that_they_stand_for():
    time = np.append(0, np.geomspace(0.01, 100, 4000))
    values = xr.DataArray(time[None] ** 2, {"time": ("snapshot", time)}, ("replica", "snapshot"))
    assert time_average(values).item() == pytest.approx((100**3 - 50**3) / 3 / 50, rel=0.005)


def decided(departures):
    return Decision.over_replicas(rows(departures), tolerance=0.1, resolution=0.5)


def test_departures_at_the_tolerance_raise_few_alarms_however_many_cells_there_are():
    alarms = [decided(each).alarm for each in RANDOM(2).normal(0.1, 1, (300, 15, 8))]
    assert np.mean(alarms) <= 0.05


def test_a_decision_needs_power_to_agree_and_counts_repeats_once():
    noise = RANDOM(3).normal(size=(1, 8))
    assert decided(0.1 * noise).agrees
    assert decided(1 + 0.1 * noise).alarm
    for vague in (2000 * noise, np.ones((1, 1))):
        assert not decided(vague).agrees
        assert not decided(vague).alarm
    assert decided(np.tile(noise, (5, 1))).distinct == 1


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        ((0.81234, 0.7211, 0.9036), "0.81 (0.72 to 0.90)"),
        ((0.81234, 0.8001, 0.8246), "0.812 (0.800 to 0.825)"),
        ((1234.5, 834.5, 1634.5), "1200 (800 to 1600)"),
        ((4.7123e-5, 4.01e-5, 5.52e-5), "4.7e-05 (4.0e-05 to 5.5e-05)"),
        ((0.123456,), "0.123"),
    ],
)
def test_numbers_keep_the_digits_that_their_error_supports(estimate, text):
    assert str(Estimate(*estimate)) == text
