"""Matrix completion on its CPU kernel."""

import math
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from dropsde.engines.batch import Batch, State
from dropsde.engines.compiled import CpuKernel
from dropsde.models.factorization.fused_sensing import FusedSensing
from dropsde.models.factorization.kernel import FIRST_USER_SLOT, Problem, Workspace, advance_paths
from dropsde.models.factorization.model import Factors
from dropsde.scenario import Cell, support
from dropsde.simd.kernel import aligned
from dropsde.simd.vector import LANES, WIDE, padded

# The kernel is compiled anew for each number of vectors in a row.
MAX_WIDTH = 1024


class FusedCompletion(CpuKernel):
    implements = (
        support.PLAIN_STEPS,
        support.STEP_SCHEDULE,
        support.MINIBATCHES,
        support.ON_UNITS,
        support.WINDOW,
        "dynamics.max_norm data.* model.kind model.width model.target.* model.init.*",
        "model.samples model.label_noise model.sampling.*",
    )
    draws_own_masks = True

    def __new__(cls, batch: Batch) -> Any:
        # Over the population, completion is sensing with a weight on each entry.
        return super().__new__(cls) if batch.objective.sample else FusedSensing(batch)

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        assert batch.objective.sample
        self._model = model = cast(Factors, batch.model)
        train, dtype = batch.objective.sample.train, batch.cell.precision
        self._units, self._examples = padded(model.width), batch.timeline.examples_per_step or 0
        self._problem = Problem(
            train.inputs.numpy(),
            train.targets[..., 0].numpy(),
            model.width,
            tuple(range(0, self._units, LANES)),
            (np.arange(self._units) < model.width).astype(dtype),
            padded(model.size + LANES, WIDE),
            batch.cell.max_norm or 0.0,
            batch.timeline.first_step,
            batch.processes[0].mask_source(),
            self.makes_masks,
        )
        slots = (FIRST_USER_SLOT + min(self._examples // 2, model.shape[0])) * self._units
        self._weights = aligned((*batch.shape, self._problem.slots + padded(slots, WIDE)), dtype)

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        if not cell.model.has_examples:
            return FusedSensing.declines(cell)
        if cell.model.width > MAX_WIDTH:
            return f"its kernel takes widths up to {MAX_WIDTH}"
        if cell.noise.correlated and cell.per_example(cell.noise):
            return "its kernel has no correlated noise for each example"
        return super().declines(cell)

    def advance_block(self, state: State, count: int) -> None:
        # The state moves into an array with room for the kernel's slots.
        housed = torch.from_numpy(self._weights)[..., : self._model.size]
        if state.weights.data_ptr() != housed.data_ptr():
            state.weights = housed.copy_(state.weights)
        advance = partial(advance_paths, self._weights, self._problem, self.take(state, count))
        self.share_out(advance, math.prod(self.batch.shape))

    def workspace(self) -> Workspace:
        rows = sum(self._model.shape)
        return Workspace.allocate(rows, self._examples, self._units, self._weights.dtype)
