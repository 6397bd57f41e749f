"""Matrix completion on its CPU kernel."""

from queue import SimpleQueue

import numpy as np
import torch

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State
from dropsde.engines.kernels.completion import Problem, Steps, Workspace, advance_paths
from dropsde.models.completion import CompletionModel
from dropsde.noise.philox import in_groups
from dropsde.scenario import Cell
from dropsde.simd.kernel import aligned, share_out
from dropsde.simd.vector import LANES, WIDE, padded

# The kernel is compiled anew for each number of vectors in a row.
MAX_WIDTH = 1024


class FusedCompletion(Engine):
    draws_own_masks = True

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        assert isinstance(batch.model, CompletionModel)
        self._model = model = batch.model
        dtype = batch.cell.precision
        live = (np.arange(padded(model.width)) < model.width).astype(dtype)
        pairs, labels = model.train.pairs.numpy(), model.train.labels.numpy()
        self._problem = Problem(
            pairs,
            labels,
            model.width,
            live,
            tuple(range(0, live.size, LANES)),
            batch.variances.astype(dtype),
            batch.cell.max_norm or 0.0,
        )
        self._masks = batch.noise.mask_source() if batch.cell.noise_per_example else None
        self._weights = aligned((*batch.shape, padded(model.size) + WIDE), dtype)
        self._weights[..., model.size :] = 0
        self._idle: SimpleQueue[Workspace] = SimpleQueue()

    @staticmethod
    def declines(cell: Cell) -> str | None:
        if not cell.model.has_examples:
            return "its kernel needs samples"
        if cell.model.width > MAX_WIDTH:
            return f"its kernel takes widths up to {MAX_WIDTH}"
        return "its kernel has no Heun step" if cell.uses_heun else None

    def advance(self, state: State, count: int) -> None:
        # The state moves into an array with the spare room that the kernel needs.
        housed = torch.from_numpy(self._weights)[..., : self._model.size]
        if state.weights.data_ptr() != housed.data_ptr():
            state.weights = housed.copy_(state.weights)
        first = state.step
        block = self.batch.take(state, count, per_example=False)
        steps = Steps(first, block.eta.numpy(), block.step_sizes, block.all_rows(), block.sizes)
        paths = self._weights.shape[0] * self._weights.shape[1]
        while self._idle.qsize() < min(paths, torch.get_num_threads()):
            self._idle.put(self._workspace(steps.rows.shape[-1]))

        def advance_share(start: int, stop: int) -> None:
            work = self._idle.get()
            advance_paths(self._weights, self._problem, steps, self._masks, work, start, stop)
            self._idle.put(work)

        share_out(advance_share, paths)

    def _workspace(self, examples: int) -> Workspace:
        units = self._problem.live.size
        draws = in_groups(examples * units) if self._masks else 0
        return Workspace.allocate(
            self._model.shape, len(self._weights), examples, units, draws, self._weights.dtype
        )
