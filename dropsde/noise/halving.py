"""A noise on finer steps than its own: for sub-steps, and to tell solver error from chance."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dropsde.noise.process import NoiseProcess
from dropsde.scenario.noise import Noise


class _StandIn:
    """Stands in for a process, to which it passes on whatever an engine reads or sets."""

    _sources: tuple[NoiseProcess, ...]

    def __init__(self, *sources: NoiseProcess) -> None:
        vars(self)["_sources"] = sources

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sources[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        for source in self._sources:
            setattr(source, name, value)


class HeldOver(_StandIn):
    """Fresh noise, with each value held over all the `pieces` that its step is cut into."""

    def __init__(self, process: NoiseProcess, pieces: int) -> None:
        super().__init__(process)
        vars(self)["_pieces"] = pieces

    def draw(self, step: int = 0, masks: int | None = None) -> Tensor:
        return self._sources[0].draw(step // self._pieces, masks)

    def block(self, eta: None, step: int, count: int, masks: int | None = None) -> Tensor:
        first, last = step // self._pieces, (step + count - 1) // self._pieces
        path = self._sources[0].block(eta, first, last - first + 1, masks)
        whole_steps = torch.arange(step, step + count, device=path.device) // self._pieces
        return path.index_select(2, whole_steps - first)


class Bridged(_StandIn):
    """Correlated noise, with a value drawn between each two of its own from their exact law.

    `normals` gives independent standard normals. `eta` stays that of the last whole step.
    """

    def __init__(self, process: NoiseProcess, normals: NoiseProcess, dt: float) -> None:
        super().__init__(process, normals)
        bridge = _gaussian_bridge if process.law == "gaussian" else _two_point_bridge
        vars(self)["_table"] = np.array([bridge(noise, dt) for noise in process.noises]).T

    def block(self, eta: Tensor, step: int, count: int, masks: int | None = None) -> Tensor:
        (process, normals), first, last = self._sources, step // 2, (step + count + 1) // 2
        whole = process.block(eta, first, last - first, masks)
        eta.copy_(whole[:, :, (step + count) // 2 - first, :, : process.width])
        draws = normals.block(None, first, last - first, masks)
        table = whole.new_tensor(self._table)[..., None, None, None, None]
        path = whole.new_empty((*whole.shape[:2], 2 * whole.shape[2] - 1, *whole.shape[3:]))
        path[:, :, ::2] = whole
        before, middle, after = whole[:, :, :-1], path[:, :, 1::2], whole[:, :, 1:]
        if process.law == "gaussian":
            torch.add(before, after, out=middle).mul_(table[0]).addcmul_(draws, table[1])
        else:
            both, either = (before < 0) & (after < 0), (before < 0) | (after < 0)
            threshold = torch.where(both, table[2], torch.where(either, table[1], table[0]))
            middle.copy_(torch.where(draws < threshold, -1, table[3]) / process.unit)
        return path[:, :, step % 2 :][:, :, : count + 1].contiguous()


def _gaussian_bridge(noise: Noise, dt: float) -> tuple[float, ...]:
    """Return the weight of the two ends' sum in the middle's mean, and its standard deviation."""
    half = noise.decay_rate * dt / 2
    return np.exp(-half) / (1 + np.exp(-2 * half)), np.sqrt(noise.variance * np.tanh(half))


def _two_point_bridge(noise: Noise, dt: float) -> tuple[float, ...]:
    """Return the normals below which the middle is dropped, if none, one or both of the ends are,
    and then the value of a kept unit."""
    renewal, p = -np.expm1(-noise.decay_rate * dt / 2), noise.variance / (1 + noise.variance)
    half_step = (1 - renewal) * np.eye(2) + renewal * np.array([1 - p, p])
    ways = np.array([half_step[a] * half_step[:, b] for a, b in ((0, 0), (0, 1), (1, 1))])
    dropped = ways[:, 1] / ways.sum(1).clip(1e-300)
    return *torch.special.ndtri(torch.tensor(dropped)).tolist(), noise.variance
