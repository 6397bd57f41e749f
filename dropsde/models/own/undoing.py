"""Putting back whatever a pass has changed in a user's module."""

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

from dropsde.scenario.contents import PLAIN_VALUES, is_users_class

_WITH_STATE: Any = torch.Generator, np.random.RandomState


@contextmanager
def undone_afterwards(module: nn.Module) -> Iterator[None]:
    """Within this, the module's tensors are copies. Afterwards all that it holds is as it was.

    That covers its containers, its generators, and the objects of the user's own classes.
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
