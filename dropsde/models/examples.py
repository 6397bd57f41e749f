"""The training and test examples of a network, on its device."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dropsde.data.images import CLASSES, ImageSet
from dropsde.data.source import load_data
from dropsde.models.base import Model
from dropsde.noise.stream import Purpose, Stream
from dropsde.scenario.data import Images, Table
from dropsde.scenario.network import Dense, TeacherNetwork

ACTIVATIONS: dict[str, Any] = {
    "relu": torch.nn.ReLU,
    "tanh": torch.nn.Tanh,
    "linear": torch.nn.Identity,
}
_DEFAULT_DIM = 10


@dataclass(frozen=True)
class Shape:
    """What can be known without making any examples."""

    inputs: tuple[int, ...]
    outputs: int
    train: int
    test: int
    images: bool = False


@dataclass(frozen=True)
class Examples:
    """Both tensors are (replica or 1, example, ...). Pixels stay bytes until they are used."""

    inputs: Tensor
    targets: Tensor
    # The mean and deviation, (replica, 1, ...), by which the inputs were standardized.
    scaling: tuple[Tensor, Tensor] | None = None

    def take(self, rows: Tensor | slice, replicas: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """`rows` is (replica, example), for all replicas, or one slice that they share."""
        own = slice(None) if len(self.inputs) == 1 else replicas
        index: Any = slice(None), rows
        if isinstance(rows, Tensor):
            index = torch.arange(len(self.inputs[own]), device=rows.device)[:, None], rows[replicas]
        inputs, targets = self.inputs[own][index], self.targets[own][index]
        return inputs.to(targets.dtype).div_(
            255
        ) if inputs.dtype == torch.uint8 else inputs, targets


def shape_of(model: Model) -> Shape:
    data = model.cell.data
    if data is None:
        settings = cast(Dense, model.cell.model)
        teacher = settings.teacher or TeacherNetwork()
        dim = teacher.dim or (None if settings.hidden_widths else settings.width) or _DEFAULT_DIM
        return Shape((dim,), teacher.outputs, settings.samples or 0, settings.test_samples)
    loaded = load_data(data)
    if isinstance(data, Images):
        train, test = (
            len(loaded.train_labels[: data.train_limit]),
            len(loaded.test_labels[: data.test_limit]),
        )
        return Shape(loaded.train_images.shape[1:], CLASSES, train, test, images=True)
    return Shape(
        loaded.inputs.shape[1:],
        loaded.targets.shape[1],
        *cast(Table, data).split_sizes(len(loaded.inputs)),
    )


def make_examples(model: Model, shape: Shape) -> tuple[Examples, Examples]:
    data = model.cell.data
    if data is None:
        parts = [
            _from_teacher(model, shape, count, part)
            for part, count in enumerate((shape.train, shape.test))
        ]
    elif isinstance(data, Images):
        parts = _from_images(model, load_data(data), shape)
    else:
        parts = _from_table(model, cast(Table, data), shape)
    return parts[0], parts[1]


def _from_images(model: Model, images: ImageSet, shape: Shape) -> list[Examples]:
    return [
        Examples(
            torch.as_tensor(pixels[None, :count], device=model.device),
            model.tensor(one_hot(torch.as_tensor(labels[None, :count]), CLASSES)),
        )
        for pixels, labels, count in (
            (images.train_images, images.train_labels, shape.train),
            (images.test_images, images.test_labels, shape.test),
        )
    ]


def _from_table(model: Model, settings: Table, shape: Shape) -> list[Examples]:
    table = load_data(settings)
    order = np.stack(
        [stream.permutation(len(table.inputs)) for stream in model.streams(Purpose.SPLIT)]
    )
    parts = (
        np.sort(order[:, shape.test : shape.test + shape.train]),
        np.sort(order[:, : shape.test]),
    )
    inputs, scaling = [table.inputs[rows] for rows in parts], None
    if settings.standardize:
        mean, spread = inputs[0].mean(1, keepdims=True), inputs[0].std(1, keepdims=True)
        spread[spread == 0] = 1
        inputs, scaling = (
            [(each - mean) / spread for each in inputs],
            (model.tensor(mean), model.tensor(spread)),
        )
    return [
        Examples(model.tensor(each), model.tensor(table.targets[rows]), scaling)
        for each, rows in zip(inputs, parts, strict=True)
    ]


def _from_teacher(model: Model, shape: Shape, count: int, part: int) -> Examples:
    settings = cast(Dense, model.cell.model)
    teacher, (dim,) = settings.teacher or TeacherNetwork(), shape.inputs
    target = Stream(model.cell.seed, Purpose.TARGET)
    rows = target.normal(teacher.units, dim)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    readout = (
        np.sign(target.normal(teacher.units, teacher.outputs, step=1))
        * teacher.scale
        / teacher.units
    )
    inputs, targets = [], []
    for own, labels in zip(
        model.streams(Purpose.INPUTS), model.streams(Purpose.LABELS), strict=True
    ):
        x = own.normal(count, dim, step=part)
        if teacher.inputs == "sphere":
            x *= np.sqrt(dim) / np.linalg.norm(x, axis=1, keepdims=True)
        # Stretching the diagonal gives unit variances and this correlation between all inputs.
        across, along = np.sqrt([1 - teacher.correlation, 1 + (dim - 1) * teacher.correlation])
        x = across * x + (along - across) * x.mean(1, keepdims=True)
        hidden = ACTIVATIONS[settings.nonlinearity]()(torch.as_tensor(x @ rows.T)).numpy()
        inputs.append(x)
        targets.append(
            hidden @ readout
            + teacher.label_noise * labels.normal(count, teacher.outputs, step=part)
        )
    return Examples(model.tensor(np.stack(inputs)), model.tensor(np.stack(targets)))
