"""The gradient of the small convolutional network, with its sixteen filters along the lanes.

A tile of examples goes through the convolution and the hidden layer strip by strip, a strip being
one row of the convolution's output. The readout is a dense network on the hidden layer's drives.
"""

from typing import Any, NamedTuple

import numpy as np

from dropsde.engines.step_loop import Steps, batch_at, clear, step_loop
from dropsde.models.network import dense_kernel
from dropsde.simd.kernel import inline
from dropsde.simd.matrices import (
    add_inner_products,
    add_product,
    add_to_column,
    multiply,
    multiply_column,
)
from dropsde.simd.vector import WIDE, full_wide, load_wide, store, total, where

SIDE, STRIDE, PADDING = 5, 2, 2


class Problem(NamedTuple):
    """The weights are (tap, filter), a bias, (unit, position, filter), a bias, and the readout."""

    readout: dense_kernel.Problem
    pixels: np.ndarray  # (example, channel, row, column)
    levels: np.ndarray  # the number that each byte stands for


class Workspace(NamedTuple):
    tiles: dense_kernel.Workspace
    # (strip, example, padded column, row of the filter, channel). A patch is one run of it.
    patches: np.ndarray
    features: np.ndarray  # (strip, example, position x filter)
    pulls: np.ndarray  # the derivative in one strip's features
    errors: np.ndarray  # (unit x example): the derivative in the hidden layer's drives


@inline
def _prepare(problem: Problem, work: Workspace, steps: Steps, replica: int, step: int) -> None:
    dense_kernel.prepare(problem.readout, work.tiles, steps, replica, step)
    if steps.sizes[step] <= problem.readout.tile:
        _cut_patches(problem, steps.rows[batch_at(steps, replica, step)], work.patches)


@inline
def _cut_patches(problem: Problem, examples: Any, patches: Any) -> None:
    _, channels, rows, columns = problem.pixels.shape
    for position, example in enumerate(examples):
        for strip in range(len(patches)):
            out, top = patches[strip, position], STRIDE * strip - PADDING
            for row in range(max(0, top), min(rows, top + SIDE)):
                for channel in range(channels):
                    line, at = (
                        problem.pixels[example, channel, row],
                        (row - top) * channels + channel,
                    )
                    for column in range(columns):
                        place = np.uint64(at + (PADDING + column) * SIDE * channels)
                        out[place] = problem.levels[line[column]]


@inline
def convolutional_gradient(
    problem: Problem, work: Workspace, steps: Steps, at: Any, weights: Any, out: Any
) -> None:
    readout, (tiles, patches, features, pulls, errors) = problem.readout, work
    memory, tile, width = tiles.memory, readout.tile, readout.layers[0].units
    (strips, _, length), line = features.shape, patches.shape[2]
    taps, hop = SIDE * SIDE * problem.pixels.shape[1], STRIDE * SIDE * problem.pixels.shape[1]
    hidden, inputs = (taps + 1) * WIDE, strips * length
    biases, examples = hidden + width * inputs, steps.rows[batch_at(steps, at[1], at[2])]
    zero = full_wide(out, 0)
    clear(out)
    for number in range(dense_kernel.tiles_in(readout, len(examples))):
        own, drives = examples[number * tile :][:tile], dense_kernel.tile_start(readout, number)
        if len(examples) > tile:
            _cut_patches(problem, own, patches)
        for unit in range(width):
            for i in range(0, tile, WIDE):
                store(memory, drives + unit * tile + i, zero + weights[biases + unit])
        for strip in range(strips):
            cut, found = patches[strip], features[strip]
            for i in range(0, length, WIDE):
                factors = (cut, i // WIDE * hop, line, 1), (weights, 0, 0, WIDE)
                multiply_column((found, i, length), *factors, (len(own), 1, taps))
            bias = load_wide(weights, taps * WIDE)
            for i in range(0, len(own) * length, WIDE):
                drive = load_wide(found, (0, i)) + bias
                store(found, (0, i), where(drive < 0, 0, drive))
            factors = (weights, hidden + strip * length, inputs, WIDE), (found, 0, length, WIDE)
            add_inner_products((memory, drives, tile), *factors, (width, len(own), length // WIDE))

        clear(errors)
        for draw in range(readout.draws):
            dense_kernel.add_tile_gradient(readout, tiles, steps, at, (draw, number), weights, out)
            for unit in range(width):
                summed = zero
                for i in range(unit * tile, unit * tile + len(own), WIDE):
                    error = load_wide(memory, dense_kernel.slope_rows(readout) + i)
                    store(errors, i, load_wide(errors, i) + error)
                    summed += error
                out[biases + unit] += total(summed)

        for strip in range(strips - 1, -1, -1):
            cut, found, first = patches[strip], features[strip], hidden + strip * length
            factors = (errors, 0, 1, tile), (weights, first, WIDE, inputs)
            multiply((pulls, 0, length), *factors, (len(own), length // WIDE, width))
            summed = load_wide(out, taps * WIDE)
            for i in range(0, len(own) * length, WIDE):
                pull = where(load_wide(found, (0, i)) > 0, load_wide(pulls, i), 0)
                store(pulls, i, pull)
                summed += pull
            store(out, taps * WIDE, summed)
            factors = (errors, 0, tile, 1), (found, 0, WIDE, length)
            add_product((out, first, inputs), *factors, (width, length // WIDE, len(own)))
            for i in range(0, length, WIDE):
                factors = (cut, i // WIDE * hop, 1, line), (pulls, i, 0, length)
                add_to_column((out, 0, WIDE), *factors, (taps, 1, len(own)))


advance_networks = step_loop(convolutional_gradient, _prepare)
