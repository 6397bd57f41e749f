"""The two image networks. Both take pixels in [0, 1]."""

import math

import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.models.layers import Centre, ChannelsLast
from dropsde.models.network import NetworkModel, Parameters


class ImageModel(NetworkModel):
    def activations(self, parameters: Parameters, inputs: Tensor) -> Tensor:
        # Convolutions are fastest with the channels innermost. With one channel, only the strides
        # can say so.
        images = inputs[0].permute(0, 2, 3, 1).contiguous().view(-1)
        count, channels, rows, columns = inputs.shape[1:]
        return super().activations(
            parameters, images.view(count, rows, columns, channels).permute(0, 3, 1, 2)[None]
        )


class CNNModel(ImageModel):
    """The Fashion-MNIST network of Arora, Bartlett, Mianjy and Srebro."""

    def make_features(self) -> nn.Module:
        channels, *sides = self.shape.inputs
        filters = 16
        return nn.Sequential(
            nn.Conv2d(channels, filters, 5, stride=2, padding=2, device="meta"),
            nn.ReLU(inplace=True),
            ChannelsLast(),
            nn.Linear(
                filters * math.prod((side + 1) // 2 for side in sides), self.width, device="meta"
            ),
            nn.ReLU(),
        )


class AlexNetModel(ImageModel):
    """AlexNet's channels and pooling, with 3 x 3 kernels for small images."""

    def make_features(self) -> nn.Module:
        channels, *sides = self.shape.inputs
        if not (positions := math.prod((side + 1) // 16 for side in sides)):
            raise ScenarioError("alexnet needs images of at least 15 x 15 pixels.", "data")
        layers: list[nn.Module] = [Centre()]
        for filters, stride, pools in (
            (64, 2, 1),
            (192, 1, 1),
            (384, 1, 0),
            (256, 1, 0),
            (256, 1, 1),
        ):
            layers += [
                nn.Conv2d(channels, filters, 3, stride, padding=1, device="meta"),
                nn.ReLU(inplace=True),
            ]
            layers += [nn.MaxPool2d(2)] * pools
            channels = filters
        layers += [ChannelsLast(), nn.Linear(channels * positions, 1024, device="meta"), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(1024, self.width, device="meta"), nn.ReLU())

    def initial_reach(self, shape: torch.Size) -> float:
        """A variance of 1 / fan-in. Under squared loss He's diverges, and torch's never starts."""
        return math.sqrt(3 / shape[1:].numel())
