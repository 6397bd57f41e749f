"""Giving a module's own dropouts another noise, in a user's own training loop."""

import warnings
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import nn

from dropsde.errors import InputError
from dropsde.nn.dropouts import function_of, objection_to
from dropsde.nn.layer import NoiseLayer, read_noise, with_p
from dropsde.nn.position import Position
from dropsde.nn.stand_ins import FUNCTION_NOISE, FunctionNoise, StandIn, Watch, stand_in
from dropsde.scenario.noise import Noise

AnyModule = TypeVar("AnyModule", bound=nn.Module)
Parts = dict[str, nn.Module]
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_IN_OPTIMIZER = "dropsde_noise"


def replace_dropout(
    module: AnyModule,
    kind: str,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    dim: int | None = None,
    seed: int | None = None,
    quiet: bool = False,
    **settings: Any,
) -> AnyModule:
    """Give every dropout of a module the noise `kind`, in place, and return the module.

        replace_dropout(model, "telegraph", gamma=0.1, optimizer=optimizer)

    It covers the dropout layers, `F.dropout` and its channel kinds, and the dropout inside
    attention. Each keeps its own variance, unless `p` or `sigma` is given. The noise moves on
    after each step of `optimizer`, or else at each `advance_noise`, and stands still in between.

    Correlated noise has one value for each feature, channel or head; `dim` names another axis.
    What was replaced is printed, unless `quiet`, and what could not be is named in a warning.
    Calling it again changes the settings or the optimizer, and keeps the noise's state.
    """
    noise = read_noise(kind, settings)
    if not isinstance(module, nn.Module):
        raise InputError(f"replace_dropout needs a torch module, not {type(module).__name__}.")
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise InputError("optimizer needs a torch optimizer. For another, call advance_noise.")
    layers, callers, refusals = _survey(module)
    if not (layers or callers):
        remedy = "Add an nn.Dropout where the noise should act."
        raise InputError(" ".join(["The module has no dropout to replace.", *refusals, remedy]))

    origin = Position(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed, 0)
    for path, layer in layers.items():
        _take_over(layer, noise, dim, origin.branch(path))
    functions = _function_noise(callers, noise, origin.branch("")) if callers else None
    if functions:
        functions.noise, functions.dim, functions.quiet = noise, dim, quiet
    for path, caller in callers.items():
        stand_in(caller).dropout_watch = Watch(path, functions)
    uses = [part for _, part in module.named_modules(remove_duplicate=False)]
    if isinstance(module, nn.Sequential) and any(uses.count(each) > 1 for each in layers.values()):
        # Something has to number the calls of a layer that is used twice.
        stand_in(module).dropout_watch = Watch(type(module).__name__, functions)
    replaced = _replaced_in(module)
    # DistributedDataParallel wants buffers where the parameters are.
    device = next((each.device for each in module.parameters() if not each.is_meta), None)
    for layer in replaced.values():
        layer.to(device)
    if optimizer:
        _follow(optimizer, replaced)

    if not quiet:
        print(_summary(noise, dim, layers, callers))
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
    """Undo `replace_dropout`, in place, and return the module."""
    for part in list(module.modules()):
        if isinstance(getattr(part, FUNCTION_NOISE, None), FunctionNoise):
            delattr(part, FUNCTION_NOISE)
        if isinstance(part, StandIn):
            if isinstance(part, NoiseLayer):
                vars(part).update(p=part.p)
                del part.noise_state
            part.__class__ = part.original  # type: ignore[assignment]
    return module


def with_torch_dropouts(module: AnyModule) -> AnyModule:
    """Undo `replace_dropout`, and make each `NoiseLayer` an `nn.Dropout` of the same variance."""
    for part in restore_dropout(module).modules():
        if isinstance(part, NoiseLayer):
            vars(part).update(p=part.p, inplace=False)
            if part.dim != -1:
                vars(part).update(dropsde_dim=part.dim)
            del part.noise_state
            part.__class__ = nn.Dropout  # type: ignore[assignment]
    return module


