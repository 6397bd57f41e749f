"""One path's torch module, whose parameters are views of the run's flat weights.

A step of training may change the module, as it would in a plain loop. Any other pass, such as a
measurement, is undone afterwards.
"""

import copy
import inspect
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.models.own.building import Builder, switch_off_other_dropouts
from dropsde.objectives.model import Tensors
from dropsde.objectives.own_code import blamed_on
from dropsde.scenario.contents import PLAIN_VALUES, attributes_of, digest_of, is_users_class

FEATURES = "features."
_WITH_STATE: Any = torch.Generator, np.random.RandomState


class PathModule:
    """One path's module, with its tensors by name: `trained`, `buffers` and `frozen`.

    The run stores the first two, and a complex tensor as pairs of real numbers. A feature map's
    names begin with `features.`, and its buffers count as frozen.
    """

    def __init__(self, builder: Builder, replica: int) -> None:
        self.module, self._key = builder.for_training(replica), builder.key
        self.prefix = prefix = "" if builder.is_whole else FEATURES
        self.switched_off = switch_off_other_dropouts(self.module) if builder.is_whole else {}
        parameters = {prefix + name: value for name, value in self.module.named_parameters()}
        # A sparse buffer cannot be stored, and so counts as any other attribute.
        buffers = {
            prefix + name: value
            for name, value in self.module.named_buffers()
            if value.layout == torch.strided
        }
        self.trained = {name: value for name, value in parameters.items() if value.requires_grad}
        self.buffers = buffers if builder.is_whole else {}
        self._stored: Tensors = self.trained | self.buffers
        self.frozen = {
            k: value for k, value in (parameters | buffers).items() if k not in self._stored
        }
        self._names = {id(value): name for name, value in (parameters | buffers).items()}
        # Every attribute that holds a stored tensor. A tied one has several.
        self._slots: list[tuple[Any, str, str]] = [
            (table, attribute, self._names[id(value)])
            for layer in self.module.modules()
            for table in (layer._parameters, layer._buffers)
            for attribute, value in table.items()
            if self._names.get(id(value)) in self._stored
        ]
        self.constants = {
            f"{path}.{name}": as_real(value.detach())
            for path, layer in self.module.named_modules()
            for name, value in vars(layer).items()
            if type(value) is Tensor and not value.requires_grad and value.layout == torch.strided
        }
        # The buffers that have changed their shape, and so are no longer stored.
        self.reshaped: list[str] = []
        self._at_first = self.fingerprint()

    def tensors(self) -> Tensors:
        """Return the module's own tensors, with a complex one as pairs of real numbers."""
        return {name: as_real(value) for name, value in (self._stored | self.frozen).items()}

    def run(self, tensors: Tensors, *arguments: Any, **keywords: Any) -> Any:
        """Call the module, with each of `tensors` in place of its own tensor of that name."""
        owned = self._stored | self.frozen
        others = {
            name.removeprefix(self.prefix): as_complex(value) if owned[name].is_complex() else value
            for name, value in tensors.items()
            if name in owned and value is not owned[name]
        }
        if not others:
            return self.module(*arguments, **keywords)
        used = dict(others)
        outputs = torch.func.functional_call(self.module, used, arguments, keywords)
        for name, value in used.items():
            if value is not others[name]:  # The module has assigned a new value to a buffer.
                others[name].copy_(value.detach())
        return outputs

    @contextmanager
    def stepping(self, tensors: Tensors) -> Iterator[None]:
        """Return a context in which the module works on `tensors`, and all its changes last."""
        self._bind(tensors)
        yield
        self._collect(tensors)

    @contextmanager
    def trying(self, tensors: Tensors | None = None, training: bool = True) -> Iterator[None]:
        """Return a context in which the module works on copies of `tensors`, and no change lasts.

        So measuring a path never changes it, whatever its eval mode does.
        """
        with undone_afterwards(self.module):
            self._bind(
                {
                    name: tensor.clone()
                    for name, tensor in (tensors or {}).items()
                    if name in self._stored
                }
            )
            if training:
                yield
                return
            try:
                with blamed_on(self._key):
                    self.module.eval()
                yield
            finally:
                self.module.train()

    def fingerprint(self, with_frozen: bool = True) -> dict[str, str]:
        """Return a digest of each thing that the module keeps and that no checkpoint holds."""
        layers = dict(self.module.named_modules())
        names = self._names | {id(layer): path for path, layer in layers.items()}
        # A class can keep state too, in its attributes or in the closures of its methods.
        kept: dict[str, Any] = {type(layer).__name__: type(layer) for layer in layers.values()}
        for path, layer in layers.items():
            attributes = attributes_of(layer)
            kept |= {f"{path}.{name}".lstrip("."): value for name, value in attributes.items()}
        digests = {
            name: repr(value) if type(value) in PLAIN_VALUES else digest_of(value, names, False)
            for name, value in kept.items()
            if not (type(value) in (list, set) and not value)
        }
        for name, tensor in self.frozen.items() if with_frozen else ():
            values = as_real(tensor).detach()
            digests[name.removeprefix(self.prefix)] = (
                f"{values.sum()} {values.ne(0).sum()} {values.float().norm()}"
            )
        return digests

    def changes(self) -> list[str]:
        """Name what has changed since the module was built, apart from its weights and buffers."""
        now, before = self.fingerprint(), self._at_first
        return self.reshaped + [name for name in now | before if now.get(name) != before.get(name)]

    def _bind(self, tensors: Tensors) -> None:
        """Make the module's parameters views of `tensors`.

        A buffer gets a copy instead, since a view that is resized would grow into the next path.
        """
        for name in self._stored.keys() & tensors.keys():
            tensor, values = self._stored[name], tensors[name].detach()
            if tensor.is_complex():
                tensor.data = as_complex(values)
            elif name in self.buffers:
                tensor.data = values.clone()
            elif tensor.data_ptr() != values.data_ptr():
                tensor.data = values
        # A cache that is keyed by a parameter's version must see the optimizer's steps.
        torch.autograd.graph.increment_version(self.trained.values())

    @torch.no_grad()
    def _collect(self, tensors: Tensors) -> None:
        """Copy into `tensors` the values that the module has assigned and not written in place.

        A buffer that has changed its shape is no longer stored. A parameter that was replaced or
        unfrozen is an error.
        """
        assigned = {}
        for table, attribute, name in list(self._slots):
            value: Any = dict(table.items()).get(attribute)
            stored = self._stored.get(name)
            fits = value is not None and as_real(value).shape == tensors[name].shape
            if fits and value.data_ptr() == tensors[name].data_ptr() and value is stored:
                continue
            if name in self.trained and not (fits and value is stored):
                problem = f"the module replaces its parameter {name}, so no optimizer could follow"
                raise ScenarioError(f"{problem} it. Write into it, or assign to .data.", self._key)
            if fits and stored is not None:
                assigned[name], table[attribute] = as_real(value).clone(), stored
            else:
                self._slots = [slot for slot in self._slots if slot[2] != name]
                self._stored.pop(name, None)
                self.reshaped.append(name)
        for name, value in assigned.items():
            tensors[name].copy_(value)
        for name, tensor in self.frozen.items():
            if tensor.requires_grad:
                problem = f"the module unfreezes {name} during the run. Let it require a gradient"
                raise ScenarioError(
                    f"{problem} from the start, and detach it until then.", self._key
                )


