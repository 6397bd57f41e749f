"""No public function of `dropsde.theory` stretches an array of the wrong length to fit."""

import numpy as np
import pytest

from dropsde import InputError, theory
from dropsde.theory import DescentResponse, FlowResponse

START = [1, 0.2, 0.96, 0.2]


def two_units(w, eta):
    u, v = w.view(2, 2)
    return (((1 + eta) * u * v).sum() - 1) ** 2


def two_places(w, eta):
    u, v = w.view(2, 2)
    return (((1 + eta[:2]) * u * (1 + eta[2:4]) * v).sum() - 1) ** 2


def any_even_length(w, eta):
    u, v = w.view(2, -1)
    return (((1 + eta) * u * v).sum() - 1) ** 2


ROWS = np.array([[1, 0.5], [-0.3, 0.8], [0.2, -0.6]])
STUDENT = {"initial_weights": [ROWS] * 3, "teacher": np.eye(2), "beta": 1, "variance": 0.1}
# For each function: arguments that it takes, and changes that each must be refused.
CALLS = {
    "slow_flow": (
        {"loss": two_units, "start": START, "variances": [0.01] * 2, "times": [0]}
        | {"response": FlowResponse(2)},
        [
            {"variances": 0.01},
            {"variances": [0.01]},
            {"variances": [0.01] * 3},
            {"loss": two_places, "variances": [0.01] * 3},
            {"start": START[:3]},
            {"loss": any_even_length, "start": [1, 0.5]},
            {"response": FlowResponse([2])},
            {"response": DescentResponse([0.1, 0.1], 0)},
            {"weight_decay": [0, 0]},
            {"floor": [0, 0]},
        ],
    ),
    "felt_spectrum": (
        {"product": lambda rows: rows, "forces": ROWS, "regularizer": 1},
        [
            {"product": lambda rows: rows[:1]},
            {"product": lambda rows: rows[:, :1]},
            {"regularizer": np.ones(14)},
        ],
    ),
    "felt_ratio": (
        {"curvatures": [1, 2], "shares": [0.5, 0.5], "response": FlowResponse([1, 2, 3])},
        [
            {"shares": [1]},
            {"response": FlowResponse([[1], [2]])},
            {"response": FlowResponse([1, 2, 3], [1])},
            {"response": DescentResponse([0.1, 0.2], 0.5)},
        ],
    ),
    "predict_factorization": (
        {"u": ROWS, "v": ROWS, "gram": np.ones(9), "moment": np.ones(9), "constant": 9}
        | {"variance": [0.1, 0.2], "times": [0], "response": FlowResponse(1)},
        [
            {"v": ROWS[:, :1]},
            {"gram": [1]},
            {"moment": [1]},
            {"response": FlowResponse([1, 2, 3])},
            {"masks": [True, False]},
        ],
    ),
    "predict_student_flow": (
        STUDENT | {"gamma": 1, "times": [0]},
        [{"gamma": [1, 2]}, {"teacher": [[1]]}, {"beta": [1]}],
    ),
    "predict_student_descent": (
        STUDENT | {"lr": 0.1, "steps": [0]},
        [{"lr": [0.1, 0.2]}, {"teacher": [1, 0]}, {"steps": [[0]]}],
    ),
    "optimal_spectrum": (
        {"singular_values": [3, 2], "width": 4, "variance": 1},
        [{"variance": [1, 2]}, {"width": [4, 1]}, {"singular_values": [[3, 2]]}],
    ),
    "shrinkage_optimum": (
        {"matrix": ROWS, "width": 4, "variance": 1},
        [{"variance": [1, 2]}, {"matrix": [ROWS]}],
    ),
    "equalized_factors": ({"matrix": ROWS, "width": 4}, [{"matrix": [1, 2]}, {"width": [4]}]),
    "completion_bound": (
        {"regularizer": 1, "width": 2, "examples": 9, "shape": (3, 3)}
        | {"largest_row_norm": 1, "least_frequency": 0.1},
        [{"shape": (3,)}, {"shape": (3, 3, 3)}, {"largest_row_norm": np.ones(3)}],
    ),
    "DescentResponse": ({"lr": 0.1, "persistence": 0}, [{"momentum": np.array([0.5])}]),
}


WITHOUT_LENGTHS = {"Bound", "Declined", "FlowResponse", "Schedules"}


@pytest.mark.parametrize("name", sorted({*theory.__all__} - WITHOUT_LENGTHS))
def test_an_array_of_the_wrong_length_is_refused(name):
    function, (arguments, faults) = getattr(theory, name), CALLS[name]
    function(**arguments)
    for fault in faults:
        with pytest.raises(InputError) as refusal:
            function(**arguments | fault)
        assert not isinstance(refusal.value, theory.Declined), fault


def test_the_refusal_names_the_length_that_the_loss_takes():
    with pytest.raises(InputError, match="it takes 2 entries of eta"):
        theory.slow_flow(two_units, START, [0.01], [0], response=None)


@pytest.mark.parametrize("shared", [lambda eta: eta[0], lambda eta: eta.sum()])
def test_one_noise_may_be_shared_on_purpose(shared):
    def loss(w, eta):
        return two_units(w, shared(eta))

    path = theory.slow_flow(loss, START, [0.01], [0, 1], response=None)
    # Such a noise scales the output, so R is the same all over the manifold.
    np.testing.assert_allclose(path.weights[-1], START, atol=1e-6)
