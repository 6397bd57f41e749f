"""Recording the operations of a stacked step once, so that later steps spend less in Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dropsde.objectives.own_code import is_out_of_memory
from dropsde.objectives.pieces import Piece
from dropsde.runtime.torch_settings import borrowed_generator

Step = Callable[[Piece, Tensor | None], Any]


class Traces:
    """Stands in for a function of a piece and a variance, with one trace for each set of shapes."""

    def __init__(self, function: Step) -> None:
        self._function = function
        self._traces: dict[Any, Callable[..., Any] | None] = {}

    def __call__(self, piece: Piece, variance: Tensor | None) -> Any:
        # A trace holds views, which are valid only for the strides that it has seen.
        given = [piece.inputs, piece.targets, piece.emphasis, variance, *piece.eta]
        given = [None if each is None else each.contiguous() for each in given]
        shapes = tuple(None if each is None else each.shape for each in given)
        tensors = [*piece.tensors.values(), *(each for each in given if each is not None)]
        if shapes not in self._traces:
            self._traces[shapes] = self._traced(piece, given, tensors)
        trace = self._traces[shapes]
        return trace(*tensors) if trace else self._function(piece, variance)

    def _traced(
        self, piece: Piece, given: list[Any], tensors: list[Tensor]
    ) -> Callable[..., Any] | None:
        from torch.fx.experimental.proxy_tensor import make_fx  # It takes a second to import.

        def flat(*tensors: Tensor) -> Any:
            rest: Any = iter(tensors)
            named = dict(zip(piece.tensors, rest, strict=False))
            filled: list[Any] = [None if each is None else next(rest) for each in given]
            inputs, targets, emphasis, variance, *eta = filled
            return self._function(Piece((), named, inputs, targets, eta, 1, emphasis), variance)

        # Tracing runs the step, which must not move the real buffers.
        copies = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device).copy_(t)
            for t in tensors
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
