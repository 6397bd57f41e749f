"""Matrix completion: entries of a synthetic low-rank matrix, or real ratings."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from dropsde.data.ratings import RatingTable
from dropsde.data.source import load_data
from dropsde.models.completion_scores import scores
from dropsde.models.factorization import FactorizationModel
from dropsde.models.scalar_output import pick
from dropsde.noise.stream import Purpose
from dropsde.scenario.data import Ratings
from dropsde.scenario.factorization import MatrixCompletion
from dropsde.theory import Bound, completion_bound


@dataclass(frozen=True)
class Entries:
    pairs: Tensor  # (replica, example, 2): which rows of the weights meet, U's and V's
    labels: Tensor  # (replica, example)


class CompletionModel(FactorizationModel):
    @cached_property
    def ratings(self) -> RatingTable | None:
        return load_data(self.cell.data) if self.cell.data else None

    @property
    def shape(self) -> tuple[int, int]:
        return self.ratings.shape if self.ratings else super().shape

    @property
    def examples(self) -> int | None:
        return self._sizes[0] if self.ratings else super().examples

    @property
    def working_values(self) -> int:
        if self.cell.engine == "fused":
            return 2 * self.size + (self.examples or 0)
        per_step = min(self.examples or 0, self.cell.batch_size or self.examples or 0)
        return 6 * self.size + 4 * (self.examples or 0) + 10 * per_step * self.width

    @property
    def train(self) -> Entries:
        return self._split[0] if self.ratings else self._sampled

    @property
    def labels(self) -> Tensor:
        return self.train.labels

    @cached_property
    def frequencies(self) -> tuple[Tensor, Tensor]:
        """The true sampling probabilities of a synthetic target; else those of the training set."""
        if self.ratings:
            both = self._counts(self.train.pairs).double() / (self.examples or 1)
        else:
            both = torch.tensor(np.concatenate(self._probabilities), device=self.device)[None]
        rows, columns = both[..., None].split(self.shape, dim=1)
        return rows, columns

    def default_spectrum(self, rank: int) -> np.ndarray:
        # Entries of mean square 1, as ratings roughly have.
        spectrum = super().default_spectrum(rank)
        return spectrum * np.sqrt(self.shape[0] * self.shape[1] / np.square(spectrum).sum())

    def initial_weights(self) -> Tensor:
        self.settings.check_shape(self.shape)
        return super().initial_weights()

    def fit(self, weights: Tensor, eta: Tensor) -> dict[str, Tensor]:
        if not self.ratings:
            return super().fit(weights, eta)
        table, (train, test) = self.constrained(weights)[0], self._split
        sums = scores(table, eta[:, :, 0], train.pairs, train.labels) / train.labels.shape[1]
        measured = dict(zip(("loss", "noisy_loss", "regularizer"), sums, strict=True))
        if held_out := test.labels.shape[1]:
            measured["test_loss"] = (
                scores(table, eta[:, :, 0], test.pairs, test.labels)[0] / held_out
            )
        return measured

    def measure_once(self, weights: Tensor) -> dict[str, Tensor]:
        p, q = self.frequencies
        least = (p.amin((1, 2)) * q.amin((1, 2))).expand(weights.shape[:2])
        return super().measure_once(weights) | {"least_frequency": least}

    def bounds(self, measured: dict[str, Any]) -> list[Bound]:
        bound = completion_bound(
            regularizer=measured["regularizer"],
            width=self.width,
            examples=self.examples or 1,
            shape=self.shape,
            largest_row_norm=measured["largest_row_norm"],
            least_frequency=measured["least_frequency"],
            target_norm=None if self.ratings else measured["target_singular_values"][0],
        )
        return [bound]

    def unit_outputs(self, weights: Tensor, rows: Tensor | None) -> Tensor:
        table, pairs = self.constrained(weights)[0], pick(self.train.pairs, rows)
        places = pairs.flatten(1).long()[None, :, :, None].expand(len(table), -1, -1, self.width)
        u, v = table.gather(2, places).unflatten(2, (-1, 2)).unbind(3)
        return u * v

    @cached_property
    def _probabilities(self) -> list[np.ndarray]:
        sampling = cast(MatrixCompletion, self.settings).sampling
        weights = [
            np.array(given or np.arange(1.0, count + 1) ** -sampling.skew)
            for given, count in zip((sampling.rows, sampling.columns), self.shape, strict=True)
        ]
        return [each / each.sum() for each in weights]

    @cached_property
    def _sampled(self) -> Entries:
        """Independent draws with replacement, row by p and column by q."""
        sides = [
            [
                np.searchsorted(weights.cumsum()[:-1], stream.uniform(self.examples or 0, side))
                for stream in self.streams(Purpose.INPUTS)
            ]
            for side, weights in enumerate(self._probabilities)
        ]
        rows, columns = torch.tensor(np.array(sides), device=self.device)
        labels = self.tensor((self.target[0][rows] * self.target[1][columns]).sum(-1))
        pairs = torch.stack([rows, columns + self.shape[0]], dim=-1).int()
        return Entries(pairs, labels + self.label_errors())

    @property
    def _sizes(self) -> tuple[int, int]:
        assert self.ratings
        return cast(Ratings, self.cell.data).split_sizes(len(self.ratings.values))

    @cached_property
    def _split(self) -> tuple[Entries, Entries]:
        """Each replica's training and test ratings.

        A test rating whose user or item has none in training is predicted by the training mean,
        not by a row that is still at its random start. Its pair is marked with -1.
        """
        assert self.ratings
        values, (kept, held_out) = self.ratings.values, self._sizes
        pairs = [np.empty((len(self.replicas), count, 2), np.int32) for count in (kept, held_out)]
        labels = [
            np.empty((len(self.replicas), count), self.cell.precision) for count in (kept, held_out)
        ]
        for replica, stream in enumerate(self.streams(Purpose.SPLIT)):
            order = stream.permutation(len(values))
            # In the file's order, which keeps each user's ratings together in the cache.
            parts = np.sort(order[held_out : held_out + kept]), np.sort(order[:held_out])
            mean = values[parts[0]].mean()
            offset = mean * cast(Ratings, self.cell.data).center
            for part, chosen in enumerate(parts):
                pairs[part][replica] = self.ratings.pairs.take(chosen, axis=0)
                pairs[part][replica, :, 1] += self.shape[0]
                labels[part][replica] = values[chosen] - offset
            seen = np.zeros(sum(self.shape), bool)
            seen[pairs[0][replica]] = True
            unseen = ~seen[pairs[1][replica]].all(-1)
            pairs[1][replica, unseen] = -1
            labels[1][replica, unseen] += offset - mean
        train, test = (
            Entries(torch.as_tensor(each, device=self.device), self.tensor(wanted))
            for each, wanted in zip(pairs, labels, strict=True)
        )
        return train, test

    def _counts(self, pairs: Tensor) -> Tensor:
        return torch.stack([each.flatten().bincount(minlength=sum(self.shape)) for each in pairs])
