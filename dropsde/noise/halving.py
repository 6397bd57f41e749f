"""Noise on finer steps than its own: for sub-steps, and to tell solver error from chance."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from dropsde.noise.laws import GaussianProcess, MaskProcess
from dropsde.noise.process import Process
from dropsde.noise.sampler import NoiseSampler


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

    def block(self, eta: Tensor | None, step: int, count: int, masks: int | None = None) -> Tensor:
        assert eta is not None
        first, last = step // 2, (step + count + 1) // 2
        whole = self._coarse.block(eta, first, last - first, masks)
        eta.copy_(whole[:, :, (step + count) // 2 - first, :, : self.width])
        normals = self._normals.block(None, first, last - first, masks)
        path = whole.new_empty((*whole.shape[:2], 2 * whole.shape[2] - 1, *whole.shape[3:]))
        path[:, :, ::2] = whole
        self._bridge.fill(path[:, :, 1::2], whole[:, :, :-1], whole[:, :, 1:], normals)
        return path[:, :, step % 2 :][:, :, : count + 1].contiguous()


class _GaussianBridge:
    """The middle of an OU step is Gaussian, about a multiple of the sum of the two ends."""

    def __init__(self, coarse: NoiseSampler) -> None:
        rows = []
        for process in coarse.processes:
            half = process.decay_rate * coarse.dt / 2
            weight = np.exp(-half) / (1 + np.exp(-2 * half))
            rows.append((weight, np.sqrt(process.peak_variance * np.tanh(half))))
        self._table = np.array(rows).T

    def fill(self, middle: Tensor, before: Tensor, after: Tensor, normals: Tensor) -> None:
        weight, deviation = _by_cell(self._table, middle)
        torch.add(before, after, out=middle).mul_(weight).addcmul_(normals, deviation)


class _MaskBridge:
    """The middle of a mask's step is dropped with a chance that depends on how many ends are."""

    def __init__(self, coarse: NoiseSampler) -> None:
        rows = []
        for process in cast(Sequence[MaskProcess], coarse.processes):
            renewal, p = -np.expm1(-process.decay_rate * coarse.dt / 2), process.drop_chance
            # The chances of half a step, between the states 0 (kept) and 1 (dropped).
            half_step = (1 - renewal) * np.eye(2) + renewal * np.array([1 - p, p])
            ways = np.array([half_step[a] * half_step[:, b] for a, b in ((0, 0), (0, 1), (1, 1))])
            dropped = ways[:, 1] / ways.sum(1).clip(1e-300)
            thresholds = torch.special.ndtri(torch.tensor(dropped)).tolist()
            rows.append((*thresholds, process.peak_variance))
        self._table, self._unit = np.array(rows).T, coarse.unit

    def fill(self, middle: Tensor, before: Tensor, after: Tensor, normals: Tensor) -> None:
        if_neither, if_one, if_both, kept = _by_cell(self._table, middle)
        both, either = (before < 0) & (after < 0), (before < 0) | (after < 0)
        threshold = torch.where(both, if_both, torch.where(either, if_one, if_neither))
        middle.copy_(torch.where(normals < threshold, -1, kept) / self._unit)


# The correlated processes whose steps can be halved. Fresh noise of any law can be held over.
_BRIDGES: dict[type[Process], type[_GaussianBridge | _MaskBridge]] = {
    GaussianProcess: _GaussianBridge,
    MaskProcess: _MaskBridge,
}


def can_halve(process: Process) -> bool:
    """Return whether a path of this process can be refined to half steps."""
    return not process.correlated or type(process) in _BRIDGES


def _by_cell(table: np.ndarray, block: Tensor) -> Tensor:
    """Return a table of (number, cell) as a tensor whose rows broadcast against a block."""
    return block.new_tensor(table)[..., None, None, None, None]
