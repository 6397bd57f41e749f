"""The gradient of the small convolutional network, with its sixteen filters along the lanes.

A tile of examples goes through the convolution and the hidden layer strip by strip, a strip being
one row of the convolution's output. The readout is a network of `dense_kernel`, whose inputs are
the hidden layer's pre-activations. It applies their ReLU and the noise. Those two leave most
derivatives in the pre-activations at zero, so the hidden layer's backward pass skips them.

A path's weights are, in this order: the filters as (tap, filter), their biases, the hidden layer as
(unit, position, filter), its biases, and the readout.
"""

from typing import NamedTuple

import numpy as np

from dropsde.engines.step_loop import Steps, batch_at, clear, step_loop
from dropsde.models.network import dense_kernel
from dropsde.simd.kernel import inline
from dropsde.simd.matrices import add_product, add_to_column, multiply_column, transpose
from dropsde.simd.sparse import Entries, list_entries, multiply_entries
from dropsde.simd.vector import LANES, WIDE, full_wide, load_wide, store, total, where

# The geometry of the convolution. A tap is one weight of a filter: (column, row, channel).
SIDE, STRIDE, PADDING = 5, 2, 2


class Problem(NamedTuple):
    """What stays fixed during a run."""

    readout: dense_kernel.Problem
    pixels: np.ndarray  # (example, channel, row, column), as bytes
    levels: np.ndarray  # (256): the number that each byte stands for


class Workspace(NamedTuple):
    """One thread's working memory, for one tile of examples."""

    tiles: dense_kernel.Workspace
    # (strip, example, padded column x row of the filter x channel). In this order the pixels under
    # a filter, its patch, lie side by side, and neighbouring patches overlap with no copy.
    patches: np.ndarray
    features: np.ndarray  # (strip, example x position x filter): the convolution after its ReLU
    # One strip's values. Forward they are its features, as (sixteen examples, position x filter,
    # example). Backward they are the derivative in those, as (example x position x filter).
    strip: np.ndarray
    errors: np.ndarray  # (unit x example): the derivative in the hidden layer's pre-activations
    # Those of the errors that are not zero, in two orders.
    by_example: Entries
    by_unit: Entries


@inline
def _prepare(problem: Problem, work: Workspace, steps: Steps, replica: int, step: int) -> None:
    """Lay out a step's targets and random numbers, and its patches if they fit in one tile.

    The cells of a replica then share them. Those of a larger batch are cut anew for each tile.
    """
    dense_kernel.prepare(problem.readout, work.tiles, steps, replica, step)
    if steps.sizes[step] <= problem.readout.tile:
        _cut_patches(problem, steps.rows[batch_at(steps, replica, step)], work.patches)


@inline
def _cut_patches(problem: Problem, examples: np.ndarray, patches: np.ndarray) -> None:
    """Copy the images of `examples` into `patches`, whose padding stays zero."""
    _, channels, rows, columns = problem.pixels.shape
    for position, example in enumerate(examples):
        for strip in range(len(patches)):
            out, top = patches[strip, position], STRIDE * strip - PADDING
            for row in range(max(0, top), min(rows, top + SIDE)):
                for channel in range(channels):
                    line, offset = (
                        problem.pixels[example, channel, row],
                        (row - top) * channels + channel,
                    )
                    for column in range(columns):
                        index = np.uint64(offset + (PADDING + column) * SIDE * channels)
                        out[index] = problem.levels[line[column]]


