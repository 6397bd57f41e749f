"""Small layers that the networks need beside torch's own."""

from torch import Tensor, nn


class ChannelsLast(nn.Module):
    """Flattens images pixel by pixel, which is how a fast convolution already stores them."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1).flatten(1)


class Centre(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return pixels - 0.5


class Standardize(nn.Module):
    mean: Tensor
    spread: Tensor

    def __init__(self, mean: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread)

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) / self.spread
