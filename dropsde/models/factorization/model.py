"""What sensing and completion share: the factors U and V, the target, and the population loss."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dropsde.models.factorization.settings import Factorization
from dropsde.noise.stream import Purpose, Replicas, Stream
from dropsde.objectives.base import Objective
from dropsde.objectives.formula import FormulaObjective
from dropsde.objectives.model import Model

# Factors with at most this many entries are stored at every snapshot.
_RECORDED_SIZE = 1024
# So many rows stay in cache when they are converted to float64.
_SLAB = 256


class Factors(Model):
    """Each column of U and V is a unit. `shape` is that of the matrix U V'."""

    settings: Factorization

    def __init__(self, settings: Factorization, replicas: Replicas, shape: tuple[int, int]) -> None:
        super().__init__(settings, replicas)
        settings.check_shape(shape)
        self.shape = shape

    @property
    def layout(self) -> dict[str, tuple[int, ...]]:
        return {"u": (self.shape[0], self.width), "v": (self.shape[1], self.width)}

    @property
    def extents(self) -> dict[str, int]:
        extents = super().extents | {"mode": min(self.width, *self.shape)}
        if self.size <= _RECORDED_SIZE:
            extents |= {"row": self.shape[0], "column": self.shape[1]}
        return extents

    @cached_property
    def frequencies(self) -> tuple[Tensor, Tensor]:
        """The weights (replica or 1, row, 1) of rows and of columns in the population loss."""
        rows, columns = (self.replicas.tensor(np.ones((1, n, 1))).double() for n in self.shape)
        return rows, columns

    @cached_property
    def target(self) -> tuple[Tensor, Tensor]:
        """A and B in float64, with M = A B'. B's columns are orthonormal, and A's orthogonal."""
        target, device = self.settings.target, self.replicas.device
        assert target
        if target.matrix:
            left, spectrum, right = np.linalg.svd(target.matrix, full_matrices=False)
            right = right.T
        else:
            given = target.singular_values or self.default_spectrum(target.rank or 0)
            spectrum, stream = np.sort(given)[::-1], Stream(self.replicas.seed, Purpose.TARGET)
            left, right = (
                np.linalg.qr(stream.normal(count, len(spectrum), step=side))[0]
                for side, count in enumerate(self.shape)
            )
        return torch.tensor(left * spectrum, device=device), torch.tensor(right, device=device)

    def default_spectrum(self, rank: int) -> np.ndarray:
        return np.arange(rank, 0, -1) / rank

    @abstractmethod
    def design(self, inputs: Tensor) -> Tensor:
        """Return each example as the weights (replica, example, entry) that it gives U V'."""

    def with_label_noise(self, labels: Tensor) -> Tensor:
        """Turn exact values (replica, example) into the targets of a sample."""
        errors = self.replicas.draw(Purpose.LABELS, lambda stream: stream.normal(labels.shape[1]))
        return (labels + self.settings.label_noise * errors)[..., None]

    def initial_weights(self) -> Tensor:
        init = self.settings.init
        if init.u and init.v:
            return self.replicas.tensor(init.u + init.v).flatten().expand(len(self.replicas), -1)
        stds = np.repeat([init.std or (2 / count) ** 0.5 for count in self.shape], self.shape)
        return self.replicas.draw(
            Purpose.INIT,
            lambda stream: (stream.normal(len(stds), self.width) * stds[:, None]).ravel(),
        )

    def table(self, weights: Tensor) -> Tensor:
        """View flat weights as the rows of U and then those of V."""
        return weights.unflatten(-1, (-1, self.width))

    def factors(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """View flat weights as U and V."""
        u, v = self.table(weights).split(self.shape, dim=-2)
        return u, v

    def constrained(self, weights: Tensor) -> list[Tensor]:
        return [self.table(weights)]

    def grams(self, weights: Tensor, weighted: bool = False) -> list[Tensor]:
        """Return U'U and V'V in float64, with the rows weighted by their frequencies if asked."""
        grams = []
        for factor, frequencies in zip(self.factors(weights), self.frequencies, strict=True):
            shape = *factor.shape[:-2], self.width, self.width
            grams.append(factor.new_zeros(shape, dtype=torch.float64))
            for start in range(0, factor.shape[-2], _SLAB):
                slab = factor[..., start : start + _SLAB, :].double()
                other = frequencies[:, start : start + _SLAB] * slab if weighted else slab
                grams[-1] += slab.mT @ other
        return grams

    def spectrum(self, grams: list[Tensor]) -> Tensor:
        """Return the singular values of U V', largest first, from U'U and V'V."""
        roots = []
        for gram in grams:
            values, vectors = torch.linalg.eigh(gram.nan_to_num(0, 0, 0))
            # What is only rounding would grow to 1e-8 under the root.
            values = torch.where(values > 1e-15 * values[..., -1:], values, 0)
            roots.append(vectors * values.sqrt()[..., None, :])
        return torch.linalg.svdvals((roots[0].mT @ roots[1]).nan_to_num(0, 0, 0))

    def squared_distance(
        self, u: Tensor, v: Tensor, rows: Tensor | int = 1, columns: Tensor | int = 1
    ) -> Tensor:
        """Return the weighted |U V' - M|^2, as the norm of the one product [U, -A] [V, B]'."""
        left, right = (
            weight * torch.cat([factor, part.expand(*factor.shape[:-1], -1)], dim=-1)
            for factor, part, weight in ((u, -self.target[0], rows), (v, self.target[1], columns))
        )
        if left.shape[-2] * right.shape[-2] <= _RECORDED_SIZE:
            # Small enough to subtract before squaring, which keeps a tiny loss exact.
            return (left @ right.mT).square().sum((-2, -1))
        return ((left.mT @ left) * (right.mT @ right)).sum((-2, -1)).clamp_min(0)


class OnPopulation(FormulaObjective):
    """The squared distance from the target, weighted by the row and column frequencies."""

    model: Factors

    def fitted_by(self, weights: Tensor, most_examples: int) -> Objective:
        model = type(self.model)(self.model.settings, self.replicas, self.model.shape)
        model.target = model.factors(weights[0, 0].double())
        return type(self)(self.cell, model)

    def value(self, weights: Tensor, eta: Tensor) -> Tensor:
        (u, v), (p, q) = self.model.factors(weights.double()), self.model.frequencies
        return self.model.squared_distance(u * (1 + eta), v, p.sqrt(), q.sqrt())

    def energies(self, weights: Tensor) -> Tensor:
        (u, v), (p, q) = self.model.factors(weights), self.model.frequencies
        return (p * u.square()).sum(-2) * (q * v.square()).sum(-2)
