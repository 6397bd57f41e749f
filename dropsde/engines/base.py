"""The interface of an engine."""

from abc import ABC, abstractmethod

from dropsde.engines.batch import Batch, State
from dropsde.scenario import Cell


class Engine(ABC):
    # Whether it makes per-example masks as it goes, so that no block has to hold them.
    draws_own_masks = False

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    @staticmethod
    def declines(cell: Cell) -> str | None:
        """Why this engine cannot run `cell`, or None if it can."""
        return None

    @classmethod
    def fails_on(cls, cell: Cell, device: str) -> str | None:
        """What a short trial on `device` shows to be wrong, for an engine that needs one."""
        return None

    @abstractmethod
    def advance(self, state: State, count: int) -> None:
        """Move `state` on by `count` steps. How a run is cut into calls must not change it."""
