"""What sensing and completion share: the factors U and V, the target, and the population loss."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dropsde.models.factorization.settings import Factorization
from dropsde.noise.example_draws import ExampleDraws
from dropsde.noise.stream import Purpose, Replicas, Stream
from dropsde.objectives.base import Objective
from dropsde.objectives.formula import FormulaObjective
from dropsde.objectives.model import Model

# Factors with at most this many entries are stored at every snapshot.
_RECORDED_SIZE = 1024
# So many rows stay in cache when they are converted to float64. A GPU takes more at once.
_SLAB = 256
# CUDA decomposes larger matrices one by one, and the host waits for each.
_WIDEST_BATCHED_ON_A_GPU = 32


class Factors(Model):
    """A matrix of the given `shape`, written as U V'. Column j of both factors is unit j.

    The flat weights hold U (row, unit) and then V (column, unit).
    """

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
        """The weights p of the rows and q of the columns in the population loss, here all 1.

        Each is (replica or 1, row or column, 1), in float64.
        """
        rows, columns = (self.replicas.tensor(np.ones((1, n, 1))).double() for n in self.shape)
        return rows, columns

    @cached_property
    def target(self) -> tuple[Tensor, Tensor]:
        """The target M = A B', as A (row, rank) and B (column, rank) in float64.

        B's columns are orthonormal, and A's are orthogonal with the singular values as their norms.
        """
        target, device = self.settings.target, self.replicas.device
        assert target
        if target.matrix:
            left, spectrum, right = np.linalg.svd(target.matrix, full_matrices=False)
            right = right.T
        else:
            singular_values = target.singular_values or self.default_spectrum(target.rank or 0)
            spectrum, stream = (
                np.sort(singular_values)[::-1],
                Stream(self.replicas.seed, Purpose.TARGET),
            )
            left, right = (
                np.linalg.qr(stream.normal(count, len(spectrum), step=side))[0]
                for side, count in enumerate(self.shape)
            )
        return torch.tensor(left * spectrum, device=device), torch.tensor(right, device=device)

    def default_spectrum(self, rank: int) -> np.ndarray:
        """Return the singular values of a target of which only the rank is given."""
        return np.arange(rank, 0, -1) / rank

    @abstractmethod
    def design(self, inputs: Tensor) -> Tensor:
        """Return the design matrix (replica, example, entry), which maps U V' to the outputs."""

    def with_label_noise(self, labels: Tensor, draws: ExampleDraws) -> Tensor:
        """Add the label noise to exact values (replica, example), and give them an output axis."""
        return (labels + self.settings.label_noise * draws.normal_tensor(Purpose.LABELS))[..., None]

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
        """View flat weights as one table (..., row, unit): the rows of U and then those of V."""
        return weights.unflatten(-1, (-1, self.width))

    def factors(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """View flat weights as U (..., row, unit) and V (..., column, unit)."""
        u, v = self.table(weights).split(self.shape, dim=-2)
        return u, v

    def absorbing(self, place: str) -> dict[str, float]:
        return {"u": 0.5, "v": 0.5}

    def constrained(self, weights: Tensor) -> list[Tensor]:
        return [self.table(weights)]

    def grams(self, weights: Tensor, weighted: bool = False) -> list[Tensor]:
        """Return U'U and V'V, each (..., unit, unit) in float64.

        If `weighted`, each row of a factor counts with its frequency.
        """
        grams = []
        slab_rows = _SLAB if weights.is_cpu else max(_SLAB, *(rows // 4 + 1 for rows in self.shape))
        for factor, frequencies in zip(self.factors(weights), self.frequencies, strict=True):
            shape = *factor.shape[:-2], self.width, self.width
            grams.append(factor.new_zeros(shape, dtype=torch.float64))
            for start in range(0, factor.shape[-2], slab_rows):
                slab = factor[..., start : start + slab_rows, :].double()
                other = frequencies[:, start : start + slab_rows] * slab if weighted else slab
                grams[-1] += slab.mT @ other
        return grams

    def spectrum(self, grams: list[Tensor]) -> Tensor:
        """Return the singular values of U V', largest first, from U'U and V'V."""
        roots, device = [], grams[0].device
        if self.width > _WIDEST_BATCHED_ON_A_GPU:
            grams = [gram.cpu() for gram in grams]
        for gram in grams:
            values, vectors = torch.linalg.eigh(gram.nan_to_num(0, 0, 0))
            # What is only rounding would grow to 1e-8 under the root.
            values = torch.where(values > 1e-15 * values[..., -1:], values, 0)
            roots.append(vectors * values.sqrt()[..., None, :])
        return torch.linalg.svdvals((roots[0].mT @ roots[1]).nan_to_num(0, 0, 0)).to(device)

    def squared_distance(
        self, u: Tensor, v: Tensor, rows: Tensor | int = 1, columns: Tensor | int = 1
    ) -> Tensor:
        """Return |U V' - M|^2, with the rows and columns first multiplied by `rows` and `columns`.

        The difference is the one product [U, -A] [V, B]', so a large M is never formed.
        """
        left, right = (
            weight * torch.cat([factor, part.expand(*factor.shape[:-1], -1)], dim=-1)
            for factor, part, weight in ((u, -self.target[0], rows), (v, self.target[1], columns))
        )
        if left.shape[-2] * right.shape[-2] <= _RECORDED_SIZE:
            # Small enough to subtract before squaring, which keeps a tiny loss exact.
            return (left @ right.mT).square().sum((-2, -1))
        return ((left.mT @ left) * (right.mT @ right)).sum((-2, -1)).clamp_min(0)


class FactorPopulation(FormulaObjective):
    """The population loss sum_ab p_a q_b (U diag(1 + eta) V' - M)_ab^2, with frequencies p and
    q.
    """

    model: Factors

    @property
    def step_operations(self) -> int:
        return 6 * self.model.size * self.model.width

    def fitted_by(self, weights: Tensor, most_examples: int) -> Objective:
        """Return the objective whose target is the product of these factors."""
        model = type(self.model)(self.model.settings, self.replicas, self.model.shape)
        model.target = model.factors(weights[0, 0].double())
        return type(self)(self.cell, model)

    def value(self, weights: Tensor, eta: Tensor) -> Tensor:
        (u, v), (p, q) = self.model.factors(weights.double()), self.model.frequencies
        return self.model.squared_distance(u * (1 + eta), v, p.sqrt(), q.sqrt())

    def energies(self, weights: Tensor) -> Tensor:
        """Return each unit's share of R, which is (p . u_j^2) (q . v_j^2)."""
        (u, v), (p, q) = self.model.factors(weights), self.model.frequencies
        return (p * u.square()).sum(-2) * (q * v.square()).sum(-2)
