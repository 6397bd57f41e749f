"""Running a user's torch module on tensors that it does not hold, with noise inside it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.noise.stream import Purpose, Replicas, Stream
from dropsde.objectives.model import Tensors
from dropsde.objectives.own_code import blamed_on
from dropsde.objectives.places import Place
from dropsde.objectives.sample import Shape
from dropsde.objectives.sites import Pass
from dropsde.scenario.objects import copy_of
from dropsde.theory.torch_settings import borrowed_generator

TRIAL_EXAMPLES = 4


@dataclass(frozen=True)
class Trial:
    """What a few forward passes on made-up inputs show about a module."""

    outputs: Any
    places: list[Place]
    is_random: bool
    mixes_examples: bool


@dataclass
class Wrapper:
    """`make` returns a new module, and may draw from torch's generator.

    `key` is the setting that faults are blamed on, and `prefix` goes before all names.
    """

    make: Callable[[], nn.Module]
    key: str
    replicas: Replicas
    shape: Shape
    takes_integers: bool
    # Whether every replica starts from the same weights, and not from its own seed.
    same_for_all: bool
    prefix: str = ""
    # What the trial passes run within.
    quiet: Callable[[], AbstractContextManager[Any]] = nullcontext

    def build(self, position: int = 0) -> nn.Module:
        """Make the module of the replica at that position."""
        number = 0 if self.same_for_all else self.replicas.numbers[position]
        seed = int(Stream(self.replicas.seed, Purpose.INIT, number).uniform(1)[0] * 2**32)
        with blamed_on(self.key), borrowed_generator():
            torch.default_generator.manual_seed(seed)
            if not isinstance(module := self.make(), nn.Module):
                problem = f"gives {type(module).__name__}. Give a torch module, or return one."
                raise ScenarioError(problem, self.key)
            module.to(self.replicas.dtype)
            for layer in module.modules():
                if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                    layer.sparse = False  # The flat weights take only dense gradients.
            if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
                _materialize(module, self.trial_inputs.cpu())
            return module.to(self.replicas.device)

    @cached_property
    def template(self) -> nn.Module:
        return self.build()

    @cached_property
    def initial(self) -> list[Tensors]:
        """Each replica's parameters and buffers, by name."""
        modules = (
            self.template if self.same_for_all or not position else self.build(position)
            for position in range(len(self.replicas))
        )
        initial = [
            {
                self.prefix + name: each.detach()
                for name, each in (*module.named_parameters(), *module.named_buffers())
            }
            for module in modules
        ]
        if len({tuple((name, each.shape) for name, each in own.items()) for own in initial}) > 1:
            problem = "builds modules of different shapes. Make it always build the same one."
            raise ScenarioError(problem, self.key)
        return initial

    def __call__(self, module: nn.Module, tensors: Tensors, inputs: Tensor, visit: Pass) -> Any:
        """Run `module`, which is the template or a copy of it, for one path."""
        given = {
            name.removeprefix(self.prefix): each
            for name, each in tensors.items()
            if name.startswith(self.prefix)
        }
        used = dict(given)
        with ExitStack() as hooks:
            for place in visit.noise.keys() & self._paths.keys():
                layer = module.get_submodule(self._paths[place])
                hooks.enter_context(layer.register_forward_hook(partial(_disturb, visit, place)))
            # A copy, because a module may write into its inputs.
            outputs = torch.func.functional_call(
                module, used, inputs.clone(), tie_weights=self._ties
            )
            for name, each in used.items():
                if each is not given[name]:  # The module has assigned a new value to a buffer.
                    given[name].copy_(each.detach())
        return outputs

    @cached_property
    def trial(self) -> Trial:
        module, inputs = copy_of(self.template), self.trial_inputs
        devices = [self.replicas.device] if self.replicas.device.type == "cuda" else []
        with torch.no_grad(), blamed_on(self.key), borrowed_generator(devices):
            before = torch.get_rng_state()
            outputs, seen = self._watch(copy_of(module), inputs)
            again = self._watch(copy_of(module), inputs)[0]
            fewer, seen_of_fewer = self._watch(module, inputs[:2])
            draws = not torch.equal(torch.get_rng_state(), before)
        places = [_place(name, calls, seen_of_fewer.get(name, [])) for name, calls in seen.items()]
        if not (torch.is_tensor(outputs) and outputs.shape[:1] == (TRIAL_EXAMPLES,)):
            return Trial(outputs, places, draws, False)
        differs = not torch.allclose(outputs, again, rtol=0, atol=0, equal_nan=True)
        return Trial(outputs, places, draws or differs, _differ(outputs[:2], fewer))

    @torch.no_grad()
    def mixes_in_eval_mode(self) -> bool:
        parts = self.trial_inputs, self.trial_inputs[:2]
        outputs, fewer = (self._watch(copy_of(self.template).eval(), each)[0] for each in parts)
        return _differ(outputs[:2], fewer)

    @torch.no_grad()
    def takes_lone_examples(self) -> bool:
        try:
            with self.quiet():
                copy_of(self.template)(self.trial_inputs[:1].clone())
        except ValueError:
            return False
        return True

    def _watch(self, module: nn.Module, inputs: Tensor) -> tuple[Any, dict[str, list[Any]]]:
        """Run the module, and list what each submodule returns."""
        seen: dict[str, list[Any]] = {}
        for place, path in self._paths.items():
            module.get_submodule(path).register_forward_hook(
                lambda layer, given, out, place=place: seen.setdefault(place, []).append(out)
            )
        with self.quiet():
            outputs = module(inputs.clone())
        return getattr(outputs, "logits", outputs), seen

    @cached_property
    def _ties(self) -> bool:
        """Whether a tensor has two names. Searching for those takes a tenth of a small step."""
        named = self.template.named_parameters, self.template.named_buffers
        tensors = [id(each) for listing in named for _, each in listing(remove_duplicate=False)]
        return len(set(tensors)) < len(tensors)

    @cached_property
    def _paths(self) -> dict[str, str]:
        """The submodules' paths, by the names of their places."""
        paths = (path for path, _ in self.template.named_modules() if path or self.prefix)
        return {(self.prefix + path).removesuffix("."): path for path in paths}

    @cached_property
    def trial_inputs(self) -> Tensor:
        shape = torch.Size((TRIAL_EXAMPLES, *self.shape.inputs))
        values = self.replicas.tensor(Stream(0, Purpose.PROBE).uniform(shape.numel())).view(shape)
        return values.round().long() if self.takes_integers else values


