"""What tells two runs apart: their settings, or their numbers."""

from contextlib import suppress
from typing import Any

import xarray as xr

from dropsde.data.source import load_data
from dropsde.errors import InputError, printable
from dropsde.results.statistics import spread_over
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.paths import names_file, short_names
from dropsde.scenario.settings import Block, leaves

# A change in one of these mostly loses no cell, so it is named only if nothing else has changed.
_RARELY_THE_CAUSE = {"engine", "device", "start"}
_EXAMINED_CELLS = 50


def settings_of(scenario: Scenario) -> Block:
    """Return the values by dotted key. A swept key has its list of values, and a file its name."""
    settings = _flattened(scenario, exclude={"sweep"})
    files = {key: value for key, value in settings.items() if names_file(key, value)}
    names = short_names(files.values())
    settings |= {key: printable(names[path]) for key, path in files.items()}
    swept: dict[str, Any] = {axis.key: list(axis.labels) for axis in scenario.coordinates}
    for axis in scenario.axes:
        swept |= {f"sweep.{companion.key}.with": axis.key for companion in axis.companions}
    return settings | swept


def differing(first: Block, second: Block) -> list[str]:
    """List the keys that two flat dicts of settings do not agree on."""
    return [key for key in first | second if first.get(key) != second.get(key)]


def keys_that_lose(old: Scenario, new: Scenario) -> list[str]:
    """Name the keys by which `new` drops cells, replicas or baselines that `old` has."""
    kept = {cell: _flattened(cell) for cell in new.cells.values()}
    lost = [cell for cell in old.cells.values() if cell not in kept]
    keys: list[str] = []
    for cell in spread_over(lost, _EXAMINED_CELLS):
        settings = _flattened(cell)
        candidates = ((differing(settings, flat), other) for other, flat in kept.items())
        changed, nearest = min(candidates, key=lambda pair: (len(pair[0]), pair[0]))
        keys += [key for key in changed if _changes_the_job(key, cell, nearest)]
    # Another kind has other keys, which are no causes of their own.
    blocks = tuple(key.removesuffix("kind") for key in keys if key.endswith(".kind"))
    keys = [key for key in keys if key.endswith(".kind") or not key.startswith(blocks)]
    if old.replicas > new.replicas:
        keys.append("replicas")
    if not set(old.baselines) <= set(new.baselines):
        keys.append("baselines")
    return list(dict.fromkeys([key for key in keys if key not in _RARELY_THE_CAUSE] or keys))


def _changes_the_job(key: str, old: Cell, new: Cell) -> bool:
    """Tell whether the change of one key, from the cell `old` to `new`, makes it another job.

    A key that says where data is, or how to read it, does so only if other values are then read.
    """
    block, _, name = key.partition(".")
    if block != "data" or not (old.data and new.data) or old.data.kind != new.data.kind:
        return True
    name = name.partition(".")[0]
    if name not in set(old.data.keys_covered_by_checksum) & set(new.data.keys_covered_by_checksum):
        return True
    with suppress(InputError, OSError):
        as_before = new.data.model_copy(update={name: getattr(old.data, name)})
        return load_data(as_before).checksum != load_data(new.data).checksum
    return False


def _flattened(cell: Cell, exclude: set[str] | None = None) -> Block:
    """Return the settings that are not null, by dotted key."""
    return leaves(cell.model_dump(mode="json", exclude_none=True, exclude=exclude, warnings=False))


def group_with_other_losses(old: xr.DataTree, new: xr.DataTree) -> str:
    """Name the run or a baseline whose losses differ beyond rounding, where both trees have any."""
    groups = {"the run": (old, new)} | {
        f"the {name} baseline": (old.children[name], node)
        for name, node in new.children.items()
        if name in old.children and "loss" in node.data_vars
    }
    for name, (first, second) in groups.items():
        losses = first.dataset["loss"], second.dataset["loss"]
        before, now = xr.align(*losses, join="inner", exclude=["snapshot"])
        if before.dims == now.dims:
            shared = {"snapshot": slice(min(before.sizes["snapshot"], now.sizes["snapshot"]))}
            stored, computed = before[shared].values, now[shared].values
            if (abs(stored - computed) > 1e-3 * abs(stored) + 1e-6 * abs(stored[..., :1])).any():
                return name
    return ""
