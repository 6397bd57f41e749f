"""Walking through all that a Python object holds and reads, to make a digest of it.

The digest tells a user's objects apart, and names them in stored results. Pickles cannot serve for
that, because they name an importable function and leave its code out. No walk sees all that code
can read, so the runner has further guards before it reuses stored cells.
"""

import dis
import hashlib
import inspect
import re
import secrets
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

PLAIN_VALUES = type(None), bool, int, float, complex, str, bytes
# An object with more parts than this gets a random digest, and so never meets stored cells.
_MOST_PARTS = 10**6
_SYSTEM_FOLDERS = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]
# Python's own records in a class, which say nothing about what it computes.
_CLASS_RECORDS = re.compile(
    r"__(module|doc|dict|weakref|annotations|slotnames|firstlineno)__|_abc_impl"
)
# An object's label, and the objects that it holds.
Parts = tuple[str, list[Any]]


def digest_of(value: Any, names: Mapping[int, str] | None = None, deep: bool = True) -> str:
    """Return a digest of all that `value` holds, and of all that its code reads.

    `names` gives, by their ids, objects that count by a name and not by their contents. Unless
    `deep`, the global variables of functions are left out.
    """
    digest = hashlib.sha256()
    for count, (_, label) in enumerate(_walk(value, names or {}, deep)):
        if count > _MOST_PARTS:
            return secrets.token_hex(8)
        digest.update(f"{len(label)} {label}".encode(errors="surrogatepass"))
    return digest.hexdigest()[:16]


