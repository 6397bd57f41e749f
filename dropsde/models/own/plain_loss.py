"""A user's plain function loss(w, eta)."""

from typing import Any

import torch
from torch import Tensor
from torch.func import grad, jacrev, vmap
from torch.overrides import TorchFunctionMode

from dropsde.errors import ScenarioError
from dropsde.models.own.settings import Custom
from dropsde.objectives.formula import FormulaObjective
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.own_code import blamed_on, load_code
from dropsde.objectives.sites import Pass
from dropsde.scenario import Cell

_KEY = "model.loss"


class Weights(Model):
    """A plain loss has weights and units, and nothing else of a model."""

    settings: Custom
    is_replayable = False

    @property
    def layout(self) -> dict[str, tuple[int, ...]]:
        return {"w": (len(self.settings.init or ()),)}

    def initial_weights(self) -> Tensor:
        return self.replicas.tensor(self.settings.init).expand(len(self.replicas), -1)

    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        raise TypeError("a plain loss has no outputs")


class PlainLoss(FormulaObjective):
    """R is half the trace of the loss's Hessian in eta, which is exact for a squared loss."""

    def __init__(self, cell: Cell, model: Weights) -> None:
        super().__init__(cell, model)
        self._given = load_code(model.settings.loss or "", _KEY)
        with blamed_on(_KEY):
            shape = self.loss(model.initial_weights()[None, :1]).shape
        if shape != (1, 1):
            raise ScenarioError(f"must give one number, not {tuple(shape[2:])}.", _KEY)

    @property
    def working_values(self) -> int:
        return 16 * self.model.size * self.model.width

    def least_loss(self, replica: int = 0) -> None:
        return None

    def value(self, weights: Tensor, eta: Tensor) -> Tensor:
        return vmap(vmap(self._function))(weights, eta[:, :, 0].expand(*weights.shape[:2], -1))

    def energies(self, weights: Tensor) -> Tensor:
        silence = weights.new_zeros(self.model.width)
        curvature = jacrev(grad(self._function, argnums=1), argnums=1)
        return vmap(vmap(lambda own: curvature(own, silence).diagonal() / 2))(weights)

    def _function(self, weights: Tensor, eta: Tensor) -> Tensor:
        # Copies, so that a loss which writes into its arguments cannot change the run.
        arguments = weights.clone(), eta.clone()
        with _Matching(weights.dtype, weights.device):
            return self._given(*arguments)


class _Matching(TorchFunctionMode):
    """Brings every tensor that a loss makes or closes over to the run's precision and device.

    Each tensor is converted once, and the copy then stands for it. Otherwise a write in place
    would go into a copy that the next operation no longer sees.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        # With the originals, so that their ids are not used again.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = {name: self._matched(each) for name, each in (options or {}).items()}
        return self._matched(function(*self._matched(arguments), **options))

    def _matched(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._matched, value))
        if not isinstance(value, Tensor):
            return value
        dtype = self._dtype if value.is_floating_point() else value.dtype
        if (value.dtype, value.device) == (dtype, self._device):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.to(self._device, dtype)
        return self._copies[id(value)][1]
