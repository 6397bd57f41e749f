"""Upgrading the saved state of a `NoiseLayer`.

Today's entry, `noise_state`, is also that of 44a2393. The release 2cfe619 stored `_extra_state`
instead: a seed, a count of steps, and the noise's values.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Given a seed, a count of steps and a number of units, it returns the layer's `noise_state` after
# those steps under its present settings, and the noise's values then, unless the noise is fresh.
Replay = Callable[[int | None, int, int], tuple[Tensor, Tensor | None]]


def upgrade_layer_state(state_dict: dict[str, Any], prefix: str, replay: Replay) -> None:
    """Bring the entries of the layer at `prefix` up to date, in place."""
    if not (saved := state_dict.pop(f"{prefix}_extra_state", None)):
        return
    eta = saved["eta"].cpu().float()
    state_dict[f"{prefix}noise_state"], replayed = replay(saved["seed"], saved["step"], len(eta))
    if replayed is not None and not torch.allclose(replayed, eta, rtol=0.02, atol=1e-3):
        warnings.warn(
            "This state was saved by a NoiseLayer with other settings, so the noise goes on from "
            "new values. To keep the old ones, load it under the old settings, and then set p, "
            "sigma or gamma.",
            stacklevel=2,
        )
