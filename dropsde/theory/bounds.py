"""Generalization bounds, each with how far it can be trusted.

`regularizer` is always R, without the noise's variance, and `examples` is the size of the training
set. A bound holds with the probability 1 - `delta`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dropsde.errors import InputError

Standing = Literal["valid", "up to constants", "as stated, known to fail"]


@dataclass(frozen=True)
class Bound:
    """A bound as a sum of named `terms`, and whether it is proven.

    `hypotheses` says of each whether it holds for the run, or None where that cannot be told.
    """

    name: str
    standing: Standing
    terms: dict[str, float]
    hypotheses: dict[str, bool | None]

    @property
    def value(self) -> float:
        """The sum of the terms, with any unknown constants taken as 1."""
        return sum(self.terms.values())


def completion_bound(
    *,
    regularizer: float,
    width: int,
    examples: int,
    shape: tuple[int, int],
    largest_row_norm: float,
    least_frequency: float,
    target_norm: float | None = None,
    delta: float = 0.05,
) -> Bound:
    """Bound the generalization gap of matrix completion with dropout.

    This is Theorem 1 of Arora, Bartlett, Mianjy and Srebro, with the constants that its proof
    gives. `shape` is the matrix's, `least_frequency` is the least probability p_i q_j of an entry,
    and `target_norm` is the target's spectral norm.
    """
    numbers = regularizer, width, examples, largest_row_norm, least_frequency, target_norm, delta
    if np.shape(shape) != (2,) or any(np.ndim(number) for number in numbers):  # type: ignore[arg-type]
        raise InputError("give shape as (rows, columns), and one number for each other argument.")
    longer, scale = max(shape), 1 + largest_row_norm**2
    capacity = 2 * width * regularizer * longer * math.log(longer)
    needed_frequency = math.log(longer) / (examples * math.sqrt(math.prod(shape)))
    return Bound(
        "Theorem 1",
        "up to constants",
        {
            "complexity": scale * math.sqrt(capacity / examples),
            "confidence": scale**2 * _confidence(examples, delta),
        },
        {
            "the target's spectral norm is at most 1": None
            if target_norm is None
            else target_norm <= 1 + 1e-6,
            "every entry is sampled often enough": least_frequency >= needed_frequency,
        },
    )


def _confidence(examples: int, delta: float) -> float:
    """Return Hoeffding's term, sqrt(log(2 / delta) / 2n)."""
    return math.sqrt(math.log(2 / delta) / (2 * examples))


def rademacher_as_stated(*, regularizer: float, width: int, examples: int, outputs: int) -> Bound:
    """Bound a network's Rademacher complexity as Lemma 1 of the same paper does.

    The lemma is known to fail, since its proof swaps a supremum and an expectation.
    """
    terms = {"complexity": math.sqrt(width * regularizer / examples)}
    return Bound(
        "Lemma 1", "as stated, known to fail", terms, {"there is one output": outputs == 1}
    )


def network_bound(
    *,
    regularizer: float,
    width: int,
    examples: int,
    outputs: int,
    largest_label: float,
    delta: float = 0.05,
) -> Bound:
    """Bound a network's generalization gap by Theorem 2 of that paper, which rests on Lemma 1."""
    capacity = 2 * regularizer * width
    scale = 1 + math.sqrt(capacity)
    return Bound(
        "Theorem 2",
        "as stated, known to fail",
        {
            "complexity": scale * math.sqrt(capacity / examples),
            "confidence": scale**2 * _confidence(examples, delta),
        },
        {"there is one output": outputs == 1, "labels lie in [-1, 1]": largest_label <= 1},
    )


def two_layer_bound(
    *,
    amplitude_sum: float,
    whitened_input_norm: float,
    examples: int,
    largest_label: float,
    symmetric_inputs: bool | None,
    delta: float = 0.05,
) -> Bound:
    """Bound the gap of a two-layer ReLU network with no biases and one output, clipped to [-1, 1].

    `amplitude_sum` is the sum of the units' root mean square outputs. `whitened_input_norm` is the
    root of sum_i x_i' C^+ x_i, where C is the inputs' second moment.
    """
    complexity = 16 * math.sqrt(2) * amplitude_sum * whitened_input_norm / examples
    return Bound(
        "Two-layer ReLU",
        "valid",
        {"complexity": complexity, "confidence": 12 * _confidence(examples, delta)},
        {
            "labels lie in [-1, 1]": largest_label <= 1,
            "the inputs are symmetric": symmetric_inputs,
            "the level was fixed before training": False,
        },
    )


def relu_network_bounds(
    measured: Mapping[str, Any],
    width: int,
    outputs: int,
    largest_label: float,
    symmetric_inputs: bool | None,
) -> list[Bound]:
    """Return the bounds that apply to a ReLU network, from one path's final measurements.

    The two-layer bound is among them only if `whitened_input_norm` was measured.
    """
    examples = round(measured["examples"])
    shared = {
        "regularizer": measured["regularizer"],
        "width": width,
        "examples": examples,
        "outputs": outputs,
    }
    bounds = [rademacher_as_stated(**shared), network_bound(**shared, largest_label=largest_label)]
    if math.isfinite(measured.get("whitened_input_norm", math.nan)):
        norms = {name: measured[name] for name in ("amplitude_sum", "whitened_input_norm")}
        bounds.append(
            two_layer_bound(
                **norms,
                examples=examples,
                largest_label=largest_label,
                symmetric_inputs=symmetric_inputs,
            )
        )
    return bounds
