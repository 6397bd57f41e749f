"""The compiled loop over steps that the CPU kernels share. A model brings only its gradient.

To the loop, a path's weights are a flat run of wide vectors, in whatever order suits the gradient.
A tiny model may instead keep sixteen paths across the lanes. They then count as one replica.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dropsde.simd.kernel import inline, kernel
from dropsde.simd.vector import WIDE, full_wide, load_wide, store


class Rule(NamedTuple):
    """The optimizer of a kernel: Heun's method, or the steps of `torch.optim.SGD`."""

    heun: bool
    momentum: float
    nesterov: bool
    weight_decay: float
    max_norm: float
    limited: np.ndarray  # (vector, 3): the start, stride and length of each that `max_norm` limits


class Steps(NamedTuple):
    """The inputs of a block of steps. With paths across the lanes, read "path" for "cell"."""

    first: int
    eta: np.ndarray  # (cell, replica, step, mask, value)
    lookahead: int
    is_noisy: bool
    is_averaged: bool  # whether the objective has a multiple of R
    variances: np.ndarray  # (step, cell): that multiple
    step_sizes: np.ndarray  # (step, cell)
    rows: np.ndarray  # (replica or 1, step or 1, example)
    sizes: np.ndarray  # (step)
    # (step, 3, cell), for a kernel that draws its own fresh masks: the word below which a unit is
    # dropped, a normal's factor, and a kept unit's eta.
    masks: np.ndarray


@inline
def batch_at(steps: Steps, replica: int, step: int) -> tuple[int, int, slice]:
    """Return where in `steps.rows` the examples are that a replica sees at a step."""
    replicas, count, _ = steps.rows.shape
    return min(replica, replicas - 1), min(step, count - 1), slice(0, steps.sizes[step])


@inline
def clear(values: np.ndarray) -> None:
    """Set a whole number of wide vectors to zero."""
    for i in range(0, len(values), WIDE):
        store(values, i, full_wide(values, 0))


@inline
def _nothing(problem: Any, work: Any, steps: Steps, replica: int, step: int) -> None:
    """Prepare nothing, for a model whose cells share no work."""
    pass


def step_loop(
    gradient: Callable[..., None],
    prepare: Callable[..., None] = _nothing,
    across_lanes: bool = False,
) -> Any:
    """Return a kernel that advances the paths `start` to `stop`, counted replica by replica.

    `gradient(problem, work, steps, at, weights, out)` overwrites `out`. `at` is the cell, the
    replica, the step, and the step whose noise to take. `prepare(problem, work, steps, replica,
    step)` does beforehand what the cells of a replica can share. `problem` and `work`, which is
    one thread's memory, are the model's own.
    """

    def advance(
        problem: Any,
        work: Any,
        steps: Steps,
        rule: Rule,
        state: np.ndarray,  # (weights and any velocity, cell, replica, value)
        stages: np.ndarray,  # (3, value): two gradients, and Heun's look ahead
        start: int,
        stop: int,
    ) -> None:
        cells, ahead = state.shape[1], stages[2]
        for replica in range(start // cells, (stop - 1) // cells + 1):
            cells_in_share = range(
                max(0, start - replica * cells), min(cells, stop - replica * cells)
            )
            for step in range(len(steps.sizes)):
                prepare(problem, work, steps, replica, step)
                for cell in cells_in_share:
                    weights = state[0, cell, replica]
                    if across_lanes:
                        step_size = load_wide(steps.step_sizes, (step, replica * WIDE))
                    else:
                        step_size = full_wide(state, steps.step_sizes[step, cell])
                    for stage in range(1 + rule.heun):
                        point, out = ahead if stage else weights, stages[stage]
                        at = cell, replica, step, step + stage * steps.lookahead
                        gradient(problem, work, steps, at, point, out)
                        if rule.weight_decay:
                            _add(out, out, full_wide(state, rule.weight_decay), point)
                        if rule.momentum:
                            _accelerate(out, state[1, cell, replica], rule)
                        if stage:
                            _add(out, out, full_wide(state, 1), stages[0])
                        moved = ahead if stage < rule.heun else weights
                        _add(moved, weights, step_size * (-0.5 if stage else -1.0), out)
                    if rule.max_norm:
                        _limit_norms(weights, rule)

    return kernel(advance, owner=gradient)


@kernel
def exchange(
    packed: np.ndarray, paths: np.ndarray, slots: np.ndarray, packs: bool, start: int, stop: int
) -> None:
    """Copy between `packed` (cell, replica, value, lane) and `paths` (path, parameter)."""
    cells, replicas, _, lanes = packed.shape
    for number in range(start, stop):
        replica, cell = number // cells, number % cells
        first = (cell * replicas + replica) * lanes
        for lane in range(min(lanes, len(paths) - first)):
            for k in range(len(slots)):
                if packs:
                    packed[cell, replica, slots[k], lane] = paths[first + lane, k]
                else:
                    paths[first + lane, k] = packed[cell, replica, slots[k], lane]


@inline
def _add(out: Any, values: Any, factor: Any, others: Any) -> None:
    """Set `out` to `values + factor * others`."""
    for i in range(0, len(out), WIDE):
        store(out, i, load_wide(values, i) + factor * load_wide(others, i))


@inline
def _accelerate(gradient: Any, velocity: Any, rule: Rule) -> None:
    """Update the velocity, and turn the gradient into the direction of the step."""
    for i in range(0, len(gradient), WIDE):
        current = load_wide(gradient, i)
        speed = load_wide(velocity, i) * rule.momentum + current
        store(velocity, i, speed)
        store(gradient, i, current + speed * rule.momentum if rule.nesterov else speed)


@inline
def _limit_norms(weights: Any, rule: Rule) -> None:
    """Shorten each vector of `rule.limited` that is longer than `rule.max_norm`."""
    for k in range(len(rule.limited)):
        first, stride, length = rule.limited[k, 0], rule.limited[k, 1], rule.limited[k, 2]
        square = 0.0
        for i in range(length):
            square += np.float64(weights[first + i * stride]) ** 2
        if square > rule.max_norm**2:
            scale = rule.max_norm / np.sqrt(square)
            for i in range(length):
                weights[first + i * stride] *= scale
