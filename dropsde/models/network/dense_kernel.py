"""The gradient of one small dense network, with the examples along the vector lanes.

This is backpropagation on L + v R, where v is 0 except in the `averaged` baseline. A layer's
weights are (input, output), and its bias is the weight of an input that is always 1.

A batch is cut into tiles, which are runs of examples few enough to stay in cache. Each quantity is
a row of a tile: one unit's value for all of the tile's examples. The cells of a replica share the
tiles of examples and of random numbers, which `prepare` lays out once for each step.
`engines.step_loop` explains the arguments `steps` and `at`, and `simd.matrices` the operands of the
products.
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
# Where a layer's masks come from. The block of eta holds either one for the whole batch or one for
# each example. Or the kernel draws them itself: as random words for dropout, or as normals.
NO_MASK, BATCH_MASK, EXAMPLE_MASKS, DRAWN_WORDS, DRAWN_NORMALS = range(5)
# The description of one layer of weights, together with the units that it reads.
LAYER = np.dtype(
    [
        (name, np.int64)
        for name in (
            "units",  # how many it reads, without the bias
            "outputs",
            "activation",  # what turns the units' pre-activations into their values
            "weights",  # the position of its first weight
            "stride",  # the distance between the weights of two units
            "row",  # the first unit's row in a tile
            "mask",  # where the units' masks come from
            "eta",  # the position of the first unit's noise within a mask
            "purpose",  # the noise's address in the random stream
        )
    ]
)


class Problem(NamedTuple):
    """What stays fixed during a run: the examples, the layers and the source of the masks."""

    inputs: np.ndarray  # (replica or 1, example, input)
    targets: np.ndarray  # (replica or 1, example, output), or one class for each example
    bias: int  # 1 if the layers have biases, and else 0
    classifies: bool  # whether the criterion is cross-entropy, and not the squared loss
    smoothing: float  # of the labels
    layers: np.ndarray  # (layer), of the type LAYER
    tile: int  # the number of examples in a tile, which fills whole wide vectors
    rows: int  # the number of rows for all layers' units and biases, and for the outputs
    draws: int  # the number of draws of the noise, over which the loss is averaged
    masks_per_draw: int  # the number of examples in a full batch
    seed: int
    replicas: np.ndarray  # (replica): their numbers, which address the random stream


class Workspace(NamedTuple):
    """One thread's working memory.

    `memory` is flat, and holds rows as long as a tile. It starts with three sections of
    `Problem.rows` rows each: the units' values, their slopes, and the derivatives of v R. A slope
    is first the derivative of a unit's value in its pre-activation, and after the backward pass
    that of the loss. The batch follows, tile by tile. Each tile has rows for the inputs, a row of
    ones, rows for the targets, and a row with each example's share of the loss.
    """

    memory: np.ndarray
    words: np.ndarray  # (draw x tile, value of eta, example): random words, for dropout
    normals: np.ndarray  # the same shape: normals, or the masks from the block of eta
    # Sixteen examples' draws in the order of the random stream, before they are transposed.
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
    """Return the number of tiles that so many examples fill."""
    return (examples + problem.tile - 1) // problem.tile


@inline
def slopes_start(problem: Problem) -> int:
    """Return where in the memory the section of the slopes starts."""
    return problem.rows * problem.tile


@inline
def tile_start(problem: Problem, tile_number: int) -> int:
    """Return where in the memory a tile of the batch starts."""
    height = problem.layers[0].units + problem.layers[-1].outputs + 2
    return (3 * problem.rows + tile_number * height) * problem.tile


@inline
def _gather(problem: Problem, memory: np.ndarray, examples: np.ndarray, replica: int) -> None:
    """Copy the inputs and targets of `examples` into the batch's tiles.

    Classes become one-hot targets, and all targets are smoothed.
    """
    tile, count, source = problem.tile, len(examples), min(replica, len(problem.inputs) - 1)
    inputs, outputs = problem.layers[0].units, problem.layers[-1].outputs
    has_classes = problem.targets.shape[2] < outputs
    # Copies of the last example fill up the last vector, and have no share of the loss.
    for position in range((count + WIDE - 1) // WIDE * WIDE):
        example = examples[min(position, count - 1)]
        start = tile_start(problem, position // tile) + position % tile
        for k in range(problem.inputs.shape[2]):
            memory[np.uint64(start + k * tile)] = problem.inputs[source, np.uint64(example), k]
        memory[start + inputs * tile] = 1
        start += (inputs + 1) * tile
        for k in range(outputs):
            target = problem.targets[source, example, 0 if has_classes else k]
            target = (1.0 if target == k else 0.0) if has_classes else target
            memory[start + k * tile] = (
                target * (1 - problem.smoothing) + problem.smoothing / outputs
            )
        memory[start + outputs * tile] = (position < count) / (count * problem.draws)


@inline
def _draw(
    problem: Problem, work: Workspace, layer: Any, replica: int, step: int, count: int
) -> None:
    """Draw one layer's random numbers for the `count` examples of a step, into tiles.

    The stream has them example by example, as the torch engine reads them, so each sixteen examples
    are transposed. The stream comes in whole groups, of which `skipped` words are an earlier
    example's.
    """
    tile, values = problem.tile, work.words.shape[1]
    width, tile_number = (layer.units + LANES - 1) // LANES * LANES, 0
    for draw in range(problem.draws):
        for first in range(0, count, tile):
            for column in range(0, min(tile, count - first), WIDE):
                position = (draw * problem.masks_per_draw + first + column) * width
                skipped, remaining = position % GROUP, min(WIDE, count - first - column)
                words = work.fresh_words[: in_groups(skipped + remaining * width)]
                replica_number = problem.replicas[replica]
                fill_words(
                    words, problem.seed, layer.purpose, replica_number, step, position - skipped
                )
                if layer.mask == DRAWN_NORMALS:
                    words_to_normals(words, work.fresh_normals)
                for unit in range(0, width, LANES):
                    start = (tile_number * values + layer.eta + unit) * tile + column
                    if layer.mask == DRAWN_NORMALS:
                        source = work.fresh_normals, skipped + unit, width
                        transpose((work.normals, start, tile), source, remaining)
                    else:
                        transpose(
                            (work.words, start, tile), (words, skipped + unit, width), remaining
                        )
            tile_number += 1


@inline
def add_tile_gradient(
    problem: Problem,
    work: Workspace,
    steps: Steps,
    at: tuple[int, ...],
    part: tuple[int, int],
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to `out` the gradient of L + v R on one `part`: the numbers of a draw and of a tile.

    If the inputs have an activation, the derivative in them is left at `slopes_start`, from where a
    caller can carry the backward pass on.
    """
    (draw, tile_number), memory, tile, layers = part, work.memory, problem.tile, problem.layers
    count, variance, top = steps.sizes[at[2]], steps.variances[at[2], at[0]], len(layers) - 1
    batch_rows, size = tile_start(problem, tile_number), min(tile, count - tile_number * tile)
    vectors, slopes = (size + WIDE - 1) // WIDE, slopes_start(problem)
    mask_span = (
        draw * tiles_in(problem, count) + tile_number,
        draw * problem.masks_per_draw + tile_number * tile,
        size,
    )
    output_rows, targets = (
        slopes - layers[top].outputs * tile,
        batch_rows + (layers[0].units + 1) * tile,
    )
    shares = targets + layers[top].outputs * tile
    # Inputs with neither a mask nor an activation are read from the batch, and not copied.
    is_masked = steps.is_noisy and layers[0].mask != NO_MASK
    input_rows = 0 if is_masked or layers[0].activation != LINEAR else batch_rows

    # Forward: activate and mask a layer's units in place, and multiply them into the next rows.
    for k in range(top + 1):
        layer = layers[k]
        rows = layer.row * tile if k else input_rows
        span = rows if k else batch_rows, vectors
        if k == top and variance > 0:
            _add_penalty(problem, memory, layer, span, shares, variance, weights, out)
        if k or input_rows != batch_rows:
            _activate(problem, work, steps, at, layer, span, mask_span)
        multiply(
            (memory, layers[k + 1].row * tile if k < top else output_rows, tile),
            (weights, layer.weights, 1, layer.stride),
            (memory, rows, WIDE, tile),
            (layer.outputs, vectors, layer.units + problem.bias),
        )

    # Backward: `errors` is where the loss's derivative in the current layer's outputs starts.
    errors = slopes + output_rows
    _store_errors(
        problem, memory, (errors, output_rows, targets, shares), layers[top].outputs, vectors
    )
    for k in range(top, -1, -1):
        layer = layers[k]
        rows = layer.row * tile if k else input_rows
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
            # v R's derivative in the top units lies one section further on.
            for row in range(errors, errors + layer.units * tile, tile):
                for i in range(row, row + vectors * WIDE, WIDE):
                    store(memory, i, load_wide(memory, i) + load_wide(memory, slopes + i))


