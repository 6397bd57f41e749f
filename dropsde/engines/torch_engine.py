"""The general engine: any model, any noise, any device."""

import warnings
from functools import partial

import torch
from torch import Tensor

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State
from dropsde.engines.graphs import Replay

GRAPH_STEPS = 16
_GRAPH_MAX_PARAMETERS = 100_000


class TorchEngine(Engine):
    """Euler (order 1) or Heun (order 2, where the noise is smooth), one tensor step at a time."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        small = batch.model.size <= _GRAPH_MAX_PARAMETERS
        # A user's code may do anything, such as wait for the device, that a graph cannot record.
        self.uses_graphs = (
            small and batch.model.device.type == "cuda" and batch.cell.model.kind != "custom"
        )
        self._replay: Replay | None = None

    @torch.no_grad()
    def advance(self, state: State, count: int) -> None:
        model = self.batch.model
        block = self.batch.take(state, count)
        step_sizes = model.tensor(block.step_sizes)[:, None, :, None]
        rows = (
            None if block.rows is None else torch.as_tensor(block.rows, device=model.device).long()
        )
        whole = [self.batch.schedule.examples_per_step or 0] * GRAPH_STEPS
        for first in range(0, count, GRAPH_STEPS):
            span = slice(first, first + GRAPH_STEPS)
            sizes = block.sizes[span].tolist()
            eta = block.eta[:, :, first : span.stop + block.lookahead, :, : model.width]
            inputs = (
                state.weights,
                eta,
                step_sizes[:, :, span],
                None if rows is None else rows[:, span],
            )
            steps = partial(self._steps, sizes, block.lookahead)
            if self.uses_graphs and sizes == whole and not self._replay:
                try:
                    self._replay = Replay(steps, inputs)
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError as error:
                    self.uses_graphs = False
                    warnings.warn(f"Running without CUDA graphs: {error}", stacklevel=1)
            (self._replay if self._replay and sizes == whole else steps)(*inputs)

    def _steps(
        self,
        sizes: list[int],
        lookahead: int,
        weights: Tensor,
        eta: Tensor,
        step_sizes: Tensor,
        all_rows: Tensor | None,
    ) -> None:
        batch, model = self.batch, self.batch.model
        for step, size in enumerate(sizes):
            masks, step_size = eta[..., : max(size, 1), :], step_sizes[:, :, step]
            rows = None if all_rows is None else all_rows[:, step, :size]
            if batch.cell.uses_heun:
                slope = model.gradient(weights, masks[:, :, step], rows, batch.variance)
                ahead = weights - step_size * slope
                slope = slope + model.gradient(
                    ahead, masks[:, :, step + lookahead], rows, batch.variance
                )
                weights.addcmul_(step_size, slope, value=-0.5)
            else:
                model.descend(weights, step_size, masks[:, :, step], rows, batch.variance)
            if limit := batch.cell.max_norm:
                for vectors in model.constrained(weights):
                    vectors *= limit / vectors.norm(dim=-1, keepdim=True).clamp_min(limit)
