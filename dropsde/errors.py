"""The errors that a user can mend. Each is shown as one short message, without a traceback."""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches


class InputError(ValueError):
    """A scenario, data file or results folder that cannot be used. The message has the remedy."""


class ScenarioError(InputError):
    """A fault at one dotted key of a scenario."""

    def __init__(self, problem: str, key: str = "", place: str = "") -> None:
        super().__init__(": ".join(part for part in (place, key, problem) if part))
        self.problem = problem
        self.key = key
        self.place = place


@dataclass(frozen=True)
class Failure:
    """A crash of one job or analysis. The rest of the run goes on, and reports it."""

    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        first_line = str(error).strip().partition("\n")[0]
        return cls(
            f"{type(error).__name__}: {first_line}", "".join(traceback.format_exception(error))
        )


def suggest(word: object, options: Iterable[str]) -> str:
    """Return the remedy for a word that is not among the options."""
    options = list(options)
    if close := get_close_matches(str(word).lower(), options, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(options)}."
