"""The velocity of the weights along a manifold of minima."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.linalg import norm
from numpy.typing import ArrayLike
from torch import Tensor

from dropsde.errors import InputError
from dropsde.theory.arguments import Declined, checked_number
from dropsde.theory.manifold.derivatives import NoisyLoss, as_array, magnitude
from dropsde.theory.manifold.geometry import NO_MANIFOLD, Manifold, spanning_rows
from dropsde.theory.response import Response

Loss = Callable[[Tensor, Tensor], Tensor]

# The largest weight decay, as a share of the least non-zero curvature. The decay pulls the weights
# off the manifold by up to that share of their length.
MAX_DECAY = 0.05
_NEGLIGIBLE = 1e-6
# Longer arguments are tried up to this many more entries, or as many as there are weights.
_LEAST_REACH = 1024


def slow_drift(
    loss: Loss,
    w: ArrayLike | Tensor,
    variances: ArrayLike | Tensor,
    *,
    response: Response | None,
    weight_decay: float = 0.0,
    floor: float | None = None,
    explicit: float = 1.0,
    implicit: float = 1.0,
    on_gradient: ArrayLike = False,
) -> np.ndarray:
    """Return the mean velocity of the weights along the manifold of minima at or near w.

    `loss(w, eta)` maps two flat float64 tensors to a number, and must work under `torch.vmap`.
    The components of eta are centred and uncorrelated, with the variances v_j. To first order in
    them and in the weight decay,

        dw/dtau = -P (grad [e sum_j v_j R_j + i (sum_j z_j . b_j + tr(S H) / 2)] + weight_decay * w)

    Here P projects onto the manifold's tangent space, H is the Hessian in w, b_j is the derivative
    of the gradient by eta_j, and R_j is half the loss's second derivative by eta_j. The `response`
    defines the clock tau, the covariance z_j of the weights with eta_j, and their covariance S
    across the manifold. Both are held fixed under the gradient. With no response they are zero,
    which is Katzenberger's limit of fast noise.

    The factors e and i are `explicit` and `implicit`, of the penalty and of the jitter. A gradient
    that is the mean over k copies of the noise has i = 1 / k, and the jitter alone has e = 0.

    `on_gradient` marks the components that are added to the gradient, so that the loss has them as
    the term eta . w, with one variance for all weights. They push along the manifold too. Unless
    their correlations sum to -1/2, the weights then diffuse there, beside this drift.

    `floor` is the least loss that is possible, such as 0 for the squared loss or the targets'
    entropy for cross-entropy. If it is given, a minimum must reach it. If not, any manifold of
    minima will do on which the noise has no first-order force along the manifold.

    Raises `Declined` with the reason where the law does not apply.
    """
    law = SlowLaw(response, weight_decay, explicit, implicit, on_gradient)
    return law.drift(law.begin(loss, w, variances, floor))


@dataclass(frozen=True)
class SlowLaw:
    """The law that `slow_drift` states, and the conditions under which it holds."""

    response: Response | None
    weight_decay: float
    explicit: float = 1.0
    implicit: float = 1.0
    on_gradient: ArrayLike = False

    def begin(
        self, loss: Loss, w: ArrayLike | Tensor, variances: ArrayLike | Tensor, floor: float | None
    ) -> Manifold:
        """Check the arguments, and return the manifold near w if the law holds there."""
        w, variances = as_array(w), as_array(variances)
        if variances.ndim != 1 or not (np.isfinite(variances) & (variances >= 0)).all():
            raise InputError("give one finite variance of at least 0 for each component of eta.")
        if w.ndim != 1:
            raise InputError("the weights must be one flat vector.")
        for name in "weight_decay", "explicit", "implicit":
            checked_number(name, getattr(self, name))
        if np.shape(self.on_gradient) not in ((), variances.shape):
            raise InputError("give on_gradient once, or for each component of eta.")
        if floor is not None:
            checked_number("floor", floor, least=-np.inf)
        if self.response:
            speed, memory = map(np.shape, self.response.speed_and_memory)
            if speed or memory not in ((), variances.shape):
                raise InputError(
                    "give one rate or lr, and one gamma or persistence for all of eta or for each "
                    "of its components."
                )
        check_lengths(loss, w, len(variances))
        manifold = Manifold.near(NoisyLoss(loss, w.size, np.sqrt(variances)), w, floor)
        self.check_noise(manifold)
        return manifold

    def drift(self, manifold: Manifold) -> np.ndarray:
        """Return dw/dtau at the manifold's point.

        The bracket in the law is a sum of terms left_i' Hessian right_i, with the Hessian taken in
        the weights and the noise together. There is one term for each mode of H, and one for each
        of `_noise_directions`.
        """
        curvatures, normals, size = manifold.curvatures, manifold.normals, manifold.loss.size
        if self.weight_decay > MAX_DECAY * curvatures[0]:
            raise Declined(
                f"the weight decay is not small: it is above {MAX_DECAY:g} of the least non-zero "
                "eigenvalue of H"
            )
        left = _noise_directions(manifold)
        right = self.explicit * left / 2
        if self.response:
            if curvatures[-1] >= self.response.curvature_limit:
                raise Declined("the step is too large for H, so the minimum has an unstable mode")
            following, covariance = self.response.moments(curvatures, manifold.forces)
            left = np.vstack([left, np.hstack([normals, np.zeros_like(following)])])
            jitter = np.hstack([covariance @ normals / 2, following])
            right = np.vstack([right, self.implicit * jitter])
        gradient = manifold.expansion.third(left, right)[:size]
        if not np.isfinite(gradient).all():
            raise Declined("the loss has no third derivative that is finite")
        return -manifold.tangent(gradient + self.weight_decay * manifold.point)

    def check_noise(self, manifold: Manifold) -> None:
        """Decline unless two things hold, as they do wherever every example is fitted.

        The noise's first-order force must be normal to the manifold, and `_noise_directions` must
        give the whole gradient of R. Both are tested along one random direction of the noise.
        Noise on the gradient is exempt: it is the same in all directions, so its moves along the
        manifold are uncorrelated with those across it, and add no drift.
        """
        size, expansion = manifold.loss.size, manifold.expansion
        direction = np.random.default_rng(1).normal(size=(1, size + len(manifold.loss.deviations)))
        direction[:, :size] = 0
        direction[:, size:] *= np.logical_not(self.on_gradient)
        force = expansion.second(direction)[0, :size]
        rounding = _NEGLIGIBLE * manifold.curvatures[-1] * magnitude(manifold.point)
        rounding *= manifold.loss.deviations.max(initial=0)
        if not norm(manifold.tangent(force)) <= _NEGLIGIBLE * (norm(force) + rounding):
            raise Declined(
                f"{NO_MANIFOLD}: at its minimum the noise pushes along the manifold, so the "
                "weights diffuse as much as they drift"
            )
        directions = _noise_directions(manifold)
        if len(directions) < len(manifold.loss.deviations):
            rest = direction - direction @ directions.T @ directions
            missed = manifold.tangent(expansion.third(rest, rest)[:size])
            if not norm(missed) <= _NEGLIGIBLE * norm(expansion.third(direction, direction)[:size]):
                raise Declined("the second derivative in eta changes its rank along the manifold")


def _noise_directions(manifold: Manifold) -> np.ndarray:
    """Find orthonormal directions q_i of the noise for which sum_j v_j R_j = sum_i q_i' K q_i / 2.

    K is the second derivative by the noise, so any that span its range will do. Where every
    example is fitted, K has at most the rank of the outputs, however many components the noise has.
    The sum also has the right gradient along the manifold with the q_i held fixed: for q outside
    the range, q' K q is never negative on the manifold and is zero here, so it is stationary.
    """
    size, components = manifold.loss.size, len(manifold.loss.deviations)

    def with_weights(rows: np.ndarray) -> np.ndarray:
        return np.hstack([np.zeros((len(rows), size)), rows])

    return with_weights(
        spanning_rows(
            lambda rows: manifold.expansion.second(with_weights(rows))[:, size:],
            components,
            "the second derivative in eta",
            len(manifold.curvatures),
        )
    )


def check_lengths(
    loss: Callable[[Tensor, Tensor], Tensor], start: np.ndarray, components: int
) -> None:
    """Refuse lengths of w and eta at which a user's loss fails, or which it only broadcasts.

    A plain function does not state the lengths that it is written for, and torch stretches a single
    entry to fit any length. One variance for a loss with two noises would so give the path of one
    shared noise.
    """
    weights, random = len(start), np.random.default_rng(0)
    reach = max(_LEAST_REACH, weights)
    w = torch.from_numpy(np.append(start, random.random(reach)))
    eta = torch.from_numpy(random.random(components + reach) / 10)
    arguments = f"{weights} weights and an eta of length {components}, one entry for each variance"
    try:
        with torch.no_grad():
            loss(w[:weights].clone(), eta[:components].clone())
    except (IndexError, RuntimeError, ValueError) as error:
        first_line = str(error).partition("\n")[0]
        raise InputError(f"the loss fails on {arguments} ({first_line}).") from error

    def of_eta(length: int) -> Tensor:
        return loss(w[:weights].clone(), eta[:length].clone())

    def of_weights(length: int) -> Tensor:
        return loss(w[:length].clone(), eta[:components].clone())

    for name, value_at, length in ("eta", of_eta, components), ("w", of_weights, weights):
        if full_length := _full_length(value_at, length, reach):
            raise InputError(
                f"the loss got {arguments}, but it takes {full_length} entries of {name} and would "
                f"repeat one of them. Give {full_length}. If one entry is meant to be shared, "
                f"pick it by its index, as in {name}[0]."
            )


@torch.no_grad()
def _full_length(value_at: Callable[[int], Tensor], length: int, reach: int) -> int | None:
    """Return the greater length that a loss is written for, if there is one.

    A loss that broadcasts has exactly one other value at greater lengths. One that picks its
    entries has no other value, and one that suits any length has many.
    """

    def tried(length: int) -> str | None:
        try:
            # As text, so that NaN equals itself and the order of a sum makes no difference.
            return f"{value_at(length).item():.10g}"
        except Exception:  # A loss may reject a length in any way.
            return None

    value, first_lengths = tried(length), dict[str, int]()
    for longer in range(length + 1, length + reach + 1):
        if (other := tried(longer)) is not None:
            first_lengths.setdefault(other, longer)
            if other == value or len(first_lengths) > 1:
                return None
    return next(iter(first_lengths.values()), None)
