"""A user's module's own dropouts and submodules, as places for a scenario's noise.

Every forward pass runs under an interception, which catches the module's calls of torch's dropout
functions and decides what each one multiplies by.
"""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.nn.dropouts import DropoutCall, Interception
from dropsde.objectives.places import Place, of_dropout
from dropsde.objectives.sites import Pass, Site

KEY = "model.module"


class DropoutsOff(Interception):
    """An interception that switches all dropouts off."""

    is_stacked = False

    def factor(self, dropout: DropoutCall) -> Tensor | None:
        return None

    def other(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        """Run any other torch function, and mend the gradient of a stacked embedding's padding."""
        padding = options.get("padding_idx") if function is nn.functional.embedding else None
        if padding is None or not self.is_stacked:
            return function(*arguments, **options)
        # Under vmap, torch spares the padding's row from the gradient in the first path only.
        (indices, table), rows = arguments, function(*arguments, **options | {"padding_idx": None})
        return torch.where((indices == padding % len(table))[..., None], rows.detach(), rows)


class NamedDropouts(DropoutsOff):
    """An interception that also names each dropout of one pass by the module that calls it.

    A second call from the same module gets the ending `#2`.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._paths = {id(part): path for path, part in module.named_modules()}
        self._paths[id(module)] = type(module).__name__
        self._calls: Counter[str] = Counter()

    def caller(self) -> tuple[str, nn.Module]:
        """Return the innermost part of the module that is being called, with its path."""
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in self._paths:
            frame = frame.f_back
        assert frame, "the module itself is being called"
        return self._paths[id(frame.f_locals["self"])], frame.f_locals["self"]

    def next_name(self) -> str:
        """Return the name of the dropout that is being called, and count the call."""
        self._calls[path := self.caller()[0]] += 1
        return of_dropout(path if self._calls[path] == 1 else f"{path}#{self._calls[path]}")


@dataclass(frozen=True)
class MaskShape:
    """The shape of a dropout's mask for one example, and the axis along which a batch repeats it.

    `examples_axis` is None where the dropout does not grow with the batch, as on weights. Along
    that axis, `dropout.entries` counts what one example adds. That is more than 1 if positions or
    heads are folded into the axis.
    """

    dropout: DropoutCall
    examples_axis: int | None

    def spread(self, eta: Tensor, site: Site, examples: int) -> Tensor:
        """Lay out eta, which is (example or 1, value), as the entries of a whole batch."""
        entries, axis = self.dropout.entries, self.examples_axis
        if axis == 0 and entries[0] == 1 and site.place.by_entry and len(eta) == examples:
            return eta.reshape(examples, *entries[1:])  # The usual case, in one call of torch.
        eta = eta.reshape(-1, *(entries if site.place.by_entry else self.dropout.units))
        if axis is None or (len(eta) == 1 and eta.shape[1 + axis] == 1):
            return eta[0]
        shape = [examples, *eta.shape[1:]]
        shape[1 + axis] = entries[axis]
        return eta.expand(shape).movedim(0, axis).flatten(axis, axis + 1)


def place_of(
    name: str, many: DropoutCall, few: DropoutCall, sizes: tuple[int, int]
) -> tuple[Place, MaskShape]:
    """Return a dropout's place and the shape of its mask.

    `many` and `few` are its calls on two batches, of `sizes` examples. The axis of the examples is
    the one that grows in proportion.
    """
    entries = list(many.entries)
    axes = [k for k, pair in enumerate(zip(entries, few.entries, strict=False)) if len({*pair}) > 1]
    in_step = len(axes) == 1 and entries[axes[0]] * sizes[1] == few.entries[axes[0]] * sizes[0]
    axis = axes[0] if in_step else None
    if axis is not None:
        entries[axis] //= sizes[0]
    shown = tuple(size for k, size in enumerate(entries) if k != axis or size > 1)
    place = Place(name, (entries[many.axis],), "dropout", entries=shown, unit=many.unit, p=many.p)
    of_one = many._replace(entries=tuple(entries), like=torch.empty(0))
    place = replace(place, varies=bool(axes) and not in_step, has_examples=in_step)
    return place, MaskShape(of_one, axis)


def with_objection(place: Place, reason: str) -> Place:
    """Return a dropout's place, marked as one that can take no noise for this reason."""
    remedy = "so it can take no noise. Name the other dropouts, by their paths."
    return replace(place, objection=f"{reason}, {remedy}")


class NoisyDropouts(NamedDropouts):
    """An interception in which each dropout multiplies by the noise of its sites, if it has any.

    Activation checkpointing repeats calls during the backward pass, with torch's generator as it
    was. So for a module that `checkpoints`, a number from that generator tells which call it is.
    """

    def __init__(
        self,
        module: nn.Module,
        shapes: dict[str, MaskShape],
        visit: Pass,
        examples: int,
        checkpoints: bool,
    ) -> None:
        super().__init__(module)
        self._shapes, self._noise, self._examples = shapes, visit.noise, examples
        self._names_by_draw: dict[int, str] | None = {} if checkpoints else None
        self.is_repeating = False
        self._keeps_activations = checkpoints and not visit.training

    def __torch_function__(self, *call: Any, **options: Any) -> Any:
        if not self._keeps_activations:
            return super().__torch_function__(*call, **options)
        # R's derivatives are taken after the pass. These hooks hide checkpointing's own from it.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return super().__torch_function__(*call, **options)

    def factor(self, dropout: DropoutCall) -> Tensor | None:
        """Return 1 + eta in the shape of this dropout's input, or None if no noise acts on it."""
        name, total = self._name_of_call(), None
        if self._noise.keys().isdisjoint(self._shapes):
            return None
        if name is None:
            problem = "a checkpointed dropout cannot be told from the others when it is recomputed."
            raise ScenarioError(f"{problem} Leave preserve_rng_state=True.", KEY)
        if dropout.acts and dropout.p and name not in self._shapes:
            self._refuse(name, "is called for some inputs only")
        for site, eta in self._noise.get(name, ()):
            assert eta is not None  # A dropout always rescales, so it has no site without eta.
            eta = self._shapes[name].spread(eta, site, self._examples)
            # A module may cut off the padding that all examples of a batch share.
            if eta.shape != dropout.entries:
                eta = eta[tuple(map(slice, dropout.entries[: eta.dim()]))]
            fits = [
                length in (1, size)
                for length, size in zip(eta.shape, dropout.entries, strict=False)
            ]
            if eta.dim() != len(dropout.entries) or not all(fits):
                self._refuse(name, "is larger for some inputs than for others")
            # A relative noise's eta is in units of the root of its dropout's own variance.
            factor = torch.add(
                torch.ones((), device=eta.device), eta, alpha=site.unit_variance**0.5
            )
            total = factor if total is None else total * factor
        return total

    def _name_of_call(self) -> str | None:
        """Name the present dropout. Return None for a repeated call that matches no first one."""
        if self._names_by_draw is None:
            return self.next_name()
        draw = int(torch.randint(2**62, (), device="cpu"))
        if not self.is_repeating:
            self._names_by_draw[draw] = self.next_name()
        return self._names_by_draw.get(draw)

    def _refuse(self, name: str, reason: str) -> None:
        remedy = "Make the module treat all batches alike, or name other places in noise.at."
        raise ScenarioError(f"{name} {reason}. {remedy}", KEY)


def submodules_of(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
    """Return the submodules by the names of their places, but for TorchScript's, which take no
    hooks.
    """
    return {
        (prefix + path).removesuffix("."): part
        for path, part in module.named_modules()
        if (path or prefix) and not isinstance(part, torch.jit.ScriptModule)
    }


@contextmanager
def noise_at_outputs(submodules: dict[str, nn.Module], visit: Pass) -> Iterator[None]:
    """Return a context in which each submodule's output goes through the noise of its place."""

    def disturb(place: str, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return visit(place, output)

    with ExitStack() as hooks:
        for place in visit.noise.keys() & submodules.keys():
            hooks.enter_context(submodules[place].register_forward_hook(partial(disturb, place)))
        yield


@contextmanager
def calling_dropouts(training_layers: list[nn.Module]) -> Iterator[None]:
    """Return a context in which eval mode also calls the dropouts behind `if self.training`.

    Layers with buffers stay in eval mode, since they must go on using their running statistics.
    """
    layers = [layer for layer in training_layers if next(layer.buffers(False), None) is None]
    for layer in layers:
        layer.training = True
    try:
        yield
    finally:
        for layer in layers:
            layer.training = False
