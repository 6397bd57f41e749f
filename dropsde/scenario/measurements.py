"""The declarations of what a run records: each variable's name, label, dimensions and function.

Scenarios and stored results read these, so this module loads no torch. A function gets the
`Snapshot` of `objectives/snapshot.py`, which does the computing for the common variables.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

# Maps a snapshot to a tensor (cell, replica, *dims), or to None where the variable does not apply.
Function = Callable[[Any], "Tensor | None"]
F = TypeVar("F", bound=Function)

# The least and the greatest value that a quantity can have.
Limits = tuple[float, float]
UNBOUNDED, NON_NEGATIVE, SHARE = (-math.inf, math.inf), (0.0, math.inf), (0.0, 1.0)


def _nothing(snapshot: object) -> None:
    return None


@dataclass(frozen=True)
class Measurement:
    """One variable of the results."""

    label: str
    compute: Function = _nothing
    # Its dimensions, apart from the cell, the replica and the snapshot.
    dims: tuple[str, ...] = ()
    log_scale: bool = False
    # A variable that does not evolve is stored once for each path, at its end.
    evolves: bool = True
    # For a variable that can lead the answer: the rest of the sentence "The <label> is ...".
    meaning: str = ""
    # The same without the term. ("the weights", "equal") says that a lower value makes the
    # weights, a plural, more equal.
    when_low: tuple[str, str] | None = None
    # No confidence interval reaches beyond these.
    limits: Limits = UNBOUNDED

    def described(self) -> Measurement:
        """Return a copy without the function, which could keep an objective and its data alive."""
        return replace(self, compute=_nothing)


class Measurements(dict[str, Measurement]):
    """A model's measurements by name, in the order in which the results list them."""

    def add(self, label: str, *dims: str, **traits: Any) -> Callable[[F], F]:
        """Return a decorator that adds a function as the measurement of the same name."""

        def decorate(function: F) -> F:
            self[function.__name__] = Measurement(label, function, dims, **traits)
            return function

        return decorate


def _in_training(name: str) -> Function:
    return lambda snapshot: snapshot.training.get(name)


def _held_out(name: str) -> Function:
    return lambda snapshot: snapshot.held_out.get(name)


# What every model records.
COMMON = Measurements(
    loss=Measurement("loss $L$", _in_training("loss"), log_scale=True, limits=NON_NEGATIVE),
    noisy_loss=Measurement(
        r"noisy loss $L(w, \eta)$", _in_training("noisy_loss"), log_scale=True, limits=NON_NEGATIVE
    ),
    test_loss=Measurement(
        "test loss",
        _held_out("loss"),
        log_scale=True,
        meaning="the loss on examples that training never saw, with the noise switched off",
        limits=NON_NEGATIVE,
    ),
    regularizer=Measurement("regularizer $R$", attrgetter("regularizer"), limits=NON_NEGATIVE),
    # The runner fills in these two, and a prediction the third.
    penalty=Measurement("penalty $vR$", limits=NON_NEGATIVE),
    diverged=Measurement("diverged", evolves=False),
    flagged=Measurement("outside the prediction's range", evolves=False),
    position=Measurement("position in weight space", attrgetter("position"), ("coordinate",)),
    parameters=Measurement(
        "final weights", attrgetter("stored_weights"), ("parameter",), evolves=False
    ),
    examples=Measurement("training examples", attrgetter("examples"), evolves=False),
)

# What every model records that is trained on a data set.
ON_DATA = Measurements(
    COMMON,
    accuracy=Measurement("training accuracy", _in_training("accuracy"), limits=SHARE),
    test_accuracy=Measurement("test accuracy", _held_out("accuracy"), limits=SHARE),
    gap=Measurement("test minus training loss", attrgetter("gap")),
    buffers=Measurement("final buffers", attrgetter("stored_buffers"), ("buffer",), evolves=False),
    input_scaling=Measurement(
        "mean and deviation of the inputs",
        attrgetter("input_scaling"),
        ("moment", "input"),
        evolves=False,
    ),
)

# Up to so many parameters, the whole Hessian is formed. Above, its largest eigenvalue comes from
# so many Lanczos steps, and its trace from so many vectors of random signs.
EXACT_CURVATURE_UP_TO, LANCZOS_STEPS, TRACE_VECTORS = 512, 32, 32
SAMPLED_DRAWS = 32

# What any model records on request, by the word of `record.also` that asks for it. The functions
# are added in `objectives/measurements.py`.
ON_REQUEST = {
    "curvature": Measurements(
        sharpness=Measurement(
            "sharpness",
            meaning="the largest eigenvalue of the Hessian of L: exact for up to "
            f"{EXACT_CURVATURE_UP_TO} parameters, and else from {LANCZOS_STEPS} Lanczos steps",
        ),
        hessian_trace=Measurement(
            "trace of the Hessian",
            meaning="the sum of the curvatures of L along all weights: exact for up to "
            f"{EXACT_CURVATURE_UP_TO} parameters, and else from {TRACE_VECTORS} random vectors",
        ),
    ),
    "masked": Measurements(
        masked_test_loss=Measurement(
            "masked test loss",
            log_scale=True,
            meaning="the test loss under the noise of that moment",
            limits=NON_NEGATIVE,
        )
    ),
    "sampled": Measurements(
        sampled_test_loss=Measurement(
            "sampled test loss",
            log_scale=True,
            meaning=f"the test loss of the mean prediction over {SAMPLED_DRAWS} fresh draws of the "
            "noise",
            limits=NON_NEGATIVE,
        ),
        sampled_spread=Measurement(
            "sampled spread",
            meaning=f"the predictions' root mean variance over {SAMPLED_DRAWS} fresh draws",
            limits=NON_NEGATIVE,
        ),
    ),
}


def on_request(words: Iterable[str]) -> Measurements:
    """Return the measurements that these words of `record.also` ask for."""
    return Measurements(pair for word in words for pair in ON_REQUEST[word].items())


def dead_fraction(snapshot: Any) -> Tensor:
    """Return the share of units whose output is at most 1% of the units' root mean square."""
    energies = snapshot.training["energies"]
    return (energies <= 1e-4 * energies.mean(-1, keepdim=True)).to(energies.dtype).mean(-1)


def evenness(energies: Tensor) -> Tensor:
    """Return the units' mean size over their root mean square, which is 1 when all are equal.

    `energies` is (..., unit), and holds the squares of the sizes.
    """
    return energies.sqrt().mean(-1) / energies.mean(-1).sqrt()
