"""Small layers beside torch's own, and running any layer on weights that it does not hold."""

import math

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
        return images.permute(0, 2, 3, 1).flatten(1)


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
    """Run `layer` with the tensors whose names begin with `name`."""
    if (weight := tensors.get(f"{name}.weight")) is None:
        return layer(inputs)
    bias = tensors.get(f"{name}.bias")
    if isinstance(layer, nn.Conv2d):
        return functional.conv2d(inputs, weight, bias, layer.stride, layer.padding)
    if not isinstance(layer, NORMS):
        return affine(inputs, weight, bias)
    assert bias is not None
    mean, variance = (tensors[f"{name}.running_{each}"].view(-1) for each in ("mean", "var"))
    if training:
        tensors[f"{name}.num_batches_tracked"].add_(1)
    if weight.dim() == 1:
        return functional.batch_norm(inputs, mean, variance, weight, bias, training)
    # To batch norm, the units of all paths are just more units.
    side_by_side = inputs.movedim(2, 0).flatten(1)
    normed = functional.batch_norm(
        side_by_side, mean, variance, weight.flatten(), bias.flatten(), training
    )
    return normed.unflatten(1, weight.shape).movedim(0, 2)