def backward(loss: Tensor) -> None:
    """Run the backward pass, so that what activation checkpointing recomputes still gets its noise.

    Given the tensor itself and not its edge, torch would suspend the interception of dropouts.
    """
    if loss.requires_grad:
        edge = torch.autograd.graph.get_gradient_edge(loss)
        torch.autograd.backward([edge], [torch.ones_like(loss)])


def as_real(tensor: Tensor) -> Tensor:
    """View a complex tensor as pairs of real numbers (..., 2). Return any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_complex(pairs: Tensor) -> Tensor:
    """Join pairs of real numbers (..., 2) into a complex tensor."""
    return torch.complex(pairs[..., 0], pairs[..., 1])


@contextmanager
def undone_afterwards(module: nn.Module) -> Iterator[None]:
    """Return a context that puts back whatever is changed in a module within it.

    Meanwhile the module's tensors are copies. Its containers, its generators and the objects of the
    user's own classes are restored too.
    """
    waiting: list[Any] = [module]
    seen: set[int] = set()
    with ExitStack() as undo:
        while waiting:
            part = waiting.pop()
            if type(part) not in PLAIN_VALUES and id(part) not in seen:
                seen.add(id(part))
                waiting += _remember(part, undo)
        yield


def _remember(part: Any, undo: ExitStack) -> list[Any]:
    """Arrange for one object to be put back, and return the objects that it holds."""
    if isinstance(part, dict | list | set | deque):
        if not part:
            undo.callback(part.clear)
            return []
        undo.callback(_refill, part, dict(part) if isinstance(part, dict) else list(part))
        return list(part.values() if isinstance(part, dict) else part)
    if isinstance(part, Tensor):
        if part.is_leaf:
            undo.callback(setattr, part, "data", part.data)
            part.data = part.data.clone()
    elif isinstance(part, torch.jit.ScriptModule):
        return [*part.parameters(), *part.buffers()]
    elif isinstance(part, nn.Module | SimpleNamespace) or is_users_class(type(part)):
        return [getattr(part, "__dict__", None)]
    elif isinstance(part, tuple):
        return list(part)
    elif isinstance(part, np.ndarray) and part.flags.writeable:
        undo.callback(np.copyto, part, part.copy())
    elif isinstance(part, _WITH_STATE):
        undo.callback(part.set_state, part.get_state())
    elif isinstance(part, np.random.Generator):
        undo.callback(setattr, part.bit_generator, "state", copy.deepcopy(part.bit_generator.state))
    elif isinstance(part, random.Random):
        undo.callback(part.setstate, part.getstate())
    elif inspect.ismethod(part):
        return [part.__self__]
    return []


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if hasattr(container, "update") else container.extend)(contents)
