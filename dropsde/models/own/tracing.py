"""Recording the operations of a stacked step once, so that later steps spend less in Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dropsde.objectives.own_code import is_out_of_memory
from dropsde.objectives.pieces import Piece
from dropsde.runtime.torch_settings import borrowed_generator

Step = Callable[[Piece, Tensor | None], Any]


class TracedStep:
    """Calls a function of a piece and a variance by replaying a trace of its torch operations.

    There is one trace for each set of shapes. A function that cannot be traced is called as it is.
    """

    def __init__(self, function: Step) -> None:
        self._function = function
        self._traced_step: dict[Any, Callable[..., Any] | None] = {}

    @property
    def is_traced(self) -> bool:
        """Whether it has been called, and every call has found a trace."""
        return bool(self._traced_step) and all(self._traced_step.values())

    def __call__(self, piece: Piece, variance: Tensor | None) -> Any:
        # A trace holds views, which are valid only for the strides that it has seen.
        arguments = [piece.inputs, piece.targets, piece.emphasis, variance, *piece.eta]
        arguments = [None if argument is None else argument.contiguous() for argument in arguments]
        shapes = tuple(None if argument is None else argument.shape for argument in arguments)
        tensors = [
            *piece.tensors.values(),
            *(argument for argument in arguments if argument is not None),
        ]
        if shapes not in self._traced_step:
            self._traced_step[shapes] = self._traced(piece, arguments, tensors)
        trace = self._traced_step[shapes]
        return trace(*tensors) if trace else self._function(piece, variance)

    def _traced(
        self, piece: Piece, arguments: list[Any], tensors: list[Tensor]
    ) -> Callable[..., Any] | None:
        """Trace the function on copies of `tensors`. Return None if it cannot be traced."""
        from torch.fx.experimental.proxy_tensor import make_fx  # It takes a second to import.

        def flat(*tensors: Tensor) -> Any:
            rest: Any = iter(tensors)
            named = dict(zip(piece.tensors, rest, strict=False))
            filled: list[Any] = [None if argument is None else next(rest) for argument in arguments]
            inputs, targets, emphasis, variance, *eta = filled
            return self._function(Piece((), named, inputs, targets, eta, 1, emphasis), variance)

        # Tracing runs the step, which must not move the real buffers.
        copies = [
            torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            ).copy_(tensor)
            for tensor in tensors
        ]
        try:
            with borrowed_generator():  # The tracer patches torch, so other runs must wait.
                traced = make_fx(flat)(*copies)
        except Exception as error:  # The step reads a value as a Python number, for one.
            if is_out_of_memory(error):
                raise
            return None
        _simplify(traced.graph)
        traced.recompile()
        return traced.forward


def _simplify(graph: Any) -> None:
    """Remove the operations that only served autograd, and those whose results nothing uses."""
    aten = torch.ops.aten
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    graph.eliminate_dead_code(lambda node: node.is_impure() or "batch_norm" in str(node.target))
