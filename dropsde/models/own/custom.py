"""`kind: custom`: a user's feature map under a linear readout, or a plain function loss(w, eta)."""

from functools import cached_property, partial

from torch import Tensor, nn
from torch.func import grad, jacrev, vmap

from dropsde.errors import ScenarioError
from dropsde.models.network.model import Network, NetworkObjective
from dropsde.models.own.building import TRIAL_EXAMPLES, Builder, trial_results_for
from dropsde.models.own.module import UserModel
from dropsde.models.own.objective import UserObjective
from dropsde.models.own.path import as_real
from dropsde.models.own.pool import ModulePool
from dropsde.models.own.settings import Custom
from dropsde.nn.dropouts import objection_to
from dropsde.noise.stream import Replicas
from dropsde.objectives.base import Objective
from dropsde.objectives.formula import FormulaObjective
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.own_code import MatchPrecision, blamed_on, load_code
from dropsde.objectives.places import READOUT, UNITS, Place
from dropsde.objectives.sample import Sample
from dropsde.objectives.sites import Pass
from dropsde.scenario import Cell

_FEATURES_KEY = "model.features"
_LOSS_KEY = "model.loss"


class FeatureMap(UserModel, Network):
    """A network whose features come from a user's module, and whose readout is ours.

    The user gives a module, whose weights start every path, or a function of the width that builds
    a new one for each path.
    """

    settings: Custom

    def __init__(self, cell: Cell, replicas: Replicas, data: Sample) -> None:
        super().__init__(cell.model, replicas, data.shape)
        source = load_code(self.settings.features or "", _FEATURES_KEY)
        source = source if isinstance(source, nn.Module) else partial(source, self.width)
        trial_results = trial_results_for(cell, replicas)
        self.modules = ModulePool(
            Builder(source, _FEATURES_KEY, replicas, data, trial_results, is_whole=False)
        )

    @cached_property
    def architecture(self) -> nn.Sequential:
        return self.make_architecture()

    def make_features(self) -> nn.Module:
        return self.modules.untrained().module

    @cached_property
    def layout(self) -> dict[str, tuple[int, ...]]:
        tensors = self.architecture.named_parameters()
        return {
            name: tuple(as_real(tensor).shape) for name, tensor in tensors if tensor.requires_grad
        }

    @cached_property
    def places(self) -> list[Place]:
        self._refuse_what_breaks_the_theory()
        ends = Place(UNITS, (self.width,)), Place(READOUT, (self.shape.outputs,))
        return [*self.modules.trial.places, *ends]

    def initial_weights(self) -> Tensor:
        """Return the module's own initial weights, and a readout drawn as for any network."""
        weights = super().initial_weights()
        for name, values in self.modules.initial(self.modules.untrained().trained).items():
            self.unpack(weights)[name].copy_(values)
        return weights

    def absorbing(self, place: str) -> dict[str, float]:
        """Only the readout is known well enough to take over a factor."""
        return super().absorbing(place) if place in (UNITS, READOUT) else {}

    def initial_buffers(self) -> Tensors:
        return {}

    def features(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        return self.modules.outputs(tensors, inputs, visit)

    def module(self, tensors: Tensors) -> nn.Module:
        network = self.make_architecture()
        network[0] = self.modules.rebuilt(tensors)
        readout = {name: tensors[f"readout.{name}"] for name, _ in network[1].named_parameters()}
        network[1].load_state_dict(readout, assign=True)
        return network

    def _refuse_what_breaks_the_theory(self) -> None:
        """Refuse a feature map of the wrong width, or one under which E L is not L + vR."""
        trial, layers = self.modules.trial, self.make_features().modules()
        drops = any(place.p for place in trial.places)
        if trial.output_shape != (self.width,):
            returned, wanted = (
                (TRIAL_EXAMPLES, *shape) for shape in (trial.output_shape, (self.width,))
            )
            problem = (
                f"gives {returned} for {wanted[0]} examples, where model.width asks for {wanted}."
            )
        elif (
            drops
            or trial.randomness
            or any(layer.training and objection_to(layer) for layer in layers)
        ):
            problem = (
                "is random, as with its own dropout, and that noise is not in vR. Remove it, or "
                "call .eval()."
            )
        elif trial.mixes_examples:
            problem = (
                "mixes examples, as batch norm in training mode does, so the loss is no mean "
                "over them. Call .eval(), or give the whole network as kind: module."
            )
        else:
            return
        raise ScenarioError(f"the module {problem}", _FEATURES_KEY)


class FeatureObjective(UserObjective, NetworkObjective):
    """A network's objective, whose feature map is a user's module."""


class PlainWeights(Model):
    """The model of a plain loss, which has weights and units but no inputs or outputs."""

    settings: Custom

    @property
    def layout(self) -> dict[str, tuple[int, ...]]:
        return {"w": (len(self.settings.init or ()),)}

    def initial_weights(self) -> Tensor:
        return self.replicas.tensor(self.settings.init).expand(len(self.replicas), -1)

    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        raise TypeError("a plain loss has no outputs")


class PlainLoss(FormulaObjective):
    """A user's function loss(w, eta) of one path, mapped over all paths.

    R is half the trace of its Hessian in eta, which is exact for a squared loss.
    """

    def __init__(self, cell: Cell, model: PlainWeights) -> None:
        super().__init__(cell, model)
        self._users_loss = load_code(model.settings.loss or "", _LOSS_KEY)
        with blamed_on(_LOSS_KEY):
            shape = self.loss(model.initial_weights()[None, :1]).shape
        if shape != (1, 1):
            raise ScenarioError(f"must give one number, not {tuple(shape[2:])}.", _LOSS_KEY)

    @property
    def working_values(self) -> int:
        return 16 * self.model.size * self.model.width

    def value(self, weights: Tensor, eta: Tensor) -> Tensor:
        return vmap(vmap(self._function))(weights, eta[:, :, 0].expand(*weights.shape[:2], -1))

    def energies(self, weights: Tensor) -> Tensor:
        """Return half the diagonal of the loss's Hessian in eta, as (cell, replica, unit)."""
        silence = weights.new_full((self.model.width,), self.unit_scale - 1)
        curvature = jacrev(grad(self._function, argnums=1), argnums=1)
        return vmap(vmap(lambda path: curvature(path, silence).diagonal() / 2))(weights)

    def _function(self, weights: Tensor, eta: Tensor) -> Tensor:
        # Copies, so that a loss which writes into its arguments cannot change the run.
        arguments = weights.clone(), eta.clone()
        with MatchPrecision(weights.dtype, weights.device):
            return self._users_loss(*arguments)


def objective(cell: Cell, replicas: Replicas, data: Sample | None) -> Objective:
    """Build the objective of `kind: custom`. Only a feature map has data."""
    assert isinstance(cell.model, Custom)
    if data is None:
        return PlainLoss(cell, PlainWeights(cell.model, replicas))
    return FeatureObjective(cell, FeatureMap(cell, replicas, data), data)
