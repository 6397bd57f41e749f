"""Applying `--set KEY=VALUE`, which overrides a scenario's file, its cases and its sweep."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from dropsde.errors import ScenarioError
from dropsde.scenario.cell import Cell
from dropsde.scenario.objects import plain
from dropsde.scenario.schedule import is_schedule
from dropsde.scenario.settings import (
    Block,
    accepts,
    explained,
    is_within,
    known_keys,
    leaves,
    merged,
)
from dropsde.scenario.sweep import Sweep, is_companion, is_range

_SCENARIO_KEYS = ("replicas", "baselines", "analyses", "sweep", "cases")


def overridden(document: Block, changes: Mapping[str, Any]) -> Block:
    """Return a scenario that is not yet validated, with each dotted key of `changes` set."""
    document = original = plain(document)
    with explained():
        for key, value in plain(dict(changes)).items():
            document = _set(document, key, value)
    return _with_matching_companions(original, document) if changes else document


def _with_matching_companions(original: Block, document: Block) -> Block:
    """Where overrides have picked some of an axis's values, pick the same of its companions.

    A companion that was given new values keeps those.
    """
    try:
        before, after = Sweep.of(original), Sweep.of(document)
    except (ScenarioError, ValidationError):  # The scenario will say what is wrong, if it still is.
        return document
    for key, leader in after.leaders.items():
        old, picked = before.sweep.get(leader, ()), after.sweep.get(leader, ())
        is_untouched = before.as_typed().get(key) == after.as_typed()[key]
        if (
            is_untouched
            and len(after.sweep[key]) == len(old)
            and picked
            and all(value in old for value in picked)
        ):
            after.sweep[key] = tuple(after.sweep[key][old.index(value)] for value in picked)
    return document | {"sweep": after.as_typed()} if after.leaders else document


def _set(document: Block, key: str, value: Any) -> Block:
    """Apply one override, which may name an axis, a case, a whole block or a single setting."""
    if key in _SCENARIO_KEYS:
        return document | {key: value}
    axes_and_cases = Sweep.of(document)
    sweep = axes_and_cases.as_typed()
    cases = dict(axes_and_cases.cases)
    section, _, rest = key.partition(".")
    if section == "sweep":
        axes = sweep | {rest: value}
        return document | {"sweep": {name: axis for name, axis in axes.items() if axis is not None}}
    if section == "cases":
        typed, _, inner = rest.partition(".")
        name = next(
            (name for name in (typed, *cases) if name in cases and name.lower() == typed.lower()),
            typed,
        )
        return document | {
            "cases": cases | {name: cases.get(name, {}) | {inner: value} if inner else value}
        }

    if key in sweep and (isinstance(value, list) or is_range(value) or is_companion(value)):
        if key in axes_and_cases.leaders and not is_companion(value):
            value = sweep[key] | {"values": value}
        return document | {"sweep": sweep | {key: value}}
    if isinstance(value, dict) and value and key not in sweep and not is_schedule(value):
        # A block is its keys one by one, after its kind has replaced any block of another.
        if "kind" in value:
            document = _set_one(document, key, {"kind": value["kind"]}, axes_and_cases)
        for inner, item in value.items():
            document = _set(document, f"{key}.{inner}", item)
        return document
    return _set_one(document, key, value, axes_and_cases)


def _set_one(document: Block, key: str, value: Any, axes_and_cases: Sweep) -> Block:
    """Set one setting everywhere: in the base, in the cases that would undo it, and on its axis."""
    sweep, cases = axes_and_cases.as_typed(), dict(axes_and_cases.cases)
    blocks = {name: merged(Cell, document, case) for name, case in cases.items()}
    if key in sweep:
        sweep[key] = (value,)
    for swept in sweep.keys() - {key}:
        if is_within(key, swept) or _displaces(document, swept, key):
            remedy = f"Remove that axis first, with --set sweep.{swept}=null."
            raise ScenarioError(f"the sweep over {swept} would undo this. {remedy}", key)

    # A case may lack the key, as it may lack a swept one.
    cases_with_key = [name for name, block in blocks.items() if accepts(Cell, block, key)]
    for name in cases_with_key:
        if any(is_within(typed, key.partition(".")[0]) for typed in cases[name]):
            kept = {typed: old for typed, old in cases[name].items() if typed != key}
            cases[name] = kept | {key: value}
    if accepts(Cell, document, key) or not (cases_with_key or key in sweep):
        known = [name for block in (document, *blocks.values()) for name in known_keys(Cell, block)]
        if key not in known and (meant := [name for name in known if name.endswith(f".{key}")]):
            raise ScenarioError(f"unknown key. Did you mean '{meant[0]}'?", key)
        document = merged(Cell, document, {key: value})
    return document | {"sweep": sweep, "cases": cases}


def _displaces(document: Block, swept: str, key: str) -> bool:
    """Tell whether setting `swept` drops `key`, as `steps` drops `epochs`."""
    with_key = merged(Cell, document, {key: 0})
    alternatives = swept.rpartition(".")[0] == key.rpartition(".")[0] and not swept.endswith("kind")
    return (
        alternatives
        and key in leaves(with_key)
        and key not in leaves(merged(Cell, with_key, {swept: 0}))
    )
