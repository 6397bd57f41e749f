"""A scenario's sweep and cases, and their expansion into one cell for each combination."""

import itertools
import json
import math
from collections import Counter
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, TypeGuard

from pydantic import BeforeValidator, Field, model_validator

from dropsde.errors import ScenarioError, suggest
from dropsde.scenario.cell import Cell
from dropsde.scenario.names import dimension_names
from dropsde.scenario.schedule import Scheduled, is_schedule
from dropsde.scenario.settings import (
    Block,
    Number,
    Settings,
    Whole,
    accepts,
    explained,
    is_within,
    known_keys,
    leaves,
    merged,
    takes_whole_numbers,
)

MAX_CELLS = 20_000
_LENGTH_AND_STEP = [
    f"dynamics.{key}" for key in ["duration", "slow_duration", "steps", "epochs", "dt"]
]

Label = bool | float | int | str
# A cell's position along each axis.
Index = tuple[int, ...]


@dataclass(frozen=True)
class Axis:
    """One dimension of the results. `key` is the swept key, or "cases".

    Its `companions` are the keys that move `with` it. Each has a label at every position, and is a
    coordinate on this dimension.
    """

    name: str
    key: str
    labels: tuple[Label, ...]
    companions: tuple["Axis", ...] = ()

    @property
    def coordinates(self) -> tuple["Axis", ...]:
        """The axis itself, and then its companions."""
        return self, *self.companions

    @property
    def isolates_its_key(self) -> bool:
        """Whether its cells differ in nothing else, apart from how long and how finely they run."""
        return all(companion.key in _LENGTH_AND_STEP for companion in self.companions)

    def position_of(self, value: object) -> int | None:
        """Find a value along the axis, also where mixed types have made the labels text."""
        value = value.tolist() if hasattr(value, "tolist") else value
        for position, label in enumerate(self.labels):
            if isinstance(label, str):
                if label == as_text(value):
                    return position
            # To Python, True is 1.
            elif label == value and isinstance(label, bool) == isinstance(value, bool):
                return position
        return None


class Range(Settings):
    """Evenly spaced values for an axis, typed as {from, to, points, spacing}."""

    start: Number
    to: Number
    points: Annotated[Whole, Field(ge=2, le=MAX_CELLS)]
    spacing: Literal["linear", "log"] = "linear"

    @model_validator(mode="after")
    def _logarithms_exist(self) -> Self:
        if self.spacing == "log" and min(self.start, self.to) <= 0:
            raise ScenarioError("log spacing needs both ends above 0.", "spacing")
        return self

    def values(self) -> list[float]:
        shares = [k / (self.points - 1) for k in range(self.points)]
        if self.spacing == "log":
            exact = [self.start ** (1 - share) * self.to**share for share in shares]
        else:
            exact = [self.start * (1 - share) + self.to * share for share in shares]
        # Rounded, so that `results.sel(gamma=0.01)` finds its value.
        return [float(f"{value:.12g}") for value in exact]


def is_range(value: object) -> bool:
    """Tell whether a value of a sweep was typed as a `Range`."""
    return isinstance(value, dict) and bool(value.keys() & {"from", "to", "points"})


def is_companion(value: object) -> TypeGuard[Block]:
    """Tell whether a value of a sweep was typed as {with: KEY, values: ...}."""
    return isinstance(value, dict) and isinstance(value.get("with"), str)


def _is_flat_list(values: object) -> bool:
    return isinstance(values, list | tuple) and not any(
        isinstance(value, list | tuple) for value in values
    )


def _read_axis(values: Any) -> object:
    """Return the values of an axis that was typed as a range, a list or a single value."""
    if is_range(values):
        if "from" not in values:
            raise ScenarioError("is missing. A range is {from, to, points, spacing}.", "from")
        # `from` cannot name a field in Python.
        block = {"start" if key == "from" else key: value for key, value in values.items()}
        return Range.model_validate(block).values()
    return [values] if isinstance(values, int | float | str) else values


