"""Verdicts: what a check concludes about a run, and how that is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self


class Mark(StrEnum):
    """The kind of a verdict, as the terminal and the report show it."""

    OK = "ok"
    """The check passed, and had the power to fail."""
    WARNING = "warning"
    """The run's numbers are in doubt."""
    DIFFERS = "differs"
    """The numbers are sound, and a theory that applies does not describe them."""
    CANNOT_TELL = "cannot tell"
    """The check lacks the power to decide."""
    NOT_JUDGED = "not judged"
    """The theory does not apply."""
    FINDING = "finding"
    """A part of the answer, with nothing to pass or fail."""
    CRASHED = "error"
    """The analysis raised an exception, which says nothing about the run."""
    PROBLEM = "problem"
    """A part of the run failed or diverged."""
    NOTE = "note"
    """A baseline was declined."""


# The stored `status` of these marks. Any other has the status "note", and is stored as `mark`.
_STATUSES = {Mark.OK: "pass", Mark.WARNING: "warn", Mark.DIFFERS: "differs", Mark.CRASHED: "error"}
_MARKS = {status: mark for mark, status in _STATUSES.items()}


@dataclass(frozen=True)
class Verdict:
    """What one check concludes: its mark, the check's name, and a few sentences."""

    mark: Mark
    title: str
    text: str

    @classmethod
    def of(cls, attrs: Mapping[Any, str]) -> Self:
        """Read a verdict from the attributes of an analysis's group."""
        mark = _MARKS.get(attrs["status"]) or Mark(attrs.get("mark", Mark.NOTE))
        return cls(mark, attrs["title"], attrs["verdict"])

    def as_attributes(self) -> dict[str, str]:
        """Return the attributes under which an analysis's group stores the verdict."""
        attrs = {"title": self.title, "verdict": self.text}
        if self.mark in _STATUSES:
            return attrs | {"status": _STATUSES[self.mark]}
        return attrs | {"status": Mark.NOTE.value, "mark": self.mark.value}

    @property
    def in_a_list(self) -> str:
        """The title as it stands inside a sentence."""
        return self.title[0].lower() + self.title[1:]

    def __str__(self) -> str:
        mark = "" if self.text.lower().startswith(self.mark) else f" [{self.mark}]"
        return f"{self.title}{mark}: {self.text}"
