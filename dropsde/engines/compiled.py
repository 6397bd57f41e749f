"""The base of the engines that run a model's gradient in the compiled step loop."""

from abc import abstractmethod
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch

from dropsde.engines.base import Engine
from dropsde.engines.batch import Block, State
from dropsde.engines.step_loop import Rule, Steps
from dropsde.simd.kernel import aligned, share_out
from dropsde.simd.vector import WIDE, padded

# What the loop implements beyond plain steps, for a model whose vectors hold nothing but weights.
RULES = (
    "dynamics.method=heun dynamics.momentum dynamics.nesterov dynamics.weight_decay "
    "dynamics.max_norm"
)


class CompiledEngine(Engine):
    """A subclass sets the four attributes below, and says what memory a thread needs."""

    is_fused = True

    # A result of `step_loop`, and the `problem` that its gradient gets.
    kernel: Any
    problem: Any
    # A path's values as the kernel holds them, with any constants filled in.
    template: np.ndarray
    # Where each parameter lies among those values.
    slots: np.ndarray
    # Whether each value is a vector of sixteen paths.
    across_lanes = False

    @abstractmethod
    def workspace(self) -> Any:
        """Return the `work` of one thread."""

    def advance_block(self, state: State, count: int) -> None:
        first = state.step
        steps = self._steps(first, self.batch.take(state, count, 1 if self.makes_masks else None))
        packed, places = self._packing
        tensors = [each.numpy() for each in (state.weights, *state.optimizer.values())]
        for values, tensor in zip(packed, tensors, strict=True):
            values.reshape(-1)[places] = tensor

        def advance_share(start: int, stop: int) -> None:
            try:
                work, stages = self._idle.get_nowait()
            except Empty:
                work, stages = self.workspace(), aligned((3, packed.shape[3]), packed.dtype)
            self.kernel(self.problem, work, steps, self._rule, packed, stages, start, stop)
            self._idle.put((work, stages))

        share_out(advance_share, packed.shape[1] * packed.shape[2])
        for values, tensor in zip(packed, tensors, strict=True):
            tensor[:] = values.take(places)

    def _steps(self, first: int, block: Block) -> Steps:
        dtype, (cells, replicas) = self.template.dtype, self.batch.shape
        variances, step_sizes = block.variances.astype(dtype), block.step_sizes.T.astype(dtype, "C")
        if self.across_lanes:
            of_path = np.minimum(np.arange(padded(cells * replicas, WIDE)) // replicas, cells - 1)
            variances, step_sizes = variances[of_path], step_sizes.take(of_path, axis=1)
        if len(block.eta) == 1:
            eta, lookahead = block.eta[0].numpy(), block.lookahead
        elif block.eta:
            eta, lookahead = torch.cat(block.eta, dim=-1).numpy(), block.lookahead
        else:
            eta, lookahead = np.zeros((cells, replicas, len(block.sizes), 1, 0), dtype), 0
        acting, rows = (any(block.active), bool(variances.any())), block.all_rows()
        return Steps(first, eta, lookahead, *acting, variances, step_sizes, rows, block.sizes)

    @cached_property
    def _idle(self) -> SimpleQueue:
        return SimpleQueue()

    @cached_property
    def _packing(self) -> tuple[np.ndarray, np.ndarray]:
        """The kernel's `state`, and the place in it of each (cell, replica, parameter)."""
        (cells, replicas), size = self.batch.shape, len(self.template)
        lanes = WIDE if self.across_lanes else 1
        group, lane = divmod(np.arange(cells * replicas).reshape(cells, replicas, 1), lanes)
        groups = (1, int(group.max()) + 1) if self.across_lanes else (cells, replicas)
        tensors = 2 if self._rule.momentum else 1
        packed = aligned((tensors, *groups, size * lanes), self.template.dtype)
        packed[0] = self.template.repeat(lanes)
        return packed, (group * size + self.slots) * lanes + lane

    @cached_property
    def _rule(self) -> Rule:
        cell, lanes = self.batch.cell, WIDE if self.across_lanes else 1
        slots = torch.as_tensor(self.slots)[None, None] * lanes
        limited = [
            (vector[0] + lane, vector[1 % len(vector)] - vector[0], len(vector))
            for vectors in (self.batch.model.constrained(slots) if cell.max_norm else [])
            for vector in vectors.flatten(0, -2).tolist()
            for lane in range(lanes)
        ]
        return Rule(
            cell.uses_heun,
            float(getattr(cell.dynamics, "momentum", 0)),
            getattr(cell.dynamics, "nesterov", False),
            float(cell.dynamics.weight_decay or 0),
            float(cell.max_norm or 0),
            np.array(limited, np.int64).reshape(-1, 3),
        )
