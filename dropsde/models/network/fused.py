"""The engines that run small dense and convolutional networks on their fused CPU kernels."""

import itertools
import math
from collections.abc import Sequence
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from dropsde.engines.batch import Batch
from dropsde.engines.compiled import RULES, LoopKernel
from dropsde.models.network import cnn_kernel, dense_kernel
from dropsde.models.network.cnn_kernel import SIDE, STRIDE
from dropsde.models.network.convolutional import SmallCNN
from dropsde.models.network.dense import DenseNetwork
from dropsde.noise.laws import GaussianProcess, MaskProcess
from dropsde.noise.philox import GROUP, in_groups
from dropsde.objectives.base import build_objective
from dropsde.objectives.pieces import as_taken
from dropsde.objectives.places import INPUTS, UNITS
from dropsde.objectives.sites import Site
from dropsde.scenario import Cell, support
from dropsde.simd.kernel import aligned
from dropsde.simd.sparse import Entries
from dropsde.simd.vector import WIDE, padded

# Beyond this, torch's matrix products are as fast, and use every core even for a single path.
MAX_WEIGHTS = 20_000
# The settings of cross-entropy, which the networks' kernels implement.
CLASSIFIERS = "criterion.kind=cross_entropy criterion.smoothing"
_ACTIVATIONS = {"linear": dense_kernel.LINEAR, "relu": dense_kernel.RELU, "tanh": dense_kernel.TANH}
# The widest that has been measured to be faster than torch's matrix products.
MAX_CNN_WIDTH = 4096


class DenseEngine(LoopKernel):
    """The base of the engines whose model is a dense network, or can be written as one."""

    implements: ClassVar[tuple[str, ...]] = (
        support.PLAIN_STEPS,
        support.STEP_SCHEDULE,
        support.MINIBATCHES,
        support.ONLINE,
        support.ON_UNITS,
        support.WINDOW,
        RULES,
        "model.kind model.width",
    )
    draws_own_masks = (GaussianProcess, MaskProcess)
    # The most examples in one tile.
    largest_tile = 128

    def layers(self, widths: Sequence[int], bias: bool, sites: dict[int, Site]) -> np.recarray:
        """Return the kernel's description of linear layers between these widths.

        `sites` holds each noise under the number of the layer that reads it.
        """
        layers = np.zeros(len(widths) - 1, dense_kernel.LAYER).view(np.recarray)
        units, outputs = np.array(widths[:-1]), np.array(widths[1:])
        layers.units, layers.outputs, layers.stride = units, outputs, outputs
        layers.weights[1:] = ((units + bias) * outputs).cumsum()[:-1]
        layers.row[1:] = (units + 1).cumsum()[:-1]
        position = 0
        for (k, site), sampler in zip(sites.items(), self.batch.samplers, strict=True):
            mask = dense_kernel.EXAMPLE_MASKS if site.per_example else dense_kernel.BATCH_MASK
            if self.makes_masks:
                mask = (
                    dense_kernel.DRAWN_NORMALS
                    if sampler.mask_source().gaussian
                    else dense_kernel.DRAWN_WORDS
                )
            layers.mask[k], layers.eta[k] = mask, position
            layers.purpose[k] = sampler.mask_source().purpose
            position += padded(site.place.width)
        return layers

    @staticmethod
    def reverse_axes(slots: Tensor) -> None:
        """Reorder a tensor's `slots` in place, so that the kernel holds it with its axes
        reversed.
        """
        slots.copy_(slots.clone().view(slots.shape[::-1]).permute(*reversed(range(slots.dim()))))

    def inputs(self, stored: Tensor) -> Tensor:
        """Return what the first layer reads, as (replica or 1, example, input)."""
        return as_taken(stored, self.batch.model).flatten(2)

    def network(self, layers: np.recarray, bias: bool) -> dense_kernel.Problem:
        """Return all that the kernel needs for a network of these layers on the training set."""
        batch, sample = self.batch, self.batch.objective.sample
        assert sample
        inputs = self.inputs(sample.train.inputs)
        targets = sample.train.targets.reshape(*inputs.shape[:2], -1).to(inputs.dtype)
        examples = batch.timeline.examples_per_step or 0
        return dense_kernel.Problem(
            inputs.contiguous().numpy(),
            targets.contiguous().numpy(),
            int(bias),
            batch.cell.criterion.classifies,
            float(getattr(batch.cell.criterion, "smoothing", 0)),
            np.asarray(layers).view(dense_kernel.LAYER),
            padded(math.ceil(examples / math.ceil(examples / self.largest_tile)), WIDE),
            int((layers.units + 1).sum() + layers.outputs[-1]),
            batch.passes.draws,
            examples,
            batch.replicas.seed,
            np.array(batch.replicas.numbers, np.int64),
        )

    def network_workspace(self, problem: dense_kernel.Problem) -> dense_kernel.Workspace:
        """Return one thread's memory for such a network, with the biases' rows of ones filled
        in.
        """
        layers, tile, dtype = problem.layers, problem.tile, problem.inputs.dtype
        tiles = math.ceil(problem.masks_per_draw / tile)
        height = int(layers["units"][0] + layers["outputs"][-1]) + 2
        memory = aligned((3 * problem.rows + tiles * height, tile), dtype)
        memory[layers["row"] + layers["units"]] = 1
        values = sum(padded(site.place.width) for site in self.batch.objective.sites)
        # A noise needs either words or normals. The other memory stays untouched and so unmapped.
        tiled, fresh = (problem.draws * tiles, values, tile), (in_groups(WIDE * values + GROUP),)
        draws = (
            aligned(shape, element) for shape in (tiled, fresh) for element in (np.int32, dtype)
        )
        return dense_kernel.Workspace(memory.reshape(-1), *draws)


