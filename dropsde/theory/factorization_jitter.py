"""How noise on the columns shakes a factorization U V', and the mean drift that results."""

from dataclasses import dataclass, fields, replace

import numpy as np
from scipy import special

from dropsde.errors import InputError
from dropsde.theory.response import Response

# A curvature below this share of the largest is rounding.
_ZERO = 1e-12


@dataclass(frozen=True)
class Problems:
    """The loss m' gram m - 2 moment . m + constant and the noise of each path in a group.

    m holds the entries of U V', row by row. `gram` is (path, entry, entry), `moment` is (path,
    entry), and single numbers are (path, 1, 1). `rows` is the number of U's rows.
    """

    rows: int
    gram: np.ndarray
    moment: np.ndarray
    constant: np.ndarray
    variance: np.ndarray
    response: Response
    # The square root of gram, or None if each is a multiple of the identity.
    root: np.ndarray | None
    # Whether eta is a dropout mask, and not Gaussian.
    masks: bool

    @staticmethod
    def of(
        rows: int,
        gram: np.ndarray,
        moment: np.ndarray,
        constant: np.ndarray,
        variance: np.ndarray,
        response: Response,
        masks: bool = False,
    ) -> "Problems":
        """Check that each gram is symmetric and positive semi-definite, and take its square
        root.
        """
        values, vectors = np.linalg.eigh(gram)
        # The margin allows for a gram that was summed in float32.
        margin = 1e-5 * abs(gram).max((1, 2), keepdims=True)
        if (abs(gram - gram.mT) > margin).any() or (values[:, None] < -margin).any():
            raise InputError("gram must be symmetric and have no negative eigenvalue.")
        isotropic = (gram == gram[:, :1, :1] * np.eye(gram.shape[1])).all()
        root = None if isotropic else vectors * np.sqrt(values.clip(0))[:, None] @ vectors.mT
        return Problems(rows, gram, moment, constant, variance, response, root, masks)

    def only(self, paths: np.ndarray) -> "Problems":
        """Keep some of the paths."""

        def chosen(holder: "Problems | Response") -> dict:
            values = {field.name: getattr(holder, field.name) for field in fields(holder)}
            # A response's lags, of which there are none here, have no axis of paths.
            values.pop("lags", None)
            return {name: value[paths] for name, value in values.items() if np.ndim(value)}

        return replace(
            self, **chosen(self), response=replace(self.response, **chosen(self.response))
        )


