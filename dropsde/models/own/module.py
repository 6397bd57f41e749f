"""A user's whole torch module, with its buffers, and with nothing added to it."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.models.own.settings import Module
from dropsde.models.own.wrapper import TRIAL_EXAMPLES, Wrapper
from dropsde.noise.layer import NoiseLayer
from dropsde.noise.stream import Replicas
from dropsde.objectives.examples import ExampleObjective
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.own_code import load_code
from dropsde.objectives.places import Place
from dropsde.objectives.sample import Sample, Shape
from dropsde.objectives.sites import Pass
from dropsde.scenario import Cell
from dropsde.scenario.objects import copy_of

_KEY = "model.module"
_DROPOUTS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)


class WholeModule(Model):
    """It is trained in training mode, without its own dropouts, and measured in eval mode."""

    settings: Module
    stacks_paths = False
    is_replayable = False

    def __init__(self, settings: Module, replicas: Replicas, shape: Shape) -> None:
        super().__init__(settings, replicas)
        given = load_code(settings.module, _KEY)
        is_module = isinstance(given, nn.Module)

        def make() -> nn.Module:
            module = copy_of(given) if is_module else given()
            if isinstance(module, nn.Module) and (dropouts := _prepare_for_training(module)):
                self.remark = f"its own dropout is switched off, in {dropouts} of its layers"
            return module

        self.takes_integers = shape.integer_inputs
        self._wrapper = Wrapper(make, _KEY, replicas, shape, shape.integer_inputs, is_module)
        self._refuse_what_cannot_be_trained()
        trial, buffers = self._wrapper.trial, list(self._wrapper.template.buffers())
        self.output_shape = tuple(trial.outputs.shape[1:]) or (1,)
        # A module with buffers may keep statistics of the whole batch.
        self.mixes_examples = trial.mixes_examples or bool(buffers)
        self.chunk = None if trial.mixes_examples and self._wrapper.mixes_in_eval_mode() else 256

    @cached_property
    def layout(self) -> dict[str, tuple[int, ...]]:
        tensors = self._wrapper.template.named_parameters()
        return {name: tuple(each.shape) for name, each in tensors if each.requires_grad}

    @property
    def places(self) -> list[Place]:
        return self._wrapper.trial.places

    @property
    def width(self) -> int:
        return 0

    @property
    def takes_lone_examples(self) -> bool:
        return not self._wrapper.trial.mixes_examples or self._wrapper.takes_lone_examples()

    def initial_weights(self) -> Tensor:
        initial = self._wrapper.initial
        return torch.stack([torch.cat([own[k].flatten() for k in self.layout]) for own in initial])

    def initial_buffers(self) -> Tensors:
        return self._initial_buffers

    def frozen(self, replica: int) -> Tensors:
        changing = self.layout.keys() | self._initial_buffers.keys()
        initial = self._wrapper.initial[replica]
        return {name: each for name, each in initial.items() if name not in changing}

    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        module = self._wrapper.template if visit.training else self._in_eval_mode
        outputs = self._wrapper(module, tensors, inputs, visit)
        return getattr(outputs, "logits", outputs).reshape(-1, *self.output_shape)

    def constrained(self, weights: Tensor) -> list[Tensor]:
        return [each.flatten(3) for each in self.unpack(weights).values() if each.dim() > 3]

    def module(self, tensors: Tensors) -> nn.Module:
        module = self._wrapper.build()
        own = dict((*module.named_parameters(), *module.named_buffers()))
        for name, values in tensors.items():
            own[name].detach().copy_(values)
        return module

    @cached_property
    def _initial_buffers(self) -> Tensors:
        names, initial = dict(self._wrapper.template.named_buffers()), self._wrapper.initial
        return {name: torch.stack([own[name] for own in initial]) for name in names}

    @cached_property
    def _in_eval_mode(self) -> nn.Module:
        template = self._wrapper.template
        return copy_of(template, (*template.parameters(), *template.buffers())).eval()

    def _refuse_what_cannot_be_trained(self) -> None:
        try:
            trial = self._wrapper.trial
        except ScenarioError as error:
            if not (self.takes_integers and error.__cause__):
                raise
            hint = "Its inputs are integers, as in the data; for floats, convert the data."
            raise ScenarioError(f"{error.problem} {hint}", _KEY) from error.__cause__
        outputs = trial.outputs
        if not (torch.is_tensor(outputs) and outputs.shape[:1] == (TRIAL_EXAMPLES,)):
            given = tuple(outputs.shape) if torch.is_tensor(outputs) else type(outputs).__name__
            problem = (
                f"gives {given} for {TRIAL_EXAMPLES} examples. Return a tensor with the examples "
                "first, or an object with such `.logits`."
            )
        elif trial.is_random:
            problem = (
                "draws random numbers outside torch's dropout layers, as F.dropout does, and a "
                "run could not repeat them. Use nn.Dropout, or remove the randomness."
            )
        elif not self.layout:
            problem = "has no parameters to train. Let some require a gradient."
        else:
            return
        raise ScenarioError(f"the module {problem}", _KEY)


class ModuleObjective(ExampleObjective):
    model: WholeModule

    def __init__(self, cell: Cell, model: WholeModule, sample: Sample) -> None:
        super().__init__(cell, model, sample)
        given, shape = model.output_shape, sample.shape
        if shape.classes is None:
            fits, wanted = math.prod(given) == shape.outputs, f"{shape.outputs} values"
        else:
            fits = given[:-1] == shape.classes and given[-1] >= max(2, shape.outputs)
            wanted = f"the shape {(*shape.classes, max(2, shape.outputs))}, or more classes"
        if not fits:
            problem = f"gives the shape {given} for each example, where the targets need {wanted}."
            raise ScenarioError(f"the module {problem} Change one of them.", _KEY)
        if not cell.criterion.classifies:
            # The error is summed over all of an example's outputs.
            model.output_shape = (shape.outputs,)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.model.output_shape


def objective(cell: Cell, replicas: Replicas, data: Sample) -> ModuleObjective:
    assert isinstance(cell.model, Module)
    return ModuleObjective(cell, WholeModule(cell.model, replicas, data.shape), data)


def _prepare_for_training(module: nn.Module) -> int:
    """Switch the module's own dropouts off, so that all noise is the scenario's, and count them."""
    # Single layers that were put in eval mode stay so, as a frozen batch norm should.
    if not module.training:
        module.train()
    count = 0
    for layer in module.modules():
        if isinstance(layer, _DROPOUTS) and layer.p:
            layer.p = 0.0
        elif isinstance(layer, nn.MultiheadAttention | nn.RNNBase) and layer.dropout:
            layer.dropout = 0.0
        elif isinstance(layer, NoiseLayer):
            layer.eval()
        else:
            continue
        count += 1
    return count
