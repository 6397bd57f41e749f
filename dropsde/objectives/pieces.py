"""Cutting a loss over many paths and examples into the pieces that a model takes at once."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.sample import Examples
from dropsde.objectives.sites import Eta, of_paths
from dropsde.scenario.criterion import IGNORED

_KEPT: ContextVar[tuple[Tensor, dict[tuple[int, ...], Tensors]] | None] = ContextVar(
    "kept views", default=None
)


@contextmanager
def keeping_views(weights: Tensor) -> Iterator[None]:
    """Return a context in which `weights` is cut into each path's named tensors only once.

    That saves time at each step. Only gradients may be asked for meanwhile, since those tensors
    become leaves of autograd.
    """
    token = _KEPT.set((weights, {}))
    try:
        yield
    finally:
        _KEPT.reset(token)


class Piece(NamedTuple):
    """What one forward pass takes: some examples, for one path or for all.

    For all paths, `tensors` begin with (cell, replica), and `inputs` and `targets` with (replica or
    1, example). For one path, the axes of cell and replica are gone. `eta` always has them.
    """

    paths: tuple[int, ...]  # (cell, replica), or () for all paths
    tensors: Tensors  # those paths' weights, buffers and frozen tensors
    inputs: Tensor
    targets: Tensor
    eta: Eta
    share: float  # of the examples in the loss
    # Where some targets are ignored: each one's weight in a mean. It is 0 for those.
    emphasis: Tensor | None = None

    def mean(self, values: Tensor) -> Tensor:
        """Average each path's values over the examples, and over any positions in them."""
        if self.emphasis is not None and values.dim() == self.emphasis.dim() + (not self.paths):
            values = values * self.emphasis
        return values.mean() if self.paths else values.flatten(2).mean(-1)


@dataclass
class Pieces:
    """Iterates over the pieces that cover all paths of `weights`, on the `rows` of some examples.

    `rows` is (replica, example), or None for all examples. `within` gives the context in which a
    piece is measured, and the piece to measure there.
    """

    model: Model
    examples: Examples
    weights: Tensor
    buffers: Tensors
    eta: Eta
    rows: Tensor | None
    # Whether a piece holds all paths, and not just one.
    stacked: bool
    most_examples: int | None
    ignores: bool = False
    within: Callable[[Piece], AbstractContextManager[Piece]] = nullcontext
    # Returns the parameters that are not trained, given the position of a replica.
    frozen: Callable[[int], Tensors] | None = None

    @property
    def count(self) -> int:
        """The number of examples in all pieces of a path."""
        return self.examples.targets.shape[1] if self.rows is None else self.rows.shape[1]

    @property
    def chunk(self) -> int:
        """The most examples in one piece."""
        return self.most_examples or self.count

    def __iter__(self) -> Iterator[Piece]:
        (cells, replicas), count, chunk = self.weights.shape[:2], self.count, self.chunk
        for replica in [None] if self.stacked else range(replicas):
            counted = self._share_counted(replica) if self.ignores else None
            for start in range(0, count, chunk):
                span, rows, eta = slice(start, start + chunk), self.rows, self.eta
                if chunk < count:
                    rows = None if rows is None else rows[:, span]
                    eta = [
                        values if values is None or values.shape[2] == 1 else values[:, :, span]
                        for values in eta
                    ]
                inputs, targets = self.examples.take(span if rows is None else rows, replica)
                inputs, share = as_taken(inputs, self.model), min(chunk, count - start) / count
                emphasis = None if counted is None else (targets != IGNORED) / counted
                for paths in [()] if replica is None else [(k, replica) for k in range(cells)]:
                    yield Piece(paths, self._tensors(paths), inputs, targets, eta, share, emphasis)

    def mean(self, measure: Callable[[Piece], Tensors]) -> Tensors:
        """Return the mean of `measure` over all examples, each as (cell, replica, ...)."""
        totals: dict[str, dict[tuple[int, ...], Tensor]] = {}
        for piece in self:
            with self.within(piece) as prepared:
                measured = measure(prepared)
            for name, value in measured.items():
                by_path = totals.setdefault(name, {})
                if piece.share < 1:
                    value = by_path.get(piece.paths, 0) + (piece.share * value).double()
                by_path[piece.paths] = value
        if self.stacked:
            return {name: by_path[()] for name, by_path in totals.items()}
        return {
            name: torch.stack([by_path[at] for at in sorted(by_path)]).unflatten(
                0, self.weights.shape[:2]
            )
            for name, by_path in totals.items()
        }

    def _share_counted(self, replica: int | None) -> Tensor:
        """Return the share of all pieces' targets that counts, in a shape that fits them."""
        targets = self.examples.take(slice(None) if self.rows is None else self.rows, replica)[1]
        axes = tuple(range(replica is None, targets.dim()))
        return (targets != IGNORED).to(self.weights.dtype).mean(axes, keepdim=True)

    def _tensors(self, paths: tuple[int, ...]) -> Tensors:
        """Return the weights, buffers and frozen tensors of one path, or of all."""
        kept = _KEPT.get()
        views = kept[1] if kept and _memory(kept[0]) == _memory(self.weights) else {}
        if paths not in views:
            views[paths] = self.model.unpack(of_paths(self.weights, paths))
        tensors = views[paths] | {
            name: of_paths(buffer, paths) for name, buffer in self.buffers.items()
        }
        return tensors | self.frozen(paths[1]) if paths and self.frozen else tensors


def _memory(tensor: Tensor) -> tuple:
    """Return what two tensors have in common if they are the same view of the same memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def as_taken(inputs: Tensor, model: Model) -> Tensor:
    """Convert stored inputs to what the model takes. Bytes are pixels, and are scaled to [0, 1]."""
    if inputs.dtype == torch.uint8:
        return inputs.to(model.replicas.dtype).div_(255)
    is_ready = model.takes_integers or inputs.is_floating_point()
    return inputs if is_ready else inputs.to(model.replicas.dtype)
