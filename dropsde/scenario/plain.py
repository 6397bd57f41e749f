"""Whatever users build scenarios from, as the plain values that a file would give."""

import os
from collections.abc import Mapping
from typing import Any

from dropsde.errors import ScenarioError
from dropsde.scenario.objects import OBJECT_KEYS, name_for
from dropsde.scenario.settings import Block


def plain(value: Any, path: str = "") -> Any:
    """Plain lists and dicts, with every key in lower case except the names of cases."""
    if path.endswith(tuple(f".{key}." for key in OBJECT_KEYS)) and not _is_typed(value, path):
        return name_for(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [plain(item, path) for item in value]
    if hasattr(value, "model_dump"):
        value = value.model_dump(exclude_none=True)
    if not isinstance(value, Mapping):
        return value
    block: Block = {}
    for typed, item in value.items():
        key = (
            str(typed)
            if path == "cases." or str(typed).startswith("cases.")
            else str(typed).lower()
        )
        if key in block:
            raise ScenarioError("is given twice. Remove one.", path + key)
        block[key] = plain(item, f"{path}{key}.")
    return block


def _is_typed(value: Any, path: str) -> bool:
    """Whether it is text, a case of that name, or an axis of a sweep, and so no Python object."""
    is_axis = path.startswith("sweep.") and isinstance(value, list | tuple)
    return value is None or is_axis or isinstance(value, str | Mapping)
