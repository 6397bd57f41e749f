"""How fast noise equalizes the norms of student units that share a teacher's ray."""

import numpy as np


def cluster_spectrum(
    rays: np.ndarray, counts: np.ndarray, gain: float
) -> tuple[np.ndarray, np.ndarray]:
    """The Hessian's non-zero eigenvalues, and each one's share in the equalization.

    `counts[k]` units of output weight `gain` lie on the unit vector `rays[k]`, at zero loss.
    """
    teachers, dim = rays.shape
    cosines = (rays @ rays.T).clip(-1, 1)
    # turns[k, l] is the unit vector at right angles to ray k that points towards ray l.
    turns = rays[None] - cosines[..., None] * rays[:, None]
    lengths = np.linalg.norm(turns, axis=-1, keepdims=True)
    turns = np.where(lengths > 1e-7, turns / lengths.clip(1e-7), 0)
    outer = rays[:, None, :, None] * turns[:, :, None, :]
    # 2 pi E[x x'] over the inputs that activate both rays.
    overlaps = np.arccos(-cosines)[..., None, None] * np.eye(dim) + outer + outer.swapaxes(0, 1)
    blocks = gain**2 / np.pi * np.sqrt(np.outer(counts, counts))[..., None, None] * overlaps
    curvatures, vectors = np.linalg.eigh(blocks.swapaxes(1, 2).reshape(teachers * dim, -1))
    radial = np.einsum("kd,kde->ke", rays, vectors.reshape(teachers, dim, -1))
    shares = curvatures.clip(0) * np.square(radial).sum(0)
    return curvatures.clip(0), shares / shares.sum()


def flow_slowdown(curvatures: np.ndarray, shares: np.ndarray, rate: float, gamma: float) -> float:
    """The rate of equalization over rate * v * gain^2, which is that of the averaged flow."""
    return float(shares @ (gamma / (gamma + rate * curvatures)))


def descent_slowdown(
    curvatures: np.ndarray, shares: np.ndarray, step: float, persistence: float
) -> float:
    """The same for steps of finite size. Each mode follows the noise by a factor of its own."""
    return float(shares @ ((1 - persistence) / (1 - persistence * (1 - step * curvatures))))
