"""Python values in a scenario: how they are made plain, and how objects are kept.

Settings hold only what a file could, so that they can be compared, stored and printed. A user's
module, function or array therefore stands in them as a name made from its contents, and that name
carries a private copy of it. The copy lives as long as some settings hold the name.
"""

import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self
from weakref import WeakValueDictionary

from pydantic import PlainValidator, WithJsonSchema

from dropsde.errors import InputError, ScenarioError
from dropsde.scenario.contents import digest_of, digest_of_arrays, hooks_of, is_sparse, reaches
from dropsde.scenario.settings import Block

_PREFIX = "python-object-"


class NamedObject(str):
    """A string that names a Python object by its contents, and has a copy of it as `value`."""

    value: Any
    is_data: bool
    # A copy still shares its code, and the globals that the code reads, with the user.
    _code_digest: str | None
    # What others have computed from the value, to be dropped with it.
    derived: dict[Any, Any]

    @classmethod
    def of(cls, value: Any, key: str = "", is_data: bool = False) -> Self:
        """Copy an object that was given under `key`. Data is named by its values alone."""
        if is_data and is_sparse(value):
            value = value.tocoo()  # One of scipy's formats is a dict, and would pass for keywords.
        try:
            named = cls(_PREFIX + (digest_of_arrays if is_data else digest_of)(value))
            named.value = copy_of(dict(value) if is_data and isinstance(value, Mapping) else value)
        except (TypeError, ValueError, RuntimeError, RecursionError) as error:
            remedy = "Give an array, a function, or a function that builds the object."
            raise ScenarioError(f"cannot be copied ({error}). {remedy}", key) from None
        named._code_digest = digest_of(named.value) if callable(value) else None
        named.is_data, named.derived = is_data, {}
        _alive[id(named)] = named
        return named

    def up_to_date(self) -> Self:
        """Return itself, or a new name if what its code reads has changed since it was given."""
        changed = self._code_digest and self._code_digest != digest_of(self.value)
        return self.of(self.value) if changed else self

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class LiveObjects(tuple[NamedObject, ...]):
    """A tuple that keeps objects alive in this process, and is empty once it is pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return LiveObjects, ()

    def __deepcopy__(self, memo: Any) -> Self:
        return self


_alive: WeakValueDictionary[int, NamedObject] = WeakValueDictionary()


def is_object(name: str) -> bool:
    """Tell whether a setting names a Python object, and not a file."""
    return name.startswith(_PREFIX)


def find_object(name: str) -> NamedObject:
    """Find the object behind a name, which may have been read back from stored results."""
    if isinstance(name, NamedObject):
        return name
    for named in given_objects():
        if named == name:
            return named
    raise InputError(f"{name} was given from Python and is not stored. Pass it again from there.")


def object_called(name: str) -> Any:
    """Return the copy of the object that has this name."""
    return find_object(name).value


def given_objects() -> list[NamedObject]:
    """Return every object that a scenario of this process still holds."""
    return list(_alive.values())


def objects_in(value: Any) -> Iterator[NamedObject]:
    """Yield every object in nested lists and dicts."""
    if isinstance(value, NamedObject):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from objects_in(item)


def file_of(code: str) -> Path | None:
    """Return the file that a reference to code names, or None if it is an object."""
    return None if is_object(code) else Path(code.rpartition(":")[0])


def copy_of(value: Any) -> Any:
    """Return a deep copy of an array, a dict of arrays or a torch module. Code stays shared."""
    if type(value) is dict:
        return {name: copy_of(item) for name, item in value.items()}
    if hasattr(type(value), "named_modules"):
        return _copy_of_module(value)
    return value.detach().clone() if hasattr(type(value), "detach") else copy.deepcopy(value)


def _copy_of_module(module: Any) -> Any:
    """Also copy what torch will not: computed tensors, lazy buffers and hooks on gradients."""
    if tied := tied_by_memory(module):
        raise ValueError(tied)
    copies: dict[int, Any] = {}
    for layer in module.modules():
        for tensor in (*vars(layer).values(), *layer.buffers(recurse=False)):
            if hasattr(tensor, "materialize"):
                copies[id(tensor)] = type(tensor)(dtype=tensor.dtype)
            elif getattr(tensor, "grad_fn", None):
                copies[id(tensor)] = tensor.detach().clone()
    duplicate = copy.deepcopy(module, copies)
    for original, parameter in zip(module.parameters(), duplicate.parameters(), strict=True):
        on_gradient, after_gradient = copy.deepcopy(hooks_of(original), copies)
        for hook in on_gradient:
            parameter.register_hook(hook)
        for hook in after_gradient:
            parameter.register_post_accumulate_grad_hook(hook)
    if reaches(duplicate, set(map(id, (module, *module.parameters(), *module.buffers())))):
        raise ValueError("a lambda or an inner function of the copy would still use the original")
    return duplicate


def tied_by_memory(module: Any) -> str:
    """Say which two parameters of a module lie in the same memory, if any do."""
    owners: dict[int, str] = {}
    for name, parameter in module.named_parameters():
        is_plain = not (hasattr(parameter, "materialize") or parameter.is_sparse)
        address = parameter.data_ptr() if is_plain else 0
        if address and owners.setdefault(address, name) != name:
            return f"{owners[address]} and {name} are tied by their memory, not as one parameter"
    return ""


def _read_array(name: object) -> object:
    if not (isinstance(name, str) and is_object(name)):
        raise ScenarioError("needs an array from Python. For a file, use kind: table.")
    return name


def _read_code(reference: object) -> object:
    if isinstance(reference, str) and is_object(reference):
        return reference
    file, _, name = str(reference).rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise ScenarioError("needs a Python file and a name in it, such as my_model.py:features.")
    return f"{Path(file).absolute()}:{name}"


# They are typed as Any, because pydantic would turn a `NamedObject` into plain text.
Array = Annotated[Any, PlainValidator(_read_array), WithJsonSchema({"type": "string"})]
Code = Annotated[Any, PlainValidator(_read_code), WithJsonSchema({"type": "string"})]


CODE_KEY = r"model\.(features|loss|module)|criterion\.loss|record\.measure\.[^.]+"
_HOLDS_CODE = re.compile(rf"(^|\.)({CODE_KEY})\.$")
_HOLDS_DATA = re.compile(r"(^|\.)data\.[xy](_test)?\.$")
# The parts of a key that users choose, and whose letter case therefore counts.
_CHOSEN_NAME = re.compile(r"^cases\.[^.]*$|\bmeasure\.[^.]+$|(?<=\barguments\.).+", re.IGNORECASE)


def plain(value: Any, path: str = "") -> Any:
    """Return a scenario's values as the lists and dicts that a file would give.

    Code, data and other objects become `NamedObject`s. Keys go into lower case, unless they name a
    case, a measurement or a builder's argument. `path` is the dotted key of `value`, with a dot at
    its end.
    """
    is_axis = path.startswith("sweep.") and _is_list(value)
    if value is None or isinstance(value, str):
        return value
    if path.startswith("sweep.") and isinstance(value, Mapping) and _moves_with_a_key(value):
        return _plain_companion(value, path)
    if _HOLDS_DATA.search(path) and not is_axis:
        return NamedObject.of(value, path.removesuffix("."), is_data=True)
    if _HOLDS_CODE.search(path) and not (is_axis or isinstance(value, Mapping)):
        return NamedObject.of(value, path.removesuffix("."))
    is_argument = "model.arguments." in path and not path.endswith("model.arguments.")
    if is_argument and not is_axis and _would_change(value, path.startswith("sweep.")):
        return NamedObject.of(value, path.removesuffix("."))
    if hasattr(type(value), "tolist"):
        # A builder gets an array as an array, unless that lists the values of a sweep.
        stays = is_argument and value.ndim and not path.startswith("sweep.")
        return NamedObject.of(value, path.removesuffix(".")) if stays else value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _is_list(value):
        return [plain(item, path) for item in value]
    if hasattr(type(value), "model_dump") and not is_argument:
        value = value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return _plain_block(value, path)
    is_other_type = is_argument and not isinstance(value, int | float)
    return NamedObject.of(value, path.removesuffix(".")) if is_other_type else value


def _moves_with_a_key(block: Mapping[Any, Any]) -> bool:
    return any(str(key).lower() == "with" and isinstance(block[key], str) for key in block)


def _plain_companion(block: Mapping[Any, Any], path: str) -> Block:
    """Read {with: KEY, values: ...} in a sweep. The values are those of the key at `path`."""
    companion = {str(key).lower(): item for key, item in block.items()}
    (leader,) = _plain_block({companion["with"]: None}, "sweep.")
    return {key: plain(item, path) for key, item in companion.items()} | {"with": leader}


def _would_change(argument: Any, is_swept: bool) -> bool:
    """Tell whether a builder's argument would come out as another thing, if made plain."""
    if isinstance(argument, Mapping):
        return not all(isinstance(key, str) for key in argument)
    return isinstance(argument, tuple | range | os.PathLike) and not is_swept


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _plain_block(mapping: Mapping[Any, Any], path: str) -> Block:
    block: Block = {}
    for typed, item in mapping.items():
        key = str(typed)
        if not key.startswith("cases."):
            chosen = _CHOSEN_NAME.search(path + key)
            start = max(0, chosen.start() - len(path)) if chosen else len(key)
            key = key[:start].lower() + key[start:]
        if key in block:
            raise ScenarioError("is given twice. Remove one.", path + key)
        block[key] = plain(item, f"{path}{key}.")
    return block
