"""Giving a module's own dropouts another noise, in a user's own training loop."""

import inspect
import math
import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from dropsde.errors import InputError
from dropsde.nn.dropouts import function_of, objection_to
from dropsde.nn.layer import STATE, NoiseLayer, read_noise, with_p
from dropsde.nn.operators import PATIENCE_ONCE_DRIVEN
from dropsde.nn.state import NO_SEED, NoiseState
from dropsde.nn.subclasses import (
    FunctionNoise,
    Replaced,
    ScopeContext,
    function_noises,
    give_subclass,
    scoped_methods,
)
from dropsde.scenario.noise import Noise

AnyModule = TypeVar("AnyModule", bound=nn.Module)
Parts = dict[str, nn.Module]
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_IN_OPTIMIZER = "dropsde_noise"


def replace_dropout(
    module: AnyModule,
    kind: str,
    *,
    optimizer: Optimizer | None = None,
    dim: int | None = None,
    seed: int | None = None,
    quiet: bool = False,
    **settings: Any,
) -> AnyModule:
    """Give every dropout of a module the noise `kind`, in place, and return the module.

        replace_dropout(model, "telegraph", gamma=0.1, optimizer=optimizer)

    It covers the dropout layers, `F.dropout` and its channel kinds, and the dropout inside
    attention. Each keeps its own variance, unless `p` or `sigma` is given.

    Fresh noise is drawn from torch's generator at each call. Correlated noise moves on after each
    step of `optimizer`, or else at each `advance_noise`, and stands still in between. It has one
    value for each feature, channel or head; `dim` names another axis.

    What was replaced is printed, unless `quiet`, and what could not be is named in a warning.
    Calling it again changes the settings or the optimizer, and keeps the noise's state.
    """
    noise = read_noise(kind, settings, seed)
    if not isinstance(module, nn.Module):
        raise InputError(f"replace_dropout needs a torch module, not {type(module).__name__}.")
    if not isinstance(dim, Integral | None):
        raise InputError(f"dim needs the number of an axis, not {dim!r}.")
    optimizer = None if optimizer is None else _unwrapped(optimizer)
    layers, callers, refusals = _survey(module)
    if not (layers or callers):
        remedy = "Add an nn.Dropout where the noise should act."
        raise InputError(" ".join(["The module has no dropout to replace.", *refusals, remedy]))

    if seed is None and noise.correlated:
        seed = int(torch.randint(2**62, (), device="cpu"))
    functions = _function_noise(callers, noise) if callers else None
    for path, layer in layers.items():
        _take_over(layer, noise, dim)
        _seed_layer(layer, seed, path)
    if functions:
        functions.noise, functions.dim, functions.quiet = noise, dim, quiet
        _seed_layer(functions, seed, "")
    outermost = {} if noise.kind == "bernoulli" and noise.per != "batch" else _outermost(module)
    for path, part in (dict(outermost) | callers).items():
        give_subclass(part).dropout_context = ScopeContext(path, functions)
    replaced = _replaced_in(module)
    # DistributedDataParallel wants buffers where the parameters are.
    device = next((weight.device for weight in module.parameters() if not weight.is_meta), None)
    for layer in replaced.values():
        layer.to(device)
    if optimizer:
        _OptimizerHooks(optimizer, replaced)

    if not quiet:
        print(_summary(noise, layers, callers))
    if refusals:
        warnings.warn(f"Some dropout is not replaced. {' '.join(refusals)}", stacklevel=2)
    return module


def advance_noise(module: nn.Module) -> None:
    """Move the noise of a module's replaced dropouts on by one step."""
    if not (layers := _replaced_in(module)):
        raise InputError("The module has no replaced dropout. Call replace_dropout on it first.")
    for layer in layers.values():
        layer.advance()


def restore_dropout(module: AnyModule) -> AnyModule:
    """Undo `replace_dropout`, in place, and return the module.

    Each dropout gets back its class and its first p, and the state dict loses the noise's entries.
    """
    for part in list(module.modules()):
        if isinstance(part, FunctionNoise):
            part.driver = None
        elif isinstance(part, Replaced | NoiseLayer):
            for name in function_noises(part):
                delattr(part, name)
            vars(part).pop("dropout_context", None)
            if attributes := vars(part).get("before_replacement"):
                part.__dict__ = attributes | {"training": part.training}
            if isinstance(part, Replaced):
                part._buffers.pop(STATE, None)
                part._non_persistent_buffers_set.discard(STATE)
                part.__class__ = part.original  # type: ignore[assignment]
    return module


