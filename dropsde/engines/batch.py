"""A batch: the paths that advance together, their state, and the inputs of their steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from dropsde.engines.devices import noise_kernel
from dropsde.engines.optimizers import Clipped, MaxNorm, SparingUnused, make_optimizer
from dropsde.engines.passes import Passes
from dropsde.noise.halving import HeldOver
from dropsde.noise.minibatches import Minibatches
from dropsde.noise.process import Process
from dropsde.noise.sampler import NoiseSampler
from dropsde.noise.stream import Purpose, Replicas, Stream
from dropsde.objectives.base import build_objective
from dropsde.objectives.model import Tensors, incoming_weights
from dropsde.objectives.online import FreshBatches, OnlineObjective
from dropsde.objectives.optional import RunsModules
from dropsde.objectives.sites import Eta, Site
from dropsde.runtime.transfers import on_device
from dropsde.scenario import Cell
from dropsde.scenario.measurements import SAMPLED_DRAWS
from dropsde.scenario.timeline import Timeline
from dropsde.schedules import Constant, StepTable, Window


@dataclass
class State:
    """All that a run needs to go on from `step`. Every tensor is (cell, replica, ...).

    `weights` is (cell, replica, parameter), and each of `eta` is (cell, replica, mask, unit).
    """

    weights: Tensor
    # Each correlated noise at the step that starts here, by its site's name. It is as it was
    # drawn, before a schedule scales it.
    eta: Tensors
    buffers: Tensors
    optimizer: Tensors
    step: int = 0

    def tensors(self) -> Tensors:
        """Return every tensor under the name by which files store it."""
        groups = {"eta": self.eta, "buffer": self.buffers, "optimizer": self.optimizer}
        return {"_weights": self.weights} | {
            stored_name(group, name): tensor
            for group, tensors in groups.items()
            for name, tensor in tensors.items()
        }


def stored_name(group: str, name: str) -> str:
    """Return a tensor's name in files. The usual noise, on the units, is plain "_eta"."""
    return f"_{group} {name}".replace("_eta noise at units", "_eta")


@dataclass(frozen=True)
class Block:
    """The inputs of some consecutive steps: their noise, step sizes and minibatches."""

    # By site: (cell, replica, step, mask, value padded to whole vectors). Correlated noise has
    # one more step, for a method that looks at the end of a step.
    eta: list[Tensor]
    active: list[bool]  # by site: whether its eta is not zero
    is_averaged: bool  # whether the objective has a multiple of R
    variances: np.ndarray  # (cell, step): that multiple
    step_sizes: np.ndarray  # (cell, step)
    rows: np.ndarray | None  # (replica, step, example), or None for the whole training set
    sizes: np.ndarray  # (step): how many of the rows count

    @property
    def lookahead(self) -> int:
        """1 if the first site's noise at a step's end is that of the next step, and 0 if fresh."""
        return self.eta[0].shape[2] - len(self.sizes)

    def all_rows(self) -> np.ndarray:
        """Return `rows`, with the whole training set spelled out once for all paths and steps."""
        if self.rows is None:
            return np.arange(self.sizes[0], dtype=np.int32)[None, None]
        return self.rows


