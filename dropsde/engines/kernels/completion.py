"""Minibatch steps of matrix completion that touch only the rows in the batch.

Every gradient must see the weights from before the step. A batch is therefore walked item by
item: an item's row moves as soon as its own ratings are done, while the users' changes wait in a
compact buffer. The cells of a replica share that grouping and their random numbers.

Rows are read in whole vectors, past their end. The extra lanes have a gain of zero, so they are
written back unchanged, and each path ends in spare room for them.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from dropsde.noise.transition import MaskSource, draw_for_step, fill_mask, prefetch_draws
from dropsde.simd.kernel import aligned, inline, kernel
from dropsde.simd.vector import LANES, full, load, prefetch, store, total, where

# Ratings ahead whose rows are asked for, since they come from far caches or from memory.
_AHEAD = 6


class Problem(NamedTuple):
    pairs: np.ndarray  # (replica, example, 2)
    labels: np.ndarray  # (replica, example)
    width: int
    live: np.ndarray  # (padded unit): 1 for a unit, 0 for padding
    # Where each vector of a row starts. As a tuple, its length is known to the compiler.
    offsets: tuple[int, ...]
    variances: np.ndarray  # (cell)
    max_norm: float  # 0 for none


class Steps(NamedTuple):
    first: int
    eta: np.ndarray  # (cell, replica, step, 1, unit), unless masks are drawn per example
    step_sizes: np.ndarray  # (cell, step)
    rows: np.ndarray  # (replica or 1, step or 1, example)
    sizes: np.ndarray  # (step)


class Workspace(NamedTuple):
    ratings: np.ndarray  # (example, 4): user, item, slot and position, ordered by item
    labels: np.ndarray  # (example), by position
    links: np.ndarray  # (example, 3): user, item, and the item's previous position
    marks: np.ndarray  # (row): a user's slot or an item's last position; -1 between steps
    users: np.ndarray  # (slot)
    changes: np.ndarray  # (slot, unit); zero between steps
    vectors: np.ndarray  # (2, unit): an example's mask, and the item's change
    words: np.ndarray
    normals: np.ndarray

    @classmethod
    def allocate(
        cls, shape: tuple[int, int], batch: int, units: int, draws: int, dtype: Any
    ) -> Self:
        slots = min(batch, shape[0])
        work = cls(
            aligned((batch, 4), np.int32),
            aligned((batch,), dtype),
            aligned((batch, 3), np.int32),
            np.full(sum(shape), -1, np.int32),
            aligned((slots,), np.int32),
            aligned((slots, units), dtype),
            aligned((2, units), dtype),
            aligned((draws,), np.int32),
            aligned((draws,), dtype),
        )
        work.changes[:] = work.vectors[:] = 0
        return work


@kernel
def advance_paths(
    weights: np.ndarray,
    problem: Problem,
    steps: Steps,
    masks: MaskSource | None,
    work: Workspace,
    start: int,
    stop: int,
) -> None:
    """Advance paths `start` to `stop`, counted replica by replica, of (cell, replica, weight)."""
    cells = len(weights)
    for replica in range(start // cells, (stop - 1) // cells + 1):
        for step, size in enumerate(steps.sizes):
            chosen = steps.rows[replica % len(steps.rows), step % steps.rows.shape[1]][:size]
            slots = _group(problem.pairs[replica], problem.labels[replica], chosen, work)
            if masks is not None:
                draw_for_step(masks, replica, steps.first + step, work.words, work.normals)
            for cell in range(max(0, start - replica * cells), min(cells, stop - replica * cells)):
                table, eta = weights[cell, replica], steps.eta[cell, replica, step, 0]
                scale = -2 * steps.step_sizes[cell, step] / size
                _move_items(table, problem, size, scale, eta, masks, cell, work)
                for slot in range(slots):
                    prefetch(
                        table,
                        work.users[min(slot + _AHEAD, slots - 1)] * problem.width,
                        problem.width,
                    )
                    _apply(table, work.users[slot], work.changes[slot], problem)
                if problem.max_norm and steps.first + step == 0:
                    for row in range(len(work.marks)):
                        _limit_norm(table, row, problem)


@inline
def _units(problem: Problem) -> int:
    return len(problem.offsets) * LANES


@inline
def _group(pairs: Any, labels: Any, chosen: Any, work: Workspace) -> int:
    """Order the batch by item through linked lists, give each user a slot, and count those."""
    links, marks = work.links, work.marks
    # A loop of its own, so that the cache misses overlap.
    for position, example in enumerate(chosen):
        links[position, 0], links[position, 1] = pairs[example, 0], pairs[example, 1]
        work.labels[position] = labels[example]
    for position in range(len(chosen)):
        item = links[position, 1]
        links[position, 2], marks[item] = marks[item], position
    done = slots = 0
    for item in links[: len(chosen), 1]:
        position, marks[item] = marks[item], -1
        while position >= 0:
            user = links[position, 0]
            if marks[user] < 0:
                marks[user], work.users[slots] = slots, user
                slots += 1
            out = work.ratings[done]
            out[0], out[1], out[2], out[3] = user, item, marks[user], position
            position, done = links[position, 2], done + 1
    for user in work.users[:slots]:
        marks[user] = -1
    return slots


@inline
def _move_items(
    table: Any,
    problem: Problem,
    size: int,
    scale: float,
    eta: Any,
    masks: Any,
    cell: int,
    work: Workspace,
) -> None:
    width, live, ratings = problem.width, problem.live, work.ratings
    variance, item_change = problem.variances[cell], work.vectors[1]
    for rating in range(size):
        coming = ratings[min(rating + _AHEAD, size - 1)]
        prefetch(table, coming[0] * width, _units(problem))
        prefetch(table, coming[1] * width, _units(problem))
        u, item, position = ratings[rating, 0] * width, ratings[rating, 1], ratings[rating, 3]
        v, user_change = item * width, work.changes[ratings[rating, 2]]
        if masks is not None:
            prefetch_draws(
                masks, work.words, work.normals, coming[3] * _units(problem), _units(problem)
            )
            eta = work.vectors[0][: _units(problem)]
            fill_mask(eta, masks, cell, work.words, work.normals, position * _units(problem))

        prediction = full(live, 0)
        for unit in range(0, _units(problem), LANES):
            gain = load(live, unit) * load(eta, unit) + load(live, unit)
            prediction += load(table, u + unit) * load(table, v + unit) * gain
        pull = (total(prediction) - work.labels[position]) * scale
        for unit in range(0, _units(problem), LANES):
            user_row, item_row = load(table, u + unit), load(table, v + unit)
            factor = load(eta, unit) * pull + pull
            if variance:
                factor += user_row * item_row * (variance * scale)
            factor *= load(live, unit)
            store(user_change, unit, load(user_change, unit) + factor * item_row)
            store(item_change, unit, load(item_change, unit) + factor * user_row)
        if rating + 1 == size or ratings[rating + 1, 1] != item:
            _apply(table, item, item_change, problem)


@inline
def _apply(table: Any, row: int, change: Any, problem: Problem) -> None:
    start = row * problem.width
    for unit in range(0, _units(problem), LANES):
        store(table, start + unit, load(table, start + unit) + load(change, unit))
        store(change, unit, full(change, 0))
    if problem.max_norm:
        _limit_norm(table, row, problem)


@inline
def _limit_norm(table: Any, row: int, problem: Problem) -> None:
    start, live = row * problem.width, problem.live
    squares = full(live, 0)
    for unit in range(0, _units(problem), LANES):
        squares += load(table, start + unit) * load(table, start + unit) * load(live, unit)
    norm = np.sqrt(total(squares))
    if norm > problem.max_norm:
        for unit in range(0, _units(problem), LANES):
            values = load(table, start + unit)
            store(
                table,
                start + unit,
                where(load(live, unit) > 0, values * (problem.max_norm / norm), values),
            )
