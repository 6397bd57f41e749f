"""Estimating the regularizer R where it has no closed form.

R is half the trace of the loss's Hessian in eta. Half the second derivative along a vector of
random signs has the mean R, as in Hutchinson's estimator. Successive vectors differ by the rows of
a Hadamard matrix, so with as many vectors as the noise has values, their mean is the exact trace.
The signs are fixed, so that they add no scatter from one snapshot to the next.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dropsde.noise.stream import Purpose
from dropsde.objectives.base import Objective, main_sites

# The step, in units of eta, of a finite difference in the noise.
NUDGE = 0.01
_MOST_VECTORS, _MOST_SIGNS = 16, 2**21
# Vectors times examples. Each example has signs of its own, so many examples need few vectors.
_EVALUATIONS, _LEAST_EVALUATIONS = 4096, 64
# The entries of dropouts that all evaluations together may pass through.
_MOST_ENTRIES = 2**23
_EXAMPLES_WITH_SHARED_SIGNS = 512


class TraceEstimator:
    """The vectors of signs along which an objective's R is estimated, and the examples to use.

    `rows` is (replica, example). If it is left out and there are too many examples to use them
    all, the estimator makes a fixed random choice.
    """

    def __init__(self, objective: Objective, rows: Tensor | None = None) -> None:
        sites, replicas, examples = main_sites(objective), objective.replicas, objective.examples
        values = max(1, sum(site.place.width for site in sites))
        shared = [not examples or site.place.role == "weights" for site in sites]
        most = _EXAMPLES_WITH_SHARED_SIGNS if any(shared) else max(8, _MOST_SIGNS // values)
        # At a module's dropouts, a few values may act on the many entries of a long sequence.
        entries = max(1, sum(math.prod(site.place.entries) for site in sites))
        evaluations = min(_EVALUATIONS, max(_LEAST_EVALUATIONS, _MOST_ENTRIES // entries))
        count = min(examples or 1, most, evaluations) if rows is None else rows.shape[1]
        if rows is None and examples and count < examples:
            chosen = [
                stream.permutation(examples)[:count] for stream in replicas.streams(Purpose.SIGNS)
            ]
            rows = torch.as_tensor(np.sort(chosen), device=replicas.device).long()
        self.rows, self._replicas = rows, replicas
        affordable = _MOST_VECTORS if any(shared) else min(_MOST_VECTORS, evaluations // count or 1)
        # A power of two, for which the rows of the Hadamard matrix are balanced.
        self._vectors = min(1 << (values - 1).bit_length(), 1 << affordable.bit_length() - 1)
        self._signs = []
        for site, is_shared in zip(sites, shared, strict=True):
            shape = 1 if is_shared else count, site.place.width
            streams = replicas.streams(Purpose.SIGNS, site.number)
            signs = np.stack([stream.signs(math.prod(shape)).reshape(shape) for stream in streams])
            self._signs.append(torch.as_tensor(signs, device=replicas.device))

    def estimate(self, weights: Tensor, curvature: Callable[[list[Tensor]], Tensor]) -> Tensor:
        """Return R (cell, replica), given half the loss's second derivative along any eta."""
        if not self._signs:
            return weights.new_zeros(weights.shape[:2])
        curvatures = [
            curvature([signs.expand(len(weights), -1, -1, -1) for signs in self._vector(number)])
            for number in range(self._vectors)
        ]
        return torch.stack(curvatures).double().mean(0)

    def _vector(self, number: int) -> list[Tensor]:
        """Return one vector of signs, as a tensor (replica, example or 1, value) for each site."""
        first, eta = 0, []
        for signs in self._signs:
            eta.append(signs * self._replicas.tensor(hadamard_row(number, first, signs.shape[-1])))
            first += signs.shape[-1]
        return eta


def curvature_by_differences(loss: Callable[[list[Tensor]], Tensor], eta: list[Tensor]) -> Tensor:
    """Return half the second derivative of `loss` at zero, along `eta`, by a central difference."""
    ahead, here, behind = (loss([k * NUDGE * values for values in eta]) for k in (1, 0, -1))
    return (ahead + behind - 2 * here) / (2 * NUDGE**2)


def hadamard_row(number: int, first: int, count: int) -> np.ndarray:
    """Return `count` entries of a row of Sylvester's Hadamard matrix, from the column `first`."""
    return (-1.0) ** np.bitwise_count(np.arange(first, first + count) & number)
