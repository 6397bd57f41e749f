"""Replaying steps from CUDA graphs. A small model's step costs less than launching its kernels."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from dropsde.errors import Failure
from dropsde.objectives.own_code import is_out_of_memory

# The numbers of steps that one graph may have. They are few, because each graph keeps the working
# memory of a step to itself.
GRAPH_STEPS = 16, 4, 1
# torch allows one recording at a time in a process.
_RECORDING = threading.Lock()

Inputs = Sequence[Tensor | None]


def graph_length(sizes: Sequence[int], full_size: int) -> int:
    """Return how many of the next steps, whose minibatches have these sizes, one graph takes.

    Only its last step may have a short minibatch, so that two graphs of each length serve all runs.
    """
    return next(
        length
        for length in GRAPH_STEPS
        if length <= len(sizes) and all(size == full_size for size in sizes[: length - 1])
    )


class Graphs:
    """The recordings of functions that change some tensors in place, given some inputs.

    A graph always works on the same memory. So it is valid only for the tensors that it changed
    when it was recorded, and each call copies the inputs to where the graph reads them.
    """

    def __init__(self) -> None:
        self._changed: Sequence[Tensor] = ()
        self._recorded: dict[Hashable, tuple[Callable[[], None], Inputs]] = {}
        self._has_failed = False

    def call(
        self,
        function: Callable[[Inputs], None],
        key: Hashable,
        changed: Sequence[Tensor],
        inputs: Inputs,
    ) -> None:
        """Have the effect of `function(inputs)`. Functions with equal keys must do the same work.

        If a function cannot be recorded, this warns, and from then on just calls them.
        """
        if list(map(id, changed)) != list(map(id, self._changed)):
            self._changed, self._recorded = changed, {}
        key = key, *(None if tensor is None else tensor.shape for tensor in inputs)
        if key in self._recorded:
            for fixed, new in zip(self._recorded[key][1], inputs, strict=True):
                if fixed is not None and new is not None:
                    fixed.copy_(new)
        elif self._has_failed or not self._record(function, key, inputs):
            function(inputs)
            return
        self._recorded[key][0]()

    def _record(self, function: Callable[[Inputs], None], key: Hashable, inputs: Inputs) -> bool:
        """Record a function on copies of its inputs, and tell whether that has worked."""
        fixed = [None if tensor is None else tensor.clone() for tensor in inputs]
        before = [tensor.clone() for tensor in self._changed]
        try:
            self._recorded[key] = capture(lambda: function(fixed), before[0].device), fixed
        except Exception as error:  # The function waits for the GPU, for one.
            if is_out_of_memory(error):
                raise
            self._has_failed = True
            cause = Failure.of(error.__cause__ or error).summary
            warnings.warn(f"Running without CUDA graphs: {cause}", stacklevel=1)
        for tensor, values in zip(self._changed, before, strict=True):
            tensor.copy_(values)
        return not self._has_failed


def capture(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Call a function, then record its work on a GPU, and return what replays that."""
    with _RECORDING, torch.cuda.device(device):
        graph, usual, side = (
            torch.cuda.CUDAGraph(),
            torch.cuda.current_stream(),
            torch.cuda.Stream(),
        )
        side.wait_stream(usual)
        try:
            # After a failure, `torch.cuda.graph` alone would leave the side stream as the current.
            with torch.cuda.stream(side):
                function()  # So that lazy set-up stays out of the recording.
                # In the default mode, another thread's work on the GPU would spoil the recording.
                with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                    function()
        finally:
            usual.wait_stream(side)
    return graph.replay