def _survey(module: nn.Module) -> tuple[Parts, Parts, list[str]]:
    """Return the dropout layers, the parts that may call a dropout function, and what is left."""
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
        elif isinstance(part, nn.MultiheadAttention) or _has_own_forward(part):
            callers[path] = part
    if all(isinstance(part, _CONTAINERS) for part in callers.values()):
        problem = "is a container, which has no room for the state of any F.dropout that it calls"
        return layers, {}, refusals + [f"{path} {problem}." for path in callers]
    return layers, callers, refusals


def _has_own_forward(part: nn.Module) -> bool:
    return not (type(part).forward.__module__ or "").startswith("torch.")


def _take_over(layer: Any, noise: Noise, dim: int | None, start: Position) -> None:
    is_resting = isinstance(layer, NoiseLayer) and layer.noise.law == "zero"
    layer.resting_p = layer.resting_p if is_resting else layer.p
    own = with_p(noise, layer.resting_p) if noise.strength is None else noise
    if not isinstance(layer, NoiseLayer):
        del layer.p
        stand_in(layer).set_up(own, dim, start)
        return
    if layer.steps_at_each_call and not layer.step:
        layer.noise_state.copy_(start.tensor())
    layer.noise, layer.steps_at_each_call = own, False
    layer.dim = layer.dim if dim is None else dim


def _function_noise(callers: Parts, noise: Noise, start: Position) -> FunctionNoise:
    """Find it, or add it to the first caller that would not take a new child for a layer."""
    host = next(part for part in callers.values() if not isinstance(part, _CONTAINERS))
    if not hasattr(host, FUNCTION_NOISE):
        host.add_module(FUNCTION_NOISE, FunctionNoise(noise, start))
    return getattr(host, FUNCTION_NOISE)


def _replaced_in(module: nn.Module) -> dict[str, NoiseLayer]:
    paths: dict[NoiseLayer, str] = {}
    for path, part in module.named_modules():
        # The noise of a part's functions may lie outside that part.
        layer = watch.noise if (watch := vars(part).get("dropout_watch")) else part
        if isinstance(layer, NoiseLayer) and not layer.steps_at_each_call:
            paths.setdefault(layer, path)
    return {path: layer for layer, path in paths.items()}


def _follow(optimizer: torch.optim.Optimizer, layers: dict[str, NoiseLayer]) -> None:
    """Advance the layers after each step, until a later call gives them another driver.

    The optimizer's state dict carries their states too. A library that rebuilds a model from its
    weights, as `from_pretrained` does, would otherwise start the noise again.
    """
    mark = SimpleNamespace()
    for layer in layers.values():
        layer.driver = mark

    def driven() -> dict[str, NoiseLayer]:
        return {path: layer for path, layer in layers.items() if layer.driver is mark}

    def advance(*given: Any) -> None:
        for layer in driven().values():
            layer.advance()

    def save(optimizer: Any, saved: dict[str, Any]) -> None:
        if states := {path: layer.noise_state.clone() for path, layer in driven().items()}:
            saved.setdefault(_IN_OPTIMIZER, []).append(states)

    def load(optimizer: Any, saved: dict[str, Any]) -> None:
        if driven() and saved.get(_IN_OPTIMIZER):
            # One optimizer may drive several modules, whose hooks run in the same order as then.
            states, *saved[_IN_OPTIMIZER] = saved[_IN_OPTIMIZER]
            for path in states.keys() & driven().keys():
                layers[path].noise_state.copy_(states[path])

    optimizer.register_step_post_hook(advance)
    optimizer.register_state_dict_post_hook(save)
    optimizer.register_load_state_dict_pre_hook(load)


def _summary(noise: Noise, dim: int | None, layers: Parts, callers: Parts) -> str:
    attention = [path for path, part in callers.items() if isinstance(part, nn.MultiheadAttention)]
    sentences = []
    if names := [*layers, *attention]:
        sentences.append(f"Replaced by the noise '{noise.kind}': {', '.join(names)}.")
    if len(callers) > len(attention):
        sentences.append("Calls of dropout functions are replaced, and named, as they are met.")
    if noise.correlated and dim is None:
        sentences.append(
            "Plain dropout has a value for each entry of the last axis, or of the second where "
            "there are four or more. For another, as after nn.Conv1d, give dim."
        )
    return " ".join(sentences)