class Batch:
    """A grid of cells x replicas. The cells differ only in their noise levels and their speed.

    Each of those may have a schedule of its own in each cell.

    Two arguments make baselines: `variances` adds each cell's variance * R to its loss, and
    `passes` takes the place of the cells' `dynamics.draws`. The copies of a noise lie one after
    another along the axis of its masks.

    Engines train on `objective`, and snapshots measure `measured`. The two differ only under online
    SGD, where the first has the examples of the present steps, and the second is the population's.
    """

    def __init__(
        self,
        cells: Sequence[Cell],
        replicas: Sequence[int],
        device: str = "cpu",
        variances: Sequence[float] = (),
        passes: Passes | None = None,
        timeline: Timeline | None = None,
    ) -> None:
        self.cells, self.cell = cells, cells[0]
        self.passes = passes or Passes(self.cell.dynamics.draws)
        self.shape = len(cells), len(replicas)
        self.objective = self.measured = objective = build_objective(self.cell, replicas, device)
        self.model, self.replicas = objective.model, objective.replicas
        self.timeline = timeline or Timeline.of(self.cell, objective.examples)
        self.samplers = [self._sampler(site, self.replicas) for site in objective.sites]
        self.optimizer = make_optimizer(self.cell.dynamics)
        self.has_gradient_noise = any(site.on_gradient for site in objective.sites)
        rests = self.optimizer.rests_without_gradient and not self.has_gradient_noise
        if isinstance(objective, RunsModules) and not rests:
            sizes = map(math.prod, self.model.layout.values())
            self.optimizer = SparingUnused(self.optimizer, list(sizes), objective.skipped)
        if self.cell.clip:
            self.optimizer = Clipped(self.optimizer)
        if self.cell.max_norm:
            self.optimizer = MaxNorm(self.optimizer, partial(incoming_weights, self.model))
        self.variances = np.array(variances or [0.0] * len(cells))
        self.speeds = np.array([cell.dynamics.speed for cell in cells])
        in_steps = self.timeline.in_steps
        self._speeds = StepTable([cell.dynamics.speeds(in_steps) for cell in cells])
        self._variances = StepTable(
            [
                (cell.noise.variances(in_steps) if variance else None) or Constant(variance)
                for cell, variance in zip(cells, self.variances, strict=True)
            ]
        )
        # What the drawn values are multiplied by, for each noise whose schedule only scales them.
        self._amplitudes = {
            key: StepTable([process.amplitude for process in processes])
            for key, processes in ((key, self.processes(key)) for key in self.cell.noises)
            if any(process.variances and process.variance_only_scales for process in processes)
        }
        # When each noise acts, in steps of the clock.
        self._windows = {
            key: Window(*map(self.timeline.step_at, noise.window))
            for key, noise in self.cell.noises.items()
        }
        examples, size = objective.examples, self.cell.batch_size
        self._minibatches: Minibatches | FreshBatches | None = None
        if isinstance(objective, OnlineObjective):
            self._minibatches = FreshBatches(objective, self.timeline.first_step)
            self.objective = self._minibatches.objective
        elif examples and size and size < examples:
            self._minibatches = Minibatches(self.cell.seed, replicas, examples, size)

    def start(self) -> State:
        """Return the initial weights, and noise from its stationary law."""
        (weights, buffers), step = self.objective.init(self.shape[0]), self.timeline.first_step
        sites = zip(self.objective.sites, self.samplers, strict=True)
        eta = {site.name: sampler.draw(step) for site, sampler in sites if sampler.correlated}
        return State(weights, eta, buffers, self.optimizer.init(weights), step)

    def processes(self, key: str, pieces: int = 1) -> list[Process]:
        """Return each cell's process of one noise, with schedules that count groups of steps."""
        in_steps = partial(self.timeline.in_steps, pieces=pieces)
        return [cell.noises[key].process_along(in_steps) for cell in self.cells]

    def amplitudes(self, key: str, first: int, count: int) -> np.ndarray:
        """Return the (step, cell) by which a schedule multiplies a noise's drawn values."""
        if key not in self._amplitudes:
            return np.ones((count, len(self.cells)))
        return self._amplitudes[key](first, count)

    def next_switch(self, step: int) -> float:
        """Return the next step at which a noise starts or stops or examples run out, if any."""
        edges = [edge for window in self._windows.values() for edge in window]
        if isinstance(self._minibatches, FreshBatches):
            edges.append(self._minibatches.next_refill(step))
        return min((edge for edge in edges if edge > step), default=math.inf)

    def take(self, state: State, count: int, masks: int | None = None) -> Block:
        """Return the next `count` steps, and move the state's noise and step past them.

        They must end by the `next_switch`. `masks` overrides each site's number of masks, for
        an engine that draws them itself.
        """
        first, timeline = state.step, self.timeline
        eta, active = [], []
        for site, sampler in zip(self.objective.sites, self.samplers, strict=True):
            eta.append(sampler.block(state.eta.get(site.name), first, count, masks))
            active.append(not sampler.is_silent and self._acts(site.key, first))
            if not self._acts(site.key, first):
                eta[-1].zero_()
            elif site.key in self._amplitudes:
                amplitudes = self._amplitudes[site.key](first, eta[-1].shape[2])
                eta[-1] *= self._tensor(amplitudes.T)[:, None, :, None, None]
        state.step += count
        factors = timeline.step_factors(np.arange(first, state.step))
        step_sizes = np.multiply(self._speeds(first, count).T * timeline.dt, factors, order="C")
        rows, sizes = None, np.full(count, self.objective.examples or 0)
        if minibatches := self._minibatches:
            rows, sizes = minibatches.rows(first, count), minibatches.sizes(first, count)
        is_averaged = bool(self.variances.any()) and self._acts("noise", first)
        variances = self._variances(first, count).T * is_averaged
        return Block(eta, active, is_averaged, variances, step_sizes, rows, sizes)

    def noise_at(self, state: State) -> Eta:
        """Return the noise of the step that starts at `state`, for the whole training set.

        Labels, and correlated noise without minibatches, have a mask for each example. Elsewhere
        the step's first mask stands for all. Of several draws this is the first, and a baseline
        that has passes of its own has no such noise.
        """
        is_baseline = self.passes != Passes(self.cell.dynamics.draws)
        eta: list[Tensor | None] = []
        for site, sampler in zip(self.objective.sites, self.samplers, strict=True):
            if sampler.is_silent or is_baseline or not self._acts(site.key, state.step):
                eta.append(None)
            elif not sampler.correlated:
                is_by_example = site.per_example and site.place.role == "labels"
                masks = self.measured.examples if is_by_example else 1
                eta.append(self._scaled(sampler.draw(state.step, masks), site, state.step))
            else:
                masks = sampler.masks // self.passes.copies
                covers_all = masks == self.measured.examples
                values = state.eta[site.name][:, :, : masks if covers_all else 1]
                eta.append(self._scaled(values, site, state.step))
        return eta

    def _scaled(self, values: Tensor, site: Site, step: int) -> Tensor:
        """Return the noise that acts at a step, from its drawn (cell, replica, mask, unit)."""
        if site.key not in self._amplitudes:
            return values
        return values * self._tensor(self.amplitudes(site.key, step, 1)[0])[:, None, None, None]

    def _tensor(self, values: np.ndarray) -> Tensor:
        return on_device(values, self.replicas.device, self.replicas.dtype)

    def fresh_draws(self, state: State) -> Eta:
        """Return independent draws of each noise that acts at `state`, if `sampled` needs them.

        Each is (cell, replica, draw, value), from the noise's stationary law at that moment.
        """
        if "sampled" not in self.cell.record.words:
            return ()
        sites, samplers, step = self.objective.sites, self._independent_samplers, state.step
        return [
            None if eta is None else self._scaled(sampler.draw(step, SAMPLED_DRAWS), site, step)
            for eta, site, sampler in zip(self.noise_at(state), sites, samplers, strict=True)
        ]

    @cached_property
    def _independent_samplers(self) -> list[NoiseSampler]:
        """Samplers of the same noises, whose random numbers are none of those of training."""
        seed = int(2**62 * Stream(self.replicas.seed, Purpose.FRESH_DRAWS).uniform(1)[0])
        replicas = replace(self.replicas, seed=seed)
        return [self._sampler(site, replicas) for site in self.objective.sites]

    def _acts(self, key: str, step: int) -> bool:
        return bool(self._windows[key](step))

    def _sampler(self, site: Site, replicas: Replicas) -> NoiseSampler:
        """Return the sampler of one site's noise, for all cells."""
        timeline, is_fresh = self.timeline, not self.cell.noises[site.key].correlated
        # Redrawn at each sub-step, a fresh noise would weaken as another noise's gamma grows.
        pieces = timeline.substeps if is_fresh and self.cell.mixes_memories else 1
        masks = self.passes.copies * masks_of(site, self.objective.examples, timeline)
        sampler = site.sampler(self.processes(site.key, pieces), timeline.dt, replicas, masks)
        sampler.device_kernel = noise_kernel(str(self.replicas.device))
        return HeldOver(sampler, pieces) if pieces > 1 else sampler


def masks_of(site: Site, examples: int | None, timeline: Timeline) -> int:
    """Return how many masks a site has at each step."""
    if not site.per_example:
        return 1
    return (examples if site.follows_examples else timeline.examples_per_step) or 1
