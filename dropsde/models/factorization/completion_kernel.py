"""The CPU kernel of matrix completion, whose steps touch only the rows in the batch.

A rating y of a user with the row u and an item with the row v has the residual r = sum_j (1 +
eta_j) u_j v_j - y. In a batch of n ratings it changes u_j by

    -(2 lr / n) ((1 + eta_j) r + variance u_j v_j) v_j,

and v_j likewise. The variance is 0 except in the `averaged` baseline.

Every gradient must see the weights from before the step. So a row moves only at its last rating of
the batch, while it is in cache anyway, and until then its change waits in a slot. Walking the batch
item by item keeps the slots few. The cells of a replica take each rating together, and share its
place in memory and its random numbers.

Rows are read in whole vectors, past their end. The extra lanes have a gain of zero, so they are
written back unchanged. A path's slots follow its weights, so that either is just an address.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from dropsde.engines.step_loop import Steps, batch_at
from dropsde.noise.cpu_paths import MaskSource
from dropsde.noise.philox import GROUP, fill_words, in_groups, words_to_normals
from dropsde.simd.kernel import aligned, inline, kernel
from dropsde.simd.rows import load_row, row_total, store_row
from dropsde.simd.vector import LANES, prefetch, where

# Rows are prefetched this many ratings ahead, since they come from far caches or from memory.
_AHEAD = 4
# Slots of waiting changes: one that is always zero, one for the current item, and the users'.
_EMPTY, _ITEM_SLOT, FIRST_USER_SLOT = 0, 1, 2
# Stands in place of a slot where the change goes to the row itself.
_ROW = 0


class Problem(NamedTuple):
    """What stays fixed during a run."""

    pairs: np.ndarray  # (replica, example, 2): the user's row and the item's row in the weights
    labels: np.ndarray  # (replica, example)
    width: int
    # Where each vector of a row starts. As a tuple, its length is known to the compiler.
    offsets: tuple[int, ...]
    live: np.ndarray  # (padded unit): 1 for a unit, 0 for padding
    slots: int  # where the slots start among a path's values
    max_norm: float  # 0 for none
    first_step: int  # of the run, which may go on from rows that are longer than max_norm
    masks: MaskSource
    draws_masks: bool  # whether the kernel draws a mask for each rating, or reads the block of eta


class Workspace(NamedTuple):
    """One thread's working memory, for one batch."""

    ratings: np.ndarray  # (example, 5), in the order of the walk; `_group` names the columns
    labels: np.ndarray  # (example), in the order of the batch
    unsorted: np.ndarray  # (example, 3): user, item, and how often that item came before
    marks: np.ndarray  # (row): a user's slot or an item's place; 0 between steps
    free_slots: np.ndarray  # a stack, after one entry that takes what is not to be kept
    # The random numbers of this rating and of the next, as (2, value).
    words: np.ndarray
    normals: np.ndarray

    @classmethod
    def allocate(cls, rows: int, batch: int, units: int, dtype: Any) -> Self:
        """Make room for batches of `batch` ratings, on `rows` rows of `units` padded units."""
        draws = 2, in_groups(units) + GROUP
        return cls(
            aligned((batch, 5), np.uint32),
            aligned((batch,), dtype),
            aligned((batch, 3), np.uint32),
            aligned((rows,), np.uint32),
            np.arange(FIRST_USER_SLOT - 1, FIRST_USER_SLOT + batch, dtype=np.uint32),
            aligned(draws, np.int32),
            aligned(draws, dtype),
        )


