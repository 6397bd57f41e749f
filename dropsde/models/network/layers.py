"""Small layers beside torch's own, and running any layer on weights that it does not hold."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "linear": nn.Identity,
}
NORMS = nn.BatchNorm1d, nn.BatchNorm2d


class ChannelsLast(nn.Module):
    """Flattens images pixel by pixel, which is how a fast convolution already stores them."""

    def forward(self, images: Tensor) -> Tensor:
        return images.movedim(-3, -1).flatten(-3)


class Centre(nn.Module):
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
    """Apply a dense layer, of one path or of all paths at once."""
    if weight.dim() == 2:
        return functional.linear(inputs, weight, bias)
    outputs = inputs @ weight.mT
    return outputs if bias is None else outputs + bias[..., None, :]


def apply_layer(
    layer: nn.Module, name: str, tensors: dict[str, Tensor], inputs: Tensor, training: bool
) -> Tensor:
    """Run `layer` with the tensors whose names begin with `name`, for one path or for all."""
    weight, bias = tensors.get(f"{name}.weight"), tensors.get(f"{name}.bias")
    if isinstance(layer, nn.MaxPool2d) and inputs.dim() > 4:
        return _apart(layer(_side_by_side(inputs)), inputs.shape[:2])
    if weight is None:
        return layer.forward(inputs)  # These layers have no hooks, and looking for them takes time.
    if isinstance(layer, nn.Conv2d):
        assert bias is not None
        return _convolve(layer, inputs, weight, bias)
    if not isinstance(layer, NORMS):
        return affine(inputs, weight, bias)
    assert bias is not None
    mean, variance = (tensors[f"{name}.running_{each}"].view(-1) for each in ("mean", "var"))
    if training:
        tensors[f"{name}.num_batches_tracked"].add_(1)
    if weight.dim() == 1:
        return functional.batch_norm(inputs, mean, variance, weight, bias, training)
    # To batch norm, the units of all paths are just more units.
    normed = functional.batch_norm(
        _side_by_side(inputs), mean, variance, weight.flatten(), bias.flatten(), training
    )
    return _apart(normed, weight.shape[:2])


def _convolve(layer: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """All paths make one convolution, with a group of filters for each distinct input."""
    geometry: dict[str, Any] = {"stride": layer.stride, "padding": layer.padding}
    if weight.dim() == 4:
        return functional.conv2d(_channels_innermost(images), weight, bias, **geometry)
    paths, is_shared = weight.shape[:2], images.dim() == 5
    if is_shared:
        # The cells of a replica read the same images, so their filters form one group.
        images, weight, bias = images[None], weight.transpose(0, 1), bias.transpose(0, 1)
    else:
        images = images.expand(*paths, *images.shape[2:])
    joined, groups = _channels_innermost(_side_by_side(images)), math.prod(images.shape[:2])
    found = functional.conv2d(
        joined, weight.flatten(0, 2), bias.flatten(), groups=groups, **geometry
    )
    return _apart(found, paths[::-1]).transpose(0, 1) if is_shared else _apart(found, paths)


def _channels_innermost(images: Tensor) -> Tensor:
    """Lay images out as convolutions like them. With one channel, only the strides can say so."""
    pixels = images.permute(0, 2, 3, 1)
    return pixels.contiguous().view(-1).view(pixels.shape).permute(0, 3, 1, 2)


def _side_by_side(values: Tensor) -> Tensor:
    """Turn (cell, replica, example, channel, ...) into (example, path x channel, ...)."""
    return values.movedim(2, 0).flatten(1, 3)


def _apart(values: Tensor, paths: Sequence[int]) -> Tensor:
    """Undo `_side_by_side`."""
    return values.unflatten(1, (*paths, -1)).movedim(0, 2)
