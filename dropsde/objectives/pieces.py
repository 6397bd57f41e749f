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
    """Within this, `weights` is cut into each path's named tensors only once, and not at each step.

    Only gradients may be asked for meanwhile, since those tensors become leaves of autograd.
    """
    token = _KEPT.set((weights, {}))
    try:
        yield
    finally:
        _KEPT.reset(token)


class Piece(NamedTuple):
    """Some examples for some paths. `share` is their share of the examples in the loss."""

    paths: tuple[int, ...]  # (cell, replica), or () for all paths
    tensors: Tensors  # those paths' weights, buffers and frozen tensors
    inputs: Tensor
    targets: Tensor
    eta: Eta
    share: float
    # Where some targets are ignored: each one's weight in a mean. It is 0 for those.
    emphasis: Tensor | None = None

    def mean(self, values: Tensor) -> Tensor:
        """Average over the examples, and over their positions if they have any."""
        if self.emphasis is not None and values.dim() == self.emphasis.dim() + (not self.paths):
            values = values * self.emphasis
        return values.mean() if self.paths else values.flatten(2).mean(-1)


@dataclass
class Pieces:
    """All paths of `weights` on the `rows` of some examples, or on all of them.

    `within` gives the context in which a piece is measured, and the piece to measure there.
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
        return self.examples.targets.shape[1] if self.rows is None else self.rows.shape[1]

    @property
    def chunk(self) -> int:
        return self.most_examples or self.count

    def __iter__(self) -> Iterator[Piece]:
        (cells, replicas), count, chunk = self.weights.shape[:2], self.count, self.chunk
        for replica in [None] if self.stacked else range(replicas):
            counted = self._share_counted(replica) if self.ignores else None
            for start in range(0, count, chunk):
                span, rows, eta = slice(start, start + chunk), self.rows, self.eta
                if chunk < count:
                    rows = None if rows is None else rows[:, span]
                    eta = [e if e is None or e.shape[2] == 1 else e[:, :, span] for e in eta]
                inputs, targets = self.examples.take(span if rows is None else rows, replica)
                inputs, share = as_taken(inputs, self.model), min(chunk, count - start) / count
                emphasis = None if counted is None else (targets != IGNORED) / counted
                for paths in [()] if replica is None else [(k, replica) for k in range(cells)]:
                    yield Piece(paths, self._tensors(paths), inputs, targets, eta, share, emphasis)

    def mean(self, measure: Callable[[Piece], Tensors]) -> Tensors:
        """Add up each piece's measurements, and lay them out by cell and replica."""
        totals: dict[str, dict[tuple[int, ...], Tensor]] = {}
        for piece in self:
            with self.within(piece) as prepared:
                measured = measure(prepared)
            for name, value in measured.items():
                own = totals.setdefault(name, {})
                if piece.share < 1:
                    value = own.get(piece.paths, 0) + (piece.share * value).double()
                own[piece.paths] = value
        if self.stacked:
            return {name: own[()] for name, own in totals.items()}
        return {
            name: torch.stack([own[at] for at in sorted(own)]).unflatten(0, self.weights.shape[:2])
            for name, own in totals.items()
        }

    def _share_counted(self, replica: int | None) -> Tensor:
        """Return the share of all pieces' targets that counts, in a shape that fits them."""
        targets = self.examples.take(slice(None) if self.rows is None else self.rows, replica)[1]
        axes = tuple(range(replica is None, targets.dim()))
        return (targets != IGNORED).to(self.weights.dtype).mean(axes, keepdim=True)

    def _tensors(self, paths: tuple[int, ...]) -> Tensors:
        kept = _KEPT.get()
        views = kept[1] if kept and _memory(kept[0]) == _memory(self.weights) else {}
        if paths not in views:
            views[paths] = self.model.unpack(of_paths(self.weights, paths))
        tensors = views[paths] | {
            name: of_paths(each, paths) for name, each in self.buffers.items()
        }
        return tensors | self.frozen(paths[1]) if paths and self.frozen else tensors


def _memory(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def as_taken(inputs: Tensor, model: Model) -> Tensor:
    """Convert inputs from the form in which they are stored to the one that the model takes."""
    if inputs.dtype == torch.uint8:
        return inputs.to(model.replicas.dtype).div_(255)
    is_ready = model.takes_integers or inputs.is_floating_point()
    return inputs if is_ready else inputs.to(model.replicas.dtype)