def _differ(first: Tensor, second: Tensor) -> bool:
    alike = first.shape == second.shape and torch.allclose(first, second, 1e-3, 1e-4, True)
    return not alike


def _disturb(visit: Pass, place: str, layer: nn.Module, given: Any, output: Tensor) -> Tensor:
    return visit(place, output)


@torch.no_grad()
def _materialize(module: nn.Module, inputs: Tensor) -> None:
    """Let lazy layers make their weights, in eval mode so that no statistic is updated."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()(inputs.clone())
    for layer, training in modes.items():
        layer.training = training


def _place(name: str, calls: list[Any], calls_with_two: list[Any]) -> Place:
    remedy = "so it can take no noise. Name another submodule."
    if len(calls) > 1 or len(calls_with_two) != 1:
        return Place(name, (), objection=f"is not called exactly once in a pass, {remedy}")
    if not (torch.is_tensor(calls[0]) and calls[0].is_floating_point()):
        return Place(name, (), objection=f"does not return one tensor of floats, {remedy}")
    shape = tuple(calls[0].shape[1:])
    if (calls[0].shape, calls_with_two[0].shape) != ((TRIAL_EXAMPLES, *shape), (2, *shape)):
        return Place(name, (), objection=f"does not return the examples first, {remedy}")
    return Place(name, shape)
