"""The baselines `katzenberger` and `limit`: the slow flow, on the run's own time axis.

Under weak noise, the weights first descend to the manifold of zero loss, and then drift along it.
`katzenberger` gives that drift for infinitely fast noise, and `limit` for the run's own gamma and
step size. `theory.manifold` has the mathematics. Each is flagged outside the range in which it was
shown to give a run's displacement along the manifold within 10%.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.linalg import norm
from torch import Tensor

from dropsde.engines.batch import Batch, State, masks_of
from dropsde.engines.optimizers import make_optimizer
from dropsde.engines.torch_engine import TorchEngine
from dropsde.errors import InputError
from dropsde.objectives.base import Objective, build_objective, flat_loss
from dropsde.objectives.facts import has_minimum, least_loss
from dropsde.objectives.optional import NotSmooth, impurity_of
from dropsde.results.cells import Arrays
from dropsde.runner.baselines.simulated import without_noise
from dropsde.runner.baselines.theories import (
    MAX_VARIANCE,
    NO_HEUN,
    SLOW_MASK,
    STRONG_NOISE,
    Memory,
    as_flags,
    first_doubt,
    in_float64,
    response_of,
)
from dropsde.runner.job import Footprint, Job, Method, Simulate, Task
from dropsde.runner.recording import Recording
from dropsde.runner.stability import stable_step
from dropsde.runner.start import end_of
from dropsde.scenario import Cell, support
from dropsde.scenario.noise import Gaussian, Noise
from dropsde.scenario.timeline import Timeline
from dropsde.theory import manifold
from dropsde.theory.manifold import Declined, Manifold, Response
from dropsde.theory.manifold.derivatives import magnitude
from dropsde.theory.manifold.drift import SlowLaw

MAX_PARAMETERS, MAX_NOISE_VALUES = 20_000, 200_000
# The noiseless descent to the manifold takes at most so many steps, and looks up at each stride.
_DESCENT_STEPS, _STRIDE = 20_000, 250

# The jitter shifts the mean weights once, while the drift grows with time. The miss is about
# 1.5 over the number of correlation times, or up to twice the jitter's share of the way.
_FEWEST_CORRELATION_TIMES, _MAX_JITTER_SHARE = 30, 0.035
# How far Katzenberger's drift may be from the one at the run's own gamma and step size.
_MAX_LAG, _MAX_DIFFERENCE = 0.1, 0.06

_SHORT_RUN = f"the run lasts under {_FEWEST_CORRELATION_TIMES} of the noise's correlation times"
_MINIBATCHES = "minibatches add a jitter of their own"
_NOT_FAST = "the noise is not much faster than the weights"
_SHORT_WAY = "the drift is too short beside the weights' jitter"
_DIFFUSES = "noise on the gradient also spreads the weights along the manifold, about this drift"


class _FlowPath(NamedTuple):
    """One path's weights (snapshot, weight), and the reasons to decline it and to flag it."""

    weights: np.ndarray | float
    declined: str
    doubt: str


