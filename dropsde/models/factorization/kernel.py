"""Minibatch steps of matrix completion that touch only the rows in the batch.

Every gradient must see the weights from before the step. So a row moves only at its last rating
of the batch, while it is in cache anyway, and until then its change waits in a buffer. Walking the
batch item by item keeps that buffer small. The cells of a replica take each rating together, and
share its place in memory and its random numbers.

Rows are read in whole vectors, past their end. The extra lanes have a gain of zero, so they are
written back unchanged, and each path ends in spare room for them.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from dropsde.noise.transition import MaskSource, draw_for_step, fill_mask, prefetch_draws
from dropsde.simd.kernel import aligned, inline, kernel
from dropsde.simd.vector import LANES, full, load, prefetch, store, total, where

# Ratings ahead whose rows are asked for, since they come from far caches or from memory.
_AHEAD = 3
# Slots of waiting changes: one that is always zero, one for the current item, and the users'.
_EMPTY, _ITEM_SLOT, _FIRST_USER_SLOT = 0, 1, 2
# In place of a slot: the change goes to the row itself.
_ROW = -1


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
    ratings: np.ndarray  # (example, 5), in the order of the walk; see `_group`
    labels: np.ndarray  # (example), by position
    links: np.ndarray  # (example, 3): user, item, and the item's previous position
    marks: np.ndarray  # (row): a user's slot or an item's last position; -1 between steps
    changes: np.ndarray  # (slot, cell, unit)
    mask: np.ndarray  # (unit)
    words: np.ndarray
    normals: np.ndarray

    @classmethod
    def allocate(
        cls, shape: tuple[int, int], cells: int, batch: int, units: int, draws: int, dtype: Any
    ) -> Self:
        work = cls(
            aligned((batch, 5), np.int32),
            aligned((batch,), dtype),
            aligned((batch, 3), np.int32),
            np.full(sum(shape), -1, np.int32),
            aligned((_FIRST_USER_SLOT + min(batch, shape[0]), cells, units), dtype),
            aligned((units,), dtype),
            aligned((draws,), np.int32),
            aligned((draws,), dtype),
        )
        work.changes[_EMPTY] = 0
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
        own = max(0, start - replica * cells), min(cells, stop - replica * cells)
        for step, size in enumerate(steps.sizes):
            chosen = steps.rows[replica % len(steps.rows), step % steps.rows.shape[1]][:size]
            _group(problem.pairs[replica], problem.labels[replica], chosen, work)
            if masks is not None:
                draw_for_step(masks, replica, steps.first + step, work.words, work.normals)
            _walk(weights, replica, own, problem, steps, step, masks, work)
            if problem.max_norm and steps.first + step == 0:
                for cell in range(own[0], own[1]):
                    for row in range(len(work.marks)):
                        _limit_norm(weights[cell, replica], row, problem)


@inline
def _units(problem: Problem) -> int:
    return len(problem.offsets) * LANES


@inline
def _group(pairs: Any, labels: Any, chosen: Any, work: Workspace) -> None:
    """Order the batch by item, through linked lists.

    Each rating gets its user, its item, its position in the batch, the slot that holds its user's
    change so far, and the slot where that goes next.
    """
    links, marks, ratings, size = work.links, work.marks, work.ratings, len(chosen)
    # A loop of its own, so that the cache misses overlap.
    for position, example in enumerate(chosen):
        links[position, 0], links[position, 1] = pairs[example, 0], pairs[example, 1]
        work.labels[position] = labels[example]
    for position in range(size):
        item = links[position, 1]
        links[position, 2], marks[item] = marks[item], position
    done, free = 0, _FIRST_USER_SLOT
    for item in links[:size, 1]:
        position, marks[item] = marks[item], -1
        while position >= 0:
            user, out = links[position, 0], ratings[done]
            known = marks[user]
            marks[user] = free if known < 0 else known
            free += known < 0
            out[0], out[1], out[2], out[3] = user, item, position, max(known, _EMPTY)
            position, done = links[position, 2], done + 1
    # Backwards, a user's first rating is its last.
    for rating in range(size - 1, -1, -1):
        user = ratings[rating, 0]
        is_last = marks[user] >= 0
        slot = marks[user] if is_last else -marks[user]
        ratings[rating, 4] = _ROW if is_last else slot
        marks[user] = -slot
    for user in ratings[:size, 0]:
        marks[user] = -1


@inline
def _walk(
    weights: Any,
    replica: int,
    cells: tuple[int, int],
    problem: Problem,
    steps: Steps,
    step: int,
    masks: Any,
    work: Workspace,
) -> None:
    width, units, live, ratings = problem.width, _units(problem), problem.live, work.ratings
    size, item_source = steps.sizes[step], _EMPTY
    for rating in range(size):
        now, coming = ratings[rating], ratings[min(rating + _AHEAD, size - 1)]
        user, item, position, source, target = now[0], now[1], now[2], now[3], now[4]
        item_ends = rating + 1 == size or ratings[rating + 1, 1] != item
        u, v, label, share = user * width, item * width, work.labels[position], -2 / size
        if masks is not None:
            prefetch_draws(masks, work.words, work.normals, coming[2] * units, units)
        for cell in range(cells[0], cells[1]):
            table, eta = weights[cell, replica], steps.eta[cell, replica, step, 0]
            prefetch(table, coming[0] * width, units)
            prefetch(table, coming[1] * width, units)
            if masks is not None:
                eta = work.mask[:units]
                fill_mask(eta, masks, cell, work.words, work.normals, position * units)

            prediction = full(live, 0)
            for unit in range(0, units, LANES):
                gain = load(live, unit) * load(eta, unit) + load(live, unit)
                prediction += load(table, u + unit) * load(table, v + unit) * gain
            scale = share * steps.step_sizes[cell, step]
            pull = full(live, (total(prediction) - label) * scale)
            shrinkage = full(live, problem.variances[cell] * scale)
            for unit in range(0, units, LANES):
                user_row, item_row = load(table, u + unit), load(table, v + unit)
                factor = (load(eta, unit) * pull + pull + user_row * item_row * shrinkage) * load(
                    live, unit
                )
                user_change = load(work.changes, (source, cell, unit)) + factor * item_row
                item_change = load(work.changes, (item_source, cell, unit)) + factor * user_row
                if target == _ROW:
                    store(table, u + unit, user_row + user_change)
                else:
                    store(work.changes, (target, cell, unit), user_change)
                if item_ends:
                    store(table, v + unit, item_row + item_change)
                else:
                    store(work.changes, (_ITEM_SLOT, cell, unit), item_change)
            if problem.max_norm and target == _ROW:
                _limit_norm(table, user, problem)
            if problem.max_norm and item_ends:
                _limit_norm(table, item, problem)
        item_source = _EMPTY if item_ends else _ITEM_SLOT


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
