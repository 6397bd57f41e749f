"""The list of measurements that a cell records, and the checks of those that `record.also` adds.

Their names, labels and dimensions are declared in `scenario/measurements.py` and by each family.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dropsde.objectives.base import Objective, build_objective
from dropsde.objectives.hessian import Hessian
from dropsde.objectives.model import Tensors
from dropsde.objectives.noisy_test import (
    check_noisy_test,
    inside_the_model,
    masked_loss,
    sampled_scores,
    values_of_draws,
)
from dropsde.objectives.own_measurements import OwnMeasurement
from dropsde.objectives.snapshot import Snapshot, extents_of
from dropsde.scenario import Cell
from dropsde.scenario.measurements import ON_REQUEST, Measurement, Measurements

# Stored with the weights, because a network's outputs lack it.
_TARGET_MEAN = Measurement(
    "mean of the training targets",
    lambda at: at.objective.sample.train.target_mean.expand(len(at.weights), -1, -1),
    ("target_column",),
    evolves=False,
)


def measurements_of(objective: Objective) -> tuple[Measurements, dict[str, int]]:
    """Return all that a cell records, and the lengths of the dimensions.

    Each of the user's functions is tried on the initial weights, which shows its shape.
    """
    record = objective.cell.record
    measurements, extents = Measurements(objective.cell.model.recorded), extents_of(objective)
    if record.weights == "every":
        for name in measurements.keys() & {"parameters", "buffers"}:
            measurements[name] = replace(measurements[name], label=name, evolves=True)
    if "target_column" in extents:
        measurements["target_mean"] = _TARGET_MEAN
    for word in record.words:
        measure_all = _MEASURERS[word](objective)
        for name, measurement in ON_REQUEST[word].items():
            measurements[name] = replace(measurement, compute=partial(_one_of, measure_all, name))
    for name, code in record.functions.items():
        function = OwnMeasurement(code, f"record.measure.{name}", objective)
        dims = {f"{name}_axis{axis}": length for axis, length in enumerate(function.shape)}
        measurements[name] = Measurement(name.replace("_", " "), function, tuple(dims))
        extents |= dims
    return measurements, extents


def check_requests(cells: Collection[Cell]) -> None:
    """Raise a `ScenarioError` if these cells' runs cannot measure what `record.also` asks for."""
    asking = {word: [cell for cell in cells if word in cell.record.words] for word in ON_REQUEST}
    for cell in {(cell.model, cell.criterion): cell for cell in asking.pop("curvature")}.values():
        Hessian(build_objective(cell, [0])).check()
    for word, tested in asking.items():
        if tested:
            check_noisy_test(word, (build_objective(cell, [0]) for cell in tested))


def values_for_requests(objective: Objective) -> int:
    """Estimate how many more numbers one path holds while `record.also` is measured."""
    words = objective.cell.record.words
    return max(
        Hessian(objective).working_values if "curvature" in words else 0,
        values_of_draws(objective) if "sampled" in words else 0,
    )


def _curvature(hessian: Hessian, snapshot: Snapshot) -> Tensors:
    return hessian.curvature(snapshot.weights, snapshot.buffers)


def _masked(snapshot: Snapshot) -> Tensors:
    objective = snapshot.objective
    if not (eta := inside_the_model(objective, snapshot.eta)):
        return {"masked_test_loss": snapshot.held_out["loss"]}
    return {"masked_test_loss": masked_loss(objective, snapshot.weights, eta, snapshot.buffers)}


def _sampled(snapshot: Snapshot) -> Tensors:
    objective = snapshot.objective
    if draws := inside_the_model(objective, snapshot.draws):
        loss, spread = sampled_scores(objective, snapshot.weights, draws, snapshot.buffers)
    else:
        loss, spread = snapshot.held_out["loss"], torch.zeros_like(snapshot.held_out["loss"])
    return {"sampled_test_loss": loss, "sampled_spread": spread}


def _one_of(measure_all: Callable[[Snapshot], Tensors], name: str, snapshot: Snapshot) -> Tensor:
    return snapshot.shared(measure_all)[name]


# For each word of `record.also`: what makes an objective's function for all its variables.
_MEASURERS: dict[str, Callable[[Objective], Callable[[Snapshot], Tensors]]] = {
    "curvature": lambda objective: partial(_curvature, Hessian(objective)),
    "masked": lambda objective: _masked,
    "sampled": lambda objective: _sampled,
}
