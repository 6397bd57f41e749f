"""Blocks of noise for cells that advance together."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dropsde.noise.philox import tensor_normals, tensor_words
from dropsde.noise.stream import Purpose, Replicas, at_site
from dropsde.noise.transition import CHUNK, MaskSource, coefficients, fill_paths, tensor_step
from dropsde.scenario.noise import Noise
from dropsde.simd.kernel import aligned, share_out
from dropsde.simd.vector import padded


class NoiseProcess:
    """The noise of several cells at one site. Within a replica, they share their random numbers.

    Each step has `masks` independent masks of `width` values, and eta is (cell, replica, mask,
    unit). The process keeps no position: the caller holds eta and the step.

    A relative noise has `unit_variance` times its variance, and its eta is in units of the root.
    """

    def __init__(
        self,
        noises: Sequence[Noise],
        dt: float,
        replicas: Replicas,
        width: int,
        masks: int = 1,
        site: int = 0,
        unit_variance: float = 1.0,
    ) -> None:
        self.correlated = noises[0].correlated
        self.law = noises[0].law
        self.width, self.masks = width, masks
        # Set by an engine that has checked such a kernel on its device.
        self.device_kernel: Callable[..., None] | None = None
        numbers = np.array(replicas.numbers, np.int64)
        self._address = replicas.seed, at_site(Purpose.NOISE, site), numbers
        self._shape = len(noises), len(replicas)
        self._buffer = self._like = replicas.tensor([])
        # A Gaussian keeps its shape at any variance. A mask does not, and is drawn at its own p.
        self.unit = 1.0
        if self.law == "two_point" and unit_variance != 1:
            self.unit = math.sqrt(unit_variance)
            variances = [noise.variance * unit_variance for noise in noises]
            noises = [
                noise.model_copy(update={"p": variance / (1 + variance)})
                for noise, variance in zip(noises, variances, strict=True)
            ]
        # As they are drawn, before eta is divided by the unit.
        self.noises = noises
        # Coefficients as (coefficient, cell), for one step and for an independent draw.
        self.transition = np.array([coefficients(noise, dt) for noise in noises], float).T.copy()
        self._fresh = np.array([coefficients(noise, math.inf) for noise in noises], float).T.copy()

    def draw(self, step: int = 0, masks: int | None = None) -> Tensor:
        """Return the independent draw from the stationary law that belongs to a step."""
        path = self._like.new_zeros((*self._shape, 1, masks or self.masks, padded(self.width)))
        self._fill(path.flatten(3), step, correlated=False)
        return path[:, :, 0, :, : self.width].contiguous()

    def block(self, eta: Tensor | None, step: int, count: int, masks: int | None = None) -> Tensor:
        """Return the noise of `count` steps from `step`, which is valid until the next call.

        It is (cell, replica, step, mask, unit), with units padded to whole vectors. Correlated
        noise goes on from `eta`, has the step after the block as an extra entry, and leaves that
        entry in `eta`. Fresh noise needs no `eta`.
        """
        shape = (*self._shape, count + self.correlated, masks or self.masks, padded(self.width))
        if self._buffer.numel() < math.prod(shape):
            self._buffer = self._like.new_zeros(math.prod(shape))
        path = self._buffer[: math.prod(shape)].view(shape)
        if eta is not None:
            path[:, :, 0] = pad(eta, (0, padded(self.width) - self.width))
        self._fill(path.flatten(3), step, self.correlated)
        if eta is not None:
            eta.copy_(path[:, :, -1, :, : self.width])
        return path

    def mask_source(self) -> MaskSource:
        return MaskSource(self.law == "gaussian", self._fresh, *self._address)

    def normals(self, step: int, count: int) -> Tensor:
        """Return the standard normals (replica, step, unit) behind Gaussian noise's first mask."""
        words = self._words(step, count, self.width)
        return tensor_normals(words, self._like.dtype)[..., : self.width]

    def _fill(self, path: Tensor, step: int, correlated: bool) -> None:
        table, gaussian = self.transition if correlated else self._fresh, self.law == "gaussian"
        if self.law == "zero":
            return
        if self.device_kernel:
            self.device_kernel(path, gaussian, correlated, table, *self._address, step)
        else:
            (self._fill_on_cpu if path.is_cpu else self._fill_with_tensors)(
                path, step, correlated, table
            )
        if self.unit != 1 and not correlated:
            path /= self.unit
        elif self.unit != 1:
            # Set anew and not divided, since correlated values have been through here before.
            kept = self._like.new_tensor(table[2] / self.unit).view(-1, 1, 1, 1)
            torch.where(path < 0, path.new_tensor(-1 / self.unit), kept, out=path)

    def _fill_on_cpu(self, path: Tensor, step: int, correlated: bool, table: np.ndarray) -> None:
        values = path.numpy()
        _, replicas, steps, _ = values.shape
        indivisible = steps if correlated else 1

        def fill(start: int, stop: int) -> None:
            scratch = aligned((CHUNK,), np.int32), aligned((CHUNK,), values.dtype)
            law = self.law == "gaussian", correlated, table
            share = start * indivisible, stop * indivisible
            fill_paths(values, *law, *self._address, step, *scratch, *share)

        shares = replicas * steps // indivisible
        # Waking a thread costs more than a small draw.
        if values.size > 100_000:
            share_out(fill, shares)
        else:
            fill(0, shares)

    def _fill_with_tensors(
        self, path: Tensor, step: int, correlated: bool, table: np.ndarray
    ) -> None:
        gaussian = self.law == "gaussian"
        words = self._words(step, path.shape[2], path.shape[3])
        draws = (tensor_normals(words, path.dtype) if gaussian else words)[..., : path.shape[3]]
        per_cell = torch.as_tensor(table, device=path.device)[:, :, None, None]
        if not correlated:
            path.copy_(tensor_step(gaussian, path.new_zeros(()), draws, per_cell[..., None]))
            return
        for k in range(1, path.shape[2]):
            path[:, :, k] = tensor_step(gaussian, path[:, :, k - 1], draws[:, k], per_cell)

    def _words(self, step: int, count: int, size: int) -> Tensor:
        seed, purpose, numbers = self._address
        replicas = torch.as_tensor(numbers, device=self._like.device)
        steps = torch.arange(step, step + count, device=self._like.device)
        return tensor_words(seed, purpose, replicas, steps, size)
