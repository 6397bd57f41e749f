"""The engines that run matrix sensing and matrix completion on their fused CPU kernels."""

import math
from typing import Any, cast

import numpy as np
import torch

from dropsde.engines.batch import Batch, State
from dropsde.engines.compiled import CpuKernel
from dropsde.models.factorization import sensing_kernel
from dropsde.models.factorization.completion_kernel import (
    FIRST_USER_SLOT,
    Problem,
    Workspace,
    advance_paths,
)
from dropsde.models.factorization.model import Factors
from dropsde.models.factorization.settings import MatrixSensing
from dropsde.models.network import dense_kernel
from dropsde.models.network.fused import DenseEngine
from dropsde.noise.laws import GaussianProcess, MaskProcess
from dropsde.scenario import Cell, support
from dropsde.simd.kernel import aligned
from dropsde.simd.vector import LANES, WIDE, padded

# The largest rows x columns x width. Beyond it, torch's matrix products are as fast.
MAX_VOLUME = 2**15
# The kernel is compiled anew for each number of vectors in a row.
MAX_COMPLETION_WIDTH = 1024
# A block with so many ratings for each row gains more from packed weights than copying them costs.
RATINGS_TO_PACK = 8


class FusedSensing(DenseEngine):
    """The engine of sensing, and of completion's population loss.

    On a sample it runs the dense network that `sensing_kernel.SampleProblem` describes. On the
    population it keeps sixteen paths across the lanes.
    """

    implements = (
        *DenseEngine.implements,
        "model.target.* model.init.* model.samples model.label_noise model.sampling.*",
    )

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        model = cast(Factors, batch.model)
        self._entries, row_length = math.prod(model.shape), model.width
        if batch.objective.sample:
            row_length = padded(model.width, WIDE)
            layers = self.layers(
                [self._entries, model.width, 1], False, {1: batch.objective.sites[0]}
            )
            layers.stride[0], layers.weights[1] = row_length, self._entries * row_length
            summed = np.zeros(1, dense_kernel.LAYER)
            summed["units"], summed["outputs"], summed["stride"] = self._entries, 1, 1
            self.kernel = sensing_kernel.advance_on_samples
            by_unit = self.network(layers, False)
            networks = by_unit, by_unit._replace(layers=summed)
            self.problem = sensing_kernel.SampleProblem(
                *networks, self._affine(by_unit), *model.shape
            )
        else:
            self.kernel, self.across_lanes = sensing_kernel.advance_on_population, True
            tensors = model.target[0] @ model.target[1].mT, torch.cat(model.frequencies, 1).ravel()
            target, frequencies = (batch.replicas.tensor(tensor).numpy() for tensor in tensors)
            self.problem = sensing_kernel.PopulationProblem(target, frequencies, model.width)
        self.template = np.zeros(sum(model.shape) * row_length, batch.cell.precision)
        self.slots = np.arange(self.template.size).reshape(-1, row_length)[:, : model.width].ravel()

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        model = cast(MatrixSensing, cell.model)
        if math.prod(model.target.size) * model.width > MAX_VOLUME:
            return f"its kernel takes rows x columns x width up to {MAX_VOLUME:,}"
        return super().declines(cell)

    def _affine(self, sample: dense_kernel.Problem) -> np.ndarray:
        """Return the matrix that maps the entries of U V', followed by a 1, to the gradient in
        them.

        It is (replica, entry + 1, padded entry). It has no replicas if there are minibatches, or if
        going through the examples is less work.
        """
        inputs, entries = sample.inputs.astype(float), self._entries
        replicas, examples, _ = inputs.shape
        is_cheaper = entries <= examples and self.batch.cell.batch_size is None
        shape = replicas * is_cheaper, entries + 1, padded(entries, WIDE)
        affine = aligned(shape, self.batch.cell.precision)
        if is_cheaper:
            affine[..., :entries] = np.dstack([inputs, -sample.targets]).mT @ inputs * 2 / examples
        return affine

    def workspace(self) -> sensing_kernel.PopulationWorkspace | sensing_kernel.SampleWorkspace:
        width, size, dtype = self.batch.model.width, self.template.size, self.template.dtype
        if self.across_lanes:
            vectors = padded(width), size, self._entries
            return sensing_kernel.PopulationWorkspace(
                *(aligned((n * WIDE,), dtype) for n in vectors)
            )
        row = padded(width, WIDE)
        by_unit = (self._entries + 1) * row
        lengths = by_unit, padded(self._entries + 1, WIDE), by_unit + WIDE, size
        tiles = self.network_workspace(self.problem.by_unit)
        work = sensing_kernel.SampleWorkspace(tiles, *(aligned((n,), dtype) for n in lengths))
        work.weights[-row:] = 1
        return work


class FusedCompletion(CpuKernel):
    """The engine of completion on ratings or on sampled entries.

    It has a loop of its own, since a step touches few of the weights.
    """

    implements = (
        support.PLAIN_STEPS,
        support.STEP_SCHEDULE,
        support.MINIBATCHES,
        support.ONLINE,
        support.ON_UNITS,
        support.WINDOW,
        "dynamics.max_norm data.* model.kind model.width model.target.* model.init.*",
        "model.samples model.label_noise model.sampling.*",
    )
    draws_own_masks = (GaussianProcess, MaskProcess)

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
            batch.samplers[0].mask_source(),
            self.makes_masks,
        )
        slots = FIRST_USER_SLOT + min(self._examples // 2, model.shape[0])
        self._packed_values = (sum(model.shape) + slots) * self._units
        length = self._problem.slots + padded(slots * self._units, WIDE)
        self._weights = aligned((*batch.shape, length), dtype)

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        if not (cell.model.has_examples or cell.is_online):
            return FusedSensing.declines(cell)
        if cell.model.width > MAX_COMPLETION_WIDTH:
            return f"its kernel takes widths up to {MAX_COMPLETION_WIDTH}"
        if cell.noise.correlated and cell.per_example(cell.noise):
            return "its kernel has no correlated noise for each example"
        return super().declines(cell)

    def advance_block(self, state: State, count: int) -> None:
        # The state moves into an array with room for the kernel's slots.
        view = torch.from_numpy(self._weights)[..., : self._model.size]
        if state.weights.data_ptr() != view.data_ptr():
            state.weights = view.copy_(state.weights)
        weights, steps = self._weights.reshape(-1), self.take(state, count)
        packs = count * self._examples >= RATINGS_TO_PACK * sum(self._model.shape)

        def advance(work: Workspace, start: int, stop: int) -> None:
            cells = min(self.batch.shape[0], stop - start) if packs else 0
            packed = aligned((cells * self._packed_values,), weights.dtype)
            advance_paths(weights, packed, self._problem, steps, work, start, stop)

        self.share_out(advance, math.prod(self.batch.shape))

    def workspace(self) -> Workspace:
        rows = sum(self._model.shape)
        return Workspace.allocate(rows, self._examples, self._units, self.batch.cell.precision)