@inline
def _activation(kind: int, preactivation: Any, one: Any) -> tuple[Any, Any]:
    """Return the activation's value and its derivative. `one` is a vector of ones."""
    if kind == RELU:
        return where(preactivation < 0, 0, preactivation), where(preactivation > 0, one, 0)
    if kind == TANH:
        value = tanh(preactivation)
        return value, one - value * value
    return preactivation, one


@inline
def _activate(
    problem: Problem, work: Workspace, steps: Steps, at: Any, layer: Any, span: tuple, masks: tuple
) -> None:
    """Write a layer's units and their slopes, both times the gain 1 + eta.

    `span` is where the pre-activations start, and the number of vectors in each row. `masks` is
    the tile's number among those of all draws, its first mask in the block of eta, and its number
    of examples.
    """
    memory, tile, one = work.memory, problem.tile, full_wide(work.memory, 1)
    (cell, replica, _, noise_step), (source, vectors), (tile_number, first, size) = (
        at,
        span,
        masks,
    )
    mask, kind = layer.mask if steps.is_noisy else NO_MASK, layer.activation
    eta, coefficients = steps.eta[cell, replica, noise_step], steps.masks[at[2]]
    drop_below, kept = full_wide(work.words, coefficients[0, cell]), one + coefficients[2, cell]
    amplitude = full_wide(memory, coefficients[1, cell] if mask == DRAWN_NORMALS else 1.0)
    drawn = (tile_number * work.words.shape[1] + layer.eta) * tile
    if mask == EXAMPLE_MASKS:
        for column in range(0, size, WIDE):
            for unit in range(0, layer.units, LANES):
                masks_of_examples = (
                    eta,
                    (first + column) * eta.shape[1] + layer.eta + unit,
                    eta.shape[1],
                )
                transpose(
                    (work.normals, drawn + unit * tile + column, tile),
                    masks_of_examples,
                    size - column,
                )
    values, slopes = layer.row * tile, (layer.row + problem.rows) * tile
    for unit in range(layer.units):
        gain = (
            one + eta[first // problem.masks_per_draw, layer.eta + unit]
            if mask == BATCH_MASK
            else one
        )
        for i in range(unit * tile, unit * tile + vectors * WIDE, WIDE):
            if mask == DRAWN_WORDS:
                gain = where(load_wide(work.words, (0, 0, drawn + i)) < drop_below, 0, kept)
            elif mask >= EXAMPLE_MASKS:
                gain = one + amplitude * load_wide(work.normals, (0, 0, drawn + i))
            value, slope = _activation(kind, load_wide(memory, source + i), one)
            store(memory, values + i, value * gain)
            store(memory, slopes + i, slope * gain)


@inline
def _add_penalty(
    problem: Problem,
    memory: np.ndarray,
    layer: Any,
    span: tuple[int, int],
    shares: int,
    variance: float,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add v R's gradient in the readout to `out`, and store its derivative in the top units.

    With h_j a unit's value without noise and W_j its outgoing weights, R = sum_j mean(h_j^2)
    |W_j|^2. The stored derivative is the one in the pre-activations.
    """
    (source, vectors), tile, one = span, problem.tile, full_wide(memory, 1)
    derivatives = (layer.row + 2 * problem.rows) * tile
    for unit in range(layer.units):
        first, square, energy = layer.weights + unit * layer.stride, 0.0, full_wide(memory, 0)
        for k in range(first, first + layer.outputs):
            square += weights[k] * weights[k]
        for i in range(0, vectors * WIDE, WIDE):
            preactivation = load_wide(memory, source + unit * tile + i)
            value, slope = _activation(layer.activation, preactivation, one)
            weighted = value * load_wide(memory, shares + i) * (2 * variance)
            energy += weighted * value
            store(memory, derivatives + unit * tile + i, weighted * slope * square)
        for k in range(first, first + layer.outputs):
            out[k] += total(energy) * weights[k]


@inline
def _store_errors(
    problem: Problem,
    memory: np.ndarray,
    starts: tuple[int, int, int, int],
    outputs: int,
    vectors: int,
) -> None:
    """Store the loss's derivative in each output, times the example's share of the loss.

    That is 2 (output - target) for the squared loss, and softmax(output) sum(target) - target for
    cross-entropy. `starts` holds where the errors, the outputs, the targets and the shares start.
    """
    (errors, values, targets, shares), tile = starts, problem.tile
    for column in range(0, vectors * WIDE, WIDE):
        share, entries = load_wide(memory, shares + column), range(column, outputs * tile, tile)
        scale = full_wide(memory, 1)
        if problem.classifies:
            largest, mass, target_mass = load_wide(memory, values + column), scale * 0, scale * 0
            for i in entries:
                logit = load_wide(memory, values + i)
                largest = where(logit > largest, logit, largest)
            for i in entries:
                odds = exp(load_wide(memory, values + i) - largest)
                store(memory, values + i, odds)
                mass, target_mass = mass + odds, target_mass + load_wide(memory, targets + i)
            scale = target_mass / mass
        else:
            share += share
        for i in entries:
            error = load_wide(memory, values + i) * scale - load_wide(memory, targets + i)
            store(memory, errors + i, error * share)


@inline
def dense_gradient(
    problem: Problem,
    work: Workspace,
    steps: Steps,
    at: tuple[int, ...],
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Overwrite `out` with the gradient on the step's batch, as a mean over the noise's draws."""
    clear(out)
    for draw in range(problem.draws):
        for tile_number in range(tiles_in(problem, steps.sizes[at[2]])):
            add_tile_gradient(problem, work, steps, at, (draw, tile_number), weights, out)


advance_networks = step_loop(dense_gradient, prepare)
