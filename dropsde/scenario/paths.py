"""Making a scenario's paths absolute when it is read, and relative when it is stored.

In memory they are absolute, so that a scenario runs from anywhere. What is stored or passed on must
not name the user's folders: a results folder holds paths relative to itself, and pages and labels
hold only the files' names.
"""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Any

from dropsde.scenario import yaml_text
from dropsde.scenario.objects import CODE_KEY, is_object

_FILE_KEY = re.compile(rf"(^|\.)({CODE_KEY}|data\.(test_)?path|start)$")


def names_file(key: str, value: Any) -> bool:
    """Tell whether the value at a dotted key is the path of a file or a folder."""
    if not isinstance(value, str) or "model.arguments." in key:
        return False
    return bool(value and not is_object(value) and _FILE_KEY.search(key))


def absolute(path: str, folder: Path = Path()) -> str:
    """Return a path that starts at `folder` as an absolute one without `..`.

    Symbolic links are resolved only up to the last `..`, where they decide its meaning.
    """
    parts = (folder / os.path.expanduser(path)).absolute().parts  # noqa: PTH111
    climbs = max((k + 1 for k, part in enumerate(parts) if part == ".."), default=1)
    return str(Path(os.path.realpath(Path(*parts[:climbs])), *parts[climbs:]))


def map_paths(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    """Return a scenario's nested lists and dicts with `change` applied to every path."""
    if isinstance(value, dict) and isinstance(value.get("with"), str) and "values" in value:
        # A key that moves with another in a sweep.
        return value | {"values": map_paths(value["values"], change, key)}
    if isinstance(value, dict):
        return {name: map_paths(item, change, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [map_paths(item, change, key) for item in value]
    return change(value) if names_file(key, value) else value


def relative_to(folder: Path, text: str) -> str:
    """Return a scenario's text as it is stored in `folder`."""
    return _rewritten(text, lambda path: _seen_from(folder.resolve(), Path(path)))


def anchored_at(folder: Path, text: str) -> str:
    """Return the text of a scenario that is stored in `folder`, with absolute paths again."""
    return _rewritten(text, lambda path: absolute(path, folder))


def without_folders(text: str) -> str:
    """Return a scenario's text for a page, with only the names of its files."""
    paths: list[str] = []

    def note(path: str) -> str:
        paths.append(path)
        return path

    _rewritten(text, note)
    return _rewritten(text, short_names(paths).__getitem__)


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """Give each path the fewest of its last parts that tell it from the others."""
    parts = {path: PurePath(path).parts for path in paths}
    names = {}
    for path, whole in parts.items():
        others = set(parts.values()) - {whole}
        length = 1
        while any(other[-length:] == whole[-length:] for other in others):
            length += 1
        names[path] = PurePath(*whole[-length:]).as_posix()
    return names


def _seen_from(folder: Path, path: Path) -> str:
    """Write a path so that it moves with a project, and does not pass through the user's name."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    for spelling in (home, home.resolve()) if home.name else ():
        if path.is_relative_to(spelling) and not folder.is_relative_to(spelling):
            return ("~" / path.relative_to(spelling)).as_posix()
    # What shares no folder with the results, such as a system's data set, does not move with them.
    if path.parts[:2] != folder.parts[:2]:
        return str(path)
    relative = Path(os.path.relpath(path, folder)).as_posix()
    return f"./{relative}" if relative.startswith("~") else relative


def _rewritten(text: str, change: Callable[[str], str]) -> str:
    """Return a scenario's text with `change` applied to its paths, or as it is if none changes."""
    document = yaml_text.Document(text, "the stored scenario").value
    changed = map_paths(document, change)
    return text if changed == document else yaml_text.write(changed)
