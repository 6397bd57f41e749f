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

For a long block of steps, a thread first packs its cells of a replica as (row, cell, padded unit).
A rating's rows then lie side by side for all cells, on one page of memory. That changes no bit.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from dropsde.engines.step_loop import Steps, batch_at
from dropsde.noise.cpu_paths import MaskSource
from dropsde.noise.philox import GROUP, fill_words, in_groups, words_to_normals
from dropsde.simd.kernel import aligned, inline, kernel
from dropsde.simd.rows import cut_to_fit, fold_row, load_row, store_row
from dropsde.simd.vector import LANES, full, load, prefetch, store, total, where, zero_like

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


class _Strides(NamedTuple):
    """Where the rows and slots of some cells of one replica lie in a flat array, the table."""

    first: int  # the start of the first cell
    cell: int
    row: int
    first_slot: int  # counted from the start of a cell
    slot: int


class _Move(NamedTuple):
    """Where a rating's user, or its item, is read and written, from the start of a cell."""

    row: int
    source: int  # the slot that holds its change so far
    target: int  # the slot for the new change, or the row itself at its last rating
    is_last: float  # 1 at its last rating, and else 0


class _Noise(NamedTuple):
    """One rating's eta in one cell: a mask that follows from `words`, or a multiple of `values`."""

    is_mask: bool
    words: np.ndarray
    drop_below: Any  # the word below which a unit is dropped
    values: np.ndarray
    amplitude: float  # a kept unit's eta, or the factor of the values


class _Loss(NamedTuple):
    """One rating's part of the step in one cell."""

    label: float
    scale: float  # -2 lr / n
    is_averaged: bool
    penalty: float  # the scale times the variance


