import numpy as np
import pytest

from dropsde.results.statistics import bootstrap


@pytest.mark.parametrize("replicas", [2, 3, 5, 8, 30])
def test_intervals_cover_a_known_mean_about_95_times_in_100(replicas):
    _, low, high = bootstrap(np.random.default_rng(0).normal(3, 2, (2000, replicas)))
    assert 0.92 < np.mean((low < 3) & (high > 3)) < 0.98


def test_missing_replicas_are_skipped_and_one_value_has_no_interval():
    values = np.array([[1, 2, np.nan, 6], [np.nan, 4, np.nan, np.nan], [np.nan] * 4])
    mean, low, high = bootstrap(values)
    np.testing.assert_array_equal(mean, [3, 4, np.nan])
    assert (low[0], high[0]) == bootstrap(np.array([1.0, 2, 6]))[1:]
    assert np.isnan(low[1:]).all()
