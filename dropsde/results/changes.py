"""Which settings tell two scenarios apart."""

from typing import Any

import xarray as xr

from dropsde.errors import printable
from dropsde.results.statistics import spread_over
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.paths import names_file, short_names
from dropsde.scenario.settings import Block, leaves

# A change in these alone loses no cell: it is the data's contents that count, for one.
_RARELY_THE_CAUSE = {
    "data.path",
    "data.test_path",
    "data.repeats",
    "data.row_numbers",
    "engine",
    "device",
    "start",
}
_EXAMINED_CELLS = 50


def settings_of(scenario: Scenario) -> Block:
    """Return the values by dotted key. A swept key has its list of values, and a file its name."""
    settings = _dumped(scenario, exclude={"sweep"})
    files = {key: value for key, value in settings.items() if names_file(key, value)}
    names = short_names(files.values())
    settings |= {key: printable(names[path]) for key, path in files.items()}
    swept: dict[str, Any] = {axis.key: list(axis.labels) for axis in scenario.axes}
    return settings | swept


def differing(first: Block, second: Block) -> list[str]:
    return [key for key in first | second if first.get(key) != second.get(key)]


def keys_that_lose(old: Scenario, new: Scenario) -> list[str]:
    """Name the keys by which `new` drops cells, replicas or baselines that `old` has."""
    kept = set(new.cells.values())
    lost = [cell for cell in old.cells.values() if cell not in kept]
    candidates = [_dumped(cell) for cell in kept] if lost else []
    keys: list[str] = []
    for cell in map(_dumped, spread_over(lost, _EXAMINED_CELLS)):
        keys += min((differing(cell, other) for other in candidates), key=lambda k: (len(k), k))
    # Another kind has other keys, which are no causes of their own.
    kinds = [key.removesuffix("kind") for key in keys if key.endswith(".kind")]
    keys = [key for key in keys if key.endswith(".kind") or not key.startswith(tuple(kinds))]
    keys += ["replicas"] * (old.replicas > new.replicas)
    keys += ["baselines"] * (not set(old.baselines) <= set(new.baselines))
    return list(dict.fromkeys([key for key in keys if key not in _RARELY_THE_CAUSE] or keys))


def _dumped(cell: Cell, exclude: set[str] | None = None) -> Block:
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
