"""The small convolutional network on its CPU kernel."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from dropsde.engines.batch import Batch
from dropsde.models.network import cnn_kernel as kernel
from dropsde.models.network.cnn_kernel import SIDE, STRIDE
from dropsde.models.network.convolutional import CNN
from dropsde.models.network.fused import CLASSIFIERS, DenseEngine
from dropsde.models.network.kernel import RELU
from dropsde.objectives.pieces import as_taken
from dropsde.scenario import Cell
from dropsde.simd.kernel import aligned
from dropsde.simd.vector import WIDE, padded

# Beyond this, the hidden layer's weights leave the cache, and torch's matrix products are faster.
MAX_WIDTH = 512


class FusedCNN(DenseEngine):
    implements = (*DenseEngine.implements, CLASSIFIERS, "data.*")
    largest_tile = 256

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        assert batch.objective.sample
        model, pixels = cast(CNN, batch.model), batch.objective.sample.train.inputs[0]
        widths = model.width, model.shape.outputs
        layers = self.layers(widths, True, {0: batch.objective.sites[0]})
        layers.activation, layers.weights = RELU, model.size - (widths[0] + 1) * widths[1]
        levels = as_taken(torch.arange(256, dtype=torch.uint8), model).numpy()
        self.kernel = kernel.advance_networks
        self.problem = kernel.Problem(
            self.network(layers, True), pixels.contiguous().numpy(), levels
        )
        self.template = np.zeros(padded(model.size, WIDE), batch.cell.precision)
        self.slots = np.arange(model.size)
        filters, *_, readout, _ = model.unpack(torch.from_numpy(self.slots)).values()
        for slots in (filters, readout):
            self.reverse_axes(slots)

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        if cell.model.width > MAX_WIDTH:
            return f"its kernel takes widths up to {MAX_WIDTH}"
        return super().declines(cell)

    def inputs(self, stored: Tensor) -> Tensor:
        # The kernel computes the readout's inputs itself.
        return self.batch.replicas.tensor(np.zeros((*stored.shape[:2], 0)))

    def workspace(self) -> kernel.Workspace:
        readout, (_, channels, *sides) = self.problem.readout, self.problem.pixels.shape
        strips, positions = (-(-side // STRIDE) for side in sides)
        shapes = (
            (strips, readout.tile, (STRIDE * (positions - 1) + SIDE) * SIDE * channels),
            (strips, readout.tile, positions * WIDE),
            (readout.tile * positions * WIDE,),
            (self.batch.model.width * readout.tile,),
        )
        arrays = (aligned(shape, self.template.dtype) for shape in shapes)
        return kernel.Workspace(self.network_workspace(readout), *arrays)
