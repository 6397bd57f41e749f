"""Drawing blocks of noise for the cells and replicas that advance together.

A process's own `init` and `advance` define its paths. For Gaussian noise and masks, the kernels
in `cpu_paths` and `triton_paths` are faster ways to the same paths.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dropsde.noise.cpu_paths import CHUNK, MaskSource, fill_paths
from dropsde.noise.laws import GaussianProcess, MaskProcess, TabulatedProcess, ZeroProcess
from dropsde.noise.moving_sum import MovingSumProcess
from dropsde.noise.philox import tensor_normals, tensor_words
from dropsde.noise.process import Process
from dropsde.noise.stream import Purpose, Replicas, at_site
from dropsde.runtime.transfers import on_device
from dropsde.schedules import StepTable
from dropsde.simd.kernel import aligned, share_out
from dropsde.simd.vector import padded

# The processes that compiled code can draw, and whether each takes normals in place of words.
# A subclass may have another law, so only the classes themselves count.
COMPILED_PROCESSES: dict[type[Process], bool] = {GaussianProcess: True, MaskProcess: False}


class NoiseSampler:
    """Draws the noise of several cells at one site. `processes` has one process for each cell.

    The processes are of one class, and are all fresh or all correlated. Within a replica they
    share their random numbers. Each step of length `dt` has `masks` independent masks of `width`
    values, so eta is (cell, replica, mask, unit). The sampler keeps no position: the caller holds
    eta and the step.

    The processes' schedules count time in steps. The sampler follows those that change the law of
    what is drawn. The caller applies each process's `amplitude`, and `from` and `until`.

    A relative noise has `unit_variance` times its variance, and its eta is in units of the root.
    """

    def __init__(
        self,
        processes: Sequence[Process],
        dt: float,
        replicas: Replicas,
        width: int,
        masks: int = 1,
        site: int = 0,
        unit_variance: float = 1.0,
    ) -> None:
        self.process_type, self.correlated = type(processes[0]), processes[0].correlated
        self.dt, self.width, self.masks = dt, width, masks
        # The fresh noise of which a moving sum is made.
        self._summed: NoiseSampler | None = None
        if self.process_type is MovingSumProcess:
            self._summed = NoiseSampler([GaussianProcess(1.0)], dt, replicas, width, masks, site)
        # The GPU's `fill_paths`. It is set by a batch, once it has passed a trial on the device.
        self.device_kernel: Callable[..., None] | None = None
        numbers = np.array(replicas.numbers, np.int64)
        self._address = replicas.seed, at_site(Purpose.NOISE, site), numbers
        self._shape = len(processes), len(replicas)
        self._buffer = self._like = replicas.tensor([])
        # A law whose shape depends on its variance is drawn at its real one, and divided by `unit`.
        self.unit = 1.0
        if unit_variance != 1 and not self.process_type.variance_only_scales:
            self.unit = math.sqrt(unit_variance)
            processes = [process.times(unit_variance) for process in processes]
        self.processes = processes
        self.step_table, self._fresh_table = self._table(dt), self._table(math.inf)
        # Tables for each step, of correlated and of fresh draws, if a schedule calls for them.
        self._tables_by_step: dict[bool, StepTable] = {}
        if any(process.changes_law for process in processes):
            tabulated = cast(Sequence[TabulatedProcess], processes)
            for correlated, span in {True: dt, False: math.inf}.items():
                by_cell = [partial(process.coefficients_into, dt=span) for process in tabulated]
                self._tables_by_step[correlated] = StepTable(by_cell)

    @property
    def is_silent(self) -> bool:
        """Whether the site has no noise, and exists only so that R is measured there."""
        return self.process_type is ZeroProcess

    def draw(self, step: int = 0, masks: int | None = None) -> Tensor:
        """Return a step's independent draw from the stationary law: (cell, replica, mask, unit)."""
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
        """Return what a kernel needs to draw this site's fresh masks by itself."""
        takes_normals = COMPILED_PROCESSES.get(self.process_type, False)
        return MaskSource(takes_normals, *self._address)

    def tables(self, step: int, count: int, correlated: bool) -> np.ndarray:
        """Return the (step, coefficient, cell) that lead to each of `count` steps from `step`.

        If all steps have the same, there is only one.
        """
        if self._tables_by_step:
            return self._tables_by_step[correlated](step, count)
        return (self.step_table if correlated else self._fresh_table)[None]

    def normals(self, step: int, count: int) -> Tensor:
        """Return the standard normals (replica, step, unit) behind Gaussian noise's first mask."""
        return _Draws(self._numbers(step, count, self.width)).normal()

    def _table(self, dt: float) -> np.ndarray:
        """Return the (coefficient, cell) of a step, or zeros if compiled code cannot take it."""
        if self.process_type not in COMPILED_PROCESSES:
            return np.zeros((3, len(self.processes)))
        processes = cast(Sequence[TabulatedProcess], self.processes)
        return np.array([process.coefficients(dt) for process in processes], float).T.copy()

    def _fill(self, path: Tensor, step: int, correlated: bool) -> None:
        """Fill `path` (cell, replica, step, value). If `correlated`, it has its first step."""
        if self.is_silent:
            return
        if self._summed:
            self._fill_with_sums(path, step, self._summed)
            return
        if self.process_type not in COMPILED_PROCESSES:
            self._fill_cell_by_cell(path, step, correlated)
            return
        table = self.tables(step, path.shape[2], correlated)
        if self.device_kernel:
            takes_normals = COMPILED_PROCESSES[self.process_type]
            self.device_kernel(path, takes_normals, correlated, table, *self._address, step)
        elif path.is_cpu:
            self._fill_on_cpu(path, step, correlated, table)
        else:
            self._fill_with_tensors(path, step, correlated, table)
        if self.unit != 1 and not correlated:
            path /= self.unit
        elif self.unit != 1:
            # Of the compiled processes, only masks have a unit. Their values are set anew and not
            # divided, since those that were carried over have been divided before.
            kept = on_device(table[:, 2].T / self.unit, path.device, path.dtype)[:, None, :, None]
            torch.where(path < 0, path.new_full((), -1 / self.unit), kept, out=path)

    def _fill_with_sums(self, path: Tensor, step: int, fresh: "NoiseSampler") -> None:
        """Draw moving sums, the first step included. Each value depends on its step alone."""
        processes, steps = cast(Sequence[MovingSumProcess], self.processes), path.shape[2]
        longest = max(len(process.lags) for process in processes)
        normals = path.new_zeros((1, path.shape[1], steps + longest, path.shape[3]))
        fresh.device_kernel = self.device_kernel
        fresh._fill(normals, step, correlated=False)
        for values, process in zip(path.zero_(), processes, strict=True):
            for k, tap in enumerate(process.taps):
                # Two operations, since a fused one may round differently at the end of a block.
                values += normals[0, :, k : k + steps] * (tap * math.sqrt(process.peak_variance))

    def _fill_cell_by_cell(self, path: Tensor, step: int, correlated: bool) -> None:
        """Draw any process, through its own `init` and `advance`."""
        numbers = self._numbers(step, path.shape[2], path.shape[3])
        for values, process in zip(path, self.processes, strict=True):
            if not correlated:
                values.copy_(process.init(_CopiedDraws(numbers)) / self.unit)
                continue
            for k in range(1, path.shape[2]):
                before, draws = values[:, k - 1] * self.unit, _CopiedDraws(numbers, k)
                values[:, k] = process.advance(before, draws, self.dt) / self.unit

    def _fill_on_cpu(self, path: Tensor, step: int, correlated: bool, table: np.ndarray) -> None:
        values = path.numpy()
        _, replicas, steps, _ = values.shape
        # A correlated path is a recursion, so one thread must take all of a replica's steps.
        indivisible = steps if correlated else 1

        def fill(start: int, stop: int) -> None:
            scratch = aligned((CHUNK,), np.int32), aligned((CHUNK,), values.dtype)
            recursion = COMPILED_PROCESSES[self.process_type], correlated, table
            share = start * indivisible, stop * indivisible
            fill_paths(values, *recursion, *self._address, step, *scratch, *share)

        shares = replicas * steps // indivisible
        # Waking a thread costs more than a small draw.
        if values.size > 100_000:
            share_out(fill, shares)
        else:
            fill(0, shares)

    def _fill_with_tensors(
        self, path: Tensor, step: int, correlated: bool, table: np.ndarray
    ) -> None:
        """Step all cells at once, on a device that has no kernel for the noise."""
        take_step = cast(type[TabulatedProcess], self.process_type).step
        numbers = self._numbers(step, path.shape[2], path.shape[3])
        # As (coefficient, cell, 1, step, 1), which broadcasts against the path.
        by_step = on_device(table, path.device).permute(1, 2, 0)[:, :, None, :, None]
        by_step = by_step.expand(-1, -1, -1, path.shape[2], -1)
        if not correlated:
            path.copy_(take_step(path.new_zeros(()), _Draws(numbers), by_step))
            return
        for k in range(1, path.shape[2]):
            path[:, :, k] = take_step(path[:, :, k - 1], _Draws(numbers, k), by_step[:, :, :, k])

    def _numbers(self, step: int, count: int, size: int) -> Callable[[int, bool], Tensor]:
        """Return a function that gives a block's random numbers, as (replica, step, value).

        Its arguments are how many numbers a step has asked for before, and whether they are to be
        normals in place of words. Each set is made once, for all steps and cells.
        """
        (seed, purpose, replica_numbers), like = self._address, self._like
        replicas = on_device(replica_numbers, like.device)
        steps = torch.arange(step, step + count, device=like.device)

        @cache
        def numbers(earlier_calls: int, as_normals: bool) -> Tensor:
            offset = Purpose.FURTHER_NOISE + earlier_calls - 1 if earlier_calls else 0
            words = tensor_words(seed, purpose + offset, replicas, steps, size)
            return (tensor_normals(words, like.dtype) if as_normals else words)[..., :size]

        return numbers


class _Draws:
    """The `Draws` of one step of a block, as (replica, value), or of all its steps at once."""

    def __init__(
        self, numbers: Callable[[int, bool], Tensor], step: int | slice = slice(None)
    ) -> None:
        self._numbers, self._step, self._calls = numbers, step, 0

    def uniform(self) -> Tensor:
        return (self.words().double() + 0.5) * 2.0**-32 + 0.5

    def normal(self) -> Tensor:
        return self._next(as_normals=True)

    def words(self) -> Tensor:
        return self._next(as_normals=False)

    def _next(self, as_normals: bool) -> Tensor:
        self._calls += 1
        return self._numbers(self._calls - 1, as_normals)[:, self._step]


class _CopiedDraws(_Draws):
    """Draws that a process may change in place, although other cells get the same numbers."""

    def _next(self, as_normals: bool) -> Tensor:
        return super()._next(as_normals).clone()
