"""The paths that advance together, and everything that drives their steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dropsde.models.base import build_model
from dropsde.noise.minibatches import Minibatches
from dropsde.noise.process import NoiseProcess
from dropsde.scenario import Cell
from dropsde.scenario.schedule import Schedule


@dataclass
class State:
    """All that a run needs to go on."""

    weights: Tensor  # (cell, replica, parameter)
    eta: Tensor  # (cell, replica, unit): the noise of the step that starts here
    step: int = 0


@dataclass(frozen=True)
class Block:
    """The inputs of consecutive steps, with no trace of which noise made them."""

    eta: Tensor  # (cell, replica, step, example or 1, unit padded to whole vectors)
    lookahead: int  # Heun's second stage reads eta this many steps on
    step_sizes: np.ndarray  # (cell, step)
    rows: np.ndarray | None  # (replica, step, example), or None for the whole training set
    sizes: np.ndarray  # (step): how many of the rows count

    def all_rows(self) -> np.ndarray:
        """`rows`, with the whole training set spelled out once for all replicas and steps."""
        return (
            np.arange(self.sizes[0], dtype=np.int32)[None, None] if self.rows is None else self.rows
        )


class Batch:
    """A grid of cells x replicas. The cells differ only in their noise levels and their speed.

    `variances` adds each cell's variance * R to its loss, which makes the averaged baseline.
    """

    def __init__(
        self,
        cells: Sequence[Cell],
        replicas: Sequence[int],
        device: str = "cpu",
        variances: Sequence[float] = (),
    ) -> None:
        self.cell = cell = cells[0]
        self.shape = len(cells), len(replicas)
        self.model = model = build_model(cell, replicas, device)
        self.schedule = schedule = Schedule.of(cell, model.examples)
        noises = [each.noise for each in cells]
        self.noise = NoiseProcess(
            noises, schedule.dt, cell.seed, replicas, model.width, model.dtype, model.device
        )
        self.variances = np.array(variances or [0.0] * len(cells))
        self.variance = model.tensor(variances)[:, None] if any(variances) else None
        self.speeds = np.array([each.dynamics.speed for each in cells])
        self.masks_per_step = (schedule.examples_per_step or 1) if cell.noise_per_example else 1
        self._minibatches = None
        if model.examples and cell.batch_size and cell.batch_size < model.examples:
            self._minibatches = Minibatches(cell.seed, replicas, model.examples, cell.batch_size)

    def start(self) -> State:
        weights = self.model.initial_weights().expand(self.shape[0], -1, -1)
        return State(weights.clone(memory_format=torch.contiguous_format), self.noise.start())

    def take(self, state: State, count: int, per_example: bool = True) -> Block:
        """The next `count` steps. This moves the state's noise and step, but not its weights."""
        first, schedule = state.step, self.schedule
        masks = self.masks_per_step if per_example else 1
        eta, state.eta = self.noise.block(state.eta, first, count, masks)
        state.step += count
        steps = np.arange(first, state.step)
        decay = schedule.decay_factor ** (steps // schedule.decay_every)
        warmth = np.minimum(1, (steps + 1) / schedule.warmup_steps)
        step_sizes = np.outer(self.speeds * schedule.dt, decay * warmth)
        rows, sizes = None, np.full(count, self.model.examples or 0)
        if self._minibatches:
            rows, sizes = (
                self._minibatches.rows(first, count),
                self._minibatches.sizes(first, count),
            )
        return Block(eta, int(self.noise.correlated), step_sizes, rows, sizes)
