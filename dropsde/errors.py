"""The errors that a user can mend. Each is shown as one short message, without a traceback."""

import os
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

# Control characters but for tabs and line ends, what reverses the direction of text, and the
# stand-ins for the bytes of a file name that is not UTF-8.
_UNPRINTABLE = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return text in which each character that a terminal would obey is written as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class InputError(ValueError):
    """A scenario, data file or results folder that cannot be used. The message has the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class ScenarioError(InputError):
    """A fault at one dotted key of a scenario. `place` names its file and line."""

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
        """Describe an exception by its first line and its traceback."""
        first_line = str(error).strip().partition("\n")[0]
        texts = f"{type(error).__name__}: {first_line}", "".join(traceback.format_exception(error))
        return cls(*(printable(_without_home(text)) for text in texts))


def _without_home(text: str) -> str:
    """Write the home folder as ~, since a failure is stored with results that are passed on."""
    home = os.path.expanduser("~").rstrip(os.sep)  # noqa: PTH111
    return re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])", "~", text) if home else text


def suggest(word: object, options: Iterable[str]) -> str:
    """Return the remedy for a word that is not among the options."""
    options = list(options)
    if close := get_close_matches(str(word).lower(), options, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(options)}."
