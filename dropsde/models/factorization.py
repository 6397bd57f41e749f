"""What sensing and completion share: the factors, the target, and the measurements of U V'."""

from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from dropsde.models.base import equalization
from dropsde.models.scalar_output import ScalarOutputModel
from dropsde.noise.stream import Purpose, Stream
from dropsde.scenario.factorization import Factorization

# Factors with at most this many entries are stored at every snapshot.
_RECORDED_SIZE = 1024


class FactorizationModel(ScalarOutputModel):
    """The weights are the rows of U and then those of V."""

    @property
    def settings(self) -> Factorization:
        return cast(Factorization, self.cell.model)

    @property
    def shape(self) -> tuple[int, int]:
        assert self.settings.target
        return self.settings.target.size

    @property
    def size(self) -> int:
        return sum(self.shape) * self.width

    @property
    def examples(self) -> int | None:
        return self.settings.samples

    @property
    def extents(self) -> dict[str, int]:
        extents = super().extents | {"mode": min(self.width, *self.shape)}
        if self.size <= _RECORDED_SIZE:
            extents |= {"row": self.shape[0], "column": self.shape[1]}
        return extents

    @cached_property
    def frequencies(self) -> tuple[Tensor, Tensor]:
        """The weights (replica or 1, row, 1) of rows and of columns in the population loss."""
        rows, columns = (self.tensor(np.ones((1, count, 1))).double() for count in self.shape)
        return rows, columns

    @cached_property
    def target(self) -> tuple[Tensor, Tensor]:
        """A and B in float64, with M = A B'. B's columns are orthonormal, and A's orthogonal."""
        target = self.settings.target
        assert target
        if target.matrix:
            left, spectrum, right = np.linalg.svd(target.matrix, full_matrices=False)
            right = right.T
        else:
            spectrum = np.sort(target.singular_values or self.default_spectrum(target.rank or 0))[
                ::-1
            ]
            stream = Stream(self.cell.seed, Purpose.TARGET)
            left, right = (
                np.linalg.qr(stream.normal(count, len(spectrum), step=side))[0]
                for side, count in enumerate(self.shape)
            )
        return torch.tensor(left * spectrum, device=self.device), torch.tensor(
            right, device=self.device
        )

    def default_spectrum(self, rank: int) -> np.ndarray:
        return np.arange(rank, 0, -1) / rank

    def label_errors(self) -> Tensor:
        errors = self.draw(Purpose.LABELS, lambda stream: stream.normal(self.examples or 0))
        return self.settings.label_noise * errors

    def initial_weights(self) -> Tensor:
        init = self.settings.init
        if init.u and init.v:
            return self.tensor(init.u + init.v).flatten().expand(len(self.replicas), -1)
        stds = np.repeat([init.std or (2 / count) ** 0.5 for count in self.shape], self.shape)
        return self.draw(
            Purpose.INIT,
            lambda stream: (stream.normal(len(stds), self.width) * stds[:, None]).ravel(),
        )

    def factors(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """U and V as (..., row, unit)."""
        u, v = weights.unflatten(-1, (-1, self.width)).split(self.shape, dim=-2)
        return u, v

    def constrained(self, weights: Tensor) -> list[Tensor]:
        return [weights.unflatten(-1, (-1, self.width))]

    def population_loss(self, weights: Tensor, eta: Tensor) -> Tensor:
        (u, v), (p, q) = self.factors(weights.double()), self.frequencies
        return self._distance_squared(u * (1 + eta), v, p.sqrt(), q.sqrt())

    def population_energies(self, weights: Tensor) -> Tensor:
        (u, v), (p, q) = self.factors(weights), self.frequencies
        return (p * u.square()).sum(-2) * (q * v.square()).sum(-2)

    def fit(self, weights: Tensor, eta: Tensor) -> dict[str, Tensor]:
        """The losses and R."""
        measured = super().measure(weights, eta)
        if self.examples:
            error = self.population_loss(weights, torch.zeros_like(eta))
            measured["test_loss"] = error + self.settings.label_noise**2
        return measured

    def measure(self, weights: Tensor, eta: Tensor) -> dict[str, Tensor]:
        measured = self.fit(weights, eta)
        measured["rmse"] = measured["loss"].sqrt()
        if "test_loss" in measured:
            measured["test_rmse"] = measured["test_loss"].sqrt()
            measured["rmse_gap"] = measured["test_rmse"] - measured["rmse"]
        if "row" in self.extents:
            measured["u"], measured["v"] = self.factors(weights)

        factors = self.factors(weights)
        spectrum = _singular_values(*map(_gram, factors))[..., : self.extents["mode"]]
        grams = [_gram(*pair) for pair in zip(factors, self.frequencies, strict=True)]
        weighted_norm = _singular_values(*grams).sum(-1)
        energies = (grams[0] * grams[1]).diagonal(dim1=-2, dim2=-1)
        shares = spectrum / spectrum.sum(-1, keepdim=True)
        measured |= {
            "singular_values": spectrum,
            "trace_norm": spectrum.sum(-1),
            "weighted_trace_norm": weighted_norm,
            "induced_regularizer": weighted_norm.square() / self.width,
            "population_regularizer": energies.sum(-1),
            "effective_rank": torch.special.entr(shares).sum(-1).exp(),
            "equalization": equalization(energies),
            "largest_row_norm": self.constrained(weights)[0].norm(dim=-1).amax(-1),
        }
        if self.settings.target:
            error = self._distance_squared(*self.factors(weights.double()), 1, 1)
            measured["recovery_error"] = error.sqrt() / self.target[0].norm()
        return measured

    def measure_once(self, weights: Tensor) -> dict[str, Tensor]:
        paths = weights.shape[:2]
        measured = super().measure_once(weights)
        if self.settings.target:
            spectrum, modes = self.target[0].norm(dim=0), self.extents["mode"]
            spectrum = torch.nn.functional.pad(spectrum, (0, modes))[:modes]
            measured["target_singular_values"] = spectrum.expand(*paths, -1)
        return measured

    def _distance_squared(
        self, u: Tensor, v: Tensor, rows: Tensor | int, columns: Tensor | int
    ) -> Tensor:
        """The weighted |U V' - M|^2, as the norm of the one product [U, -A] [V, B]'."""
        left, right = (
            weight * torch.cat([factor, part.expand(*factor.shape[:-1], -1)], dim=-1)
            for factor, part, weight in ((u, -self.target[0], rows), (v, self.target[1], columns))
        )
        if left.shape[-2] * right.shape[-2] <= _RECORDED_SIZE:
            # Small enough to subtract before squaring, which keeps a tiny loss exact.
            return (left @ right.mT).square().sum((-2, -1))
        return ((left.mT @ left) * (right.mT @ right)).sum((-2, -1)).clamp_min(0)


def _gram(factor: Tensor, weights: Tensor | None = None) -> Tensor:
    """F' diag(weights) F in float64, from slabs of rows that stay in cache."""
    gram = factor.new_zeros(
        (*factor.shape[:-2], factor.shape[-1], factor.shape[-1]), dtype=torch.float64
    )
    for start in range(0, factor.shape[-2], 2048):
        slab = factor[..., start : start + 2048, :].double()
        gram += slab.mT @ (slab if weights is None else weights[:, start : start + 2048] * slab)
    return gram


def _singular_values(left_gram: Tensor, right_gram: Tensor) -> Tensor:
    """Those of U V', largest first, from U'U and V'V."""
    roots = []
    for gram in (left_gram, right_gram):
        values, vectors = torch.linalg.eigh(gram.nan_to_num(0, 0, 0))
        # What is only rounding would grow to 1e-8 under the root.
        values = torch.where(values > 1e-15 * values[..., -1:], values, 0)
        roots.append(vectors * values.sqrt()[..., None, :])
    return torch.linalg.svdvals((roots[0].mT @ roots[1]).nan_to_num(0, 0, 0))
