"""A digest of a Python object's contents, so that changed code or values never meet stored cells.

Pickles cannot serve: they name an importable function and leave its code out. The digests are
also part of the keys of stored cells, so a change to them needs a `former` name.
"""

import hashlib
import inspect
import os
import site
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    # In a checkout this package lies elsewhere, but is still not the user's code.
    f"{Path(__file__).parents[1]}{os.sep}",
)
_INSTALLED = (*_LIBRARIES, *site.getsitepackages(), site.getusersitepackages())


def digest_of(value: Any, shallow: bool = False) -> str:
    """With `shallow`, leave out what lies behind a user's Python modules and behind decorators."""
    digest = hashlib.sha256()
    for part in _contents(value, [], shallow):
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()[:16]


def _is_own_function(value: Any) -> bool:
    return inspect.isfunction(value) and not value.__code__.co_filename.startswith(_LIBRARIES)


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield every global name that the code uses, including nested code."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _read_from_modules(values: list[Any], names: list[str], seen: set[int]) -> list[Any]:
    """List what code with these names can read from the user's own Python modules."""
    found = []
    for module in filter(inspect.ismodule, values):
        file = getattr(module, "__file__", None) or _LIBRARIES[0]
        if id(module) not in seen and not file.startswith(_INSTALLED):
            read = [vars(module)[name] for name in names if name in vars(module)]
            found += read + _read_from_modules(read, names, seen | {id(module)})
    return found


def _contents(value: Any, around: list[Any], shallow: bool) -> Iterator[str | bytes]:
    if any(value is each for each in around):
        return
    inner: list[Any] = []
    if hasattr(value, "materialize") and not inspect.isclass(value):
        yield "a lazy tensor, which has no values yet"
    elif (
        hasattr(value, "detach") and hasattr(value, "requires_grad") and not inspect.isclass(value)
    ):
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
    elif _is_own_function(value):
        used = {
            name: value.__globals__[name]
            for name in _names_in(value.__code__)
            if name in value.__globals__
        }
        closure = inspect.getclosurevars(value).nonlocals
        inner = [value.__code__, value.__defaults__, value.__kwdefaults__, closure, used]
        if not shallow:
            names = sorted(set(_names_in(value.__code__)))
            inner += _read_from_modules([*used.values(), *closure.values()], names, set())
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
        # A library's decorator, such as torch.no_grad, may hide the user's code.
        hidden = inspect.unwrap(value) if inspect.isfunction(value) else None
        inner += [hidden] if _is_own_function(hidden) and not shallow else []
        inner += [value.__func__] if isinstance(value, staticmethod) else []
    elif isinstance(value, property):
        inner = [value.fget]
    elif isinstance(value, set) and len(value) > 1:
        inner = sorted(value, key=repr)
    elif hasattr(value, "__dict__"):
        inner = [
            type(value),
            vars(value),
            *(getattr(value, key, None) for key in ("func", "args", "keywords")),
        ]
    else:
        yield repr(value)
    for each in inner:
        yield from _contents(each, [*around, value], shallow)