class Sweep(Settings):
    """The values of each swept key, and the named cases, which form one more axis.

    A key in `leaders` has no axis of its own, and moves along that of the key which it has there.
    """

    sweep: dict[str, Annotated[tuple[Any, ...], Field(min_length=1), BeforeValidator(_read_axis)]]
    cases: dict[str, Annotated[Block, BeforeValidator(lambda case: {} if case is None else case)]]
    leaders: dict[str, str]

    @classmethod
    def of(cls, document: Block) -> Self:
        """Read both from a whole scenario. A range for a key that takes integers is rounded."""
        blocks: Block = {key: document.get(key) for key in ("sweep", "cases")}
        blocks = {key: {} if block is None else block for key, block in blocks.items()}
        typed, cases = blocks.values()
        sweep, leaders = typed, {}
        if isinstance(typed, dict):
            typed = cls._flatten_nested_keys(typed)
            sweep = {key: _values_of(key, values) for key, values in typed.items()}
            leaders = {key: values["with"] for key, values in typed.items() if is_companion(values)}
        axes = cls.model_validate({"sweep": sweep, "cases": cases, "leaders": leaders})
        cells = [merged(Cell, document, case) for case in axes.cases.values()] or [document]
        for key, values in sweep.items():
            if is_range(values) and any(takes_whole_numbers(Cell, cell, key) for cell in cells):
                rounded = tuple(map(round, axes.sweep[key]))
                axes.sweep[key] = rounded if key in leaders else tuple(dict.fromkeys(rounded))
        return axes

    def as_typed(self) -> Block:
        """Return the block `sweep` that reads as this one, with its ranges written out."""
        return {
            key: {"with": self.leaders[key], "values": values} if key in self.leaders else values
            for key, values in self.sweep.items()
        }

    @property
    def axis_keys(self) -> list[str]:
        """The swept keys that have an axis of their own."""
        return [key for key in self.sweep if key not in self.leaders]

    @classmethod
    def _flatten_nested_keys(cls, sweep: Block) -> Block:
        """Read {noise: {gamma: [1, 2]}} as {noise.gamma: [1, 2]}."""
        flat: Block = {}
        for key, values in sweep.items():
            # A lone schedule is one value, and no axis over the numbers in it.
            if is_schedule(values) and _is_flat_list(values["schedule"]):
                values = [values]
            axes = {key: values}
            # A noise has a key `from` too, but in a sweep that holds a list or a range.
            ends = [values.get("from"), values.get("to")] if isinstance(values, dict) else [0]
            is_block = all(end is None or isinstance(end, list | tuple | dict) for end in ends)
            if is_block and not is_companion(values):
                axes = cls._flatten_nested_keys({f"{key}.{k}": v for k, v in values.items()})
            if repeated := flat.keys() & axes.keys():
                raise ScenarioError("is given twice. Remove one.", f"sweep.{repeated.pop()}")
            flat |= axes
        return flat

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        count = math.prod(len(self.sweep[key]) for key in self.axis_keys) * max(1, len(self.cases))
        if count > MAX_CELLS:
            problem = f"has {count:,} cells; the limit is {MAX_CELLS:,}. Use fewer values."
            raise ScenarioError(problem, "sweep")
        return self

    def expand(self, base: Block) -> tuple[tuple[Axis, ...], dict[Index, Cell]]:
        """Return the axes of the results, and the validated cell at each position along them.

        `base` holds the settings that all cells start from.
        """
        self._check_companions()
        cells: dict[Index, Cell] = {}
        # As validated, so that 1e3 labels a width as 1000 and OU a kind as ou.
        values: dict[str, dict[int, Any]] = {key: {} for key in self.sweep}
        for *point, case_index in itertools.product(
            *(range(len(self.sweep[key])) for key in self.axis_keys), range(len(self.cases) or 1)
        ):
            along = dict(zip(self.axis_keys, point, strict=True))
            positions = {key: along[self.leaders.get(key, key)] for key in self.sweep}
            case = list(self.cases)[case_index] if self.cases else None
            block, swept = self.at(base, case, positions)
            cell = self._validated(block, case, swept)
            cells[(*point, case_index) if self.cases else tuple(point)] = cell
            for key in swept:
                values[key][positions[key]] = value_at(cell, key)

        for key in self.sweep:
            if not values[key] and all(cell.start for cell in cells.values()):
                # It may still tell apart the paths that the cells go on from.
                values[key] = dict(enumerate(self.sweep[key]))
            elif not values[key]:
                raise self._unknown_key(base, key)
        names = dimension_names(self.sweep, cells.values())
        swept_keys = {
            key: Axis(names[key], key, self._labels(key, values[key])) for key in self.sweep
        }
        axes = []
        for key in self.axis_keys:
            companions = (swept_keys[other] for other in self.leaders if self.leaders[other] == key)
            axes.append(replace(swept_keys[key], companions=tuple(companions)))
        if self.cases:
            axes.append(Axis("case", "cases", tuple(self.cases)))
        return tuple(axes), cells

    def at(
        self, base: Block, case: str | None, positions: dict[str, int]
    ) -> tuple[Block, list[str]]:
        """Return one cell's block, and those of the swept keys that its kinds have.

        `positions` gives the place along each swept key's axis.
        """
        block = base if case is None else merged(Cell, base, self.cases[case])
        swept = []
        # Whole blocks and kinds come first, because they decide which other keys exist.
        for key in sorted(positions, key=lambda key: (key.count("."), not key.endswith(".kind"))):
            if accepts(Cell, block, key):
                block = merged(Cell, block, {key: self.sweep[key][positions[key]]})
                swept.append(key)
        return block, swept

    def _check_companions(self) -> None:
        """Refuse a key that moves with no axis, or that has not one value for each position."""
        for key, leader in self.leaders.items():
            if leader not in self.axis_keys:
                remedy = "Sweep that too, or give this key a plain list."
                if self.axis_keys:
                    remedy = suggest(leader, self.axis_keys)
                raise ScenarioError(
                    f"{leader} has no axis of its own. {remedy}", f"sweep.{key}.with"
                )
            if (count := len(self.sweep[key])) != (needed := len(self.sweep[leader])):
                problem = f"has {count}, but {leader} has {needed}. Give one for each of those."
                raise ScenarioError(problem, f"sweep.{key}.values")

    def _validated(self, block: Block, case: str | None, swept: list[str]) -> Cell:
        """Return the cell, or raise an error that points to where the faulty value was typed."""
        try:
            with explained():
                return Cell.model_validate(block)
        except ScenarioError as error:
            if culprit := next((key for key in swept if is_within(error.key, key)), None):
                inner = error.key.removeprefix(culprit).lstrip(".")
                raise ScenarioError(
                    f"{inner} {error.problem}".strip(), f"sweep.{culprit}"
                ) from None
            if case is None:
                raise
            typed = leaves(self.cases[case])
            if any(is_within(error.key, key.removesuffix(".kind")) for key in typed):
                raise ScenarioError(error.problem, f"cases.{case}.{error.key}") from None
            raise ScenarioError(f"{error.problem} (In case {case}.)", error.key) from None

    def _unknown_key(self, base: Block, key: str) -> ScenarioError:
        """Return the error for a swept key that no cell has, with the key that may be meant."""
        blocks = [merged(Cell, base, case) for case in self.cases.values()] or [base]
        known = dict.fromkeys(name for block in blocks for name in known_keys(Cell, block))
        parent, _, name = key.rpartition(".")
        siblings = [other for other in known if other.rpartition(".")[0] == parent]
        namesakes = [other for other in known if other.endswith(f".{name}")]
        close = namesakes or get_close_matches(key, siblings or known, cutoff=0.85)
        remedy = f"Remove it, as --set sweep.{key}=null does."
        remedy = f"Did you mean '{close[0]}'?" if close else remedy
        return ScenarioError(f"no cell has this setting to sweep. {remedy}", f"sweep.{key}")

    def _labels(self, key: str, validated: dict[int, Any]) -> tuple[Label, ...]:
        """Return an axis's labels, which are text unless one array can hold its values."""
        labels: list[Any] = [
            _label(typed, validated.get(position, typed))
            for position, typed in enumerate(self.sweep[key])
        ]
        if not _fit_one_array(labels):
            labels = [as_text(label) for label in labels]
        repeated, uses = Counter(labels).most_common(1)[0]
        if uses > 1 and key not in self.leaders:
            raise ScenarioError(f"lists {repeated} twice. Remove one.", f"sweep.{key}")
        return tuple(labels)


