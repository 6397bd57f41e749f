"""Finding what would let a model know its test examples in advance."""

import hashlib

import numpy as np

from dropsde.errors import InputError

# Rows are called copies only if independent draws would coincide so often with less than this
# probability.
_CHANCE = 1e-6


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
