"""The baselines `katzenberger` and `limit`: the slow flow, on the run's own time axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from dropsde.baselines.simulated import noiseless
from dropsde.engines.batch import Batch, State, masks_of
from dropsde.engines.choice import GENERAL
from dropsde.engines.torch_engine import TorchEngine
from dropsde.errors import InputError
from dropsde.objectives.base import Objective, build_objective
from dropsde.results.cells import Arrays
from dropsde.runner.job import Job, Method, Simulate
from dropsde.runner.recording import Recording
from dropsde.runner.start import end_of
from dropsde.runner.task import Task
from dropsde.scenario import Cell, support
from dropsde.scenario.dynamics import Descent
from dropsde.scenario.noise import Gaussian, Noise
from dropsde.scenario.schedule import Schedule
from dropsde.theory import manifold

MAX_PARAMETERS, MAX_NOISE_VALUES = 20_000, 200_000
NO_HEUN = "for fresh noise the theory needs plain steps, and not Heun's"
_DESCENT_STEPS, _STRIDE = 20_000, 250


@dataclass(frozen=True)
class SlowFlow(Method):
    """Follow Katzenberger's flow from where noiseless descent ends.

    `declined` says, for each path, why the theory stops early or does not apply.
    """

    name = "slow flow of katzenberger"
    former_names: ClassVar[tuple[str, ...]] = ("katzenberger",)
    implements: ClassVar[tuple[str, ...]] = (
        support.ANY_PROBLEM,
        support.ANY_PLACE,
        support.PLAIN_STEPS,
        "criterion.* extra_noise.* noise.per dynamics.method=heun dynamics.weight_decay",
        "dynamics.momentum dynamics.nesterov dynamics.batch_size",
    )

    def objection(self, job: Job) -> str | None:
        cell, objective = job.cell, build_objective(job.cell, [0])
        if (size := objective.model.size) > MAX_PARAMETERS:
            return f"{size:,} parameters are too many; the limit is {MAX_PARAMETERS:,}"
        if objective.roughness:
            return objective.roughness
        if reason := support.beyond_theory(cell, *self.implements):
            return reason
        if not all(noise.acts_throughout for noise in cell.noises.values()):
            return "the theory is for noise that acts throughout the run"
        if objective.model.mixes_examples:
            return "the theory has no batch norm or other buffers"
        if (values := sum(map(math.prod, self.shapes(objective)))) > MAX_NOISE_VALUES:
            return f"{values:,} values of noise are too many; the limit is {MAX_NOISE_VALUES:,}"
        if not objective.has_minimum:
            return "with hard labels the loss has no minimum; set criterion.smoothing"
        return None if values else "there is no noise"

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
        batch = Batch(quiet, task.replicas, schedule=task.footprint.schedule)
        state = task.start(batch)
        _descend(batch, state)
        paths, declined = self._paths(task, state.weights)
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
        ends = {} if stopped.any() else end_of(batch, state)
        return arrays | ends | {"declined": declined}

    def _paths(self, task: Task, starts: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Integrate each path alone, and return its weights at the snapshots and its objection."""
        schedule = task.footprint.schedule
        paths = np.full((*starts.shape[:2], len(schedule.snapshots), starts.shape[2]), np.nan)
        declined, known = np.full(starts.shape[:2], "", object), {}
        for at in np.ndindex(*starts.shape[:2]):
            # Replicas that have the same start and no examples of their own have the same path.
            same = at if task.footprint.shape else (at[0], starts[at].numpy().tobytes())
            if same not in known:
                objective = build_objective(task.jobs[at[0]].cell, [task.replicas[at[1]]])
                known[same] = self._path(objective, starts[at], schedule)
            paths[at], declined[at] = known[same]
        return paths, declined.astype(str)

    def _path(self, objective: Objective, start: Tensor, schedule: Schedule) -> tuple:
        cell, shapes = objective.cell, self.shapes(objective)
        noises = [cell.noises[site.key] for site in objective.sites]
        counts = list(map(math.prod, shapes))
        decay_rates = np.repeat([noise.decay_rate for noise in noises], counts)
        try:
            path = manifold.slow_flow(
                flat_loss(objective, shapes),
                start,
                np.repeat([noise.variance for noise in noises], counts),
                cell.dynamics.drift_speed * (np.array(schedule.times) - schedule.first_time),
                response=self.response(cell, schedule.dt, decay_rates),
                weight_decay=cell.dynamics.weight_decay or 0.0,
                floor=objective.least_loss(),
            )
        except InputError as reason:
            return np.nan, str(reason).removesuffix(".")
        return path.weights, path.stopped and f"it stops early, because {path.stopped}"


@dataclass(frozen=True)
class Limit(SlowFlow):
    """Follow the slow flow that allows for the weights following the noise."""

    name = "slow flow at any gamma"
    former_names = ("limit",)

    def objection(self, job: Job) -> str | None:
        if job.cell.batch_size:
            return "the theory is for the whole training set at each step"
        return NO_HEUN if job.cell.holds_fresh_noise else super().objection(job)

    def shapes(self, objective: Objective) -> list[tuple[int, int]]:
        examples = objective.examples
        schedule = Schedule.of(objective.cell, examples)
        return [(masks_of(site, examples, schedule), site.place.width) for site in objective.sites]

    def response(self, cell: Cell, dt: float, decay_rates: np.ndarray) -> manifold.Response:
        return response_of(cell, dt, decay_rates)


def katzenberger(cell: Cell) -> Job:
    def without_memory(key: str, noise: Noise) -> Noise:
        placement = noise.placement | {"per": "auto"}
        return Gaussian(kind="gaussian", sigma=noise.variance**0.5, **placement)

    cell = cell.but(noise=without_memory("noise", cell.noise)).with_extra_noise(without_memory)
    return Job(in_float64(cell), method=SlowFlow())


def limit(cell: Cell) -> Job:
    return Job(in_float64(cell), method=Limit())


def in_float64(cell: Cell) -> Cell:
    """Return the cell as theory computes it, whatever the run's own engine and precision."""
    return cell.but(precision="float64", engine=GENERAL, device="cpu")


def response_of(cell: Cell, dt: float, decay_rates: np.ndarray) -> manifold.Response:
    """Return how a cell's weights answer noise with these decay rates."""
    dynamics, persistence = cell.dynamics, np.exp(-decay_rates * dt)
    if isinstance(dynamics, Descent):
        return manifold.DescentResponse(
            dynamics.lr, persistence, dynamics.momentum, dynamics.nesterov
        )
    if np.isfinite(decay_rates).all():
        return manifold.FlowResponse(decay_rates, dynamics.speed)
    # Fresh noise has no limit in continuous time, so its flow is descent with the step rate * dt.
    return manifold.DescentResponse(dynamics.speed * dt, persistence)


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
    floors = torch.tensor([objective.least_loss(k) or 0.0 for k in range(batch.shape[1])])
    start = excess = (objective.loss(state.weights) - floors).clamp_min(1e-6)
    for _ in range(_DESCENT_STEPS // _STRIDE):
        engine.advance(state, _STRIDE)
        before, excess = excess, objective.loss(state.weights) - floors
        if not ((excess > 1e-14 * start) & (excess < 0.9999 * before)).any():
            break
