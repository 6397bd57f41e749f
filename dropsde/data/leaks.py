"""Finding what would let a model know its test examples in advance."""

import hashlib
import re

import numpy as np
import pandas as pd

from dropsde.errors import InputError

# Rows are called copies only if independent draws would coincide so often with less than this
# probability.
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


def is_id_name(name: str) -> bool:
    """Tell whether a column is named as a row's identifier: id, PassengerId, Unnamed: 0, S.No."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return name in ("#", "...1", "\N{NUMERO SIGN}") or bool(_ID_NAME.fullmatch(" ".join(words)))


def identifies_rows(column: np.ndarray) -> bool:
    """Tell whether a column holds whole numbers that all differ, or that count up in runs."""
    if (column % 1).any():
        return False
    return len(pd.unique(column)) == len(column) or bool(np.mean(np.diff(column) == 1) >= 0.9)


def looks_like_row_numbers(column: np.ndarray) -> bool:
    """Tell whether whole numbers all differ, and are too orderly or too dense for measured ones."""
    count = len(column)
    if count < _FEWEST_ROWS or (column[:_FEWEST_ROWS] % 1).any() or (column % 1).any():
        return False
    if len(pd.unique(column)) < count:
        return False
    steps, span = np.diff(column), np.ptp(column) + 1
    # Independent draws from `span` values all differ with a chance of exp(-count^2 / (2 span)).
    is_dense = span == count or count**2 / (2 * span) > -np.log(_CHANCE)
    return bool(is_dense or (steps > 0).all() or (steps < 0).all())


def first_occurrences(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the numbers of the rows that repeat no earlier row, in order."""
    return np.sort(np.unique(_labels_of_equal_rows(inputs, targets), return_index=True)[1])


def count_copies(inputs: np.ndarray, targets: np.ndarray) -> int:
    """Count the rows that repeat an earlier one, if they are many and chance does not explain it.

    The chance that two rows are equal is judged by the three most varied columns, as if those were
    independent. More columns would overrate the variety of related ones, such as a one-hot code.
    """
    count, flat = len(inputs), inputs.reshape(len(inputs), -1)
    spread = np.unique(np.linspace(0, flat.shape[1] - 1, 32).astype(int))
    chances = []
    for column in (targets[:, 0], *(flat[:, k] for k in spread)):
        sizes = np.bincount(pd.factorize(column)[0])
        if count - len(sizes) <= _TOLERATED_SHARE * count:
            return 0
        chances.append(float(np.sum((sizes / count) ** 2)))
    by_chance = count**2 / 2 * np.prod(sorted(chances)[:3])
    if 10 * by_chance > count:
        return 0
    copies = count - len(first_occurrences(inputs, targets))
    # Related columns with few values, such as x and its square, repeat together by chance.
    if count - copies < _FEWEST_DIFFERENT_ROWS:
        return 0
    return copies if copies > max(_TOLERATED_SHARE * count, 10 * by_chance, _FEWEST_ROWS) else 0


def refuse_tested_copies(inputs: np.ndarray, targets: np.ndarray, tested: int, source: str) -> None:
    """Refuse a test set, the last `tested` rows, that repeats the training rows before it.

    Where the inputs take few values, independent examples coincide too. They then do so as often
    within the training set as between the two sets, which Fisher's exact test checks.
    """
    labels = _labels_of_equal_rows(inputs, targets)
    train, test = labels[:-tested], labels[-tested:]
    counts = np.bincount(train, minlength=labels.max() + 1)
    in_training = counts[test] > 0
    if not (copies := int(in_training.sum())):
        return
    from scipy.stats import hypergeom

    twins = int((counts[train] > 1).sum())
    is_whole_copy = np.array_equal(np.sort(train), np.sort(test)) or (copies, twins) == (tested, 0)
    if is_whole_copy or hypergeom.sf(copies - 1, len(labels), copies + twins, tested) < _CHANCE:
        raise InputError(
            f"{source}: {copies:,} of the {tested:,} test examples are training examples too, "
            f"first the one at index {in_training.argmax()}. Test on others, or give no test set."
        )


def _labels_of_equal_rows(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return a number for each example, which equal examples share."""
    digests = [
        hashlib.blake2b(x.tobytes() + y.tobytes(), digest_size=16).digest()
        for x, y in zip(inputs, targets, strict=True)
    ]
    return np.unique(np.array(digests), return_inverse=True)[1]
