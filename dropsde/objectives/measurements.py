"""The paths at one moment, as measurements see them, and the measurements of a cell."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from dropsde.errors import ScenarioError
from dropsde.objectives.base import Objective
from dropsde.objectives.model import Tensors
from dropsde.objectives.own_code import blamed_on, load_code
from dropsde.objectives.sites import Eta
from dropsde.scenario.measurements import Measurement, Measurements

T = TypeVar("T")


@dataclass
class Snapshot:
    """What several measurements need is computed once, and only if one of them asks."""

    # Any, because a family's measurements use what only its own objective has.
    objective: Any
    weights: Tensor
    eta: Eta = ()
    buffers: Tensors = field(default_factory=dict)
    # (cell, replica): the paths that have not diverged, or None for all.
    healthy: np.ndarray | None = None
    _shared: dict[Any, Any] = field(default_factory=dict)

    @property
    def model(self) -> Any:
        return self.objective.model

    @cached_property
    def training(self) -> Tensors:
        return self.objective.evaluate(self.weights, self.eta, None, self.buffers)

    @cached_property
    def held_out(self) -> Tensors:
        return self.objective.held_out(self.weights, self.buffers)

    @cached_property
    def regularizer(self) -> Tensor:
        return self.objective.regularizer(self.weights, None, self.buffers, self.training)

    def shared(self, function: Callable[["Snapshot"], T]) -> T:
        """Return `function` of this snapshot, which is computed only once."""
        if function not in self._shared:
            self._shared[function] = function(self)
        return self._shared[function]

    def for_all(self, value: Any) -> Tensor:
        """Give every path the same value."""
        tensor = self.objective.replicas.tensor(value)
        return tensor.expand(*self.weights.shape[:2], *tensor.shape)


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
    record, model = objective.cell.record, objective.model
    measurements, extents = Measurements(objective.cell.model.recorded), dict(objective.extents)
    if record.weights == "every":
        for name in measurements.keys() & {"parameters", "buffers"}:
            measurements[name] = replace(measurements[name], label=name, evolves=True)
    if "target_column" in extents:
        measurements["target_mean"] = _TARGET_MEAN
    for name, code in record.functions.items():
        key = f"record.measure.{name}"
        function = partial(_call, load_code(code, key), key, objective)
        with torch.no_grad():
            shape = function(model.initial_weights()[0], 0).shape
        dims = {f"{name}_axis{axis}": length for axis, length in enumerate(shape)}
        compute = partial(_for_each_path, function, key, shape)
        measurements[name] = Measurement(name.replace("_", " "), compute, tuple(dims))
        extents |= dims
    return measurements, extents


def _call(
    function: Callable[[Tensors], Any],
    key: str,
    objective: Objective,
    weights: Tensor,
    replica: int,
) -> Tensor:
    model = objective.model
    # Copies, so that a function which writes in place cannot change the run.
    tensors = model.unpack(weights) | model.frozen(replica)
    with blamed_on(key):
        value = function({name: each.clone() for name, each in tensors.items()})
    with suppress(TypeError, ValueError, RuntimeError):
        if not torch.as_tensor(value).is_complex():
            return objective.replicas.tensor(value).detach()
    problem = f"must return a real number or a tensor, not this {type(value).__name__}."
    raise ScenarioError(problem, key)


def _for_each_path(
    function: Callable[[Tensor, int], Tensor], key: str, shape: torch.Size, at: Snapshot
) -> Tensor:
    values = at.weights.new_full((*at.weights.shape[:2], *shape), torch.nan)
    for path in np.ndindex(*at.weights.shape[:2]):
        if at.healthy is None or at.healthy[path]:
            value = function(at.weights[path], path[1])
            if value.shape != shape:
                problem = f"gave the shape {tuple(shape)} and then {tuple(value.shape)}."
                raise ScenarioError(f"{problem} Make it always give the same.", key)
            values[path] = value
    return values
