"""The gradient of one small dense network, with the examples along the vector lanes.

A layer's weights are (input, output), and its bias is the weight of an input that is always 1.
A batch is cut into tiles that stay in cache. Each quantity is a row of a tile: one unit's value
for all of the tile's examples. The cells of a replica share the tiles of examples and of draws.
"""

from typing import Any, NamedTuple

import numpy as np

from dropsde.engines.step_loop import Steps, batch_at, clear, step_loop
from dropsde.noise.philox import GROUP, fill_words, in_groups, words_to_normals
from dropsde.simd.exponential import exp, tanh
from dropsde.simd.kernel import inline
from dropsde.simd.matrices import add_inner_products, multiply, scale_by_product, transpose
from dropsde.simd.vector import LANES, WIDE, full_wide, load_wide, store, total, where

LINEAR, RELU, TANH = range(3)
# Where a layer's masks come from: the block of noise, or draws that the kernel makes.
NO_MASK, BATCH_MASK, EXAMPLE_MASKS, DRAWN_WORDS, DRAWN_NORMALS = range(5)
# A layer of weights, together with the units that it reads.
LAYER = np.dtype(
    [
        (name, np.int64)
        for name in (
            "units",
            "outputs",
            "activation",  # of the units
            "weights",  # the first one's position
            "stride",  # between the weights of two units
            "row",  # of the first unit
            "mask",
            "eta",  # the position of the first unit's noise
            "purpose",  # the noise's address in the random stream
        )
    ]
)


class Problem(NamedTuple):
    inputs: np.ndarray  # (replica or 1, example, input)
    targets: np.ndarray  # (replica or 1, example, output), or one class for each example
    bias: int  # 1 or 0
    classifies: bool
    smoothing: float
    layers: np.ndarray
    tile: int  # its examples, in whole wide vectors
    rows: int  # of all layers' units and biases, and of the outputs
    draws: int  # of the noise, over which the loss is averaged
    masks: int  # in each draw
    levels: np.ndarray  # (coefficient, cell), as `TabulatedProcess.coefficients` gives them
    seed: int
    replicas: np.ndarray


class Workspace(NamedTuple):
    # The rows of the values, then those of their derivatives and of R's, and then the batch. Each
    # tile of that has the inputs, ones, the targets, and each example's share of the loss.
    memory: np.ndarray
    words: np.ndarray  # (draw x tile, value of eta, example)
    normals: np.ndarray  # the same
    # Sixteen examples' draws in the order of the random stream.
    fresh_words: np.ndarray
    fresh_normals: np.ndarray


@inline
def prepare(problem: Problem, work: Workspace, steps: Steps, replica: int, step: int) -> None:
    """Lay a step's examples and random numbers out in tiles."""
    if step == 0 or steps.rows.shape[1] > 1:
        _gather(problem, work.memory, steps.rows[batch_at(steps, replica, step)], replica)
    for layer in problem.layers:
        if steps.is_noisy and layer.mask >= DRAWN_WORDS:
            _draw(problem, work, layer, replica, steps.first + step, steps.sizes[step])


@inline
def tiles_in(problem: Problem, examples: int) -> int:
    return (examples + problem.tile - 1) // problem.tile


@inline
def slope_rows(problem: Problem) -> int:
    return problem.rows * problem.tile


@inline
def tile_start(problem: Problem, number: int) -> int:
    height = problem.layers[0].units + problem.layers[-1].outputs + 2
    return (3 * problem.rows + number * height) * problem.tile


