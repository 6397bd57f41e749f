"""Matrix sensing on its CPU kernels, of which one also takes completion's population."""

import math
from typing import cast

import numpy as np
import torch

from dropsde.engines.batch import Batch
from dropsde.models.factorization import sensing_kernel as kernel
from dropsde.models.factorization.model import Factors
from dropsde.models.factorization.settings import MatrixSensing
from dropsde.models.network.fused import DenseEngine
from dropsde.models.network.kernel import LAYER, Problem
from dropsde.scenario import Cell
from dropsde.simd.kernel import aligned
from dropsde.simd.vector import WIDE, padded

# Of rows x columns x width. Beyond it, torch's matrix products are as fast.
MAX_VOLUME = 2**15


class FusedSensing(DenseEngine):
    implements = (
        *DenseEngine.implements,
        "model.target.* model.init.* model.samples model.label_noise model.sampling.*",
    )

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        model = cast(Factors, batch.model)
        self._entries, row = math.prod(model.shape), model.width
        if batch.objective.sample:
            row = padded(model.width, WIDE)
            layers = self.layers(
                [self._entries, model.width, 1], False, {1: batch.objective.sites[0]}
            )
            layers.stride[0], layers.weights[1] = row, self._entries * row
            summed = np.zeros(1, LAYER)
            summed["units"], summed["outputs"], summed["stride"] = self._entries, 1, 1
            self.kernel = kernel.advance_on_samples
            by_unit = self.network(layers, False)
            networks = by_unit, by_unit._replace(layers=summed)
            self.problem = kernel.Sampled(*networks, self._affine(by_unit), *model.shape)
        else:
            self.kernel, self.across_lanes = kernel.advance_on_population, True
            tensors = model.target[0] @ model.target[1].mT, torch.cat(model.frequencies, 1).ravel()
            target, frequencies = (batch.replicas.tensor(each).numpy() for each in tensors)
            self.problem = kernel.Population(target, frequencies, model.width)
        self.template = np.zeros(sum(model.shape) * row, batch.cell.precision)
        self.slots = np.arange(self.template.size).reshape(-1, row)[:, : model.width].ravel()

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        model = cast(MatrixSensing, cell.model)
        if math.prod(model.target.size) * model.width > MAX_VOLUME:
            return f"its kernel takes rows x columns x width up to {MAX_VOLUME:,}"
        return super().declines(cell)

    def _affine(self, sample: Problem) -> np.ndarray:
        """Return the gradient in U V' as a matrix, where that is less work than the examples."""
        inputs, entries = sample.inputs.astype(float), self._entries
        replicas, examples, _ = inputs.shape
        is_cheaper = entries <= examples and self.batch.cell.batch_size is None
        shape = replicas * is_cheaper, entries + 1, padded(entries, WIDE)
        affine = aligned(shape, self.batch.cell.precision)
        if is_cheaper:
            affine[..., :entries] = np.dstack([inputs, -sample.targets]).mT @ inputs * 2 / examples
        return affine

    def workspace(self) -> kernel.PopulationWorkspace | kernel.SampledWorkspace:
        width, size, dtype = self.batch.model.width, self.template.size, self.template.dtype
        if self.across_lanes:
            vectors = padded(width), size, self._entries
            return kernel.PopulationWorkspace(*(aligned((n * WIDE,), dtype) for n in vectors))
        row = padded(width, WIDE)
        by_unit = (self._entries + 1) * row
        lengths = by_unit, padded(self._entries + 1, WIDE), by_unit + WIDE, size
        tiles = self.network_workspace(self.problem.by_unit)
        work = kernel.SampledWorkspace(tiles, *(aligned((n,), dtype) for n in lengths))
        work.weights[-row:] = 1
        return work
