import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from dropsde import theory
from tests.helpers import assert_close


def regularizer(u, v):
    return np.square(u).sum(0) @ np.square(v).sum(0)


@given(st.integers(0, 1000), st.integers(0, 4), st.integers(0, 5))
def test_equalized_factors_reach_the_induced_regularizer(seed, rank, spare):
    random, width = np.random.default_rng(seed), max(1, rank + spare)
    matrix = random.normal(size=(6, rank)) @ random.normal(size=(rank, 4))
    u, v = theory.equalized_factors(matrix, width)
    assert_close(u @ v.T, matrix)
    assert_close(regularizer(u, v), np.linalg.norm(matrix, "nuc") ** 2 / width)


def test_the_optimal_spectrum_of_a_worked_example():
    assert_close(theory.optimal_spectrum([3, 2, 0.3], 4, 1), [13 / 6, 7 / 6, 0])


@pytest.mark.parametrize(("width", "variance"), [(1, 0.5), (2, 0.1), (5, 0.2), (5, 4)])
def test_the_shrinkage_optimum_is_what_an_optimiser_finds(width, variance):
    random = np.random.default_rng(0)
    matrix = random.normal(size=(4, 3))

    def objective(flat):
        u, v = np.split(flat.reshape(7, width), [4])
        return np.square(matrix - u @ v.T).sum() + variance * regularizer(u, v)

    best = optimize.minimize(objective, random.normal(0, 0.3, 7 * width), method="BFGS", tol=1e-9).x
    u, v = np.split(best.reshape(7, width), [4])
    assert_close(theory.shrinkage_optimum(matrix, width, variance), u @ v.T, 1e-4)


def test_theorem_1_has_its_terms_and_hypotheses():
    given = {
        "regularizer": 0.5,
        "width": 4,
        "examples": 1000,
        "shape": (10, 40),
        "largest_row_norm": 2,
    }
    bound = theory.completion_bound(**given, least_frequency=1 / 400, target_norm=3)
    assert_close(list(bound.terms.values()), [3.84129116, 1.07367352], 1e-7)
    assert list(bound.hypotheses.values()) == [False, True]
    assert list(theory.completion_bound(**given, least_frequency=1e-4).hypotheses.values()) == [
        None,
        False,
    ]
