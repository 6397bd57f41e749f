"""The protocol of an engine: `declines` says whether it can run a cell, and `advance` does."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cached_property
from typing import ClassVar

from dropsde.engines.batch import Batch, State
from dropsde.noise.process import Process
from dropsde.scenario import Cell
from dropsde.scenario.support import ANY_PROCESS, SCHEDULES, unimplemented
from dropsde.simd.vector import padded

# A block of noise should stay in the processor's cache. A large mask comes one step at a time.
_BLOCK_VALUES, _BLOCK_VALUES_ON_A_GPU, _BLOCK_STEPS = 2**21, 2**25, 2**14


class Engine(ABC):
    """Takes the training steps of one batch.

    Callers use `declines` and `advance`. A subclass lists what it `implements`, and defines
    `advance_block`, which gets its eta, step sizes and minibatches from `batch.take`. So it need
    not know which noise it runs, unless it declares that it draws some itself.
    """

    # The settings that it implements, as `scenario.support` reads them.
    implements: ClassVar[tuple[str, ...]]
    # The processes whose fresh masks for each example it draws as it goes, so that no block has to
    # hold them. If there are any, it declines such masks of all other processes.
    draws_own_masks: ClassVar[Collection[type[Process]]] = ()
    # Whether it steps the noise itself, so that a batch cannot give it another.
    integrates_noise: ClassVar[bool] = False
    # Whether it is compiled code that gives each thread whole paths.
    is_fused: ClassVar[bool] = False

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        """Say why this engine cannot run `cell` on the cell's device, or return None if it can."""
        # A batch puts the schedules into the blocks that it hands over.
        from_batch = (ANY_PROCESS,) if cls.integrates_noise else (ANY_PROCESS, SCHEDULES)
        if key := unimplemented(cell, *from_batch, *cls.implemented_for(cell)):
            return f"it does not implement this {key}"
        if cls._draws_masks_of(cell) and type(cell.noise.process) not in cls.draws_own_masks:
            return f"its kernel cannot draw {cell.noise.kind} noise for each example"
        return None

    @classmethod
    def implemented_for(cls, cell: Cell) -> tuple[str, ...]:
        """Return `implements`, and any further settings that depend on the cell."""
        return cls.implements

    def advance(self, state: State, count: int) -> None:
        """Move `state` on by `count` steps. How a run is cut into calls does not change it."""
        last = state.step + count
        while state.step < last:
            stop = min(last, state.step + self.longest_block, self.batch.next_switch(state.step))
            self.advance_block(state, int(stop) - state.step)

    @abstractmethod
    def advance_block(self, state: State, count: int) -> None:
        """Take steps whose noise fits in memory, and during which no noise starts or stops."""

    @cached_property
    def makes_masks(self) -> bool:
        """Whether the masks of this batch are among those that the engine draws itself."""
        return self._draws_masks_of(self.batch.cell)

    @classmethod
    def _draws_masks_of(cls, cell: Cell) -> bool:
        """Return whether the cell's masks are of the sort that this engine draws itself."""
        is_fresh_per_example = cell.per_example(cell.noise) and not cell.noise.correlated
        return bool(cls.draws_own_masks) and is_fresh_per_example

    @cached_property
    def longest_block(self) -> int:
        """The most steps whose noise and minibatches are drawn at once."""
        batch, (cells, replicas) = self.batch, self.batch.shape
        values = sum(
            (1 if self.makes_masks else sampler.masks) * padded(sampler.width)
            for sampler in batch.samplers
        )
        per_step = replicas * (cells * values + (batch.cell.batch_size or 0)) or 1
        room = _BLOCK_VALUES_ON_A_GPU if batch.replicas.device.type == "cuda" else _BLOCK_VALUES
        return max(1, min(_BLOCK_STEPS, room // per_step))
