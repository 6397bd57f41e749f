"""Real ratings: each replica's training and test set, and the errors on a whole set."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from dropsde.data.ratings import RatingTable
from dropsde.data.source import load_data
from dropsde.noise.stream import Purpose, Replicas
from dropsde.objectives.sample import Examples, Sample, Shape
from dropsde.scenario import Cell
from dropsde.scenario.data import Ratings
from dropsde.simd.kernel import kernel, share_out
from dropsde.simd.vector import NATIVE, load_native, load_partial, prefetch, total

# Rows are prefetched this many ratings ahead.
_AHEAD = 8
# Sums are kept by runs of examples, so that sharing out the runs changes no bit.
_RUN = 2**15


def sample(cell: Cell, replicas: Replicas) -> Sample:
    """Return the ratings as a sample, which each replica splits in its own way when first used."""
    settings = cast(Ratings, cell.data)
    ratings = load_data(settings)
    shape = Shape((2,), 1, *settings.split_sizes(len(ratings.values)), integer_inputs=True)
    return Sample(shape, lambda: _split(ratings, shape, cell, replicas))


def _split(ratings: RatingTable, shape: Shape, cell: Cell, replicas: Replicas) -> list[Examples]:
    """Return the training and the test ratings, with the inputs (replica, example, 2).

    A test rating whose user or item has none in training is predicted by the training mean, not by
    a row that is still at its random start. Its pair is marked with -1, and its label has that
    prediction taken off.
    """
    values, train_count, test_count = ratings.values, shape.train, shape.test
    pairs = [np.empty((len(replicas), count, 2), np.int32) for count in (train_count, test_count)]
    labels = [
        np.empty((len(replicas), count), cell.precision) for count in (train_count, test_count)
    ]
    streams = replicas.streams(Purpose.SPLIT)

    def split(replica: int) -> None:
        order = streams[replica].permutation(len(values))
        # In the file's order, which keeps each user's ratings together in the cache.
        parts = np.sort(order[test_count : test_count + train_count]), np.sort(order[:test_count])
        mean = values[parts[0]].mean()
        offset = mean if cast(Ratings, cell.data).center else 0
        for part, chosen in enumerate(parts):
            pairs[part][replica] = ratings.pairs.take(chosen, axis=0)
            pairs[part][replica, :, 1] += ratings.shape[0]
            labels[part][replica] = values[chosen] - offset
        seen = np.zeros(sum(ratings.shape), bool)
        seen[pairs[0][replica]] = True
        unseen = ~seen[pairs[1][replica]].all(-1)
        pairs[1][replica, unseen] = -1
        labels[1][replica, unseen] += offset - mean

    def split_share(start: int, stop: int) -> None:
        for replica in range(start, stop):
            split(replica)

    share_out(split_share, len(replicas))
    return [
        Examples(
            torch.as_tensor(part_pairs, device=replicas.device),
            replicas.tensor(part_labels)[..., None],
        )
        for part_pairs, part_labels in zip(pairs, labels, strict=True)
    ]


def scores(table: Tensor, eta: Tensor, pairs: Tensor, labels: Tensor) -> Tensor:
    """Sum the squared error, the noisy squared error and the units' squared outputs over ratings.

    `table` is (cell, replica, row, unit), and `eta` is (cell, replica, unit). `pairs` is (replica,
    example, 2), and `labels` is (replica, example). The result is (3, cell, replica). A pair of -1
    has the output 0.
    """
    if not table.is_cpu:
        return _scores_with_tensors(table, eta, pairs, labels)
    gains = torch.nn.functional.pad(1 + eta, (0, -eta.shape[-1] % NATIVE))
    sums = np.empty((*table.shape[:2], -(-labels.shape[1] // _RUN), 3))
    arrays = table.flatten(2).numpy(), table.shape[-1], gains.numpy(), pairs.numpy(), labels.numpy()
    share_out(lambda start, stop: _add_up(*arrays, sums, start, stop), sums.size // 3)
    return torch.from_numpy(sums.sum(2)).permute(2, 0, 1)


def _scores_with_tensors(table: Tensor, eta: Tensor, pairs: Tensor, labels: Tensor) -> Tensor:
    """Compute the same on any device, from a bounded number of gathered rows at a time."""
    sums = table.new_zeros((3, *table.shape[:2]), dtype=torch.float64)
    replicas = torch.arange(len(pairs), device=table.device)[:, None]
    at_once = max(1, 2**24 // eta.numel())
    for some_pairs, some_labels in zip(
        pairs.split(at_once, 1), labels.split(at_once, 1), strict=True
    ):
        outputs = (
            table[:, replicas, some_pairs[..., 0]]
            * table[:, replicas, some_pairs[..., 1]]
            * (some_pairs[..., :1] >= 0)
        )
        errors = (
            outputs.sum(-1) - some_labels,
            (outputs * (1 + eta[:, :, None])).sum(-1) - some_labels,
        )
        sums += torch.stack([*(error.square() for error in errors), outputs.square().sum(-1)]).sum(
            -1
        )
    return sums


@kernel
def _add_up(
    weights: np.ndarray,
    width: int,
    gains: np.ndarray,
    pairs: np.ndarray,
    labels: np.ndarray,
    sums: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Fill the entries `start` to `stop` of `sums` (cell, replica, run, 3), counted run by run.

    `weights` is (cell, replica, row x unit), and `gains` is 1 + eta as (cell, replica, padded
    unit).
    """
    (_, replicas, runs, _), last = sums.shape, gains.shape[2] - NATIVE
    for share in range(start, stop):
        path, run = divmod(share, runs)
        cell, replica = divmod(path, replicas)
        table, mask, chosen = weights[cell, replica], gains[cell, replica], pairs[replica]
        error = noisy_error = energy = 0.0
        for example in range(run * _RUN, min((run + 1) * _RUN, len(chosen))):
            prefetch(table, chosen[min(example + _AHEAD, len(chosen) - 1), 1] * width, width)
            u, v = chosen[example, 0] * width, chosen[example, 1] * width
            # Only a row's last vector can reach past its end, and none is read for a pair of -1.
            count = width - last if u >= 0 else 0
            plain = load_partial(table, np.uint64(u + last), count)
            plain *= load_partial(table, np.uint64(v + last), count)
            noisy, squares = plain * load_native(mask, last), plain * plain
            for k in range(0, last if u >= 0 else 0, NATIVE):
                user = load_native(table, np.uint64(u + k))
                outputs = user * load_native(table, np.uint64(v + k))
                plain += outputs
                noisy += outputs * load_native(mask, k)
                squares += outputs * outputs
            label = labels[replica, example]
            error += (total(plain) - label) ** 2
            noisy_error += (total(noisy) - label) ** 2
            energy += total(squares)
        out = sums[cell, replica, run]
        out[0], out[1], out[2] = error, noisy_error, energy
