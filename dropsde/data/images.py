"""Labelled images, whatever their file format."""

from dataclasses import dataclass

import numpy as np

from dropsde.data.source import DataSet
from dropsde.errors import InputError

CLASSES = 10


@dataclass(frozen=True, eq=False)
class ImageSet(DataSet):
    """Pixels are bytes, as (image, channel, row, column)."""

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray

    def describe(self) -> str:
        channels, height, width = self.train_images.shape[1:]
        return (
            f"Read {len(self.train_images):,} training and {len(self.test_images):,} test images "
            f"of {height} x {width} {'grey' if channels == 1 else 'colour'} pixels, "
            f"with labels from {self.train_labels.min()} to {self.train_labels.max()}."
        )


def checked_labels(labels: np.ndarray, source: object) -> np.ndarray:
    if not len(labels) or labels.min() < 0 or labels.max() >= CLASSES:
        raise InputError(
            f"{source} does not hold labels from 0 to {CLASSES - 1}. Get the file again."
        )
    return labels.astype(np.int64)
