"""A user's whole torch module, with its buffers, and with nothing added to it."""

import math
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.models.own.dropouts import (
    KEY,
    Layout,
    Masking,
    Silence,
    Survey,
    places_in,
    with_objection,
)
from dropsde.models.own.settings import Module
from dropsde.models.own.wrapper import TRIAL_EXAMPLES, Wrapper
from dropsde.nn.dropouts import objection_to
from dropsde.nn.replacement import with_torch_dropouts
from dropsde.noise.stream import Replicas
from dropsde.objectives.examples import ExampleObjective
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.own_code import blamed_on, load_code
from dropsde.objectives.places import Place, of_dropout
from dropsde.objectives.sample import Sample, Shape
from dropsde.objectives.sites import Pass
from dropsde.scenario import Cell
from dropsde.scenario.model import ModelSettings
from dropsde.scenario.objects import copy_of


class WholeModule(Model):
    """It is trained in training mode and measured in eval mode. Its dropouts are places."""

    stacks_paths = False
    is_replayable = False

    def __init__(
        self,
        settings: ModelSettings,
        given: nn.Module | Callable[[], nn.Module],
        replicas: Replicas,
        shape: Shape,
    ) -> None:
        super().__init__(settings, replicas)
        is_module = isinstance(given, nn.Module)
        self._make = make = partial(copy_of, given) if is_module else given
        left_out: dict[str, str] = {}
        self.takes_integers = shape.integer_inputs
        self._wrapper = Wrapper(
            lambda: _prepared_for_training(make(), left_out),
            KEY,
            replicas,
            shape,
            shape.integer_inputs,
            is_module,
            quiet=Silence,
        )
        self._refuse_what_cannot_be_trained()
        self._find_dropouts(left_out)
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
        return self._wrapper.trial.places + self._dropouts

    @property
    def values_per_example(self) -> int:
        return super().values_per_example + sum(math.prod(each.entries) for each in self._dropouts)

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
        dropouts: AbstractContextManager[Any] = Silence() if self._layouts else nullcontext()
        if not visit.noise.keys().isdisjoint(self._layouts):
            module = module if visit.training else self._with_dropouts
            dropouts = Masking(module, self._layouts, visit, len(inputs))
        with dropouts:
            outputs = self._wrapper(module, tensors, inputs, visit)
        return getattr(outputs, "logits", outputs).reshape(-1, *self.output_shape)

    def constrained(self, weights: Tensor) -> list[Tensor]:
        return [each.flatten(3) for each in self.unpack(weights).values() if each.dim() > 3]

    def module(self, tensors: Tensors) -> nn.Module:
        module = replace(self._wrapper, make=self._make).build()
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
        return self._twin().eval()

    def _twin(self) -> nn.Module:
        template = self._wrapper.template
        return copy_of(template, (*template.parameters(), *template.buffers()))

    def _survey(self, module: nn.Module, examples: int = TRIAL_EXAMPLES) -> Survey:
        with blamed_on(KEY):
            return Survey(copy_of(module), self._wrapper.trial_inputs[:examples])

    def _find_dropouts(self, left_out: dict[str, str]) -> None:
        template, sizes = self._wrapper.template, (TRIAL_EXAMPLES, 2)
        found = list(places_in(self._in_training, self._survey(template, sizes[1]), sizes))
        self._layouts: dict[str, Layout] = {place.name: layout for place, layout in found}
        self._dropouts = [place for place, _ in found]
        if found and not self._find_a_mode_to_measure_in():
            reason = "cannot be measured: eval mode skips a dropout, and changes more than that"
            self._dropouts = [with_objection(place, reason) for place in self._dropouts]
        for path, reason in left_out.items():
            self._dropouts.append(with_objection(Place(of_dropout(path), (), "dropout"), reason))
        if count := len(self._dropouts):
            own = f"{count} dropouts are" if count > 1 else "dropout is"
            self.remark = f"its own {own} off, except for the scenario's noise"

    def _find_a_mode_to_measure_in(self) -> bool:
        """Find a copy that computes as in eval mode, yet calls every dropout as in training."""
        self._with_dropouts, wanted = self._in_eval_mode, list(self._in_training.dropouts)
        if list((plain := self._survey(self._in_eval_mode)).dropouts) == wanted:
            return True
        # A module may skip its dropout with `if self.training`. Running statistics must stay.
        self._with_dropouts = self._twin()
        for part in self._with_dropouts.modules():
            part.training &= next(part.buffers(recurse=False), None) is None
        found = self._survey(self._with_dropouts)
        is_alike = torch.allclose(found.outputs, plain.outputs, equal_nan=True)
        return is_alike and list(found.dropouts) == wanted

    @cached_property
    def _in_training(self) -> Survey:
        return self._survey(self._wrapper.template)

    def _randomness(self, before: dict[str, Any]) -> str:
        """Say where the module draws random numbers, apart from its dropouts, if it does."""
        parts = self._wrapper.template.named_modules()
        scripted = [f"{path or 'it'} {why}" for path, part in parts if (why := objection_to(part))]
        after = _other_generators()
        drawn = [f"it uses {name} generator" for name in before if before[name] != after[name]]
        unknown = ["it gives different outputs for the same inputs"]
        if not (self._wrapper.trial.is_random or drawn):
            return ""
        return (scripted + self._in_training.draws + drawn + unknown)[0]

    def _refuse_what_cannot_be_trained(self) -> None:
        generators = _other_generators()
        try:
            trial = self._wrapper.trial
        except ScenarioError as error:
            if not (self.takes_integers and error.__cause__):
                raise
            hint = "Its inputs are integers, as in the data; for floats, convert the data."
            raise ScenarioError(f"{error.problem} {hint}", KEY) from error.__cause__
        outputs = trial.outputs
        if not (torch.is_tensor(outputs) and outputs.shape[:1] == (TRIAL_EXAMPLES,)):
            given = tuple(outputs.shape) if torch.is_tensor(outputs) else type(outputs).__name__
            problem = (
                f"gives {given} for {TRIAL_EXAMPLES} examples. Return a tensor with the examples "
                "first, or an object with such `.logits`."
            )
        elif cause := self._randomness(generators):
            problem = (
                f"draws random numbers that a run could not repeat: {cause}. Remove that "
                "randomness, or write it with torch's dropout layers or functions."
            )
        elif not self.layout:
            problem = "has no parameters to train. Let some require a gradient."
        else:
            return
        raise ScenarioError(f"the module {problem}", KEY)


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
            wanted += ". Classes count from 0"
        if not fits:
            problem = f"gives the shape {given} for each example, where the targets need {wanted}."
            raise ScenarioError(f"the module {problem} Change one of them.", KEY)
        if not cell.criterion.classifies:
            # The error is summed over all of an example's outputs.
            model.output_shape = (shape.outputs,)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.model.output_shape


def objective(cell: Cell, replicas: Replicas, data: Sample) -> ModuleObjective:
    assert isinstance(cell.model, Module)
    given = load_code(cell.model.module, KEY)
    return ModuleObjective(cell, WholeModule(cell.model, given, replicas, data.shape), data)


def _prepared_for_training(module: Any, left_out: dict[str, str]) -> Any:
    """Leave the module only dropouts that can be caught. Note why any other is switched off."""
    if not isinstance(module, nn.Module):
        return module
    # Single layers that were put in eval mode stay so, as a frozen batch norm should.
    if not module.training:
        module.train()
    with_torch_dropouts(module)
    for path, layer in module.named_modules():
        if (objection := objection_to(layer)) and not isinstance(layer, torch.jit.ScriptModule):
            left_out[path or type(module).__name__] = objection
            setattr(layer, "dropout" if isinstance(layer, nn.RNNBase) else "p", 0.0)
    return module


def _other_generators() -> dict[str, Any]:
    state: Any = np.random.get_state()
    return {"Python's": random.getstate(), "NumPy's": (state[1].tobytes(), *state[2:])}
