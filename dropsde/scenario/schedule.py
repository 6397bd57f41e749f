"""Settings that change during a run, written as {schedule: VALUES} in place of a number."""

import reprlib
import zlib
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from dropsde.errors import ScenarioError
from dropsde.scenario.settings import Block, NonNegative, Number, Settings, explained
from dropsde.schedules import Curve

MAX_VALUES = 10_000
# A label spells out a schedule with at most so many values.
_MOST_LISTED = 6


class Scheduled(Settings):
    """A number that changes during the run. A step takes the value at its start."""

    schedule: Annotated[tuple[Number, ...], Field(min_length=2, max_length=MAX_VALUES)]
    """The values, in order. The first is held before its time, and the last after its time."""
    times: tuple[NonNegative, ...] | None = None
    """The time of each value, in steps under descent. By default they span the run evenly."""
    shape: Literal["linear", "step", "cosine", "log"] = "linear"
    """The way from each value to the next."""

    @classmethod
    def is_replaced_by(cls, block: Block) -> bool:
        # New values must not inherit the times or the shape of the old ones.
        return is_schedule(block)

    def over(self, start: float, stop: float) -> Curve:
        """Return the schedule as a function of time, in a run from `start` to `stop`."""
        pieces = len(self.schedule) - 1
        evenly = (*(start + (stop - start) * k / pieces for k in range(pieces)), stop)
        return Curve(self.times or evenly, self.schedule, self.shape)

    def __str__(self) -> str:
        """Return a label for tables and figures, such as "0.5 to 0 (step, at 0, 100)"."""
        values = [f"{value:.12g}" for value in self.schedule]
        notes: list[str] = [] if self.shape == "linear" else [self.shape]
        if len(values) > _MOST_LISTED:
            # The checksum tells apart long schedules with the same ends.
            checksum = zlib.crc32(repr((self.schedule, self.times)).encode())
            notes.append(f"{len(values)} values, {checksum:08x}")
            values = [values[0], values[-1]]
        elif self.times:
            notes.append(f"at {', '.join(f'{time:.12g}' for time in self.times)}")
        return " to ".join(values) + (f" ({', '.join(notes)})" if notes else "")

    @model_validator(mode="after")
    def _is_a_function_of_time(self) -> Self:
        if self.times is not None and len(self.times) != len(self.schedule):
            problem = f"needs {len(self.schedule)} times, one for each value of the schedule."
            raise ScenarioError(f"{problem} Leave it out to space them evenly.", "times")
        for earlier, later in pairwise(self.times or ()):
            if later <= earlier:
                problem = f"must rise, but {later:g} follows {earlier:g}."
                raise ScenarioError(f"{problem} Sort them; for a jump, use shape: step.", "times")
        if self.shape == "log" and min(self.schedule) <= 0:
            remedy = "Use a small number in place of 0, or shape: linear."
            raise ScenarioError(f"log needs values above 0. {remedy}", "shape")
        return self


# Lays a schedule out along one run's clock, in time or in steps.
CurveOf = Callable[[Scheduled], Curve]


def is_schedule(value: object) -> bool:
    """Tell whether a value, as it was typed, is a whole schedule."""
    return isinstance(value, dict) and not isinstance(value.get("schedule", {}), dict)


def peak_of(setting: float | Scheduled) -> float:
    """Return a number, or the largest value of a schedule."""
    return max(setting.schedule) if isinstance(setting, Scheduled) else setting


def schedules_of(settings: Settings) -> dict[str, Scheduled]:
    """Return the keys of a block that have a schedule, with their schedules."""
    return {key: value for key, value in vars(settings).items() if isinstance(value, Scheduled)}


def number_or_schedule(number: Any, in_a_schedule: Any = None) -> BeforeValidator:
    """Return the validator of a key that takes a number of this type, or a schedule of them.

    `in_a_schedule` is the type of a schedule's values, if that is another.
    """

    def read(value: object) -> object:
        if isinstance(value, list):
            raise ScenarioError(
                f"needs a number, not {reprlib.repr(value)}. To run several values, put the key "
                "under sweep. To change it during a run, write {schedule: VALUES}."
            )
        if not isinstance(value, dict | Scheduled):
            return _adapter(number).validate_python(value)
        scheduled = Scheduled.model_validate(value)
        try:
            with explained():
                for entry in scheduled.schedule:
                    _adapter(in_a_schedule or number).validate_python(entry)
        except ScenarioError as error:
            raise ScenarioError(
                f"each value {error.problem} Change that one.", "schedule"
            ) from None
        return scheduled

    return BeforeValidator(read)


@cache
def _adapter(number: Any) -> TypeAdapter:
    return TypeAdapter(number, config=ConfigDict(allow_inf_nan=False))
