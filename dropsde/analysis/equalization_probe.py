"""Measuring how fast a student's norms equalize, in an experiment made for it."""

from dataclasses import dataclass

import numpy as np

from dropsde.engines.batch import Batch
from dropsde.engines.choice import probing_engine
from dropsde.models.base import build_model
from dropsde.models.student_teacher import StudentTeacherModel
from dropsde.runner.loop import advance_to
from dropsde.scenario import Cell
from dropsde.scenario.dynamics import Flow
from dropsde.scenario.schedule import Schedule
from dropsde.scenario.student_teacher import StudentTeacher
from dropsde.theory.equalization import cluster_spectrum, descent_slowdown, flow_slowdown

_POINTS = 20
_MAX_CLUSTER_PARAMETERS = 500
_FUSED_WORK, _TORCH_STEPS = 4e8, 500


@dataclass(frozen=True)
class Probe:
    """Rates are relative to the averaged flow's, rate * v * (beta / n)^2."""

    measured: np.ndarray  # (replica)
    predicted: float
    e_foldings: float
    curvatures: np.ndarray


def can_probe(cell: Cell) -> bool:
    model = cell.model
    return (
        isinstance(model, StudentTeacher)
        and cell.noise.variance > 0
        and cell.is_plain_gradient_method
        and not (model.samples or model.mirrored)
        and model.width >= 2 * model.teacher.width
        and model.dim * model.teacher.width <= _MAX_CLUSTER_PARAMETERS
    )


def probe(cell: Cell, replicas: int) -> Probe:
    """Start on the teacher's rays with unequal norms, and fit the decay of the inequality.

    It lasts one predicted e-folding time, or as long as the run if that is shorter.
    """
    model = build_model(cell, [0])
    assert isinstance(model, StudentTeacherModel)
    teacher = model.teacher.double().numpy()
    masses = np.linalg.norm(teacher, axis=1) / len(teacher)
    rays = teacher / np.linalg.norm(teacher, axis=1, keepdims=True)
    clusters = np.arange(model.width) % len(rays)
    members = np.eye(len(rays))[clusters]
    counts, gain = members.sum(0), model.settings.scale / model.width

    def inequality(norms: np.ndarray) -> np.ndarray:
        return norms - (norms @ members / counts)[..., clusters]

    norms = (masses / counts / gain)[clusters] * (
        1 + inequality(np.linspace(-0.5, 0.5, model.width))
    )
    curvatures, shares = cluster_spectrum(rays, counts, gain)
    schedule, speed = Schedule.of(cell, None), cell.dynamics.speed
    if isinstance(cell.dynamics, Flow) and cell.noise.correlated:
        predicted = flow_slowdown(curvatures, shares, speed, cell.noise.decay_rate)
    else:
        persistence = np.exp(-cell.noise.decay_rate * schedule.dt)
        predicted = descent_slowdown(curvatures, shares, speed * schedule.dt, persistence)

    unit = cell.slow_rate * gain**2 * schedule.dt
    affordable = _FUSED_WORK / model.size if cell.engine == "fused" else _TORCH_STEPS
    steps = np.linspace(0, min(schedule.steps, affordable, 1 / (unit * predicted)), _POINTS + 1)
    steps = np.unique(steps.round().astype(int))
    if len(steps) < 4:
        return Probe(np.full(replicas, np.nan), predicted, 0, speed * curvatures)
    batch = Batch([cell], range(replicas), cell.device)
    engine, state = probing_engine(batch), batch.start()
    state.weights[:] = batch.model.tensor(norms[:, None] * rays[clusters]).flatten()
    start, remaining = inequality(norms), []
    for step in steps[1:].tolist():
        advance_to(engine, state, step)
        now = model.units(state.weights[0]).double().norm(dim=-1).cpu().numpy()
        remaining.append(inequality(now) @ start / (start @ start))
    rates = _decay_rates(steps[1:], np.array(remaining)) / unit
    return Probe(rates, predicted, steps[-1] * unit * predicted, speed * curvatures)


def _decay_rates(steps: np.ndarray, remaining: np.ndarray) -> np.ndarray:
    """Per replica, such that their mean is the slope of the logarithm of the replicas' mean."""
    mean = remaining.mean(1, keepdims=True)
    if not (np.isfinite(mean) & (mean > 0)).all():
        return np.full(remaining.shape[1], np.nan)
    return -np.polyfit(steps, np.log(mean) + remaining / mean - 1, 1)[0]