class FusedDense(DenseEngine):
    """The engine of linear regression and of small multilayer perceptrons."""

    implements = (
        *DenseEngine.implements,
        CLASSIFIERS,
        "noise.at=hidden noise.at=inputs data.* model.depth model.hidden",
        "model.bias model.samples model.test_samples model.teacher.* model.activation=tanh",
        "model.init.* model.activation=linear dynamics.draws",
    )

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        model = cast(DenseNetwork, batch.model)
        settings, shape = model.settings, model.shape
        widths = math.prod(shape.inputs), *settings.hidden_widths, shape.outputs
        hidden = [place.name for place in model.places if place.role == "hidden"]
        depths = dict(zip(hidden, itertools.count(1))) | {INPUTS: 0, UNITS: len(widths) - 2}
        sites = {depths[site.place.name]: site for site in batch.objective.sites}
        layers = self.layers(widths, settings.bias, sites)
        layers.activation[1:] = _ACTIVATIONS[settings.nonlinearity]
        self.kernel, self.problem = (
            dense_kernel.advance_networks,
            self.network(layers, settings.bias),
        )
        self.template = np.zeros(padded(model.size, WIDE), batch.cell.precision)
        # A bias already follows its layer's weights, which only need to be transposed.
        self.slots = np.arange(model.size)
        for slots in model.unpack(torch.from_numpy(self.slots)).values():
            self.reverse_axes(slots)

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        if objection := super().declines(cell):
            return objection
        if build_objective(cell, [0]).model.size > MAX_WEIGHTS:
            return f"its kernel takes up to {MAX_WEIGHTS:,} weights"
        return None

    def workspace(self) -> dense_kernel.Workspace:
        return self.network_workspace(self.problem)


class FusedCNN(DenseEngine):
    """The engine of the small convolutional network. Its dense network is only the readout."""

    implements = (*DenseEngine.implements, CLASSIFIERS, "data.* dynamics.draws")
    largest_tile = 256

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        assert batch.objective.sample
        model, pixels = cast(SmallCNN, batch.model), batch.objective.sample.train.inputs[0]
        widths = model.width, model.shape.outputs
        layers = self.layers(widths, True, {0: batch.objective.sites[0]})
        layers.activation, layers.weights = (
            dense_kernel.RELU,
            model.size - (widths[0] + 1) * widths[1],
        )
        levels = as_taken(torch.arange(256, dtype=torch.uint8), model).numpy()
        self.kernel = cnn_kernel.advance_networks
        self.problem = cnn_kernel.Problem(
            self.network(layers, True), pixels.contiguous().numpy(), levels
        )
        self.template = np.zeros(padded(model.size, WIDE), batch.cell.precision)
        self.slots = np.arange(model.size)
        filters, *_, readout, _ = model.unpack(torch.from_numpy(self.slots)).values()
        for slots in (filters, readout):
            self.reverse_axes(slots)

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        if cell.model.width > MAX_CNN_WIDTH:
            return f"its kernel takes widths up to {MAX_CNN_WIDTH}"
        return super().declines(cell)

    def inputs(self, stored: Tensor) -> Tensor:
        # The kernel computes the readout's inputs itself.
        return self.batch.replicas.tensor(np.zeros((*stored.shape[:2], 0)))

    def workspace(self) -> cnn_kernel.Workspace:
        readout, (_, channels, *sides) = self.problem.readout, self.problem.pixels.shape
        width, dtype = self.batch.model.width, self.template.dtype
        strips, positions = (-(-side // STRIDE) for side in sides)
        shapes = (
            (strips, readout.tile, (STRIDE * (positions - 1) + SIDE) * SIDE * channels),
            (strips, readout.tile * positions * WIDE),
            (readout.tile * positions * WIDE,),
            (width * readout.tile,),
        )
        patches, features, strip, errors = (aligned(shape, dtype) for shape in shapes)
        return cnn_kernel.Workspace(
            self.network_workspace(readout),
            patches,
            features,
            strip,
            errors,
            Entries.allocate(readout.tile, width, dtype),
            Entries.allocate(width, readout.tile, dtype),
        )
