"""How fast noise equalizes the norms of student units that share a teacher's ray."""

import numpy as np


def cluster_spectrum(
    rays: np.ndarray, counts: np.ndarray, gain: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Hessian's non-zero eigenvalues h_k, and each one's share c_k in the equalization.

    `rays` is (teacher, dim). `counts[k]` units of output weight `gain` lie on the unit vector
    `rays[k]`, at zero loss. Both results are (teacher x dim), and the shares sum to 1.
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
    """Return a flow's rate of equalization, relative to the averaged flow's rate * v * gain^2.

    That is sum_k c_k gamma / (gamma + rate h_k), with h and c from `cluster_spectrum`.
    """
    return float(shares @ (gamma / (gamma + rate * curvatures)))


def descent_slowdown(
    curvatures: np.ndarray, shares: np.ndarray, step: float, persistence: float
) -> float:
    """Return the same for steps of the size `step`, under noise with a lag-one correlation.

    With rho for that `persistence`, it is sum_k c_k (1 - rho) / (1 - rho (1 - step h_k)).
    """
    return float(shares @ ((1 - persistence) / (1 - persistence * (1 - step * curvatures))))
