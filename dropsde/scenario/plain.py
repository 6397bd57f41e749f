"""Whatever users build scenarios from, as the plain values that a file would give."""

import os
import re
from collections.abc import Mapping
from typing import Any

from dropsde.errors import ScenarioError
from dropsde.scenario.objects import Held
from dropsde.scenario.settings import Block

CODE_KEY = r"model\.(features|loss|module)|record\.measure\.[^.]+"
_HOLDS_OBJECT = re.compile(rf"(^|\.)({CODE_KEY}|data\.[xy])\.$")


def plain(value: Any, path: str = "") -> Any:
    """Return plain lists and dicts. Keys go into lower case, unless they name a case or a
    measurement."""
    if _HOLDS_OBJECT.search(path) and not _is_typed(value, path):
        return Held.of(value, path.removesuffix("."))
    if isinstance(value, Held):
        return value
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
        own_name = re.search(r"^cases\.[^.]*$|\bmeasure\.[^.]+$", f"{path}{typed}")
        key = str(typed) if own_name or str(typed).startswith("cases.") else str(typed).lower()
        if key in block:
            raise ScenarioError("is given twice. Remove one.", path + key)
        block[key] = plain(item, f"{path}{key}.")
    return block


def _is_typed(value: Any, path: str) -> bool:
    """Tell whether it is text, a block or an axis of a sweep, and so no Python object."""
    is_axis = path.startswith("sweep.") and isinstance(value, list | tuple)
    return value is None or is_axis or isinstance(value, str | Mapping)