@kernel
def advance_paths(
    weights: np.ndarray,
    packed: np.ndarray,
    problem: Problem,
    steps: Steps,
    work: Workspace,
    start: int,
    stop: int,
) -> None:
    """Take all of `steps` for the paths `start` to `stop`, which are counted replica by replica.

    `weights` is (cell, replica, value), given flat: the users' rows, the items' rows, and then the
    slots. `packed` is empty, or has room for as many cells as these paths have in one replica.
    """
    (cells, replicas), units = steps.eta.shape[:2], len(problem.offsets) * LANES
    length, rows = len(weights) // (cells * replicas), len(work.marks)
    for replica in range(start // cells, (stop - 1) // cells + 1):
        cell_range = max(0, start - replica * cells), min(cells, stop - replica * cells)
        first, count = (cell_range[0] * replicas + replica) * length, cell_range[1] - cell_range[0]
        in_place = _Strides(first, replicas * length, problem.width, problem.slots, units)
        table, strides = weights, in_place
        if len(packed):
            table = packed
            strides = _Strides(0, units, count * units, rows * count * units, count * units)
            _exchange(weights, in_place, packed, count, rows, units, True)
        for step in range(len(steps.sizes)):
            chosen = steps.rows[batch_at(steps, replica, step)]
            _group(problem.pairs[replica], problem.labels[replica], chosen, work)
            _walk(table, strides, replica, cell_range, problem, steps, step, work)
            if problem.max_norm:
                # After the first step, only the rows that have moved can be too long.
                is_later = steps.first + step > problem.first_step
                for k in range(2 * len(chosen) if is_later else rows):
                    row = np.int64(work.ratings[k // 2, k % 2]) if is_later else k
                    for cell in range(count):
                        row_start = strides.first + cell * strides.cell + row * strides.row
                        _limit_norm(table, row_start, problem)
        if len(packed):
            _exchange(weights, in_place, packed, count, rows, units, False)


@inline
def _exchange(
    weights: np.ndarray,
    strides: _Strides,
    packed: np.ndarray,
    cells: int,
    rows: int,
    units: int,
    packs: bool,
) -> None:
    """Copy the rows of so many `cells` from `weights` into `packed`, or else back.

    Packing also clears the padding and the empty slot, where a diverged path may have left NaN.
    """
    whole, zero, start = strides.row // LANES * LANES, full(packed, 0), 0
    for row in range(rows):
        for cell in range(cells):
            original = weights[strides.first + cell * strides.cell + row * strides.row :]
            source, target = (original, packed[start:]) if packs else (packed[start:], original)
            if packs:
                store(target, units - LANES, zero)
            for unit in range(0, whole, LANES):
                store(target, unit, load(source, unit))
            for unit in range(whole, strides.row):
                target[unit] = source[unit]
            start += units
    for i in range(start, start + cells * units, LANES):
        store(packed, i, zero)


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
    table: np.ndarray,
    strides: _Strides,
    replica: int,
    cells: tuple[int, int],
    problem: Problem,
    steps: Steps,
    step: int,
    work: Workspace,
) -> None:
    """Take one step for a range of `cells`, by going through the ratings that `_group` ordered."""
    masks, ratings, size = problem.masks, work.ratings, steps.sizes[step]
    units, draws = len(problem.offsets) * LANES, problem.draws_masks and steps.is_noisy
    stream = masks.seed, masks.purpose, masks.replicas[replica], steps.first + step
    stride, slots = strides.row, strides.first_slot
    as_float, item_ends, loss_scale = table.dtype.type, True, -2 / size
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
        current = ratings[np.uint64(rating)]
        coming = ratings[np.uint64(min(rating + _AHEAD, size - 1))]
        next_u, next_v = coming[0] * stride, coming[1] * stride
        u, v, label = current[0] * stride, current[1] * stride, work.labels[np.uint32(current[2])]
        # Where the waiting changes are read, and where they are written. Addresses and factors
        # stand in place of branches, which no processor could predict.
        u_from = slots + current[3] * strides.slot
        v_from = slots + (_EMPTY if item_ends else _ITEM_SLOT) * strides.slot
        user_ends = current[4] == _ROW
        item_ends = (rating + 1 == size) | (following[1] != current[1])
        u_to = u if user_ends else slots + current[4] * strides.slot
        v_to = v if item_ends else slots + _ITEM_SLOT * strides.slot
        user = _Move(u, u_from, u_to, as_float(user_ends))
        item = _Move(v, v_from, v_to, as_float(item_ends))
        drawn = np.uint64(rating & 1), slice(np.uint64(current[2] * units & GROUP - 1), None)
        words, normals, first = work.words[drawn], work.normals[drawn], strides.first
        for cell in range(np.uint64(cells[0]), np.uint64(cells[1])):
            prefetch(table, first + next_u, units)
            prefetch(table, first + next_v, units)
            scale = as_float(loss_scale) * steps.step_sizes[np.uint64(step), cell]
            loss = _Loss(label, scale, steps.is_averaged, scale * steps.variances[step, cell])
            # Each call is compiled for its own sort of noise.
            if draws and not masks.gaussian:
                drop_below, kept = (
                    np.int32(steps.masks[step, 0, cell]),
                    as_float(steps.masks[step, 2, cell]),
                )
                mask = _Noise(True, words, drop_below, normals, kept)
                _take_rating(table, first, problem, user, item, mask, loss)
            else:
                eta = normals if draws else steps.eta[cell, replica, step, 0]
                amplitude = as_float(steps.masks[step, 1, cell] if draws else 1)
                noise = _Noise(False, words, np.int32(0), eta, amplitude)
                _take_rating(table, first, problem, user, item, noise, loss)
            first += strides.cell


@inline
def _take_rating(
    table: np.ndarray,
    first: int,
    problem: Problem,
    user: _Move,
    item: _Move,
    noise: _Noise,
    loss: _Loss,
) -> None:
    """Add one rating's changes to the rows, or the slots, of the cell that starts at `first`.

    A row is taken in parts that fit the registers. Only the last part has extra lanes, and only it
    stays in registers from the residual to the changes. The others are read twice.
    """
    part, last = cut_to_fit(table, problem.offsets)
    length, end = len(part) * LANES, (len(problem.offsets) - len(last)) * LANES
    last_products = _products(table, user, item, first + end, last)
    live = load_row(problem.live, end, last)
    last_gains = _gains(noise, end, last) * live
    output = fold_row(last, last_products * last_gains)
    for i in range(0, end, length):
        products = _products(table, user, item, first + i, part)
        output += fold_row(part, products * _gains(noise, i, part))
    pull = (total(output) - loss.label) * loss.scale
    factors = last_gains * pull
    if loss.is_averaged:
        factors += last_products * live * loss.penalty
    _add_changes(table, user, item, first + end, last, factors)
    for i in range(0, end, length):
        part_factors = _gains(noise, i, part) * pull
        if loss.is_averaged:
            part_factors += _products(table, user, item, first + i, part) * loss.penalty
        _add_changes(table, user, item, first + i, part, part_factors)


@inline
def _gains(noise: _Noise, i: int, part: tuple[int, ...]) -> Any:
    """Return 1 + eta for the part of a row that starts at unit `i`."""
    values = load_row(noise.values, i, part)
    if noise.is_mask:
        dropped = load_row(noise.words, i, part) < noise.drop_below
        return where(dropped, 0, zero_like(values) + noise.amplitude + 1)
    return values * noise.amplitude + 1


@inline
def _products(table: np.ndarray, user: _Move, item: _Move, i: int, part: tuple[int, ...]) -> Any:
    """Return u_j v_j for the part that starts `i` values into the two rows."""
    return load_row(table, user.row + i, part) * load_row(table, item.row + i, part)


@inline
def _add_changes(
    table: np.ndarray, user: _Move, item: _Move, i: int, part: tuple[int, ...], factors: Any
) -> None:
    """Change a part of each of the two rows by `factors` times the same part of the other."""
    u, v = load_row(table, user.row + i, part), load_row(table, item.row + i, part)
    user_change = load_row(table, user.source + i, part) + factors * v
    item_change = load_row(table, item.source + i, part) + factors * u
    store_row(table, user.target + i, part, u * user.is_last + user_change)
    store_row(table, item.target + i, part, v * item.is_last + item_change)


@inline
def _limit_norm(table: np.ndarray, first: int, problem: Problem) -> None:
    """Shorten the row of one cell that starts at `first` to max_norm, if it is longer."""
    values = load_row(table, first, problem.offsets)
    live = load_row(problem.live, 0, problem.offsets)
    norm = np.sqrt(total(fold_row(problem.offsets, values * values * live)))
    if norm > problem.max_norm:
        shortened = where(live > 0, values * (problem.max_norm / norm), values)
        store_row(table, first, problem.offsets, shortened)
