"""The torch engine, which runs any objective with any optimizer on any device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State
from dropsde.engines.devices import free_bytes
from dropsde.engines.graphs import GRAPH_STEPS, Graphs, graph_length
from dropsde.objectives.model import Tensors
from dropsde.objectives.optional import RunsModules, at_step, descend, working_values
from dropsde.objectives.pieces import keeping_views
from dropsde.objectives.sites import Site, split_off_gradient_noise
from dropsde.runtime.memory import let_allocator_keep_large_blocks
from dropsde.runtime.transfers import on_device
from dropsde.scenario import Cell, support

# Each graph keeps a step's working memory, and a large batch's step outlasts its launches anyway.
_FREE_MEMORY_PER_GRAPH = 32


class TorchEngine(Engine):
    """Takes each step with the objective's own gradient. Other engines are tested against it."""

    implements = (
        support.ANY_PROBLEM,
        support.ANY_PLACE,
        support.NOT_RESCALED,
        support.WINDOW,
        support.PLAIN_STEPS,
        support.STEP_SCHEDULE,
        support.MINIBATCHES,
        support.ONLINE,
        "criterion.* extra_noise.* dynamics.clip dynamics.max_norm dynamics.method",
        "dynamics.optimizer dynamics.draws",
    )

    @classmethod
    def implemented_for(cls, cell: Cell) -> tuple[str, ...]:
        return *cls.implements, *(f"dynamics.{key}" for key in cell.dynamics.optimizer_class.takes)

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        let_allocator_keep_large_blocks()
        replicas = batch.replicas
        self._graphs, self.uses_graphs = Graphs(), False
        if replicas.device.type == "cuda":
            values = math.prod(batch.shape) * working_values(batch.objective)
            room = free_bytes(str(replicas.device)) // _FREE_MEMORY_PER_GRAPH
            self.uses_graphs = values * replicas.dtype.itemsize <= room

    @torch.no_grad()
    def advance_block(self, state: State, count: int) -> None:
        batch, device, dtype = self.batch, self.batch.replicas.device, self.batch.replicas.dtype
        start, block = state.step, batch.take(state, count)
        step_sizes = on_device(block.step_sizes, device, dtype)[:, None, :, None]
        variances = on_device(block.variances.T, device, dtype) if block.is_averaged else None
        rows = None if block.rows is None else torch.as_tensor(block.rows, device=device).long()
        changed = [state.weights, *state.buffers.values(), *state.optimizer.values()]
        first = 0
        while first < count:
            sizes = block.sizes[first : first + GRAPH_STEPS[0]].tolist()
            replays = self.uses_graphs and self._repeats_its_kernels(state)
            if replays:
                sizes = sizes[: graph_length(sizes, batch.timeline.examples_per_step or 0)]
            elif self.uses_graphs:
                sizes = sizes[:1]  # The step after this one may allow a graph again.
            span = slice(first, first + len(sizes))
            eta = [
                path[:, :, first : span.stop + sampler.correlated, :, : sampler.width]
                if acts
                else None
                for path, acts, sampler in zip(block.eta, block.active, batch.samplers, strict=True)
            ]
            inputs = [
                step_sizes[:, :, span],
                None if rows is None else rows[:, span],
                None if variances is None else variances[span],
                *eta,
            ]
            steps = partial(self._steps, state, start + first, sizes)
            if replays:
                self._graphs.call(steps, tuple(sizes), changed, inputs)
            else:
                steps(inputs)
            first = span.stop

    def _repeats_its_kernels(self, state: State) -> bool:
        """Tell whether the next steps are sure to launch what earlier ones did, as a graph does."""
        objective, cell = self.batch.objective, self.batch.cell
        if isinstance(objective, RunsModules):
            return objective.repeats_its_kernels(state.weights)
        return not (cell.model.code or cell.criterion.code)

    def _steps(self, state: State, first_step: int, sizes: list[int], inputs: Sequence) -> None:
        """Take one step for each of `sizes`, which are the numbers of examples.

        `inputs` is flat, as a graph needs: the step sizes, the rows, the variances and each site's
        eta. Whatever else differs between steps must be added there, or a graph would freeze it.
        """
        step_sizes, all_rows, variances, *eta = inputs
        weights, buffers = state.weights, state.buffers
        # Cut once, because indexing step by step costs as much as a small model's arithmetic.
        by_step = [None if path is None else path.unbind(2) for path in eta]
        batches = [None] * len(sizes) if all_rows is None else all_rows.unbind(1)
        with keeping_views(weights):
            for step, (rows, size) in enumerate(zip(batches, step_sizes.unbind(2), strict=True)):
                if rows is not None and sizes[step] < rows.shape[1]:
                    rows = rows[:, : sizes[step]]
                variance = None if variances is None else variances[step, :, None]
                gradient = StepGradient(
                    self.batch, by_step, step, rows, variance, buffers, first_step
                )
                self.batch.optimizer.step(weights, state.optimizer, gradient, size)


