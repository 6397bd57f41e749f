"""The student's CPU kernels: the gradients that the shared step loop calls.

A path's values are (dim, padded row), with the units along the vector lanes. The rows are the
student's, then the teacher's, then zeros up to a whole number of wide vectors. The teacher and the
padding get a zero gradient, so they stay as they are. Every kernel descends on L + v R, where the
variance v is 0 except in the `averaged` baseline.
"""

from typing import NamedTuple

import numpy as np

from dropsde.engines.step_loop import Steps, batch_at, step_loop
from dropsde.models.student.kernel_gradients import Scratch, pairwise_gradient, planar_gradient
from dropsde.simd.kernel import inline
from dropsde.simd.vector import (
    LANES,
    WIDE,
    absolute,
    as_matrix,
    full,
    load,
    load_wide,
    prefetch,
    store,
    total,
    where,
)


class PopulationProblem(NamedTuple):
    """What stays fixed while a student descends on the population loss."""

    dim: int
    width: int
    rows: int  # the number of the student's and the teacher's rows together
    readout: np.ndarray  # (padded row): the student's output weights, then zeros
    teacher_gains: np.ndarray  # (padded row): -1 / teachers at the teacher's rows, else zero


class SampleProblem(NamedTuple):
    """The same, with each replica's training set."""

    student: PopulationProblem
    inputs: np.ndarray  # (replica, example, dim)
    labels: np.ndarray  # (replica, example)


@inline
def _store_gains(problem: PopulationProblem, eta: np.ndarray, gains: np.ndarray) -> None:
    """Fill `gains` (padded row) with readout * (1 + eta), followed by the teacher's gains."""
    for i in range(0, len(eta), LANES):
        readout = load(problem.readout, i)
        store(gains, i, readout * (1 + load(eta, i)) + load(problem.teacher_gains, i))
    for i in range(len(eta), problem.rows, LANES):
        store(gains, i, load(problem.teacher_gains, i))
    prefetch(eta, len(eta), len(eta))  # The next step's eta lies just behind this one.


@inline
def _add_penalty(
    problem: PopulationProblem, variance: float, rows: np.ndarray, gradient: np.ndarray
) -> None:
    """Add the gradient of v R, which is v a^2 w, and zero that of the teacher and the padding."""
    readout = problem.readout
    shrinkage = variance * readout[0] * readout[0]
    # Without a penalty, the vectors that hold only the student's rows are right as they are.
    for i in range(0 if shrinkage > 0 else problem.width // WIDE * WIDE, len(readout), WIDE):
        for axis in range(len(rows)):
            summed = load_wide(gradient, (axis, i)) + load_wide(rows, (axis, i)) * shrinkage
            store(gradient, (axis, i), where(absolute(load_wide(readout, i)) > 0, summed, 0))


@inline
def _in_the_plane(
    problem: PopulationProblem,
    scratch: Scratch,
    steps: Steps,
    at: tuple[int, ...],
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the population gradient for inputs of two dimensions into `out`."""
    (cell, replica, step, noise_step), shape = at, (2, len(problem.readout))
    rows, gradient = as_matrix(weights, *shape), as_matrix(out, *shape)
    _store_gains(problem, steps.eta[cell, replica, noise_step, 0], scratch.gains)
    planar_gradient(rows, scratch.gains, problem.rows, gradient, scratch)
    _add_penalty(problem, steps.variances[step, cell], rows, gradient)


@inline
def _in_space(
    problem: PopulationProblem,
    scratch: Scratch,
    steps: Steps,
    at: tuple[int, ...],
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the population gradient for inputs of any dimension into `out`."""
    (cell, replica, step, noise_step), shape = at, (problem.dim, len(problem.readout))
    rows, gradient = as_matrix(weights, *shape), as_matrix(out, *shape)
    _store_gains(problem, steps.eta[cell, replica, noise_step, 0], scratch.gains)
    pairwise_gradient(rows, scratch.gains, problem.width, problem.rows, gradient, scratch)
    _add_penalty(problem, steps.variances[step, cell], rows, gradient)


@inline
def _on_batch(
    problem: SampleProblem,
    scratch: Scratch,
    steps: Steps,
    at: tuple[int, ...],
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the gradient on the step's examples into `out`, taking them one at a time.

    With h_j = relu(w_j . x), the readout a_j and the residual r = sum_j a_j (1 + eta_j) h_j - y,
    the gradient in w_j is the mean of 2 a_j ((1 + eta_j) r + v a_j h_j) x over the examples. One
    at which h_j is zero adds nothing.
    """
    (cell, replica, step, noise_step), readout = at, problem.student.readout
    dim, variance, outputs = problem.student.dim, steps.variances[step, cell], scratch.per_row[0]
    rows, gradient = as_matrix(weights, dim, len(readout)), as_matrix(out, dim, len(readout))
    inputs, labels = problem.inputs[replica], problem.labels[replica]
    examples = steps.rows[batch_at(steps, replica, step)]
    eta = steps.eta[cell, replica, noise_step]  # (example or 1, padded unit)
    for axis in range(dim):
        for i in range(0, eta.shape[1], LANES):
            store(gradient, (axis, i), full(rows, 0))
    for position, example in enumerate(examples):
        x, mask = inputs[example], eta[min(position, len(eta) - 1)]
        prediction = full(rows, 0)
        for i in range(0, mask.size, LANES):
            preactivation = full(rows, 0)
            for axis in range(dim):
                preactivation += load(rows, (axis, i)) * x[axis]
            output = where(preactivation < 0, 0, preactivation)
            store(outputs, i, output)
            prediction += output * load(readout, i) * (1 + load(mask, i))
        residual = total(prediction) - labels[example]
        for i in range(0, mask.size, LANES):
            output, weight = load(outputs, i), load(readout, i)
            error = (1 + load(mask, i)) * residual + weight * output * variance
            error = where(output > 0, weight * error * (2 / examples.size), 0)
            for axis in range(dim):
                store(gradient, (axis, i), load(gradient, (axis, i)) + error * x[axis])


advance_in_the_plane = step_loop(_in_the_plane)
advance_in_space = step_loop(_in_space)
advance_on_samples = step_loop(_on_batch)
