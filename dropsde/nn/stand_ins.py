"""The classes that a module's parts take on when its dropouts are replaced.

Each part stays the same object, and its new class derives from its old one. So references, hooks
and `isinstance` go on working. Unlike a pair of hooks, a `forward` of our own also covers a direct
call of `forward`, and tidies up after Ctrl-C.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from dropsde.errors import InputError
from dropsde.nn.dropouts import Dropout, Interception, function_of, is_checkpointed, scaled
from dropsde.nn.layer import NoiseLayer
from dropsde.nn.operators import UNCOUNTED
from dropsde.nn.position import Position
from dropsde.scenario.noise import Noise

FUNCTION_NOISE = "dropout_noise"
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

    def __init__(self, noise: Noise, position: Position) -> None:
        nn.Module.__init__(self)
        self.set_up(noise, None, position)
        # What the user has been told of.
        self.known: set[str] = set()

    def forward(self, inputs: Tensor) -> Tensor:
        """Do nothing, for a module that calls all its children in turn."""
        return inputs


@dataclass
class Watch:
    """A module's path and its `FunctionNoise`, which would be its child if it held that itself."""

    path: str
    noise: FunctionNoise | None


class Scope(Interception):
    """One call of a module. It numbers the dropouts that this call reaches by itself.

    The numbers begin again in every call, so that recomputing any module gives the same masks.
    """

    def __init__(self, watch: Watch, is_attention: bool) -> None:
        super().__init__()
        self.path, self.noise, self.is_attention = watch.path, watch.noise, is_attention
        self.functions = 0
        self.states: list[Tensor] = []

    def factor(self, dropout: Dropout) -> Tensor | None:
        if not dropout.acts or self.noise is None:
            return None
        self.functions += 1
        if not torch.compiler.is_compiling():
            self._refuse_if_checkpointed()
            if not (self.noise.quiet or self.is_attention) and self._is_news(self.path):
                print(f"Replaced the dropout that {self.path} calls as a function.")
        return self.noise.factor(dropout, self.path, self.functions - 1)

    def other(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        if function is torch.ops.dropsde.factor.default and arguments[-1] == UNCOUNTED:
            earlier = len([each for each in self.states if each is arguments[1]])
            self.states.append(arguments[1])
            if earlier and not torch.compiler.is_compiling():
                self._refuse_if_checkpointed()
            return function(*arguments[:-1], earlier)
        if torch.compiler.is_compiling():
            # Within a mode, the compiler cannot trace this one method.
            function = torch.unflatten if function is Tensor.unflatten else function
        elif function in _MASK_MAKERS:
            self._name_what_is_left(function)
        return function(*arguments, **options)

    def _name_what_is_left(self, function: Callable[..., Any]) -> None:
        if self._is_news(f"{function.__name__}()"):
            problem = f"{self.path} calls {function.__name__}. If that is a dropout,"
            warnings.warn(f"{problem} it has not been replaced.", stacklevel=2)

    def _is_news(self, subject: str) -> bool:
        if self.noise is None or subject in self.noise.known:
            return False
        self.noise.known.add(subject)
        return True

    def _refuse_if_checkpointed(self) -> None:
        if is_checkpointed(since=_within.__code__):
            raise InputError(
                f"{self.path} checkpoints a part of its forward pass with a dropout that could not "
                "be recognized when it is recomputed. Checkpoint a whole module, or give that "
                "part an nn.Dropout of its own."
            )


def _within(module: Any, forward: Callable[..., Any], arguments: Any, options: Any) -> Any:
    with Scope(module.dropout_watch, isinstance(module, nn.MultiheadAttention)):
        return forward(module, *arguments, **options)


class StandIn:
    """The base of the classes that are made here. `original` is the class that one replaces."""

    original: type[nn.Module]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self.original,), self.__getstate__()


class ReplacedDropout(NoiseLayer):
    steps_at_each_call = False
    function: Any
    inplace: bool

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training or not inputs.numel():
            return inputs
        factor = self.factor(Dropout.of(self.function, inputs, 0.0, True))
        return scaled(inputs, factor, self.inplace)


def stand_in(part: Any) -> Any:
    """Give a dropout layer, or a module that is to be watched, its new class, and return it."""
    if not isinstance(part, StandIn):
        original: type = type(part)
        part.__class__ = _class_for(original)
    return part


@cache
def _class_for(original: type[nn.Module]) -> Any:
    if function := function_of(original):
        members = {"original": original, "function": staticmethod(function)}
        return type(f"Replaced{original.__name__}", (StandIn, ReplacedDropout, original), members)
    unwatched = original.forward

    @wraps(unwatched)
    def forward(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        if not self.training:
            return unwatched(self, *arguments, **options)
        return _within(self, unwatched, arguments, options)

    # Under the same names, since libraries look models up by them.
    members = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    members |= {"original": original, "forward": forward}
    return type(original.__name__, (StandIn, original), members)


def _blank(original: Any) -> nn.Module:
    return object.__new__(_class_for(original))