@kernel
def advance_paths(
    weights: np.ndarray, problem: Problem, steps: Steps, work: Workspace, start: int, stop: int
) -> None:
    """Take all of `steps` for the paths `start` to `stop`, which are counted replica by replica.

    `weights` is (cell, replica, value): the users' rows, the items' rows, and then the slots.
    """
    cells = len(weights)
    for replica in range(start // cells, (stop - 1) // cells + 1):
        cell_range = max(0, start - replica * cells), min(cells, stop - replica * cells)
        for step in range(len(steps.sizes)):
            chosen = steps.rows[batch_at(steps, replica, step)]
            _group(problem.pairs[replica], problem.labels[replica], chosen, work)
            _walk(weights, replica, cell_range, problem, steps, step, work)
            if problem.max_norm:
                # After the first step, only the rows that have moved can be too long.
                for cell in range(cell_range[0], cell_range[1]):
                    is_later = steps.first + step > problem.first_step
                    for k in range(2 * len(chosen) if is_later else len(work.marks)):
                        row = work.ratings[k // 2, k % 2] if is_later else k
                        _limit_norm(weights[cell, replica], row, problem)


@inline
def _group(pairs: np.ndarray, labels: np.ndarray, chosen: np.ndarray, work: Workspace) -> None:
    """Order the `chosen` ratings by item, with a counting sort that has no branch to mispredict.

    The five columns of `work.ratings` get each rating's user, its item, its position in the batch,
    the slot that holds its user's change so far, and the slot where that change goes next.
    """
    unsorted, marks, ratings, size = work.unsorted, work.marks, work.ratings, len(chosen)
    # Fetching the ratings is a loop of its own, so that the cache misses overlap.
    for position in range(size):
        example = np.uint32(chosen[position])
        unsorted[position, 0], unsorted[position, 1] = pairs[example, 0], pairs[example, 1]
        work.labels[position] = labels[example]
    # Count each item's ratings in its mark.
    for position in range(size):
        item = unsorted[position, 1]
        unsorted[position, 2] = marks[item]
        marks[item] += 1
    # At an item's first rating, its mark turns from its count into its place.
    placed = 0
    for position in range(size):
        user, item, earlier = unsorted[position, 0], unsorted[position, 1], unsorted[position, 2]
        mark, is_first = marks[item], earlier == 0
        marks[item] = mark + is_first * (placed - mark)
        placed += is_first * mark
        entry = ratings[np.uint64(marks[item] + earlier)]
        entry[0], entry[1], entry[2] = user, item, position
    # Note whether each rating's user has an earlier one, and clear the items' marks.
    for rating in range(size):
        user, item = ratings[rating, 0], ratings[rating, 1]
        ratings[rating, 3], marks[user], marks[item] = marks[user], 1, 0
    # Backwards, a user takes a slot at its last rating and returns it at its first.
    taken = 0
    for k in range(size):
        entry = ratings[np.uint64(size - 1 - k)]
        mark, has_earlier, spare = marks[entry[0]], entry[3], work.free_slots[np.uint64(taken + 1)]
        is_last = mark == 1
        slot = mark + is_last * (spare - mark)
        entry[3] = marks[entry[0]] = has_earlier * slot
        entry[4] = _ROW if is_last else slot
        taken += has_earlier + is_last - 1
        work.free_slots[np.uint64((taken + 1) * (1 - has_earlier))] = slot


@inline
def _walk(
    weights: np.ndarray,
    replica: int,
    cells: tuple[int, int],
    problem: Problem,
    steps: Steps,
    step: int,
    work: Workspace,
) -> None:
    """Take one step for a range of `cells`, by going through the ratings that `_group` ordered."""
    masks, width, ratings, size = problem.masks, problem.width, work.ratings, steps.sizes[step]
    offsets, units = problem.offsets, len(problem.offsets) * LANES
    draws, live = problem.draws_masks and steps.is_noisy, load_row(problem.live, 0, offsets)
    stream = masks.seed, masks.purpose, masks.replicas[replica], steps.first + step
    as_float, item_ends, loss_scale = weights.dtype.type, True, -2 / size
    # Each rating draws the random numbers of the next, so the walk starts one early.
    for rating in range(-1, size):
        following = ratings[np.uint64(min(rating + 1, size - 1))]
        if draws:
            first, parity = following[2] * units, (rating + 1) & 1
            words = work.words[parity, : in_groups((first & GROUP - 1) + units)]
            fill_words(words, *stream, first & -GROUP)
            if masks.gaussian:
                words_to_normals(words, work.normals[parity])
        if rating < 0:
            continue
        current, coming = (
            ratings[np.uint64(rating)],
            ratings[np.uint64(min(rating + _AHEAD, size - 1))],
        )
        u, v, label = current[0] * width, current[1] * width, work.labels[np.uint32(current[2])]
        next_u, next_v = coming[0] * width, coming[1] * width
        # Where the waiting changes are read, and where they are written. Addresses and factors
        # stand in place of branches, which no processor could predict.
        u_from = problem.slots + current[3] * units
        v_from = problem.slots + (_EMPTY if item_ends else _ITEM_SLOT) * units
        user_ends, item_ends = (
            current[4] == _ROW,
            (rating + 1 == size) | (following[1] != current[1]),
        )
        u_to = u if user_ends else problem.slots + current[4] * units
        v_to = v if item_ends else problem.slots + _ITEM_SLOT * units
        drawn = rating & 1, current[2] * units & GROUP - 1
        for cell in range(np.uint64(cells[0]), np.uint64(cells[1])):
            table = weights[cell, np.uint64(replica)]
            prefetch(table, next_u, units)
            prefetch(table, next_v, units)
            if not draws:
                gain = live + live * load_row(steps.eta, (cell, replica, step, 0, 0), offsets)
            elif masks.gaussian:
                gain = live + live * (load_row(work.normals, drawn, offsets) * masks.table[1, cell])
            else:
                dropped = load_row(work.words, drawn, offsets) < masks.table[0, cell]
                gain = where(dropped, 0, live + live * masks.table[2, cell])
            user, item = load_row(table, u, offsets), load_row(table, v, offsets)
            scale = as_float(loss_scale) * steps.step_sizes[np.uint64(step), cell]
            factor = gain * ((row_total(offsets, user * item * gain) - label) * scale)
            if steps.is_averaged:
                factor += user * item * live * (scale * steps.variances[cell])
            user_change = load_row(table, u_from, offsets) + factor * item
            item_change = load_row(table, v_from, offsets) + factor * user
            store_row(table, u_to, offsets, user * as_float(user_ends) + user_change)
            store_row(table, v_to, offsets, item * as_float(item_ends) + item_change)


@inline
def _limit_norm(table: np.ndarray, row: int, problem: Problem) -> None:
    """Shorten one row of a path's weights to max_norm, if it is longer."""
    values = load_row(table, row * problem.width, problem.offsets)
    live = load_row(problem.live, 0, problem.offsets)
    norm = np.sqrt(row_total(problem.offsets, values * values * live))
    if norm > problem.max_norm:
        shortened = where(live > 0, values * (problem.max_norm / norm), values)
        store_row(table, row * problem.width, problem.offsets, shortened)
