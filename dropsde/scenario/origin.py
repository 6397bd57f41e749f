"""Where a scenario's keys were typed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from dropsde.errors import ScenarioError


@dataclass(frozen=True)
class Origin:
    """It takes no part in comparisons: the same settings are the same scenario."""

    source: str = field(default="", compare=False)
    lines: dict[str, int] = field(default_factory=dict, compare=False)
    overridden: tuple[str, ...] = field(default=(), compare=False)
    files: tuple[Path, ...] = field(default=(), compare=False)

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        try:
            yield
        except ScenarioError as error:
            if error.place:
                raise
            located = ScenarioError(error.problem, error.key, self._place_of(error.key))
            raise located from error.__cause__

    def _place_of(self, key: str) -> str:
        """The line of `key`, or of the nearest block around it."""
        key = key.lower()
        for changed in self.overridden:
            if f".{changed}." in f".{key}." or (key not in self.lines and changed.startswith(key)):
                return f"{self.source}, as overridden"
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return f"{self.source}, line {self.lines[key]}" if key else self.source
