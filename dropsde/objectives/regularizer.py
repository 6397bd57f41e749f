"""Estimating R where it has no closed form.

Half the loss's second derivative along random signs of eta has the mean R. The signs of successive
probes differ by the rows of a Hadamard matrix, so with as many probes as the noise has values,
their mean is the exact trace. The signs are fixed, so that they add no scatter from one snapshot
to the next.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dropsde.noise.stream import Purpose

if TYPE_CHECKING:
    from dropsde.objectives.base import Objective

NUDGE = 0.01
_MOST_PROBES, _MOST_SIGNS = 16, 2**21
# Probes times examples. Each example has signs of its own, so many examples need few probes.
_EVALUATIONS, _LEAST_EVALUATIONS = 4096, 64
# The entries of dropouts that all evaluations together may pass through.
_MOST_ENTRIES = 2**23
_EXAMPLES_WITH_SHARED_SIGNS = 512


class Probes:
    """The signs, and the examples to probe: `rows`, or else a fixed random choice."""

    def __init__(self, objective: "Objective", rows: Tensor | None = None) -> None:
        self._objective = objective
        sites, replicas, examples = objective.own_sites, objective.replicas, objective.examples
        values = max(1, sum(site.place.width for site in sites))
        shared = [not examples or site.place.role == "weights" for site in sites]
        most = _EXAMPLES_WITH_SHARED_SIGNS if any(shared) else max(8, _MOST_SIGNS // values)
        # At a module's dropouts, a few values may act on the many entries of a long sequence.
        entries = max(1, sum(math.prod(site.place.entries) for site in sites))
        evaluations = min(_EVALUATIONS, max(_LEAST_EVALUATIONS, _MOST_ENTRIES // entries))
        count = min(examples or 1, most, evaluations) if rows is None else rows.shape[1]
        if rows is None and examples and count < examples:
            chosen = [
                each.permutation(examples)[:count] for each in replicas.streams(Purpose.SIGNS)
            ]
            rows = torch.as_tensor(np.sort(chosen), device=replicas.device).long()
        self._rows = rows
        affordable = _MOST_PROBES if any(shared) else min(_MOST_PROBES, evaluations // count or 1)
        self._count = min(1 << (values - 1).bit_length(), 1 << affordable.bit_length() - 1)
        self._signs = []
        for site, is_shared in zip(sites, shared, strict=True):
            shape = 1 if is_shared else count, site.place.width
            streams = replicas.streams(Purpose.SIGNS, site.number)
            signs = np.stack([each.signs(shape[0] * shape[1]).reshape(shape) for each in streams])
            self._signs.append(torch.as_tensor(signs, device=replicas.device))

    def estimate(self, weights: Tensor, buffers: dict[str, Tensor] | None) -> Tensor:
        if not self._signs:
            return weights.new_zeros(weights.shape[:2])
        curvatures = []
        for number in range(self._count):
            eta = [each.expand(len(weights), -1, -1, -1) for each in self._probe(number)]
            curvatures.append(self._objective.curvature_along(weights, eta, self._rows, buffers))
        return torch.stack(curvatures).double().mean(0)

    def _probe(self, number: int) -> list[Tensor]:
        tensor, first, eta = self._objective.replicas.tensor, 0, []
        for signs in self._signs:
            eta.append(signs * tensor(hadamard_row(number, first, signs.shape[-1])))
            first += signs.shape[-1]
        return eta


def hadamard_row(number: int, first: int, count: int) -> np.ndarray:
    """Return `count` entries of a row of Sylvester's Hadamard matrix, from the column `first`."""
    return (-1.0) ** np.bitwise_count(np.arange(first, first + count) & number)
