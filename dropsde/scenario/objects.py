"""Python objects in a scenario: a user's module, loss or arrays.

Settings hold only text, so that they can be compared, stored and printed. An object is held here
under a name made from its contents, so changed code or values never meet stored cells again.
"""

import hashlib
import inspect
import sysconfig
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from dropsde.errors import InputError

OBJECT_KEYS = ("features", "loss", "x", "y")
_PREFIX = "python-object-"
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
held: dict[str, Any] = {}


def name_for(value: Any) -> str:
    digest = hashlib.sha256()
    for part in _contents(value, []):
        digest.update(part.encode() if isinstance(part, str) else part)
    name = _PREFIX + digest.hexdigest()[:16]
    held[name] = value
    return name


def is_object(name: str) -> bool:
    return name.startswith(_PREFIX)


def object_called(name: str) -> Any:
    if name not in held:
        raise InputError(
            f"{name} was given from Python and is not stored. Pass it again from there."
        )
    return held[name]


def _names_in(code: CodeType) -> Iterator[str]:
    """With those of its comprehensions, inner functions and classes."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _contents(value: Any, around: list[Any]) -> Iterator[str | bytes]:
    if any(value is each for each in around):
        return
    inner: list[Any] = []
    if hasattr(value, "detach") and hasattr(value, "requires_grad") and not inspect.isclass(value):
        inner = [value.requires_grad, value.detach().cpu().double().numpy()]
    elif hasattr(value, "to_numpy") and not inspect.isclass(value):
        inner = [value.to_numpy()]
    elif hasattr(value, "tobytes") and hasattr(value, "dtype") and not inspect.isclass(value):
        yield from (f"{value.dtype}{value.shape}", value.tobytes())
    elif isinstance(value, Mapping):
        inner = list(value.items())
    elif isinstance(value, list | tuple):
        inner = list(value)
    elif inspect.iscode(value):
        yield value.co_code
        inner = [value.co_consts, value.co_names]
    elif inspect.isfunction(value) and not value.__code__.co_filename.startswith(_LIBRARIES):
        used = {
            name: value.__globals__[name]
            for name in _names_in(value.__code__)
            if name in value.__globals__
        }
        closure = inspect.getclosurevars(value).nonlocals
        inner = [value.__code__, value.__defaults__, value.__kwdefaults__, closure, used]
    elif inspect.isclass(value):
        yield value.__qualname__
        if not (getattr(inspect.getmodule(value), "__file__", None) or "").startswith(_LIBRARIES):
            own = {
                name: each
                for name, each in vars(value).items()
                if inspect.isfunction(each) or not name.startswith("_")
            }
            inner = [own, value.__bases__] if value.__module__ != "builtins" else []
    elif inspect.isroutine(value) or inspect.ismodule(value):
        yield value.__name__
        inner = [value.__func__, value.__self__] if inspect.ismethod(value) else []
        inner += [value.__func__] if isinstance(value, staticmethod) else []
    elif hasattr(value, "__dict__"):
        inner = [
            type(value),
            vars(value),
            *(getattr(value, key, None) for key in ("func", "args", "keywords")),
        ]
    else:
        yield repr(value)
    for each in inner:
        yield from _contents(each, [*around, value])
