"""The random teacher of a dense network: its examples, and the loss on all of them."""

import math
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from dropsde.models.network.layers import ACTIVATIONS
from dropsde.models.network.settings import Dense, TeacherNetwork
from dropsde.noise.example_draws import ExampleDraws
from dropsde.noise.stream import Purpose, Stream
from dropsde.objectives.model import Tensors
from dropsde.objectives.sample import Examples, Shape
from dropsde.scenario import Cell
from dropsde.theory import relu_kernel

_DEFAULT_DIM = 10
Rows = TypeVar("Rows", np.ndarray, Tensor)


class Teacher:
    """A two-layer network with the student's activation, which is the same for all replicas.

    For a classifier, its outputs are logits, and the targets are their probabilities.
    """

    def __init__(self, cell: Cell) -> None:
        self.student = student = cast(Dense, cell.model)
        self.settings = settings = student.teacher or TeacherNetwork()
        self.classifies, self._seed = cell.criterion.takes_classes(False), cell.seed
        self.dim = (
            settings.dim or (None if student.hidden_widths else student.width) or _DEFAULT_DIM
        )

    @property
    def shape(self) -> Shape:
        counts = self.student.samples or 0, self.student.test_samples
        return Shape((self.dim,), self.settings.outputs, *counts, has_accuracy=self.classifies)

    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Return its unit rows (unit, input), and its output weights (unit, output)."""
        settings, stream = self.settings, Stream(self._seed, Purpose.TARGET)
        rows = stream.normal(settings.units, self.dim)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        signs = np.sign(stream.normal(settings.units, settings.outputs, step=1))
        return rows, signs * settings.scale / settings.units

    def examples(self, draws: ExampleDraws) -> Examples:
        """Draw inputs of the law that the settings ask for, and label them."""
        settings, tensor = self.settings, draws.replicas.tensor
        (rows, readout), activation = self.weights(), ACTIVATIONS[self.student.nonlinearity]()
        errors = draws.normals(Purpose.LABELS, settings.outputs)
        inputs, outputs = [], []
        for normals, error in zip(draws.normals(Purpose.INPUTS, self.dim), errors, strict=True):
            if settings.inputs == "sphere":
                normals *= np.sqrt(self.dim) / np.linalg.norm(normals, axis=1, keepdims=True)
            correlated = self.stretched(normals)
            hidden = activation(torch.as_tensor(correlated @ rows.T)).numpy()
            inputs.append(tensor(correlated))
            outputs.append(tensor(hidden @ readout + settings.label_noise * error))
        targets = torch.stack(outputs)
        return Examples(torch.stack(inputs), targets.softmax(-1) if self.classifies else targets)

    def stretched(self, rows: Rows) -> Rows:
        """Multiply rows (..., input) by the symmetric root of the inputs' covariance.

        Stretching the diagonal gives unit variances, and one correlation between all inputs.
        """
        if not (correlation := self.settings.correlation):
            return rows
        across, along = math.sqrt(1 - correlation), math.sqrt(1 + (self.dim - 1) * correlation)
        return across * rows + (along - across) * rows.mean(-1)[..., None]


class DensePopulation:
    """The squared loss of a dense network on all of its teacher's examples, in closed form.

    For rows a and b and standard Gaussian inputs, the mean of the product of two erf units is

        (2 / pi) asin(a . b / sqrt((1 + |a|^2) (1 + |b|^2))).

    `theory.relu_kernel` has that of ReLU units, and a linear network needs only the covariance.
    Correlated inputs are standard ones for the `stretched` rows.
    """

    def __init__(self, teacher: Teacher) -> None:
        self._teacher, self._activation = teacher, teacher.student.nonlinearity

    @staticmethod
    def exists(cell: Cell) -> bool:
        """Tell whether a cell's loss has such a closed form."""
        student = cast(Dense, cell.model)
        if not cell.criterion.is_quadratic or getattr(student, "batch_norm", False):
            return False
        is_gaussian = (student.teacher or TeacherNetwork()).inputs == "gaussian"
        is_plain = is_gaussian and len(student.hidden_widths) == 1 and not student.bias
        activation = student.nonlinearity
        return activation == "linear" or (is_plain and activation in ("relu", "erf"))

    @property
    def working_values(self) -> int:
        teacher = self._teacher
        rows = sum(teacher.student.hidden_widths) + teacher.settings.units
        return 8 * (rows + teacher.settings.outputs) * (teacher.dim + rows)

    def exact_loss(self, tensors: Tensors, eta: Tensor | None = None) -> Tensor:
        readout = tensors["readout.weight"].double() * (1 if eta is None else 1 + eta.double())
        teacher_rows, teacher_readout = map(readout.new_tensor, self._teacher.weights())
        rows, offsets = self._preactivations(tensors)
        if self._activation == "linear":
            slopes = readout if rows is None else readout @ rows
            errors = self._teacher.stretched(slopes - teacher_readout.T @ teacher_rows)
            shifts = (readout * offsets[..., None, :]).sum(-1) + tensors.get("readout.bias", 0)
            return errors.square().sum((-2, -1)) + shifts.square().sum(-1)
        # The student less the teacher is one sum of units.
        assert rows is not None
        paths = readout.shape[:2]
        rows = self._teacher.stretched(torch.cat([rows, teacher_rows.expand(*paths, -1, -1)], -2))
        gains = torch.cat([readout, -teacher_readout.T.expand(*paths, -1, -1)], -1)
        if self._activation == "relu":
            losses = torch.stack([relu_kernel.loss(rows, gain) for gain in gains.unbind(-2)], -1)
        else:
            scaled = rows / (1 + rows.square().sum(-1, keepdim=True)).sqrt()
            products = 2 / math.pi * (scaled @ scaled.mT).clamp(-1, 1).asin()
            losses = (gains @ products * gains).sum(-1)
        return losses.sum(-1).clamp_min(0)

    def exact_energies(self, tensors: Tensors) -> Tensor:
        outgoing = tensors["readout.weight"].double().square().sum(-2)
        rows, offsets = self._preactivations(tensors)
        if rows is None:
            return outgoing
        variances = self._teacher.stretched(rows).square().sum(-1)
        if self._activation == "erf":
            return outgoing * 2 / math.pi * (variances / (1 + variances)).asin()
        if self._activation == "relu":
            return outgoing * variances / 2
        return outgoing * (variances + offsets.square())

    def _preactivations(self, tensors: Tensors) -> tuple[Tensor | None, Tensor]:
        """Return the rows (..., unit, input) and the offsets (..., unit) that feed the top units.

        They are of all layers below the readout together. Without any, the rows are None.
        """
        rows, offsets = None, tensors["readout.weight"].new_zeros(1, dtype=torch.float64)
        for name, tensor in tensors.items():
            if name.startswith("features.") and name.endswith(".weight"):
                rows = tensor.double() if rows is None else tensor.double() @ rows
                offsets = (tensor * offsets[..., None, :]).sum(-1)
            elif name.startswith("features."):
                offsets = offsets + tensor
        return rows, offsets
