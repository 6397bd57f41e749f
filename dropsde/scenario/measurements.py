"""What a run records. A measurement is a name, a label, its dimensions and its function.

The functions use only the methods of tensors, so that reading a scenario loads no torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from dropsde.objectives.measurements import Snapshot

    Function = Callable[[Snapshot], Tensor | None]


# The least and the greatest value that a quantity can have.
Limits = tuple[float, float]
UNBOUNDED, NON_NEGATIVE, SHARE = (-math.inf, math.inf), (0.0, math.inf), (0.0, 1.0)


def _nothing(at: Snapshot) -> None:
    return None


@dataclass(frozen=True)
class Measurement:
    """One variable of the results.

    `compute` returns a tensor of (cell, replica, *dims), or None where the variable does not
    apply. A variable that does not evolve is stored once for each path, at its end. `meaning`
    explains one that leads the answer, and completes the sentence "The <label> is ...". `when_low`
    says the same without the term: ("the weights", "equal") means that a lower value makes the
    weights, a plural, more equal. No interval reaches beyond the `limits`.
    """

    label: str
    compute: Function = _nothing
    dims: tuple[str, ...] = ()
    log_scale: bool = False
    evolves: bool = True
    meaning: str = ""
    when_low: tuple[str, str] | None = None
    limits: Limits = UNBOUNDED

    def described(self) -> Measurement:
        """Return it without its function, for those who only lay out or label its values."""
        return replace(self, compute=_nothing)


class Measurements(dict[str, Measurement]):
    """A model's measurements by name, in the order in which the results list them."""

    def add(self, label: str, *dims: str, **traits: Any) -> Callable[[Function], Function]:
        """Return a decorator that adds a function as the measurement of the same name."""

        def decorate(function: Function) -> Function:
            self[function.__name__] = Measurement(label, function, dims, **traits)
            return function

        return decorate


def _fitted(name: str) -> Function:
    return lambda at: at.training.get(name)


def _held_out(name: str) -> Function:
    return lambda at: at.held_out.get(name)


COMMON = Measurements(
    loss=Measurement("loss $L$", _fitted("loss"), log_scale=True, limits=NON_NEGATIVE),
    noisy_loss=Measurement(
        r"noisy loss $L(w, \eta)$", _fitted("noisy_loss"), log_scale=True, limits=NON_NEGATIVE
    ),
    test_loss=Measurement(
        "test loss",
        _held_out("loss"),
        log_scale=True,
        meaning="the loss on examples that training never saw, with the noise switched off",
        limits=NON_NEGATIVE,
    ),
    regularizer=Measurement("regularizer $R$", lambda at: at.regularizer, limits=NON_NEGATIVE),
    # The runner fills in these two, and a prediction the third.
    penalty=Measurement("penalty $vR$", limits=NON_NEGATIVE),
    diverged=Measurement("diverged", evolves=False),
    flagged=Measurement("outside the prediction's range", evolves=False),
)


@COMMON.add("position in weight space", "coordinate")
def position(at: Snapshot) -> Tensor | None:
    return at.model.position(at.weights) if "coordinate" in at.objective.extents else None


@COMMON.add("final weights", "parameter", evolves=False)
def parameters(at: Snapshot) -> Tensor | None:
    return at.weights if "parameter" in at.objective.extents else None


@COMMON.add("training examples", evolves=False)
def examples(at: Snapshot) -> Tensor | None:
    return at.objective.examples and at.for_all(at.objective.examples)


# What every model that is trained on a data set has.
ON_DATA = Measurements(
    COMMON,
    accuracy=Measurement("training accuracy", _fitted("accuracy"), limits=SHARE),
    test_accuracy=Measurement("test accuracy", _held_out("accuracy"), limits=SHARE),
)


@ON_DATA.add("test minus training loss")
def gap(at: Snapshot) -> Tensor | None:
    return at.held_out["loss"] - at.training["loss"] if at.held_out else None


@ON_DATA.add("final buffers", "buffer", evolves=False)
def buffers(at: Snapshot) -> Tensor | None:
    return at.model.pack_buffers(at.buffers) if "buffer" in at.objective.extents else None


@ON_DATA.add("mean and deviation of the inputs", "moment", "input", evolves=False)
def input_scaling(at: Snapshot) -> Tensor | None:
    """Stored with the weights, because a network is of no use without its inputs' scale."""
    if "input" not in at.objective.extents:
        return None
    return at.objective.sample.train.scaling.flatten(2).expand(len(at.weights), -1, -1, -1)


def dead_fraction(at: Snapshot) -> Tensor:
    """Return the share of units whose output is at most 1% of the units' root mean square."""
    energies = at.training["energies"]
    return (energies <= 1e-4 * energies.mean(-1, keepdim=True)).to(energies.dtype).mean(-1)


def evenness(energies: Tensor) -> Tensor:
    """Return the units' mean size over their root mean square, which is 1 when all are equal."""
    return energies.sqrt().mean(-1) / energies.mean(-1).sqrt()
