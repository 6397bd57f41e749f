"""Checks that a model cannot know its test examples in advance.

There are three ways in which it could: a column that numbers the rows of a sorted table, rows that
occur twice before a random split, and a test set that repeats training rows, exactly or rounded.
"""

import hashlib
import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from dropsde.errors import InputError

# A coincidence is taken for a leak only if honest data would show it with less than this chance.
_CHANCE = 1e-6
# In fewer rows than this, a measured quantity may well count up.
_FEWEST_ROWS = 10
# A few equal rows are common in real tables, and change a test score by no more than their share.
_TOLERATED_SHARE = 0.02
_FEWEST_DIFFERENT_ROWS = 30
_ID_NAME = re.compile(
    r"(\w* )*(id|idx|uuid|guid)|(row|line|obs|observation|record|sample|case|serial|s|sl|sr) ?"
    r"(id|no|nr|num|number|index|names?)|(level|unnamed|index level) \d+( \d+)?"
    r"|index|row|no|nr|serial"
)

# The roundings with which a table may have been saved again. In each list, the next one is ten
# times coarser. Finer ones need no entry, since such a copy also agrees when rounded further.
_DECIMALS, _SIGNIFICANT_DIGITS = (6, 5, 4, 3, 2, 1, 0, -1), (4, 3, 2, 1)
# Rounded copies are sought in a sample of a large table, which bounds the time and the storage.
_MOST_ROUNDED_ROWS, _MOST_ROUNDED_INPUTS = 20_000, 11


def is_id_name(name: str) -> bool:
    """Tell whether a column is named as a row's identifier: id, PassengerId, Unnamed: 0, S.No."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return name in ("#", "...1", "\N{NUMERO SIGN}") or bool(_ID_NAME.fullmatch(" ".join(words)))


def mostly_differ(values: np.ndarray) -> bool:
    """Tell whether at most a quarter of a column's values repeat an earlier one."""
    return len(values) - len(pd.unique(values)) <= len(values) // 4


def identifies_rows(column: np.ndarray) -> bool:
    """Tell whether a column holds whole numbers that mostly differ, or that count up in runs."""
    if (column % 1).any():
        return False
    return mostly_differ(column) or bool(np.mean(np.diff(column) == 1) >= 0.9)


def looks_like_row_numbers(column: np.ndarray) -> bool:
    """Tell whether a column of whole numbers is too orderly, or too dense, to be measured.

    Rows get deleted, copied and moved, so a few gaps, repeats and steps back are allowed.
    """
    count = len(column)
    if count < _FEWEST_ROWS or (column[:_FEWEST_ROWS] % 1).any() or (column % 1).any():
        return False
    if not mostly_differ(column):
        return False
    steps, span = np.diff(column), np.ptp(column) + 1
    repeats = count - len(pd.unique(column))
    if max(np.mean(steps == 1), np.mean(steps == -1)) >= 0.7:
        return True
    if repeats > count // 10:
        return False
    # A short column of random values would pass the next two tests, if they allowed any fault.
    few = (count - 4) // 10
    is_sorted = min((steps < 0).sum(), (steps > 0).sum()) <= few
    fills_its_range = repeats <= few and span <= count + few
    if is_sorted or fills_its_range:
        return True
    from scipy.special import pdtr

    # Among independent draws from `span` values, the repeats are Poisson with this mean.
    return bool(pdtr(repeats, count**2 / (2 * span)) < _CHANCE)


