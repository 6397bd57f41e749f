"""Apply a network's layers to weights that they do not hold, and measure the norms of a chain of
them.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import conv2d

from dropsde.theory.spectrum import largest_eigenvalue


class Erf(nn.Module):
    """The activation erf(z / sqrt(2)), whose means under Gaussian inputs have closed forms."""

    def forward(self, preactivations: Tensor) -> Tensor:
        return torch.erf(preactivations * math.sqrt(0.5))


ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "erf": Erf,
    "linear": nn.Identity,
}
NORMS = nn.BatchNorm1d, nn.BatchNorm2d
_ELEMENTWISE = (nn.ReLU, nn.Tanh, nn.GELU, Erf, nn.Identity)
_WEIGHTED = (nn.Linear, nn.Conv2d)
# A dense layer's spectral norm is exact if its shorter side is at most this, and else estimated.
_EXACT_UP_TO = 256
# From so many values on, a copy of the inputs costs more than the calls that avoid it.
LARGE_INPUTS = 2**18


class ChannelsLast(nn.Module):
    """Flattens images pixel by pixel, which is how a fast convolution already stores them."""

    def forward(self, images: Tensor) -> Tensor:
        return images.movedim(-3, -1).flatten(-3)


class Centre(nn.Module):
    """Moves pixels from [0, 1] to [-1/2, 1/2]."""

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels - 0.5


def output_shape(layer: nn.Module, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape that a built-in network's layer gives one example.

    A forward pass on the meta device would tell too, but only after seconds of imports.
    """
    if isinstance(layer, nn.Linear):
        return (layer.out_features,)
    if isinstance(layer, nn.Conv2d):  # All are padded to keep the size, but for their stride.
        return layer.out_channels, *(-(-side // layer.stride[0]) for side in shape[1:])
    if isinstance(layer, nn.MaxPool2d):
        return shape[0], *(side // 2 for side in shape[1:])
    return (math.prod(shape),) if isinstance(layer, nn.Flatten | ChannelsLast) else shape


def affine(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a dense layer whose `weight` is (output, input), or (cell, replica, output, input)."""
    if weight.dim() == 2:
        return functional.linear(inputs, weight, bias)
    if inputs.dim() == 3 and inputs.is_cpu and inputs.numel() >= LARGE_INPUTS:
        # The cells share these inputs, and one product for all would first copy them for each.
        outputs = torch.stack([inputs @ of_cell.mT for of_cell in weight])
    else:
        outputs = inputs @ weight.mT
    return outputs if bias is None else outputs + bias[..., None, :]


def apply_layer(
    layer: nn.Module, name: str, tensors: dict[str, Tensor], inputs: Tensor, training: bool
) -> Tensor:
    """Run `layer` with the tensors whose names begin with `name`.

    For one path, `inputs` is (example, ...). For all paths at once, the tensors have the leading
    axes (cell, replica), and so do the inputs, unless the cells still share them.
    """
    weight, bias = tensors.get(f"{name}.weight"), tensors.get(f"{name}.bias")
    if isinstance(layer, nn.MaxPool2d) and inputs.dim() > 4:
        return _split_paths(layer(_join_paths(inputs)), inputs.shape[:2])
    if weight is None:
        return layer.forward(inputs)  # These layers have no hooks, and looking for them takes time.
    if isinstance(layer, nn.Conv2d):
        assert bias is not None
        return _convolve(layer, inputs, weight, bias)
    if not isinstance(layer, NORMS):
        return affine(inputs, weight, bias)
    assert bias is not None
    mean, variance = (tensors[f"{name}.running_{moment}"].view(-1) for moment in ("mean", "var"))
    if training:
        tensors[f"{name}.num_batches_tracked"].add_(1)
    if weight.dim() == 1:
        return functional.batch_norm(inputs, mean, variance, weight, bias, training)
    # To batch norm, the units of all paths are just more units.
    normed = functional.batch_norm(
        _join_paths(inputs), mean, variance, weight.flatten(), bias.flatten(), training
    )
    return _split_paths(normed, weight.shape[:2])


def _convolve(layer: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply a convolution for one path or for all.

    All paths make one grouped convolution, with a group of filters for each distinct input.
    """
    geometry: dict[str, Any] = {"stride": layer.stride, "padding": layer.padding}
    if weight.dim() == 4:
        return functional.conv2d(_channels_innermost(images), weight, bias, **geometry)
    paths, is_shared = weight.shape[:2], images.dim() == 5
    if is_shared:
        # The cells of a replica read the same images, so their filters form one group.
        images, weight, bias = images[None], weight.transpose(0, 1), bias.transpose(0, 1)
    else:
        images = images.expand(*paths, *images.shape[2:])
    joined, groups = _channels_innermost(_join_paths(images)), math.prod(images.shape[:2])
    outputs = functional.conv2d(
        joined, weight.flatten(0, 2), bias.flatten(), groups=groups, **geometry
    )
    return (
        _split_paths(outputs, paths[::-1]).transpose(0, 1)
        if is_shared
        else _split_paths(outputs, paths)
    )


def _channels_innermost(images: Tensor) -> Tensor:
    """Lay images out as convolutions like them. With one channel, only the strides can say so."""
    pixels = images.permute(0, 2, 3, 1)
    return pixels.contiguous().view(-1).view(pixels.shape).permute(0, 3, 1, 2)


def _join_paths(values: Tensor) -> Tensor:
    """Turn (cell, replica, example, channel, ...) into (example, path x channel, ...)."""
    return values.movedim(2, 0).flatten(1, 3)


def _split_paths(values: Tensor, paths: Sequence[int]) -> Tensor:
    """Undo `_join_paths`."""
    return values.unflatten(1, (*paths, -1)).movedim(0, 2)


def path_norm(
    architecture: nn.Sequential, parameters: dict[str, Tensor], inputs: tuple[int, ...]
) -> Tensor | None:
    """Return the l2 path norm (cell, replica), or None if a layer has no such norm.

    Its square sums the product of the squared weights along every route from an input or a bias to
    an output. That is the network's output for an input of ones, with all weights squared and no
    activations. `inputs` is the shape of one example.
    """
    if not (layers := _chain(architecture, (nn.Flatten, ChannelsLast))):
        return None
    readout = parameters["readout.weight"]
    sums = readout.new_ones((readout.shape[:2].numel(), *inputs))
    for name, layer in layers:
        squares = [
            parameters[key].flatten(0, 1).square()
            for key in (f"{name}.weight", f"{name}.bias")
            if key in parameters
        ]
        if isinstance(layer, nn.Linear):
            sums = (squares[0] @ sums[..., None])[..., 0] + sum(squares[1:])
        elif isinstance(layer, nn.Conv2d):
            sums = torch.stack(
                [
                    _convolve_one_path(layer, *of_path)
                    for of_path in zip(sums, *squares, strict=True)
                ]
            )
        elif not isinstance(layer, _ELEMENTWISE):
            sums = layer(sums)
    return sums.sum(-1).sqrt().view(readout.shape[:2])


def norm_product(
    architecture: nn.Sequential, parameters: dict[str, Tensor], inputs: tuple[int, ...]
) -> Tensor | None:
    """Return the readout's Frobenius norm times the other layers' spectral norms, for Theorem 2.

    It is (cell, replica), or None if a layer has no such norm. `inputs` is the shape of one
    example.
    """
    if not (layers := _chain(architecture, (nn.Flatten, ChannelsLast, Centre, nn.MaxPool2d))):
        return None
    product = torch.linalg.matrix_norm(parameters["readout.weight"])
    example = product.new_zeros((1, *inputs))
    for name, layer in layers[:-1]:
        if not isinstance(layer, _WEIGHTED):
            example = layer(example)
            continue
        weights = parameters[f"{name}.weight"].nan_to_num(0, 0, 0)
        apply = (
            partial(_convolve_one_path, layer)
            if isinstance(layer, nn.Conv2d)
            else nn.functional.linear
        )
        if isinstance(layer, nn.Linear) and min(weights.shape[2:]) <= _EXACT_UP_TO:
            product = product * torch.linalg.matrix_norm(weights, 2)
        else:
            for path in np.ndindex(*product.shape):
                product[path] *= _operator_norm(partial(apply, weight=weights[path]), example)
        example = apply(example, weights[0, 0])
    return product


def _chain(architecture: nn.Sequential, others: tuple[type, ...]) -> list[tuple[str, nn.Module]]:
    """Return the layers by name, with the readout last, if the network is a plain trained sequence.

    Its layers must be dense, convolutional, elementwise or of the types in `others`. Otherwise the
    list is empty.
    """
    features = architecture[0]
    if type(features) is not nn.Sequential or not all(
        member.requires_grad for member in features.parameters()
    ):
        return []
    layers = [(f"features.{name}", layer) for name, layer in features.named_children()]
    known = len(layers) == len(features) and all(
        type(member) in _ELEMENTWISE + _WEIGHTED + others for member in features
    )
    return [*layers, ("readout", architecture[1])] if known else []


def _convolve_one_path(
    layer: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return conv2d(images, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def _operator_norm(apply: Callable[[Tensor], Tensor], like: Tensor) -> float:
    """Estimate a linear map's spectral norm by Lanczos iteration, to about 1%.

    `like` is any input of the map.
    """
    with torch.enable_grad():
        outputs = apply(inputs := like.clone().requires_grad_())

    def squared(vector: np.ndarray) -> np.ndarray:
        image = apply(like.new_tensor(vector).view_as(like))
        (back,) = torch.autograd.grad(outputs, inputs, image, retain_graph=True)
        return back.cpu().numpy().ravel()

    return math.sqrt(largest_eigenvalue(squared, like.numel(), tolerance=0.02))
