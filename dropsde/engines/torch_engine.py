"""The torch engine, which runs any objective with any optimizer on any device."""

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State
from dropsde.objectives.model import Tensors
from dropsde.objectives.optional import RunsModules, at_step, descend
from dropsde.objectives.pieces import keeping_views
from dropsde.objectives.sites import Site, split_off_gradient_noise
from dropsde.scenario import Cell, support

# A small model's step costs less than launching its kernels, so a GPU replays this many at once.
GRAPH_STEPS = 16
# A recording holds a second copy of the weights, and a large model's step outlasts its launches.
_GRAPH_MAX_PARAMETERS = 2_000_000
# torch allows one recording at a time in a process.
_RECORDING = threading.Lock()


class Replay:
    """A function that is recorded once as a CUDA graph, and can then be called on other tensors.

    It takes two lists of tensors, and may change only those of the first. A graph always works on
    the same memory, so each call copies the tensors in, and the changed ones out again.
    """

    def __init__(
        self,
        function: Callable[..., None],
        changed: Sequence[Tensor],
        inputs: Sequence[Tensor | None],
    ) -> None:
        self._changed = [tensor.clone() for tensor in changed]
        self._inputs = [None if tensor is None else tensor.clone() for tensor in inputs]
        self._replay = capture(lambda: function(self._changed, self._inputs), changed[0].device)

    def __call__(self, changed: Sequence[Tensor], inputs: Sequence[Tensor | None]) -> None:
        for recorded, new in zip([*self._changed, *self._inputs], [*changed, *inputs], strict=True):
            if recorded is not None and new is not None:
                recorded.copy_(new)
        self._replay()
        for recorded, original in zip(self._changed, changed, strict=True):
            original.copy_(recorded)


def capture(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Record a function's work on a GPU, and return what replays it."""
    with _RECORDING, torch.cuda.device(device):
        # Once beforehand and on another stream, so that lazy set-up stays out of the recording.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # In the default mode, another thread's work on the GPU would spoil the recording.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            function()
    return graph.replay


class TorchEngine(Engine):
    """Takes each step with the objective's own gradient. Other engines are tested against it."""

    implements = (
        support.ANY_PROBLEM,
        support.ANY_PLACE,
        support.WINDOW,
        support.PLAIN_STEPS,
        support.STEP_SCHEDULE,
        support.MINIBATCHES,
        "criterion.* extra_noise.* dynamics.clip dynamics.max_norm dynamics.method",
        "dynamics.optimizer dynamics.draws",
    )

    @classmethod
    def implemented_for(cls, cell: Cell) -> tuple[str, ...]:
        return *cls.implements, *(f"dynamics.{key}" for key in cell.dynamics.optimizer_class.takes)

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        model = batch.model
        on_gpu = batch.replicas.device.type == "cuda"
        # A graph replays the same kernels, which a module or a user's function need not allow.
        is_replayable = not (isinstance(batch.objective, RunsModules) or batch.cell.model.code)
        self.uses_graphs = on_gpu and is_replayable and model.size <= _GRAPH_MAX_PARAMETERS
        # By which inputs are present, since a noise may start or stop during the run.
        self._replays: dict[tuple[bool, ...], Replay] = {}

    @torch.no_grad()
    def advance_block(self, state: State, count: int) -> None:
        batch, replicas = self.batch, self.batch.replicas
        start, block = state.step, batch.take(state, count)
        step_sizes = replicas.tensor(block.step_sizes)[:, None, :, None]
        variance = replicas.tensor(block.variances)[:, None] if block.variances.any() else None
        rows = None
        if block.rows is not None:
            rows = torch.as_tensor(block.rows, device=replicas.device).long()
        changed = [state.weights, *state.buffers.values(), *state.optimizer.values()]
        for first in range(0, count, GRAPH_STEPS):
            span = slice(first, first + GRAPH_STEPS)
            eta = [
                path[:, :, first : span.stop + sampler.correlated, :, : sampler.width]
                if acts
                else None
                for path, acts, sampler in zip(block.eta, block.active, batch.samplers, strict=True)
            ]
            inputs = [
                step_sizes[:, :, span],
                None if rows is None else rows[:, span],
                variance,
                *eta,
            ]
            sizes = block.sizes[span].tolist()
            steps = partial(
                self._steps, start + first, sizes, list(state.buffers), list(state.optimizer)
            )
            replay = None
            if self.uses_graphs and sizes == [batch.timeline.examples_per_step or 0] * GRAPH_STEPS:
                replay = self._replay_of(steps, changed, inputs)
            (replay or steps)(changed, inputs)

    def _replay_of(
        self, steps: partial, changed: list[Tensor], inputs: list[Tensor | None]
    ) -> Replay | None:
        """Return the recording of `steps`, or None if this model cannot be recorded."""
        present = tuple(tensor is not None for tensor in inputs)
        if present not in self._replays:
            try:
                self._replays[present] = Replay(steps, changed, inputs)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.uses_graphs = False
                warnings.warn(f"Running without CUDA graphs: {error}", stacklevel=1)
        return self._replays.get(present)

    def _steps(
        self,
        first_step: int,
        sizes: list[int],
        buffer_names: list[str],
        state_names: list[str],
        changed: list[Tensor],
        inputs: list,
    ) -> None:
        """Take one step for each of `sizes`, which are the numbers of examples.

        All tensors come in two flat lists, as a replay needs. `changed` has the weights, the
        buffers and the optimizer's state. `inputs` has the step sizes, the rows, the variance and
        each site's eta.
        """
        (weights, *rest), (step_sizes, all_rows, variance, *eta) = changed, inputs
        buffers = dict(zip(buffer_names, rest, strict=False))
        state = dict(zip(state_names, rest[len(buffers) :], strict=True))
        # Cut once, because indexing step by step costs as much as a small model's arithmetic.
        by_step = [None if path is None else path.unbind(2) for path in eta]
        batches = [None] * len(sizes) if all_rows is None else all_rows.unbind(1)
        with keeping_views(weights):
            for step, (rows, size) in enumerate(zip(batches, step_sizes.unbind(2), strict=True)):
                if rows is not None and sizes[step] < rows.shape[1]:
                    rows = rows[:, : sizes[step]]
                gradient = StepGradient(
                    self.batch, by_step, step, rows, variance, buffers, first_step
                )
                self.batch.optimizer.step(weights, state, gradient, size)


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
    variance = tensor(block.variances)[:, None] if block.variances.any() else None
    return StepGradient(batch, eta, 0, rows, variance, state.buffers, step)
