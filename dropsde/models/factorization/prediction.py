"""The `predicted` baseline of sensing and of synthetic completion."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from dropsde.baselines.predicted import Predicted, Prediction
from dropsde.engines.batch import Batch
from dropsde.models.factorization.model import Factors
from dropsde.models.factorization.settings import Factorization
from dropsde.objectives.base import Objective
from dropsde.runner.job import Job
from dropsde.scenario import support
from dropsde.scenario.dynamics import Flow
from dropsde.theory import DescentResponse, FlowResponse
from dropsde.theory.factorization_flow import MAX_ENTRIES, predict_factorization

# At v = 0.25 and a fifth of a correlation time, R was 30% too high, however wide the factors.
_HELD_VARIANCE = 0.05
_HELD = "the run has too few correlation times for noise of this strength"


@dataclass(frozen=True)
class EffectiveFlow(Predicted):
    implements = (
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

    def predict(self, batch: Batch) -> Prediction:
        model, schedule, speeds = cast(Factors, batch.model), batch.schedule, batch.speeds[:, None]
        variances, rates = np.array([[c.noise.variance, c.noise.decay_rate] for c in batch.cells]).T
        response: FlowResponse | DescentResponse
        if batch.cell.noise.correlated and isinstance(batch.cell.dynamics, Flow):
            response = FlowResponse(rates[:, None], speeds)
        else:
            response = DescentResponse(speeds * schedule.dt, np.exp(-rates * schedule.dt)[:, None])
        gram, moment, constant = (each.numpy() for each in _quadratic_form(batch.objective))
        found = predict_factorization(
            *(factor.numpy() for factor in model.factors(model.initial_weights())),
            gram=gram,
            moment=moment,
            constant=constant,
            variance=variances[:, None],
            times=speeds[..., None] * schedule.times,
            response=response,
            masks=batch.cell.noise.law == "two_point",
        )
        held = variances > _HELD_VARIANCE * np.maximum(1, rates * schedule.duration)
        flags = found.flags | {_HELD: held[:, None]}
        return Prediction({"loss": found.loss, "regularizer": found.regularizer}, flags)


def _quadratic_form(objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
    """Return gram, moment and constant, such that L = m' gram m - 2 moment . m + constant."""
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
