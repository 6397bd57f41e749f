"""Catching the calls of torch's dropout functions, so that another noise can take their place."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from dropsde.nn.attention import attend, multi_head_attention
from dropsde.nn.axes import axis_of, note_axes

# Each dropout layer, and the function that it calls.
_LAYERS: dict[type[nn.Module], Callable[..., Tensor]] = {
    nn.Dropout: functional.dropout,
    nn.Dropout1d: functional.dropout1d,
    nn.Dropout2d: functional.dropout2d,
    nn.Dropout3d: functional.dropout3d,
}
_IN_PLACE = torch.dropout_, torch.feature_dropout_
_OF_ENTRIES = functional.dropout, torch.dropout, torch.dropout_
_FUNCTIONS = *_LAYERS.values(), torch.dropout, torch.feature_dropout, *_IN_PLACE
# Each function with a dropout, and the position and the name of its argument p.
ARGUMENT_P: dict[Any, tuple[int, str]] = dict.fromkeys(_FUNCTIONS, (1, "p")) | {
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}


class DropoutCall(NamedTuple):
    """A description of one call of a dropout: its p, and the shape of the mask that it needs."""

    p: float
    # Whether torch would drop anything at a p above 0. In eval mode it would not.
    acts: bool
    # The shape of torch's own mask, which is 1 along the positions of a channel.
    entries: tuple[int, ...]
    # The axis that holds the units, and what they are: features, channels or heads.
    axis: int
    unit: str
    # Its input, or attention's query. A mask takes its precision and device.
    like: Tensor
    # Whether it is a dropout of single entries, which says nothing of the axis of its units.
    is_plain: bool = False

    @classmethod
    def of(
        cls, function: Callable[..., Tensor], inputs: Tensor, p: float, acts: bool
    ) -> "DropoutCall":
        """Describe a call of a dropout function, from the shape of its input alone."""
        shape = tuple(inputs.shape) or (1,)
        if function in _OF_ENTRIES:
            # Images are (example, channel, ...), and attention weights (example, head, ...).
            axis, unit = (1, "channel") if len(shape) > 3 else (len(shape) - 1, "feature")
            return cls(p, acts, shape, axis, unit, inputs, is_plain=True)
        is_one_example = (function is functional.dropout1d and len(shape) != 3) or (
            function is functional.dropout3d and len(shape) != 5
        )
        axis = 0 if is_one_example else 1
        entries = shape[: axis + 1] + (1,) * (len(shape) - axis - 1)
        return cls(p, acts, entries, axis, "channel", inputs)

    def along(self, axis: int) -> "DropoutCall":
        """Return the same call with its units along another axis."""
        axis %= len(self.entries)
        unit = "feature" if axis == len(self.entries) - 1 else "channel"
        return self._replace(axis=axis, unit=unit)

    def found_axis(self) -> int | None:
        """Return the axis of the layer that made a plain dropout's input, if one is known."""
        axis = axis_of(self.like) if self.is_plain else 0
        return axis + len(self.entries) if axis else None

    @property
    def units(self) -> tuple[int, ...]:
        """The shape of a mask with one value for each unit."""
        return tuple([size if k == self.axis else 1 for k, size in enumerate(self.entries)])


