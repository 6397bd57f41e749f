"""Norms of a plain chain of layers. Each is (cell, replica), or None where it is not defined."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from dropsde.models.network.layers import Centre, ChannelsLast
from dropsde.theory.spectrum import largest_eigenvalue

_ELEMENTWISE = (nn.ReLU, nn.Tanh, nn.GELU, nn.Identity)
_WEIGHTED = (nn.Linear, nn.Conv2d)
_EXACT_UP_TO = 256


def path_norm(
    architecture: nn.Sequential, parameters: dict[str, Tensor], inputs: tuple[int, ...]
) -> Tensor | None:
    """Return the root of the sum, over all paths to an output, of the squared weights' product."""
    if not (layers := _chain(architecture, (nn.Flatten, ChannelsLast))):
        return None
    readout = parameters["readout.weight"]
    flow = readout.new_ones((readout.shape[:2].numel(), *inputs))
    for name, layer in layers:
        squares = [
            parameters[key].flatten(0, 1).square()
            for key in (f"{name}.weight", f"{name}.bias")
            if key in parameters
        ]
        if isinstance(layer, nn.Linear):
            flow = (squares[0] @ flow[..., None])[..., 0] + sum(squares[1:])
        elif isinstance(layer, nn.Conv2d):
            flow = torch.stack(
                [_convolve(layer, *each) for each in zip(flow, *squares, strict=True)]
            )
        elif not isinstance(layer, _ELEMENTWISE):
            flow = layer(flow)
    return flow.sum(-1).sqrt().view(readout.shape[:2])


def norm_product(
    architecture: nn.Sequential, parameters: dict[str, Tensor], inputs: tuple[int, ...]
) -> Tensor | None:
    """Multiply the readout's Frobenius norm by the other layers' spectral norms (Theorem 2)."""
    if not (layers := _chain(architecture, (nn.Flatten, ChannelsLast, Centre, nn.MaxPool2d))):
        return None
    product = torch.linalg.matrix_norm(parameters["readout.weight"])
    shape = product.new_zeros((1, *inputs))
    for name, layer in layers[:-1]:
        if not isinstance(layer, _WEIGHTED):
            shape = layer(shape)
            continue
        weights = parameters[f"{name}.weight"].nan_to_num(0, 0, 0)
        apply = partial(_convolve, layer) if isinstance(layer, nn.Conv2d) else nn.functional.linear
        if isinstance(layer, nn.Linear) and min(weights.shape[2:]) <= _EXACT_UP_TO:
            product = product * torch.linalg.matrix_norm(weights, 2)
        else:
            for path in np.ndindex(*product.shape):
                product[path] *= _operator_norm(partial(apply, weight=weights[path]), shape)
        shape = apply(shape, weights[0, 0])
    return product


def _chain(architecture: nn.Sequential, others: tuple[type, ...]) -> list[tuple[str, nn.Module]]:
    features = architecture[0]
    if type(features) is not nn.Sequential or not all(
        each.requires_grad for each in features.parameters()
    ):
        return []
    layers = [(f"features.{name}", layer) for name, layer in features.named_children()]
    known = len(layers) == len(features) and all(
        type(each) in _ELEMENTWISE + _WEIGHTED + others for each in features
    )
    return [*layers, ("readout", architecture[1])] if known else []


def _convolve(
    layer: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return conv2d(images, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def _operator_norm(apply: Callable[[Tensor], Tensor], like: Tensor) -> float:
    """Estimate a linear map's spectral norm by Lanczos iteration, to about 1%."""
    with torch.enable_grad():
        outputs = apply(inputs := like.clone().requires_grad_())

    def squared(vector: np.ndarray) -> np.ndarray:
        image = apply(like.new_tensor(vector).view_as(like))
        (back,) = torch.autograd.grad(outputs, inputs, image, retain_graph=True)
        return back.cpu().numpy().ravel()

    return math.sqrt(largest_eigenvalue(squared, like.numel(), tolerance=0.02))
