"""How one step's gradient is put together from passes under independent copies of the noise.

Let g(eta) be the gradient on the step's examples. Its mean over eta holds the noise's *penalty*,
which is its explicit effect. Its scatter about that mean is the *jitter*, or the implicit effect.

    k draws:      the mean of g(eta_1) ... g(eta_k)        the penalty, and 1 / k of the jitter
    jitter only:  g(0) + (g(eta_1) - g(eta_2)) / sqrt(2)   the jitter, and none of the penalty

Each eta_i is a copy of the whole process, with the same law and memory and a state of its own. The
first is the one that a plain run has.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Passes:
    """The passes of one step. With `jitter_only`, each of its two terms is a mean of `draws`."""

    draws: int = 1
    jitter_only: bool = False

    @property
    def copies(self) -> int:
        """The number of independent copies of each noise that a run carries."""
        return self.draws * (2 if self.jitter_only else 1)

    def combine(self, gradient_under: Callable[[int | None], Tensor]) -> Tensor:
        """Return the step's gradient, given that under a copy's number, or under None for eta = 0.

        The first pass is the one that may update running statistics.
        """

        def mean_from(first: int) -> Tensor:
            total = gradient_under(first)
            for copy in range(first + 1, first + self.draws):
                total = total + gradient_under(copy)
            return total / self.draws if self.draws > 1 else total

        if not self.jitter_only:
            return mean_from(0)
        return gradient_under(None) + (mean_from(0) - mean_from(self.draws)) / math.sqrt(2)
