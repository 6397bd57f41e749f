"""`kind: module`: a user's whole torch module, with its buffers and with nothing added to it."""

import inspect
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.models.own.building import Builder, trial_results_for
from dropsde.models.own.dropouts import KEY
from dropsde.models.own.objective import UserObjective
from dropsde.models.own.path import as_real
from dropsde.models.own.pool import ModulePool
from dropsde.models.own.settings import Module
from dropsde.noise.stream import Replicas
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.own_code import load_code
from dropsde.objectives.places import Place
from dropsde.objectives.sample import Sample
from dropsde.objectives.sites import Pass
from dropsde.scenario import Cell
from dropsde.scenario.objects import copy_of, is_object, object_called


class UserModel(Model):
    """A model that runs a user's torch modules: a whole module, or a feature map."""

    modules: ModulePool

    @property
    def takes_integers(self) -> bool:  # type: ignore[override]
        return self.modules.builder.takes_integers

    @property
    def values_per_example(self) -> int:
        return self.modules.trial.values_per_example


class WholeModule(UserModel):
    """A torch module that maps the inputs to the outputs by itself.

    It is trained in training mode and measured in eval mode. It has no units, and its places are
    its dropouts and submodules.
    """

    is_sequence = False

    def __init__(
        self,
        cell: Cell,
        source: nn.Module | Callable[[], nn.Module],
        replicas: Replicas,
        data: Sample,
    ) -> None:
        super().__init__(cell.model, replicas)
        self.modules = ModulePool(
            Builder(source, KEY, replicas, data, trial_results_for(cell, replicas))
        )
        self._criterion, self._shape = cell.criterion, data.shape

    @cached_property
    def layout(self) -> dict[str, tuple[int, ...]]:
        if not (trained := self.modules.untrained().trained):
            problem = "the module has no parameters to train. Let some require a gradient."
            raise ScenarioError(problem, KEY)
        return {name: tuple(as_real(tensor).shape) for name, tensor in trained.items()}

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        """The shape in which the criterion gets one example's outputs."""
        returned, shape = self.modules.trial.output_shape, self._shape
        if self._criterion.code:
            return returned
        if shape.classes is None:
            fits, wanted = math.prod(returned) == shape.outputs, f"{shape.outputs} values"
        else:
            fits = returned[:-1] == shape.classes and (returned or (1,))[-1] >= max(
                2, shape.outputs
            )
            wanted = f"the shape {(*shape.classes, max(2, shape.outputs))}, or more classes"
            wanted += ". Classes count from 0"
        if not fits:
            problem = (
                f"gives the shape {returned} for each example, where the targets need {wanted}."
            )
            raise ScenarioError(f"the module {problem} Change one of them.", KEY)
        # The squared error is summed over all of an example's outputs.
        return returned if self._criterion.classifies else (shape.outputs,)

    @property
    def places(self) -> list[Place]:
        return self.modules.trial.places

    @property
    def width(self) -> int:
        return 0

    @property
    def mixes_examples(self) -> bool:  # type: ignore[override]
        # A module with buffers may keep statistics of the whole batch.
        return self.modules.trial.mixes_examples or bool(self.modules.untrained().buffers)

    def initial_weights(self) -> Tensor:
        tensors = self.modules.initial(self.layout).values()
        return torch.cat([tensor.reshape(len(tensor), -1) for tensor in tensors], dim=1)

    def initial_buffers(self) -> Tensors:
        return self._initial_buffers

    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        outputs = self.modules.outputs(tensors, inputs, visit)
        # A module that squeezes its outputs loses the axis of a lone example.
        paths = () if visit.paths else outputs.shape[:2]
        examples = inputs.shape[-1 - len(self._shape.inputs)]
        return outputs.reshape(*paths, examples, *self.output_shape)

    def constrained(self, weights: Tensor) -> list[Tensor]:
        """Return each matrix and filter bank as (cell, replica, unit, incoming weight)."""
        return [tensor.flatten(3) for tensor in self.unpack(weights).values() if tensor.dim() > 3]

    def module(self, tensors: Tensors) -> nn.Module:
        return self.modules.rebuilt(tensors)

    @cached_property
    def _initial_buffers(self) -> Tensors:
        return self.modules.initial(self.modules.untrained().buffers)


class ModuleObjective(UserObjective):
    """The objective of a whole module, whose outputs may have any shape."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.model.output_shape


def objective(cell: Cell, replicas: Replicas, data: Sample) -> ModuleObjective:
    """Build the objective of `kind: module`."""
    assert isinstance(cell.model, Module)
    source, arguments = load_code(cell.model.module, KEY), dict(cell.model.arguments or ())
    if isinstance(source, nn.Module) and arguments:
        problem = "a module that is already built takes none. Give its class, or a function."
        raise ScenarioError(problem, "model.arguments")
    _refuse_words_for_booleans(source, arguments)

    def build() -> nn.Module:
        return source(**_with_objects(arguments))

    model = WholeModule(cell, source if isinstance(source, nn.Module) else build, replicas, data)
    return ModuleObjective(cell, model, data)


def _refuse_words_for_booleans(builder: Any, arguments: dict[str, Any]) -> None:
    """Refuse `no`, `off` or `false` as text for a boolean argument.

    YAML reads the first two as text, and a builder would take any text for true.
    """
    for name, value in arguments.items():
        if isinstance(value, str) and value.lower() in ("no", "off", "false"):
            parameter = inspect.signature(builder).parameters.get(name)
            if parameter and (
                type(parameter.default) is bool or parameter.annotation in (bool, "bool")
            ):
                problem = f"the text '{value}' would count as true. Write false, without quotes."
                raise ScenarioError(problem, f"model.arguments.{name}")


def _with_objects(value: Any) -> Any:
    """Return a copy of a builder's arguments, with each Python object in place of its name."""
    if isinstance(value, dict):
        return {name: _with_objects(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_objects, value))
    return copy_of(object_called(value)) if isinstance(value, str) and is_object(value) else value