def _values_of(key: str, typed: Any) -> Any:
    """Return the values of a swept key as they were typed, without any `with` around them."""
    if not is_companion(typed):
        return typed
    if wrong := (typed.keys() - {"with", "values"}) or {"values"} - typed.keys():
        problem = "a key that moves with another is {with: KEY, values: LIST or RANGE}."
        raise ScenarioError(problem, f"sweep.{key}.{min(wrong)}")
    return typed["values"]


def _label(typed: Any, validated: Any) -> Any:
    """Return what labels a swept value: a block as it was typed, and all else as validated."""
    if isinstance(validated, Scheduled):
        return str(validated)
    return typed if isinstance(validated, Settings) else validated


def value_at(settings: Any, key: str) -> Any:
    """Return the setting under a dotted key, or None if there is none."""
    for name in key.split("."):
        settings = dict(settings).get(name) if isinstance(settings, Settings) else None
    return settings


def _fit_one_array(labels: list[Any]) -> bool:
    """Tell whether labels are all booleans, or all numbers that one array holds exactly."""
    types = set(map(type, labels))
    if types == {int}:
        return all(abs(label) < 2**63 for label in labels)
    if types <= {int, float}:
        return all(
            abs(label) <= 2**53 if type(label) is int else not math.isnan(label) for label in labels
        )
    return types == {bool}


def as_text(value: object) -> str:
    """Write a value as it would be typed in a scenario, without quotation marks."""
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, str | Scheduled):
        return str(value)
    return json.dumps(value, default=str).replace('"', "")