@inline
def _gather(problem: Problem, memory: Any, examples: Any, replica: int) -> None:
    tile, count, own = problem.tile, len(examples), min(replica, len(problem.inputs) - 1)
    inputs, outputs = problem.layers[0].units, problem.layers[-1].outputs
    has_classes = problem.targets.shape[2] < outputs
    # The last example fills its vector up, with no share of the loss.
    for position in range((count + WIDE - 1) // WIDE * WIDE):
        example = examples[min(position, count - 1)]
        at = tile_start(problem, position // tile) + position % tile
        for k in range(problem.inputs.shape[2]):
            memory[np.uint64(at + k * tile)] = problem.inputs[own, np.uint64(example), k]
        memory[at + inputs * tile] = 1
        at += (inputs + 1) * tile
        for k in range(outputs):
            target = problem.targets[own, example, 0 if has_classes else k]
            target = (1.0 if target == k else 0.0) if has_classes else target
            memory[at + k * tile] = target * (1 - problem.smoothing) + problem.smoothing / outputs
        memory[at + outputs * tile] = (position < count) / (count * problem.draws)


@inline
def _draw(
    problem: Problem, work: Workspace, layer: Any, replica: int, step: int, count: int
) -> None:
    tile, values = problem.tile, work.words.shape[1]
    width, number = (layer.units + LANES - 1) // LANES * LANES, 0
    for draw in range(problem.draws):
        for first in range(0, count, tile):
            for column in range(0, min(tile, count - first), WIDE):
                position = (draw * problem.masks + first + column) * width
                skipped, left = position % GROUP, min(WIDE, count - first - column)
                words = work.fresh_words[: in_groups(skipped + left * width)]
                own = problem.replicas[replica]
                fill_words(words, problem.seed, layer.purpose, own, step, position - skipped)
                if layer.mask == DRAWN_NORMALS:
                    words_to_normals(words, work.fresh_normals)
                for unit in range(0, width, LANES):
                    at = (number * values + layer.eta + unit) * tile + column
                    if layer.mask == DRAWN_NORMALS:
                        source = work.fresh_normals, skipped + unit, width
                        transpose((work.normals, at, tile), source, left)
                    else:
                        transpose((work.words, at, tile), (words, skipped + unit, width), left)
            number += 1


@inline
def add_tile_gradient(
    problem: Problem, work: Workspace, steps: Steps, at: Any, part: Any, weights: Any, out: Any
) -> None:
    """Add to `out` the gradient of L + variance * R on one `part`: a draw and a tile.

    Where the inputs have an activation, the derivative in them is left in their `slope_rows`.
    """
    (draw, number), memory, tile, layers = part, work.memory, problem.tile, problem.layers
    count, variance, top = steps.sizes[at[2]], steps.variances[at[0]], len(layers) - 1
    batch, size = tile_start(problem, number), min(tile, count - number * tile)
    vectors, slopes = (size + WIDE - 1) // WIDE, slope_rows(problem)
    masks = draw * tiles_in(problem, count) + number, draw * problem.masks + number * tile, size
    last, targets = slopes - layers[top].outputs * tile, batch + (layers[0].units + 1) * tile
    shares = targets + layers[top].outputs * tile
    # Inputs that stay as they are, are read where they lie.
    is_masked = steps.is_noisy and layers[0].mask != NO_MASK
    lowest = 0 if is_masked or layers[0].activation != LINEAR else batch

    for k in range(top + 1):
        layer = layers[k]
        rows = layer.row * tile if k else lowest
        span = rows if k else batch, vectors
        if k == top and variance > 0:
            _penalize(problem, memory, layer, span, shares, variance, weights, out)
        if k or lowest != batch:
            _activate(problem, work, steps, at, layer, span, masks)
        multiply(
            (memory, layers[k + 1].row * tile if k < top else last, tile),
            (weights, layer.weights, 1, layer.stride),
            (memory, rows, WIDE, tile),
            (layer.outputs, vectors, layer.units + problem.bias),
        )

    errors = slopes + last
    _errors(problem, memory, (errors, last, targets, shares), layers[top].outputs, vectors)
    for k in range(top, -1, -1):
        layer = layers[k]
        rows = layer.row * tile if k else lowest
        add_inner_products(
            (out, layer.weights, layer.stride),
            (memory, rows, tile, WIDE),
            (memory, errors, tile, WIDE),
            (layer.units + problem.bias, layer.outputs, vectors),
        )
        if k == 0 and layer.activation == LINEAR:
            break
        scale_by_product(
            (memory, slopes + rows, tile),
            (weights, layer.weights, layer.stride, 1),
            (memory, errors, WIDE, tile),
            (layer.units, vectors, layer.outputs),
        )
        errors = slopes + rows
        if k == top and variance > 0:
            for row in range(errors, errors + layer.units * tile, tile):
                for i in range(row, row + vectors * WIDE, WIDE):
                    store(memory, i, load_wide(memory, i) + load_wide(memory, slopes + i))


@inline
def _activation(kind: int, drive: Any, one: Any) -> tuple[Any, Any]:
    """Return the value and the derivative."""
    if kind == RELU:
        return where(drive < 0, 0, drive), where(drive > 0, one, 0)
    if kind == TANH:
        value = tanh(drive)
        return value, one - value * value
    return drive, one


@inline
def _activate(
    problem: Problem, work: Workspace, steps: Steps, at: Any, layer: Any, span: Any, masks: Any
) -> None:
    """Write a layer's units and their derivatives, both times the mask."""
    memory, tile, one = work.memory, problem.tile, full_wide(work.memory, 1)
    (cell, replica, _, step), (source, vectors), (number, first, size) = at, span, masks
    mask, kind = layer.mask if steps.is_noisy else NO_MASK, layer.activation
    eta, levels = steps.eta[cell, replica, step], problem.levels
    drop_below, kept = full_wide(work.words, levels[0, cell]), one + levels[2, cell]
    kick = full_wide(memory, levels[1, cell] if mask == DRAWN_NORMALS else 1.0)
    drawn = (number * work.words.shape[1] + layer.eta) * tile
    if mask == EXAMPLE_MASKS:
        for column in range(0, size, WIDE):
            for unit in range(0, layer.units, LANES):
                given = eta, (first + column) * eta.shape[1] + layer.eta + unit, eta.shape[1]
                transpose((work.normals, drawn + unit * tile + column, tile), given, size - column)
    values, slopes = layer.row * tile, (layer.row + problem.rows) * tile
    for unit in range(layer.units):
        gain = one + eta[first // problem.masks, layer.eta + unit] if mask == BATCH_MASK else one
        for i in range(unit * tile, unit * tile + vectors * WIDE, WIDE):
            if mask == DRAWN_WORDS:
                gain = where(load_wide(work.words, (0, 0, drawn + i)) < drop_below, 0, kept)
            elif mask >= EXAMPLE_MASKS:
                gain = one + kick * load_wide(work.normals, (0, 0, drawn + i))
            value, slope = _activation(kind, load_wide(memory, source + i), one)
            store(memory, values + i, value * gain)
            store(memory, slopes + i, slope * gain)


@inline
def _penalize(
    problem: Problem,
    memory: Any,
    layer: Any,
    span: tuple[int, int],
    shares: int,
    variance: float,
    weights: Any,
    out: Any,
) -> None:
    """Add variance * R's gradient in the readout, and store its derivative in the units' drives.

    R is the sum over the units of their mean square times their squared outgoing weights.
    """
    (source, vectors), tile, one = span, problem.tile, full_wide(memory, 1)
    pulls = (layer.row + 2 * problem.rows) * tile
    for unit in range(layer.units):
        first, square, energy = layer.weights + unit * layer.stride, 0.0, full_wide(memory, 0)
        for k in range(first, first + layer.outputs):
            square += weights[k] * weights[k]
        for i in range(0, vectors * WIDE, WIDE):
            drive = load_wide(memory, source + unit * tile + i)
            value, slope = _activation(layer.activation, drive, one)
            weighted = value * load_wide(memory, shares + i) * (2 * variance)
            energy += weighted * value
            store(memory, pulls + unit * tile + i, weighted * slope * square)
        for k in range(first, first + layer.outputs):
            out[k] += total(energy) * weights[k]


@inline
def _errors(problem: Problem, memory: Any, starts: Any, outputs: int, vectors: int) -> None:
    """Store the loss's derivative in each output."""
    (errors, values, targets, shares), tile = starts, problem.tile
    for column in range(0, vectors * WIDE, WIDE):
        share, own = load_wide(memory, shares + column), range(column, outputs * tile, tile)
        scale = full_wide(memory, 1)
        if problem.classifies:
            largest, mass, wanted = load_wide(memory, values + column), scale * 0, scale * 0
            for i in own:
                logit = load_wide(memory, values + i)
                largest = where(logit > largest, logit, largest)
            for i in own:
                odds = exp(load_wide(memory, values + i) - largest)
                store(memory, values + i, odds)
                mass, wanted = mass + odds, wanted + load_wide(memory, targets + i)
            scale = wanted / mass
        else:
            share += share
        for i in own:
            error = load_wide(memory, values + i) * scale - load_wide(memory, targets + i)
            store(memory, errors + i, error * share)


@inline
def dense_gradient(
    problem: Problem, work: Workspace, steps: Steps, at: Any, weights: Any, out: Any
) -> None:
    clear(out)
    for draw in range(problem.draws):
        for number in range(tiles_in(problem, steps.sizes[at[2]])):
            add_tile_gradient(problem, work, steps, at, (draw, number), weights, out)


advance_networks = step_loop(dense_gradient, prepare)
