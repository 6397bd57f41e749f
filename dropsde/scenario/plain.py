"""Whatever users build scenarios from, as the plain values that a file would give."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dropsde.errors import ScenarioError
from dropsde.scenario.objects import Held
from dropsde.scenario.settings import Block

CODE_KEY = r"model\.(features|loss|module)|criterion\.loss|record\.measure\.[^.]+"
_HOLDS_CODE = re.compile(rf"(^|\.)({CODE_KEY})\.$")
_HOLDS_DATA = re.compile(r"(^|\.)data\.[xy](_test)?\.$")
# The parts of a key that users choose, and whose letter case therefore counts.
_CHOSEN_NAME = re.compile(r"^cases\.[^.]*$|\bmeasure\.[^.]+$|(?<=\barguments\.).+", re.IGNORECASE)


def plain(value: Any, path: str = "") -> Any:
    """Return plain lists and dicts, in which any other object is `Held`.

    Keys go into lower case, unless they name a case, a measurement or a builder's argument.
    """
    is_axis = path.startswith("sweep.") and _is_list(value)
    if value is None or isinstance(value, str):
        return value
    if _HOLDS_DATA.search(path) and not is_axis:
        return Held.of(value, path.removesuffix("."), is_data=True)
    if _HOLDS_CODE.search(path) and not (is_axis or isinstance(value, Mapping)):
        return Held.of(value, path.removesuffix("."))
    is_argument = "model.arguments." in path and not path.endswith("model.arguments.")
    if is_argument and not is_axis and _would_change(value, path.startswith("sweep.")):
        return Held.of(value, path.removesuffix("."))
    if hasattr(type(value), "tolist"):
        # A builder gets an array as an array, unless that lists the values of a sweep.
        stays = is_argument and value.ndim and not path.startswith("sweep.")
        return Held.of(value, path.removesuffix(".")) if stays else value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _is_list(value):
        return [plain(item, path) for item in value]
    if hasattr(type(value), "model_dump") and not is_argument:
        value = value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return _plain_block(value, path)
    is_object = is_argument and not isinstance(value, int | float)
    return Held.of(value, path.removesuffix(".")) if is_object else value


def _would_change(argument: Any, is_swept: bool) -> bool:
    """Tell whether a builder's argument would come out as another thing, if made plain."""
    if isinstance(argument, Mapping):
        return not all(isinstance(key, str) for key in argument)
    return isinstance(argument, tuple | range | os.PathLike) and not is_swept


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _plain_block(given: Mapping[Any, Any], path: str) -> Block:
    block: Block = {}
    for typed, item in given.items():
        key = str(typed)
        if not key.startswith("cases."):
            chosen = _CHOSEN_NAME.search(path + key)
            start = max(0, chosen.start() - len(path)) if chosen else len(key)
            key = key[:start].lower() + key[start:]
        if key in block:
            raise ScenarioError("is given twice. Remove one.", path + key)
        block[key] = plain(item, f"{path}{key}.")
    return block
