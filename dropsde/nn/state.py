"""The state of a layer's correlated noise, in six numbers, and the values that follow from it.

A layer stores no values, only a seed and a clock. The clock counts correlation times: each step
adds gamma to it. The values are a function of the seed, the clock and the unit's number, and are
computed without the steps that lead there. So a layer need not know how many units it has, and
gamma may change at any step.
"""

import hashlib
import math
import struct
from collections import deque
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from dropsde.noise.philox import fill_words, in_groups, philox, words_to_normals
from dropsde.noise.sampler import NoiseSampler
from dropsde.noise.stream import Purpose, Replicas, Stream, at_site
from dropsde.registry import NOISES
from dropsde.scenario.noise import Noise
from dropsde.simd.kernel import kernel

NO_SEED = -1
# A state is three integers and three floats, and a tensor holds its bits as six integers.
_AS_WRITTEN, _AS_STORED = struct.Struct("3q3d"), struct.Struct("6q")
_BLOCK_VALUES = 2**20
# The host's copy of each state that lies on a GPU, with that tensor's address and version then.
_HOST_COPIES = WeakTensorKeyDictionary()


class NoiseParameters(NamedTuple):
    """Correlated noise as plain numbers. `strength` is sigma if it is Gaussian, and else p."""

    gaussian: bool
    strength: float
    gamma: float

    def noise(self) -> Noise:
        kind = "ou" if self.gaussian else "telegraph"
        keys = {"sigma" if self.gaussian else "p": self.strength, "gamma": self.gamma}
        return NOISES[kind].model_construct(kind=kind, **keys)


