"""Examples that a random two-layer teacher labels."""

from typing import cast

import numpy as np
import torch

from dropsde.models.network.layers import ACTIVATIONS
from dropsde.models.network.settings import Dense, TeacherNetwork
from dropsde.noise.stream import Purpose, Replicas, Stream
from dropsde.objectives.sample import Examples, Sample, Shape
from dropsde.scenario import Cell

_DEFAULT_DIM = 10


def teacher_sample(cell: Cell, replicas: Replicas) -> Sample:
    """For a classifier, the teacher's outputs are logits, and the targets their probabilities."""
    settings, classifies = cast(Dense, cell.model), cell.criterion.takes_classes(False)
    teacher = settings.teacher or TeacherNetwork()
    dim = teacher.dim or (None if settings.hidden_widths else settings.width) or _DEFAULT_DIM
    counts = settings.samples or 0, settings.test_samples

    def examples(part: int) -> Examples:
        target = Stream(cell.seed, Purpose.TARGET)
        rows = target.normal(teacher.units, dim)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        signs = np.sign(target.normal(teacher.units, teacher.outputs, step=1))
        readout, activation = signs * teacher.scale / teacher.units, settings.nonlinearity
        streams = replicas.streams(Purpose.INPUTS), replicas.streams(Purpose.LABELS)
        inputs, outputs = [], []
        for own, errors in zip(*streams, strict=True):
            inputs.append(_shaped(own.normal(counts[part], dim, step=part), teacher))
            hidden = ACTIVATIONS[activation]()(torch.as_tensor(inputs[-1] @ rows.T)).numpy()
            error = errors.normal(counts[part], teacher.outputs, step=part)
            outputs.append(hidden @ readout + teacher.label_noise * error)
        targets = replicas.tensor(np.stack(outputs))
        return Examples(
            replicas.tensor(np.stack(inputs)), targets.softmax(-1) if classifies else targets
        )

    shape = Shape((dim,), teacher.outputs, *counts, has_accuracy=classifies)
    return Sample(shape, lambda: [examples(0), examples(1)])


def _shaped(normals: np.ndarray, teacher: TeacherNetwork) -> np.ndarray:
    """Give standard normal rows the law that the teacher's settings ask for."""
    dim = normals.shape[1]
    if teacher.inputs == "sphere":
        normals *= np.sqrt(dim) / np.linalg.norm(normals, axis=1, keepdims=True)
    # Stretching the diagonal gives unit variances and this correlation between all inputs.
    across, along = np.sqrt([1 - teacher.correlation, 1 + (dim - 1) * teacher.correlation])
    return across * normals + (along - across) * normals.mean(1, keepdims=True)
