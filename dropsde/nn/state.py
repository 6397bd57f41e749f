"""The state of a layer's correlated noise, in six numbers, and the values that follow from them."""

import hashlib
import math
import struct
from collections import deque
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dropsde.nn.clock import FORGOTTEN, levels_at, normals_at
from dropsde.noise.sampler import NoiseSampler
from dropsde.noise.stream import Purpose, Replicas, Stream
from dropsde.registry import NOISES
from dropsde.scenario.noise import Noise

NO_SEED = -1
_AS_WRITTEN, _AS_STORED = struct.Struct("3q3d"), struct.Struct("6q")
_BLOCK_VALUES = 2**20


class Settings(NamedTuple):
    """Correlated noise as numbers. `strength` is sigma if it is Gaussian, and else p."""

    gaussian: bool
    strength: float
    gamma: float

    def noise(self) -> Noise:
        kind = "ou" if self.gaussian else "telegraph"
        keys = {"sigma" if self.gaussian else "p": self.strength, "gamma": self.gamma}
        return NOISES[kind].model_construct(kind=kind, **keys)


class NoiseState(NamedTuple):
    """Correlated noise has gone through a lead-in, and then `clock` correlation times further.

    The lead-in is `lead_steps` steps of the runner's own recursion, under one gamma and strength.
    A layer that steps at each call stays in it until a setting changes, and so keeps the numbers
    that its seed and its saved states have always given. Other layers have none.
    """

    seed: int = NO_SEED
    step: int = -1
    lead_steps: int = 0
    lead_gamma: float = -1.0
    lead_strength: float = 0.0
    clock: float = 0.0

    @classmethod
    def read(cls, stored: Tensor) -> Self:
        state = cls(*_AS_WRITTEN.unpack(_AS_STORED.pack(*map(int, stored.tolist()))))
        # Memory that was never set, as after `to_empty`, may hold any bits.
        return state if 0 <= state.clock < 2**40 else cls(state.seed)

    def tensor(self) -> Tensor:
        """Return it as integers, which `module.half()` leaves as they are."""
        return torch.tensor(_AS_STORED.unpack(_AS_WRITTEN.pack(*self)), device="cpu")

    def advanced(self, settings: Settings) -> Self:
        """Return the state one step later."""
        if self.step < 0:
            return self._replace(step=0, lead_gamma=settings.gamma, lead_strength=settings.strength)
        is_unchanged = (self.lead_gamma, self.lead_strength) == (settings.gamma, settings.strength)
        if is_unchanged and not self.clock:
            return self._replace(step=self.step + 1, lead_steps=self.lead_steps + 1)
        return self._replace(step=self.step + 1, clock=self.clock + min(settings.gamma, FORGOTTEN))

    def branch(self, name: object) -> Self:
        """Return the same point in time of an independent process."""
        digest = hashlib.sha256(f"{self.seed} {name}".encode()).digest()
        return self._replace(seed=int.from_bytes(digest[:8]) >> 1)

    def eta(self, settings: Settings, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the noise of the first `width` units, on the CPU."""
        return _correlated(self, settings, width, dtype).clone()


# Micro-batches and checkpointed passes ask for the same values again.
@lru_cache(maxsize=256)
def _correlated(state: NoiseState, settings: Settings, width: int, dtype: torch.dtype) -> Tensor:
    lead = Settings(settings.gaussian, state.lead_strength, state.lead_gamma)
    led = np.zeros(width)
    if has_lead := lead.strength > 0 and 0 <= lead.gamma < math.inf:
        eta = _after_lead_in(state.seed, lead, state.lead_steps, width, dtype)
        if not state.clock and lead.strength == settings.strength:
            return eta
        led = eta.double().numpy()
    stream = Stream(state.seed, Purpose.INIT)
    if settings.gaussian:
        start = led / lead.strength if has_lead else stream.normal(width)
        values = settings.strength * normals_at(state.clock, start, state.seed)
    else:
        start, p = stream.uniform(width), lead.strength
        if has_lead:
            start = np.where(led < 0, p * start, p + (1 - p) * start)
        kept = settings.strength / (1 - settings.strength)
        values = np.where(levels_at(state.clock, start, state.seed) < settings.strength, -1, kept)
    return torch.from_numpy(values).to(dtype)


def _after_lead_in(
    seed: int, settings: Settings, steps: int, width: int, dtype: torch.dtype
) -> Tensor:
    """Run the recursion from a step that is remembered, or from one that no longer matters."""
    replica = Replicas(seed, [0], dtype, torch.device("cpu"))
    process = NoiseSampler([settings.noise().process], 1, replica, width)
    remembered = _lead_in(seed, settings, width, dtype)
    steps = max(steps, 0) if settings.gamma else 0
    step = int(max(0, steps - FORGOTTEN / settings.gamma)) if settings.gamma else 0
    known = {earlier: eta for earlier, eta in list(remembered) if step <= earlier <= steps}
    step = max(known, default=step)
    eta = known[step].clone() if known else process.draw(step)
    at_once = max(1, _BLOCK_VALUES // width)
    for first in range(step, steps, at_once):
        process.block(eta, first, min(at_once, steps - first))
    remembered.append((steps, eta))
    return eta.flatten()


@lru_cache(maxsize=256)
def _lead_in(
    seed: int, settings: Settings, width: int, dtype: torch.dtype
) -> deque[tuple[int, Tensor]]:
    """Return the store for the last few values of one recursion."""
    return deque(maxlen=4)
