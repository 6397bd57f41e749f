"""A user's feature map, under a linear readout."""

from functools import cached_property, partial

from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.models.network.model import Network, NetworkObjective
from dropsde.models.own.building import TRIAL_EXAMPLES, Builder, findings_for
from dropsde.models.own.module import UserModel
from dropsde.models.own.modules import Modules
from dropsde.models.own.objective import UserObjective
from dropsde.models.own.path import as_real
from dropsde.models.own.plain_loss import PlainLoss, Weights
from dropsde.models.own.settings import Custom
from dropsde.nn.dropouts import objection_to
from dropsde.noise.stream import Replicas
from dropsde.objectives.base import Objective
from dropsde.objectives.model import Tensors
from dropsde.objectives.own_code import load_code
from dropsde.objectives.places import UNITS, Place
from dropsde.objectives.sample import Sample
from dropsde.objectives.sites import Pass
from dropsde.scenario import Cell

_KEY = "model.features"


class FeatureMap(UserModel, Network):
    """A module is used as it is. A function of the width makes a fresh one for each path."""

    settings: Custom

    def __init__(self, cell: Cell, replicas: Replicas, data: Sample) -> None:
        super().__init__(cell.model, replicas, data.shape)
        given = load_code(self.settings.features or "", _KEY)
        given = given if isinstance(given, nn.Module) else partial(given, self.width)
        findings = findings_for(cell, replicas)
        self.modules = Modules(Builder(given, _KEY, replicas, data, findings, is_whole=False))

    @cached_property
    def architecture(self) -> nn.Sequential:
        return self.make_architecture()

    def make_features(self) -> nn.Module:
        return self.modules.untrained().module

    @cached_property
    def layout(self) -> dict[str, tuple[int, ...]]:
        tensors = self.architecture.named_parameters()
        return {name: tuple(as_real(each).shape) for name, each in tensors if each.requires_grad}

    @cached_property
    def places(self) -> list[Place]:
        self._refuse_what_breaks_the_theory()
        ends = Place(UNITS, (self.width,)), Place("readout", (self.shape.outputs,))
        return [*self.modules.trial.places, *ends]

    def initial_weights(self) -> Tensor:
        weights = super().initial_weights()
        for name, values in self.modules.initial(self.modules.untrained().trained).items():
            self.unpack(weights)[name].copy_(values)
        return weights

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
        trial, layers = self.modules.trial, self.make_features().modules()
        drops = any(place.p for place in trial.places)
        if trial.output_shape != (self.width,):
            given, wanted = (
                (TRIAL_EXAMPLES, *shape) for shape in (trial.output_shape, (self.width,))
            )
            problem = (
                f"gives {given} for {wanted[0]} examples, where model.width asks for {wanted}."
            )
        elif drops or trial.randomness or any(k.training and objection_to(k) for k in layers):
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
        raise ScenarioError(f"the module {problem}", _KEY)


class FeatureObjective(UserObjective, NetworkObjective):
    """A network's objective, whose feature map is a user's module."""


def objective(cell: Cell, replicas: Replicas, data: Sample | None) -> Objective:
    assert isinstance(cell.model, Custom)
    if data is None:
        return PlainLoss(cell, Weights(cell.model, replicas))
    return FeatureObjective(cell, FeatureMap(cell, replicas, data), data)
