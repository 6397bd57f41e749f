"""The errors that a user can mend. Each is shown as one short message, without a traceback."""

from collections.abc import Iterable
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


def suggest(word: object, options: Iterable[str]) -> str:
    """The remedy for a word that is not among the options."""
    options = list(options)
    if close := get_close_matches(str(word).lower(), options, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(options)}."
