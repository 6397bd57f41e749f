"""Splitting ratings into each replica's training and test set."""

from typing import cast

import numpy as np
import torch

from dropsde.data.ratings import RatingTable
from dropsde.data.source import load_data
from dropsde.noise.stream import Purpose, Replicas
from dropsde.objectives.sample import Examples, Sample, Shape
from dropsde.scenario import Cell
from dropsde.scenario.data import Ratings
from dropsde.simd.kernel import share_out


def sample(cell: Cell, replicas: Replicas) -> Sample:
    settings = cast(Ratings, cell.data)
    ratings = load_data(settings)
    shape = Shape((2,), 1, *settings.split_sizes(len(ratings.values)), integer_inputs=True)
    return Sample(shape, lambda: _split(ratings, shape, cell, replicas))


def _split(ratings: RatingTable, shape: Shape, cell: Cell, replicas: Replicas) -> list[Examples]:
    """Return the training and the test ratings.

    A test rating whose user or item has none in training is predicted by the training mean,
    not by a row that is still at its random start. Its pair is marked with -1.
    """
    values, kept, held_out = ratings.values, shape.train, shape.test
    pairs = [np.empty((len(replicas), count, 2), np.int32) for count in (kept, held_out)]
    labels = [np.empty((len(replicas), count), cell.precision) for count in (kept, held_out)]
    streams = replicas.streams(Purpose.SPLIT)

    def split(replica: int) -> None:
        order = streams[replica].permutation(len(values))
        # In the file's order, which keeps each user's ratings together in the cache.
        parts = np.sort(order[held_out : held_out + kept]), np.sort(order[:held_out])
        mean = values[parts[0]].mean()
        offset = mean * cast(Ratings, cell.data).center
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
        Examples(torch.as_tensor(each, device=replicas.device), replicas.tensor(wanted)[..., None])
        for each, wanted in zip(pairs, labels, strict=True)
    ]
