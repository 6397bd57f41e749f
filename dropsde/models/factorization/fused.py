"""Matrix completion on its CPU kernel."""

from queue import SimpleQueue
from typing import cast

import numpy as np
import torch

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State
from dropsde.models.factorization.kernel import Problem, Steps, Workspace, advance_paths
from dropsde.models.factorization.model import Factors
from dropsde.noise.philox import in_groups
from dropsde.scenario import Cell, support
from dropsde.simd.kernel import aligned, share_out
from dropsde.simd.vector import LANES, WIDE, padded

# The kernel is compiled anew for each number of vectors in a row.
MAX_WIDTH = 1024


class FusedCompletion(Engine):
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
    is_fused = True

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        assert batch.objective.sample
        self._model = model = cast(Factors, batch.model)
        train = batch.objective.sample.train
        dtype = batch.cell.precision
        live = (np.arange(padded(model.width)) < model.width).astype(dtype)
        pairs, labels = train.inputs.numpy(), train.targets[..., 0].numpy()
        self._problem = Problem(
            pairs,
            labels,
            model.width,
            live,
            tuple(range(0, live.size, LANES)),
            batch.variances.astype(dtype),
            batch.cell.max_norm or 0.0,
        )
        self._masks = (
            batch.processes[0].mask_source() if batch.objective.sites[0].per_example else None
        )
        self._weights = aligned((*batch.shape, padded(model.size) + WIDE), dtype)
        self._weights[..., model.size :] = 0
        self._idle: SimpleQueue[Workspace] = SimpleQueue()

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        if not cell.model.has_examples:
            return "its kernel needs samples"
        if cell.model.width > MAX_WIDTH:
            return f"its kernel takes widths up to {MAX_WIDTH}"
        if cell.noise.correlated and cell.per_example(cell.noise):
            return "its kernel has no correlated noise for each example"
        return super().declines(cell)

    def advance_block(self, state: State, count: int) -> None:
        # The state moves into an array with the spare room that the kernel needs.
        housed = torch.from_numpy(self._weights)[..., : self._model.size]
        if state.weights.data_ptr() != housed.data_ptr():
            state.weights = housed.copy_(state.weights)
        first = state.step
        block = self.batch.take(state, count, masks=1)
        steps = Steps(first, block.eta[0].numpy(), block.step_sizes, block.all_rows(), block.sizes)
        problem = self._problem._replace(variances=block.variances.astype(self._weights.dtype))
        masks = self._masks if block.active[0] else None
        paths = self._weights.shape[0] * self._weights.shape[1]
        while self._idle.qsize() < min(paths, torch.get_num_threads()):
            self._idle.put(self._workspace(steps.rows.shape[-1]))

        def advance_share(start: int, stop: int) -> None:
            work = self._idle.get()
            advance_paths(self._weights, problem, steps, masks, work, start, stop)
            self._idle.put(work)

        share_out(advance_share, paths)

    def _workspace(self, examples: int) -> Workspace:
        units = self._problem.live.size
        draws = in_groups(examples * units) if self._masks else 0
        return Workspace.allocate(
            self._model.shape, len(self._weights), examples, units, draws, self._weights.dtype
        )