class Interception(TorchFunctionMode):
    """A context in which each dropout multiplies by what `factor` returns, and draws nothing.

    A subclass defines `factor`. It sees dropout layers, dropout functions and attention alike.
    """

    # Whether a plain dropout's axis follows the layer that made its input. That takes time.
    finds_axes = False
    # In eval mode, attention is called with a dropout_p of 0. Set this where it means only 0.
    zero_p_acts = False

    def factor(self, dropout: DropoutCall) -> Tensor | None:
        """Return a tensor that broadcasts to the dropout's entries, or None for no noise."""
        raise NotImplementedError

    def other(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        """Call a function of torch that is no dropout."""
        return function(*arguments, **options)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = self.call(function, arguments, options or {})
        if self.finds_axes:
            note_axes(getattr(function, "__name__", ""), arguments, result)
        return result

    def call(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        """Call any function of torch, with `factor` in place of its dropout."""
        if function is functional.scaled_dot_product_attention:
            return self._attention(*arguments, **options)
        if function is functional.multi_head_attention_forward:
            return self._multi_head_attention(arguments, options)
        if function in _FUNCTIONS:
            return self._dropout(function, *arguments, **options)
        return self.other(function, arguments, options)

    def _factor(self, dropout: DropoutCall) -> Tensor | None:
        """Deal with a p of 1 or out of range, and otherwise ask `factor`."""
        if not 0 <= dropout.p <= 1:
            raise ValueError(f"a dropout's p must lie between 0 and 1, not {dropout.p}")
        if dropout.p == 1:  # Dropping everything is not random.
            return dropout.like.new_zeros(1) if dropout.acts else None
        return self.factor(dropout)

    def _dropout(
        self,
        function: Any,
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        train: bool = True,
    ) -> Tensor:
        """Stand in for a dropout function. The arguments have torch's names."""
        dropout = DropoutCall.of(function, input, p, training and train)
        if self.finds_axes and (axis := dropout.found_axis()) is not None:
            dropout = dropout.along(axis)
        factor = self._factor(dropout)
        return input if factor is None else scaled(input, factor, inplace or function in _IN_PLACE)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float | None = None,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        """Stand in for `scaled_dot_product_attention`, whose units are its heads."""
        # With grouped queries, the keys have fewer heads.
        keys = (*key.shape[:-3], 1, 1, 1) if key.dim() > 2 and query.dim() > 2 else (1,)
        scores = (*query.shape[:-1], key.shape[-2])
        entries = tuple(torch.broadcast_shapes(scores, keys))
        axis, unit = (len(entries) - 3, "head") if len(entries) > 3 else (len(entries) - 1, "key")
        acts = dropout_p is not None and (dropout_p > 0 or self.zero_p_acts)
        factor = self._factor(DropoutCall(dropout_p or 0.0, acts, entries, axis, unit, query))
        return attend(query, key, value, factor, attn_mask, is_causal, **options)

    def _multi_head_attention(self, arguments: Any, options: dict[str, Any]) -> Any:
        """Stand in for `multi_head_attention_forward`, whose units are its heads."""
        # torch passes the first thirteen by position, and the others by name.
        query, key, _, _, heads, _, _, bias_k, _, adds_zero, p, *_ = arguments
        fixed = options.get("static_k")
        keys = (len(key) + (bias_k is not None) if fixed is None else fixed.shape[1]) + adds_zero
        entries = (query.shape[1] if query.dim() == 3 else 1, heads, len(query), keys)
        factor = self._factor(
            DropoutCall(p, options.get("training", True), entries, 1, "head", query)
        )
        if factor is None:
            in_eval_mode: Any = options | {"training": False}
            return functional.multi_head_attention_forward(*arguments, **in_eval_mode)
        return multi_head_attention(factor, *arguments, **options)


def is_intercepted() -> bool:
    """Tell whether the caller runs within an `Interception`."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(isinstance(mode, Interception) for mode in modes)


def unintercepted(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a function of torch, whose dropout no enclosing `Interception` is to replace."""
    if not is_intercepted():
        return function(*arguments, **options)
    with torch._C.DisableTorchFunction():
        return function(*arguments, **options)


def scaled(inputs: Tensor, factor: Tensor, in_place: bool) -> Tensor:
    """Multiply by a factor, and keep the inputs' shape and precision."""
    factor = factor.to(inputs.dtype) if inputs.dim() else factor.to(inputs.dtype).squeeze()
    return inputs.mul_(factor) if in_place else inputs * factor


def function_of(layer: type[nn.Module]) -> Callable[..., Tensor] | None:
    """Return the function that a class of layers calls, if it is one of torch's dropouts."""
    return next((_LAYERS[kind] for kind in _LAYERS if layer.forward is kind.forward), None)


def is_checkpointed(since: CodeType) -> bool:
    """Tell whether activation checkpointing lies between the caller and the last run of `since`."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not since:
        if frame.f_code.co_filename == checkpoint.__file__:
            return True
        frame = frame.f_back
    return False


def objection_to(layer: nn.Module) -> str:
    """Say why a layer's dropout cannot be given another noise, if it has such a dropout."""
    if isinstance(layer, nn.AlphaDropout | nn.FeatureAlphaDropout) and layer.p:
        return "is an alpha dropout, which shifts its inputs and does not just scale them"
    if isinstance(layer, nn.RNNBase) and layer.dropout and layer.num_layers > 1:
        return "drops between its layers inside one kernel of torch"
    if isinstance(layer, torch.jit.ScriptModule) and "dropout" in getattr(layer, "code", ""):
        return "is compiled by TorchScript"
    return ""
