"""Many steps of one student-teacher path after another, with the weights held in L1 cache."""

from typing import Any, NamedTuple, Self

import numpy as np

from dropsde.models.student.kernel_gradients import (
    Scratch,
    pairwise_gradient,
    planar_gradient,
    sample_gradient,
)
from dropsde.simd.kernel import aligned, inline, kernel
from dropsde.simd.vector import LANES, absolute, full, load, sqrt, store, where


class Problem(NamedTuple):
    teacher: np.ndarray  # (teacher, dim)
    readout: np.ndarray  # (row): the student's output weights, then zeros
    teacher_gains: np.ndarray  # (row): zero except for the teacher
    variances: np.ndarray  # (cell)
    heun: bool
    max_norm: float  # 0 for none


class Steps(NamedTuple):
    eta: np.ndarray  # (cell, replica, step, example, unit)
    lookahead: int
    step_sizes: np.ndarray  # (cell, step)


class Sample(NamedTuple):
    inputs: np.ndarray  # (replica, example, dim)
    labels: np.ndarray  # (replica, example)
    rows: np.ndarray  # (replica or 1, step or 1, example)
    sizes: np.ndarray  # (step)


class Workspace(NamedTuple):
    points: np.ndarray  # (stage, dim, row): the rows, and Heun's look ahead
    gradients: np.ndarray  # (stage, dim, row)
    gains: np.ndarray  # (row)
    scratch: Scratch

    @classmethod
    def allocate(cls, dim: int, rows: int, dtype: Any) -> Self:
        shapes = (2, dim, rows), (2, dim, rows), (rows,)
        points, gradients, gains = (aligned(shape, dtype) for shape in shapes)
        points[:] = gradients[:] = 0
        return cls(points, gradients, gains, Scratch.allocate(dim, rows, dtype))


@kernel
def advance_paths(
    weights: np.ndarray,
    problem: Problem,
    steps: Steps,
    sample: Sample | None,
    work: Workspace,
    start: int,
    stop: int,
) -> None:
    """Advance paths `start` to `stop` of `weights`, which is (cell, replica, unit, dim)."""
    _, replicas, width, dim = weights.shape
    rows, ahead, gradient, second_gradient = (
        work.points[0],
        work.points[1],
        work.gradients[0],
        work.gradients[1],
    )
    for path in range(start, stop):
        cell, replica = divmod(path, replicas)
        _load_rows(weights[cell, replica], problem, work)
        for step in range(steps.step_sizes.shape[1]):
            step_size = steps.step_sizes[cell, step]
            for stage in range(1 + problem.heun):
                eta = steps.eta[cell, replica, step + stage * steps.lookahead]
                point, out = work.points[stage], work.gradients[stage]
                if sample is None:
                    _population_gradient(point, width, eta[0], problem, cell, out, work)
                else:
                    chosen = sample.rows[replica % len(sample.rows), step % sample.rows.shape[1]]
                    data = (
                        sample.inputs[replica],
                        sample.labels[replica],
                        chosen[: sample.sizes[step]],
                    )
                    variance = problem.variances[cell]
                    sample_gradient(point, problem.readout, eta, variance, data, out, work.scratch)
                if problem.heun and stage == 0:
                    _descend(rows, gradient, gradient, step_size, problem.readout, ahead)
            _descend(
                rows,
                gradient,
                second_gradient if problem.heun else gradient,
                step_size,
                problem.readout,
                rows,
            )
            if problem.max_norm:
                _limit_norms(rows, problem)
        for unit in range(width):
            for axis in range(dim):
                weights[cell, replica, unit, axis] = rows[axis, unit]


@inline
def _load_rows(units: Any, problem: Problem, work: Workspace) -> None:
    width, dim = units.shape
    for axis in range(dim):
        for unit in range(width):
            work.points[0, axis, unit] = units[unit, axis]
        for unit in range(len(problem.teacher)):
            work.points[0, axis, width + unit] = problem.teacher[unit, axis]


@inline
def _population_gradient(
    rows: Any, width: int, eta: Any, problem: Problem, cell: int, gradient: Any, work: Workspace
) -> None:
    gains, count = work.gains, width + len(problem.teacher)
    for i in range(0, gains.size, LANES):
        mask = 1 + load(eta, min(i, eta.size - LANES))
        store(gains, i, load(problem.readout, i) * mask + load(problem.teacher_gains, i))
    if len(rows) == 2:
        planar_gradient(rows, gains, count, gradient, work.scratch)
    else:
        pairwise_gradient(rows, gains, width, count, gradient, work.scratch)
    shrinkage = problem.variances[cell] * problem.readout[0] * problem.readout[0]
    if shrinkage > 0:
        for axis in range(len(rows)):
            for i in range(0, width, LANES):
                store(
                    gradient,
                    (axis, i),
                    load(gradient, (axis, i)) + load(rows, (axis, i)) * shrinkage,
                )


@inline
def _descend(rows: Any, first: Any, second: Any, step_size: float, readout: Any, out: Any) -> None:
    """Step along the mean of two gradients. The teacher and the padding stay where they are."""
    for axis in range(len(rows)):
        for i in range(0, readout.size, LANES):
            row = load(rows, (axis, i))
            moved = row - (load(first, (axis, i)) + load(second, (axis, i))) * (step_size / 2)
            store(out, (axis, i), where(absolute(load(readout, i)) > 0, moved, row))


@inline
def _limit_norms(rows: Any, problem: Problem) -> None:
    for i in range(0, problem.readout.size, LANES):
        square = full(rows, 0)
        for axis in range(len(rows)):
            square += load(rows, (axis, i)) * load(rows, (axis, i))
        norm = where(absolute(load(problem.readout, i)) > 0, sqrt(square), 0)
        scale = where(norm > problem.max_norm, problem.max_norm / norm, 1)
        for axis in range(len(rows)):
            store(rows, (axis, i), load(rows, (axis, i)) * scale)
