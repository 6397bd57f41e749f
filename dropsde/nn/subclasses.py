"""The classes that a module's parts take on when its dropouts are replaced.

A dropout layer becomes a `NoiseLayer`. A part that may call dropout functions runs within a
`Scope`, which catches them. Each part stays the same object, and its new class derives from its old
one. So references, hooks and `isinstance` go on working. Unlike a pair of hooks, a `forward` of our
own also covers a direct call of `forward`, and tidies up after Ctrl-C.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from dropsde.errors import InputError
from dropsde.nn import operators
from dropsde.nn.axes import note_axes
from dropsde.nn.dropouts import (
    ARGUMENT_P,
    DropoutCall,
    Interception,
    function_of,
    is_checkpointed,
    is_intercepted,
    unintercepted,
)
from dropsde.nn.layer import NoiseLayer
from dropsde.nn.state import NoiseState
from dropsde.scenario.noise import Noise

_DROPOUT_NAMES = {function.__name__ for function in ARGUMENT_P}
# What dropouts that are written by hand, such as stochastic depth, draw their masks with.
_MASK_MAKERS = (
    torch.bernoulli,
    torch.rand,
    torch.rand_like,
    Tensor.bernoulli,
    Tensor.bernoulli_,
    nn.functional.alpha_dropout,
    nn.functional.feature_alpha_dropout,
)


class FunctionNoise(NoiseLayer):
    """Holds the noise of all the dropouts that are calls of a function, and not layers.

    While its `p` is None, each call has the variance that its own argument asks for.
    """

    steps_at_each_call = False
    quiet = False
    # The number of modules whose calls it serves.
    callers = 0

    def __init__(self, noise: Noise) -> None:
        nn.Module.__init__(self)
        self.set_up(noise, None, NoiseState())
        self.reported: set[str] = set()

    def forward(self, inputs: Tensor) -> Tensor:
        """Do nothing, for a module that calls all its submodules in turn."""
        return inputs


@dataclass
class ScopeContext:
    """What each `Scope` of one module needs: the module's name, and the noise of its functions.

    The noise is kept here because torch would make it a child of the module, if that held it
    itself.
    """

    path: str
    noise: FunctionNoise | None
    # The record of `operators.refuse_standstill`.
    last_pass: Tensor = field(default_factory=lambda: torch.tensor([-1, 0, 0], device="cpu"))


class Scope(Interception):
    """The interception of one call of a module, which numbers the dropouts that it reaches itself.

    The numbers begin again in every call, so that recomputing any module gives the same masks. The
    outermost scope sees every function, so it notes axes and checks that the noise moves.
    """

    def __init__(self, module: Any, method: str, is_outermost: bool) -> None:
        super().__init__()
        self.module, self.context, self.is_outermost = module, module.dropout_context, is_outermost
        # A module in eval mode keeps torch's functions, also where one around it is training.
        self.noise = self.context.noise if module.training else None
        self.is_forward = method == "forward"
        self.path = self.context.path if self.is_forward else f"{self.context.path}.{method}"
        self.zero_p_acts = self.noise is not None and self.noise.has_strength
        # The calls of dropout functions so far, and the states of the layers that were called.
        self.functions, self.step = 0, -1
        self.states: list[Tensor] = []
        self.is_checked = not is_outermost

    def call(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        if function in ARGUMENT_P and (self.noise is None or self.noise.is_torch_dropout):
            return self._call_torch_dropout(function, list(arguments), dict(options))
        result = super().call(function, arguments, options)
        if self.is_outermost:
            note_axes(getattr(function, "__name__", ""), arguments, result)
        return result

    def factor(self, dropout: DropoutCall) -> Tensor | None:
        if not dropout.acts or self.noise is None:
            return None
        if not (self.is_forward or torch.compiler.is_compiling()) and self.step != self.noise.step:
            self.functions, self.step = 0, self.noise.step  # A method may hold a training loop.
        self.functions += 1
        if not (dropout.p or self.noise.has_strength):
            return None
        if self.noise.is_correlated:
            self._refuse_if_checkpointed()
            self._refuse_standstill(self.noise.noise_state, self.noise.settings)
        is_quiet = self.noise.quiet or isinstance(self.module, nn.MultiheadAttention)
        if not is_quiet and self._is_first_report(self.path):
            print(f"Replaced the dropout that {self.path} calls as a function.")
        return self.noise.factor(dropout, self.path, self.functions - 1)

    def other(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        """Number the repeated calls of a layer, and warn of masks that are drawn by hand."""
        if function is torch.ops.dropsde.factor.default:
            _, state, settings, *_, call = arguments
            self._refuse_standstill(state, settings)
            if call == operators.UNCOUNTED and self.is_forward:
                if call := len([earlier for earlier in self.states if earlier is state]):
                    self._refuse_if_checkpointed()
                self.states.append(state)
                return function(*arguments[:-1], call)
        elif function is Tensor.unflatten and torch.compiler.is_compiling():
            function = torch.unflatten  # Within a mode, the compiler cannot trace this one method.
        elif function in _MASK_MAKERS and self._is_first_report(f"{function.__name__}()"):
            problem = f"{self.path} calls {function.__name__}. If that is a dropout,"
            warnings.warn(f"{problem} it has not been replaced.", stacklevel=2)
        return function(*arguments, **options)

    def _call_torch_dropout(self, function: Any, arguments: Any, options: Any) -> Any:
        """Call the function as it is, but with the noise's p if that has one."""
        position, name = ARGUMENT_P[function]
        holder, key = (arguments, position) if len(arguments) > position else (options, name)
        has_p = holder is arguments or name in options
        if self.noise and self.noise.has_strength and has_p and holder[key] < 1:
            holder[key] = self.noise.p
        return unintercepted(function, *arguments, **options)

    def _is_first_report(self, subject: str) -> bool:
        """Tell whether a message on this subject is still due, and note it as given."""
        if torch.compiler.is_compiling() or self.noise is None or subject in self.noise.reported:
            return False
        self.noise.reported.add(subject)
        return True

    def _refuse_standstill(self, state: Tensor, settings: Tensor) -> None:
        """Once in a pass, check a few weights for changes while the noise has not moved."""
        if self.is_checked:
            return
        self.is_checked = True
        # Tensors that stand in for parameters, as in `functional_call`, may differ within a step.
        weights = [weight for weight in self.module.parameters() if type(weight) is nn.Parameter]
        weights = [weight for weight in weights if weight.requires_grad] or weights
        sample = [weight.detach() for weight in weights[::-1][:: 1 + len(weights) // 4]]
        trains = torch.is_grad_enabled()
        operators.refuse_standstill(self.context.last_pass, sample, state, settings, trains)

    def _refuse_if_checkpointed(self) -> None:
        """Refuse a numbered dropout in a checkpointed part, whose recomputation would lack the
        scope.
        """
        if not torch.compiler.is_compiling() and is_checkpointed(since=_call_in_scope.__code__):
            raise InputError(
                f"{self.path} checkpoints a part of its forward pass with a dropout that could not "
                "be recognized when it is recomputed. Checkpoint a whole module, or give that "
                "part an nn.Dropout of its own."
            )


def _call_in_scope(module: Any, name: str, method: Any, arguments: Any, options: Any) -> Any:
    """Call a module's method, within a scope if it needs one."""
    context, is_outermost = module.dropout_context, not is_intercepted()
    if context is None:
        needs_scope = False
    elif is_outermost:
        noise = context.noise
        needs_scope = module.training and not (
            noise and noise.is_torch_dropout and not noise.has_strength
        )
    else:
        needs_scope = name == "forward"
    if not needs_scope:
        return method(module, *arguments, **options)
    with Scope(module, name, is_outermost):
        return method(module, *arguments, **options)


class Replaced:
    """The base of the classes that are made here. `original` is the class that one replaces."""

    original: type[nn.Module]
    # A slice of a Sequential has this class too, and no context.
    dropout_context: ScopeContext | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A class may have a `__getstate__` of its own, which knows nothing of what was added.
        added = self.dropout_context, function_noises(self)
        return _blank, (self.original, *added), self.__getstate__()

    def __setstate__(self: Any, state: Any) -> None:
        noises = vars(self).pop("function_noises", {})
        super().__setstate__(state)  # type: ignore[misc]
        self._modules.update(noises)

    def __prepare_scriptable__(self) -> NoReturn:
        raise InputError(
            "TorchScript cannot hold the noise of replace_dropout. "
            "Call dropsde.restore_dropout on the module first."
        )

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """Leave out the `FunctionNoise`, for code that cuts off a model's last child."""
        children = self.original.named_children(self)  # type: ignore[arg-type]
        return (pair for pair in children if not isinstance(pair[1], FunctionNoise))

    def _apply(self, function: Any, *arguments: Any, **options: Any) -> Any:
        """Move the `FunctionNoise` along, although it is not among the children."""
        for noise in function_noises(self).values():
            noise._apply(function)
        return super()._apply(function, *arguments, **options)  # type: ignore[misc]


def function_noises(host: Any) -> dict[str, FunctionNoise]:
    """Return each `FunctionNoise` that a module holds itself, by its name."""
    return {name: part for name, part in host._modules.items() if isinstance(part, FunctionNoise)}


def give_subclass(part: Any) -> Any:
    """Give a dropout layer, or a module that needs scopes, its new class, and return it."""
    if not isinstance(part, Replaced):
        original: type = type(part)
        part.__class__ = _subclass_of(original)
    return part


@cache
def scoped_methods(original: type[nn.Module]) -> dict[str, Callable[..., Any]]:
    """Return a class's `forward`, and the other methods that name a dropout function."""
    members = {name: inspect.getattr_static(original, name) for name in dir(original)}
    return {
        name: method
        for name, method in members.items()
        if inspect.isfunction(method) and not name.startswith("__")
        if method is not nn.Module.forward and (name == "forward" or _names_dropout(method))
    }


@cache
def _names_dropout(function: Any, depth: int = 0) -> bool:
    """Tell whether a function names a dropout, itself or through the helpers that it names."""
    if depth > 2 or not inspect.isfunction(function := inspect.unwrap(function)):
        return False
    inner = filter(inspect.iscode, function.__code__.co_consts)
    names = {name for code in (function.__code__, *inner) for name in code.co_names}
    helpers = filter(inspect.isfunction, map(function.__globals__.get, names))
    return bool(names & _DROPOUT_NAMES) or any(
        _names_dropout(helper, depth + 1) for helper in helpers
    )


@cache
def _subclass_of(original: Any) -> Any:
    """Return the class that a dropout layer, or a module that needs scopes, takes on."""
    # It has the same names, since libraries look models and dropouts up by them.
    members = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    members["original"] = original
    if function := function_of(original):
        members |= {"function": staticmethod(function), "steps_at_each_call": False}
        return type(original.__name__, (Replaced, NoiseLayer, original), members)
    members |= {name: _scoped(name, method) for name, method in scoped_methods(original).items()}
    return type(original.__name__, (Replaced, original), members)


def _scoped(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method, so that it runs within a `Scope` where it needs one."""

    @wraps(method)
    def scoped(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        return _call_in_scope(self, name, method, arguments, options)

    return scoped


def _blank(
    original: Any, context: ScopeContext | None, noises: dict[str, FunctionNoise]
) -> nn.Module:
    """Return an empty module of the replaced class, for a pickle or a copy to fill."""
    module = object.__new__(_subclass_of(original))
    vars(module).update(function_noises=noises, **{"dropout_context": context} if context else {})
    return module
