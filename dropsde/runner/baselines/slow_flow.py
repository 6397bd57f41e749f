"""The baselines `katzenberger` and `limit`: the slow flow, on the run's own time axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dropsde.engines.batch import Batch, State, masks_of
from dropsde.engines.choice import GENERAL
from dropsde.engines.torch_engine import TorchEngine
from dropsde.errors import InputError
from dropsde.objectives.base import Objective, build_objective
from dropsde.objectives.examples import has_minimum, least_loss
from dropsde.objectives.optional import NotSmooth, impurity_of
from dropsde.results.cells import Arrays
from dropsde.runner.baselines.drift_range import doubt_from_path, doubt_from_settings
from dropsde.runner.baselines.ranges import SLOW_MASK, Memory, as_flags
from dropsde.runner.baselines.simulated import noiseless
from dropsde.runner.job import Job, Method, Simulate, Task
from dropsde.runner.recording import Recording
from dropsde.runner.start import end_of
from dropsde.scenario import Cell, support
from dropsde.scenario.noise import Gaussian, Noise
from dropsde.scenario.timeline import Timeline
from dropsde.theory import manifold
from dropsde.theory.manifold.drift import SlowLaw

MAX_PARAMETERS, MAX_NOISE_VALUES = 20_000, 200_000
NO_HEUN = "for fresh noise the theory needs plain steps, and not Heun's"
_DESCENT_STEPS, _STRIDE = 20_000, 250


class _Path(NamedTuple):
    """One path's weights (snapshot, weight), and the reasons to decline it and to flag it."""

    weights: np.ndarray | float
    declined: str
    doubt: str


