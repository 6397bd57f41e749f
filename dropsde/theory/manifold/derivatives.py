"""The first three derivatives of a loss, as products with directions and never as matrices.

A point or a direction is a row that holds the weights and then the noise. A row that ends after the
weights has zero noise. Some of torch's fused operations have wrong or no higher derivatives, so the
loss is evaluated with plain ones in their place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.linalg import norm
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dropsde.errors import InputError
from dropsde.runtime.torch_settings import plain_attention
from dropsde.theory.arguments import Declined

# How many directions share one pass through the loss. It bounds the memory.
BLOCK = 32
_DIFFERENCE_STEPS = np.array([1e-3, 1e-4, 1e-5, 1e-6])
_DIFFERENCE_TOLERANCE = 1e-5


def as_array(values: ArrayLike | Tensor) -> np.ndarray:
    """Copy numbers, an array or a tensor into a float64 array."""
    if isinstance(values, Tensor):
        values = values.detach().cpu().double().numpy()
    return np.array(values, dtype=float)


def magnitude(weights: np.ndarray) -> float:
    """Return the length against which distances count as small: the weights', or 1 at zero."""
    return float(norm(weights)) or 1.0


@dataclass(frozen=True)
class NoisyLoss:
    """A loss of `size` weights and of noise xi of unit variance: function(w, deviations * xi)."""

    function: Callable[[Tensor, Tensor], Tensor]
    size: int
    deviations: np.ndarray

    def around(self, point: np.ndarray) -> "Expansion":
        """Expand the loss at one point, for products with any number of directions."""
        return Expansion(self, np.broadcast_to(point, (BLOCK, len(point))))


