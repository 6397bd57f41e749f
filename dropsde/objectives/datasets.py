"""Making a sample of images, of a table or of arrays."""

from typing import cast

import numpy as np
import torch
from torch.nn.functional import one_hot

from dropsde.data.images import CLASSES
from dropsde.data.source import load_data
from dropsde.data.table import Rows
from dropsde.errors import ScenarioError
from dropsde.noise.stream import Purpose, Replicas
from dropsde.objectives.sample import Examples, Sample, Shape
from dropsde.scenario import Cell
from dropsde.scenario.data import Images, Table


def from_images(cell: Cell, replicas: Replicas) -> Sample:
    settings = cast(Images, cell.data)
    images, classifies = load_data(settings), cell.criterion.classifies
    parts = [
        (images.train_images[: settings.train_limit], images.train_labels[: settings.train_limit]),
        (images.test_images[: settings.test_limit], images.test_labels[: settings.test_limit]),
    ]

    def examples(pixels: np.ndarray, labels: np.ndarray) -> Examples:
        classes = torch.as_tensor(labels[None])
        targets = classes if classifies else replicas.tensor(one_hot(classes, CLASSES))
        inputs = torch.as_tensor(pixels[None], device=replicas.device)
        return Examples(inputs, targets.to(replicas.device))

    shape = Shape(
        images.train_images.shape[1:],
        CLASSES,
        len(parts[0][1]),
        len(parts[1][1]),
        classes=() if classifies else None,
        has_accuracy=True,
        shared=True,
    )
    return Sample(shape, lambda: [examples(*part) for part in parts])


def from_rows(cell: Cell, replicas: Replicas) -> Sample:
    """Give each replica its own random split of the rows."""
    settings = cast(Table, cell.data)
    rows = load_data(settings)
    classes = _classes_in(rows, cell.criterion.classifies)
    shape = Shape(
        rows.inputs.shape[1:],
        rows.targets.shape[1] if classes is None else int(rows.targets.max()) + 1,
        *settings.split_sizes(len(rows.inputs)),
        classes=classes,
        has_accuracy=cell.criterion.classifies,
        integer_inputs=rows.integer_inputs and not settings.standardize,
        standardized=settings.standardize,
    )
    return Sample(shape, lambda: _split(rows, shape, replicas))


def _classes_in(rows: Rows, classifies: bool) -> tuple[int, ...] | None:
    """Return the shape of an example's class numbers, or None if the targets are not classes."""
    targets = rows.targets
    if not classifies:
        if rows.class_names:
            remedy = "Set criterion: cross_entropy, or give numbers."
            raise ScenarioError(f"the targets are names of classes. {remedy}", "criterion")
        return None
    if targets.shape[1] == 1 or rows.integer_targets:
        if targets.min() >= 0 and not (targets % 1).any():
            return rows.target_shape if targets.shape[1] > 1 else ()
    elif targets.min() >= 0:
        sums = targets.reshape(len(targets), -1, rows.target_shape[-1]).sum(-1)
        if np.allclose(sums, 1, atol=1e-3):
            return None
    raise ScenarioError(
        "needs targets that are classes (names, or whole numbers from 0) or rows of probabilities "
        f"that sum to 1. These run from {targets.min():g} to {targets.max():g}. No class can "
        "be ignored, as torch ignores -100. For regression, use criterion: squared.",
        "criterion",
    )


def _split(rows: Rows, shape: Shape, replicas: Replicas) -> list[Examples]:
    order = np.stack(
        [each.permutation(len(rows.inputs)) for each in replicas.streams(Purpose.SPLIT)]
    )
    parts = np.sort(order[:, shape.test :][:, : shape.train]), np.sort(order[:, : shape.test])
    inputs, scaling = [rows.inputs[part] for part in parts], None
    if shape.standardized:
        mean, spread = inputs[0].mean(1, keepdims=True), inputs[0].std(1, keepdims=True)
        spread[spread == 0] = 1
        inputs = [(each - mean) / spread for each in inputs]
        scaling = replicas.tensor(np.concatenate([mean, spread], axis=1))

    def tensor(values: np.ndarray, whole: bool) -> torch.Tensor:
        dtype = torch.int64 if whole else replicas.dtype
        return torch.as_tensor(values).to(replicas.device, dtype)

    targets = rows.targets if shape.classes is None else rows.targets.reshape(-1, *shape.classes)
    return [
        Examples(
            tensor(each, shape.integer_inputs),
            tensor(targets[part], shape.classes is not None),
            scaling,
        )
        for each, part in zip(inputs, parts, strict=True)
    ]
