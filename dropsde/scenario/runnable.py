"""Checks that a scenario must pass to be run, beyond those that it needs to be read.

A results folder holds its scenario, which is read whenever the folder is opened. A rule that may
become stricter therefore belongs here, where it cannot lock anyone out of stored results.
"""

import re
from collections.abc import Collection

from dropsde.errors import ScenarioError
from dropsde.scenario.cell import Cell
from dropsde.scenario.names import refuse_clashing_names
from dropsde.scenario.scenario import Scenario
from dropsde.scenario.sweep import Axis, value_at

MAX_EXTRA_NOISES = 32
# netCDF holds text as UTF-8 that ends at a null character, and UTF-8 has no surrogates.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def check_runnable(scenario: Scenario) -> None:
    """Raise a `ScenarioError` if a limit is passed, a key does nothing, or a name is unfit."""
    cells = list(scenario.cells.values())
    for cell in cells:
        cell.model.check_limits()
        _check_noises(cell)
    _refuse_idle_keys(cells, {axis.key for axis in scenario.coordinates})
    refuse_clashing_names({axis.key: axis.name for axis in scenario.coordinates}, cells)
    for axis in scenario.coordinates:
        _refuse_unstorable_labels(axis)


def refuse_code_from_files(scenario: Scenario, under: str = "") -> None:
    """Raise an error if a key that begins with `under` would run a Python file.

    A scenario may come from anyone, so its files run only with the user's consent, `allow_code`.
    """
    with scenario.locating_errors():
        for cell in scenario.cells.values():
            for key, file in cell.code_files.items():
                if key.startswith(under):
                    remedy = "If you trust it, add --allow-code (from Python, allow_code=True)."
                    raise ScenarioError(f"this runs the code in {file}. {remedy}", key)


def _check_noises(cell: Cell) -> None:
    """Refuse too many noises, and slow time where there is no single variance to define it."""
    if (count := len(cell.noises) - 1) > MAX_EXTRA_NOISES:
        problem = f"has {count:,} noises; the limit is {MAX_EXTRA_NOISES}."
        raise ScenarioError(f"{problem} One noise can act at a list of places.", "extra_noise")
    if cell.dynamics.slow_duration and cell.noise.relative:
        problem = "slow time needs one variance, and each dropout has its own."
        remedy = f"Give noise.{cell.noise.strength_key} without `relative`, or the real length."
        raise ScenarioError(f"{problem} {remedy}", "dynamics.slow_duration")
    has_times = any(scheduled.times for scheduled in cell.schedules.values())
    if cell.dynamics.slow_duration and cell.start and has_times:
        problem = "slow time cannot follow a schedule's `times` on the clock of an earlier run."
        remedy = "Leave `times` out, or give the real length."
        raise ScenarioError(f"{problem} {remedy}", "dynamics.slow_duration")


def _refuse_idle_keys(cells: Collection[Cell], swept: set[str]) -> None:
    """Refuse a key that acts in none of the cells that set it.

    One is enough, because a sweep or a case may reach kinds to which a shared key means nothing.
    """
    idle_by_cell = [(cell, cell.idle_keys) for cell in cells]
    reasons = {
        key: reason
        for cell, idle in idle_by_cell
        for key, reason in idle.items()
        if _is_set(cell, key)
    }
    for key, reason in reasons.items():
        if not any(key not in idle and _is_set(cell, key) for cell, idle in idle_by_cell):
            typed = f"sweep.{key}" if key in swept else key
            raise ScenarioError(f"does nothing, because {reason}", typed)


def _is_set(cell: Cell, key: str) -> bool:
    """Tell whether a key differs from its default, which a stored scenario spells out."""
    parent, _, name = key.rpartition(".")
    block = value_at(cell, parent)
    field = type(block).model_fields.get(name) if block else None
    return field is not None and getattr(block, name) != field.default


def _refuse_unstorable_labels(axis: Axis) -> None:
    for label in axis.labels:
        if character := _UNSTORABLE.search(str(label)):
            problem = f"{label!a} holds the character {character[0]!a}, which cannot be stored."
            key = "cases" if axis.key == "cases" else f"sweep.{axis.key}"
            raise ScenarioError(f"{problem} Remove it.", key)
