"""Replaying steps as a CUDA graph. A small model's step costs less than launching its kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Replay:
    """`function` of some tensors, recorded once. It may change only the first of them."""

    def __init__(self, function: Callable[..., None], like: Sequence[Tensor | None]) -> None:
        self._inputs = [None if each is None else each.clone() for each in like]
        assert like[0] is not None
        self._replay = capture(lambda: function(*self._inputs), like[0].device)

    def __call__(self, *inputs: Tensor | None) -> None:
        pairs = [
            (own, given)
            for own, given in zip(self._inputs, inputs, strict=True)
            if own is not None and given is not None
        ]
        for own, given in pairs:
            own.copy_(given)
        self._replay()
        pairs[0][1].copy_(pairs[0][0])


def capture(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    with torch.cuda.device(device):
        # Once beforehand and on another stream, so that lazy set-up stays out of the recording.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            function()
    return graph.replay
