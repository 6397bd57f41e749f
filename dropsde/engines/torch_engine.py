"""The general engine: any objective, any optimizer, any device."""

import warnings
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State
from dropsde.engines.graphs import Replay
from dropsde.objectives.model import Tensors
from dropsde.objectives.sites import Eta
from dropsde.scenario import support

GRAPH_STEPS = 16
_GRAPH_MAX_PARAMETERS = 100_000


class TorchEngine(Engine):
    # The optimizer declares the keys of `dynamics` that it reads.
    implements = (
        support.ANY_PROBLEM,
        support.ANY_PLACE,
        support.WINDOW,
        "noise.per criterion.* extra_noise.* dynamics.*",
    )

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        model = batch.model
        on_gpu = batch.replicas.device.type == "cuda"
        self.uses_graphs = on_gpu and model.is_replayable and model.size <= _GRAPH_MAX_PARAMETERS
        # By which inputs are present, since a noise may start or stop during the run.
        self._replays: dict[tuple[bool, ...], Replay] = {}

    @torch.no_grad()
    def advance_block(self, state: State, count: int) -> None:
        batch, replicas = self.batch, self.batch.replicas
        block = batch.take(state, count)
        step_sizes = replicas.tensor(block.step_sizes)[:, None, :, None]
        variance = replicas.tensor(block.variances)[:, None] if block.variances.any() else None
        rows = None
        if block.rows is not None:
            rows = torch.as_tensor(block.rows, device=replicas.device).long()
        changed = [state.weights, *state.buffers.values(), *state.optimizer.values()]
        for first in range(0, count, GRAPH_STEPS):
            span = slice(first, first + GRAPH_STEPS)
            eta = [
                path[:, :, first : span.stop + each.correlated, :, : each.width] if on else None
                for path, on, each in zip(block.eta, block.active, batch.processes, strict=True)
            ]
            given = [
                step_sizes[:, :, span],
                None if rows is None else rows[:, span],
                variance,
                *eta,
            ]
            sizes = block.sizes[span].tolist()
            steps = partial(self._steps, sizes, list(state.buffers), list(state.optimizer))
            replay = None
            if self.uses_graphs and sizes == [batch.schedule.examples_per_step or 0] * GRAPH_STEPS:
                replay = self._replay_of(steps, changed, given)
            (replay or steps)(changed, given)

    def _replay_of(self, steps: partial, changed: list[Tensor], given: list) -> Replay | None:
        present = tuple(each is not None for each in given)
        if present not in self._replays:
            try:
                self._replays[present] = Replay(steps, changed, given)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.uses_graphs = False
                warnings.warn(f"Running without CUDA graphs: {error}", stacklevel=1)
        return self._replays.get(present)

    def _steps(
        self,
        sizes: list[int],
        buffer_names: list[str],
        state_names: list[str],
        changed: list[Tensor],
        given: list,
    ) -> None:
        """Take a step for each size. All tensors come in two flat lists, as a replay needs."""
        (weights, *rest), (step_sizes, all_rows, variance, *eta) = changed, given
        buffers = dict(zip(buffer_names, rest, strict=False))
        state = dict(zip(state_names, rest[len(buffers) :], strict=True))
        for step, size in enumerate(sizes):
            rows = None if all_rows is None else all_rows[:, step, :size]
            gradient = StepGradient(self.batch, eta, step, rows, variance, buffers)
            self.batch.optimizer.step(weights, state, gradient, step_sizes[:, :, step])


@dataclass
class StepGradient:
    """The gradient at one step of a block of noise, as an optimizer gets it."""

    batch: Batch
    paths: Eta
    step: int
    rows: Tensor | None
    variance: Tensor | None
    buffers: Tensors | None

    def __call__(self, weights: Tensor, at_end: bool = False) -> Tensor:
        total, *others = (
            self.batch.objective.gradient(weights, *self._conditions(at_end, draw))
            for draw in range(self.batch.draws)
        )
        return sum(others, total) / self.batch.draws if others else total

    def descend(self, weights: Tensor, step_size: Tensor) -> None:
        if self.batch.draws > 1:
            weights.addcmul_(step_size, self(weights), value=-1)
        else:
            self.batch.objective.descend(weights, step_size, *self._conditions(False, 0))

    def _conditions(self, at_end: bool, draw: int) -> tuple:
        batch, rows, eta = self.batch, self.rows, []
        for path, site, each in zip(
            self.paths, batch.objective.sites, batch.processes, strict=True
        ):
            if path is not None:
                masks = each.masks // batch.draws
                path = path[:, :, self.step + (at_end and each.correlated), draw * masks :]
                if rows is not None and site.follows_examples:
                    path = path[:, torch.arange(len(rows), device=rows.device)[:, None], rows]
                path = path[:, :, : masks if rows is None else min(masks, rows.shape[1])]
            eta.append(path)
        # Running statistics see each batch once, however often its gradient is asked for.
        buffers, self.buffers = self.buffers, None
        return eta, rows, self.variance, buffers