@dataclass
class StepGradient:
    """The gradient at one step of a block of noise, as an optimizer gets it."""

    batch: Batch
    noise: Sequence[Sequence[Tensor] | None]  # by site and by step
    step: int
    rows: Tensor | None
    variance: Tensor | None
    buffers: Tensors
    # The run's step at which the block begins.
    first_step: int = 0
    # The buffers as they were before this step, once a gradient has updated them.
    _before: Tensors | None = None

    def __call__(self, weights: Tensor, at_end: bool = False) -> Tensor:
        return self.batch.passes.combine(partial(self._of_copy, weights, at_end))

    def descend(self, weights: Tensor, step_size: Tensor) -> None:
        if self.batch.passes.copies > 1 or self.batch.has_gradient_noise:
            weights.addcmul_(step_size, self(weights), value=-1)
            return
        with at_step(self.batch.objective, self.first_step + self.step, is_repeat=False):
            descend(
                self.batch.objective,
                weights,
                step_size,
                self._noise(False, 0),
                self.rows,
                self.variance,
                self.buffers,
            )

    def _of_copy(self, weights: Tensor, at_end: bool, copy: int | None) -> Tensor:
        """Return the gradient under one copy of the noise, or with eta = 0 if `copy` is None.

        Running statistics see each minibatch once, however often its gradient is asked for.
        """
        batch, is_repeat = self.batch, self._before is not None
        if self._before is not None:
            buffers = _copied(self._before)
        else:
            buffers, may_repeat = self.buffers, batch.passes.copies > 1 or batch.cell.uses_heun
            self._before = _copied(buffers) if may_repeat else buffers
        eta, added = split_off_gradient_noise(batch.objective.sites, self._noise(at_end, copy))
        with at_step(batch.objective, self.first_step + self.step, is_repeat):
            gradient = batch.objective.gradient(weights, eta, self.rows, self.variance, buffers)
        return gradient if added is None else gradient + added

    def _noise(self, at_end: bool, copy: int | None) -> list[Tensor | None]:
        """Return each site's eta as (cell, replica, example or 1, value), or None for no noise."""
        batch, eta = self.batch, []
        for steps, site, sampler in zip(
            self.noise, batch.objective.sites, batch.samplers, strict=True
        ):
            masks = None if steps is None else steps[self.step + (at_end and sampler.correlated)]
            if masks is not None and sampler.masks > 1:
                masks = self._of_examples(masks, site, copy or 0)
            eta.append(torch.zeros_like(masks) if masks is not None and copy is None else masks)
        return eta

    def _of_examples(self, masks: Tensor, site: Site, copy: int) -> Tensor:
        """Pick one copy's masks, and of those the ones for this step's examples."""
        rows = self.rows
        if (copies := self.batch.passes.copies) > 1:
            masks = masks.chunk(copies, dim=2)[copy]
        if rows is not None and site.follows_examples:
            return masks[:, torch.arange(len(rows), device=rows.device)[:, None], rows]
        return (
            masks
            if rows is None or rows.shape[1] >= masks.shape[2]
            else masks[:, :, : rows.shape[1]]
        )


def _copied(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def next_gradient(batch: Batch, state: State) -> StepGradient:
    """Return the gradient of the step that starts at `state`, and move its noise past that step."""
    step, block, tensor = state.step, batch.take(state, 1), batch.replicas.tensor
    eta = [
        path[..., : sampler.width].unbind(2)
        for path, sampler in zip(block.eta, batch.samplers, strict=True)
    ]
    rows = None
    if block.rows is not None:
        rows = torch.as_tensor(
            block.rows[:, 0, : block.sizes[0]], device=state.weights.device
        ).long()
    variance = tensor(block.variances) if block.is_averaged else None
    return StepGradient(batch, eta, 0, rows, variance, state.buffers, step)