class Jitter:
    """The jitter of the weights about their mean w (path, rows of U and then of V, unit).

    Let m_j be unit j's part of m, J and J_j the Jacobians of m and m_j, and v the variance. The
    response gives the covariances v z_j with eta_j and v S among the weights, from the Gauss-Newton
    matrix G = 2 J' gram J and the forces b_j = 2 J' gram m_j. With z and S held fixed,

        dw/dtau = -2 J' (gram E[m] - moment) - v grad [R + sum_j z_j . b_j + tr(S G) / 2]
        E[m]    = m + v tr(S m'') / 2 + v sum_j J_j z_j

    The last term of E[m] is there because each unit moves with its own noise. The loss at eta = 0
    has the mean L(m + v tr(S m'') / 2) + v tr(S G) / 2, and R = sum_j m_j' gram m_j has the mean
    R + v tr(S R'') / 2.

    A mask is not small noise, however rarely it drops a unit: it obeys eta^2 = v + (v - 1) eta. So
    the loss's term eta_j^2 R_j pushes at first order, and z and S answer the forces
    b_j + (v - 1) grad R_j. The part of that push which G does not restore is left out. It is small
    only if the mask is redrawn before the weights can follow it.

    In the subscripts, p is the path, a the row, b the column, j the unit and k a mode of G.
    """

    def __init__(self, problems: Problems, weights: np.ndarray) -> None:
        self._problems = problems
        self._u, self._v = u, v = np.split(weights, [problems.rows], axis=1)
        (paths, rows, width), columns = u.shape, v.shape[1]
        self._shape = paths, rows, columns, -1
        self._units = (u[:, :, None] * v[:, None]).reshape(paths, -1, width)
        self._weighted_units = problems.gram @ self._units

        curvatures, patterns = _modes(problems, u, v)
        limit = problems.response.curvature_limit.ravel()
        largest = curvatures.max(1)
        self.unstable = largest >= limit
        # A mode that is left out gets no force. Its stand-in curvature only ever divides a zero.
        used = (curvatures > _ZERO * largest[:, None]) & ~self.unstable[:, None]
        stand_in = np.minimum(1, limit / 2)[:, None]
        self._curvatures = np.where(used, curvatures, stand_in)
        # Mode k is the unit vector J' pattern_k, and gram J mode_k = curvature_k pattern_k / 2.
        self._patterns = patterns * (used * np.sqrt(2 / self._curvatures))[:, None]
        grid = self._patterns.reshape(self._shape)
        by_u = v.mT[:, None] @ grid
        by_v = (u.mT @ grid.reshape(paths, rows, -1)).reshape(paths, width, columns, -1)
        # (path, unit, row of the weights, mode)
        self._modes = np.concatenate([by_u.swapaxes(1, 2), by_v], axis=2)
        self._flat_modes = self._modes.reshape(paths, -1, rows * columns)

        forces = self._curvatures[..., None] * (self._patterns.mT @ self._units)
        if problems.masks:
            forces = forces + (problems.variance - 1) * self._regularizer_forces(curvatures.sum(1))
        self._following, self._covariance = problems.response.moments(self._curvatures, forces)
        self._spread = (self._flat_modes @ self._covariance).reshape(self._modes.shape)
        # The covariance of u_j with v_j, which is tr(S m_j'') / 2, as (path, unit, row, column).
        self._cross = self._spread[:, :, :rows] @ self._modes[:, :, rows:].mT
        self._mean_product = u @ v.mT + problems.variance * self._cross.sum(1)

    def _regularizer_forces(self, trace: np.ndarray) -> np.ndarray:
        """Return grad R_j in each mode, as (path, mode, unit). R_j is m_j' gram m_j.

        Unlike b_j it does not vanish with a mode's curvature h, so a soft mode would get a variance
        of order 1 / h. The penalty holds such a mode too: its mean curvature is v tr(G) over the
        number of weights. The force is scaled to give the variance that both curvatures allow.
        """
        weighted = self._weighted_units.reshape(self._shape)
        by_u = np.einsum("pabj,pbj->pja", weighted, self._v)
        by_v = np.einsum("pabj,paj->pjb", weighted, self._u)
        gradients = 2 * np.concatenate([by_u, by_v], axis=2)
        forces = (gradients[:, :, None] @ self._modes)[:, :, 0].mT
        of_penalty = self._problems.variance * trace[:, None, None] / gradients[0].size
        curvatures = self._curvatures[..., None]
        return forces * np.sqrt(curvatures / (curvatures + of_penalty))

    def drift(self) -> np.ndarray:
        """Return dw/dtau, in the shape of the weights."""
        problems, u, v, modes = self._problems, self._u, self._v, self._modes
        (paths, rows, width), variance = u.shape, problems.variance
        followed = (modes @ self._following.mT[..., None])[..., 0].mT
        noisy_product = self._mean_product + variance * (
            followed[:, :rows] @ v.mT + u @ followed[:, rows:].mT
        )
        residual = _apply(problems.gram, noisy_product.reshape(paths, -1)) - problems.moment

        # What the gradient finds through each m_j, and then through each J mode_k.
        outputs = self._patterns * (self._curvatures[:, None] / 2)
        on_units = residual[..., None] + variance * (
            self._weighted_units + outputs @ self._following
        )
        on_modes = outputs @ self._covariance + self._weighted_units @ self._following.mT
        on_units, on_modes = on_units.reshape(self._shape), on_modes.reshape(self._shape)
        by_u = on_modes.reshape(paths, rows, -1) @ modes[:, :, rows:].reshape(paths, width, -1).mT
        by_v = (on_modes @ modes[:, :, :rows].transpose(0, 2, 3, 1)).sum(1)
        direct = np.einsum("pabj,pbj->paj", on_units, v), np.einsum("pabj,paj->pbj", on_units, u)
        return -2 * (np.concatenate(direct, 1) + variance * np.concatenate([by_u, by_v], 1))

    def observables(self) -> np.ndarray:
        """Return (path, 3): the mean loss, the mean R, and the part of that R due to the jitter."""
        problems, u, v = self._problems, self._u.mT, self._v.mT
        (paths, width, rows), columns, variance = u.shape, v.shape[2], problems.variance.ravel()
        product = self._mean_product.reshape(paths, -1)
        loss = np.vecdot(product, _apply(problems.gram, product) - 2 * problems.moment)
        loss = (loss + problems.constant.ravel()).clip(0)
        loss += variance * np.einsum("pkk,pk->p", self._covariance, self._curvatures) / 2

        def summed(left: np.ndarray, right: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
            """Contract sum_j left_j right_j with gram, whose axes a, b, a', b' are reordered."""
            gram = problems.gram.reshape(paths, rows, columns, rows, columns).transpose(0, *order)
            outer = left.reshape(paths, width, -1).mT @ right.reshape(paths, width, -1)
            return np.vecdot(gram.reshape(paths, -1), outer.reshape(paths, -1))

        # tr(S R'') / 2 = sum_j [ tr(S J_j' gram J_j) + m_j' gram tr(S m_j'') ]
        among_u = self._spread[:, :, :rows] @ self._modes[:, :, :rows].mT
        among_v = self._spread[:, :, rows:] @ self._modes[:, :, rows:].mT
        added = variance * (
            summed(among_u, v[..., None] * v[:, :, None], (1, 3, 2, 4))
            + summed(u[..., None] * u[:, :, None], among_v, (1, 3, 2, 4))
            + 2 * summed(self._cross, self._units.mT, (1, 4, 3, 2))
            + 2
            * np.einsum("pje,pej->p", self._cross.reshape(paths, width, -1), self._weighted_units)
        )
        return np.stack([loss, (self._units * self._weighted_units).sum((1, 2)) + added, added], 1)

    def times_g(self, vector: np.ndarray) -> np.ndarray:
        """Multiply a change of the weights by G."""
        return self._scale_modes(vector, self._curvatures)

    def relaxed(self, force: np.ndarray, step: np.ndarray, order: int) -> np.ndarray:
        """Solve dx/dtau = -G x + force (tau / step)^(order - 1) from x = 0, for order 1 or 2."""
        shares = special.hyp1f1(1, order + 1, -step[:, None] * self._curvatures)
        return step[:, None, None] / order * (force + self._scale_modes(force, shares - 1))

    def _scale_modes(self, vector: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Multiply a change of the weights by `factors` (path, mode) in G's modes, and by 0
        across.
        """
        amounts = _apply(self._flat_modes.mT, vector.mT.reshape(len(vector), -1))
        return _apply(self._flat_modes, factors * amounts).reshape(vector.mT.shape).mT


def _modes(problems: Problems, u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues of 2 root J J' root, which are G's, and root times its eigenvectors.

    J J' is the Kronecker sum of U U' and V V'. So if gram is a multiple of the identity, it is
    enough to diagonalize those two.
    """
    paths, entries = problems.moment.shape
    if problems.root is None:
        scale = problems.gram[:, :1, :1]
        (of_u, left), (of_v, right) = np.linalg.eigh(u @ u.mT), np.linalg.eigh(v @ v.mT)
        values = 2 * scale * (of_u[..., None] + of_v[:, None])
        return values.reshape(paths, entries), _kronecker(np.sqrt(scale) * left, right)
    rows, columns = (np.eye(factor.shape[1])[None] for factor in (u, v))
    kernel = _kronecker(u @ u.mT, columns) + _kronecker(rows, v @ v.mT)
    values, vectors = np.linalg.eigh(problems.root @ kernel @ problems.root)
    return 2 * values, problems.root @ vectors


def _kronecker(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return each path's Kronecker product of two square matrices."""
    entries = left.shape[1] * right.shape[1]
    return (left[:, :, None, :, None] * right[:, None, :, None, :]).reshape(-1, entries, entries)


def _apply(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply each path's matrix by its vector."""
    return (matrices @ vectors[..., None])[..., 0]