def digest_of_arrays(arrays: Any) -> str:
    """Return a digest of the values of an array, or of a dict of arrays. Stored results hold it."""
    import numpy as np  # Only a scenario that holds arrays should wait for it.

    digest = hashlib.sha256()
    for name, array in arrays.items() if isinstance(arrays, Mapping) else [(None, arrays)]:
        header = "" if name is None else repr(name)
        if is_sparse(array):
            entries = array.tocoo(copy=True)
            entries.sum_duplicates()  # This sorts them too.
            header += f"sparse {entries.shape}"
            digest.update(np.array(entries.coords, np.int64).tobytes())
            array = entries.data
        elif hasattr(array, "detach"):
            header += repr(array.requires_grad)
            array = array.detach().cpu()
            array = (array if array.is_complex() else array.double()).numpy()
        array = np.asarray(array)
        array = array.astype(str) if array.dtype.hasobject else array
        digest.update(f"{header}{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


def is_sparse(value: Any) -> bool:
    """Tell whether a value is one of scipy's sparse matrices, without importing scipy."""
    return hasattr(type(value), "tocoo")


def reaches(value: Any, targets: set[int]) -> bool:
    """Tell whether `value` holds an object with one of these ids, also within a closure."""
    return any(id(part) in targets for part, _ in _walk(value, {}, deep=False))


@cache
def is_users_file(file: str) -> bool:
    """Tell whether a file is a user's own, and no part of Python, dropsde or a library."""
    folders = Path(file).parents
    return not file.startswith("<frozen") and not any(
        folder in _SYSTEM_FOLDERS
        or folder.name in ("site-packages", "dist-packages")
        or folder.name in _installed_in(folder.parent)
        for folder in folders
    )


def is_users_class(kind: type) -> bool:
    """Tell whether a class comes from one of the user's files, or was typed into a notebook."""
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    return is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<typed>")


@cache
def _installed_in(folder: Path) -> set[str]:
    """Return the packages that pip has put into a folder, as `pip install --target` does."""
    with suppress(OSError):
        return {record.name.partition("-")[0] for record in folder.glob("*.dist-info")}
    return set()


def _walk(value: Any, names: Mapping[int, str], deep: bool) -> Iterator[tuple[Any, str]]:
    """Yield each part of `value` with a label. A part that is met again is not entered again."""
    waiting, entered = [value], dict[int, tuple[int, Any]]()
    while waiting:
        part = waiting.pop()
        if type(part) in PLAIN_VALUES:
            yield part, repr(part)
        elif id(part) in names:
            yield part, f"named {names[id(part)]}"
        elif id(part) in entered:
            yield part, f"again {entered[id(part)][0]}"
        else:
            # Whether equal constants are one object differs from process to process.
            if not isinstance(part, tuple | frozenset | CodeType):
                entered[id(part)] = len(entered), part
            label, inner = _parts_of(part, deep)
            yield part, f"{label} with {len(inner)}"
            waiting += inner


def _parts_of(value: Any, deep: bool) -> Parts:
    """Return a label for an object, and the objects that it holds."""
    if inspect.isclass(value):
        return _parts_of_class(value)
    if inspect.isfunction(value):
        return _parts_of_function(value, deep)
    if inspect.ismodule(value):
        return value.__name__, []
    if inspect.iscode(value):
        return value.co_code.hex(), [*value.co_consts, *value.co_names]
    if inspect.ismethod(value):
        return "method", [value.__func__, value.__self__]
    if isinstance(value, property):
        return "property", [value.fget, value.fset]
    if type(value) in (list, tuple):
        return "sequence", list(value)
    if isinstance(value, set | frozenset):
        return "set", sorted(value, key=repr)
    if isinstance(value, Mapping):
        return "mapping", [part for pair in value.items() for part in pair]
    if hasattr(type(value), "__array_interface__"):
        return digest_of_arrays(value), []
    if hasattr(type(value), "requires_grad_") and hasattr(type(value), "detach"):
        return _parts_of_tensor(value)
    if hasattr(type(value), "named_modules"):
        return "module", [type(value), *attributes_of(value).items()]
    # Anything else counts as what it would be pickled as, and a decorator as what it wraps.
    inner = [type(value), inspect.getattr_static(value, "__wrapped__", None)]
    inner += [value.__func__] if isinstance(value, staticmethod | classmethod) else []
    try:
        return "object", [*inner, *map(_listed, value.__reduce_ex__(4))]
    except Exception:
        return "object", [*inner, getattr(value, "__dict__", None)]


def attributes_of(layer: Any) -> dict[str, Any]:
    """Return all that a torch module holds, without the serial numbers of its hooks."""
    tables = {name: getattr(layer, name) for name in ("_parameters", "_buffers", "_modules")}
    if "_c" in vars(layer) or "_actual_script_module" in vars(layer):
        attributes = {"training": layer.training, "code": getattr(layer, "code", "")}  # TorchScript
    elif "_orig_mod" in tables["_modules"]:
        attributes = {}  # The wrapper of torch.compile has only the compiler's own records.
    else:
        attributes = {
            name: list(value.values()) if "_hooks" in name and isinstance(value, dict) else value
            for name, value in vars(layer).items()
            if name not in (*tables, "_compiled_call_impl")
        }
    return attributes | {name: value for table in tables.values() for name, value in table.items()}


def hooks_of(tensor: Any) -> tuple[list[Any], list[Any]]:
    """Return the hooks on a tensor's gradient, and those that run once it has been added up."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def _listed(part: Any) -> Any:
    """Return a finite iterator, as `__reduce_ex__` gives for a container's items, as a list."""
    return list(part) if isinstance(part, Iterator) and hasattr(part, "__length_hint__") else part


def _parts_of_tensor(tensor: Any) -> Parts:
    """Label a tensor by its type and values. Its parts are its hooks."""
    if hasattr(tensor, "materialize") or tensor.is_meta:
        return "tensor without values", []
    values = tensor.dequantize() if tensor.is_quantized else tensor
    if "sparse" in str(tensor.layout):
        entries = tensor.to_sparse().coalesce()
        values = {str(tensor.shape): entries.indices(), "values": entries.values()}
    return f"{tensor.dtype} {digest_of_arrays(values)}", list(hooks_of(tensor))


def _parts_of_class(kind: type) -> Parts:
    """Label a library's class by its name alone. A user's own counts with all its members."""
    if not is_users_class(kind):
        return f"{kind.__module__}.{kind.__qualname__}", []
    members = {name: item for name, item in vars(kind).items() if not _CLASS_RECORDS.match(name)}
    return kind.__qualname__, [members, *kind.__bases__]


def _parts_of_function(function: FunctionType, deep: bool) -> Parts:
    """Return a function's code, defaults and closure, and if `deep` the globals that it reads.

    A library's function counts only by its name and its closure.
    """
    code, enclosed = function.__code__, []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has not been set yet.
            enclosed.append(cell.cell_contents)
    if not is_users_file(code.co_filename):
        return code.co_qualname, enclosed
    inner = [code, function.__defaults__, function.__kwdefaults__, *enclosed]
    if deep:
        variables, attributes = _names_in(code)
        inner += [function.__globals__.get(name) for name in variables]
        for module in list(filter(inspect.ismodule, inner)):
            if is_users_file(getattr(module, "__file__", None) or "<frozen>"):
                inner += [vars(module).get(name) for name in attributes]
    return "function", inner


def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """List the global variables that code reads, and all names that it uses, nested code too."""
    steps = dis.get_instructions(code)
    variables = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    names = list(code.co_names)
    for nested in map(_names_in, filter(inspect.iscode, code.co_consts)):
        variables += nested[0]
        names += nested[1]
    return variables, names
