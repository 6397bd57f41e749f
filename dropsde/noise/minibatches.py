"""Which examples each step sees: every epoch is a fresh shuffle, cut into batches."""

import math
from collections.abc import Sequence

import numpy as np

from dropsde.noise.stream import Purpose, Stream
from dropsde.simd.kernel import share_out


class Minibatches:
    """The minibatches of some replicas, `size` at a time from a training set of so many `examples`.

    Any step's rows can be asked for at any time, since an epoch's order depends only on the seed,
    the replica and the epoch.
    """

    def __init__(self, seed: int, replicas: Sequence[int], examples: int, size: int) -> None:
        self._streams = [Stream(seed, Purpose.SHUFFLE, replica) for replica in replicas]
        self._examples = examples
        self._size = size
        self._per_epoch = math.ceil(examples / size)
        self._epoch = -1
        self._order = np.zeros((len(replicas), self._per_epoch * size), np.int32)

    def sizes(self, first: int, count: int) -> np.ndarray:
        """Return each step's number of examples. An epoch's last batch takes what is left."""
        seen = np.arange(first, first + count) % self._per_epoch * self._size
        return np.minimum(self._size, self._examples - seen)

    def rows(self, first: int, count: int) -> np.ndarray:
        """Return example numbers as (replica, step, example), valid up to each step's size."""
        rows = np.empty((len(self._streams), count, self._size), np.int32)
        done = 0
        while done < count:
            epoch, batch = divmod(first + done, self._per_epoch)
            batches = self._shuffled(epoch)[:, batch : batch + count - done]
            rows[:, done : done + batches.shape[1]] = batches
            done += batches.shape[1]
        return rows

    def _shuffled(self, epoch: int) -> np.ndarray:
        """Return an epoch's order as (replica, batch, example). The latest epoch is kept."""

        def shuffle(start: int, stop: int) -> None:
            for replica in range(start, stop):
                order = self._streams[replica].permutation(self._examples, step=epoch)
                self._order[replica, : self._examples] = order

        if epoch != self._epoch:
            # Waking a thread costs more than shuffling a small set.
            if self._examples > 10_000:
                share_out(shuffle, len(self._streams))
            else:
                shuffle(0, len(self._streams))
            self._epoch = epoch
        return self._order.reshape(len(self._streams), self._per_epoch, self._size)
