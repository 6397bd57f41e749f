"""Replaying steps as a CUDA graph. A small model's step costs less than launching its kernels."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# torch allows one recording at a time in a process.
_RECORDING = threading.Lock()


class Replay:
    """A function of two lists of tensors, recorded once. It may change only the first list's."""

    def __init__(
        self,
        function: Callable[..., None],
        changed: Sequence[Tensor],
        given: Sequence[Tensor | None],
    ) -> None:
        self._changed = [each.clone() for each in changed]
        self._given = [None if each is None else each.clone() for each in given]
        self._replay = capture(lambda: function(self._changed, self._given), changed[0].device)

    def __call__(self, changed: Sequence[Tensor], given: Sequence[Tensor | None]) -> None:
        for own, new in zip([*self._changed, *self._given], [*changed, *given], strict=True):
            if own is not None and new is not None:
                own.copy_(new)
        self._replay()
        for own, theirs in zip(self._changed, changed, strict=True):
            theirs.copy_(own)


def capture(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    with _RECORDING, torch.cuda.device(device):
        # Once beforehand and on another stream, so that lazy set-up stays out of the recording.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # In the default mode, another thread's work on the GPU would spoil the recording.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            function()
    return graph.replay