class NoiseState(NamedTuple):
    """The point in time that a layer's correlated noise has reached.

    The noise first goes through a lead-in: `lead_steps` steps of the runner's own recursion, under
    one gamma and strength. Then it goes `clock` correlation times further. A layer that steps at
    each call stays in the lead-in until a setting changes, so its seed gives the numbers of that
    recursion. A replaced dropout has no lead-in.
    """

    seed: int = NO_SEED
    step: int = -1
    lead_steps: int = 0
    lead_gamma: float = -1.0
    lead_strength: float = 0.0
    clock: float = 0.0

    @classmethod
    def read(cls, stored: Tensor) -> Self:
        """Return the state from the six integers that `tensor` gave."""
        state = cls(*_AS_WRITTEN.unpack(_AS_STORED.pack(*map(int, _integers_in(stored)))))
        # Memory that was never set, as after `to_empty`, may hold any bits.
        return state if 0 <= state.clock < 2**40 else cls(state.seed)

    def tensor(self) -> Tensor:
        """Return the state's bits as six integers, which `module.half()` leaves as they are."""
        return torch.tensor(_AS_STORED.unpack(_AS_WRITTEN.pack(*self)), device="cpu")

    def write(self, stored: Tensor) -> None:
        """Put the state into a tensor. A GPU gets single numbers, for which no host has to wait."""
        if stored.is_cpu or stored.is_inference():
            stored.copy_(self.tensor())
            return
        integers = self.tensor().tolist()
        for position, before in enumerate(_integers_in(stored)):
            if integers[position] != before:
                stored[position].fill_(integers[position])
        _HOST_COPIES[stored] = (stored.data_ptr(), stored._version), integers

    @property
    def has_lead_in(self) -> bool:
        return self.lead_strength > 0 and 0 <= self.lead_gamma < math.inf

    def advanced(self, parameters: NoiseParameters) -> Self:
        """Return the state one step later."""
        if self.step < 0:
            return self._replace(
                step=0, lead_gamma=parameters.gamma, lead_strength=parameters.strength
            )
        is_unchanged = (self.lead_gamma, self.lead_strength) == (
            parameters.gamma,
            parameters.strength,
        )
        if is_unchanged and not self.clock:
            return self._replace(step=self.step + 1, lead_steps=self.lead_steps + 1)
        return self._replace(
            step=self.step + 1, clock=self.clock + min(parameters.gamma, FORGOTTEN)
        )

    def branch(self, name: object) -> Self:
        """Return the same point in time of an independent process."""
        digest = hashlib.sha256(f"{self.seed} {name}".encode()).digest()
        return self._replace(seed=int.from_bytes(digest[:8]) >> 1)

    def eta(
        self, parameters: NoiseParameters, width: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Return the noise of the first `width` units, as (unit,) on the CPU."""
        return _correlated(self, parameters, width, dtype).clone()


def _integers_in(stored: Tensor) -> list[int]:
    """Return a tensor's values. A GPU is asked only if something else has changed them."""
    if stored.is_cpu or stored.is_inference():
        return stored.tolist()
    stamp = stored.data_ptr(), stored._version
    if _HOST_COPIES.get(stored, [None])[0] != stamp:
        _HOST_COPIES[stored] = stamp, stored.tolist()
    return _HOST_COPIES[stored][1]


# Micro-batches and checkpointed passes ask for the same values again.
@lru_cache(maxsize=256)
def _correlated(
    state: NoiseState, parameters: NoiseParameters, width: int, dtype: torch.dtype
) -> Tensor:
    """Compute eta: run the lead-in, if there is one, and go on from there to the clock."""
    lead = NoiseParameters(parameters.gaussian, state.lead_strength, state.lead_gamma)
    after_lead = np.zeros(width)
    if has_lead := state.has_lead_in:
        eta = _after_lead_in(state.seed, lead, state.lead_steps, width, dtype)
        if not state.clock and lead.strength == parameters.strength:
            return eta
        after_lead = eta.double().numpy()
    stream = Stream(state.seed, Purpose.INIT)
    if parameters.gaussian:
        start = after_lead / lead.strength if has_lead else stream.normal(width)
        values = parameters.strength * normals_at(state.clock, start, state.seed)
    else:
        start, p = stream.uniform(width), lead.strength
        if has_lead:
            start = np.where(after_lead < 0, p * start, p + (1 - p) * start)
        kept = parameters.strength / (1 - parameters.strength)
        values = np.where(levels_at(state.clock, start, state.seed) < parameters.strength, -1, kept)
    return torch.from_numpy(values).to(dtype)


def _after_lead_in(
    seed: int, parameters: NoiseParameters, steps: int, width: int, dtype: torch.dtype
) -> Tensor:
    """Return eta, (unit,), after so many steps of the runner's recursion.

    It starts from a step that is remembered, or from one so early that its values are forgotten.
    """
    replica = Replicas(seed, [0], dtype, torch.device("cpu"))
    process = NoiseSampler([parameters.noise().process], 1, replica, width)
    remembered = _recent_lead_ins(seed, parameters, width, dtype)
    steps = max(steps, 0) if parameters.gamma else 0
    step = int(max(0, steps - FORGOTTEN / parameters.gamma)) if parameters.gamma else 0
    known = {earlier: eta for earlier, eta in list(remembered) if step <= earlier <= steps}
    step = max(known, default=step)
    eta = known[step].clone() if known else process.draw(step)
    at_once = max(1, _BLOCK_VALUES // width)
    for first in range(step, steps, at_once):
        process.block(eta, first, min(at_once, steps - first))
    remembered.append((steps, eta))
    return eta.flatten()


@lru_cache(maxsize=256)
def _recent_lead_ins(
    seed: int, parameters: NoiseParameters, width: int, dtype: torch.dtype
) -> deque[tuple[int, Tensor]]:
    """Return the store for the last few values of one recursion."""
    return deque(maxlen=4)


# Values that lie this far apart are independent, to the last bit.
FORGOTTEN = 64.0
# Halving that span so often resolves 2e-10 correlation times.
HALVINGS = 38
CLOCK_PURPOSE = at_site(Purpose.NOISE, 1)


def normals_at(clock: float, start: np.ndarray, seed: int) -> np.ndarray:
    """Return Ornstein-Uhlenbeck processes of variance 1 that were `start` at the clock 0."""
    size = in_groups(len(start))
    ends = np.zeros((3, size))
    ends[0, : len(start)] = start
    _bisect(clock, seed, np.empty(size, np.int32), *ends)
    return ends[0, : len(start)]


def levels_at(clock: float, start: np.ndarray, seed: int) -> np.ndarray:
    """Return uniform numbers that were `start` at the clock 0, and are each redrawn at the rate 1.

    A unit is dropped while its level is below p, which makes a telegraph process for every p.
    """
    levels = start.copy()
    _last_redrawn(clock, seed, levels)
    return levels


@kernel
def _bisect(
    clock: float,
    seed: int,
    words: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    normals: np.ndarray,
) -> None:
    """Put the processes' values at the clock into `left`, by Lévy's construction.

    It draws the middle of a span given its two ends, keeps the half that holds the clock, and
    repeats. `words`, `right` and `normals` are working space.
    """
    span, rest = int(clock // FORGOTTEN), clock % FORGOTTEN
    if span:
        fill_words(words, seed, CLOCK_PURPOSE, span, 0, 0)
        words_to_normals(words, left)
    fill_words(words, seed, CLOCK_PURPOSE, span + 1, 0, 0)
    words_to_normals(words, right)
    half, node = FORGOTTEN, 1
    for _ in range(HALVINGS):
        half /= 2
        fill_words(words, seed, CLOCK_PURPOSE, span, node, 0)
        words_to_normals(words, normals)
        pull, spread = 0.5 / math.cosh(half), math.sqrt(math.tanh(half))
        is_later = rest >= half
        moved = left if is_later else right
        for unit in range(left.size):
            moved[unit] = pull * (left[unit] + right[unit]) + spread * normals[unit]
        rest, node = rest - half * is_later, 2 * node + is_later


@kernel
def _last_redrawn(clock: float, seed: int, levels: np.ndarray) -> None:
    """Replace each level by its last redraw before the clock, if it has had one.

    Each whole correlation time has Poisson redraws of its own, which are walked from last to first.
    """
    for unit in range(levels.size):
        span, number, time = int(clock), 0, 1.0
        while span >= 0:
            gap, level, _, _ = philox(unit, number, span, CLOCK_PURPOSE + (span >> 32) * 256, seed)
            time += math.log((gap + 0.5) * 2.0**-32)
            number += 1
            if time <= 0:
                span, number, time = span - 1, 0, 1.0
            elif time <= clock - span:
                levels[unit] = (level + 0.5) * 2.0**-32
                break
