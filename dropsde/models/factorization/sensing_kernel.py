"""The CPU kernels of matrix sensing, one of which also serves completion's population loss.

A path's weights are the rows of U and then those of V. Each kernel descends on L + v R, where v is
0 except in the `averaged` baseline. `simd.matrices` explains the operands of the products.
"""

from typing import NamedTuple

import numpy as np

from dropsde.engines.step_loop import Steps, clear, step_loop
from dropsde.models.network import dense_kernel
from dropsde.simd.kernel import inline
from dropsde.simd.matrices import add_inner_products, multiply, multiply_by_lane, transpose
from dropsde.simd.vector import LANES, WIDE, full_wide, load, load_wide, store


class PopulationProblem(NamedTuple):
    """What stays fixed while factors descend on the population loss."""

    target: np.ndarray  # (row, column)
    frequencies: np.ndarray  # (row + column): the weights p of the rows, then q of the columns
    width: int


class PopulationWorkspace(NamedTuple):
    """One thread's working memory. Each value is a vector of sixteen paths."""

    gains: np.ndarray  # (padded unit x path): 1 + eta
    scaled: np.ndarray  # (row + column) x unit x path: the factors times the gains
    residual: np.ndarray  # (row x column x path)


@inline
def population_gradient(
    problem: PopulationProblem,
    work: PopulationWorkspace,
    steps: Steps,
    at: tuple[int, ...],
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Overwrite `out` with the gradient of the population loss, for a path in each of the lanes.

    With G = diag(1 + eta), the loss is sum_ab p_a q_b (U G V' - M)_ab^2. Its residual is E_ab = 2
    p_a q_b (U G V' - M)_ab, and its gradients in U and V are E V G and E' U G. The regularizer is R
    = sum_j (p . u_j^2) (q . v_j^2).
    """
    (rows, columns), width, (gains, scaled, residual) = problem.target.shape, problem.width, work
    row, path = width * WIDE, at[1] * WIDE
    v_start, end = rows * row, (rows + columns) * row
    cells, replicas, length, _, values = steps.eta.shape
    # Bring the sixteen paths' eta into the lanes, and scale both factors by 1 + eta.
    for unit in range(0, width, LANES):
        eta = steps.eta, (path * length + at[3]) * values + unit, length * values
        transpose((gains, unit * WIDE, WIDE), eta, cells * replicas - path)
    for unit in range(0, row, WIDE):
        gain = 1 + load_wide(gains, unit)
        for i in range(unit, end, row):
            store(scaled, i, load_wide(weights, i) * gain)

    # The residual E, weighted and doubled.
    line = columns * WIDE
    operands = (scaled, 0, row, WIDE), (weights, v_start, row, WIDE)
    multiply_by_lane((residual, 0, line), *operands, (rows, columns, width))
    for a in range(rows):
        for b in range(columns):
            i = a * line + b * WIDE
            weight = problem.frequencies[a] * problem.frequencies[rows + b]
            store(residual, i, (load_wide(residual, i) - problem.target[a, b]) * (weight + weight))
    # The gradient in U, and then with E transposed that in V.
    for factor, other, along, across, count, terms in (
        (0, v_start, line, WIDE, rows, columns),
        (v_start, 0, WIDE, line, columns, rows),
    ):
        operands = (residual, 0, along, across), (scaled, other, WIDE, row)
        multiply_by_lane((out, factor, row), *operands, (count, width, terms))

    if steps.is_averaged:
        variance, all_rows = 2 * load_wide(steps.variances, (at[2], path)), rows + columns
        for unit in range(0, row, WIDE):
            for factor, factor_end, other, other_end in (
                (0, rows, rows, all_rows),
                (rows, all_rows, 0, rows),
            ):
                square = full_wide(out, 0)
                for a in range(other, other_end):
                    value = load_wide(weights, a * row + unit)
                    square += value * value * problem.frequencies[a]
                for a in range(factor, factor_end):
                    i, pull = a * row + unit, variance * square * problem.frequencies[a]
                    store(out, i, load_wide(out, i) + pull * load_wide(weights, i))


class SampleProblem(NamedTuple):
    """A sample of measurements, as two equivalent linear networks on the entries of A.

    A measurement is <A, U V'>. In the network `by_unit`, the units are <A, u_j v_j'> and the
    readout is their sum. It is needed for R, and for a mask that differs between examples.
    Otherwise `summed`, the single layer U diag(1 + eta) V', does the same with far less work. On
    the whole sample, its gradient is an `affine` function of its weights, at a cost that does not
    grow with the examples.
    """

    by_unit: dense_kernel.Problem
    summed: dense_kernel.Problem
    affine: np.ndarray  # (replica, entry and then the constant, padded entry), or empty
    rows: int
    columns: int


class SampleWorkspace(NamedTuple):
    """One thread's working memory."""

    tiles: dense_kernel.Workspace
    weights: (
        np.ndarray
    )  # (entry + 1) x padded unit: of the network by unit, and its readout of ones
    product: np.ndarray  # (padded entry): the weights of the single layer
    gradient: np.ndarray  # the gradient in either of those
    scaled: np.ndarray  # the factors times 1 + eta


@inline
def _prepare(
    problem: SampleProblem, work: SampleWorkspace, steps: Steps, replica: int, step: int
) -> None:
    dense_kernel.prepare(problem.by_unit, work.tiles, steps, replica, step)


@inline
def sampled_gradient(
    problem: SampleProblem,
    work: SampleWorkspace,
    steps: Steps,
    at: tuple[int, ...],
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Overwrite `out` with the gradient on the step's measurements.

    Each row of a factor is padded to whole wide vectors, with the units along the lanes.
    """
    rows, columns, net = problem.rows, problem.columns, problem.by_unit
    row, gradient, scaled = net.layers[0].stride, work.gradient, work.scaled
    v_start, end = rows * row, (rows + columns) * row
    by_unit = net.layers[1].mask > dense_kernel.BATCH_MASK or steps.variances[at[2], at[0]] > 0
    # Turn the factors into the weights of one of the two networks.
    if by_unit:
        net_weights = work.weights
        for a in range(rows):
            for b in range(columns):
                for unit in range(0, row, WIDE):
                    left = load_wide(weights, a * row + unit)
                    right = load_wide(weights, v_start + b * row + unit)
                    store(net_weights, (a * columns + b) * row + unit, left * right)
    else:
        net_weights, net, eta = work.product, problem.summed, steps.eta[at[0], at[1], at[3], 0]
        for unit in range(0, len(eta), LANES):
            for i in range(unit, end, row):
                store(scaled, i, load(weights, i) * (1 + load(eta, unit)))
        clear(net_weights)
        operands = (scaled, 0, row, WIDE), (weights, v_start, row, WIDE)
        add_inner_products((net_weights, 0, columns), *operands, (rows, columns, row // WIDE))

    # The gradient in those weights.
    if by_unit or not len(problem.affine):
        dense_kernel.dense_gradient(
            net, work.tiles, steps, at, net_weights, gradient[: len(net_weights)]
        )
    else:
        affine = problem.affine[at[1]]
        terms, length = affine.shape
        net_weights[terms - 1] = 1
        operands = (net_weights, 0, 0, 1), (affine, 0, WIDE, length)
        multiply((gradient, 0, 0), *operands, (1, length // WIDE, terms))

    # The chain rule back to U, and then to V.
    for factor, other, along, across, count, terms in (
        (0, v_start, columns, 1, rows, columns),
        (v_start, 0, 1, columns, columns, rows),
    ):
        if not by_unit:
            operands = (gradient, 0, along, across), (scaled, other, WIDE, row)
            multiply((out, factor, row), *operands, (count, row // WIDE, terms))
            continue
        for a in range(count):
            for unit in range(0, row, WIDE):
                pull = full_wide(out, 0)
                for b in range(terms):
                    entry = load_wide(gradient, (a * along + b * across) * row + unit)
                    pull += entry * load_wide(weights, other + b * row + unit)
                store(out, factor + a * row + unit, pull)


advance_on_population = step_loop(population_gradient, across_lanes=True)
advance_on_samples = step_loop(sampled_gradient, _prepare)
