"""Noise on finer steps than its own: for sub-steps, and to tell solver error from chance."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from dropsde.noise.laws import GaussianProcess, MaskProcess, drop_chance_of
from dropsde.noise.process import Process
from dropsde.noise.sampler import NoiseSampler
from dropsde.schedules import StepTable


class _Refined(NoiseSampler):
    """A sampler with the settings of a `coarse` one, whose paths it gives on finer steps."""

    def __init__(self, coarse: NoiseSampler) -> None:
        vars(self).update(vars(coarse))
        self._coarse = coarse


class HeldOver(_Refined):
    """Fresh noise, with each value held over all the `pieces` that its step is cut into."""

    def __init__(self, coarse: NoiseSampler, pieces: int) -> None:
        super().__init__(coarse)
        self._pieces = pieces

    def draw(self, step: int = 0, masks: int | None = None) -> Tensor:
        return self._coarse.draw(step // self._pieces, masks)

    def block(self, eta: Tensor | None, step: int, count: int, masks: int | None = None) -> Tensor:
        first, last = step // self._pieces, (step + count - 1) // self._pieces
        path = self._coarse.block(eta, first, last - first + 1, masks)
        whole_steps = torch.arange(step, step + count, device=path.device) // self._pieces
        return path.index_select(2, whole_steps - first)


class Bridged(_Refined):
    """Correlated noise on half steps. Each new value is drawn given its two neighbours, exactly.

    `normals` gives independent standard normals. `eta` stays that of the last whole step.
    """

    def __init__(self, coarse: NoiseSampler, normals: NoiseSampler) -> None:
        super().__init__(coarse)
        self._normals, self._bridge = normals, _BRIDGES[coarse.process_type](coarse)
        by_cell = [partial(self._bridge.table, process) for process in self.processes]
        self._by_step = StepTable(by_cell)

    def block(self, eta: Tensor | None, step: int, count: int, masks: int | None = None) -> Tensor:
        assert eta is not None
        first, last = step // 2, (step + count + 1) // 2
        whole = self._coarse.block(eta, first, last - first, masks)
        eta.copy_(whole[:, :, (step + count) // 2 - first, :, : self.width])
        normals = self._normals.block(None, first, last - first, masks)
        path = whole.new_empty((*whole.shape[:2], 2 * whole.shape[2] - 1, *whole.shape[3:]))
        path[:, :, ::2] = whole
        # As (number, cell, 1, step, 1, 1), whose rows broadcast against a block.
        table = whole.new_tensor(self._by_step(first, last - first)).permute(1, 2, 0)
        ends = whole[:, :, :-1], whole[:, :, 1:]
        self._bridge.fill(path[:, :, 1::2], *ends, normals, table[:, :, None, :, None, None])
        return path[:, :, step % 2 :][:, :, : count + 1].contiguous()


class _GaussianBridge:
    """The middle of an OU step is Gaussian, about a multiple of the sum of the two ends.

    Under a schedule for gamma, each half of the step gets half of the step's decay.
    """

    def __init__(self, coarse: NoiseSampler) -> None:
        self._dt = coarse.dt

    def table(self, process: Process, steps: np.ndarray) -> np.ndarray:
        """Return that multiple and the standard deviation, as (step, 2)."""
        half = process.decay(steps, self._dt) / 2
        weight = np.exp(-half) / (1 + np.exp(-2 * half))
        return np.stack([weight, np.sqrt(process.peak_variance * np.tanh(half))], axis=1)

    def fill(
        self, middle: Tensor, before: Tensor, after: Tensor, normals: Tensor, table: Tensor
    ) -> None:
        weight, deviation = table
        torch.add(before, after, out=middle).mul_(weight).addcmul_(normals, deviation)


class _MaskBridge:
    """The middle of a mask's step is dropped with a chance that depends on which ends are."""

    def __init__(self, coarse: NoiseSampler) -> None:
        self._dt, self._unit = coarse.dt, coarse.unit

    def table(self, process: Process, steps: np.ndarray) -> np.ndarray:
        """Return (step, 5): the normals below which the middle is dropped, and a kept unit's value.

        The first four are for the ends (kept, kept), (kept, dropped), (dropped, kept) and
        (dropped, dropped).
        """
        rho, kept = np.exp(-process.decay(steps, self._dt) / 2), process.drawn_variance(steps + 0.5)
        first, last = (drop_chance_of(process.drawn_variance(steps + end)) for end in (0, 1))
        p = drop_chance_of(kept)
        # As (step, state before, state after, state in the middle).
        ways = _chances(rho, first, p)[:, :, None] * _chances(rho, p, last).swapaxes(1, 2)[:, None]
        dropped = ways[..., 1] / ways.sum(-1).clip(1e-300)
        thresholds = torch.special.ndtri(torch.tensor(dropped)).numpy()
        return np.column_stack([thresholds.reshape(-1, 4), kept])

    def fill(
        self, middle: Tensor, before: Tensor, after: Tensor, normals: Tensor, table: Tensor
    ) -> None:
        if_neither, if_after, if_before, if_both, kept = table
        threshold = torch.where(
            before < 0,
            torch.where(after < 0, if_both, if_before),
            torch.where(after < 0, if_after, if_neither),
        )
        middle.copy_(torch.where(normals < threshold, -1, kept) / self._unit)


def _chances(rho: np.ndarray, p: np.ndarray, next_p: np.ndarray) -> np.ndarray:
    """Return a mask's chances between the states 0 (kept) and 1 (dropped), as (step, from, to)."""
    if_kept = (next_p - p).clip(0) / (1 - p)
    if_dropped = np.minimum(next_p, p) / p.clip(1e-300)
    dropped = ((1 - rho) * next_p + rho * np.array([if_kept, if_dropped])).T
    return np.stack([1 - dropped, dropped], axis=-1)


# The correlated processes whose steps can be halved. Fresh noise of any law can be held over.
_BRIDGES: dict[type[Process], type[_GaussianBridge | _MaskBridge]] = {
    GaussianProcess: _GaussianBridge,
    MaskProcess: _MaskBridge,
}


def can_halve(process: Process) -> bool:
    """Return whether a path of this process can be refined to half steps."""
    return not process.correlated or type(process) in _BRIDGES
