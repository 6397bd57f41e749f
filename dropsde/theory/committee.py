"""Online SGD of a soft committee machine under dropout, in the limit of many inputs.

The student is a sum_i m_i g(w_i . x) with g(z) = erf(z / sqrt(2)), and a mask m_i that is fresh at
each step. Its teacher is sum_n b_n g(t_n . x), plus label noise of variance s^2. Under standard
Gaussian inputs, all that matters of the rows is their Gram matrix C. With d inputs, a step on B
examples changes the student's entries of C, in the mean, by

    -2 lr a E[r (m_i g'_i z_k + m_k g'_k z_i)] + (4 lr^2 a^2 d / B) E[r^2 m_i g'_i m_k g'_k],

where r is the residual and z are the preactivations. A teacher's row has no terms of its own. As d
grows at fixed lr d, the scatter vanishes, and C follows these means. They are the equations of Saad
and Solla, with the masks of Mori and Mignacco.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import solve_ivp


@dataclass(frozen=True)
class CommitteeMachine:
    """The settings of those equations. The student's `units` come first in a Gram matrix."""

    units: int
    readout: float
    teacher_readout: tuple[float, ...]
    label_variance: float
    # A unit's mask is `kept_value` with the chance `keep_rate`, and otherwise 0.
    keep_rate: float
    kept_value: float
    lr: float
    # d / B
    inputs_per_example: float

    def grams(self, start: np.ndarray, steps: ArrayLike) -> np.ndarray:
        """Return the Gram matrix after each number of steps, as (snapshot, row, row)."""
        steps = np.asarray(steps, float)
        solution = solve_ivp(
            lambda step, flat: self._mean_step(flat.reshape(start.shape)).ravel(),
            (0, steps[-1]),
            start.ravel(),
            "LSODA",
            steps,
            rtol=1e-7,
            atol=1e-10,
        )
        grams = np.full((len(steps), *start.shape), np.nan)
        grams[: len(solution.t)] = np.transpose(solution.y).reshape(-1, *start.shape)
        return grams

    def loss(self, grams: np.ndarray) -> np.ndarray:
        """Return the population's loss with each mask at its mean, for `grams` (..., row, row)."""
        gains = self._gains * self._mask_moments(1)
        return gains @ _unit_products(grams) @ gains + self.label_variance

    def regularizer(self, grams: np.ndarray) -> np.ndarray:
        """Return R, the sum of the student's mean squared outputs with each mask at its mean."""
        squares = np.diagonal(_unit_products(grams), axis1=-2, axis2=-1)[..., : self.units]
        return (self.readout * self.keep_rate * self.kept_value) ** 2 * squares.sum(-1)

    def _mean_step(self, gram: np.ndarray) -> np.ndarray:
        """Return the mean change of the Gram matrix in one step."""
        units, gains, step = self.units, self._gains, 2 * self.lr * self.readout
        # E[g'_i z_k g_j] as (i, k, j), by Gaussian integration by parts.
        shifted, rows = 1 + np.diag(gram), gram[:units]
        of_student = shifted[:units, None]
        tilted = gram - rows[:, :, None] * rows[:, None, :] / of_student[:, :, None]
        triples = 2 / np.pi * tilted / np.sqrt(of_student * shifted - rows**2)[:, None, :]
        pull = np.zeros_like(gram)
        pull[:units] = np.einsum("ikj,ij,j->ik", triples, self._two_masks[:units], gains)
        change = -step * (pull + pull.T)

        # The weight g'_i g'_k turns the Gaussian into a narrower one, for each pair (i, k).
        pairs = np.moveaxis(np.indices((units, units)), 0, -1)
        block = np.eye(2) + gram[pairs[..., :, None], pairs[..., None, :]]
        slopes = 2 / np.pi / np.sqrt(np.linalg.det(block))
        narrowed = gram - gram[pairs].swapaxes(-1, -2) @ np.linalg.solve(block, gram[pairs])
        residuals = gains @ (self._four_masks * _unit_products(narrowed)) @ gains
        residuals += self.label_variance * self._two_masks[:units, :units]
        change[:units, :units] += step**2 * self.inputs_per_example * slopes * residuals
        return change

    @cached_property
    def _gains(self) -> np.ndarray:
        """Each row's factor in the residual, without its mask."""
        return np.r_[np.full(self.units, self.readout), np.negative(self.teacher_readout)]

    @cached_property
    def _two_masks(self) -> np.ndarray:
        return self._mask_moments(2)

    @cached_property
    def _four_masks(self) -> np.ndarray:
        """E[m_i m_k m_j m_l], where i and k are the student's."""
        return self._mask_moments(4)[: self.units, : self.units]

    def _mask_moments(self, order: int) -> np.ndarray:
        """Return the mean product of so many rows' masks, one axis each. A teacher's is 1."""
        rows = np.sort(np.indices((len(self._gains),) * order), axis=0)
        is_masked, is_new = rows < self.units, np.diff(rows, axis=0, prepend=-1) > 0
        return self.kept_value ** is_masked.sum(0) * self.keep_rate ** (is_masked & is_new).sum(0)


def _unit_products(grams: np.ndarray) -> np.ndarray:
    """Return E[g(z_j) g(z_l)] for preactivations with the covariances `grams` (..., row, row)."""
    scales = np.sqrt(1 + np.diagonal(grams, axis1=-2, axis2=-1))
    cosines = grams / (scales[..., :, None] * scales[..., None, :])
    return 2 / np.pi * np.arcsin(cosines.clip(-1, 1))
