"""How the weights jitter across a manifold of minima in response to the noise.

A mode is an eigenvector of the Hessian, and its curvature a_k is the eigenvalue. To first order,
the gradient in mode k at the displacement x_k is a_k x_k + sum_j b_kj xi_j, where xi_j is component
j of the noise, scaled to unit variance. That is linear, so it has the stationary moments
z_kj = E[x_k xi_j] and S_kl = E[x_k x_l].

`moments` takes the curvatures (..., mode) and the forces b (..., mode, component), and returns z
and S. A response's settings broadcast against the forces.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dropsde.errors import InputError


@dataclass(frozen=True)
class FlowResponse:
    """The flow dw/dt = -rate grad L, under noise whose correlation decays as exp(-gamma t).

    Its slow clock is tau = rate * t. A gamma of 0 is a frozen mask.
    """

    gamma: ArrayLike
    rate: ArrayLike = 1.0

    def __post_init__(self) -> None:
        if not ((np.asarray(self.gamma) >= 0).all() and (np.asarray(self.rate) > 0).all()):
            raise InputError("gamma must be at least 0, and rate above 0.")

    @property
    def speed_and_memory(self) -> tuple[ArrayLike, ArrayLike]:
        """The two settings that may be arrays."""
        return self.rate, self.gamma

    @property
    def curvature_limit(self) -> np.ndarray:
        """A flow is stable at any positive curvature."""
        return np.asarray(np.inf)

    def following(self, curvatures: np.ndarray) -> np.ndarray:
        """Return z (..., mode, component) for a force of 1."""
        return -1 / (np.asarray(self.gamma) / np.asarray(self.rate) + curvatures[..., None])

    def moments(self, curvatures: np.ndarray, forces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Solve (gamma_j / rate + a_k) z_kj = -b_kj and (a_k + a_l) S_kl = -(b z' + z b')_kl."""
        column = curvatures[..., None]
        following = forces * self.following(curvatures)
        source = -following @ forces.mT
        return following, (source + source.mT) / (column + column.mT)


