"""Blocks of noise for cells that advance together."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dropsde.noise.philox import tensor_normals, tensor_words
from dropsde.noise.stream import Purpose
from dropsde.noise.transition import CHUNK, MaskSource, coefficients, fill_paths, tensor_step
from dropsde.scenario.noise import Noise
from dropsde.simd.kernel import aligned, share_out
from dropsde.simd.vector import padded


class NoiseProcess:
    """The noise of several cells with one law. Within a replica, they share their random numbers.

    It keeps no position: the caller holds eta and the step, which is all that a restart needs.
    """

    def __init__(
        self,
        noises: Sequence[Noise],
        dt: float,
        seed: int,
        replicas: Sequence[int],
        width: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.correlated = noises[0].correlated
        self.width = width
        # Set by an engine that has checked such a kernel on its device.
        self.device_kernel: Callable[..., None] | None = None
        self._law = noises[0].law
        self._seed = seed
        self._replicas = np.array(replicas, np.int64)
        self._shape = len(noises), len(replicas)
        self._like = torch.empty(0, dtype=dtype, device=device)
        self._buffer = self._like
        # Coefficients as (coefficient, cell), for one step and for an independent draw.
        self.transition = np.array([coefficients(noise, dt) for noise in noises], float).T.copy()
        self._fresh = np.array([coefficients(noise, math.inf) for noise in noises], float).T.copy()

    def start(self) -> Tensor:
        """eta at step 0 as (cell, replica, unit), from the stationary law."""
        return self.draw(0)

    def block(self, eta: Tensor, step: int, count: int, examples: int = 1) -> tuple[Tensor, Tensor]:
        """The noise of `count` steps from `eta` at `step`, and eta at the step after them.

        The block is (cell, replica, step, example, unit), with units padded to whole vectors, and
        is valid until the next call. Correlated noise has the step after as an extra entry.
        """
        shape = (*self._shape, count + self.correlated, examples * padded(self.width))
        if self._buffer.numel() < math.prod(shape):
            self._buffer = self._like.new_zeros(math.prod(shape))
        path = self._buffer[: math.prod(shape)].view(shape)
        if self.correlated:
            path[:, :, 0] = pad(eta, (0, padded(self.width) - self.width))
        self._fill(path, step, self.correlated)
        after = path[:, :, -1, : self.width].clone() if self.correlated else self.draw(step + count)
        return path.unflatten(-1, (examples, -1)), after

    def mask_source(self) -> MaskSource:
        return MaskSource(self._law == "gaussian", self._fresh, self._seed, self._replicas)

    def normals(self, step: int, count: int) -> Tensor:
        """The standard normals (replica, step, unit) behind Gaussian noise at those steps."""
        words = self._words(step, count, self.width)
        return tensor_normals(words, self._like.dtype)[..., : self.width]

    def draw(self, step: int) -> Tensor:
        """The independent, stationary draw (cell, replica, unit) at a step."""
        path = self._like.new_zeros((*self._shape, 1, padded(self.width)))
        self._fill(path, step, correlated=False)
        return path[:, :, 0, : self.width].clone()

    def _fill(self, path: Tensor, step: int, correlated: bool) -> None:
        table, gaussian = self.transition if correlated else self._fresh, self._law == "gaussian"
        if self._law == "zero":
            return
        if self.device_kernel:
            self.device_kernel(path, gaussian, correlated, table, self._seed, self._replicas, step)
        else:
            (self._fill_on_cpu if path.is_cpu else self._fill_with_tensors)(
                path, step, correlated, table
            )

    def _fill_on_cpu(self, path: Tensor, step: int, correlated: bool, table: np.ndarray) -> None:
        values = path.numpy()
        _, replicas, steps, _ = values.shape
        indivisible = steps if correlated else 1

        def fill(start: int, stop: int) -> None:
            scratch = aligned((CHUNK,), np.int32), aligned((CHUNK,), values.dtype)
            law = self._law == "gaussian", correlated, table
            share = start * indivisible, stop * indivisible
            fill_paths(values, *law, self._seed, self._replicas, step, *scratch, *share)

        shares = replicas * steps // indivisible
        # Waking a thread costs more than a small draw.
        if values.size > 100_000:
            share_out(fill, shares)
        else:
            fill(0, shares)

    def _fill_with_tensors(
        self, path: Tensor, step: int, correlated: bool, table: np.ndarray
    ) -> None:
        gaussian = self._law == "gaussian"
        words = self._words(step, path.shape[2], path.shape[3])
        draws = (tensor_normals(words, path.dtype) if gaussian else words)[..., : path.shape[3]]
        per_cell = torch.as_tensor(table, device=path.device)[:, :, None, None]
        if not correlated:
            path.copy_(tensor_step(gaussian, path.new_zeros(()), draws, per_cell[..., None]))
            return
        for k in range(1, path.shape[2]):
            path[:, :, k] = tensor_step(gaussian, path[:, :, k - 1], draws[:, k], per_cell)

    def _words(self, step: int, count: int, size: int) -> Tensor:
        replicas = torch.as_tensor(self._replicas, device=self._like.device)
        steps = torch.arange(step, step + count, device=self._like.device)
        return tensor_words(self._seed, int(Purpose.NOISE), replicas, steps, size)