@inline
def convolutional_gradient(
    problem: Problem,
    work: Workspace,
    steps: Steps,
    at: tuple[int, ...],
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Overwrite `out` with the gradient of L + v R on the step's batch."""
    readout, (tiles, patches, features, _, errors, by_example, by_unit) = problem.readout, work
    transposed = feature_errors = work.strip
    memory, tile, width = tiles.memory, readout.tile, readout.layers[0].units
    strips, length, line = len(features), features.shape[1] // tile, patches.shape[2]
    # `hop` is the distance between two patches. `hidden` and `biases` are where the hidden layer's
    # weights and biases start.
    taps, hop = SIDE * SIDE * problem.pixels.shape[1], STRIDE * SIDE * problem.pixels.shape[1]
    hidden, inputs = (taps + 1) * WIDE, strips * length
    biases, examples = hidden + width * inputs, steps.rows[batch_at(steps, at[1], at[2])]
    zero = full_wide(out, 0)
    # The first tile overwrites the hidden layer's gradient.
    clear(out[:hidden])
    clear(out[biases:])
    for tile_number in range(dense_kernel.tiles_in(readout, len(examples))):
        tile_examples, preactivations = (
            examples[tile_number * tile :][:tile],
            dense_kernel.tile_start(readout, tile_number),
        )
        size = len(tile_examples)
        if len(examples) > tile:
            _cut_patches(problem, tile_examples, patches)
        # Forward: the hidden layer starts from its biases, and each strip adds its part.
        for unit in range(width):
            for i in range(0, tile, WIDE):
                store(memory, preactivations + unit * tile + i, zero + weights[biases + unit])
        for strip in range(strips):
            strip_patches, strip_features = patches[strip], features[strip]
            for i in range(0, length, WIDE):
                factors = (strip_patches, i // WIDE * hop, line, 1), (weights, 0, 0, WIDE)
                multiply_column((strip_features, i, length), *factors, (size, 1, taps))
            bias = load_wide(weights, taps * WIDE)
            for i in range(0, size * length, WIDE):
                preactivation = load_wide(strip_features, i) + bias
                store(strip_features, i, where(preactivation < 0, 0, preactivation))
            for first in range(0, size, WIDE):
                for i in range(0, length, LANES):
                    source = strip_features, first * length + i, length
                    transpose((transposed, first * length + i * WIDE, WIDE), source, size - first)
            factors = (
                (weights, hidden + strip * length, inputs, 1),
                (transposed, 0, length * WIDE, WIDE),
            )
            shape = width, (size + WIDE - 1) // WIDE, length
            add_product((memory, preactivations, tile), *factors, shape)

        # The readout, forward and backward, once for each draw of the noise.
        clear(errors)
        for draw in range(readout.draws):
            dense_kernel.add_tile_gradient(
                readout, tiles, steps, at, (draw, tile_number), weights, out
            )
            for unit in range(width):
                summed = zero
                for i in range(unit * tile, unit * tile + size, WIDE):
                    error = load_wide(memory, dense_kernel.slopes_start(readout) + i)
                    store(errors, i, load_wide(errors, i) + error)
                    summed += error
                out[biases + unit] += total(summed)

        # Backward, starting with the strip that is still in cache.
        list_entries(by_example, (errors, 0, 1, tile), size, width)
        list_entries(by_unit, (errors, 0, tile, 1), width, size)
        for strip in range(strips - 1, -1, -1):
            strip_patches, strip_features = patches[strip], features[strip]
            first, shape = hidden + strip * length, (size, length, width)
            multiply_entries(
                (feature_errors, 0, length), by_example, (weights, first, inputs), shape, False
            )
            summed = load_wide(out, taps * WIDE)
            for i in range(0, size * length, WIDE):
                feature_error = where(
                    load_wide(strip_features, i) > 0, load_wide(feature_errors, i), 0
                )
                store(feature_errors, i, feature_error)
                summed += feature_error
            store(out, taps * WIDE, summed)
            shape, adds = (width, length, size), tile_number > 0
            multiply_entries(
                (out, first, inputs), by_unit, (strip_features, 0, length), shape, adds
            )
            for i in range(0, length, WIDE):
                factors = (strip_patches, i // WIDE * hop, 1, line), (feature_errors, i, 0, length)
                add_to_column((out, 0, WIDE), *factors, (taps, 1, size))


advance_networks = step_loop(convolutional_gradient, _prepare)
