"""A user's plain function loss(w, eta)."""

from torch import Tensor
from torch.func import grad, jacrev, vmap

from dropsde.errors import ScenarioError
from dropsde.models.own.settings import Custom
from dropsde.objectives.formula import FormulaObjective
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.own_code import MatchPrecision, blamed_on, load_code
from dropsde.objectives.sites import Pass
from dropsde.scenario import Cell

_KEY = "model.loss"


class Weights(Model):
    """A plain loss has weights and units, and nothing else of a model."""

    settings: Custom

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

    def value(self, weights: Tensor, eta: Tensor) -> Tensor:
        return vmap(vmap(self._function))(weights, eta[:, :, 0].expand(*weights.shape[:2], -1))

    def energies(self, weights: Tensor) -> Tensor:
        silence = weights.new_zeros(self.model.width)
        curvature = jacrev(grad(self._function, argnums=1), argnums=1)
        return vmap(vmap(lambda own: curvature(own, silence).diagonal() / 2))(weights)

    def _function(self, weights: Tensor, eta: Tensor) -> Tensor:
        # Copies, so that a loss which writes into its arguments cannot change the run.
        arguments = weights.clone(), eta.clone()
        with MatchPrecision(weights.dtype, weights.device):
            return self._given(*arguments)