def with_torch_dropouts(module: AnyModule) -> AnyModule:
    """Undo `replace_dropout`, and make each `NoiseLayer` an `nn.Dropout`, in place.

    Each layer keeps its present variance. A `dim` that it was given stays as `dropsde_dim`.
    """
    layers: list[Any] = [part for part in module.modules() if isinstance(part, NoiseLayer)]
    settings = [(layer.p, layer.dim, layer.inplace) for layer in layers]
    restore_dropout(module)
    for layer, (p, dim, inplace) in zip(layers, settings, strict=True):
        if isinstance(layer, NoiseLayer) and not isinstance(layer, FunctionNoise):
            del layer.noise_state
            layer.__dict__ = {key: vars(layer)[key] for key in vars(nn.Module())}
            layer.__class__ = nn.Dropout  # type: ignore[assignment]
        vars(layer).update(p=p, inplace=inplace, **{} if dim is None else {"dropsde_dim": dim})
    return module


def _survey(module: nn.Module) -> tuple[Parts, Parts, list[str]]:
    """Sort a module's parts into dropout layers and those that may call a dropout function.

    Both are returned by their paths, with a sentence on each dropout that cannot be replaced.
    """
    layers, callers, refusals = {}, {}, []
    for name, part in module.named_modules():
        path = name or type(module).__name__
        if objection := objection_to(part):
            refusals.append(f"{path} {objection}.")
        elif isinstance(part, FunctionNoise | torch.jit.ScriptModule):
            continue
        elif isinstance(part, NoiseLayer) or function_of(type(part)):
            if part.p == 1:
                refusals.append(f"{path} drops everything.")
            else:
                layers[path] = part
        elif isinstance(part, nn.MultiheadAttention) or _has_own_code(type(part)):
            callers[path] = part
    if all(isinstance(part, _CONTAINERS) for part in callers.values()):
        problem = "is a container, which has no room for the state of any F.dropout that it calls"
        return layers, {}, refusals + [f"{path} {problem}." for path in callers]
    return layers, callers, refusals


def _has_own_code(kind: Any) -> bool:
    """Tell whether a class has methods that are not torch's, and may call a dropout function."""
    methods = scoped_methods(kind).values()
    return any(not (method.__module__ or "").startswith("torch.") for method in methods)


