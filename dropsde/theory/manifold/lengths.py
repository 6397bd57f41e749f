"""Whether the weights and eta have the lengths that a user's loss(w, eta) is written for.

A plain function does not state those lengths, and torch stretches a single entry to fit any
length. One variance for a loss with two noises would so give the path of one shared noise.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dropsde.errors import InputError

# Longer arguments are tried up to this many more entries, or as many as there are weights.
_LEAST_REACH = 1024


def check_lengths(
    loss: Callable[[Tensor, Tensor], Tensor], start: np.ndarray, components: int
) -> None:
    """Refuse lengths at which the loss fails, or which it takes only by broadcasting."""
    weights, random = len(start), np.random.default_rng(0)
    reach = max(_LEAST_REACH, weights)
    w = torch.from_numpy(np.append(start, random.random(reach)))
    eta = torch.from_numpy(random.random(components + reach) / 10)
    given = f"{weights} weights and an eta of length {components}, one entry for each variance"
    try:
        with torch.no_grad():
            loss(w[:weights].clone(), eta[:components].clone())
    except (IndexError, RuntimeError, ValueError) as error:
        first_line = str(error).partition("\n")[0]
        raise InputError(f"the loss fails on {given} ({first_line}).") from error

    def of_eta(length: int) -> Tensor:
        return loss(w[:weights].clone(), eta[:length].clone())

    def of_weights(length: int) -> Tensor:
        return loss(w[:length].clone(), eta[:components].clone())

    for name, value_at, length in ("eta", of_eta, components), ("w", of_weights, weights):
        if full_length := _full_length(value_at, length, reach):
            raise InputError(
                f"the loss got {given}, but it takes {full_length} entries of {name} and would "
                f"repeat one of them. Give {full_length}. If one entry is meant to be shared, "
                f"pick it by its index, as in {name}[0]."
            )


@torch.no_grad()
def _full_length(value_at: Callable[[int], Tensor], length: int, reach: int) -> int | None:
    """Return the greater length that a loss is written for, if there is one.

    A loss that broadcasts has exactly one other value at greater lengths. One that picks its
    entries has no other value, and one that suits any length has many.
    """

    def tried(length: int) -> str | None:
        try:
            # As text, so that NaN equals itself and the order of a sum makes no difference.
            return f"{value_at(length).item():.10g}"
        except Exception:  # A loss may reject a length in any way.
            return None

    value, first_lengths = tried(length), dict[str, int]()
    for longer in range(length + 1, length + reach + 1):
        if (other := tried(longer)) is not None:
            first_lengths.setdefault(other, longer)
            if other == value or len(first_lengths) > 1:
                return None
    return next(iter(first_lengths.values()), None)
