"""A whole module's own dropouts, as places for a scenario's noise."""

import inspect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.nn.dropouts import Dropout, Interception, is_checkpointed
from dropsde.objectives.places import Place, of_dropout
from dropsde.objectives.sites import Pass, Site
from dropsde.theory.torch_settings import borrowed_generator

KEY = "model.module"


class Silence(Interception):
    """Switches all dropouts off."""

    def factor(self, dropout: Dropout) -> Tensor | None:
        return None


class _Naming(Silence):
    """Names each dropout of one pass by the module that calls it. A second call there is `#2`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._paths = {id(part): path for path, part in module.named_modules()}
        self._paths[id(module)] = type(module).__name__
        self._calls: Counter[str] = Counter()

    def caller(self) -> str:
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in self._paths:
            frame = frame.f_back
        assert frame, "the module itself is being called"
        return self._paths[id(frame.f_locals["self"])]

    def next_name(self) -> str:
        self._calls[path := self.caller()] += 1
        return of_dropout(path if self._calls[path] == 1 else f"{path}#{self._calls[path]}")


class Survey(_Naming):
    """One pass without dropout, which notes each dropout and all other randomness."""

    def __init__(self, module: nn.Module, inputs: Tensor) -> None:
        super().__init__(module)
        self.dropouts: dict[str, Dropout] = {}
        self.draws: list[str] = []
        with borrowed_generator(), torch.enable_grad(), self:
            outputs = module(inputs.clone())
        self.outputs = getattr(outputs, "logits", outputs)

    def factor(self, dropout: Dropout) -> None:
        self._refuse_checkpointing()
        self.dropouts[self.next_name()] = dropout

    def other(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        if any(isinstance(each, nn.Parameter) for each in (*arguments, *options.values())):
            self._refuse_checkpointing()
        before, result = torch.get_rng_state(), function(*arguments, **options)
        if not torch.equal(torch.get_rng_state(), before):
            self.draws.append(f"{self.caller()} calls {function.__name__}")
        return result

    def _refuse_checkpointing(self) -> None:
        # It would recompute after the pass, when a path's weights and noise have left the module.
        if is_checkpointed(since=Survey.__init__.__code__):
            problem = f"{self.caller()} runs under activation checkpointing, which a run cannot"
            raise ScenarioError(f"{problem} recompute. Switch that off.", KEY)


@dataclass(frozen=True)
class Layout:
    """How the values of a dropout's mask lie, for one example.

    `examples_axis` is None where the dropout does not grow with the batch, as on weights. Along it,
    `entries` has what one example adds, which is above 1 if positions or heads are folded into it.
    """

    dropout: Dropout
    examples_axis: int | None

    def spread(self, eta: Tensor, site: Site, examples: int) -> Tensor:
        """Lay out eta, which is (example or 1, value), as the entries of a whole batch."""
        entries, axis = self.dropout.entries, self.examples_axis
        eta = eta.reshape(-1, *(entries if site.place.by_entry else self.dropout.units))
        if axis is None or (len(eta) == 1 and eta.shape[1 + axis] == 1):
            return eta[0]
        shape = [examples, *eta.shape[1:]]
        shape[1 + axis] = entries[axis]
        return eta.expand(shape).movedim(0, axis).flatten(axis, axis + 1)


def places_in(many: Survey, few: Survey, sizes: tuple[int, int]) -> Iterator[tuple[Place, Layout]]:
    """Yield the dropouts that act, from passes over batches of two sizes."""
    for name, dropout in many.dropouts.items():
        if not dropout.acts:
            continue
        entries, other = list(dropout.entries), few.dropouts.get(name, dropout).entries
        axes = [k for k, pair in enumerate(zip(entries, other, strict=False)) if len({*pair}) > 1]
        objection = ""
        if len(axes) == 1 and entries[axes[0]] * sizes[1] == other[axes[0]] * sizes[0]:
            entries[axes[0]] //= sizes[0]
        elif axes:
            objection = "does not grow in step with the batch, so its mask has no fixed size"
        axis = axes[0] if axes else None
        shown = tuple(size for k, size in enumerate(entries) if k != axis or size > 1)
        units = (entries[dropout.axis],)
        place = Place(name, units, "dropout", entries=shown, unit=dropout.unit, p=dropout.p)
        of_one = dropout._replace(entries=tuple(entries), like=torch.empty(0))
        yield with_objection(place, objection), Layout(of_one, axis)


def with_objection(place: Place, reason: str) -> Place:
    remedy = "so it can take no noise. Name the other dropouts, by their paths."
    return replace(place, objection=f"{reason}, {remedy}") if reason else place


class Masking(_Naming):
    """One pass in which each dropout multiplies by the noise of its sites, if it has any."""

    def __init__(
        self, module: nn.Module, layouts: dict[str, Layout], visit: Pass, examples: int
    ) -> None:
        super().__init__(module)
        self._layouts, self._noise, self._examples = layouts, visit.noise, examples

    def factor(self, dropout: Dropout) -> Tensor | None:
        name, total = self.next_name(), None
        if dropout.acts and dropout.p and name not in self._layouts:
            self._refuse(name, "is called for some inputs only")
        for site, eta in self._noise.get(name, ()):
            eta = self._layouts[name].spread(site.scaled(eta), site, self._examples)
            # A module may cut off the padding that all examples of a batch share.
            eta = eta[tuple(map(slice, dropout.entries[: eta.dim()]))]
            fits = [own in (1, size) for own, size in zip(eta.shape, dropout.entries, strict=False)]
            if eta.dim() != len(dropout.entries) or not all(fits):
                self._refuse(name, "is larger for some inputs than for others")
            total = 1 + eta if total is None else total * (1 + eta)
        return total

    def _refuse(self, name: str, reason: str) -> None:
        remedy = "Make the module treat all batches alike, or name other places in noise.at."
        raise ScenarioError(f"{name} {reason}. {remedy}", KEY)