@dataclass(frozen=True)
class SlowFlow(Method):
    """Follow Katzenberger's flow from where noiseless descent ends.

    `declined` says, for each path, why the theory stops early or does not apply, and `flag`
    why it is outside the theory's range. `memories` are those of the run's noises, in their order.
    """

    name = "flagged slow flow of katzenberger"
    former_names: ClassVar[tuple[str, ...]] = ("katzenberger", "slow flow of katzenberger")
    needs_fast_noise: ClassVar[bool] = True
    implements: ClassVar[tuple[str, ...]] = (
        support.ANY_PROBLEM,
        support.ANY_PLACE,
        support.GAUSSIAN_OR_MASK,
        support.PLAIN_STEPS,
        "criterion.* extra_noise.* noise.per dynamics.method=heun dynamics.weight_decay",
        "dynamics.momentum dynamics.nesterov dynamics.batch_size",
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
        if (values := sum(map(math.prod, self.shapes(objective)))) > MAX_NOISE_VALUES:
            return f"{values:,} values of noise are too many; the limit is {MAX_NOISE_VALUES:,}"
        if not has_minimum(objective):
            return "with hard labels the loss has no minimum; set criterion.smoothing"
        return None if values else "there is no noise"

    def doubt(self, job: Job) -> str | None:
        return doubt_from_settings(job, self.memories_of(job.cell), self.needs_fast_noise)

    def memories_of(self, cell: Cell) -> dict[str, Memory]:
        return dict(zip(cell.noises, self.memories, strict=True))

    def shapes(self, objective: Objective) -> list[tuple[int, int]]:
        """Return each site's masks and width. R is the same if all examples share one mask."""
        return [(1, site.place.width) for site in objective.sites]

    def response(self, cell: Cell, dt: float, decay_rates: np.ndarray) -> manifold.Response | None:
        return None

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        shape = len(task.jobs), len(task.replicas)
        if objection := self.objection(task.jobs[0]):
            return {"declined": np.full(shape, objection)}
        quiet = [noiseless(job.cell).cell.with_dynamics(weight_decay=None) for job in task.jobs]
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
        for name, each in task.footprint.measurements.items():
            if name in arrays and not each.evolves:
                arrays[name] = np.where(
                    stopped.T, False if name == "diverged" else np.nan, arrays[name].T
                ).T
        ends = {} if stopped.any() else end_of(batch, state, [job.origin for job in task.jobs])
        return arrays | ends | {"declined": declined} | as_flags(doubts)

    def _paths(self, task: Task, starts: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Integrate each path alone, and return the parts of `_Path` for all of them."""
        timeline = task.footprint.timeline
        paths = np.full((*starts.shape[:2], len(timeline.snapshots), starts.shape[2]), np.nan)
        declined, doubts = np.full((2, *starts.shape[:2]), "", object)
        from_settings, known = [self.doubt(job) for job in task.jobs], {}
        for at in np.ndindex(*starts.shape[:2]):
            # Replicas that have the same start and no examples of their own have the same path.
            same = at if task.footprint.shape else (at[0], starts[at].numpy().tobytes())
            if same not in known:
                objective = build_objective(task.jobs[at[0]].cell, [task.replicas[at[1]]])
                known[same] = self._path(objective, starts[at], timeline, from_settings[at[0]])
            paths[at], declined[at], doubts[at] = known[same]
        return paths, declined.astype(str), doubts

    def _path(
        self, objective: Objective, start: Tensor, timeline: Timeline, doubt: str | None
    ) -> _Path:
        """Integrate one path. Unless its settings give a `doubt`, look for one along it."""
        cell, shapes = objective.cell, self.shapes(objective)
        dynamics, counts = cell.dynamics, list(map(math.prod, shapes))
        memories = [self.memories_of(cell)[site.key] for site in objective.sites]
        decay_rates = np.repeat([memory.decay_rate for memory in memories], counts)
        variances = np.repeat([cell.noises[site.key].variance for site in objective.sites], counts)
        loss, floor = flat_loss(objective, shapes), least_loss(objective)
        law = SlowLaw(self.response(cell, timeline.dt, decay_rates), dynamics.weight_decay or 0.0)
        try:
            path = manifold.slow_flow(
                loss,
                start,
                variances,
                dynamics.drift_speed * (np.array(timeline.times) - timeline.first_time),
                response=law.response,
                weight_decay=law.weight_decay,
                floor=floor,
            )
        except InputError as reason:
            return _Path(np.nan, str(reason).removesuffix("."), "")
        if not doubt and np.isfinite(path.weights).any():
            # The curvature on the manifold may be far above that at the initial weights.
            stiffest = path.start.curvatures[-1]
            if any(memory.is_slow_mask(dynamics, timeline.dt, stiffest) for memory in memories):
                doubt = SLOW_MASK
            else:
                response = response_of(cell, timeline.dt, decay_rates)
                doubt = doubt_from_path(path.weights, path.start, law, response)
        stopped = path.stopped and f"it stops early, because {path.stopped}"
        return _Path(path.weights, stopped, doubt or "")


@dataclass(frozen=True)
class Limit(SlowFlow):
    """Follow the slow flow that allows for the weights following the noise."""

    name = "flagged slow flow at any gamma"
    former_names = ("limit", "slow flow at any gamma")
    needs_fast_noise = False

    def objection(self, job: Job) -> str | None:
        if job.cell.batch_size:
            return "the theory is for the whole training set at each step"
        return NO_HEUN if job.cell.holds_fresh_noise else super().objection(job)

    def memories_of(self, cell: Cell) -> dict[str, Memory]:
        return {key: Memory.of(noise) for key, noise in cell.noises.items()}

    def shapes(self, objective: Objective) -> list[tuple[int, int]]:
        examples = objective.examples
        timeline = Timeline.of(objective.cell, examples)
        return [(masks_of(site, examples, timeline), site.place.width) for site in objective.sites]

    def response(self, cell: Cell, dt: float, decay_rates: np.ndarray) -> manifold.Response:
        return response_of(cell, dt, decay_rates)


def katzenberger(cell: Cell) -> Job:
    def without_memory(key: str, noise: Noise) -> Noise:
        placement = noise.placement | {"per": "auto"}
        return Gaussian(kind="gaussian", sigma=noise.variance**0.5, **placement)

    method = SlowFlow(tuple(map(Memory.of, cell.noises.values())))
    cell = cell.but(noise=without_memory("noise", cell.noise)).with_extra_noise(without_memory)
    return Job(in_float64(cell), method=method)


def limit(cell: Cell) -> Job:
    return Job(in_float64(cell), method=Limit())


def in_float64(cell: Cell) -> Cell:
    """Return the cell as theory computes it, whatever the run's own engine and precision."""
    return cell.but(precision="float64", engine=GENERAL, device="cpu")


def response_of(cell: Cell, dt: float, decay_rates: np.ndarray) -> manifold.Response:
    """Return how a cell's weights answer noise with these decay rates."""
    dynamics, persistence = cell.dynamics, np.exp(-decay_rates * dt)
    if dynamics.is_continuous and np.isfinite(decay_rates).all():
        return manifold.FlowResponse(decay_rates, dynamics.speed)
    # Fresh noise has no limit in continuous time, so its flow is descent with the step rate * dt.
    return manifold.DescentResponse(
        dynamics.speed * dt, persistence, dynamics.momentum, dynamics.nesterov
    )


def flat_loss(objective: Objective, shapes: list[tuple[int, int]]) -> Callable[..., Tensor]:
    """Return the loss of an objective's one path, as a function of flat weights and a flat eta."""

    def loss(weights: Tensor, eta: Tensor | None = None) -> Tensor:
        parts = () if eta is None else eta.split(list(map(math.prod, shapes)))
        by_site = [part.reshape(1, 1, *shape) for part, shape in zip(parts, shapes, strict=False)]
        return objective.loss(weights.reshape(1, 1, objective.model.size), by_site)[0, 0]

    # Once outside any transform of torch.func, under which the objective could not set itself up.
    loss(objective.model.initial_weights()[0])
    return loss


def _descend(batch: Batch, state: State) -> None:
    """Move `state` to where noiseless descent ends."""
    objective, engine = batch.objective, TorchEngine(batch)
    floors = torch.tensor([least_loss(objective, k) or 0.0 for k in range(batch.shape[1])])
    start = excess = (objective.loss(state.weights) - floors).clamp_min(1e-6)
    for _ in range(_DESCENT_STEPS // _STRIDE):
        engine.advance(state, _STRIDE)
        before, excess = excess, objective.loss(state.weights) - floors
        if not ((excess > 1e-14 * start) & (excess < 0.9999 * before)).any():
            break
