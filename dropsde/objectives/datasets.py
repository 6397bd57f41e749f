"""Turning images, a table or arrays into each replica's training and test examples."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch.nn.functional import one_hot

from dropsde.data.images import CLASSES
from dropsde.data.rows import Rows
from dropsde.data.source import load_data
from dropsde.errors import ScenarioError
from dropsde.noise.stream import Purpose, Replicas
from dropsde.objectives.sample import Examples, Sample, Shape
from dropsde.scenario import Cell
from dropsde.scenario.criterion import IGNORED
from dropsde.scenario.data import Images, RowData

# A column whose values lie within so many rounding errors of each other is constant.
_ROUNDINGS = 4
# The host splits and scales about so many values at once, in float64.
_VALUES_AT_ONCE = 2**22


def from_images(cell: Cell, replicas: Replicas) -> Sample:
    """Return the sample of an image data set, whose own split all replicas share."""
    settings = cast(Images, cell.data)
    images, classifies = load_data(settings), cell.criterion.takes_classes(True)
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
    """Return the sample of a table or of arrays.

    Each replica gets its own random split of the rows, unless a test set is given.
    """
    settings = cast(RowData, cell.data)
    rows = load_data(settings)
    if rows.keywords and not cell.model.keeps_integers:
        remedy = "Give one array, or use model.kind: module."
        raise ScenarioError(f"{cell.model.kind} takes no keyword inputs. {remedy}", "data.x")
    is_named = bool(rows.class_names)
    is_numbered = rows.integer_targets and _are_class_numbers(rows.targets)
    classifies = cell.criterion.takes_classes(is_named or is_numbered)
    if classifies or cell.criterion.is_quadratic:
        settings = settings.completed(classifies)
    classes = _classes_in(rows, classifies)
    rows = rows if classes is None else _without_ignored_rows(rows)
    shape = Shape(
        rows.inputs.shape[1:],
        rows.targets.shape[1] if classes is None else int(rows.targets.max()) + 1,
        *settings.split_sizes(len(rows.inputs), rows.given_test),
        classes=classes,
        has_accuracy=classifies,
        integer_inputs=rows.integer_inputs and not (settings.standardize or rows.keywords),
        standardized=settings.standardize,
        centered=bool(settings.center),
        targets=rows.target_shape,
        ignores=bool(classes and (rows.targets == IGNORED).any()),
        keywords=rows.keywords,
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
        if _are_class_numbers(targets):
            return rows.target_shape if targets.shape[1] > 1 else ()
    elif targets.min() >= 0:
        sums = targets.reshape(len(targets), -1, rows.target_shape[-1]).sum(-1)
        if np.allclose(sums, 1, atol=1e-3):
            return None
    raise ScenarioError(
        "needs targets that are classes (names, or whole numbers from 0) or rows of probabilities "
        f"that sum to 1. These run from {targets.min():g} to {targets.max():g}. For "
        "regression, use criterion: squared.",
        "criterion",
    )


def _are_class_numbers(targets: np.ndarray) -> bool:
    """Tell whether all targets that are not ignored are whole numbers from 0."""
    counted = targets[targets != IGNORED]
    return bool(counted.size and counted.min() >= 0 and not (counted % 1).any())


def _without_ignored_rows(rows: Rows) -> Rows:
    """Leave out the examples that have no target but the ignored class."""
    kept = (rows.targets != IGNORED).any(1)
    if kept.all():
        return rows
    tested = int(kept[len(kept) - rows.given_test :].sum())
    if tested == kept.sum() or (rows.given_test and not tested):
        problem = f"all training or all test targets are {IGNORED}, which is ignored. Give some."
        raise ScenarioError(problem, "data")
    return replace(rows, inputs=rows.inputs[kept], targets=rows.targets[kept], given_test=tested)


def split_rows(rows: Rows, shape: Shape, replicas: Replicas) -> list[np.ndarray]:
    """Return the numbers of the training rows and of the test rows, each as (replica, example)."""
    count = len(rows.inputs) - rows.given_test
    order = np.stack([stream.permutation(count) for stream in replicas.streams(Purpose.SPLIT)])
    if rows.given_test:
        tested = np.tile(np.arange(count, len(rows.inputs)), (len(order), 1))
        order = np.concatenate([tested, order], axis=1)
    return [np.sort(order[:, shape.test :][:, : shape.train]), np.sort(order[:, : shape.test])]


def _moments(inputs: np.ndarray, rounding: float) -> tuple[np.ndarray, np.ndarray]:
    """Return what to subtract from inputs (replica, example, ...), and what to divide them by.

    These are each column's mean and deviation, as (replica, 1, ...). A constant column is only
    shifted, because its computed deviation is a rounding error.
    """
    first, extent = inputs[:, :1], np.ptp(inputs, axis=1, keepdims=True)
    mean, spread = inputs.mean(1, keepdims=True), inputs.std(1, keepdims=True)
    is_constant = (extent <= _ROUNDINGS * rounding * abs(first)) | (spread == 0)
    # A large number's last digits must not become a large input.
    unit = np.where(extent > 0, np.maximum(1, abs(first)), 1)
    return np.where(is_constant, first, mean), np.where(is_constant, unit, spread)


def _split(rows: Rows, shape: Shape, replicas: Replicas) -> list[Examples]:
    """Return the training and the test examples, scaled by the moments of the training ones.

    They are made for a few replicas at a time, since a GPU's batch may not fit on the host.
    """
    at_once, count = max(1, _VALUES_AT_ONCE // rows.inputs.size), len(replicas)
    if count <= at_once:
        return _split_at_once(rows, shape, replicas)
    whole: list[dict[str, torch.Tensor]] = [{}, {}]
    for first in range(0, count, at_once):
        some = replace(replicas, numbers=replicas.numbers[first : first + at_once])
        for tensors, examples in zip(whole, _split_at_once(rows, shape, some), strict=True):
            for name, values in vars(examples).items():
                if values is not None:
                    if name not in tensors:
                        tensors[name] = values.new_empty((count, *values.shape[1:]))
                    tensors[name][first : first + at_once] = values
    return [Examples(**tensors) for tensors in whole]


def _split_at_once(rows: Rows, shape: Shape, replicas: Replicas) -> list[Examples]:
    """Do the work of `_split` for all these replicas together."""
    parts = split_rows(rows, shape, replicas)
    all_targets = (
        rows.targets if shape.classes is None else rows.targets.reshape(-1, *shape.classes)
    )
    inputs, targets = ([values[part] for part in parts] for values in (rows.inputs, all_targets))
    scaling = target_mean = None
    if shape.standardized:
        mean, spread = _moments(inputs[0], rows.rounding)
        inputs = [(values - mean) / spread for values in inputs]
        scaling = replicas.tensor(np.concatenate([mean, spread], axis=1))
    if shape.centered:
        mean = targets[0].mean(1, keepdims=True)
        targets, target_mean = [values - mean for values in targets], replicas.tensor(mean[:, 0])

    # A dict's arrays lie side by side in float64, which keeps its integers whole.
    floats = torch.float64 if shape.keywords else replicas.dtype
    input_type = torch.int64 if shape.integer_inputs else floats
    target_type = replicas.dtype if shape.classes is None else torch.int64
    return [
        Examples(
            torch.as_tensor(x).to(replicas.device, input_type),
            torch.as_tensor(y).to(replicas.device, target_type),
            scaling,
            target_mean,
        )
        for x, y in zip(inputs, targets, strict=True)
    ]
