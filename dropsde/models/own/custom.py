"""A user's feature map, under a linear readout."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.models.network.model import Network, NetworkObjective
from dropsde.models.own.plain_loss import PlainLoss, Weights
from dropsde.models.own.settings import Custom
from dropsde.models.own.wrapper import TRIAL_EXAMPLES, Wrapper
from dropsde.noise.stream import Replicas
from dropsde.objectives.base import Objective
from dropsde.objectives.model import Tensors
from dropsde.objectives.own_code import load_code
from dropsde.objectives.places import UNITS, Place
from dropsde.objectives.sample import Sample, Shape
from dropsde.objectives.sites import Pass
from dropsde.scenario import Cell
from dropsde.scenario.objects import copy_of

_KEY = "model.features"


class FeatureMap(Network):
    """A module is used as it is. A function of the width makes a fresh one for each replica."""

    settings: Custom
    is_replayable = False

    def __init__(self, settings: Custom, replicas: Replicas, shape: Shape) -> None:
        super().__init__(settings, replicas, shape)
        given = load_code(settings.features or "", _KEY)
        is_module = isinstance(given, nn.Module)

        def make() -> nn.Module:
            return copy_of(given) if is_module else given(self.width)

        self._wrapper = Wrapper(make, _KEY, replicas, shape, False, is_module, "features.")
        try:
            self._refuse_what_breaks_the_theory()
        except ScenarioError as error:
            # Whole numbers are counts to most layers, but an embedding needs them as indices.
            if not (shape.integer_inputs and error.__cause__):
                raise
            self._wrapper = replace(self._wrapper, takes_integers=True)
            self.takes_integers = True
            self._refuse_what_breaks_the_theory()

    def make_features(self) -> nn.Module:
        return self._wrapper.template

    @cached_property
    def places(self) -> list[Place]:
        ends = Place(UNITS, (self.width,)), Place("readout", (self.shape.outputs,))
        return [*self._wrapper.trial.places, *ends]

    def initial_weights(self) -> Tensor:
        weights = super().initial_weights()
        for own, made in zip(weights, self._wrapper.initial, strict=True):
            for name, values in self.unpack(own).items():
                values.copy_(made.get(name, values))
        return weights

    def initial_buffers(self) -> Tensors:
        return {}

    def frozen(self, replica: int) -> Tensors:
        initial = self._wrapper.initial[replica]
        return {name: each for name, each in initial.items() if name not in self.layout}

    def features(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        return self._wrapper(self._wrapper.template, tensors, inputs, visit)

    def module(self, tensors: Tensors) -> nn.Module:
        network = copy_of(self.architecture)
        network[1].to_empty(device=self.replicas.device).to(self.replicas.dtype)
        network.load_state_dict(tensors, strict=False)
        return network

    def _refuse_what_breaks_the_theory(self) -> None:
        trial, wanted = self._wrapper.trial, (TRIAL_EXAMPLES, self.width)
        is_tensor = torch.is_tensor(trial.outputs)
        given = tuple(trial.outputs.shape) if is_tensor else type(trial.outputs).__name__
        if given != wanted:
            problem = (
                f"gives {given} for {wanted[0]} examples, where model.width asks for {wanted}."
            )
        elif trial.is_random:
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


def objective(cell: Cell, replicas: Replicas, data: Sample | None) -> Objective:
    assert isinstance(cell.model, Custom)
    if data is None:
        return PlainLoss(cell, Weights(cell.model, replicas))
    return NetworkObjective(cell, FeatureMap(cell.model, replicas, data.shape), data)