def first_occurrences(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the indices of the rows that repeat no earlier row, in order."""
    return np.sort(np.unique(_labels_of_equal_rows(inputs, targets), return_index=True)[1])


def count_copies(inputs: np.ndarray, targets: np.ndarray) -> int:
    """Count the rows that repeat an earlier one, if they are many and chance does not explain it.

    The chance that two rows are equal is judged by the three most varied columns, as if those were
    independent. More columns would overrate the variety of related ones, such as a one-hot code.
    """
    count, flat = len(inputs), inputs.reshape(len(inputs), -1)
    spread = np.unique(np.linspace(0, flat.shape[1] - 1, 32).astype(int))
    chances, groups = [], np.zeros(count, np.int64)
    for column in (targets[:, 0], *(flat[:, k] for k in spread)):
        codes = pd.factorize(column)[0]
        # Rows that the columns so far tell apart are no copies, so most tables are cleared early.
        groups, distinct = pd.factorize(groups * count + codes)
        if count - len(distinct) <= _TOLERATED_SHARE * count:
            return 0
        chances.append(float(np.sum((np.bincount(codes) / count) ** 2)))
    by_chance = count**2 / 2 * np.prod(sorted(chances)[:3])
    if 10 * by_chance > count:
        return 0
    copies = count - len(first_occurrences(inputs, targets))
    # Related columns with few values, such as x and its square, repeat together by chance.
    if count - copies < _FEWEST_DIFFERENT_ROWS:
        return 0
    return copies if copies > max(_TOLERATED_SHARE * count, 10 * by_chance, _FEWEST_ROWS) else 0


def refuse_tested_copies(inputs: np.ndarray, targets: np.ndarray, tested: int, source: str) -> None:
    """Refuse a test set, the last `tested` rows, that repeats the training rows before it."""
    remedy = "Test on others, or give no test set."
    labels = _labels_of_equal_rows(inputs, targets)
    train, test = labels[:-tested], labels[-tested:]
    if _share_too_many(train, test):
        in_training = np.isin(test, train)
        raise InputError(
            f"{source}: {in_training.sum():,} of the {tested:,} test examples are training "
            f"examples too, first the one at index {in_training.argmax()}. {remedy}"
        )
    trained = RoundedHashes.of(inputs[:-tested], targets[:-tested])
    if len(copies := trained.copies_among(inputs[-tested:], targets[-tested:])):
        raise InputError(
            f"{source}: at least {len(copies):,} of the {tested:,} test examples are training "
            f"examples up to rounding, such as the one at index {copies[0]}. {remedy}"
        )


def row_hashes(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each example's inputs and targets, as float32 would hold them.

    The arguments are (example, ...) and (example, output), and the result is (example,).
    """
    hashes = np.zeros(len(inputs), np.uint64)
    for first in range(0, len(hashes), 4096):
        chunk = slice(first, first + 4096)
        values = np.hstack([inputs[chunk].reshape(len(hashes[chunk]), -1), targets[chunk]])
        hashes[chunk] = _hash(values)
    return hashes


@dataclass(frozen=True, eq=False)
class RoundedHashes:
    """Hashes by which training rows are known again after either copy of them has been rounded.

    Each row is hashed under each of the usual roundings, so the rows themselves need not be kept.
    """

    # The positions of the inputs that are hashed, together with the first target.
    columns: np.ndarray
    # (rounding, example): as given, then by `_DECIMALS`, then by `_SIGNIFICANT_DIGITS`.
    hashes: np.ndarray

    @classmethod
    def of(cls, inputs: np.ndarray, targets: np.ndarray) -> Self:
        """Hash the most varied inputs, (example, ...), and the targets, (example, output)."""
        rows, flat = _sample_of_rows(len(inputs)), inputs.reshape(len(inputs), -1)
        spread = np.unique(np.linspace(0, flat.shape[1] - 1, 64).astype(int))
        variety = np.array([len(pd.unique(flat[rows, k])) for k in spread])
        columns = spread[np.argsort(-variety, kind="stable")[:_MOST_ROUNDED_INPUTS]]
        hashes = _hash_roundings(flat[np.ix_(rows, columns)], targets[rows])
        return cls(columns, hashes[:, np.unique(hashes[0], return_index=True)[1]])

    def copies_among(self, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the indices of examples that are training rows up to rounding.

        None are returned if chance, or the closeness of honest examples, explains them.
        """
        rows, flat = _sample_of_rows(len(inputs)), inputs.reshape(len(inputs), -1)
        if self.columns.max() >= flat.shape[1]:
            return rows[:0]
        train, test = self.hashes, _hash_roundings(flat[np.ix_(rows, self.columns)], targets[rows])
        # Examples that agree here without rounding are equal, or differ in a column left out.
        differs = ~np.isin(test[0], train[0])
        rows, test = rows[differs], test[:, differs]
        last_decimal = len(_DECIMALS)
        for k in (*range(1, last_decimal), *range(last_decimal + 1, len(train) - 1)):
            is_copy = np.isin(test[k], train[k])
            if is_copy.any() and _are_copies(train[[k, k + 1, 0]], test[[k, k + 1, 0]]):
                return rows[is_copy]
        return rows[:0]


def _are_copies(train: np.ndarray, test: np.ndarray) -> bool:
    """Tell whether test rows that equal training rows after a rounding were copied from them.

    Both arguments are (3, example): the hashes under that rounding, under a ten times coarser one,
    and under none. Honest examples match too where they lie close, as points on one curve do. But
    they then just miss a training row far more often than they hit it, which copies do not. So we
    count hits and near misses at the training rows that are alone in their coarser cell.
    """
    from scipy.special import bdtrc

    # Rows that the rounding makes equal count once.
    trained, tested = (side[:, np.unique(side[0], return_index=True)[1]] for side in (train, test))
    if trained.shape[1] < 0.75 * train.shape[1]:
        return False  # So coarse a rounding no longer tells the training rows apart.
    cells, sizes = np.unique(trained[1], return_counts=True)
    isolated = trained[:, np.isin(trained[1], cells[sizes == 1])]
    is_hit = np.isin(tested[0], trained[0])
    hits = int(np.isin(isolated[0], tested[0]).sum())
    near_misses = int(np.isin(tested[1, ~is_hit], isolated[1]).sum())
    # On a curve, about one in ten is a hit. A third leaves room for small cuts through a cell.
    if not hits or bdtrc(hits - 1, hits + near_misses, 1 / 3) > 1e-3:
        return False
    # On a crowded curve, the few isolated rows all lie in such cuts. Then the other rows must be
    # hits too, and one of the two sets must have been saved with this very rounding.
    if isolated.shape[1] < trained.shape[1] / 2:
        was_rounded = any(np.array_equal(side[0], side[2]) for side in (train, test))
        if not was_rounded or is_hit[np.isin(tested[1], cells)].mean() < 0.95:
            return False
    return _share_too_many(train[0], test[0]) or _share_too_many(test[0], train[0])


def _share_too_many(train: np.ndarray, test: np.ndarray) -> bool:
    """Tell whether more test labels occur among the training labels than chance explains.

    Where the inputs take few values, independent examples coincide too. They then do so as often
    within the training set as between the two sets, which Fisher's exact test checks.
    """
    if not (copies := int(np.isin(test, train).sum())):
        return False
    from scipy.stats import hypergeom

    counts = np.unique(train, return_counts=True)[1]
    twins = int(counts[counts > 1].sum())
    if np.array_equal(np.sort(train), np.sort(test)) or (copies, twins) == (len(test), 0):
        return True
    chance = hypergeom.sf(copies - 1, len(train) + len(test), copies + twins, len(test))
    return bool(chance < _CHANCE)


def _sample_of_rows(count: int) -> np.ndarray:
    """Choose rows at random, since evenly spaced ones could all miss those of a shifted copy."""
    if count <= _MOST_ROUNDED_ROWS:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, _MOST_ROUNDED_ROWS, replace=False))


def _hash_roundings(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the hashes, (rounding, example), of the inputs with the first target."""
    values = np.hstack([inputs, targets[:, :1]])
    with np.errstate(all="ignore"):
        magnitude = 10 ** np.floor(np.log10(np.where(values == 0, 1, abs(values))))
        by_decimals = [_hash(values.round(decimals)) for decimals in _DECIMALS]
        by_digits = [
            _hash((values / magnitude).round(digits - 1) * magnitude)
            for digits in _SIGNIFICANT_DIGITS
        ]
    return np.stack([_hash(values), *by_decimals, *by_digits])


def _hash(values: np.ndarray) -> np.ndarray:
    """Mix the float32 bits of each row of a matrix, with the constants of SplitMix64."""
    with np.errstate(over="ignore"):
        # Adding zero turns -0 into 0.
        bits = (values.astype(np.float32) + np.float32(0)).view(np.uint32)
    offsets = np.arange(1, bits.shape[1] + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
    mixed = (bits + offsets) * 0xBF58476D1CE4E5B9
    return ((mixed ^ mixed >> 31) * 0x94D049BB133111EB).sum(1)


def _labels_of_equal_rows(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return a number for each example, which equal examples share."""
    digests = [
        hashlib.blake2b(x.tobytes() + y.tobytes(), digest_size=16).digest()
        for x, y in zip(inputs, targets, strict=True)
    ]
    return np.unique(np.array(digests), return_inverse=True)[1]