@dataclass(frozen=True)
class DescentResponse:
    """Descent as in `torch.optim.SGD`, under noise with the lag-one correlation `persistence`.

    Its slow clock is tau = lr * steps / (1 - momentum). A persistence of 0 is fresh noise at each
    step, and 1 is a frozen mask.

    A noise may have `lags` in place of a persistence: its correlations C(1), ..., C(q), after which
    they are 0. They are one list for all of eta, or (component, lag).
    """

    lr: ArrayLike
    persistence: ArrayLike = 0.0
    momentum: float = 0.0
    nesterov: bool = False
    lags: ArrayLike = ()

    def __post_init__(self) -> None:
        if np.ndim(self.momentum) or np.ndim(self.nesterov):
            raise InputError("momentum must be one number, and nesterov True or False.")
        if not ((np.asarray(self.lr) > 0).all() and 0 <= self.momentum < 1):
            raise InputError("lr must be above 0, and momentum at least 0 and below 1.")
        if not (abs(np.asarray(self.persistence)) <= 1).all():
            raise InputError("persistence is a correlation, so it must lie between -1 and 1.")
        if np.size(self.lags):
            self._check_lags()

    def _check_lags(self) -> None:
        lags = np.asarray(self.lags)
        if lags.ndim not in (1, 2) or not (abs(lags) <= 1).all() or np.ndim(self.lr):
            raise InputError(
                "give lags between -1 and 1, as one list or one for each component, and one lr."
            )
        if lags.shape[:-1] and np.shape(self.persistence) not in ((), lags.shape[:-1]):
            raise InputError("give as many lists of lags as values of persistence.")
        if (lags.any(-1) & (np.asarray(self.persistence) != 0)).any():
            raise InputError("a noise has either a persistence or lags. Set the other to 0.")

    @property
    def speed_and_memory(self) -> tuple[ArrayLike, ArrayLike]:
        """The two settings that may be arrays."""
        return self.lr, np.asarray(self.persistence) + np.zeros(np.shape(self.lags)[:-1])

    @property
    def curvature_limit(self) -> np.ndarray:
        """The curvature from which on a mode oscillates with a growing amplitude."""
        lookahead = 1 + 2 * self.momentum if self.nesterov else 1
        return 2 * (1 + self.momentum) / (lookahead * np.asarray(self.lr))

    def following(self, curvatures: np.ndarray) -> np.ndarray:
        """Return z (..., mode, component) for a force of 1, as the first entry of Z below."""
        lr, rho, mu = np.asarray(self.lr), np.asarray(self.persistence), self.momentum
        # The step that noise of this persistence brings about, once the buffer has its share.
        step = lr * (1 + mu / (1 - mu * rho) if self.nesterov else 1 / (1 - mu * rho))
        following = -rho * step / (1 - rho + rho * step * curvatures[..., None])
        if np.size(self.lags):
            return following + self._following_lags(curvatures)[..., 0, :]
        return following

    def moments(self, curvatures: np.ndarray, forces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Solve for the moments of a mode whose state steps as x <- A_k x + c sum_j b_kj xi_j.

            Z_kj = b_kj sum_(n >= 1) C_j(n) A_k^(n-1) c
            X_kl - A_k X_kl A_l' = sum_j [b_kj b_lj c c' + b_lj A_k Z_kj c' + b_kj c (A_l Z_lj)']

        Without momentum the state is the displacement, so c = -lr, A_k = 1 - lr a_k, z = Z and
        S = X. With momentum it also holds the buffer, and z and S are the first entries. For a
        persistence rho, C(n) = rho^n, and the sum is rho (I - rho A_k)^-1 c.
        """
        if self.momentum:
            return self._moments_with_momentum(curvatures, forces)
        lr = np.asarray(self.lr)
        lost = lr * curvatures[..., None]
        # 1 - A A' is multiplied out, so that a small step loses no digits.
        following = forces * self.following(curvatures)
        source = (lr * (lr * forces / 2 - (1 - lost) * following)) @ forces.mT
        return following, (source + source.mT) / (lost + lost.mT - lost * lost.mT)

    def _one_step(self, curvatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each mode's matrix A (..., mode, 2, 2), and the kick c (2)."""
        lr, mu = float(np.asarray(self.lr)), self.momentum
        kick = np.array([-lr * (1 + mu if self.nesterov else 1), 1])
        coasting = np.array([[1, -lr * mu * (mu if self.nesterov else 1)], [0, mu]])
        return coasting + curvatures[..., None, None] * np.outer(kick, [1, 0]), kick

    def _following_lags(self, curvatures: np.ndarray) -> np.ndarray:
        """Return the part of Z (..., mode, 2, component) that the lags give, for a force of 1."""
        (steps, kick), lags = self._one_step(curvatures), np.atleast_2d(self.lags)
        # The state at 1, 2 and more steps after a kick.
        states = [np.broadcast_to(kick[:, None], (*steps.shape[:-1], 1))]
        while len(states) < lags.shape[1]:
            states.append(steps @ states[-1])
        return np.concatenate(states, -1) @ lags.T

    def _moments_with_momentum(
        self, curvatures: np.ndarray, forces: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        rho, count = np.asarray(self.persistence), len(curvatures)
        steps, kick = self._one_step(curvatures)

        # For a 2 x 2 matrix, (I - rho A)^-1 = (I - rho adj A) / (1 - rho tr A + rho^2 det A).
        trace, determinant = np.linalg.trace(steps)[:, None], np.linalg.det(steps)[:, None]
        adjugate_kick = trace * kick - steps @ kick
        gain = rho * forces / (1 - rho * trace + rho**2 * determinant)
        following = (kick[:, None] - rho * adjugate_kick[..., None]) * gain[:, None]
        if np.size(self.lags):
            following += self._following_lags(curvatures) * forces[:, None]

        carried = (steps @ following + kick[:, None] * forces[:, None] / 2) @ forces.T
        half = np.einsum("kpl,q->klpq", carried, kick)
        source = (half + half.transpose(1, 0, 3, 2)).reshape(count, count, 4, 1)
        both = np.einsum("kpr,lqs->klpqrs", steps, steps).reshape(count, count, 4, 4)
        return following[:, 0], np.linalg.solve(np.eye(4) - both, source)[..., 0, 0]


Response = FlowResponse | DescentResponse