@dataclass(frozen=True)
class SlowFlow(Method):
    """Follow Katzenberger's flow from where noiseless descent ends.

    It stores a run's usual measurements. For each path, `declined` says why the theory stops early
    or does not apply, and `flag` why it is outside its range. `memories` are those of the run's
    noises, in their order. The flow is the same for all of them, but its range is not.
    """

    name = "flagged slow flow of katzenberger"
    needs_fast_noise: ClassVar[bool] = True
    implements: ClassVar[tuple[str, ...]] = (
        support.ANY_PROBLEM,
        support.ANY_PLACE,
        support.NOT_RESCALED,
        support.GAUSSIAN_OR_MASK,
        support.LAGS,
        support.PLAIN_STEPS,
        "criterion.* extra_noise.* noise.per dynamics.method=heun dynamics.weight_decay",
        "dynamics.momentum dynamics.nesterov dynamics.batch_size dynamics.draws",
    )

    memories: tuple[Memory, ...] = ()

    def objection(self, job: Job) -> str | None:
        cell, objective = job.cell, build_objective(job.cell, [0])
        if (size := objective.model.size) > MAX_PARAMETERS:
            return f"{size:,} parameters are too many; the limit is {MAX_PARAMETERS:,}"
        if impurity := impurity_of(objective):
            return impurity
        if isinstance(objective, NotSmooth):
            return objective.roughness
        if reason := support.beyond_theory(cell, *self.implements):
            return reason
        if not all(noise.acts_throughout for noise in cell.noises.values()):
            return "the theory is for noise that acts throughout the run"
        if objective.model.mixes_examples:
            return "the theory has no batch norm or other buffers"
        if (values := sum(map(math.prod, self.noise_shapes(objective)))) > MAX_NOISE_VALUES:
            return f"{values:,} values of noise are too many; the limit is {MAX_NOISE_VALUES:,}"
        if not has_minimum(objective):
            return "with hard labels the loss has no minimum; set criterion.smoothing"
        return None if values else "there is no noise"

    def doubt(self, job: Job) -> str | None:
        """Say why the flow is flagged, by the settings and the curvature at the initial weights."""
        cell, footprint = job.cell, Footprint.of(job)
        dynamics, timeline, memories = cell.dynamics, footprint.timeline, self.memories_of(cell)
        acting = [memories[key] for key, noise in cell.noises.items() if noise.variance]
        longest = max((memory.process.memory_time for memory in acting), default=0)
        # A gradient has units, so only the jitter on the path tells whether its noise is weak.
        in_loss = [noise.variance for noise in cell.noises.values() if not noise.on_gradient]
        doubt = first_doubt(
            {
                STRONG_NOISE: max(in_loss, default=0) > MAX_VARIANCE,
                _SHORT_RUN: timeline.duration < _FEWEST_CORRELATION_TIMES * longest,
                _MINIBATCHES: cell.batch_size,
            }
        )
        if doubt or not (self.needs_fast_noise or any(memory.is_mask for memory in acting)):
            return doubt
        stable_move = stable_step(job, footprint) * dynamics.step_scale
        curvature = make_optimizer(dynamics).stability_edge / stable_move
        longest_lag = max((memory.lag(dynamics, curvature) for memory in acting), default=0)
        return first_doubt(
            {
                SLOW_MASK: any(m.is_slow_mask(dynamics, timeline.dt, curvature) for m in acting),
                _NOT_FAST: self.needs_fast_noise and longest_lag > _MAX_LAG,
            }
        )

    def memories_of(self, cell: Cell) -> dict[str, Memory]:
        """Return the memory of each of the run's noises, by its key."""
        return dict(zip(cell.noises, self.memories, strict=True))

    def noise_shapes(self, objective: Objective) -> list[tuple[int, int]]:
        """Return each site's masks and width. R is the same if all examples share one mask."""
        return [(1, site.place.width) for site in objective.sites]

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        shape = len(task.jobs), len(task.replicas)
        if objection := self.objection(task.jobs[0]):
            return {"declined": np.full(shape, objection)}
        quiet = [without_noise(job.cell).with_dynamics(weight_decay=None) for job in task.jobs]
        batch = Batch(quiet, task.replicas, timeline=task.footprint.timeline)
        state = task.start(batch)
        _descend(batch, state)
        paths, declined, doubts = self._paths(task, state.weights)
        if np.isnan(paths).all():
            return {"declined": declined}
        recording = Recording(batch)
        for snapshot, weights in enumerate(torch.as_tensor(paths).unbind(2)):
            state.weights = weights
            recording.add(snapshot, state)
        state.weights = state.weights.nan_to_num()
        arrays, stopped = recording.finish(state), np.isnan(paths[:, :, -1]).any(-1)
        # To stop is not to diverge, and it leaves no final values.
        for name, measurement in task.footprint.measurements.items():
            if name in arrays and not measurement.evolves:
                blank = False if name == "diverged" else np.nan
                arrays[name] = np.where(stopped.T, blank, arrays[name].T).T
        ends = {} if stopped.any() else end_of(batch, state, [job.origin for job in task.jobs])
        return arrays | ends | {"declined": declined} | as_flags(doubts)

    def _paths(self, task: Task, starts: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Integrate each path alone, from `starts` (cell, replica, parameter).

        Return the weights as (cell, replica, snapshot, parameter), and the reasons to decline and
        to flag each path as (cell, replica).
        """
        timeline = task.footprint.timeline
        paths = np.full((*starts.shape[:2], len(timeline.snapshots), starts.shape[2]), np.nan)
        declined, doubts = np.full((2, *starts.shape[:2]), "", object)
        from_settings, by_start = [self.doubt(job) for job in task.jobs], {}
        for at in np.ndindex(*starts.shape[:2]):
            # Replicas that have the same start and no examples of their own have the same path.
            identity = at if task.footprint.shape else (at[0], starts[at].numpy().tobytes())
            if identity not in by_start:
                objective = build_objective(task.jobs[at[0]].cell, [task.replicas[at[1]]])
                by_start[identity] = self._path(
                    objective, starts[at], timeline, from_settings[at[0]]
                )
            paths[at], declined[at], doubts[at] = by_start[identity]
        return paths, declined.astype(str), doubts

    def _path(
        self, objective: Objective, start: Tensor, timeline: Timeline, doubt: str | None
    ) -> _FlowPath:
        """Integrate one path. Unless its settings give a `doubt`, look for one along it."""
        cell, shapes = objective.cell, self.noise_shapes(objective)
        dynamics, counts = cell.dynamics, list(map(math.prod, shapes))
        memories = [self.memories_of(cell)[site.key] for site in objective.sites]
        response = _response(cell, timeline.dt, memories, counts)
        variances = np.repeat([cell.noises[site.key].variance for site in objective.sites], counts)
        loss, floor = flat_loss(objective, shapes), least_loss(objective)
        law = SlowLaw(
            None if self.needs_fast_noise else response,
            dynamics.weight_decay or 0.0,
            implicit=1 / dynamics.draws,
            on_gradient=np.repeat([site.on_gradient for site in objective.sites], counts),
        )
        try:
            path = manifold.slow_flow(
                loss,
                start,
                variances,
                dynamics.drift_speed * (np.array(timeline.times) - timeline.first_time),
                response=law.response,
                weight_decay=law.weight_decay,
                floor=floor,
                implicit=law.implicit,
                on_gradient=law.on_gradient,
            )
        except InputError as reason:
            return _FlowPath(np.nan, str(reason).removesuffix("."), "")
        if not doubt and np.isfinite(path.weights).any():
            # The curvature on the manifold may be far above that at the initial weights.
            stiffest = path.start.curvatures[-1]
            if any(memory.is_slow_mask(dynamics, timeline.dt, stiffest) for memory in memories):
                doubt = SLOW_MASK
            else:
                spread = self._spread(cell, timeline)
                doubt = _doubt_from_path(path.weights, path.start, law, response, spread)
        stopped = path.stopped and f"it stops early, because {path.stopped}"
        return _FlowPath(path.weights, stopped, doubt or "")

    def _spread(self, cell: Cell, timeline: Timeline) -> float:
        """Return the variance that noise on the gradient gives a flat direction over the run."""
        memories, dynamics = self.memories_of(cell), cell.dynamics
        diffusion = sum(
            noise.variance * memories[key].diffusion(timeline.dt)
            for key, noise in cell.noises.items()
            if noise.on_gradient and noise.variance
        )
        return dynamics.drift_speed**2 * diffusion * timeline.duration / dynamics.draws


@dataclass(frozen=True)
class Limit(SlowFlow):
    """Follow the slow flow that allows for the weights following the noise."""

    name = "flagged slow flow at any gamma"
    needs_fast_noise = False

    def objection(self, job: Job) -> str | None:
        if job.cell.batch_size:
            return "the theory is for the whole training set at each step"
        return NO_HEUN if job.cell.holds_fresh_noise else super().objection(job)

    def memories_of(self, cell: Cell) -> dict[str, Memory]:
        return {key: Memory.of(noise) for key, noise in cell.noises.items()}

    def noise_shapes(self, objective: Objective) -> list[tuple[int, int]]:
        """Return each site's masks and width. Here it matters whether examples share a mask."""
        examples = objective.examples
        timeline = Timeline.of(objective.cell, examples)
        return [(masks_of(site, examples, timeline), site.place.width) for site in objective.sites]


def katzenberger(cell: Cell) -> Job:
    """Return the job of Katzenberger's flow, in which a noise has only a place and a variance."""

    def without_memory(key: str, noise: Noise) -> Noise:
        if noise.schedules:
            return noise  # It has no one variance, and the theory will say so.
        placement = noise.where_and_when | {"per": "auto"}
        return Gaussian(kind="gaussian", sigma=noise.variance**0.5, **placement)

    method = SlowFlow(tuple(map(Memory.of, cell.noises.values())))
    cell = cell.but(noise=without_memory("noise", cell.noise)).with_extra_noise(without_memory)
    return Job(in_float64(cell), method=method)


def limit(cell: Cell) -> Job:
    """Return the job of the slow flow at the cell's own gamma and step size."""
    return Job(in_float64(cell), method=Limit())


def _response(cell: Cell, dt: float, memories: list[Memory], counts: list[int]) -> Response:
    """Return the weights' response to sites with these memories, and so many values each."""
    decay_rates = np.repeat([memory.decay_rate for memory in memories], counts)
    lags = np.zeros((len(memories), max(len(memory.lags) for memory in memories)))
    for row, memory in zip(lags, memories, strict=True):
        row[: len(memory.lags)] = memory.lags
    return response_of(cell, dt, decay_rates, lags.repeat(counts, axis=0))


def _doubt_from_path(
    path: np.ndarray, start: Manifold, law: SlowLaw, response: Response, spread: float
) -> str | None:
    """Say why a `path` (snapshot, parameter) that the `law` gave is flagged, if it is.

    `response` is the one that the run really has. The drift under it must be near that of the law,
    and the weights' jitter, tr S / |w|, must be small beside the distance that the path covers.
    So must the same ratio for their `spread`, which is a variance in each flat direction.
    """
    try:
        drift = replace(law, response=response).drift(start)
    except Declined as reason:
        return str(reason)
    of_law = drift if law.response else law.drift(start)
    jitter = law.implicit * np.trace(response.moments(start.curvatures, start.forces)[1])
    flat_directions = len(start.point) - len(start.curvatures)
    distance = np.nanmax(norm(path - start.point, axis=1))
    allowed = _MAX_JITTER_SHARE * distance * magnitude(start.point)
    return first_doubt(
        {
            _NOT_FAST: norm(drift - of_law) > _MAX_DIFFERENCE * norm(of_law),
            _DIFFUSES: flat_directions * spread > allowed,
            _SHORT_WAY: jitter > allowed,
        }
    )


def _descend(batch: Batch, state: State) -> None:
    """Move `state` to where noiseless descent ends: until no loss is still falling towards its
    floor.
    """
    objective, engine = batch.objective, TorchEngine(batch)
    floors = torch.tensor([least_loss(objective, k) or 0.0 for k in range(batch.shape[1])])
    start = excess = (objective.loss(state.weights) - floors).clamp_min(1e-6)
    for _ in range(_DESCENT_STEPS // _STRIDE):
        engine.advance(state, _STRIDE)
        before, excess = excess, objective.loss(state.weights) - floors
        if not ((excess > 1e-14 * start) & (excess < 0.9999 * before)).any():
            break
