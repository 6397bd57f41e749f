"""The base classes of the engines that run compiled kernels on the CPU."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State
from dropsde.engines.step_loop import Rule, Steps, exchange
from dropsde.objectives.model import incoming_weights
from dropsde.simd.kernel import aligned, share_out
from dropsde.simd.vector import WIDE, padded

# What the loop implements beyond plain steps, for a model whose vectors hold nothing but weights.
RULES = (
    "dynamics.method=heun dynamics.momentum dynamics.nesterov dynamics.weight_decay "
    "dynamics.max_norm"
)


class CpuKernel(Engine):
    """An engine that hands blocks of steps to compiled code, and whole paths to each thread."""

    is_fused = True
    # Whether each of the kernel's values is a vector of sixteen paths.
    across_lanes = False

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self._idle: SimpleQueue = SimpleQueue()

    @abstractmethod
    def workspace(self) -> Any:
        """Return new working memory for one thread."""

    def share_out(self, advance: Callable[[Any, int, int], None], paths: int) -> None:
        """Call `advance(workspace, start, stop)` on each thread's share of the paths."""

        def advance_share(start: int, stop: int) -> None:
            try:
                work = self._idle.get_nowait()
            except Empty:
                work = self.workspace()
            advance(work, start, stop)
            self._idle.put(work)

        share_out(advance_share, paths)

    def take(self, state: State, count: int) -> Steps:
        """Return the next steps, with all sites' eta side by side, and move the state past them."""
        first, dtype, (cells, replicas) = state.step, self.batch.cell.precision, self.batch.shape
        block = self.batch.take(state, count, 1 if self.makes_masks else None)
        variances, step_sizes = (
            block.variances.T.astype(dtype, "C"),
            block.step_sizes.T.astype(dtype, "C"),
        )
        if self.across_lanes:
            of_path = np.minimum(np.arange(padded(cells * replicas, WIDE)) // replicas, cells - 1)
            variances, step_sizes = (
                variances.take(of_path, axis=1),
                step_sizes.take(of_path, axis=1),
            )
        eta, lookahead = np.zeros((cells, replicas, count, 1, 0), dtype), 0
        if sites := block.eta:
            eta = (torch.cat(sites, dim=-1) if len(sites) > 1 else sites[0]).numpy()
            lookahead = block.lookahead
        acting, rows = (any(block.active), block.is_averaged), block.all_rows()
        masks = self._mask_coefficients(first, count)
        return Steps(
            first, eta, lookahead, *acting, variances, step_sizes, rows, block.sizes, masks
        )

    def _mask_coefficients(self, first: int, count: int) -> np.ndarray:
        """Return the `masks` of some `Steps`, or zeros unless the kernel draws them itself."""
        table = np.zeros((count, 3, self.batch.shape[0]))
        if self.makes_masks:
            sampler = self.batch.samplers[0]
            table[:] = sampler.tables(first, count, correlated=False)[:, :3]
            table[:, 1] *= self.batch.amplitudes("noise", first, count)
        return table


class LoopKernel(CpuKernel):
    """An engine that runs the shared step loop. A subclass sets these four attributes."""

    # A result of `step_loop`, and the `problem` that its gradient gets.
    kernel: Any
    problem: Any
    # A path's values as the kernel holds them, with any constants filled in.
    template: np.ndarray
    # Where each parameter lies among those values.
    slots: np.ndarray

    def advance_block(self, state: State, count: int) -> None:
        steps = self.take(state, count)
        packed, slots = self._packed, self._slots
        tensors = state.weights, *state.optimizer.values()
        pairs = [
            (array.reshape(*array.shape[:2], -1, self._lanes), tensor.view(-1, len(slots)).numpy())
            for array, tensor in zip(packed, tensors, strict=True)
        ]

        def advance(work: Any, start: int, stop: int) -> None:
            stages = aligned((3, packed.shape[3]), packed.dtype)
            for pair in pairs:
                exchange(*pair, slots, True, start, stop)
            self.kernel(self.problem, work, steps, self._rule, packed, stages, start, stop)
            for pair in pairs:
                exchange(*pair, slots, False, start, stop)

        self.share_out(advance, packed.shape[1] * packed.shape[2])

    @property
    def _lanes(self) -> int:
        return WIDE if self.across_lanes else 1

    @cached_property
    def _slots(self) -> np.ndarray:
        return self.slots.astype(np.uint32)

    @cached_property
    def _packed(self) -> np.ndarray:
        """The weights and any velocity, for the kernel: (1 or 2, cell, replica, value)."""
        shape, values = self.batch.shape, self.template.repeat(self._lanes)
        if self.across_lanes:
            shape = 1, math.ceil(math.prod(shape) / WIDE)
        packed = aligned((2 if self._rule.momentum else 1, *shape, len(values)), values.dtype)
        packed[0] = values
        return packed

    @cached_property
    def _rule(self) -> Rule:
        """The cell's optimizer, as the numbers that the step loop takes."""
        cell, slots = self.batch.cell, torch.as_tensor(self.slots)[None, None] * self._lanes
        limited = [
            (vector[0] + lane, vector[1 % len(vector)] - vector[0], len(vector))
            for vectors in (incoming_weights(self.batch.model, slots) if cell.max_norm else [])
            for vector in np.sort(vectors.flatten(0, -2).numpy())
            for lane in range(self._lanes)
        ]
        return Rule(
            cell.uses_heun,
            float(cell.dynamics.momentum),
            cell.dynamics.nesterov,
            float(cell.dynamics.weight_decay or 0),
            float(cell.max_norm or 0),
            np.array(limited, np.int64).reshape(-1, 3),
        )
