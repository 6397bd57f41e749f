"""The baselines `katzenberger` and `limit`: the slow flow, on the run's own time axis."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.integrate import RK45
from torch import Tensor

from dropsde.engines.batch import Batch, State
from dropsde.engines.torch_engine import TorchEngine
from dropsde.models.base import Model
from dropsde.runner.job import Job
from dropsde.runner.plan import MAX_HESSIAN_PARAMETERS, Task
from dropsde.runner.recording import Recording
from dropsde.scenario.dynamics import Flow
from dropsde.theory.slow_flow import (
    Manifold,
    Response,
    derivatives,
    descent_response,
    flow_response,
)

_DESCENT_STEPS, _STRIDE = 20_000, 250
# Relative to the largest eigenvalue of H: below the first it is zero, above the second it is not.
_ZERO, _GAP = 1e-7, 1e-4
_MAX_EVALUATIONS = 1500
_TOLERANCE = 1e-5


def follow_slow_flow(task: Task) -> dict[str, np.ndarray]:
    """Recordings like a run's. `declined` says, per path, why theory stops or does not apply."""
    shape = len(task.jobs), len(task.replicas)
    quiet = [Job.baseline("noiseless", job.cell).cell for job in task.jobs]
    batch = Batch(quiet, task.replicas)
    if objection := _objection(task.jobs[0], batch.model):
        return {"declined": np.full(shape, objection)}

    state = batch.start()
    manifold, declined = _reach_manifold(batch, state)
    usable = declined == ""
    if not usable.any():
        return {"declined": declined.astype(str)}
    recording = Recording(batch)
    path = _integrate(task, manifold, state.weights, torch.as_tensor(usable))
    for snapshot, weights in enumerate(path):
        recording.add(snapshot, State(weights, state.eta))
    if len(path) < len(batch.schedule.snapshots):
        declined[usable] = (
            "the manifold has a corner or the slow time is too long, so it stops early"
        )
    arrays = recording.finish(State(path[-1], state.eta))
    for name, array in arrays.items():
        array[~usable] = False if name == "diverged" else np.nan
    return arrays | {"declined": declined.astype(str)}


def _objection(job: Job, model: Model) -> str | None:
    cell = job.cell
    if model.size > MAX_HESSIAN_PARAMETERS:
        return (
            f"{model.size:,} parameters are too many for a Hessian; the limit is "
            f"{MAX_HESSIAN_PARAMETERS}"
        )
    if model.roughness:
        return model.roughness
    if not cell.is_plain_gradient_method:
        return "the theory has no warmup, decay or max_norm"
    if job.theory == "limit" and (cell.noise_per_example or cell.batch_size):
        return "the theory is for the whole training set with one mask per step"
    return None


def _reach_manifold(batch: Batch, state: State) -> tuple[Manifold, np.ndarray]:
    """Move `state` to where noiseless descent ends. The array holds each path's objection."""
    model, engine, silence = batch.model, TorchEngine(batch), state.eta[:, :, None]
    start = loss = model.loss(state.weights, silence).clamp_min(1e-6)
    for _ in range(_DESCENT_STEPS // _STRIDE):
        engine.advance(state, _STRIDE)
        before, loss = loss, model.loss(state.weights, silence)
        if not ((loss > 1e-22 * start) & (loss < 0.9999 * before)).any():
            break
    state.weights = state.weights.nan_to_num(0, 0, 0)

    reached = loss < 1e-6 * start
    near = manifold_at(model, state.weights).retract(state.weights)
    state.weights = torch.where(reached[..., None], near, state.weights)
    relative = _relative_spectrum(model, state.weights)
    blurred = torch.where(relative > _GAP, 0, relative.abs()).amax(-1)
    declined = np.full(batch.shape, "", object)
    declined[(blurred > _ZERO).numpy()] = (
        f"H has no spectral gap: it has eigenvalues between {_ZERO:g} and {_GAP:g} of its largest"
    )
    declined[~reached.numpy()] = "noiseless descent reaches no zero-loss point"
    manifold = manifold_at(model, state.weights)
    return replace(
        manifold, across=manifold.across & torch.as_tensor(declined == "")[..., None]
    ), declined


def manifold_at(model: Model, weights: Tensor) -> Manifold:
    """The zero-loss manifold through `weights`."""
    silence = weights.new_zeros((1, 1, 1, model.width))
    return Manifold(
        model.loss,
        lambda point: model.gradient(point, silence.expand(*point.shape[:2], -1, -1)),
        lambda point: model.energies(point).sum(-1),
        model.width,
        _relative_spectrum(model, weights) > _GAP,
    )


def _relative_spectrum(model: Model, weights: Tensor) -> Tensor:
    values = torch.linalg.eigvalsh(
        derivatives(model.loss, weights, model.width)[0].nan_to_num(0, 0, 0)
    )
    return values / values[..., -1:]


def _integrate(task: Task, manifold: Manifold, start: Tensor, usable: Tensor) -> list[Tensor]:
    """The weights at each snapshot, as far as the integration gets."""
    cells, schedule = [job.cell for job in task.jobs], task.footprint.schedule
    slow_rates = (
        start.new_tensor([cell.slow_rate for cell in cells])[:, None, None] * usable[..., None]
    )
    response = _response(task) if task.jobs[0].theory == "limit" else None

    def on_manifold(flat: np.ndarray) -> Tensor:
        return manifold.retract(torch.tensor(flat).view(start.shape))

    def velocity(time: float, flat: np.ndarray) -> np.ndarray:
        return (
            (slow_rates * manifold.drift(on_manifold(flat), response)).nan_to_num().numpy().ravel()
        )

    accuracy = {"rtol": _TOLERANCE, "atol": _TOLERANCE * float(start[usable].abs().mean())}
    solver = RK45(velocity, 0, start.numpy().ravel(), schedule.duration, **accuracy)
    path, times = [start], schedule.times
    while solver.status == "running" and solver.nfev < _MAX_EVALUATIONS:
        before = solver.y
        if solver.step():
            break
        between = solver.dense_output()
        path += [
            on_manifold(between(time))
            for time in times[len(path) :]
            if time <= solver.t * (1 + 1e-12)
        ]
        # At a minimum, stability and not accuracy would limit the steps from here on.
        if (
            solver.nfev > 100
            and np.abs(solver.y - before).max()
            < accuracy["atol"] * solver.step_size / solver.t * 50
        ):
            return path + [on_manifold(solver.y)] * (len(times) - len(path))
    return path


def _response(task: Task) -> Response:
    cells, dt = [job.cell for job in task.jobs], task.footprint.schedule.dt
    speeds, rates = torch.tensor(
        [[cell.dynamics.speed, cell.noise.decay_rate] for cell in cells], dtype=torch.float64
    ).T[..., None, None, None]
    if isinstance(cells[0].dynamics, Flow) and math.isfinite(cells[0].noise.decay_rate):
        return flow_response(speeds, rates)
    # Fresh noise has no limit in continuous time, so its flow is descent with the step rate * dt.
    return descent_response(speeds * dt, (-rates * dt).exp())
