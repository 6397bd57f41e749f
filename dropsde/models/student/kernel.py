"""The student's kernels. A path's values are (dim, row): the student, the teacher, padding."""

from typing import Any, NamedTuple

import numpy as np

from dropsde.engines.step_loop import Steps, batch_at, step_loop
from dropsde.models.student.kernel_gradients import (
    Scratch,
    pairwise_gradient,
    planar_gradient,
    sample_gradient,
)
from dropsde.simd.kernel import inline
from dropsde.simd.vector import (
    LANES,
    WIDE,
    absolute,
    as_matrix,
    join,
    load,
    load_wide,
    prefetch,
    store,
    where,
)


class Problem(NamedTuple):
    dim: int
    width: int
    rows: int  # the student's and the teacher's
    readout: np.ndarray  # (row): the student's output weights, then zeros
    teacher_gains: np.ndarray  # (row): zero except for the teacher


class Sample(NamedTuple):
    student: Problem
    inputs: np.ndarray  # (replica, example, dim)
    labels: np.ndarray  # (replica, example)


@inline
def _store_gains(problem: Problem, eta: Any, gains: Any) -> None:
    last = len(eta) - LANES
    for i in range(0, len(gains), WIDE):
        mask = 1 + join(load(eta, min(i, last)), load(eta, min(i + LANES, last)))
        store(gains, i, load_wide(problem.readout, i) * mask + load_wide(problem.teacher_gains, i))
    prefetch(eta, len(eta), len(eta))  # The next step's.


@inline
def _finish(problem: Problem, variance: float, rows: Any, gradient: Any) -> None:
    """Add the gradient of variance * R, and keep the teacher and the padding where they are."""
    readout = problem.readout
    shrinkage = variance * readout[0] * readout[0]
    for i in range(0 if shrinkage > 0 else problem.width // WIDE * WIDE, len(readout), WIDE):
        for axis in range(len(rows)):
            both = load_wide(gradient, (axis, i)) + load_wide(rows, (axis, i)) * shrinkage
            store(gradient, (axis, i), where(absolute(load_wide(readout, i)) > 0, both, 0))


@inline
def _in_the_plane(
    problem: Problem, scratch: Scratch, steps: Steps, at: Any, weights: Any, out: Any
) -> None:
    (cell, replica, _, step), shape = at, (2, len(problem.readout))
    rows, gradient = as_matrix(weights, *shape), as_matrix(out, *shape)
    _store_gains(problem, steps.eta[cell, replica, step, 0], scratch.gains)
    planar_gradient(rows, scratch.gains, problem.rows, gradient, scratch)
    _finish(problem, steps.variances[cell], rows, gradient)


@inline
def _in_space(
    problem: Problem, scratch: Scratch, steps: Steps, at: Any, weights: Any, out: Any
) -> None:
    (cell, replica, _, step), shape = at, (problem.dim, len(problem.readout))
    rows, gradient = as_matrix(weights, *shape), as_matrix(out, *shape)
    _store_gains(problem, steps.eta[cell, replica, step, 0], scratch.gains)
    pairwise_gradient(rows, scratch.gains, problem.width, problem.rows, gradient, scratch)
    _finish(problem, steps.variances[cell], rows, gradient)


@inline
def _on_batch(
    sample: Sample, scratch: Scratch, steps: Steps, at: Any, weights: Any, out: Any
) -> None:
    (cell, replica, step, noise_step), readout = at, sample.student.readout
    shape, eta = (sample.student.dim, len(readout)), steps.eta[cell, replica, noise_step]
    rows, gradient = as_matrix(weights, *shape), as_matrix(out, *shape)
    data = (
        sample.inputs[replica],
        sample.labels[replica],
        steps.rows[batch_at(steps, replica, step)],
    )
    sample_gradient(rows, readout, eta, steps.variances[cell], data, gradient, scratch)


advance_in_the_plane = step_loop(_in_the_plane)
advance_in_space = step_loop(_in_space)
advance_on_samples = step_loop(_on_batch)
