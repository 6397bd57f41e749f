"""The two image networks. Both take pixels in [0, 1]."""

import math
from typing import Any

from torch import nn

from dropsde.errors import ScenarioError
from dropsde.models.network.layers import Centre, ChannelsLast
from dropsde.models.network.model import Network, NetworkObjective
from dropsde.noise.stream import Replicas
from dropsde.objectives.sample import Sample, Shape
from dropsde.scenario import Cell

# For each of AlexNet's convolutions: its filters, its stride, and whether pooling follows.
_ALEXNET = (64, 2, True), (192, 1, True), (384, 1, False), (256, 1, False), (256, 1, True)


class ImageNetwork(Network):
    """A ReLU network on images (channel, row, column), with batch norm if the settings ask."""

    def __init__(self, settings: Any, replicas: Replicas, shape: Shape) -> None:
        super().__init__(settings, replicas, shape)
        # Stacked, all paths take as many launches as one. On a CPU they would only leave the cache.
        self.stacks_paths = replicas.device.type != "cpu"

    def activated(self, layer: nn.Conv2d | nn.Linear) -> list[nn.Module]:
        """Return a layer, its batch norm if the settings ask for one, and its ReLU."""
        if isinstance(layer, nn.Linear):
            norm: nn.Module = nn.BatchNorm1d(layer.out_features)
        else:
            norm = nn.BatchNorm2d(layer.out_channels)
        norms = [norm] if self.settings.batch_norm else []
        return [layer, *norms, nn.ReLU(inplace=True)]


class SmallCNN(ImageNetwork):
    """One convolution and one dense layer: the Fashion-MNIST network of Arora et al."""

    def make_features(self) -> nn.Module:
        (channels, *sides), filters = self.shape.inputs, 16
        positions = math.prod((side + 1) // 2 for side in sides)
        return nn.Sequential(
            *self.activated(nn.Conv2d(channels, filters, 5, stride=2, padding=2)),
            ChannelsLast(),
            *self.activated(nn.Linear(filters * positions, self.width)),
        )


class SmallAlexNet(ImageNetwork):
    """AlexNet's channels and pooling, with 3 x 3 kernels for small images."""

    def make_features(self) -> nn.Module:
        channels, *sides = self.shape.inputs
        if not (positions := math.prod((side + 1) // 16 for side in sides)):
            raise ScenarioError("alexnet needs images of at least 15 x 15 pixels.", "data")
        layers: list[nn.Module] = [Centre()]
        for filters, stride, pools in _ALEXNET:
            layers += self.activated(nn.Conv2d(channels, filters, 3, stride, padding=1))
            if pools:
                layers.append(nn.MaxPool2d(2))
            channels = filters
        layers += [ChannelsLast(), *self.activated(nn.Linear(channels * positions, 1024))]
        return nn.Sequential(*layers, *self.activated(nn.Linear(1024, self.width)))

    def initial_half_width(self, shape: tuple[int, ...]) -> float:
        """Give a variance of 1 / fan-in. Under squared loss He's diverges, and torch's stalls."""
        return math.sqrt(3 / math.prod(shape[1:]))


def cnn(cell: Cell, replicas: Replicas, images: Sample) -> NetworkObjective:
    return NetworkObjective(cell, SmallCNN(cell.model, replicas, images.shape), images)


def alexnet(cell: Cell, replicas: Replicas, images: Sample) -> NetworkObjective:
    return NetworkObjective(cell, SmallAlexNet(cell.model, replicas, images.shape), images)