def _outermost(part: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the largest parts that can be called and that hold a replaced dropout."""
    if type(part).forward is nn.Module.forward:
        for child_name, child in part.named_children():
            yield from _outermost(child, f"{name}.{child_name}".lstrip("."))
    elif _replaced_in(part) and not isinstance(part, NoiseLayer):
        yield name or type(part).__name__, part


def _take_over(layer: Any, noise: Noise, dim: int | None) -> None:
    """Make a dropout layer a `NoiseLayer` that the optimizer advances, and note how to undo it."""
    vars(layer).setdefault("before_replacement", dict(vars(layer)))
    is_resting = isinstance(layer, NoiseLayer) and layer.noise.is_none
    layer.resting_p = layer.resting_p if is_resting else layer.p
    noise = with_p(noise, layer.resting_p) if noise.strength is None else noise
    if not isinstance(layer, NoiseLayer):
        del layer.p
        give_subclass(layer).set_up(noise, dim, NoiseState())
    layer.noise, layer.steps_at_each_call = noise, False
    layer.dim = layer.dim if dim is None else dim


def _seed_layer(layer: Any, seed: int | None, path: str) -> None:
    """Give a layer's correlated noise its first state, unless it has begun already."""
    state = NoiseState.read(layer.noise_state)
    if layer.is_correlated and seed is not None:
        if state.seed == NO_SEED or state.step < 0:
            layer.noise_state.copy_(NoiseState(seed, 0).branch(path).tensor())
        layer.register_buffer(STATE, layer.noise_state, persistent=True)


def _function_noise(callers: Parts, noise: Noise) -> FunctionNoise:
    """Return the noise that these callers' dropout functions share.

    A new one is added to the first caller that would not take a new child for one of its layers.
    """
    host = next(part for part in callers.values() if not isinstance(part, _CONTAINERS))
    existing = function_noises(host)
    # One that serves more callers belongs to a larger module, whose other parts must keep it.
    functions = next((part for part in existing.values() if part.callers <= len(callers)), None)
    if functions is None:
        functions = FunctionNoise(noise)
        host.add_module(f"dropout_noise{len(existing) or ''}", functions)
    functions.callers = len(callers)
    return functions


def _replaced_in(module: nn.Module) -> dict[str, NoiseLayer]:
    """Return each layer of noise that `replace_dropout` has set up in a module, by its path."""
    paths: dict[NoiseLayer, str] = {}
    for path, part in module.named_modules():
        # The noise of a part's functions may lie outside that part.
        layer = context.noise if (context := vars(part).get("dropout_context")) else part
        if isinstance(layer, NoiseLayer) and not layer.steps_at_each_call:
            paths.setdefault(layer, path)
    return {path: layer for layer, path in paths.items()}


def _unwrapped(optimizer: Any) -> Optimizer:
    """Return the optimizer that takes the steps. Trainers hand out wrappers, which run no hooks."""
    attributes = getattr(optimizer, "__dict__", {})
    if isinstance(optimizer, Optimizer) and "_optimizer_step_post_hooks" in attributes:
        return optimizer
    wrapped = {value for value in attributes.values() if isinstance(value, Optimizer)}
    # A scheduler holds an optimizer too.
    if len(wrapped) != 1 or not hasattr(optimizer, "zero_grad"):
        raise InputError("optimizer needs a torch optimizer. For another, call advance_noise.")
    return _unwrapped(*wrapped)


class _OptimizerHooks:
    """Advances layers after each step of an optimizer, until they are given another.

    The optimizer's state dict carries their states too. A library that rebuilds a model from its
    weights, as `from_pretrained` does, would otherwise start the noise again.
    """

    def __init__(self, optimizer: Optimizer, layers: dict[str, NoiseLayer]) -> None:
        self._layers = layers
        for layer in layers.values():
            layer.driver = self
            layer.set_patience(PATIENCE_ONCE_DRIVEN)
        optimizer.register_step_pre_hook(torch.compiler.disable(self.before_step))
        optimizer.register_step_post_hook(torch.compiler.disable(self.after_step))
        optimizer.register_state_dict_post_hook(self.save)
        optimizer.register_load_state_dict_pre_hook(self.load)

    @property
    def layers(self) -> dict[str, NoiseLayer]:
        """The layers with correlated noise that no other optimizer has taken over since."""
        driven = {
            path: layer for path, layer in self._layers.items() if vars(layer).get("driver") is self
        }
        return {path: layer for path, layer in driven.items() if layer.is_correlated}

    def before_step(self, optimizer: Optimizer, arguments: Any, options: dict[str, Any]) -> None:
        # A closure may be called for any number of trial weights.
        if any(map(callable, [*arguments[1:], *options.values()])):
            for layer in self.layers.values():
                layer.set_patience(math.inf)

    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not (_is_inner_step(optimizer) or _is_empty_step(optimizer)):
            for layer in self.layers.values():
                layer.advance()

    def save(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        if states := {path: layer.noise_state.clone() for path, layer in self.layers.items()}:
            saved.setdefault(_IN_OPTIMIZER, []).append(states)

    def load(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        if (layers := self.layers) and saved.get(_IN_OPTIMIZER):
            # One optimizer may drive several modules, whose hooks run in the same order as then.
            states, *saved[_IN_OPTIMIZER] = saved[_IN_OPTIMIZER]
            for path in states.keys() & layers.keys():
                layers[path].noise_state.copy_(states[path])


def _is_inner_step(optimizer: Optimizer) -> bool:
    """Tell whether a subclass's step has called this one. torch runs the hooks for both."""
    frame, steps = inspect.currentframe(), 0
    while frame:
        if frame.f_code.co_qualname.startswith("Optimizer.profile_hook_step"):
            steps += frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return steps > 1


def _is_empty_step(optimizer: Optimizer) -> bool:
    """Recognize the step with which `torch.distributed.checkpoint` creates an optimizer's state."""
    groups = optimizer.param_groups
    if any(group.get("lr", 1) != 0 for group in groups):
        return False
    return not any(
        weight.grad is not None and weight.grad.any()
        for group in groups
        for weight in group["params"]
    )


def _summary(noise: Noise, layers: Parts, callers: Parts) -> str:
    """Say which dropouts were replaced."""
    attention = [path for path, part in callers.items() if isinstance(part, nn.MultiheadAttention)]
    sentences = []
    if names := [*layers, *attention]:
        sentences.append(f"Replaced by the noise '{noise.kind}': {', '.join(names)}.")
    if len(callers) > len(attention):
        sentences.append("Calls of dropout functions are replaced as they are met.")
    return " ".join(sentences)
