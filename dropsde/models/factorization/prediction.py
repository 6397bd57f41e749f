"""The `predicted` baseline of sensing and of synthetic completion."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.linalg import matrix_norm

from dropsde.engines.batch import Batch
from dropsde.models.factorization.model import Factors
from dropsde.models.factorization.settings import Factorization
from dropsde.noise.laws import MaskProcess
from dropsde.objectives.base import Objective, build_objective
from dropsde.runner.baselines.predicted import Predicted, Prediction
from dropsde.runner.baselines.theories import (
    MAX_VARIANCE,
    SLOW_MASK,
    SLOW_NOISE,
    STRONG_NOISE,
    Memory,
    first_doubt,
)
from dropsde.runner.job import Job
from dropsde.scenario import support
from dropsde.scenario.timeline import Timeline
from dropsde.theory import DescentResponse, FlowResponse
from dropsde.theory.factorization_flow import MAX_ENTRIES, predict_factorization

# Noise that the weights follow makes the units grow unequally, which no first order describes. So
# the variance may be that of a frozen noise, plus the second number over the noise's lag.
_FROZEN_VARIANCE, _VARIANCE_TIMES_LAG = 0.01, 0.2
# Fresh noise may be stronger, as long as the variance times the step times the curvature is small.
_MAX_FRESH_VARIANCE, _MAX_FRESH_KICK = 1.0, 0.1
# The theory takes the jitter as settled, which needs this many of the fastest relaxation times.
_FEWEST_RELAXATIONS = 15

_VERY_STRONG_NOISE = f"the noise's variance is above {_MAX_FRESH_VARIANCE:g}"
_STRONG_STEPS = "the noise is too strong for steps of this size"
_SHORT_RUN = "the run is too short for the weights' jitter to settle"


@dataclass(frozen=True)
class EffectiveFlow(Predicted):
    """Predicts a factorization's whole run to first order in the noise's variance.

    `theory.predict_factorization` does the work.
    """

    name = "effective flow"
    implements = (
        support.GAUSSIAN_OR_MASK,
        support.PLAIN_STEPS,
        support.ON_UNITS,
        "dynamics.method=heun model.kind model.width model.target.* model.init.* model.samples",
        "model.label_noise model.sampling.*",
    )

    def objection(self, job: Job) -> str | None:
        target = cast(Factorization, job.cell.model).target
        if target is None:
            return "the theory needs a synthetic target, and not ratings"
        if (entries := math.prod(target.size)) > MAX_ENTRIES:
            return f"{entries:,} matrix entries are too many; the limit is {MAX_ENTRIES}"
        return super().objection(job)

    def doubt(self, job: Job) -> str | None:
        dynamics, noise = job.cell.dynamics, job.cell.noise
        if not (variance := noise.variance):
            return None
        objective, memory = build_objective(job.cell, [0]), Memory.of(noise)
        timeline, curvature = Timeline.of(job.cell, objective.examples), _curvature(objective)
        step = dynamics.speed * timeline.dt * curvature
        excess = (variance - _FROZEN_VARIANCE) * memory.lag(dynamics, curvature)
        return first_doubt(
            {
                STRONG_NOISE: noise.correlated and variance > MAX_VARIANCE,
                _VERY_STRONG_NOISE: variance > _MAX_FRESH_VARIANCE,
                SLOW_MASK: memory.is_slow_mask(dynamics, timeline.dt, curvature),
                SLOW_NOISE: excess > _VARIANCE_TIMES_LAG,
                _STRONG_STEPS: variance * step > _MAX_FRESH_KICK,
                _SHORT_RUN: step * timeline.steps < _FEWEST_RELAXATIONS,
            }
        )

    def predict(self, batch: Batch) -> Prediction:
        model, timeline, speeds = cast(Factors, batch.model), batch.timeline, batch.speeds[:, None]
        variances, decay_rates = np.array(
            [[cell.noise.variance, cell.noise.decay_rate] for cell in batch.cells]
        ).T
        response: FlowResponse | DescentResponse
        if batch.cell.noise.correlated and batch.cell.dynamics.is_continuous:
            response = FlowResponse(decay_rates[:, None], speeds)
        else:
            response = DescentResponse(
                speeds * timeline.dt, np.exp(-decay_rates * timeline.dt)[:, None]
            )
        gram, moment, constant = (part.numpy() for part in _quadratic_form(batch.objective))
        predicted = predict_factorization(
            *(factor.numpy() for factor in model.factors(model.initial_weights())),
            gram=gram,
            moment=moment,
            constant=constant,
            variance=variances[:, None],
            times=speeds[..., None] * timeline.times,
            response=response,
            masks=isinstance(batch.cell.noise.process, MaskProcess),
        )
        return Prediction(
            {"loss": predicted.loss, "regularizer": predicted.regularizer}, predicted.flags
        )


def _curvature(objective: Objective) -> float:
    """Estimate the largest curvature that a replica meets, at its start or at a balanced fit.

    It is at most 2 |gram| (|U|^2 + |V|^2) in spectral norms, and balanced factors of the target M
    have |U|^2 = |V|^2 = |M|.
    """
    model = cast(Factors, objective.model)
    gram = _quadratic_form(objective)[0][0]
    stiffness = gram.max() if gram.ndim == 1 else matrix_norm(gram, 2)
    at_start = sum(
        matrix_norm(factor[0], 2) ** 2 for factor in model.factors(model.initial_weights())
    )
    return 2 * float(stiffness) * max(float(at_start), 2 * float(matrix_norm(model.target[0], 2)))


def _quadratic_form(objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
    """Return gram, moment and constant, such that L = m' gram m - 2 moment . m + constant.

    m holds the entries of U V'. `moment` is (replica or 1, entry), and `gram` has one more axis of
    entries. For the population it is diagonal, and only the diagonal is returned.
    """
    model = cast(Factors, objective.model)
    if objective.sample is None:
        rows, columns = model.frequencies
        weights, target = (
            (rows * columns.mT).flatten(1),
            (model.target[0] @ model.target[1].mT).flatten(),
        )
        return weights, weights * target, (weights * target.square()).sum(-1)
    train = objective.sample.train
    design, labels, count = model.design(train.inputs), train.targets, train.targets.shape[1]
    moment = (design.mT @ labels)[..., 0] / count
    return design.mT @ design / count, moment, torch.mean(labels.square(), (1, 2))
