"""Gradients of matrix sensing, and of any population. The weights are U's rows and then V's."""

from typing import Any, NamedTuple

import numpy as np

from dropsde.engines.step_loop import Steps, clear, step_loop
from dropsde.models.network import dense_kernel
from dropsde.simd.kernel import inline
from dropsde.simd.matrices import add_inner_products, multiply, multiply_by_lane, transpose
from dropsde.simd.vector import LANES, WIDE, full_wide, load, load_wide, store


class Population(NamedTuple):
    target: np.ndarray  # (row, column)
    frequencies: np.ndarray  # of each row and then of each column, which weight the entries
    width: int


class PopulationWorkspace(NamedTuple):
    gains: np.ndarray  # (padded unit x path)
    scaled: np.ndarray  # the weights times the gains
    residual: np.ndarray  # (row x column x path)


@inline
def population_gradient(
    problem: Population, work: PopulationWorkspace, steps: Steps, at: Any, weights: Any, out: Any
) -> None:
    """Differentiate |U diag(1 + eta) V' - M|^2 + variance * R, with a path in each lane."""
    (rows, columns), width, (gains, scaled, residual) = problem.target.shape, problem.width, work
    row, path = width * WIDE, at[1] * WIDE
    v, end = rows * row, (rows + columns) * row
    cells, replicas, length, _, values = steps.eta.shape
    for unit in range(0, width, LANES):
        eta = steps.eta, (path * length + at[3]) * values + unit, length * values
        transpose((gains, unit * WIDE, WIDE), eta, cells * replicas - path)
    for unit in range(0, row, WIDE):
        gain = 1 + load_wide(gains, unit)
        for i in range(unit, end, row):
            store(scaled, i, load_wide(weights, i) * gain)

    line = columns * WIDE
    factors = (scaled, 0, row, WIDE), (weights, v, row, WIDE)
    multiply_by_lane((residual, 0, line), *factors, (rows, columns, width))
    for a in range(rows):
        for b in range(columns):
            i = a * line + b * WIDE
            weight = problem.frequencies[a] * problem.frequencies[rows + b]
            store(residual, i, (load_wide(residual, i) - problem.target[a, b]) * (weight + weight))
    for own, other, along, across, count, terms in (
        (0, v, line, WIDE, rows, columns),
        (v, 0, WIDE, line, columns, rows),
    ):
        factors = (residual, 0, along, across), (scaled, other, WIDE, row)
        multiply_by_lane((out, own, row), *factors, (count, width, terms))

    if steps.is_averaged:
        variance, both = 2 * load_wide(steps.variances, path), rows + columns
        for unit in range(0, row, WIDE):
            for own, own_end, other, other_end in ((0, rows, rows, both), (rows, both, 0, rows)):
                square = full_wide(out, 0)
                for a in range(other, other_end):
                    value = load_wide(weights, a * row + unit)
                    square += value * value * problem.frequencies[a]
                for a in range(own, own_end):
                    i, pull = a * row + unit, variance * square * problem.frequencies[a]
                    store(out, i, load_wide(out, i) + pull * load_wide(weights, i))


class Sampled(NamedTuple):
    """A measurement <A, U V'> is a linear network on the entries of A.

    Its units are <A, u_j v_j'>, and its readout is their sum. Unless the units are needed one by
    one, the single layer U diag(1 + eta) V' does the same with far less work. On the whole sample,
    its gradient is also an affine function of its weights, whatever the number of examples.
    """

    by_unit: dense_kernel.Problem
    summed: dense_kernel.Problem
    affine: np.ndarray  # (replica, entry and then the constant, padded entry), or empty
    rows: int
    columns: int


class SampledWorkspace(NamedTuple):
    tiles: dense_kernel.Workspace
    weights: np.ndarray  # of the network by unit
    product: np.ndarray  # the weights of the single layer
    gradient: np.ndarray  # in either of those
    scaled: np.ndarray  # the factors times the gains


@inline
def _prepare(
    problem: Sampled, work: SampledWorkspace, steps: Steps, replica: int, step: int
) -> None:
    dense_kernel.prepare(problem.by_unit, work.tiles, steps, replica, step)


@inline
def sampled_gradient(
    problem: Sampled, work: SampledWorkspace, steps: Steps, at: Any, weights: Any, out: Any
) -> None:
    """Differentiate the loss on a batch. Each row of a factor is padded to wide vectors."""
    rows, columns, net = problem.rows, problem.columns, problem.by_unit
    row, gradient, scaled = net.layers[0].stride, work.gradient, work.scaled
    v, end = rows * row, (rows + columns) * row
    by_unit = net.layers[1].mask > dense_kernel.BATCH_MASK or steps.variances[at[0]] > 0
    if by_unit:
        inner = work.weights
        for a in range(rows):
            for b in range(columns):
                for unit in range(0, row, WIDE):
                    left = load_wide(weights, a * row + unit)
                    right = load_wide(weights, v + b * row + unit)
                    store(inner, (a * columns + b) * row + unit, left * right)
    else:
        inner, net, eta = work.product, problem.summed, steps.eta[at[0], at[1], at[3], 0]
        for unit in range(0, len(eta), LANES):
            for i in range(unit, end, row):
                store(scaled, i, load(weights, i) * (1 + load(eta, unit)))
        clear(inner)
        factors = (scaled, 0, row, WIDE), (weights, v, row, WIDE)
        add_inner_products((inner, 0, columns), *factors, (rows, columns, row // WIDE))

    if by_unit or not len(problem.affine):
        dense_kernel.dense_gradient(net, work.tiles, steps, at, inner, gradient[: len(inner)])
    else:
        affine = problem.affine[at[1]]
        terms, length = affine.shape
        inner[terms - 1] = 1
        factors = (inner, 0, 0, 1), (affine, 0, WIDE, length)
        multiply((gradient, 0, 0), *factors, (1, length // WIDE, terms))

    for own, other, along, across, count, terms in (
        (0, v, columns, 1, rows, columns),
        (v, 0, 1, columns, columns, rows),
    ):
        if not by_unit:
            factors = (gradient, 0, along, across), (scaled, other, WIDE, row)
            multiply((out, own, row), *factors, (count, row // WIDE, terms))
            continue
        for a in range(count):
            for unit in range(0, row, WIDE):
                pull = full_wide(out, 0)
                for b in range(terms):
                    entry = load_wide(gradient, (a * along + b * across) * row + unit)
                    pull += entry * load_wide(weights, other + b * row + unit)
                store(out, own + a * row + unit, pull)


advance_on_population = step_loop(population_gradient, across_lanes=True)
advance_on_samples = step_loop(sampled_gradient, _prepare)