class Expansion:
    """The losses and gradients at a batch of points, with the graph for higher derivatives.

    Direction i is applied at point i, and further directions start again from the first point.
    """

    def __init__(self, loss: NoisyLoss, points: np.ndarray) -> None:
        self._shape = len(points), loss.size + len(loss.deviations)
        with torch.enable_grad():
            self._points = self._padded(points).requires_grad_()
            weights, noise = self._points.split([loss.size, len(loss.deviations)], dim=1)
            eta = noise * torch.from_numpy(loss.deviations)
            with plain_operations():
                losses = torch.vmap(loss.function)(weights, eta)
        if losses.shape != (len(points),) or losses.dtype != torch.float64:
            raise InputError("the loss must return one float64 number.")
        self._gradients = self._pull_back(losses, torch.ones_like(losses), keep_graph=True)
        self.losses = losses.detach().numpy()
        self.gradients = self._gradients.detach().numpy()

    def second(self, directions: np.ndarray) -> np.ndarray:
        """Multiply `directions` (count, weights and noise) by the Hessian in the weights and
        noise.
        """
        products = [self._pull_back(self._gradients, block) for block in self._blocks(directions)]
        return np.concatenate([block.numpy() for block in products])[: len(directions)]

    def third(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the gradient of sum_i left_i' Hessian right_i, with the directions held fixed."""
        total = np.zeros(self._shape[1])
        for one, other in zip(self._blocks(left), self._blocks(right), strict=True):
            products = self._pull_back(self._gradients, one, keep_graph=True)
            total += self._pull_back(products, other).numpy().sum(0)
        return total

    def _pull_back(self, values: Tensor, directions: Tensor, keep_graph: bool = False) -> Tensor:
        """Return the gradient of sum(values * directions) in the points, by one backward pass."""
        if not values.requires_grad:
            return torch.zeros_like(self._points)
        try:
            (pulled,) = torch.autograd.grad(
                values,
                self._points,
                directions,
                retain_graph=True,
                create_graph=keep_graph,
                allow_unused=True,
            )
        except RuntimeError as error:
            first_line = str(error).partition("\n")[0]
            raise Declined(f"torch finds no third derivative of the loss ({first_line})") from error
        return torch.zeros_like(self._points) if pulled is None else pulled

    def _blocks(self, rows: np.ndarray) -> list[Tensor]:
        """Cut any number of directions into blocks of the points' shape."""
        count = self._shape[0]
        return [self._padded(rows[first : first + count]) for first in range(0, len(rows), count)]

    def _padded(self, rows: np.ndarray) -> Tensor:
        """Fill rows up with zeros to the points' shape."""
        padded = np.zeros(self._shape)
        padded[: len(rows), : rows.shape[1]] = rows
        return torch.from_numpy(padded)


def check_derivatives(loss: NoisyLoss, weights: np.ndarray) -> None:
    """Decline unless autograd agrees with central differences up to the third derivative.

    The differences are taken along a random direction in the weights and the noise. The best of
    several step sizes counts, since a wrong derivative is wrong at all of them.
    """
    # The noise moves as far as the weights whatever its variance, so that neither hides the other.
    loss = NoisyLoss(loss.function, loss.size, np.sign(loss.deviations))
    point = np.concatenate([weights, np.zeros_like(loss.deviations)])
    scales = np.ones_like(point)
    scales[: loss.size] = magnitude(weights) / loss.size**0.5
    along, direction = scales * np.random.default_rng(0).normal(size=(2, len(point)))
    steps = _DIFFERENCE_STEPS[:, None]
    points = point + np.concatenate([[[0]], steps, -steps]) * along
    expansion = Expansion(loss, points)
    if not np.isfinite(expansion.losses[0]):
        raise Declined("noiseless descent reaches no zero-loss point: the loss is not finite")

    def difference(values: np.ndarray) -> np.ndarray:
        ahead, behind = np.split(values[1:], 2)
        return (ahead - behind) / (2 * steps)

    second = expansion.second(along[None])[0]
    products = expansion.second(np.broadcast_to(direction, points.shape))
    third = expansion.third(along[None], direction[None])
    # At a minimum the gradient is zero, so the losses check it through their second difference.
    rises = np.split(expansion.losses[1:] - expansion.losses[0], 2)
    bends = (rises[0] + rises[1]) / _DIFFERENCE_STEPS**2
    comparisons = {
        "second": (norm(difference(expansion.gradients) - second, axis=1), norm(second)),
        "first": (abs(bends - second @ along), abs(second) @ abs(along)),
        "third": (norm(difference(products) - third, axis=1), norm(third) + norm(products[0])),
    }
    for order, (misses, size) in comparisons.items():
        if not (misses <= _DIFFERENCE_TOLERANCE * size).any():
            raise Declined(
                "the loss has no third derivative, or torch computes a wrong one: its "
                f"{order} derivative disagrees with finite differences"
            )


@contextmanager
def plain_operations() -> Iterator[None]:
    """Within this context, normalizations and attention are built from elementary operations."""
    with plain_attention(), _PlainNormalizations():
        yield


class _PlainNormalizations(TorchFunctionMode):
    """Redirects torch's layer, batch and instance norms to the functions below."""

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


def _standardize(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centred = x - x.mean(tuple(axes), keepdim=True)
    return centred * (centred.square().mean(tuple(axes), keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _affine_by_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _affine(x.movedim(1, -1), weight, bias).movedim(-1, 1)


# The arguments keep torch's names, because callers may pass them by keyword.
def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _affine(_standardize(input, range(-len(normalized_shape), 0), eps), weight, bias)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize as torch does, but leave the running statistics as they are."""
    if training or running_mean is None or running_var is None:
        x = _standardize(input, [0, *range(2, input.ndim)], eps)
    else:
        scale = (running_var + eps).rsqrt()
        x = _affine_by_channel(input, scale, -running_mean * scale)
    return _affine_by_channel(x, weight, bias)


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if use_input_stats:
        return _affine_by_channel(_standardize(input, range(2, input.ndim), eps), weight, bias)
    return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


# Group norm and RMS norm have correct third derivatives as they are.
_REPLACEMENTS: dict[Callable, Callable] = {
    functional.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
}
